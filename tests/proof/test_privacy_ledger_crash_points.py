"""A trainer does two rounds under `epsilon`, and is cut at every sync."""

import os
import subprocess
import sys

import pytest

from emberfl_agent.storage.privacy_ledger import PrivacyLedger
from emberfl_shared.wire.privacy import Privacy
from tests.proof.disk import FATES, Recorder
from tests.support.samples import write_samples
from tests.support.trainer import TASKS, Job, result_of

pytestmark = pytest.mark.slow

ROUNDS = (1, 2)
RECORDED = f"""
import sys
from pathlib import Path
from tests.proof.{__name__.rpartition(".")[2]} import train

train(*map(Path, sys.argv[1:]))
"""


def train(disk, data):
    """As the daemon does, it takes a result that it finds. Returns the updates and the account."""
    job = Job(disk / "spool", f"{TASKS}:Tiny", data, steps=2, privacy=Privacy(epsilon=3))
    ledger, updates = PrivacyLedger(job.work("any").ledger), []
    for number in ROUNDS:
        work = job.work(f"r{number}", round=number, rounds=len(ROUNDS), interval=1)
        folder = job.spool.work(work.assignment.id)
        if list(folder.path.glob("update-*")):
            assert ledger.read().account("job").turns >= number, "an update was not charged for"
        updates.append((folder.result() or result_of(work)).sha256)
    return updates, ledger.read().account("job")


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    write_samples(folder / "data", 20, seed=0)
    with Recorder(folder / "disk") as recorder:
        command = [sys.executable, "-c", RECORDED, recorder.folder, folder / "data"]
        subprocess.run(command, env=os.environ | recorder.environment, check=True)
    return recorder, folder / "data"


@pytest.mark.parametrize("fate", FATES)
def test_a_cut_at_any_sync_neither_refunds_nor_charges_twice(recording, tmp_path, fate):
    recorder, data = recording
    expected, cuts = train(recorder.folder, data), list(recorder.cuts(fate))
    assert len(cuts) > 12 and expected[1].turns == len(ROUNDS)
    for number, cut in enumerate(cuts):
        assert train(cut.restore(tmp_path / str(number)), data) == expected, cut.title


def test_it_fails_without_the_ledgers_syncs(recording, tmp_path):
    recorder, data = recording
    *_, last = recorder.cuts("nothing", removed=lambda sync: sync.path.name == "ledger")
    with pytest.raises(AssertionError, match="not charged"):
        train(last.restore(tmp_path / "disk"), data)
