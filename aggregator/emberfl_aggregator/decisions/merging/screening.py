"""What makes an update unfit to be averaged."""

from collections.abc import Mapping

import numpy as np

from emberfl_aggregator.decisions.merging.averaging import Update
from emberfl_shared.tensors import Array, is_float

MAX_SAMPLES = 10**9
# No trained value comes near this, and the square of one not far above it overflows float32.
MAX_MAGNITUDE = 1e15


def fault_in_samples(samples: int) -> str | None:
    if 1 <= samples <= MAX_SAMPLES:
        return None
    return f"its sample count, {samples}, is not between 1 and {MAX_SAMPLES:,}"


def fault_in_tensors(update: Update, base: Mapping[str, Array]) -> str | None:
    for name, tensor in update:
        if tensor is not base[name] and (fault := _fault_in(name, tensor, base[name])):
            return f"tensor {name!r} holds {fault}"
    return None


def fault_in_seeded(model: Update) -> str | None:
    """A first model may hold infinities, as masks do, but no NaN."""
    for name, tensor in model:
        if is_float(tensor) and np.isnan(tensor).any():
            return f"tensor {name!r} holds NaN"
    return None


def _fault_in(name: str, tensor: Array, base: Array) -> str | None:
    if tensor.dtype.kind == "c":
        return _fault_in(name, tensor.real, base.real) or _fault_in(name, tensor.imag, base.imag)
    if not is_float(tensor) or not tensor.size:
        return None
    values = tensor if tensor.itemsize >= 4 else tensor.astype(np.float32)
    if name.endswith("running_var") and values.min() < 0:
        return "a negative variance"
    if values.min() >= -MAX_MAGNITUDE and values.max() <= MAX_MAGNITUDE:
        return None
    # An attention mask may hold -inf from the start, so only changed values are judged.
    changed = values[values != base.astype(values.dtype)]
    if not np.isfinite(changed).all():
        return "NaN or infinite values"
    return f"values beyond {MAX_MAGNITUDE:g}" if (np.abs(changed) > MAX_MAGNITUDE).any() else None
