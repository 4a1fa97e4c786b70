"""A job's history as a TensorBoard run.

A TensorBoard that is running expects files to stay, so each call only adds one. It begins at the
first round that is new or has changed, and tells readers to forget what they had from there on.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from tensorboardX import SummaryWriter

from emberfl_shared.system.durable import read_chunks, write_durably
from emberfl_shared.views import RoundFigures

PREFIX = "events.out.tfevents.emberfl."
NOTE = "written.json"
_TAGS = {
    "loss": "training/loss",
    "updates": "round/updates",
    "missed": "round/missed",
    "seconds": "round/seconds",
    "scored_samples": "round/scored_samples",
    "scored_devices": "round/scored_devices",
    "bytes_up": "cost/bytes_up",
    "bytes_down": "cost/bytes_down",
    "joules": "cost/joules",
    "rescued_steps": "cost/rescued_steps",
}


def write_run(folder: Path, history: Sequence[RoundFigures], began: float) -> int:
    """Returns how many rounds it wrote."""
    files = sorted(path.name for path in folder.glob(f"{PREFIX}*"))
    now = [[round_.number, _scalars(round_)] for round_ in history]
    before = _noted(folder, files)
    pairs = enumerate(zip(now, before, strict=False))
    same = next((n for n, (new, old) in pairs if new != old), min(len(now), len(before)))
    if same == len(now) == len(before):
        return 0
    same = max(min(same, len(now) - 1), 0)  # A shorter history is another job's, of the same name.
    name = f"{PREFIX}{1 + int(files[-1].removeprefix(PREFIX)) if files else 0:08}"
    with TemporaryDirectory() as draft:
        with SummaryWriter(draft, purge_step=history[same].number if same else 0) as writer:
            for place, round_ in enumerate(history):
                # Aggregators before 0.3.0 do not say when a round closed.
                began = round_.closed_at.timestamp() if round_.closed_at else began + round_.seconds
                for tag, value in _scalars(round_).items() if place >= same else ():
                    writer.add_scalar(tag, value, round_.number, walltime=began)
        (events,) = Path(draft).iterdir()
        write_durably(folder / name, read_chunks(events))
    write_durably(folder / NOTE, json.dumps({"files": [*files, name], "rounds": now}).encode())
    return len(now) - same


def _scalars(round_: RoundFigures) -> dict[str, float]:
    figures = {tag: getattr(round_, key) for key, tag in _TAGS.items()}
    figures |= {f"validation/{name}": value for name, value in round_.metrics.items()}
    return {tag: value for tag, value in figures.items() if value is not None}


def _noted(folder: Path, files: list[str]) -> list[object]:
    """What those files hold. After a cut or a deletion it is unknown, and all is written again."""
    try:
        note = json.loads((folder / NOTE).read_bytes())
    except (FileNotFoundError, ValueError):
        return []
    return list(note["rounds"]) if note["files"] == files else []
