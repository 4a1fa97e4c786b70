"""Brings the spool what an assignment needs and it lacks."""

import asyncio
import errno
import logging
from pathlib import Path

from emberfl_agent.daemon.context import DaemonContext
from emberfl_agent.daemon.supervision.supervisor import Supervisor
from emberfl_agent.storage.spool import SpooledCheckpoint, WorkFolder, is_intact, named_hash
from emberfl_agent.trainer_messages import Failed, Packed, Work
from emberfl_shared.client.link import RefusedError
from emberfl_shared.system.durable import read_chunks, sha256_of
from emberfl_shared.system.logs import event
from emberfl_shared.updates.catalog import COMPRESSIONS
from emberfl_shared.wire.protocol import Assignment

log = logging.getLogger(__name__)

_NO_FAULT_OF_THE_FILE = (errno.EACCES, errno.EMFILE, errno.ENFILE, errno.ENOMEM)


async def build_base(device: DaemonContext, assignment: Assignment) -> Failed | None:
    """Has the trainer try to build frozen tensors that the spool lacks, before they are fetched."""
    if (sha256 := assignment.frozen) is None:
        return None
    device.spool.keep_base(sha256)
    path = device.spool.model_path(sha256)
    if any(path.parent.glob(f"{sha256}*")):  # It is here, or had to be fetched and is on its way.
        return None
    return await ask_to_build(device, device.supervisor, assignment, sha256)


async def ask_to_build(
    device: DaemonContext, supervisor: Supervisor, assignment: Assignment, sha256: str
) -> Failed | None:
    """Afterwards the spool holds these frozen tensors, if the task's `model()` makes them."""
    if (source := device.source_for(assignment)) is None:
        return None
    seeded = {"kind": "initialize", "model": None, "frozen": None, "local_start": None}
    seeded |= {"task_version": None, "task_digest": None}  # The hash says if they are the same.
    work = Work(
        assignment=assignment.model_copy(update=seeded),
        device=device.name,
        source=source,
        spool=device.spool.path,
        job_state=device.job_states.folder_of(assignment.job),
        sealing_secret=device.identity.sealing_secret,
        packed=[],
        threads=device.settings.threads,
        build_base=sha256,
    )
    last = [report async for report in supervisor.ask(work)][-1]
    if isinstance(last, Failed):
        return last
    if device.spool.model_path(sha256).exists():
        name, text = "base_built", "built the frozen tensors"
    else:
        name, text = "base_differs", "model() gives other frozen tensors than the job's"
    log.info("%s: %s", assignment.job, text, extra=event(name, job=assignment.job))
    return None


async def fetch_models(device: DaemonContext, assignment: Assignment) -> list[Packed]:
    """Returns the downloads, which the trainer unpacks and verifies."""
    spool, packed = device.spool, []
    bases = [base for base in assignment.bases if spool.model_path(base).exists()]
    wanted: dict[str | None, str | None] = {assignment.frozen: None, assignment.local_start: None}
    wanted[assignment.model] = next(iter(bases), None)
    wanted.setdefault(assignment.rival.model if assignment.rival else None, None)
    for sha256, base in wanted.items():
        if sha256 and not spool.model_path(sha256).exists():
            packed.append(await _fetch_model(device, assignment, sha256, base))
    return packed


async def fetch_checkpoint(
    device: DaemonContext, assignment: Assignment, *, patient: bool
) -> bool | None:
    """Download the aggregator's copy if it is the newest good one.

    Returns whether it was needed, or None if there is no checkpoint anywhere.
    While `patient`, one that cannot be read raises, and is not yet taken for damaged.
    """
    folder = device.spool.work(assignment.id)
    best = await asyncio.to_thread(_best_intact, folder, patient=patient)
    remote = assignment.checkpoint
    if remote is None or (best and best.step >= remote.step):
        return False if best else None
    exact = COMPRESSIONS[assignment.recipe.compression].exact
    target = folder.checkpoint_path(remote.step, remote.sha256, exact=exact)
    try:
        for _ in range(2):  # The part that an earlier run left may have been damaged.
            await _download(device, assignment, f"checkpoints/{remote.sha256}", target)
            if await asyncio.to_thread(is_intact, target):
                break
    except RefusedError as refusal:
        if refusal.status != 404:
            raise
        log.warning("going on without the aggregator's checkpoint: %s", refusal)
    return True


def _best_intact(folder: WorkFolder, *, patient: bool) -> SpooledCheckpoint | None:
    for checkpoint in folder.checkpoints():
        try:
            if sha256_of(read_chunks(checkpoint.path)) == named_hash(checkpoint.path):
                return checkpoint
        except OSError as error:
            if error.errno in _NO_FAULT_OF_THE_FILE or (patient and error.errno == errno.EIO):
                raise
        log.warning("dropping the damaged checkpoint of step %d", checkpoint.step)
        checkpoint.path.unlink(missing_ok=True)
    return None


async def _fetch_model(
    device: DaemonContext, assignment: Assignment, sha256: str, base: str | None
) -> Packed:
    target = device.spool.packed_path(sha256, base)
    try:
        if not target.exists():
            query = f"?base={base}" if base else ""
            await _download(device, assignment, f"models/{sha256}{query}", target)
    except RefusedError as refusal:
        if base is None or refusal.status != 404:
            raise
        return await _fetch_model(device, assignment, sha256, None)
    return Packed(sha256=sha256, base=base)


async def _download(device: DaemonContext, assignment: Assignment, what: str, target: Path) -> None:
    path = f"/device/assignments/{assignment.id}/{what}"
    await device.link.persist(lambda: device.transfers.download(path, target))
