"""Jobs on the real service, database and blob store, under a seeded schedule of mishaps.

There is one thread. Wherever a call lets go of the database or turns to a blob, the storm may run
another call there and then, or end the aggregator. That stands for threads and replicas.
"""

import random
from collections import Counter
from contextlib import contextmanager
from functools import partial
from unittest import mock

from sqlmodel import select

from emberfl_aggregator.service import queries
from emberfl_aggregator.service.access import credentials
from emberfl_aggregator.service.actions import Actor
from emberfl_aggregator.service.context import Aggregator, Heartbeats
from emberfl_aggregator.service.devices import check_ins, device_actions, enrolment
from emberfl_aggregator.service.jobs import job_actions
from emberfl_aggregator.service.refusals import ConflictError, NotFoundError, OverError
from emberfl_aggregator.service.rounds import masked_rounds, unmasking
from emberfl_aggregator.service.transfers import uploads
from emberfl_aggregator.service.upkeep import background
from emberfl_aggregator.store.tables import (
    METADATA,
    AssignmentRow,
    ConstantRow,
    EventRow,
    JobRow,
    RoundRow,
)
from emberfl_shared.errors import BadBlobError
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.system.durable import sha256_of
from emberfl_shared.views import TokenRequest
from emberfl_shared.wire.protocol import Enrolment
from emberfl_shared.wire.trust import JoinToken, Trust
from tests.proof.ledger import Ledger
from tests.proof.storm_device import STEPS, TICK_SECONDS, TRAINING, NoAnswerError, StormDevice

STORMY_TICKS, CALM_TICKS = 60, 700  # A device may have to sit out an hour's rest.
CALLS_A_TICK = 5
JOBS = ("job", "other")
JUMPS = (30, 3600, 3e7)


class Crash(BaseException):
    pass


class Replica(Aggregator):
    def __init__(self, storm):
        trust = Trust(ca=None, server_name=None)
        super().__init__(
            storm.stores, ["https://localhost"], trust, Heartbeats(), lambda: storm.now
        )
        self.storm, self.dead, self.at_chores = storm, False, False
        if storm.replica_count > 1:
            self.replica = storm.token(4)

    @contextmanager
    def transaction(self, **options):
        self.storm.interrupt()
        self._may_crash()
        with super().transaction(**options) as tx:
            yield tx
            self._may_crash()
        self._may_crash()
        self.storm.interrupt()

    def _may_crash(self):
        if self.dead or self.storm.happens("aggregator crashes", 0.004):
            self.dead = True
            raise Crash


class ServiceStorm:
    device_type, rounding = StormDevice, 0

    def __init__(self, seed, stores):
        self.random = draw = random.Random(seed)
        self.stores, self.seen, self.trace = stores, Counter(), []
        self.now, self.tick, self.stormy = 1_800_000_000.0, 0, False
        self.replica_count = draw.choice([1, 2])
        self.devices = [self.device_type(self, f"d{n}") for n in range(draw.randint(3, 6))]
        self.trainers = list(self.devices)
        fastest = max(self.devices, key=lambda device: device.steps_a_tick)
        self.mislabelled = draw.choice([None, None, fastest])
        self.specs = [self._job(name, seed) for name in JOBS[: draw.choice([1, 2])]]
        self.ledgers = {
            spec.name: Ledger(spec.most_staleness, self.rounding) for spec in self.specs
        }
        self.replicas, self._delayed, self._undo, self._calling = [], [], [], []

    def run(self):
        stream = self.stores.uploads.stream

        def interrupted(*arguments):
            self.interrupt()
            return stream(*arguments)

        with (
            mock.patch("secrets.token_hex", self.token),
            mock.patch.object(self.stores.uploads, "stream", interrupted),
        ):
            self._set_up()
            while (states := self._audit()) != {"finished"}:
                assert "failed" not in states, self._stuck()
                assert self.tick < STORMY_TICKS + CALM_TICKS, self._stuck()
                self._one_tick()
            self.stormy = False
            self._wind_up()
        return self

    def token(self, size):
        return self.random.randbytes(size).hex()

    def happens(self, what, chance):
        if happened := self.stormy and self.random.random() < chance:
            self.seen[what] += 1
            self.trace.append((self.tick, what))
        return happened

    def interrupt(self):
        if len(self._calling) == 1 and self.happens("interleavings", 0.15):
            self.now += self.random.choice([0, 0, 5])  # long enough for a replica to take over
            actions = [self._deliver_delayed] * 3 + [self._chores, self._operate]
            self.random.choice([*actions, partial(self._step, self.random.choice(self.devices))])()

    def _job(self, name, seed):
        """With the default defences. It takes six of a device's turns to quarantine it."""
        draw = self.random
        policy = draw.choice(
            [{"replacement": "fedfm"}, {"reproducible": True}, {"over_select": 1}, {"close_at": 2}]
            + [{"late_rounds": rounds} for rounds in (1, 2, 8, 8)]
        )
        accuses = self.mislabelled and name == JOBS[0]
        return JobSpec(
            name=name,
            task="task",
            rounds=9 if accuses else draw.randint(3, 5),
            devices_per_round=len(self.devices) if accuses else draw.randint(2, 3),
            steps=STEPS,
            checkpoint=4,
            deadline=draw.choice([24, 40, 80, "auto"]),
            seed=seed,
            keep_models=2,
            **policy,
        )

    def _set_up(self):
        with self.stores.database.write() as session:
            for table in reversed(METADATA.sorted_tables):
                if table is not ConstantRow.__table__:
                    session.exec(table.delete())
        for prefix in ("jobs", uploads.UPLOADS, unmasking.SETS):
            self.stores.blobs.delete_below(prefix)
        self.replicas = [Replica(self) for _ in range(self.replica_count)]
        first = self.replicas[0]
        token = credentials.create_token(
            first, Actor("operator"), TokenRequest(uses=len(self.devices))
        )
        secret = JoinToken.decode(token.token).secret
        for device in self.devices:
            details = {"name": device.name, "credential": device.credential, "tasks": device.tasks}
            details["holder_key"] = device.holder_key
            enrolment.enrol(first, Enrolment(join_secret=secret, **details))
        for spec in self.specs:
            job_actions.submit(first, "operator", spec)

    def _one_tick(self):
        self.tick, self.now = self.tick + 1, self.now + TICK_SECONDS
        self.stormy = self.tick <= STORMY_TICKS
        if self.happens("clock jumps", 0.06):
            self.now += self.random.choice(JUMPS) * self.random.choice((-1, 1))
        for number, replica in enumerate(self.replicas):
            if replica.dead and not self.happens("ticks of downtime", 0.4):
                self.replicas[number] = started = Replica(self)
                self._serve(partial(background.sweep, forgive=self.replica_count == 1), started)
        self._run_devices([device for device in self.devices if device.dark_until <= self.tick])
        for _ in range(len(self._delayed)):
            if not self.happens("ticks for which a call was held up", 0.7):
                self._deliver_delayed()
        if self._undo and not self.happens("ticks of an operator's hold", 0.6):
            self._undo = [undo for undo in self._undo if self._serve(undo) is not None]
        self._operate()
        self._serve(background.sweep)
        if not self.happens("slow chores", 0.3):
            self._chores()

    def _run_devices(self, awake):
        self._check_in(awake)
        for device in awake:
            if device.script and device.call is TRAINING:
                device.go_on(None)
        for device in self.random.sample(awake * CALLS_A_TICK, len(awake) * CALLS_A_TICK):
            self._step(device)
            if self.happens("device cuts", 0.02 if device.script else 0.002):
                until = self.tick + self.random.choice([1, 2, 8, 20])
                device.cut(until, wipe=self.random.random() < 0.4)

    def _check_in(self, devices):
        calls = {device: device.check_in() for device in devices}
        for call in calls.values():
            if self.happens("duplicates", 0.03):
                self._delayed.append(partial(check_ins.check_in, calls=[call]))
        heard = [device for device in devices if not self.happens("lost calls", 0.1)]
        answers = self._serve(partial(check_ins.check_in, calls=[calls[d] for d in heard]))
        for device, answer in zip(heard, answers, strict=True) if type(answers) is list else ():
            if not isinstance(answer, ConflictError) and not self.happens("lost replies", 0.1):
                device.obey(answer.orders)

    def _step(self, device):
        script, call = device.script, device.call
        if script is None or call is TRAINING:
            return
        reply, device.call = NoAnswerError(), TRAINING  # An interleaving finds it waiting.
        if self.happens("delayed calls", 0.05):
            self._delayed.append(call)
        elif not self.happens("lost calls", 0.04):
            if self.happens("duplicates", 0.15):
                self._delayed.append(call)
            answer = self._serve(call)
            reply = reply if self.happens("lost replies", 0.06) else answer
        device.go_on(reply)

    def _deliver_delayed(self):
        if self._delayed:
            self._serve(self._delayed.pop(self.random.randrange(len(self._delayed))))

    def _chores(self):
        if idle := [r for r in self.replicas if not (r.dead or r.at_chores)]:
            replica = self.random.choice(idle)
            collect, replica.at_chores = replica.chores_due.is_set(), True
            replica.chores_due.clear()
            self._serve(partial(background.do_chores, collect=collect), replica)
            replica.at_chores = False

    def _operate(self):
        if self.happens("pauses", 0.02):
            job = self.random.choice(self.specs).name
            self._undo.append(partial(_steer_job, job_actions.resume, job))
            self._serve(partial(_steer_job, job_actions.pause, job))
        elif self.happens("quarantines", 0.05):
            name = self.random.choice(self.trainers).name
            steer = partial(device_actions.steer, actor=Actor("operator"), name=name)
            self._undo.append(partial(steer, action="release"))
            self._audit()
            with self._calm():  # The ledger has to know whether, and when, it took effect.
                with self.stores.database.read() as session:
                    frozen = {row.job for row in masked_rounds.frozen_rounds(session).values()}
                if self._serve(partial(steer, action="quarantine")) is None:
                    for job in self.ledgers.keys() - frozen:
                        self.ledgers[job].withdraw(name)

    @contextmanager
    def _calm(self):
        stormy, self.stormy = self.stormy, False
        yield
        self.stormy = stormy

    def _serve(self, call, replica=None):
        """The reply, or one of the refusals that an honest device may get."""
        replica = replica or self.random.choice(self.replicas)
        name = getattr(call, "func", call).__name__
        self._calling.append(call)
        try:
            reply = NoAnswerError() if replica.dead else call(replica)
        except Crash:
            reply = NoAnswerError()
        except (ConflictError, NotFoundError, OverError) as refusal:
            reply = refusal
        except (BadBlobError, FileNotFoundError):
            if not name.startswith("download"):  # Its blob may go once its assignment has ended.
                raise
            reply = NoAnswerError()
        finally:
            self._calling.pop()
        self.seen["calls"] += 1
        self.trace.append((self.tick, name, repr(reply) if isinstance(reply, Exception) else "ok"))
        if name == "do_chores":
            self._audit()
        return reply

    def _audit(self):
        """Returns the jobs' states."""
        with self.stores.database.read() as session, self._calm():
            return {self._audit_job(session, *pair) for pair in self.ledgers.items()}

    def _audit_job(self, session, job, ledger):
        closed = queries.trained_rounds(job).where(RoundRow.number > ledger.rounds)
        for row in session.exec(closed.order_by(RoundRow.number)):
            ledger.close(self.replicas[0].models.read(job, row.model), row.quorum)
            self.trace.append((self.tick, "closed", job, row.number, row.model))
        for assignment in queries.undecided_in(session, job):
            entry = ledger.entries.get(assignment.id)
            assert not (entry and entry.acknowledged), "an acknowledged update is asked for"
            if entry and entry.checkpoint_step >= 0:
                assert assignment.checkpoint_step >= entry.checkpoint_step, "a checkpoint is lost"
                upload = uploads.Upload(entry.device, assignment.id, assignment.checkpoint)
                stored = uploads.finished(self.replicas[0], session, upload)
                assert sha256_of(stored.stream()) == upload.sha256
        return session.get_one(JobRow, job).state

    def _wind_up(self):
        for spec in self.specs:
            self.ledgers[spec.name].audit()
            assert self.ledgers[spec.name].rounds == spec.rounds
        self.replicas = [Replica(self)]
        while self._delayed:
            self._deliver_delayed()
        background.do_chores(self.replicas[0])
        assert not self.stores.blobs.children(uploads.UPLOADS), "uploads were left behind"
        assert not self.stores.blobs.children(unmasking.SETS), "answers were left behind"
        with self.stores.database.read() as session:
            marks = [mark[0] for row in session.exec(select(AssignmentRow)) for mark in row.marks]
            accused = set(
                session.exec(select(EventRow.device).where(EventRow.kind == "quarantined"))
            )
        assert accused <= {self.mislabelled and self.mislabelled.name}, "an honest one is accused"
        entries = [entry for ledger in self.ledgers.values() for entry in ledger.entries.values()]
        counted = [entry for entry in entries if entry.counted_in]
        self.seen["rounds"] = sum(spec.rounds for spec in self.specs)
        self.seen["updates"], self.seen["second jobs"] = len(counted), len(self.specs) - 1
        self.seen["wrong labels caught"] = len(accused)
        self.seen["late updates"] = sum(entry.counted_in > entry.made_for for entry in counted)
        self.seen["calls for a stand-in"] = marks.count("doubted")

    def _stuck(self):
        with self.stores.database.read() as session:
            rows = [queries.latest_round(session, job) for job in self.ledgers]
            return [f"{row.job}: round {row.number} is {row.state}, {row.reason}" for row in rows]


def _steer_job(action, job, aggregator):
    action(aggregator, Actor("operator"), job)
