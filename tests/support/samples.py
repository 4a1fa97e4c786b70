"""Folders of one-sample files for the tasks in tasks.py. Needs no torch."""

import json
import random

FEATURES = 16
CLASSES = 4


def write_samples(folder, count, seed, start=0):
    """Write samples `start` to `start + count - 1`. Each depends only on `seed` and its number."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(start, start + count):
        rng = random.Random(f"{seed}/{number}")
        label = rng.randrange(CLASSES)
        features = [rng.gauss(float(i % CLASSES == label), 0.5) for i in range(FEATURES)]
        # Scattered names, so that new files sort among the old ones.
        name = f"{rng.getrandbits(16):04x}-{number}"
        (folder / f"{name}.part").write_text(json.dumps([features, label]))
        (folder / f"{name}.part").rename(folder / f"{name}.json")
