"""Which devices' data differs from that of the fleet's typical device, and how."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from statistics import median

from emberfl_shared.display.figures import digits_for
from emberfl_shared.text import folded
from emberfl_shared.wire.statistics import Column, Statistics

MOST_TOLD = 5  # of one device
# What is worth a word, beyond what chance gives: a shift of the mean in deviations, a ratio of
# deviations, and a share of the samples.
_SHIFT, _RATIO, _SHARE = 0.5, 2.0, 0.15
_FEW_CLASSES = 10  # Whole numbers with more values are compared as numbers.

Found = Iterator[tuple[str, str]]  # a device, and how it differs


def find(fleet: Statistics, devices: Mapping[str, Statistics]) -> dict[str, list[str]]:
    """The typical device is the median, so that one odd site does not make the others look odd."""
    found = defaultdict(list)
    for name, column in fleet.items():
        held = {device: own[name] for device, own in devices.items() if name in own}
        for device in devices.keys() - held.keys():
            found[device].append(f"has no {name}")
        for place, part in enumerate(column.places or [column]):
            title = f"{name}[{place}]" if column.places else name
            parts = {d: own.places[place] if own.places else own for d, own in held.items()}
            for device, how in _compared(part, parts):
                found[device].append(f"{title}: {how}")
    return {device: _shortened(hows) for device, hows in found.items()}


def _compared(fleet: Column, devices: Mapping[str, Column]) -> Found:
    yield from _gaps({d: c for d, c in devices.items() if c.count or c.missing})
    if fleet.counts and (fleet.mean is None or len(fleet.counts) <= _FEW_CLASSES):
        yield from _labels({d: c for d, c in devices.items() if c.counts})
    elif fleet.mean is not None:
        yield from _numbers({d: c for d, c in devices.items() if c.mean is not None})


def _gaps(devices: Mapping[str, Column]) -> Found:
    shares = {device: c.missing / (c.count + c.missing) for device, c in devices.items()}
    usual = median(shares.values() or [0])
    for device, share in shares.items():
        if share - usual > _SHARE:
            yield device, f"{share:.0%} missing, against {usual:.0%}"


def _numbers(devices: Mapping[str, Column]) -> Found:
    mean, std = (median(getattr(c, key) for c in devices.values()) for key in ("mean", "std"))
    for device, own in devices.items():
        chance = 3 / math.sqrt(own.count)
        if abs(own.mean - mean) > (_SHIFT + chance) * std:
            digits = digits_for(mean, own.mean - mean)
            yield device, f"mean {own.mean:.{digits}g}, against {mean:.{digits}g}"
        elif max(own.std, std) > (_RATIO + chance) * min(own.std, std):
            yield device, f"spread {own.std:.3g}, against {std:.3g}"


def _labels(devices: Mapping[str, Column]) -> Found:
    shares = {d: {folded(x): share for x, share in c.shares.items()} for d, c in devices.items()}
    names = {folded(label): label for column in devices.values() for label in column.counts}
    usual = {x: median(own.get(x, 0) for own in shares.values()) for x in sorted(names)}
    for device, own in shares.items():
        gaps = {label: abs(own.get(label, 0) - share) for label, share in usual.items()}
        if sum(gaps.values()) / 2 > _SHARE + math.sqrt(len(usual) / devices[device].count) / 2:
            x = max(gaps, key=gaps.__getitem__)
            yield device, f"{own.get(x, 0):.0%} {names[x]}, against {usual[x]:.0%}"


def _shortened(hows: list[str]) -> list[str]:
    more = len(hows) - MOST_TOLD
    return hows[:MOST_TOLD] + [f"and {more:,} more"] * (more > 0)
