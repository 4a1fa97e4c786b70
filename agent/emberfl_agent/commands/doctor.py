"""`emberfl-agent doctor`. It takes no lock and never checks in, so a running agent is left be."""

import asyncio
import os
import platform
import shutil
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from humanize import naturalsize
from pydantic import ValidationError

from emberfl_agent.commands.findings import Finding, Status, failure
from emberfl_agent.commands.keys import check_key
from emberfl_agent.commands.resource_checks import (
    FreeMemory,
    judge_concerns,
    judge_memory,
    judge_processor,
)
from emberfl_agent.commands.trial_run import TrialRunError, result_of, trial_run
from emberfl_agent.daemon import power
from emberfl_agent.daemon.agent import Learned
from emberfl_agent.status import Status as AgentStatus
from emberfl_agent.status import read_status
from emberfl_agent.storage.home import AgentSettings, Home
from emberfl_agent.storage.published_tasks import PublishedTasks
from emberfl_agent.storage.state_file import StateFile
from emberfl_agent.system import hardware
from emberfl_agent.trainer_messages import Accelerator, TaskSource
from emberfl_shared.client.joining import Membership
from emberfl_shared.client.link import Link, RefusedError, UnreachableError
from emberfl_shared.errors import EmberError
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.wire.conditions import AS_EXPECTED, Concerns

SELF_TEST = TaskSource(task="emberfl_agent.trainer.self_test:SelfTest", data=Path("/"))
# Only the second step has the optimizer's state and a checkpoint in memory beside it.
BRIEFLY = {"steps": 2, "epochs": None, "evaluation_samples": 20}
ANY_JOB = JobSpec(name="doctor", task="any").model_copy(update=BRIEFLY)
PATIENCE_SECONDS = 1800.0  # for one trial; an emulated processor needs minutes
LINK_SECONDS = 15.0
LEAST_FREE_BYTES, AMPLE_FREE_BYTES = 16 << 20, 256 << 20
DAY_SECONDS = 86_400


async def examine(
    home: Home, extra_task: TaskSource | None, job: JobSpec | None
) -> AsyncIterator[Finding]:
    try:
        settings = home.settings()
    except (EmberError, OSError) as error:
        settings = AgentSettings()
        remedy = "Correct the file, and run this as the agent's user. Defaults are used below."
        yield Finding("settings", "failed", str(error), remedy)
    yield check_clock(time.time(), Path(__file__).stat().st_mtime)
    yield check_disk(home.spool.path)
    for finding in check_paths(settings) if os.getenv("EMBERFL_AGENT_IS_SERVICE") else ():
        yield finding
    for sensor in power.probe(settings):
        status: Status = "ok" if sensor.ok else "failed"
        yield Finding(f"sensor {sensor.name}", status, sensor.detail, sensor.remedy)
    yield await _check_link(home)
    if os.access(home.key_holder, os.F_OK):
        yield check_key(home)
        if not (settings.tasks or extra_task or job):  # It needs no torch.
            return
    tasks, lacking = _present_code(home, settings)
    for finding in lacking:
        yield finding
    async for finding in _check_training(
        settings, tasks, extra_task, job, await _service_status(home)
    ):
        yield finding


def _present_code(
    home: Home, settings: AgentSettings
) -> tuple[dict[str, TaskSource], list[Finding]]:
    """The published version of each task, where the device has taken one."""
    try:
        published = PublishedTasks(home.published, settings.trusted_keys)
    except (EmberError, OSError) as error:
        return {}, [Finding("published code", "failed", str(error))]
    tasks, lacking = {}, []
    for name, task in settings.tasks.items():
        if present := published.source_for(name, task.source, None, None):
            tasks[name] = TaskSource(task=present, data=task.data)
        else:
            lacking.append(Finding(f"task {name}", "skipped", "it awaits its published code"))
    return tasks, lacking


def check_clock(now: float, installed: float) -> Finding:
    reading = time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(now))
    if now > installed - DAY_SECONDS:
        return Finding("clock", "ok", f"it reads {reading}")
    return Finding(
        "clock",
        "warning",
        f"it reads {reading}, which is before emberfl was installed",
        "Run `timedatectl set-ntp true`. Training hours and public certificates need the time.",
    )


def check_disk(spool: Path) -> Finding:
    try:
        folder = next(path for path in (spool, *spool.parents) if path.exists())
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(bytes(4096))
        free = shutil.disk_usage(folder).free
    except OSError as error:
        return Finding(
            "disk",
            "failed",
            f"cannot write to {spool}: {error.strerror}",
            "Run this as the agent's user. Replace a card that has turned read-only or is full.",
        )
    detail = f"{naturalsize(free, binary=True)} free for {spool}"
    if free >= AMPLE_FREE_BYTES:
        return Finding("disk", "ok", detail)
    remedy = "Free some space: a round needs several times the size of its model."
    return Finding("disk", "failed" if free < LEAST_FREE_BYTES else "warning", detail, remedy)


def check_paths(settings: AgentSettings) -> Iterator[Finding]:
    """The service has a /tmp of its own, and this command does not."""
    sensors = settings.sensors
    named = [sensors.pisugar, sensors.file, *(sensors.command or ())[:1]]
    named += [path for task in settings.tasks.values() for path in (task.source, task.data)]
    for path in map(str, named):
        if path.startswith(("/tmp/", "/var/tmp/")):
            remedy = 'Move it out of the temporary folder. For PiSugar, use "127.0.0.1:8423".'
            yield Finding("path", "failed", f"the service does not see {path}", remedy)


async def _check_link(home: Home) -> Finding:
    try:
        if not home.has_joined():
            return Finding("link", "skipped", f"no device has joined from {home.path} yet")
        membership, credential = home.membership(), home.identity().credential
    except (EmberError, OSError) as error:
        return Finding("link", "failed", str(error), "Run this as the agent's user, or join again.")
    learned = StateFile(home.state / "addresses.json", Learned()).value.addresses
    causes = []
    for address in dict.fromkeys([*learned, *membership.addresses]):
        try:
            await asyncio.wait_for(_knock(membership, address, credential), LINK_SECONDS)
        except (UnreachableError, asyncio.TimeoutError) as error:
            causes.append(f"{address}: {str(error) or 'no answer'}")
        except RefusedError as refusal:
            remedy = "Join again from a new home, with a token from `emberfl token create`."
            return Finding("link", "failed", refusal.detail, remedy)
        else:
            return Finding("link", "ok", f"{address} knows this device as {membership.name}")
    remedy = "Check that the aggregator runs, and that the network lets this device reach its port."
    return Finding("link", "failed", "; ".join(causes), remedy)


async def _knock(membership: Membership, address: str, credential: str) -> None:
    """Asks for work that does not exist, which tests the credential and changes nothing."""
    path = f"/device/assignments/doctor/checkpoints/{'0' * 64}"
    async with Link(membership, [address], credential) as link:
        try:
            async with link.request("GET", path, expect=()):
                pass
        except RefusedError as refusal:
            if refusal.status not in (404, 410):
                raise


async def _service_status(home: Home) -> AgentStatus | None:
    with suppress(EmberError, OSError, ValidationError):  # Other checks name what is wrong.
        found = await asyncio.to_thread(read_status, home)
        return found if found.running else None
    return None


def check_service_gpu(service: AgentStatus | None) -> Finding:
    """The service has a sandbox that this command is outside of, so only its own word counts."""
    if service and service.telemetry and (processor := service.telemetry.processor):
        return judge_processor("service gpu", processor, service.processor_detail)
    state = "has not tried it yet" if service else "is not running"
    return Finding("service gpu", "skipped", f"the agent {state}, and may not see what this sees")


async def _check_training(
    settings: AgentSettings,
    tasks: dict[str, TaskSource],
    extra_task: TaskSource | None,
    job: JobSpec | None,
    service: AgentStatus | None,
) -> AsyncIterator[Finding]:
    limit = service.memory_limit if service else None
    trial = partial(_trial, threads=settings.threads, limit=limit)
    torch, *_ = await trial("torch", SELF_TEST, ANY_JOB, "cpu")
    yield replace(torch, detail=f"{_torch_build()}: {torch.detail}")
    jobs = {job.task: job} if job else {}
    if extra_task:
        tasks, jobs = {extra_task.task: extra_task}, {extra_task.task: job} if job else {}
    if torch.status == "failed":
        for name in tasks:
            yield Finding(f"task {name}", "skipped", "torch has to work first")
        return
    on = settings.accelerator
    if on == "cuda" or (on == "auto" and (hardware.has_gpu() or _has_cuda_libraries())):
        gpu, *_ = await trial("gpu", SELF_TEST, ANY_JOB, on)
        yield gpu
        if gpu.status != "skipped":
            yield check_service_gpu(service)
        on = on if gpu.status == "ok" else "cpu"
    if job and not jobs.keys() & tasks.keys():
        remedy = "Offer it with `emberfl-agent task add TASK --data DIR`."
        yield Finding(f"task {job.task}", "failed", "this device does not offer it", remedy)
    elif not (tasks or settings.tasks):
        yield Finding("task", "skipped", "this device offers no task yet")
    for name, source in tasks.items():
        spec = jobs[name].model_copy(update=BRIEFLY) if name in jobs else ANY_JOB
        known = service.concerns.get(name) if service else None
        for finding in await trial(f"task {name}", source, spec, on, known=known):
            yield finding


async def _trial(
    check: str,
    source: TaskSource,
    job: JobSpec,
    on: Accelerator,
    *,
    threads: int | None,
    limit: int | None,
    known: Concerns | None = None,
) -> list[Finding]:
    """The first says whether it trained."""
    memory = FreeMemory.now(limit)
    async with trial_run(source, job, threads, on) as trial:
        loaded = False
        try:
            await asyncio.wait_for(trial.inspect(), PATIENCE_SECONDS)
            loaded = True
            await asyncio.wait_for(trial.initialize(), PATIENCE_SECONDS)
            result = result_of(await asyncio.wait_for(trial.train("trial"), PATIENCE_SECONDS))
        except asyncio.TimeoutError:
            detail = f"no step after {PATIENCE_SECONDS / 60:.0f} minutes"
            return [Finding(check, "failed", detail, "Look for a hung mount, or heavy swapping.")]
        except TrialRunError as error:
            guessed = loaded and job is ANY_JOB and source is not SELF_TEST
            return [_explain(check, error, may_lack_params=guessed, has_model=trial.has_model)]
    gpu = trial.supervisor.gpu
    if check == "gpu" and gpu.processor and gpu.processor != "gpu":
        return [judge_processor(check, gpu.processor, gpu.detail)]
    samples = "" if source is SELF_TEST else f"{result.samples:,} samples; "
    place = "cuda" if gpu.processor == "gpu" else "cpu"
    findings = [
        Finding(check, "ok", f"{samples}a step ran on {place} in {result.step_seconds:.3g} s")
    ]
    if gpu.processor and gpu.processor not in AS_EXPECTED:
        findings.append(judge_processor(f"gpu of {check}", gpu.processor, gpu.detail))
    findings += judge_concerns(result.concerns, f" of {check}")
    if known and known.data and not result.concerns.data:  # A round reads far more than a trial.
        detail = f"in the agent's last round: {known.data.sentence()}"
        findings.append(Finding(f"data of {check}", "warning", detail, "Its log names the files."))
    if source is SELF_TEST:
        return findings
    return [*findings, judge_memory(f"memory of {check}", trial.peak_memory, memory)]


def _explain(
    check: str, error: TrialRunError, *, may_lack_params: bool, has_model: bool
) -> Finding:
    last_line = error.detail.strip().rpartition("\n")[2]
    suspicious = error.kind == "task_error" and (not has_model or error.lacked_key)
    if may_lack_params and (suspicious or error.kind == "bad_params"):
        remedy = "Run this again with --job job.toml."
        return Finding(check, "warning", f"it may need a job's [params]: {last_line}", remedy)
    return failure(
        check, error.kind, last_line if error.kind == "missing_package" else error.detail
    )


def _torch_build() -> str:
    """From its files, as importing it may be fatal."""
    try:
        return f"{metadata.version('torch')} on {platform.machine()}"
    except metadata.PackageNotFoundError:
        return "not installed"


def _has_cuda_libraries() -> bool:
    spec = find_spec("torch")
    return bool(spec and spec.origin and any(Path(spec.origin).parent.glob("lib/*torch_cuda*")))
