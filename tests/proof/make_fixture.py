"""Writes this release's fixture: an aggregator's state and an agent's home, in mid-round.

    python -m tests.proof.make_fixture

Run it once for each release, and keep the earlier files. The keys in it were made for it alone.
Its job is held to the digest of tests/support/tasks.py, so that file must not change.
"""

import io
import json
import shutil
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

from tests.support.fleet import TASKS, Fleet, events, wait_for

FIXTURES = Path(__file__).with_name("fixtures")
JOB = {
    "task": "awkward",
    "rounds": 2,
    "steps": 20,
    "learning_rate": 0.01,
    "reproducible": True,
    "final_evaluation": False,
    "server_optimizer": "fedavgm",
    "params": {"step_seconds": 0.001},
}
# Stand-ins for what differs from one machine to the next, in the home's text files.
TASK_FILE, DATA_FOLDER, ADDRESS = "TASK_FILE", "DATA_FOLDER", "127.0.0.1:1"


def substitute(home, replacements):
    for path in (home / "settings.toml", *home.glob("*.json"), *home.glob("state/*.json")):
        text = path.read_text()
        for old, new in replacements.items():
            text = text.replace(str(old), str(new))
        path.write_text(text)


def record(folder, kept):
    """One update of round 2 is in, and the other's device has been cut after a checkpoint."""
    with Fleet(folder) as fleet:
        slow = fleet.add("a", "Awkward", samples=20, environment={"TASK_SLOWDOWN": "400"})
        quick = fleet.add("b", "Awkward", samples=20)
        fleet.submit(**JOB)
        wait_for(lambda: events(quick, "delivered", round=2))
        wait_for(lambda: len(events(slow, "uploaded", step=10)) == 2)
        for agent in fleet.agents:
            agent.cut()
        fleet.aggregator.stop()
        passing = shutil.ignore_patterns("lock", "*.sock", "tls")
        shutil.copytree(fleet.aggregator.state, kept / "aggregator", ignore=passing)
        shutil.copytree(slow.home, kept / "home", ignore=passing)
        address = f"127.0.0.1:{fleet.aggregator.port}"
        substitute(
            kept / "home", {TASKS: TASK_FILE, slow.home / "data": DATA_FOLDER, address: ADDRESS}
        )

        fleet.aggregator.start()
        slow.environment.pop("TASK_SLOWDOWN")
        slow.start()
        first, second = fleet.finish().rounds
    return {"model_sha256": first.model_sha256, "step": 10, "loss": second.loss}


def pack(folder, target):
    """Without owners and times."""
    with tarfile.open(target, "w:xz") as archive:
        for path in sorted(filter(Path.is_file, folder.rglob("*"))):
            entry = tarfile.TarInfo(str(path.relative_to(folder)))
            entry.size, entry.mode = path.stat().st_size, 0o600
            archive.addfile(entry, io.BytesIO(path.read_bytes()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        kept = Path(scratch, "kept")
        expected = record(Path(scratch, "fleet"), kept)
        (kept / "expected.json").write_text(json.dumps(expected))
        FIXTURES.mkdir(exist_ok=True)
        pack(kept, FIXTURES / f"{version('emberfl')}.tar.xz")
