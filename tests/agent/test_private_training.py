"""Work under `epsilon`: what leaves the device, what it is charged, and what is refused."""

import random
import shutil

import numpy as np
import pytest
from scipy import special, stats

from emberfl_agent.daemon.work.failure_policy import seconds_until_retry
from emberfl_agent.storage.privacy_ledger import PrivacyLedger
from emberfl_agent.trainer.private import clipping, private_step
from emberfl_agent.trainer_messages import Started
from emberfl_shared.privacy_budget import Budget, accuracy_noise, epsilon_of
from emberfl_shared.wire.conditions import Concerns
from emberfl_shared.wire.privacy import Privacy
from tests.support.samples import write_samples
from tests.support.trainer import TASKS, Job, cut_after, result_of, resume, run

pytestmark = pytest.mark.slow  # Opacus takes seconds to import.

PRIVATE, TINY = TASKS.with_name("private.py"), f"{TASKS}:Tiny"
EPSILON = 3


@pytest.fixture
def data(tmp_path):
    write_samples(tmp_path / "data", 60, seed=1)
    return tmp_path / "data"


@pytest.fixture
def job_of(tmp_path, data):
    def make(task=TINY, epsilon=EPSILON, **recipe):
        recipe = {"steps": 6, "privacy": Privacy(epsilon=epsilon)} | recipe
        return Job(tmp_path / "spool", task, data, **recipe)

    return make


def ledger_of(job):
    return PrivacyLedger(job.work("any").ledger)


def wipe(job):
    shutil.rmtree(job.spool.path / "work")


def replace_samples(data):
    for path in data.iterdir():
        path.unlink()
    write_samples(data, 60, seed=2)


def noise_of(job, name, result):
    """Nearly: under a small epsilon, it is most of the change."""
    return (job.trained(name, result)["0.weight"] - job.base["0.weight"]).ravel()


def test_nothing_but_the_noised_update_and_the_count_leaves(job_of, data):
    def delete(report, control):
        if isinstance(report, Started):
            for path in sorted(data.iterdir())[:30]:
                path.unlink()

    work = job_of().work("a", rounds=2, evaluation_samples=40, label_check_samples=40)
    result = run(work, delete)[-1].result
    told = result.model_dump(exclude_defaults=True).keys()
    assert told == {"sha256", "samples", "step_seconds", "spent"} and result.concerns == Concerns()
    assert result.samples == 60 and 0 < result.spent.epsilon < 0.9 * EPSILON


@pytest.mark.parametrize("recipe", [{"batch_size": 1}, {"epochs": 1, "accumulate": 2}])
def test_a_cut_or_a_wiped_spool_gives_the_same_bytes_for_one_charge(job_of, data, recipe):
    job = job_of(f"{PRIVATE}:Dropping", **recipe)  # A batch of 1 is often empty.
    work = job.work("a", rounds=3, interval=2)
    whole = cut_after(job, work, 2)
    write_samples(data / "more", 5, seed=3)
    added = [path.rename(data / path.name) for path in list((data / "more").iterdir())]
    step, resumed = resume(work)
    assert step == 2 and (resumed.sha256, resumed.spent) == (whole.sha256, whole.spent)
    wipe(job)
    for path in added:
        path.unlink()
    assert result_of(work).sha256 == whole.sha256
    assert ledger_of(job).read().account("job").turns == 1


def test_other_bytes_for_the_same_work_get_new_noise_and_a_new_charge(job_of, data):
    job = job_of(epsilon=0.5)
    work = job.work("a", rounds=3, interval=5)
    first = cut_after(job, work, 5)
    for path in data.iterdir():  # Only the last step would differ.
        path.write_text(path.read_text().replace("], 0]", "], 1]"))
    reports = run(work)
    second = reports[-1].result
    assert [report.step for report in reports if isinstance(report, Started)] == [5, 0]
    assert second.spent.epsilon > first.spent.epsilon
    noise = noise_of(job, "a", second)
    wipe(job)
    replace_samples(data)
    third = result_of(work)
    assert abs(np.corrcoef(noise, noise_of(job, "a", third))[0, 1]) < 0.3
    assert third.spent.exhausted and third.spent.epsilon <= 0.5


def test_no_rerun_or_longer_plan_refunds_a_budget_or_repeats_noise(job_of):
    job = job_of(epsilon=0.5)  # It is reproducible, which does not extend to the noise.
    results = {name: result_of(job.work(name, rounds=2)) for name in ("a", "rolled-back")}
    results["c"] = result_of(job.work("c", job="second"))
    elsewhere = {"sealing_secret": "cd" * 32, "ledger": job.spool.path / "other"}
    noises = [noise_of(job, name, result) for name, result in results.items()]
    wipe(job)
    twin = result_of(job.work("a", rounds=2).model_copy(update=elsewhere))
    assert abs(np.corrcoef([*noises, noise_of(job, "a", twin)]) - np.eye(4)).max() < 0.3
    assert 0.45 < results["rolled-back"].spent.epsilon <= 0.5
    assert run(job.work("d", round=3, rounds=100, turns=100))[-1].error == "budget_spent"


def test_two_pieces_of_work_cannot_both_spend_what_is_left(job_of):
    def stop(report, control):
        raise OSError("cut")

    job = job_of()
    run(job.work("a"), stop)
    assert result_of(job.work("b")).spent.exhausted
    assert run(job.work("a"))[-1].error == "budget_spent"
    assert job.spool.work("a").result() is None and not list(job.spool.work("a").path.glob("up*"))
    assert seconds_until_retry("budget_spent", 1, holds_progress=True, failures_in_steps=1) is None


def test_a_budget_for_life_covers_all_jobs(job_of):
    def last_report(name, life):
        owner = {"life_budget": Budget(epsilon=life, delta=1e-5)}
        return run(job.work(name, job=name, rounds=1).model_copy(update=owner))[-1]

    job = job_of()
    assert last_report("a", EPSILON).result
    assert last_report("b", EPSILON).error == "life_budget_spent"
    ends = [getattr(last_report(name, 4.5), "error", None) for name in "bcde"]  # It was raised.
    assert (ends[0], ends[-1]) == (None, "life_budget_spent")
    assert 4 < epsilon_of(ledger_of(job).read().life(), 1e-5) <= 4.5


def test_a_device_without_a_sound_ledger_takes_no_work(job_of, tmp_path):
    job = job_of()
    (tmp_path / "file").touch()
    for ledger in (None, tmp_path / "file" / "unwritable"):
        assert run(job.work("a").model_copy(update={"ledger": ledger}))[-1].error == "no_ledger"
    result_of(job.work("a", rounds=2))
    path = ledger_of(job).path
    path.write_bytes(path.read_bytes()[:-9])
    assert run(job.work("b", rounds=2))[-1].error == "no_ledger"


def test_the_score_is_a_noised_accuracy_and_is_charged(job_of):
    def score(job, name, /, **others):
        return result_of(job.work(name, kind="evaluate", evaluation_samples=None, **others))

    exact = score(job_of(epsilon=None), "plain").evaluation.metrics["accuracy"]
    job = job_of(epsilon=8)
    results = [score(job, f"n{n}", job=f"n{n}", label_check_samples=40) for n in range(30)]
    errors = np.array([result.evaluation.metrics["accuracy"] - exact for result in results])
    stated = accuracy_noise(job.recipe.privacy, 1, 40)
    assert (errors**2).mean() ** 0.5 == pytest.approx(stated, rel=0.3)
    told = results[0].model_dump(exclude_defaults=True)
    assert told.keys() == {"evaluation", "spent"} and len(told["evaluation"]) == 2
    result_of(job.work("all"))
    assert score(job, "once").spent.epsilon <= 8 and score(job, "twice").evaluation is None


@pytest.mark.parametrize(
    ("task", "error", "cause"),
    [
        ("Normed", "private_batch_norm", "1 is a BatchNorm"),
        ("Stepping", "private_task", "train_step"),
        ("Weighing", "private_task", "sample_weights"),
        ("Remembering", "private_task", "samples before it"),
        ("Gathering", "private_task", "changes seen"),
        ("Overwriting", "private_task", "changes 0.weight"),
        ("Contrasting", "private_loss", "each sample's own loss"),
        ("Centring", "private_loss", "each sample's own loss"),
    ],
)
def test_a_task_that_noise_would_not_protect_is_refused(job_of, task, error, cause):
    job = job_of(f"{PRIVATE}:{task}", epsilon=None)
    recipe = job.recipe.model_copy(update={"privacy": Privacy(epsilon=EPSILON)})
    (failed,) = run(job.work("a", recipe=recipe))
    assert failed.error == error and cause in failed.detail
    assert not ledger_of(job).read().jobs
    if task in ("Normed", "Stepping", "Weighing"):  # It shows without data.
        assert run(job.work("b", kind="initialize", recipe=recipe))[-1].error == error


def audit(job_of, data, weights=4000, guesses=200):
    """The epsilon that one run exceeds with 95% confidence, and the weights without a sample.

    A sample is guessed to be planted if its weight is among those that moved most (T. Steinke et
    al., Privacy Auditing with One (1) Training Run, arXiv:2305.08846, with delta taken as 0).
    """
    coin = random.Random(0)
    planted = np.array([coin.random() < 0.5 for _ in range(weights)])
    (data / "planted").write_text(" ".join(map(str, np.flatnonzero(planted))))
    job = job_of(f"{PRIVATE}:Planted", params={"weights": weights}, batch_size=500, steps=8)
    moved = job.trained("a", result_of(job.work("a")))["weight"].ravel()
    right = planted[np.argsort(moved)[-guesses:]].sum()
    bound = special.logit(stats.beta.ppf(0.05, right, guesses - right + 1))
    print(f"{right} of {guesses} guesses are right, so epsilon is above {bound:.2f}")
    (charge,) = ledger_of(job).read().account("job").charges
    steps = moved / job.recipe.learning_rate * job.recipe.batch_size
    return bound, charge, steps[~planted], steps[planted]


def test_an_audit_stays_under_epsilon_and_finds_the_noise_that_was_charged(job_of, data):
    bound, charge, without, planted = audit(job_of, data)
    assert 0.5 < bound < EPSILON
    assert without.std() == pytest.approx(charge.noise * charge.steps**0.5, rel=0.05)
    assert planted.mean() == pytest.approx(charge.rate * charge.steps, rel=0.15)


@pytest.mark.parametrize("removed", ["noise", "clipping"])
def test_the_audit_catches_a_broken_build(job_of, data, monkeypatch, removed):
    normal, add = private_step.SecretDraws.normal, clipping.add_in_one_pass
    if removed == "noise":
        monkeypatch.setattr(private_step.SecretDraws, "normal", lambda d, n, _: normal(d, n, 0))
    else:
        monkeypatch.setattr(clipping, "add_in_one_pass", lambda *given: add(*given[:-1], 1e9))
    assert audit(job_of, data)[0] > EPSILON


def test_each_run_has_a_budget_and_the_owners_covers_them_all(job_of):
    def last_report(name, began_at):
        work = job.work(name, rounds=1, run_began_at=began_at)
        return run(work.model_copy(update={"life_budget": Budget(epsilon=0.8, delta=1e-5)}))[-1]

    job = job_of(epsilon=0.5)
    first, second = (last_report(name, at).result.spent for name, at in (("a", 0), ("b", 100)))
    assert 0.45 < first.epsilon == second.in_run <= 0.5 < second.epsilon < 0.8
    assert last_report("added-round", 100).error == "budget_spent"
    assert last_report("from-a-backup", 0).error == "budget_spent"
    assert last_report("c", 200).error == "life_budget_spent"
