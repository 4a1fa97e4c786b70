"""Gives a real trainer real work with no aggregator, in a spool of its own."""

import os
import secrets
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from emberfl_agent.daemon.supervision.supervisor import Supervisor
from emberfl_agent.storage.home import AgentSettings
from emberfl_agent.storage.job_state import JobState
from emberfl_agent.storage.spool import Spool
from emberfl_agent.trainer_messages import (
    Accelerator,
    Failed,
    Finished,
    Inspect,
    Inspected,
    Observed,
    Report,
    Saved,
    SaveFailed,
    Stepped,
    TaskSource,
    Watch,
    Work,
)
from emberfl_shared import codec
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.statistics import pooling
from emberfl_shared.system.durable import read_chunks, sha256_of
from emberfl_shared.tensors import Tensors, from_safetensors, to_safetensors
from emberfl_shared.updates.pipeline import UpdatePipeline
from emberfl_shared.wire.job_updates import AcceptedUpdate
from emberfl_shared.wire.layout import Layout, averaged, kept, layout_sha256, local
from emberfl_shared.wire.privacy import LEAST_COUNT
from emberfl_shared.wire.protocol import Assignment, AssignmentKind, Plan, Result
from emberfl_shared.wire.statistics import Statistics

ASSIGNMENT = "trial"  # Every run has this id, since the noise under epsilon follows from it.


class TrialRunError(Exception):
    def __init__(self, failed: Failed | SaveFailed) -> None:
        super().__init__(failed.detail)
        self.kind, self.detail = failed.error, failed.detail
        self.lacked_key = isinstance(failed, Failed) and failed.lacked_key
        if isinstance(failed, Failed) and failed.data:
            self.detail += f". {failed.data.sentence()}"


class TrialRun:
    def __init__(
        self, folder: Path, source: TaskSource, job: JobSpec, threads: int | None, on: Accelerator
    ) -> None:
        self.supervisor = Supervisor()
        # There is no key holder, and masks change no training.
        unmasked = {"secure_aggregation": False, "least_count": LEAST_COUNT}
        self.job = job.model_copy(update={"privacy": job.privacy.model_copy(update=unmasked)})
        self.accelerator = on
        self.peak_memory = 0  # of any of its trainers
        self._spool, self._source = Spool(folder), source
        self._work, self._state = self._spool.work(ASSIGNMENT), JobState(folder / "job-state")
        self._latest_run = ""
        self._threads = threads
        self._secret = secrets.token_hex(32)
        self._layout: Layout = {}
        self._base: Tensors = {}
        self._model: str | None = None
        self._frozen: str | None = None
        self._local_start: str | None = None
        self.statistics: Statistics = {}

    @property
    def has_model(self) -> bool:
        return self._model is not None

    @property
    def local_names(self) -> list[str]:
        return list(local(self._layout))

    async def inspect(self) -> Inspected:
        *_, last = [r async for r in self.supervisor.ask(Inspect(task=self._source.task))]
        if isinstance(last, Failed):
            raise TrialRunError(last)
        assert isinstance(last, Inspected)
        return last

    async def describe(self) -> Statistics:
        """Of this device's data alone. They stand in for the fleet's, if the job has those."""
        report = result_of(await self._run("statistics", "describe", None)).report
        assert report
        statistics = pooling.pool(report)
        self.statistics = statistics if self.job.statistics else {}
        return statistics

    async def initialize(self) -> str:
        """Returns the hash of the model's layout."""
        if self.job.statistics and not self.statistics:
            await self.describe()
        result = result_of(await self._run("first", "initialize", None))
        tensors = codec.decode(self._update(result), {})
        layout = self._layout = result.layout or {}
        self._base = {name: tensors[name] for name in averaged(layout)}
        self._model = self._store(self._base)
        self._frozen = self._store({name: tensors[name] for name in kept(layout)})
        if self.local_names:
            self._local_start = self._store({name: tensors[name] for name in self.local_names})
        return layout_sha256(layout)

    async def train(self, name: str, watch: Watch | None = None) -> list[Report]:
        """A run resumes the last if it has its name. `watch.await_kill` ends it in a SIGKILL."""
        return await self._run(name, "train", watch)

    async def take_first_step(self) -> None:
        """Of a round of its real length, which a task's schedule may depend on."""
        await self._run("step", "train", None, one_step=True)

    async def train_last_round(self) -> None:
        """Briefly, and under another device's name."""
        await self._run("last", "train", None, last=True)

    def tensors(self, result: Result) -> Tensors:
        """Those of the latest run's update, and the local ones that it leaves on the device."""
        assert result.sha256
        pipeline = UpdatePipeline(self.job.recipe(), self._layout, self._base)
        tensors = dict(pipeline.decode(self._update(result)))
        update = AcceptedUpdate(
            job=self._state.path.name, assignment=ASSIGNMENT, sha256=result.sha256
        )
        for path in self._state.files("local", update):
            tensors |= from_safetensors(path.read_bytes())
        return tensors

    def _update(self, result: Result) -> Iterator[bytes]:
        assert result.sha256
        return read_chunks(self._work.update_path(result.sha256))

    async def _run(
        self,
        name: str,
        kind: AssignmentKind,
        watch: Watch | None,
        *,
        last: bool = False,
        one_step: bool = False,
    ) -> list[Report]:
        ledger = self._spool.path / "ledger"
        if name != self._latest_run:
            for folder in (self._work.path, self._state.path, ledger):
                shutil.rmtree(folder, ignore_errors=True)
            self._latest_run = name
        kills = watch is not None and watch.await_kill
        saves = [watch.cut_step if watch else 1] if kills or not watch else []  # It takes memory.
        # Runs are compared, so they must draw alike.
        recipe = self.job.recipe().model_copy(update={"reproducible": True})
        assignment = Assignment(
            id=ASSIGNMENT,
            kind=kind,
            job=self.job.name,
            round=self.job.rounds if last else 1,
            rounds=self.job.rounds,
            attempt=1,
            recipe=recipe.model_copy(update={"steps": 2}) if last else recipe,
            plan=Plan(interval=None, saves=saves, reason="a trial run"),
            seconds_left=self.job.deadline_seconds,
            model=self._model,
            frozen=self._frozen,
            local_start=self._local_start,
            statistics=self.statistics,
            evaluation_samples=self.job.evaluation_samples,
            label_check_samples=20,
        )
        work = Work(
            assignment=assignment,
            device="another" if last else "trial",
            source=self._source,
            spool=self._spool.path,
            job_state=self._state.path,
            ledger=ledger,
            sealing_secret=self._secret,
            packed=[],
            threads=self._threads,
            accelerator=self.accelerator,
            may_be_inexact=not self.job.reproducible,
            min_samples=1,  # Nothing leaves the device.
            front_megabytes=0 if self.job.reproducible else AgentSettings().front_cache_megabytes,
            watch=watch,
        )
        reports: list[Report] = []
        async for report in self.supervisor.ask(work):
            self.peak_memory = max(self.peak_memory, self.supervisor.peak_memory)
            if isinstance(report, Failed | SaveFailed):
                raise TrialRunError(report)
            reports.append(report)
            if (kills and _is_past(saves[0], reports)) or (
                one_step and isinstance(report, Stepped)
            ):
                await self.supervisor.close()
        return reports

    def _store(self, tensors: Tensors) -> str:
        content = to_safetensors(tensors)
        self._spool.save_model(sha256 := sha256_of([content]), content)
        return sha256


@asynccontextmanager
async def trial_run(
    source: TaskSource, job: JobSpec, threads: int | None, on: Accelerator
) -> AsyncIterator[TrialRun]:
    with tempfile.TemporaryDirectory(prefix="emberfl-trial-") as folder:
        trial = TrialRun(Path(folder), source, job, threads, on)
        try:
            yield trial
        finally:
            await trial.supervisor.close()


def result_of(reports: list[Report]) -> Result:
    assert isinstance(reports[-1], Finished)
    return reports[-1].result


def give_way() -> None:
    """A running agent's trainer gets the processor first, and ours dies first for memory."""
    os.nice(5)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _is_past(step: int, reports: list[Report]) -> bool:
    """Whether that step is on disk, and a later one is there to be lost."""
    saved = any(isinstance(report, Saved) and report.step == step for report in reports)
    return saved and any(isinstance(r, Observed) and r.step > step for r in reports)
