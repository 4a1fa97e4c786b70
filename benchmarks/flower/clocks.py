"""Times rounds the same way in emberfl's environment and in Flower's."""

import time
from itertools import pairwise

import psutil


class Laps:
    """Seconds between calls: on the clock, and of CPU in this process and all below it."""

    def __init__(self) -> None:
        self._moments: list[tuple[float, float]] = []

    def __call__(self, *_: object) -> None:
        own = psutil.Process()
        cpu = sum(sum(each.cpu_times()[:4]) for each in [own, *own.children(recursive=True)])
        self._moments.append((time.monotonic(), cpu))

    def seconds(self) -> list[tuple[float, float]]:
        return [(b[0] - a[0], b[1] - a[1]) for a, b in pairwise(self._moments)]
