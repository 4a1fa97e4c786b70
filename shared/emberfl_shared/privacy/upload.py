"""A device's half: all that it learned in a round, as one masked upload and an envelope."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from emberfl_shared.privacy import envelopes, reports, scores
from emberfl_shared.privacy.figures import counts, reals
from emberfl_shared.privacy.rounding import EQUAL_WEIGHT, Rounding
from emberfl_shared.privacy.sections import KeyStream, Vector, add_masks, blocks
from emberfl_shared.tensors import Tensors
from emberfl_shared.wire.conditions import Concerns
from emberfl_shared.wire.data_trouble import DataTrouble
from emberfl_shared.wire.evaluation import Reason
from emberfl_shared.wire.layout import Layout
from emberfl_shared.wire.privacy import Spent
from emberfl_shared.wire.protocol import Assignment, Result

DEVICES = "devices"  # Each adds 1, so a sum that has not been unmasked is known by it.
SAMPLES, LOSS = "samples", "loss"


class Trained(NamedTuple):
    layout: Layout
    base: Tensors
    tensors: Tensors


def mask(
    assignment: Assignment, secret: bytes, result: Result, update: Trained | None = None
) -> tuple[Iterator[bytes], Result]:
    """The upload, and the result that may go with it in the clear, still without its hash."""
    terms = assignment.terms
    assert terms
    vector, withheld = _figures(result)
    if update:
        weight = weight_of(result.samples, terms.weighting)
        rounding = Rounding(update.layout, terms.grid, terms.most)
        vector |= rounding.vector(update.base, update.tensors, weight)
    vector = dict(sorted(vector.items(), key=lambda item: item[0].name))
    digest = hashlib.sha256()
    for content in vector.values():
        digest.update(content.data)
    seeds, envelope = envelopes.seal(assignment, secret, list(vector), digest.digest(), withheld)
    # Each field is named, so that one that Result gains stays on the device.
    concerns = Concerns(
        data=result.concerns.data and DataTrouble(),
        outside_parameters=result.concerns.outside_parameters,
        inexact=result.concerns.inexact,
    )
    public = Result(
        envelope=envelope,
        steps=result.steps,
        step_seconds=result.step_seconds,
        spent=_in_tenths(result.spent, assignment.recipe.privacy.epsilon),
        concerns=concerns,
    )
    return _masked(vector, seeds), public


def weight_of(samples: int, weighting: str) -> int:
    return samples if weighting == "samples" else EQUAL_WEIGHT


def _in_tenths(spent: Spent | None, budget: float | None) -> Spent | None:
    """Rounded up. The exact figure follows from the sample count, and so would give that away."""
    if not (spent and budget):
        return None

    def rounded(epsilon: float) -> float:
        return float(f"{budget * math.ceil(epsilon / budget * 10) / 10:.15g}")

    in_run = spent.in_run and rounded(spent.in_run)
    return Spent(epsilon=rounded(spent.epsilon), exhausted=spent.exhausted, in_run=in_run)


def _figures(result: Result) -> tuple[Vector, dict[str, Reason]]:
    vector, withheld = (
        scores.sections_of(result.evaluation, result.rival) if result.evaluation else ({}, {})
    )
    vector |= counts(DEVICES, [1])
    if result.samples:
        vector |= counts(SAMPLES, [result.samples, result.skipped_samples])
    if result.loss is not None:
        vector |= reals(LOSS, [Fraction(result.loss) * result.samples])
    if result.report:
        vector |= reports.sections_of(result.report)
    return vector, withheld


def _masked(vector: Vector, seeds: Sequence[bytes]) -> Iterator[bytes]:
    for place, (section, content) in enumerate(vector.items()):
        streams = [KeyStream(seed, place) for seed in seeds]
        for block in blocks(section, content):
            add_masks(section, block, streams)
            yield block.tobytes()
