"""The step that published code takes before a device switches to it."""

import pytest

from emberfl_agent.commands import code_trial
from emberfl_agent.trainer_messages import TaskSource, Tried, Try
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.wire.protocol import CodeOffer
from tests.support.samples import write_samples
from tests.support.signing import signed

pytestmark = pytest.mark.long

TASK = b"""
from tests.support.tasks import Tiny

class Mine(Tiny):
    version = 2
"""


def trial(folder, version="2", **settings):
    publication, packed = signed(version, {"task.py": TASK}, task="tiny")
    (folder / "archive").write_bytes(packed)
    write_samples(folder / "data", 60, seed=0)
    recipe = JobSpec(name="job", task="tiny", **settings).recipe()
    request = Try(
        offer=CodeOffer(publication=publication, trial="job@", recipe=recipe),
        archive=folder / "archive",
        folder=folder / "code",
        source=TaskSource(task=f"{folder}/code/task.py:Mine", data=folder / "data"),
        scratch=folder / "scratch",
        threads=1,
        accelerator="cpu",
    )
    return code_trial.answer(Try.model_validate_json(request.model_dump_json()))


def test_it_follows_a_private_job_and_needs_no_key_holder(tmp_path):
    pytest.importorskip("opacus")
    outcome = trial(tmp_path, epochs=50, privacy={"epsilon": 3, "secure_aggregation": True})
    assert isinstance(outcome, Tried), outcome


def test_code_that_is_not_the_version_which_was_signed_is_refused(tmp_path):
    assert trial(tmp_path, "3").error == "wrong_task"
