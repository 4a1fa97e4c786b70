"""Verifies published code, unpacks it, and has a trainer take a step with it on the device's data.

The daemon starts this as it does a trainer, sends one `Try`, and gets a `Tried` or a `Failed`.
"""

import asyncio
import hashlib
import shutil
import socket
import sys
from typing import Any

from emberfl_agent.commands.trial_run import TrialRun, TrialRunError, give_way
from emberfl_agent.daemon.work.failure_policy import kind_of_spool_error
from emberfl_agent.system.child_processes import mark_this_process
from emberfl_agent.trainer_messages import Failed, Tried, Try, to_line
from emberfl_shared.errors import EmberError
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.publishing import archives, signatures
from emberfl_shared.wire.protocol import TaskCode
from emberfl_shared.wire.troubles import ERROR_MEANINGS

SCORED_SAMPLES = 20


def install(request: Try) -> Failed | None:
    """The daemon has found the key among the trusted. Nothing is unpacked before it has signed."""
    signed = request.offer.publication
    forged = Failed(error="bad_signature", detail=ERROR_MEANINGS["bad_signature"])
    if not signatures.is_signed(signed):
        return forged
    if request.archive is None:
        return None
    with request.archive.open("rb") as file:
        packed = file.read(archives.MAX_PACKED_BYTES + 1)
    if hashlib.sha256(packed).hexdigest() != signed.sha256:
        return forged
    try:
        archives.unpack(packed, request.folder)
    except EmberError as error:
        return Failed(error="bad_archive", detail=str(error))
    return None


async def take_a_step(request: Try) -> Tried | Failed:
    offer, signed = request.offer, request.offer.publication
    settings: dict[str, Any] = dict(offer.recipe or {}) | {"task": signed.task, "name": "trial"}
    job = JobSpec.model_construct(**settings, evaluation_samples=SCORED_SAMPLES)
    shutil.rmtree(request.scratch, ignore_errors=True)
    trial = TrialRun(request.scratch, request.source, job, request.threads, request.accelerator)
    try:
        task = await trial.inspect()
        if (task.name, task.version) != (signed.task, signed.version):
            detail = f"its class is version {task.version} of {task.name}"
            return Failed(error="wrong_task", detail=detail)
        trial.statistics = offer.statistics
        # Until a job has pooled its statistics, the device's own stand in.
        lacks_them = not (offer.statistics or offer.layout_sha256 or job.privacy.epsilon)
        if lacks_them and task.hooks.get("describe_data"):
            trial.statistics = await trial.describe()
        layout = await trial.initialize()
        await trial.take_first_step()
    except TrialRunError as error:
        return Failed(error=error.kind, detail=error.detail)
    finally:
        await trial.supervisor.close()
    code = TaskCode(
        version=task.version, digest=task.digest, needs=tuple(task.needs), validates=task.validates
    )
    return Tried(code=code, layout_sha256=layout)


def answer(request: Try) -> Tried | Failed:
    try:
        return install(request) or asyncio.run(take_a_step(request))
    except OSError as error:
        return Failed(error=kind_of_spool_error(error), detail=str(error))


if __name__ == "__main__":
    link = socket.socket(fileno=int(sys.argv[1]))
    link.setblocking(True)
    link.set_inheritable(False)
    mark_this_process(link.fileno())
    give_way()
    link.sendall(to_line(answer(Try.model_validate_json(link.makefile("rb").readline()))))
