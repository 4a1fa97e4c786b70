"""Which devices take part in a round."""

import hashlib
import heapq
from collections.abc import Iterable


def draw(devices: Iterable[str], count: int, seed: int, round_number: int) -> list[str]:
    """A uniform sample. A device's lot does not depend on who else is listed, or in what order."""

    def lot(device: str) -> bytes:
        return hashlib.blake2b(f"{seed}/{round_number}/{device}".encode(), digest_size=8).digest()

    return heapq.nsmallest(count, devices, key=lot)
