"""`emberfl-agent run`."""

import importlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import click

from emberfl_agent.commands.options import home_option
from emberfl_agent.daemon.agent import run_agent
from emberfl_agent.storage.home import Home
from emberfl_shared.system import logs
from emberfl_shared.system.commands import log_format_option
from emberfl_shared.wire.masking import FrozenSet


@click.command()
@home_option
@log_format_option
def run(home: Path, log_format: str) -> None:
    """Check in, train and checkpoint until stopped."""
    logs.configure(log_format)
    folder = Home(home)
    if folder.key_holder.exists():  # now, so that its first answer is not held up
        importlib.import_module("emberfl_agent.key_holder.ledger")
    run_agent(folder, partial(_sum_of_masks, folder))


def _sum_of_masks(home: Home, frozen: FrozenSet) -> Iterator[bytes]:
    from emberfl_agent.key_holder.ledger import Ledger  # noqa: PLC0415 - it brings NumPy

    admitted = home.settings().admitted  # Read anew, so that an admission needs no restart.
    keys = None if admitted is None else set(admitted.values())
    return Ledger(home.key_holder).answer(frozen, keys)
