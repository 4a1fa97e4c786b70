"""The built-in tasks and LoRA train under `epsilon` as they come, and resume exactly."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from emberfl_agent.trainer.private import clipping
from emberfl_shared.settings_file import read_toml
from emberfl_shared.wire.privacy import Privacy
from tests.agent import test_task_images, test_task_speech
from tests.support.trainer import Job, cut_after, result_of, resume
from tests.system.test_pretrained_base import DISTILBERT, tiny_distilbert

pytestmark = pytest.mark.long

LORA = Path(__file__).parents[2] / "examples/lora"


def trains_and_scores(tmp_path, task, data, params):
    job = Job(tmp_path / "spool", task, data, params=params, steps=4, privacy=Privacy(epsilon=3))
    work = job.work("a", interval=2)
    whole = cut_after(job, work, 2)
    step, resumed = resume(work)
    assert (step, resumed.sha256) == (2, whole.sha256) and whole.spent.exhausted
    assert all((tensor != job.base[name]).any() for name, tensor in job.trained("a", whole).items())
    assert result_of(job.work("b", kind="evaluate")).evaluation.metrics.keys() == {"accuracy"}


@pytest.fixture
def in_one_pass(monkeypatch):
    def add_one_by_one(totals, loss, batches, *others):
        assert len(batches) == 1
        return real(totals, loss, batches, *others)

    real = clipping.add_one_by_one
    monkeypatch.setattr(clipping, "add_one_by_one", add_one_by_one)


@pytest.mark.parametrize(
    "params",
    [{"model": "alexnet"}, {"model": "resnet18"}, {"model": "resnet18", "head_only": True}],
)
def test_images(tmp_path, in_one_pass, params):
    test_task_images.paint(tmp_path / "data", range(20))
    trains_and_scores(tmp_path, "images", tmp_path / "data", test_task_images.PARAMS | params)


def test_speech(tmp_path, in_one_pass):
    pytest.importorskip("torchaudio", reason="needs a torchaudio that imports beside this torch")
    test_task_speech.speak(tmp_path / "data", range(12))
    trains_and_scores(tmp_path, "speech", tmp_path / "data", test_task_speech.PARAMS)


def test_lora(tmp_path):
    example = shutil.copytree(LORA, tmp_path / "lora")
    task = example / "notes_task.py"
    task.write_text(task.read_text().replace(DISTILBERT, str(tiny_distilbert(tmp_path / "tiny"))))
    subprocess.run([sys.executable, example / "make_notes.py", tmp_path / "notes"], check=True)
    data = next((tmp_path / "notes").rglob("notes.csv")).parent
    trains_and_scores(tmp_path, f"{task}:Notes", data, read_toml(LORA / "job.toml")["params"])
