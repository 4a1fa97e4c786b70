"""The arithmetic: which method suits a tensor, and how a block becomes byte planes and back.

Plane k holds byte k of every value. Training leaves the high bytes almost alone, so their planes
compress well once they are apart from the noise in the low ones.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from emberfl_shared.codec.header import Entry, Method
from emberfl_shared.errors import BadBlobError
from emberfl_shared.tensors import Array, finfo, is_float, raw_bytes

BLOCK_VALUES = 1 << 16  # A block and its temporaries stay in the CPU's cache.
_LEVELS = 127
# Fewer values than this save nothing, and are often counters, such as Adam's step.
_FEWEST_LOSSY_VALUES = 16
# By item size: the high bytes that hold the sign, the exponent and at least 7 bits of mantissa.
_ROUNDED_PLANES = {4: 2, 8: 3}


def blocks(array: Array) -> Iterator[Array]:
    """Flat views that cover a packed array."""
    flat = array.reshape(-1)
    return (flat[start : start + BLOCK_VALUES] for start in range(0, flat.size, BLOCK_VALUES))


def checksum(array: Array) -> int:
    return zlib_ng.crc32(raw_bytes(array))


def plan(name: str, array: Array, base: Array | None, *, lossy: bool) -> Entry:
    """Choose how a tensor travels. Whatever a lossy method would spoil stays exact."""
    lossy = lossy and is_float(array) and array.size >= _FEWEST_LOSSY_VALUES
    scale = 0.0
    if base is None:
        rounds = lossy and array.itemsize in _ROUNDED_PLANES and _far_from_overflow(array)
        return Entry(name, array.dtype, array.shape, Method.ROUNDED if rounds else Method.WHOLE)
    if _same_bits(array, base):
        method = Method.UNCHANGED
    elif lossy and (scale := _scale(array, base)):
        method = Method.QUANTISED
    else:
        method = Method.DIFFERENCE
    return Entry(name, array.dtype, array.shape, method, checksum(base), scale)


def check_method(entry: Entry) -> None:
    """Refuse a method that `plan` could not have chosen for this type."""
    if entry.method is Method.ROUNDED:
        suits = is_float(entry.dtype) and entry.dtype.itemsize in _ROUNDED_PLANES
    elif entry.method is Method.QUANTISED:
        suits = is_float(entry.dtype) and 0 < entry.scale <= _largest(entry.dtype) / _LEVELS
    else:
        return
    if not suits:
        raise BadBlobError(f"tensor {entry.name!r} has a method or scale that its type cannot have")


def plane_count(entry: Entry) -> int:
    if entry.method is Method.QUANTISED:
        return 1
    if entry.method is Method.ROUNDED:
        return _ROUNDED_PLANES[entry.dtype.itemsize]
    return entry.dtype.itemsize


def to_planes(entry: Entry, block: Array, base: Array) -> Iterator[Array]:
    """`base` is the same block of the base tensor; methods that need none ignore it."""
    if entry.method is Method.QUANTISED:
        steps = _float_difference(block, base)
        steps *= steps.dtype.type(1 / entry.scale)
        yield np.rint(steps, out=steps).astype(np.int8).view(np.uint8)
        return
    words = _words(block)
    if entry.method is Method.DIFFERENCE:
        words = _zigzag(words - _words(base))
    elif dropped := _dropped_bits(entry):
        word = words.dtype.type
        words = (words + word(1 << (dropped - 1))) >> word(dropped)
    yield words.astype(np.uint8)
    for plane in range(1, plane_count(entry)):
        yield (words >> words.dtype.type(8 * plane)).astype(np.uint8)


def from_planes(entry: Entry, planes: Sequence[Array], base: Array, out: Array) -> None:
    if entry.method is Method.QUANTISED:
        working = _working_type(entry.dtype)
        steps = planes[0].view(np.int8).astype(working)
        with np.errstate(all="ignore"):  # A forged stream can overflow; its reader checks values.
            steps *= working(entry.scale)
            np.add(steps, base.astype(working, copy=False), out=out, casting="unsafe")
        return
    words = _words(out)
    word = words.dtype.type
    words[:] = planes[-1]
    for plane in reversed(planes[:-1]):
        words <<= word(8)
        words |= plane
    if entry.method is Method.DIFFERENCE:
        _unzigzag(words)
        words += _words(base)
    elif dropped := _dropped_bits(entry):
        words <<= word(dropped)
    if entry.dtype == np.bool_ and words.max() > 1:
        raise BadBlobError(f"tensor {entry.name!r} holds a bool that is neither true nor false")


def _words(block: Array) -> Array:
    return block.view(f"u{block.itemsize}")


def _dropped_bits(entry: Entry) -> int:
    return 8 * (entry.dtype.itemsize - plane_count(entry))


def _zigzag(words: Array) -> Array:
    """Turn 0, -1, 1, -2 into 0, 1, 2, 3 in place, so that small values have zero high bytes."""
    signed = words.view(f"i{words.itemsize}")
    signs = signed >> signed.dtype.type(8 * words.itemsize - 1)
    words += words
    signed ^= signs
    return words


def _unzigzag(words: Array) -> None:
    one = words.dtype.type(1)
    signs = words & one
    words >>= one
    words ^= np.negative(signs, out=signs)


def _same_bits(array: Array, base: Array) -> bool:
    return array is base or all(
        np.array_equal(_words(ours), _words(theirs))
        for ours, theirs in zip(blocks(array), blocks(base), strict=True)
    )


def _working_type(dtype: np.dtype[Any]) -> type[np.floating[Any]]:
    return np.float64 if dtype.itemsize == 8 else np.float32


def _float_difference(block: Array, base: Array) -> Array:
    working = _working_type(block.dtype)
    difference: Array = block.astype(working, copy=False) - base.astype(working, copy=False)
    return difference


def _largest(dtype: np.dtype[Any]) -> float:
    return float(finfo(dtype).max)


def _peak(parts: Iterator[Array]) -> float:
    """The largest magnitude, or NaN if there is one."""
    with np.errstate(all="ignore"):
        return float(np.max([(part.max(), -part.min()) for part in parts]))


def _far_from_overflow(array: Array) -> bool:
    working = _working_type(array.dtype)
    peak = _peak(block.astype(working, copy=False) for block in blocks(array))
    return peak < _largest(array.dtype) / 2


def _scale(array: Array, base: Array) -> float:
    """The size of one quantisation step, or 0 if these differences cannot be quantised."""
    peak = _peak(map(_float_difference, blocks(array), blocks(base)))
    working, largest = _working_type(array.dtype), _largest(array.dtype)
    if not _LEVELS * float(np.finfo(working).tiny) <= peak < largest / 2:
        return 0.0
    # Only a step near the gap between the type's two largest values can round up to infinity.
    may_overflow = peak > largest * float(finfo(array.dtype).eps)
    if may_overflow and not _far_from_overflow(array):
        return 0.0
    return float(working(peak / _LEVELS))
