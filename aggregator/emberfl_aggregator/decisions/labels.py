"""Whether a device's labels contradict the fleet's.

Each device classifies some of its training samples with the round's model. One with wrong labels
scores as the others do once its classes are renumbered, and never learns without that. A site that
is merely different scores lower under any numbering, or gets learned. Classes that no other device
holds say nothing, and nor do two that the model mixes up elsewhere too.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from pydantic import Field

from emberfl_shared.fields import Message
from emberfl_shared.wire.confusion import Confusion

CHECKED_SAMPLES = 200
COMPARED_DEVICES = 30  # the latest to have been checked
CHECKS = 5  # in a row, for a quarantine
SIGMAS = 3  # by which one count must exceed another, not to be put down to chance
EXPLAINED = 0.75  # of the gap to the other devices' score, that renumbering must close
PAIRS_NAMED = 4

Rows = Mapping[int, Counter[int]]  # for each class, what the model called its samples
Renumbering = dict[int, int]  # a device's class, and the fleet's number for it


class Check(Message):
    training: Confusion
    validation: Confusion | None = None


class Tally(NamedTuple):
    """A device's samples of the classes that others hold, and how many the model got right."""

    samples: float
    right: float
    renumbered: float
    expected: float  # at the others' rates


class Standing(Message):
    state: Literal["clear", "quarantined", "trusted"] = "clear"
    reason: str = ""  # the doubt, or the evidence
    renumbering: Renumbering = Field(default_factory=dict)  # for the next check to put to the test
    tallies: list[Tally] = Field(default_factory=list)  # of the checks in a row that one has lifted

    @property
    def is_barred(self) -> bool:
        return self.state == "quarantined"


class Fleet:
    """What the model does with each class on the devices that agree with it."""

    def __init__(self, checks: Mapping[str, Check]) -> None:
        self._checked = checks.keys()
        self._rows: dict[str, Rows] = {}
        for name, check in checks.items():
            trained = _rows(check.training)
            if not _is_lifted(_tally(trained, _best_renumbering(trained, {}), trained)):
                # The model flatters the samples that it has been trained on.
                self._rows[name] = {**trained, **_rows(check.validation or [], trained)}

    def without(self, device: str) -> Rows | None:
        """None unless two others agree, and outnumber the rest: the model may follow a minority."""
        others = [rows for name, rows in self._rows.items() if name != device]
        if len(others) < 2 or 2 * len(others) <= len({device, *self._checked}):
            return None
        pooled: defaultdict[int, Counter[int]] = defaultdict(Counter)
        for rows in others:
            for label, row in rows.items():
                pooled[label].update(row)
        return dict(pooled)


def judge(standing: Standing, check: Check, fleet: Rows | None) -> Standing:
    """With one more check. A renumbering is found on one check's samples and tested on the next."""
    if standing.state == "trusted":
        return standing
    own = _rows(check.training, fleet)
    renumbering = _best_renumbering(own, fleet or {})
    if fleet is None:
        tally = _tally(own, renumbering, own)
        doubted = _is_explained(tally._replace(expected=tally.samples))
        doubt = f"{_lifting(tally, renumbering)}; too few devices agree to tell" if doubted else ""
        return standing if standing.is_barred else Standing(reason=doubt)
    tally = _tally(own, standing.renumbering, fleet)
    if tally.renumbered <= tally.right:
        worth_testing = _is_lifted(_tally(own, renumbering, fleet))
        return Standing(reason=_shortfall(tally), renumbering=renumbering if worth_testing else {})
    if standing.is_barred:
        return standing
    tallies = [*standing.tallies, tally][-CHECKS:]
    if not _is_explained(whole := _sum(tallies)):
        return Standing(reason=_shortfall(tally), renumbering=renumbering, tallies=tallies)
    elsewhere = _share(whole.expected, whole)
    reason = f"{_lifting(whole, standing.renumbering)}, against {elsewhere} elsewhere"
    if len(tallies) < CHECKS or _is_learning(tallies):
        return Standing(reason=reason, renumbering=renumbering, tallies=tallies)
    return Standing(state="quarantined", reason=reason, renumbering=standing.renumbering)


def why_renumbered(now: Confusion, before: Confusion | None) -> str | None:
    """Of validation labels, by one model's confusion on them now, and when it was promoted."""
    then = _rows(before) if before else None
    own = _rows(now, then)
    renumbering = _best_renumbering(own, then or {})
    tally = _tally(own, renumbering, then or own)
    tally = tally if then else tally._replace(expected=tally.samples)
    # Renumbering may also lift a weak model whose score has not fallen at all.
    if _is_explained(tally) and _exceeds(tally.expected, tally.right, tally.samples):
        return (
            f"reading class {_pairs(renumbering)} lifts the promoted model from "
            f"{_share(tally.right, tally)} to {_share(tally.renumbered, tally)}"
        )
    return None


def beats_guessing(confusion: Confusion) -> bool:
    """Whether more is right than if the model had named each class as often, but at random."""
    rows = _rows(confusion)
    called = sum(rows.values(), Counter[int]())
    by_chance = sum(row.total() * called[label] for label, row in rows.items()) / called.total()
    return _exceeds(sum(row[label] for label, row in rows.items()), by_chance, called.total())


def _is_explained(tally: Tally) -> bool:
    gap = tally.expected - tally.right
    return _is_lifted(tally) and tally.renumbered - tally.right >= EXPLAINED * gap


def _is_learning(tallies: Sequence[Tally]) -> bool:
    """Whether its score is rising, or renumbering helps less than it did."""
    first, last = _sum(tallies[:2]), _sum(tallies[-2:])
    right, renumbered = (n * last.samples / first.samples for n in (first.right, first.renumbered))
    fading = last.renumbered - last.right < EXPLAINED * (renumbered - right)
    return fading or _exceeds(last.right, right, last.samples)


def _best_renumbering(own: Rows, fleet: Rows) -> Renumbering:
    """The largest cells first. One class alone could look like any other, so that gives none."""
    cells = [(n, a == b, a, b) for a, row in own.items() for b, n in row.items()]
    found: Renumbering = {}
    taken = set()
    for _, is_same, label, called in sorted(cells, reverse=True):
        told_apart = not fleet or (called in fleet and fleet[label].most_common(1)[0][0] != called)
        if label not in found and called not in taken and (is_same or told_apart):
            found[label] = called
            taken.add(called)
    moved = {label: called for label, called in found.items() if label != called}
    return moved if len(moved) > 1 and not _spoils_mix(own, moved, fleet) else {}


def _spoils_mix(own: Rows, renumbering: Renumbering, fleet: Rows) -> bool:
    """Readings with the other sign can mirror two classes, and leave each as common."""
    samples, others = (sum(row.total() for row in rows.values()) for rows in (own, fleet))
    usual = {label: samples * row.total() / others for label, row in fleet.items()}

    def surplus(numbers: Renumbering) -> float:
        counts = ((row.total(), numbers.get(label, label)) for label, row in own.items())
        return sum(max(count - usual.get(n, 0), 0) for count, n in counts)

    as_they_are, as_read = surplus({}), surplus(renumbering)
    return as_read > 2 * as_they_are and _exceeds(as_read, as_they_are, samples)


def _tally(own: Rows, renumbering: Renumbering, fleet: Rows) -> Tally:
    def count(numbers: Renumbering) -> tuple[int, float]:
        """The samples that the model gets right under these numbers, and would elsewhere."""
        read = [(row, numbers.get(label, label)) for label, row in own.items()]
        rates = (row.total() * fleet[n][n] / fleet[n].total() for row, n in read if n in fleet)
        return sum(row[n] for row, n in read), sum(rates)

    (right, as_they_are), (renumbered, as_read) = count({}), count(renumbering)
    samples = sum(row.total() for row in own.values())
    return Tally(samples, right, renumbered, max(as_they_are, as_read))


def _rows(confusion: Confusion, classes: Rows | None = None) -> Rows:
    rows: defaultdict[int, Counter[int]] = defaultdict(Counter)
    for label, called, count in confusion:
        if classes is None or label in classes:
            rows[label][called] += count
    return dict(rows)


def _sum(tallies: Iterable[Tally]) -> Tally:
    return Tally(*map(sum, zip(*tallies, strict=True)))


def _is_lifted(tally: Tally) -> bool:
    return _exceeds(tally.renumbered, tally.right, tally.samples)


def _exceeds(more: float, fewer: float, samples: float) -> bool:
    """Of two counts among the same samples."""
    variance = more * (1 - more / samples) + fewer * (1 - fewer / samples) if samples else 0
    return more - fewer > SIGMAS * math.sqrt(max(variance, 1))


def _shortfall(tally: Tally) -> str:
    if not _exceeds(tally.expected, tally.right, tally.samples) or tally.right > tally.expected / 2:
        return ""
    return (
        f"the model gets {_share(tally.right, tally)} of its training samples right, against "
        f"{_share(tally.expected, tally)} elsewhere; its data is unusual, or its labels are wrong"
    )


def _pairs(renumbering: Renumbering) -> str:
    pairs = [f"{label} as {called}" for label, called in renumbering.items()]
    return ", ".join(pairs[:PAIRS_NAMED]) + " and so on" * (len(pairs) > PAIRS_NAMED)


def _lifting(tally: Tally, renumbering: Renumbering) -> str:
    listed = _pairs(renumbering)
    return (
        f"its labels look renumbered: reading its class {listed} lifts the model's score on its "
        f"training samples from {_share(tally.right, tally)} to {_share(tally.renumbered, tally)}"
    )


def _share(count: float, tally: Tally) -> str:
    return f"{count / tally.samples:.0%}"
