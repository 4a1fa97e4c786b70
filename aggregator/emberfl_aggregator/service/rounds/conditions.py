"""Keeps what a device says that it trains on, and its warnings for as long as they hold."""

from collections.abc import Mapping

from emberfl_aggregator.service.context import Transaction
from emberfl_aggregator.store.tables import AssignmentRow, DeviceRow, JobRow
from emberfl_shared.wire.conditions import AS_EXPECTED, TRAINS_ON, Concerns, Processor, data_subject
from emberfl_shared.wire.protocol import Failure
from emberfl_shared.wire.split import UNSPLIT_MEANINGS, Unsplit

GPU = "GPU"


def hear_processor(device: DeviceRow, processor: Processor | None) -> None:
    """An agent that has just started does not know yet, and what it last said stands."""
    if processor:
        device.processor = processor
        is_amiss = processor in TRAINS_ON and processor not in AS_EXPECTED
        _warn(device, {GPU: f"It trains on {TRAINS_ON[processor]}." if is_amiss else None})


def hear_training(device: DeviceRow, job: JobRow, concerns: Concerns) -> None:
    _warn(device, concerns.warnings(job.task))
    if concerns.inexact:
        job.inexact = True


def hear_loss(tx: Transaction, assignment: AssignmentRow, concerns: Concerns) -> None:
    """An event, as a warning would be gone a round later."""
    if concerns.lost_local:
        job, device = assignment.job, assignment.device
        story = f"{device} has lost its local tensors of {job}, and trains them from the start"
        tx.tell("local_tensors_lost", story, job=job, number=assignment.round, device=device)


def hear_failure(device: DeviceRow, job: JobRow, failure: Failure) -> None:
    """Other failures may come before the data is read, and so clear nothing."""
    if failure.data or failure.error == "no_samples":
        _warn(device, {data_subject(job.task): failure.data.sentence() if failure.data else None})


def hear_trial(device: DeviceRow, task: str, trouble: str | None) -> None:
    """It lasts until the agent restarts, and then tries again."""
    _warn(device, {f"code of {task}": trouble})


def hear_unsplit(device: DeviceRow, why: Unsplit | None) -> None:
    _warn(device, {"helper": why and f"It works without its helper, as {UNSPLIT_MEANINGS[why]}."})


def forget_other_tasks(device: DeviceRow, offered: list[str]) -> None:
    if device.warnings:
        live = {GPU, *(subject for task in offered for subject in Concerns().warnings(task))}
        _warn(device, dict.fromkeys(device.warnings.keys() - live))


def advice(job: JobRow) -> list[str]:
    inexact = (
        "Resuming is inexact on GPUs, as an operation of the task has no deterministic CUDA "
        "kernel. No work is lost, but results vary slightly from run to run. A job with "
        "reproducible = true trains this task on the CPU instead."
    )
    return [inexact] if job.inexact else []


def _warn(device: DeviceRow, changes: Mapping[str, str | None]) -> None:
    warnings = {subject: text for subject, text in {**device.warnings, **changes}.items() if text}
    if warnings != device.warnings:
        device.warnings = warnings
