"""Stands where the daemon does, and drives the trainer in this process or as a real child."""

import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from emberfl_agent.storage.job_state import JobState
from emberfl_agent.storage.spool import Spool
from emberfl_agent.trainer.control import Control
from emberfl_agent.trainer.serving import answer
from emberfl_agent.trainer_messages import (
    REPORTS,
    Finished,
    Saved,
    Started,
    TaskSource,
    Work,
    to_line,
)
from emberfl_shared import codec
from emberfl_shared.system.durable import read_chunks, sha256_of
from emberfl_shared.tensors import to_safetensors
from emberfl_shared.wire.job_updates import JobStart
from emberfl_shared.wire.layout import averaged, kept, layout_sha256, local
from emberfl_shared.wire.protocol import Assignment, Plan, Recipe

TASKS = Path(__file__).with_name("tasks.py")


def every(steps):
    return Plan(interval=steps, reason="a test")


def saved_steps(reports):
    return [report.step for report in reports if isinstance(report, Saved)]


def run(work, on_report=lambda report, control: None):
    """All reports, the last one included."""
    reports, control = [], Control(work.assignment.plan)

    def send(report):
        reports.append(report)
        on_report(report, control)

    reports.append(answer((work, control), send))
    return reports


def result_of(work):
    last = run(work)[-1]
    assert isinstance(last, Finished), last
    return last.result


def cut_after(job, work, step):
    """Leave the spool as a cut just after that step's checkpoint would."""
    folder = job.spool.work(work.assignment.id).path
    copies = folder.with_name("kept")

    def copy(report, control):
        if isinstance(report, Saved) and report.step == step:
            copies.mkdir()
            for checkpoint in job.spool.work(work.assignment.id).checkpoints():
                shutil.copy(checkpoint.path, copies)

    result = run(work, copy)[-1].result
    shutil.rmtree(folder)
    copies.rename(folder)
    return result


def resume(work):
    reports = run(work)
    assert isinstance(reports[0], Started) and isinstance(reports[-1], Finished), reports
    return reports[0].step, reports[-1].result


class Job:
    """A job whose first model has been made and put into the spool.

    It is reproducible unless told otherwise, so that work of different names can be compared.
    """

    def __init__(self, spool, task, data, **recipe):
        self.spool, self.source = Spool(spool), TaskSource(task=task, data=data)
        defaults = {"task": "task", "params": {}, "seed": 0, "steps": 12, "batch_size": 8}
        defaults |= {"learning_rate": 0.03, "compression": "lossless", "reproducible": True}
        self.recipe = Recipe(**defaults | recipe)
        self.state = JobState(spool.with_name("job-state") / "job")
        self.pinned = {}
        self.first = result_of(self.work("first", kind="initialize"))
        self.layout = self.first.layout
        tensors = codec.decode(self.update("first", self.first), {})
        self.frozen = {name: tensors[name] for name in kept(self.layout)}
        self.local = {name: tensors[name] for name in local(self.layout)}
        self.pinned = {
            "task_version": self.first.task_version,
            "layout_sha256": layout_sha256(self.layout),
            "frozen": self.store(self.frozen) if self.frozen else None,
            "local_start": self.store(self.local) if self.local else None,
        }
        self.publish({name: tensors[name] for name in averaged(self.layout)})

    def store(self, tensors):
        content = to_safetensors(tensors)
        self.spool.save_model(sha256_of([content]), content)
        return sha256_of([content])

    def publish(self, tensors):
        self.base = tensors
        self.pinned["model"] = self.store(tensors)

    def work(self, name, *, interval=None, device="pi", packed=(), start=None, **assignment):
        defaults = {"id": name, "kind": "train", "job": "job", "round": 1, "attempt": 1}
        defaults |= {"recipe": self.recipe, "plan": every(interval), "seconds_left": 60}
        return Work(
            assignment=Assignment(**defaults | self.pinned | assignment),
            device=device,
            source=self.source,
            spool=self.spool.path,
            job_state=self.state.path,
            start=start or JobStart(),
            sealing_secret="ab" * 32,
            packed=packed,
            threads=1,
            ledger=self.spool.path.with_name("ledger"),
        )

    def update(self, name, result):
        return read_chunks(self.spool.work(name).update_path(result.sha256))

    def trained(self, name, result):
        return codec.decode(self.update(name, result), self.base)


class Child:
    def __init__(self, process, link):
        self.process, self.link, self._lines = process, link, link.makefile("rb")

    def send(self, command):
        self.link.sendall(to_line(command))

    def until(self, *kinds):
        while True:
            report = REPORTS.validate_json(self._lines.readline())
            if isinstance(report, kinds):
                return report
            assert report.type not in ("failed", "finished", "stopped"), report


@contextmanager
def child(*commands):
    """A trainer process that finds `commands` waiting. Leaving the block sends it SIGKILL."""
    ours, theirs = socket.socketpair()
    with ours:
        ours.sendall(b"".join(map(to_line, commands)))
        with theirs:
            command = [sys.executable, "-m", "emberfl_agent.trainer", str(theirs.fileno())]
            process = subprocess.Popen(command, pass_fds=[theirs.fileno()])
        try:
            yield Child(process, ours)
        finally:
            process.kill()
            process.wait()
