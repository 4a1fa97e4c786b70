"""A real trainer, with a task that has `local_tensors`."""

import numpy as np
import pytest

from emberfl_agent.trainer.failures import WorkError
from emberfl_agent.trainer.weights import layout_of
from emberfl_shared.tensors import from_safetensors
from emberfl_shared.wire.job_updates import AcceptedUpdate, JobStart
from emberfl_shared.wire.layout import local
from tests.support import personal
from tests.support.samples import write_samples
from tests.support.trainer import Job, cut_after, result_of, resume


def new_job(folder, **recipe):
    write_samples(folder / "data", 30, seed=1)
    return Job(folder / "spool", f"{personal.__file__}:Personal", folder / "data", **recipe)


@pytest.fixture
def job(tmp_path):
    return new_job(tmp_path, steps=4)


def accepted(name, result):
    return AcceptedUpdate(job="job", assignment=name, sha256=result.sha256)


def own(job, update):
    return from_safetensors(job.state.intact("local", update).read_bytes())


def test_they_stay_out_of_updates_and_come_through_a_cut_with_the_same_bytes(job):
    first = accepted("a", result_of(job.work("a")))
    assert {name.split(".")[0] for name in job.trained("a", first)} == {"body", "first", "second"}
    assert own(job, first).keys() == job.local.keys()
    assert not any(np.array_equal(array, job.local[n]) for n, array in own(job, first).items())

    work = job.work("b", interval=2, start=JobStart(accepted=first))
    second = accepted("b", cut_after(job, work, 2))
    staged = job.state.intact("local", second)
    staged.unlink()
    assert all(c.path.read_bytes()[:4] == b"EMBS" for c in job.spool.work("b").checkpoints())
    step, result = resume(work)
    assert (step, result.sha256) == (2, second.sha256) and staged.exists()
    assert own(job, second)["norm.num_batches_tracked"] == 8


def test_a_device_scores_with_its_own_and_checks_no_labels(job):
    def scored(**start):
        asked = {"kind": "evaluate", "evaluation_samples": None, "label_check_samples": 30}
        result = result_of(job.work("score", start=JobStart(**start), **asked))
        assert result.label_check is None
        return result.evaluation

    first = accepted("a", result_of(job.work("a")))
    assert scored(accepted=first, personalised=True) not in (None, scored())
    assert scored(personalised=True) is None, "an untrained head would spoil the fleet's score"


def test_they_carry_over_by_class_name_unless_reinitialized(tmp_path):
    before = new_job(tmp_path, steps=4, params={"classes": list("abcd")})
    first = accepted("a", result_of(before.work("a")))
    after = new_job(tmp_path, steps=2, learning_rate=1e-30, params={"classes": list("badce")})
    start = JobStart(accepted=first, classes=list("abcd"), reinitialize=["norm.*"])
    second = accepted("b", result_of(after.work("b", job="later", start=start)))
    old, new = own(before, first), own(after, second)
    assert np.array_equal(new["head.weight"][:4], old["head.weight"][[1, 0, 3, 2]])
    assert new["norm.num_batches_tracked"] == 2


def test_a_match_of_one_tied_name_makes_both_local_and_frozen_tensors_stay_so():
    layout = layout_of(personal.Personal().model(), ["second.weight", "b*.bias"])
    assert set(local(layout)) == {"first.weight", "body.bias"}
    assert (layout["second.weight"].role, layout["base.bias"].role) == ("local", "frozen")
    assert set(local(layout_of(personal.Personal().model(), "head.b*"))) == {"head.bias"}


@pytest.mark.parametrize(
    ("patterns", "cause"),
    [
        (["head.*", "nrom.bias"], r"'nrom.bias', which matches no tensor .*'norm.bias'"),
        (["head"], r"did you mean 'head.\*'"),
        (["*"], "every parameter that is trained"),
        (["*.weight", "*.bias"], "every parameter that is trained"),
        (["base.*"], "only frozen tensors"),
        ([3], "must be patterns"),
    ],
)
def test_bad_patterns_are_named(patterns, cause):
    with pytest.raises(WorkError, match=cause) as raised:
        layout_of(personal.Personal().model(), patterns)
    assert raised.value.kind == "bad_local_tensors"


def test_their_loss_is_reported(job):
    first = accepted("a", result_of(job.work("a")))
    assert not result_of(job.work("b", start=JobStart(accepted=first))).concerns.lost_local
    job.state.intact("local", first).unlink()
    assert result_of(job.work("c", start=JobStart(accepted=first))).concerns.lost_local
