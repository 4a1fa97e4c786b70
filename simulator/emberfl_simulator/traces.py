"""Recordings of when real devices were up: CSV files of `device,start_s,end_s`."""

from collections import defaultdict
from functools import lru_cache
from pathlib import Path

from emberfl_shared.errors import EmberError
from emberfl_simulator.power import Interval

Trace = dict[str, list[Interval]]


def read_trace(path: Path) -> Trace:
    """Each device's spells with power: sorted, apart and of positive length. Do not change them.

    A device is up whenever any row says so, so rows that overlap or touch make one spell.
    """
    try:
        stat = path.stat()
    except OSError as error:
        raise EmberError(f"cannot read {path}: {error.strerror}") from None
    return _read(path, (stat.st_ino, stat.st_size, stat.st_mtime_ns))


@lru_cache(maxsize=8)
def _read(path: Path, _stamp: object) -> Trace:
    from emberfl_shared.tables import read_table  # Slow to import, and most runs have no trace.

    table = read_table(path, ("device", "start_s", "end_s"))
    rows = zip(table.texts("device"), *table.numbers("start_s", "end_s"), strict=True)
    spells: Trace = defaultdict(list)
    for row, (device, start, end) in enumerate(rows):
        if not device:
            raise table.error(row, "the device is not named")
        if end < start:
            raise table.error(row, f"end_s {end:.15g} is before start_s {start:.15g}")
        if end > start:
            spells[device].append((start, end))
    if not spells:
        raise EmberError(f"{path}: no device is ever up, as every row ends when it starts")
    # In the order of names, so that the order of rows changes no result.
    return {device: _joined(spells[device]) for device in sorted(spells)}


def _joined(spells: list[Interval]) -> list[Interval]:
    joined: list[Interval] = []
    for start, end in sorted(spells):
        if joined and start <= joined[-1][1]:
            joined[-1] = (joined[-1][0], max(end, joined[-1][1]))
        else:
            joined.append((start, end))
    return joined
