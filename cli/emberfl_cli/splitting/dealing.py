"""Deals a data set out to a folder for each device, and writes the job that suits it."""

import tempfile
from pathlib import Path

import numpy as np

from emberfl_cli.job_template import BUILT_IN, toml_lines
from emberfl_cli.splitting.folder_source import FolderSource
from emberfl_cli.splitting.idx_source import IdxSource
from emberfl_cli.splitting.source import Choices, Source
from emberfl_cli.splitting.table_source import TableSource
from emberfl_shared.errors import EmberError
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.settings_file import validate
from emberfl_shared.tensors import Array
from emberfl_simulator.scenario import Training
from emberfl_simulator.training import splits


def read_source(task: str, data: Path, choices: Choices) -> Source:
    if task == "table":
        return TableSource(data, choices)
    if choices.label or choices.drop:
        raise EmberError("--label and --drop are for the table task")
    if task in ("images", "speech"):
        return FolderSource(data, task, choices)
    if choices.classes or choices.other:
        raise EmberError(f"the classes of {task} are always the ten digits")
    return IdxSource(data, task)


def job_toml(source: Source, devices: int) -> str:
    task = source.job["task"]
    job = {"name": task, "task": task, "rounds": 20, "devices_per_round": min(devices, 10)}
    job |= BUILT_IN[task] | source.job
    validate(JobSpec, job)
    return "\n".join(toml_lines(job, ""))


def owners_of(source: Source, how: Training, devices: int, seed: int) -> Array:
    """Each sample's device. A test set is dealt evenly, so that every device scores all classes."""
    owners = np.zeros(len(source.labels), np.int64)
    groups, labels = source.groups[~source.held_out], source.labels[~source.held_out]
    if how.split in ("shards", "dirichlet"):  # A speaker's words must part for classes to do so.
        groups = groups * (int(labels.max(initial=0)) + 1) + labels
    _, firsts, members = np.unique(groups, return_index=True, return_inverse=True)
    of_group = np.zeros(len(firsts), np.int64)
    hands = splits.split(how, len(firsts), lambda: labels[firsts], devices, seed)
    for owner, hand in enumerate(hands):
        of_group[hand] = owner
    owners[~source.held_out] = of_group[members]
    owners[source.held_out] = np.random.default_rng(seed).permutation(source.held_out.sum())
    return owners % devices


def require_empty(out: Path, data: Path) -> None:
    if out.exists() and any(out.iterdir()):
        raise EmberError(f"{out} is not empty; choose a new folder")
    if out.resolve().is_relative_to(data.resolve()):
        raise EmberError(f"{out} is inside the data set, and would become a part of it")


def write_folders(source: Source, owners: Array, names: list[str], job: str, out: Path) -> None:
    """`out` appears whole or not at all."""
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=out.parent) as scratch:
        staged = Path(scratch, "out")
        for name in names:
            (staged / name).mkdir(parents=True)
        source.write(owners, [staged / name for name in names])
        (staged / "job.toml").write_text(job, encoding="utf-8")
        staged.replace(out)
