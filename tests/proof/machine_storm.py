"""One round of the pure state machine, fed a seeded schedule of mishaps."""

import heapq
import itertools
import random
from collections import Counter

from emberfl_aggregator.decisions import rounds
from emberfl_aggregator.decisions.rounds import UNDECIDED

DEADLINE, TICK = 100.0, 20.0
JUMPS = (30, 3600, 3e7)


class MachineStorm:
    def __init__(self, seed):
        self.random = draw = random.Random(seed)
        self.seen, self.trace = Counter(), []
        cohort = draw.randint(1, 6)
        quorum = draw.randint(1, cohort)
        close_at = draw.choice([None, draw.randint(quorum, cohort)])
        self.fleet = [f"d{n}" for n in range(cohort + draw.randint(0, 8))]
        self.busy = set(draw.sample(self.fleet, draw.randint(0, min(2, len(self.fleet) - 1))))
        spares = draw.randint(0, 2) - len(self.busy)
        rules = rounds.Rules(cohort, quorum, DEADLINE, spares, close_at, draw.random() < 0.15)
        self.state = rounds.open_round(rules, 0)
        self.time = self.clock_error = 0.0
        self.calm_from = draw.uniform(100, 600)
        self.accepted, self.late = set(), set()
        self._queue, self._order = [], itertools.count()

    def run(self):
        for device in sorted(self.busy):
            self._send(self.random.uniform(0, self.calm_from), rounds.DeliveredLate(device))
        for number in range(int((self.calm_from + 10 * DEADLINE) / TICK)):
            self._queue_at(number * TICK, rounds.Tick())
        for _ in range(self.random.randint(0, 2)):
            self._send(self.random.uniform(0, self.calm_from), rounds.Extended(30))
        while self._queue:
            self.time, _, event = heapq.heappop(self._queue)
            if self._happens(0.05):
                self.clock_error += self.random.choice(JUMPS) * self.random.choice((-1, 1))
                self.seen["clock jumps"] += 1
            self._feed(event)
        assert self.state.closed, f"the round never closed: {rounds.describe(self.state)}"
        return self

    def _feed(self, event):
        before, now = self.state, self.time + self.clock_error
        self.state, effects = rounds.advance(before, event, now)
        if before.closed:
            assert (self.state, effects) == (before, []), "a closed round changed"
            return
        self.trace.append((self.time, event, effects))
        self.seen["events"] += 1
        if isinstance(event, rounds.Delivered) and before.places.get(event.device) in UNDECIDED:
            self.accepted.add(event.device)
        if isinstance(event, rounds.DeliveredLate):
            self.late.add(event.device)
        self._check(before, now, effects)
        for effect in effects:
            self.seen[type(effect).__name__.lower()] += 1
            if isinstance(effect, rounds.Recruit):
                self._recruit(effect)

    def _check(self, before, now, effects):
        state, rules, voices = self.state, self.state.rules, self.accepted | self.late
        assert set(state.devices("delivered")) == self.accepted, "an update was lost or made up"
        assert state.updates == len(voices), "a device has two voices"
        assert before.places.keys() <= state.places.keys(), "a device lost its place"
        closes = [effect for effect in effects if isinstance(effect, rounds.Close)]
        assert len(closes) == state.closed
        enough, overdue = len(voices) >= (rules.close_at or rules.cohort), now >= state.deadline_at
        if closes:
            assert closes[0].delivered == sorted(self.accepted)
            assert len(voices) >= rules.quorum, "it closed short of its quorum"
            assert enough or overdue or not state.devices(*UNDECIDED), "it closed too soon"
            self.seen["closed with late work"] += bool(self.late)
            self.seen["closed in overtime"] += state.overtime
        else:
            assert not enough and not (overdue and len(voices) >= rules.quorum), "it stayed open"

    def _recruit(self, need):
        taken = self.accepted | self.late | set(self.state.devices(*UNDECIDED))
        assert need.count >= 0 and taken <= need.exclude, "it would ask a device twice"
        free = sorted(set(self.fleet) - need.exclude - (self.busy - self.late))
        online = [device for device in free if not self._happens(0.2)]
        chosen = self.random.sample(online, min(need.count, len(online)))
        self.seen["stand-ins"] += len(chosen) * bool(self.state.doubted)
        self._feed(rounds.Recruited(chosen))
        for device in chosen:
            self._work(device)

    def _work(self, device):
        at, uniform = self.time, self.random.uniform
        while self._happens(0.35):
            self.seen["cuts"] += 1
            at += uniform(0, 40)
            self._send(at + 30, rounds.Tick([device]))
            if self._happens(0.6):
                self._send(at + uniform(30, 60), rounds.Tick(doubted=[device]))
            at = min(at + self.random.expovariate(1 / 100), self.calm_from + DEADLINE)
            self._send(at, rounds.Returned(device))
        ending = rounds.Failed if self._happens(0.15) else rounds.Delivered
        self._send(at + uniform(5, 80), ending(device))

    def _send(self, at, event):
        if self._happens(0.2):
            self.seen["delays"] += 1
            at += self.random.uniform(0, DEADLINE)
        self._queue_at(at, event)
        while self._happens(0.25):
            self.seen["duplicates"] += 1
            self._queue_at(at + self.random.uniform(0, DEADLINE), event)

    def _queue_at(self, at, event):
        heapq.heappush(self._queue, (at, next(self._order), event))

    def _happens(self, chance):
        return self.time < self.calm_from and self.random.random() < chance
