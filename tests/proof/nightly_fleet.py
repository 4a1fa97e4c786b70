"""A nightly job on the real service, database and blob store, with a moved clock.

Devices are scripted, and call the service's functions in place of its HTTP routes. They lose power
at work, and the aggregator crashes in runs and is down for hours or days. The job has a gate,
which about two runs in three pass. Devices do not fetch what is promoted.
"""

import hashlib
import random
from collections import Counter
from datetime import datetime, time, timedelta
from zoneinfo import ZoneInfo

import numpy as np

from emberfl_aggregator.service import queries
from emberfl_aggregator.service.access import credentials
from emberfl_aggregator.service.actions import Actor
from emberfl_aggregator.service.context import Aggregator, Heartbeats
from emberfl_aggregator.service.devices import check_ins, enrolment
from emberfl_aggregator.service.jobs import job_actions
from emberfl_aggregator.service.refusals import OverError
from emberfl_aggregator.service.rounds import deliveries
from emberfl_aggregator.service.transfers import downloads, uploads
from emberfl_aggregator.service.upkeep import background
from emberfl_aggregator.store.stores import Stores, StoreUrls
from emberfl_aggregator.store.tables import JobRow
from emberfl_shared import codec
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.views import TokenRequest
from emberfl_shared.wire.protocol import CheckIn, Enrolment, Result, Telemetry
from emberfl_shared.wire.trust import JoinToken, Trust, hash_secret
from tests.support.masked_fleet import CAPABLE

JOB, ZONE = "nightly", ZoneInfo("Europe/Berlin")
EVERY = f"30 2 * * * {ZONE}"  # Clocks skip that time in March, and show it twice in October.
WEIGHTS, HOUR, TICK_SECONDS = 1000, 3600, 8


def due_on(day):
    usual = datetime.combine(day, time(2, 30), ZONE).timestamp()
    return usual if datetime.fromtimestamp(usual, ZONE).hour == 2 else usual - HOUR / 2


class NightlyFleet:
    def __init__(self, folder, first_day, *, devices, cohort, rounds, mishaps=0.05):
        """`mishaps` is the chance of a cut in an assignment, and of a crash in a round."""
        self.folder, self.day, self.rounds, self._mishaps = folder, first_day, rounds, mishaps
        self.random, self.seen, self.now = random.Random(0), Counter(), due_on(first_day)
        self.down_until, self.aggregator, self.runs, self._next_run_at = 0, None, 0, 0
        self._boots = {f"sensor-{number}": 0 for number in range(devices)}
        self._dark_until = dict.fromkeys(self._boots, 0)
        self._stores = Stores(StoreUrls(folder))
        self._stores.claim()
        self._restart()
        token = credentials.create_token(self.aggregator, Actor("o"), TokenRequest(uses=devices))
        for name in self._boots:
            details = {"name": name, "credential": name.ljust(32, "-"), "tasks": ["task"]}
            secret = JoinToken.decode(token.token).secret
            enrolment.enrol(self.aggregator, Enrolment(join_secret=secret, **details))
        self._check_in(self._boots)
        plan = {"rounds": rounds, "devices_per_round": cohort, "deadline": 30, "every": EVERY}
        plan["promote"] = {"name": "bearings", "if_better": "accuracy"}
        job_actions.submit(self.aggregator, "o", JobSpec(name=JOB, task="task", **plan))

    def close(self):
        self.aggregator.database.close()

    def night(self, outage_hours=0):
        """From one 02:30 to the next. An outage begins at the evening's 22:00."""
        due, following = due_on(self.day), due_on(self.day + timedelta(1))
        outage_at = datetime.combine(self.day, time(22), ZONE).timestamp()
        expected = [max(due, self.down_until)] * (self.down_until < following)
        began = []
        while self.now < following:
            if outage_hours and self.now == outage_at:
                self.down_until = self.now + outage_hours * HOUR
                self.seen["outages"] += 1
            if self.now == self.down_until:
                self._restart(sweep=False)
            if self.now >= self.down_until and self._sweep():
                began.append(self.now)
                self._run()
            # Often while a second run could come of a change of the clocks.
            pause = HOUR / 2 if self.now < due + 2 * HOUR else 4 * HOUR
            moments = (self.now + pause - self.now % pause, outage_at, self.down_until, following)
            self.now = min(moment for moment in moments if moment > self.now)
        assert began == expected, f"on {self.day}, runs began at {began} and not {expected}"
        self.seen["nights lost whole" if not began else "on time" if due in began else "late"] += 1
        self.day += timedelta(1)

    def _job(self):
        with self.aggregator.database.read() as session:
            return session.get_one(JobRow, JOB)

    def _sweep(self):
        """Whether a run is going. Idle devices check in only where that could matter."""
        if self._next_run_at <= self.now:
            self._check_in(self._boots)
        background.sweep(self.aggregator)
        job = self._job()
        self._next_run_at = job.next_run_at
        return not job.resting

    def _run(self):
        self._gain = self.random.choice([0.05, 0.05, -0.05])
        for tick in range(1, 1000):
            with self.aggregator.database.read() as session:
                asked = {work.device for work in queries.undecided_in(session, JOB)}
            for name, orders in self._check_in(asked if tick % 6 else self._boots).items():
                if orders.assignment:
                    self._work(name, orders.assignment)
            self.now += TICK_SECONDS
            if self._happens("aggregator crashes"):
                self.now += self.random.randint(5, 120)
                self._restart()
            background.sweep(self.aggregator)
            background.do_chores(self.aggregator, collect=False)
            if (job := self._job()).resting:
                background.do_chores(self.aggregator)
                self.seen["rejected" if job.restart_model else "promoted"] += 1
                self.runs += 1
                return
        raise AssertionError(f"the run of {self.day} does not end")

    def _restart(self, *, sweep=True):
        """The stores stay open, or SQLAlchemy's caches for closed ones would pass for a leak."""
        trust = Trust(ca=None, server_name=None)
        self.aggregator = Aggregator(
            self._stores, ["https://localhost"], trust, Heartbeats(), self._clock
        )
        if sweep:
            background.sweep(self.aggregator, forgive=True)

    def _clock(self):
        return self.now

    def _happens(self, what):
        self.seen[what] += (happened := self.random.random() < self._mishaps)
        return happened

    def _check_in(self, names):
        lit = [name for name in sorted(names) if self._dark_until[name] <= self.now]
        calls = [
            check_ins.Call(
                name,
                hash_secret(name.ljust(32, "-")),
                CheckIn(
                    run=f"run-{self._boots[name]}",
                    tasks=["task"],
                    capabilities=None if self.runs else CAPABLE,
                    capabilities_digest=CAPABLE.digest(),
                    telemetry=Telemetry(power_cuts=self._boots[name]),
                ),
            )
            for name in lit
        ]
        answers = check_ins.check_in(self.aggregator, calls) if calls else []
        return {name: answer.orders for name, answer in zip(lit, answers, strict=True)}

    def _work(self, name, assignment):
        if self._happens("device cuts"):
            self._boots[name] += 1
            self._dark_until[name] = self.now + self.random.choice([5, 5, 15, 30 * HOUR])
            return
        usual = self.random.uniform(0.75, 0.85)
        result = {"evaluation": {"samples": 200, "metrics": {"accuracy": usual + self._gain}}}
        if assignment.rival:
            result["rival"] = {"samples": 200, "metrics": {"accuracy": usual}}
        try:
            if assignment.kind == "initialize":
                layout = {"w": {"dtype": "float32", "shape": [WEIGHTS], "role": "parameter"}}
                sha256 = self._upload(name, assignment, np.zeros(WEIGHTS, np.float32), {})
                result = {"layout": layout, "task_version": "1", "sha256": sha256}
            elif assignment.kind == "train":
                stored = downloads.model(
                    self.aggregator, name, assignment.id, assignment.model, None
                )
                base = codec.decode(stored.stream(), {})
                step = np.random.default_rng(self.random.getrandbits(32)).normal(0, 0.01, WEIGHTS)
                sha256 = self._upload(name, assignment, (base["w"] + step).astype(np.float32), base)
                result |= {"sha256": sha256, "samples": 100, "loss": self.random.random()}
            deliveries.accept_result(self.aggregator, name, assignment.id, Result(**result))
        except OverError:
            self.seen["results that came too late"] += 1

    def _upload(self, name, assignment, weights, base):
        content = b"".join(codec.encode({"w": weights}, base))
        upload = uploads.Upload(name, assignment.id, hashlib.sha256(content).hexdigest())
        uploads.create(self.aggregator, upload, len(content), is_checkpoint=False)
        part = uploads.store(self.aggregator, upload, 0, [content], is_checkpoint=False)
        assert uploads.record(self.aggregator, [part]) == [None]
        return upload.sha256
