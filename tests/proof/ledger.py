"""What devices sent and were told, against what the models show.

Every update moves a weight of its own by 1, so a model's change says who was counted, and by how
much, with no help from the aggregator's bookkeeping.
"""

import math
from dataclasses import dataclass

import numpy as np

WEIGHTS = 256


@dataclass
class Entry:
    device: str
    made_for: int
    samples: int
    sent: bool = False
    acknowledged: bool = False
    withdrawn: bool = False  # by the operator
    counted_in: int | None = None
    checkpoint_step: int = -1  # the newest that was acknowledged


class Ledger:
    def __init__(self, most_staleness, rounding=0):
        self._rounding = rounding  # of a masked sum
        self.entries = {}  # by assignment; its position is its weight
        self.rounds, self._model, self._most_staleness = 0, np.zeros(WEIGHTS), most_staleness

    def entry(self, device, assignment):
        new = Entry(device.name, assignment.round, device.samples)
        return self.entries.setdefault(assignment.id, new)

    def trained(self, assignment, base):
        weights = base["w"].copy()
        weights[list(self.entries).index(assignment.id)] += 1
        return {"w": weights}

    def withdraw(self, device):
        for entry in self.entries.values():
            entry.withdrawn |= entry.device == device and entry.counted_in is None

    def close(self, model, quorum):
        change, self._model = model["w"] - self._model, model["w"]
        self.rounds += 1
        entries = list(self.entries.values())
        moved = {weight: entries[weight] for weight in np.flatnonzero(abs(change) > 1e-9)}
        devices = {entry.device for entry in moved.values()}
        assert len(devices) == len(moved), "a device has two voices in one round"
        assert len(moved) >= quorum, "a round closed short of its quorum"
        shares = {w: e.samples / math.sqrt(1 + self.rounds - e.made_for) for w, e in moved.items()}
        for weight, entry in moved.items():
            assert entry.counted_in is None, f"counted twice: {entry}"
            assert entry.sent and not entry.withdrawn, f"counted without cause: {entry}"
            entry.counted_in, staleness = self.rounds, self.rounds - entry.made_for
            assert 0 <= staleness <= self._most_staleness, f"counted too late: {entry}"
            share = shares[weight] / sum(shares.values())
            assert math.isclose(change[weight], share, abs_tol=self._rounding), (
                f"wrongly weighed: {entry}"
            )

    def audit(self):
        for entry in self.entries.values():
            if entry.acknowledged and entry.made_for and not entry.withdrawn:
                assert entry.counted_in, f"acknowledged and lost: {entry}"
