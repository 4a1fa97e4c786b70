"""Brings the spool what an assignment needs and it lacks."""

import asyncio
import errno
import logging
from pathlib import Path

from emberfl_agent.daemon.context import DaemonContext
from emberfl_agent.daemon.supervision.supervisor import Supervisor
from emberfl_agent.round_kinds import KINDS
from emberfl_agent.storage.spool import Spool, SpooledCheckpoint, WorkFolder, is_intact, named_hash
from emberfl_agent.trainer_messages import Failed, ModelPart, Packed, Work
from emberfl_shared.client.link import RefusedError
from emberfl_shared.system.durable import read_chunks, sha256_of
from emberfl_shared.system.logs import event
from emberfl_shared.updates.catalog import COMPRESSIONS
from emberfl_shared.wire.protocol import Assignment

log = logging.getLogger(__name__)

CHAIN_TRIES = 2
_NO_FAULT_OF_THE_FILE = (errno.EACCES, errno.EMFILE, errno.ENFILE, errno.ENOMEM)


async def build_models(device: DaemonContext, assignment: Assignment) -> Failed | None:
    """Has the trainer try to build from the seed what the spool lacks, before it is fetched."""
    if assignment.frozen:
        device.spool.keep_base(assignment.frozen)
    if not (parts := _worth_building(device.spool, assignment)):
        return None
    failed = await ask_to_build(device, device.supervisor, assignment, parts)
    # A lazy model is built from training data, which a device that only scores need not have.
    return failed if "frozen" in parts or KINDS[assignment.kind].trains else None


def _worth_building(spool: Spool, assignment: Assignment) -> dict[ModelPart, str]:
    def lacks(sha256: str) -> bool:  # One that is on its way had to be fetched.
        path = spool.model_path(sha256)
        return not (path.exists() or any(path.parent.glob(f"{sha256}.from-*")))

    parts: dict[ModelPart, str] = {}
    model, local = assignment.model, assignment.local_start
    if assignment.frozen and lacks(assignment.frozen):
        parts["frozen"] = assignment.frozen
    if local and local in assignment.seeded and lacks(local):
        parts["local"] = local
    first = next((sha256 for sha256 in assignment.seeded if sha256 != local), None)
    # A later model comes as a difference from the first, unless a nearer one is here.
    if model and first and lacks(model) and (first == model or not spool.bases_for(assignment)):
        parts["changing"] = first
    return parts


async def ask_to_build(
    device: DaemonContext,
    supervisor: Supervisor,
    assignment: Assignment,
    parts: dict[ModelPart, str],
) -> Failed | None:
    """Afterwards the spool holds those of these parts that the task's `model()` makes."""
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
        build=parts,
    )
    last = [report async for report in supervisor.ask(work)][-1]
    if isinstance(last, Failed):
        return last
    for part, sha256 in parts.items():
        subject = "base" if part == "frozen" else "seeded"
        if device.spool.model_path(sha256).exists():
            name, text = f"{subject}_built", f"built the {part} tensors"
        else:
            name, text = f"{subject}_differs", f"model() gives other {part} tensors than the job's"
        log.info("%s: %s", assignment.job, text, extra=event(name, job=assignment.job))
    return None


async def fetch_models(
    device: DaemonContext, assignment: Assignment, *, damages: int = 0
) -> list[Packed]:
    """Returns the downloads, which the trainer unpacks and verifies.

    `damages` counts the tries that have ended in a damaged file.
    """
    spool, packed = device.spool, []
    wanted: dict[str | None, str | None] = {assignment.frozen: None, assignment.local_start: None}
    # A processor that takes denormal values for zero never reaches the model by a chain.
    is_in_vain = COMPRESSIONS[assignment.recipe.compression].chained and damages >= CHAIN_TRIES
    wanted[assignment.model] = None if is_in_vain else next(iter(spool.bases_for(assignment)), None)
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
