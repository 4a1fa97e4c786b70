"""A device as a script of service calls, which it yields for the storm to deliver or not."""

import hashlib
from functools import partial

import numpy as np

from emberfl_aggregator.service.devices import check_ins
from emberfl_aggregator.service.refusals import ConflictError, NotFoundError, OverError
from emberfl_aggregator.service.rounds import deliveries
from emberfl_aggregator.service.transfers import downloads, uploads
from emberfl_shared import codec
from emberfl_shared.wire.protocol import (
    CheckIn,
    CheckpointNote,
    Failure,
    Progress,
    RemoteCheckpoint,
    Result,
    Telemetry,
)
from emberfl_shared.wire.trust import hash_secret
from tests.proof.ledger import WEIGHTS
from tests.support.scripted import RIGHT, SHIFTED

STEPS, TICK_SECONDS = 12, 8.0
TRAINING = None  # yielded to let a tick go by


class NoAnswerError(Exception):
    pass


class StormDevice:
    tasks, holder_key, capabilities = ("task",), None, None

    def __init__(self, storm, name):
        self.storm, self.name, self.credential = storm, name, name.ljust(32, "-")
        self.samples = storm.random.randint(1, 5)
        self.steps_a_tick = storm.random.choice([12, 12, 6, 4, 2, 1])
        self.boots, self.dark_until, self.spool = 0, 0, {}
        self.progress = self.script = self.call = None

    def cut(self, until, *, wipe):
        self.boots, self.dark_until = self.boots + 1, until
        self.progress = self.script = None
        self.spool = {} if wipe else self.spool

    def check_in(self):
        message = CheckIn(
            run=f"run-{self.boots}",
            tasks=self.tasks,
            capabilities=self.capabilities,
            telemetry=Telemetry(power_cuts=self.boots),
            progress=self.progress,
        )
        return check_ins.Call(self.name, hash_secret(self.credential), message)

    def obey(self, orders):
        assignment = orders.assignment
        if assignment is None:
            self.progress = self.script = None
        elif not (self.script and self.progress.assignment == assignment.id):
            self.progress, self.script = Progress(assignment=assignment.id), self._work(assignment)
            self.go_on(None)

    def go_on(self, reply):
        try:
            is_error = isinstance(reply, Exception)
            self.call = self.script.throw(reply) if is_error else self.script.send(reply)
        except StopIteration:
            self.progress = self.script = None

    def _work(self, assignment):
        ledger = self.storm.ledgers[assignment.job]
        entry = ledger.entry(self, assignment)
        labels = SHIFTED if self is self.storm.mislabelled else RIGHT
        checked = {"label_check": labels} if assignment.label_check_samples else {}
        try:
            if assignment.kind == "evaluate":
                yield from self._score(assignment, entry, Result(**checked))
                return
            if assignment.kind == "initialize":
                layout = {"w": {"dtype": "float64", "shape": [WEIGHTS], "role": "parameter"}}
                tensors, base = {"w": np.zeros(WEIGHTS)}, {}
                details = {"layout": layout, "task_version": "1"}
            else:
                base = yield from persist(partial(self._model, assignment))
                yield from self._train(assignment, entry)
                tensors = ledger.trained(assignment, base)
                details = {"samples": self.samples, "step_seconds": self.progress.step_seconds}
            if not entry.sent and self.storm.happens("failures", 0.08):
                failure = Failure(error="task_error")
                yield from persist(partial(self._put, deliveries.accept_failure, failure))
                return
            content, result = self._packed(assignment, tensors, base, Result(**details, **checked))
            result = result.model_copy(update={"sha256": sha256_hex(content)})
            yield from persist(partial(self._hand_in, entry, content, result))
            entry.acknowledged = True
        except OverError:
            pass

    def _score(self, _assignment, _entry, result):
        yield from persist(partial(self._put, deliveries.accept_result, result))

    def _packed(self, _assignment, tensors, base, result):
        return b"".join(codec.encode(tensors, base)), result

    def _train(self, assignment, entry):
        step, remote = self.spool.get(assignment.id, 0), assignment.checkpoint
        if remote and remote.step > step:
            try:
                content = yield from persist(partial(self._checkpoint, assignment))
                assert sha256_hex(content) == remote.sha256
                step = remote.step
            except NotFoundError:  # The ledger has seen to it that a newer one took its place.
                pass
        start = {"start": f"start-{self.boots}", "started_from": step}
        start |= {"assignment": assignment.id, "step_seconds": TICK_SECONDS / self.steps_a_tick}
        self.progress = Progress(step=step, saved_step=step, **start)
        while step < STEPS:
            yield TRAINING
            step = self.spool[assignment.id] = min(step + self.steps_a_tick, STEPS)
            self.progress = Progress(step=step, saved_step=step, **start)
            if step in (4, 6, 8):
                content = f"{assignment.id} {self.boots} {step}".encode()
                yield from persist(partial(self._save, step, content))
                entry.checkpoint_step = max(entry.checkpoint_step, step)

    def _model(self, assignment):
        def download_model(aggregator):
            stored = downloads.model(aggregator, self.name, assignment.id, assignment.model, None)
            return codec.decode(stored.stream(), {})

        return (yield download_model)

    def _checkpoint(self, assignment):
        upload = uploads.Upload(self.name, assignment.id, assignment.checkpoint.sha256)

        def download_checkpoint(aggregator):
            return b"".join(downloads.checkpoint(aggregator, upload).stream())

        return (yield download_checkpoint)

    def _save(self, step, content):
        yield from self._upload(content, is_checkpoint=True)
        checkpoint = RemoteCheckpoint(step=step, sha256=sha256_hex(content))
        note = CheckpointNote(checkpoint=checkpoint, progress=self.progress, telemetry=Telemetry())
        yield from self._put(deliveries.accept_checkpoint, note)

    def _hand_in(self, entry, content, result):
        if not (entry.sent and self.storm.random.random() < 0.5):
            yield from self._upload(content, is_checkpoint=False)
        entry.sent = True
        yield from self._put(deliveries.accept_result, result)

    def _put(self, accept, message):
        yield call_of(accept, self.name, self.progress.assignment, message)

    def _upload(self, content, **kind):
        upload = uploads.Upload(self.name, self.progress.assignment, sha256_hex(content))
        offset = (yield call_of(uploads.create, upload, len(content), **kind)).offset
        while offset < len(content):
            part = content[offset : offset + self.storm.random.randint(1, 4 * len(content))]
            if self.storm.happens("damaged parts", 0.02):
                part = bytes(byte ^ 1 for byte in part)
            try:
                yield call_of(_append, upload, offset, part, **kind)
            except NotFoundError as error:
                raise ConflictError(error) from None
            offset += len(part)


def _append(aggregator, upload, offset, part, **kind):
    uploads.require_offset(uploads.position(aggregator, upload).offset, offset)
    (refusal,) = uploads.record(
        aggregator, [uploads.store(aggregator, upload, offset, [part], **kind)]
    )
    if refusal:
        raise refusal


def call_of(function, *arguments, **options):
    def call(aggregator):
        return function(aggregator, *arguments, **options)

    call.__name__ = function.__name__
    return call


def persist(attempt):
    while True:
        try:
            return (yield from attempt())
        except (NoAnswerError, ConflictError):
            pass


def sha256_hex(content):
    return hashlib.sha256(content).hexdigest()
