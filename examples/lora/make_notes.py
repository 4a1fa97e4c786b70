"""Writes made-up maintenance notes for one site: python make_notes.py FOLDER

The folder's name decides the notes, and which kind of fault is common there.
"""

import csv
import random
import sys
from pathlib import Path

FAULTS = {
    "electrical": (
        ["fuse", "relay", "cable", "breaker", "contactor", "battery", "power supply", "switch"],
        ["sparks", "has shorted", "shows no voltage", "trips", "has failed", "needs a look"],
    ),
    "hydraulic": (
        ["hose", "valve", "oil pump", "cylinder", "seal", "oil filter", "tank", "pipe"],
        ["leaks", "drips", "loses pressure", "is clogged", "has failed", "needs a look"],
    ),
    "mechanical": (
        ["bearing", "gear", "belt", "chain", "shaft", "spring", "pulley", "bolt"],
        ["rattles", "squeaks", "is bent", "has snapped", "has failed", "needs a look"],
    ),
}
MACHINES = ["press", "crane", "lathe", "conveyor", "mixer", "lift"]
TIMES = ["since this morning", "again", "after the night shift", "under load", "at every start"]


def write_notes(folder, count=200):
    draw = random.Random(folder.name)
    shares = [draw.uniform(1, 4) for _ in FAULTS]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "notes.csv").open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["text", "label"])
        for label in draw.choices(list(FAULTS), shares, k=count):
            part, fault, machine, time = map(draw.choice, (*FAULTS[label], MACHINES, TIMES))
            table.writerow([f"The {part} of the {machine} {fault} {time}.", label])


if __name__ == "__main__":
    write_notes(Path(sys.argv[1]))
