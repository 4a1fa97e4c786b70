"""Values as people read them."""

from collections.abc import Mapping
from datetime import datetime

import humanize

from emberfl_cli.render.console import Tinted

_STATE_COLOURS = {
    "training": "green",
    "running": "green",
    "open": "green",
    "working": "green",
    "finished": "blue",
    "paused": "yellow",
    "offline": "yellow",
    "drained": "yellow",
    "stalled": "yellow",
    "silent": "yellow",
    "missed": "yellow",
    "quarantined": "red",
    "revoked": "red",
    "failed": "red",
}


def state(name: str) -> Tinted:
    return Tinted(name, _STATE_COLOURS.get(name))


def size(count: float) -> str:
    return humanize.naturalsize(count).replace(" Bytes", " B").replace(" Byte", " B")


def scores(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())


def local_time(moment: datetime) -> str:
    return moment.astimezone().strftime("%Y-%m-%d %H:%M:%S")


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"
