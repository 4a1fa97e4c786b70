"""Chooses each tensor's bits and step for a round, from how far devices moved it in the last."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

from emberfl_shared.wire.layout import Layout, TensorSpec, sent
from emberfl_shared.wire.masking import Scale

# By tensor: the peak and the root mean square of a device's weighted change, each as a mean.
Ranges = dict[str, list[float]]
Bits = Literal[16, 32, 64]

# How many times the usual peak a device's may be before it has to lower its weight.
HEADROOM: dict[Bits, int] = {16: 128, 32: 1 << 12, 64: 1 << 20}
# While nothing is known. At 32 bits, four devices of 100,000 samples may each move a value by 10.
FIRST_STEP: dict[Bits, float] = {32: 2e-3, 64: 1e-6}
LARGE_TENSOR = 1 << 15  # values; fewer save few bytes, and are often a model's most sensitive
SMALL_BUFFER = 1 << 12  # The variances in one BatchNorm can lie many powers of ten apart.


def grid_for(
    layout: Layout, most: int, ranges: Mapping[str, Sequence[float]] | None
) -> list[Scale]:
    known = ranges or {}
    return [_scale(spec, most, known.get(name)) for name, spec in sorted(sent(layout).items())]


def largest_value(bits: int, most: int) -> int:
    """In steps, before it is rounded. `most` such values still have a sum that fits."""
    return max(((1 << bits - 1) - 1) // most - 1, 0)


def _scale(spec: TensorSpec, most: int, usual: Sequence[float] | None) -> Scale:
    values = math.prod(spec.shape)
    bits: Bits = 64 if not spec.traits.trained and values <= SMALL_BUFFER else 32
    if not usual or min(usual) <= 0:
        return bits, FIRST_STEP[bits]
    peak, root_mean_square = usual
    # Such a step adds at most a sixth to the variance that the devices' changes have anyway.
    if spec.traits.trained and values > LARGE_TENSOR and _step(16, most, peak) <= root_mean_square:
        bits = 16
    return bits, _step(bits, most, peak)


def _step(bits: Bits, most: int, peak: float) -> float:
    room = largest_value(bits, most)
    step = HEADROOM[bits] * peak / room if room else math.inf
    return float(f"{min(max(step, 1e-30), 1e30):.2g}")  # short, as each check-in repeats it
