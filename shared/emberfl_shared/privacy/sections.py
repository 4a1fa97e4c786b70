"""Sums of sections' bytes, modulo a power of two, and the masks that are added to them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher
from cryptography.hazmat.primitives.ciphers.algorithms import ChaCha20

from emberfl_shared.tensors import Array
from emberfl_shared.wire.masking import FrozenSet, Section

Vector = dict[Section, Array]  # each section's bytes

BLOCK_BYTES = 1 << 17  # A block of a mask and of the sum stay in the processor's cache.


class KeyStream:
    """Random bytes. A seed has a separate stream for each number."""

    def __init__(self, seed: bytes, number: int) -> None:
        counter_and_nonce = bytes(4) + number.to_bytes(12, "little")
        self._cipher = Cipher(ChaCha20(seed, counter_and_nonce), None).encryptor()

    def take(self, zeros: bytes) -> bytes:
        return self._cipher.update(zeros)


def block_sizes(section: Section) -> Iterator[int]:
    most = section.size if section.is_wide else BLOCK_BYTES
    return (min(most, section.size - start) for start in range(0, section.size, most))


def blocks(section: Section, content: Array) -> Iterator[Array]:
    start = 0
    for size in block_sizes(section):
        yield content[start : (start := start + size)]


def add(section: Section, block: Array, other: bytes | memoryview, sign: int = 1) -> None:
    """In place. Wide integers are added as one long number, whose carries `integers` undoes."""
    if section.is_wide:
        total = _number(block.data) + sign * _number(other)
        block[:] = _bytes(total, block.size)
    else:
        words = block.view(f"<u{section.width}")
        (np.add if sign > 0 else np.subtract)(words, np.frombuffer(other, words.dtype), out=words)


def add_masks(section: Section, block: Array, streams: Iterable[KeyStream]) -> None:
    zeros = bytes(block.size)
    for stream in streams:
        add(section, block, stream.take(zeros))


def exact(name: str, width: int, values: Sequence[int]) -> Vector:
    """Signed integers of `width` bytes. The caller leaves room for their sum."""
    section = Section(name=name, width=width, count=len(values))
    if not section.is_wide:
        return {section: np.array(values, f"<i{width}").view(np.uint8)}
    half = 1 << (8 * width - 1)
    raised = b"".join((value + half).to_bytes(width, "little") for value in values)
    return {section: _bytes(_number(raised) - _halves(section), section.size)}


def integers(section: Section, content: Array) -> list[int]:
    width = section.width
    if not section.is_wide:
        return list(content.view(f"<i{width}").tolist())
    raised = _bytes(_number(content.data) + _halves(section), section.size).data
    half = 1 << (8 * width - 1)
    return [_number(raised[at : at + width]) - half for at in range(0, section.size, width)]


def summed_sections(frozen: FrozenSet) -> dict[Section, list[tuple[int, int]]]:
    """Those that enough members have, in the order of a key holder's answer.

    With each come its members' places in the set, and its own place in their uploads.
    """
    places = defaultdict(list)
    for member_place, member in enumerate(frozen.members):
        for place, section in enumerate(member.envelope.sections):
            places[section].append((member_place, place))
    ordered = sorted(places, key=lambda section: (section.name, section.width, section.count))
    return {s: places[s] for s in ordered if len(places[s]) >= frozen.terms.least}


def _number(content: bytes | memoryview) -> int:
    return int.from_bytes(content, "little")


def _bytes(number: int, size: int) -> Array:
    wrapped = number & ((1 << 8 * size) - 1)
    return np.frombuffer(bytearray(wrapped.to_bytes(size, "little")), np.uint8)


def _halves(section: Section) -> int:
    return _number((bytes(section.width - 1) + b"\x80") * section.count)
