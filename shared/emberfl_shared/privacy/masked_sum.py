"""The aggregator's half: adds masked uploads, takes the key holders' sums off, reads the rest."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property

import numpy as np

from emberfl_shared.codec.records import RecordReader
from emberfl_shared.errors import BadBlobError
from emberfl_shared.privacy import envelopes, reports, scores
from emberfl_shared.privacy.figures import Figures, as_reals
from emberfl_shared.privacy.grid import Ranges, grid_for
from emberfl_shared.privacy.rounding import Rounding
from emberfl_shared.privacy.sections import (
    Vector,
    add,
    block_sizes,
    blocks,
    integers,
    summed_sections,
)
from emberfl_shared.privacy.upload import DEVICES, LOSS, SAMPLES, weight_of
from emberfl_shared.tensors import Tensors
from emberfl_shared.wire.evaluation import Evaluation
from emberfl_shared.wire.layout import Layout
from emberfl_shared.wire.masking import Envelope, FrozenSet, Member, Section, Terms
from emberfl_shared.wire.statistics import DataReport

_DEVICES = Section(name=DEVICES, width=8, count=1)
_SAMPLES = Section(name=SAMPLES, width=8, count=2)


def fault_in_envelope(
    envelope: Envelope, terms: Terms, assignment: str, layout: Layout | None, upload_bytes: int
) -> str | None:
    """What can be checked without a key. `layout` is None unless the device was to train."""
    needed = [_DEVICES]
    if layout is not None:
        needed += [_SAMPLES, *Rounding(layout, terms.grid, terms.most).sections]
    if lacking := [section.name for section in needed if section not in envelope.sections]:
        return f"its masked upload lacks the section {lacking[0]!r}, or has it in another size"
    if upload_bytes != envelope.upload_bytes:
        return f"its masked upload has {upload_bytes:,} bytes, not {envelope.upload_bytes:,}"
    signed = envelopes.signed_context(envelopes.terms_digest(terms), assignment, envelope)
    if not signed or len(envelope.seals) != len(terms.holders):
        return "its envelope was not signed for this assignment and the round's terms"
    return None


class MaskedSum:
    """It holds one vector, whatever the size of the set."""

    def __init__(self, frozen: FrozenSet) -> None:
        self._frozen, self._places = frozen, summed_sections(frozen)
        self.answer_bytes = sum(section.size for section in self._places)

    @cached_property
    def _total(self) -> Vector:
        return {section: np.zeros(section.size, np.uint8) for section in self._places}

    def add(self, member: Member, upload: Iterable[bytes]) -> None:
        self._read(member.envelope.sections, upload, 1)

    def subtract(self, answer: Iterable[bytes]) -> None:
        self._read(self._places, answer, -1)

    def totals(self) -> "Totals":
        members, devices = self._frozen.members, self._total.get(_DEVICES)
        if devices is None or integers(_DEVICES, devices) != [len(members)]:
            raise BadBlobError("the key holders' answers do not unmask the sum")
        summed = {s: [members[n] for n, _ in places] for s, places in self._places.items()}
        return Totals(self._frozen.terms, self._total, summed)

    def _read(self, sections: Iterable[Section], chunks: Iterable[bytes], sign: int) -> None:
        reader = RecordReader(chunks)
        for section in sections:
            if section in self._total:
                for block in blocks(section, self._total[section]):
                    add(section, block, reader.take(block.size), sign)
            else:
                for size in block_sizes(section):
                    reader.take(size)
        reader.expect_end()


class Totals:
    """A device may have added anything, so these need the checks that one update gets."""

    def __init__(self, terms: Terms, total: Vector, members: dict[Section, list[Member]]) -> None:
        self._terms, self._total, self._members = terms, total, members
        self.trained = [member.device for member in members.get(_SAMPLES, ())]
        counted = integers(_SAMPLES, total[_SAMPLES]) if self.trained else (0, 0)
        self.samples, self.skipped_samples = counted

    @property
    def loss(self) -> float | None:
        sums = self._figures(LOSS, self._members.get(_SAMPLES, [])).get(LOSS)
        return float(as_reals(sums)[0] / self.samples) if sums and self.samples else None

    def model(self, layout: Layout, base: Tensors) -> Tensors | None:
        """The weighted mean. None if too few of the members trained."""
        rounding = self._rounding(layout)
        return rounding.mean(self._total, base, len(self.trained)) if rounding else None

    def ranges(self, layout: Layout) -> Ranges:
        """For the next round's grid."""
        rounding = self._rounding(layout)
        return rounding.ranges(self._total, len(self.trained)) if rounding else {}

    @property
    def scored(self) -> list[str]:
        """The devices that `evaluation` rests on."""
        return [m.device for m in self._scoring()[1]] if self.evaluation else []

    @cached_property
    def evaluation(self) -> Evaluation | None:
        return self._pooled(*self._scoring())

    @cached_property
    def rival(self) -> Evaluation | None:
        """Of the promoted model, on the same devices."""
        prefix, members = self._scoring()
        return self._pooled(prefix + scores.RIVAL, members)

    @cached_property
    def report(self) -> DataReport | None:
        """Of all members' data. None if they have too many different columns between them."""
        with suppress(ValueError):
            return reports.pooled(self._figures(reports.REPORT, self._members[_DEVICES]))
        return None

    def _rounding(self, layout: Layout) -> Rounding | None:
        rounding = Rounding(layout, self._terms.grid, self._terms.most)
        is_whole = self.trained and all(section in self._total for section in rounding.sections)
        return rounding if is_whole else None

    def _pooled(self, prefix: str, members: list[Member]) -> Evaluation | None:
        withheld = {name: why for m in members for name, why in m.envelope.withheld.items()}
        sums = {name.removeprefix(prefix): n for name, n in self._figures(prefix, members).items()}
        with suppress(ValueError):
            return scores.pooled(sums, withheld) if SAMPLES in sums else None
        return None

    def _scoring(self) -> tuple[str, list[Member]]:
        """The most devices whose evaluations have one form, with the prefix of their sections."""
        groups = [
            (section.name.removesuffix(SAMPLES), members)
            for section, members in self._members.items()
            if section.name.startswith(scores.SCORES) and section.name.split("/")[2:] == [SAMPLES]
        ]
        return max(groups, key=lambda group: len(group[1]), default=("", []))

    def _figures(self, prefix: str, members: list[Member]) -> Figures:
        """The sums that rest on just these members."""
        return {
            section.name: integers(section, content)
            for section, content in self._total.items()
            if section.name.startswith(prefix) and self._members[section] == members
        }


def mean_without_masks(
    layout: Layout,
    base: Tensors,
    updates: Iterable[tuple[int, Tensors]],
    *,
    most: int,
    weighting: str,
    ranges: Ranges | None,
) -> tuple[Tensors, Ranges]:
    """What a masked round of these samples and tensors gives, to the bit. For simulations."""
    rounding = Rounding(layout, grid_for(layout, most, ranges), most)
    total = {section: np.zeros(section.size, np.uint8) for section in rounding.sections}
    devices = 0
    for samples, tensors in updates:
        devices += 1
        vector = rounding.vector(base, tensors, weight_of(samples, weighting))
        for section, content in vector.items():
            add(section, total[section], content.data)
    return rounding.mean(total, base, devices), rounding.ranges(total, devices)
