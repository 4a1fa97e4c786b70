"""Epochs, accumulation, clipping, weighted samples, `train_step` and the context."""

import hashlib
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils import data

from emberfl_agent import Context, Task
from emberfl_agent.trainer import hooks, steps, weights
from emberfl_agent.trainer.loading import make_task, needs_of
from emberfl_agent.trainer.loop import Learner, StepLoop
from emberfl_agent.trainer.samples import Batches, Pins
from emberfl_agent.trainer.unsupported import checked_dataset
from emberfl_shared.errors import EmberError
from emberfl_shared.job_spec import JobSpec
from tests.support import loops
from tests.support.loops import Line
from tests.support.trainer import Job, cut_after, result_of, resume, run

NOWHERE = Path("/nonexistent")


def recipe(**settings):
    return JobSpec(name="job", task="line", **{"batch_size": 8} | settings).recipe()


def trained(task_class, **settings):
    learner = Learner(make_task(task_class, recipe(**settings)), seed=0)
    base = {n: a.copy() for n, a in weights.read_weights(learner.model, learner.layout).items()}
    dataset = checked_dataset(learner.task.dataset(NOWHERE))
    loop = StepLoop(learner, recipe(**settings), "pi", 1, base, dataset)
    while not loop.finished:
        loop.step()
    return np.concatenate([(a - base[n]).ravel() for n, a in loop.update().items()]), loop


def having(**members):
    return type("Odd", (Line,), members)


@settings(max_examples=40)
@given(st.integers(1, 60), st.integers(1, 9), st.integers(1, 3), st.integers(1, 3))
def test_each_epoch_has_every_sample_in_full_steps(count, size, accumulate, epochs):
    asked = recipe(epochs=epochs, batch_size=size, accumulate=accumulate)
    batches = Batches(Line(), range(count), asked, (0,), None)
    each = -(-count // (size * accumulate))
    assert batches.steps == epochs * each
    for epoch in range(epochs):
        seen = [batches.at(epoch * each + step) for step in range(each)]
        assert {len(set(batch)) for batch in seen} == {min(count, size * accumulate)}
        assert {sample for batch in seen for sample in batch} == set(range(count))


@pytest.mark.parametrize(("size", "accumulate"), [(4, 3), (7, 9)])
def test_accumulated_batches_give_the_step_of_one_large_batch(size, accumulate):
    sizes = []
    noting = having(collate=lambda _, samples: sizes.append(len(samples)) or torch.stack(samples))
    change, loop = trained(noting, steps=5, batch_size=size, accumulate=accumulate)
    whole, other = trained(Line, steps=5, batch_size=size * accumulate)
    assert change == pytest.approx(whole, abs=1e-6) and min(sizes) > 1 and max(sizes) == size
    assert loop.mean_loss == pytest.approx(other.mean_loss)


def test_clipping_bounds_a_step_and_leaves_a_small_one_alone():
    clipped, _ = trained(Line, steps=1, learning_rate=1, max_grad_norm=0.01)
    assert np.linalg.norm(clipped) == pytest.approx(0.01, rel=1e-3)
    assert (trained(Line, steps=3, max_grad_norm=1e5)[0] == trained(Line, steps=3)[0]).all()


def test_sparse_gradients_are_clipped_as_torch_clips_dense_ones():
    tables = [nn.Embedding(5, 2, sparse=sparse) for sparse in (True, False)]
    for table in tables:
        table(torch.tensor([1, 1, 3])).sum().backward()
    steps.clip([tables[0].weight], 0.5)
    nn.utils.clip_grad_norm_(tables[1].weight, 0.5)
    assert torch.allclose(tables[0].weight.grad.to_dense(), tables[1].weight.grad)


def test_samples_come_as_often_as_their_weights_say():
    task = having(sample_weights=lambda _, dataset: [0, 1, 3, 0])()
    batches = Batches(task, range(4), recipe(steps=500), (0,), None)
    seen = Counter(sample for step in range(500) for sample in batches.at(step))
    assert seen.keys() == {1, 2} and seen[2] == pytest.approx(3000, abs=100)
    assert not batches.skipped


def test_the_pins_of_a_released_task_keep_their_digest():
    for ids in (None, ["a"]):
        released = hashlib.sha256(f"Pins(count=3, ids={ids})".encode()).hexdigest()
        assert Pins(3, ids).digest() == released != Pins(3, ids, [2]).digest()


def test_gradients_last_until_their_optimizer_steps_as_in_a_loop_of_ones_own():
    _, loop = trained(loops.TwoPaces, steps=8)
    task = loops.TwoPaces()
    model = Learner(task, seed=0).model
    first, second = optimizers = task.optimizer(model)
    (scheduler,) = task.scheduler(optimizers, 8)
    for step in range(8):
        first.zero_grad()
        if step % 4 == 0:
            second.zero_grad()
        task.train_step(model, torch.stack(loop.batches.at(step)), optimizers)
        scheduler.step()
    assert all(map(torch.equal, model.parameters(), loop.learner.model.parameters()))


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("Line", {"epochs": 3, "accumulate": 2, "max_grad_norm": 0.5}),
        ("Balanced", {}),
        ("BalancedByName", {"epochs": 2}),
        ("QuasiNewton", {}),
        ("TwoPaces", {}),
        ("Scaled", {}),
        ("Fading", {}),
    ],
)
def test_a_resume_is_exact_though_the_data_has_grown(tmp_path, task, settings):
    job = Job(
        tmp_path / "spool", f"{loops.__file__}:{task}", tmp_path, reproducible=False, **settings
    )
    work = job.work("cut", interval=6, round=2, rounds=4)
    straight = cut_after(job, work, 6)
    (tmp_path / "count").write_text("77")
    step, resumed = resume(work)
    assert (step, resumed.sha256, resumed.samples) == (6, straight.sha256, 50)
    assert resumed.steps == {3: 12, 2: 14}.get(settings.get("epochs"))


def test_a_task_follows_the_rounds_and_refuses_to_guess_them(tmp_path):
    job = Job(tmp_path / "spool", f"{loops.__file__}:Fading", tmp_path, steps=1, batch_size=50)

    def change(name, **place):
        return job.trained(name, result_of(job.work(name, **place)))["2.bias"] - job.base["2.bias"]

    assert change("late", round=4, rounds=4) == pytest.approx(change("early", rounds=4) / 4, 1e-3)
    assert "upgrade the aggregator" in run(job.work("unknown"))[-1].detail


def test_a_task_needs_of_an_agent_only_the_hooks_that_it_uses(tmp_path):
    assert needs_of(f"{loops.__file__}:WithEverything") == [
        "storage.lasting",
        *(f"task.{hook}" for hook in ("context", "local_tensors", "sample_weights", "train_step")),
    ]
    assert needs_of("table") == hooks.needs(Line, [b"self.context = 8; width = self.context"]) == []


def test_older_tasks_keep_their_own_uses_of_the_new_names():
    older = having(context=64, sample_weights=None, train_step=lambda self, batch: 1 / 0)
    assert make_task(older, recipe(), context=Context(3, 5)).context == 64
    assert (trained(older, steps=3)[0] == trained(Line, steps=3)[0]).all()


def test_a_task_may_still_give_all_its_attributes_as_its_state():
    _, loop = trained(having(state_dict=lambda self: vars(self)), steps=1)
    assert "learning_rate" in str(loop.snapshot().tree)


class Stream(data.IterableDataset):
    def __len__(self):
        return 3

    def __iter__(self):
        yield from range(3)


def backward_in_loss(self, model, batch):
    (loss := Line.loss(self, model, batch)).backward()
    return loss


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"dataset": lambda *_: data.DataLoader([1])}, "Return its .dataset"),
        ({"dataset": lambda *_: Stream()}, "needs __len__ and __getitem__"),
        ({"dataset": lambda *_: iter([1])}, "needs __len__ and __getitem__"),
        ({"dataset": lambda *_: {"train": [1]}}, "Return one data set"),
        ({"dataset": lambda *_: data.random_split([1, 2], [1, 1])}, "Return one data set"),
        ({"dataset": lambda *_: [torch.ones(n) for n in range(20)]}, "Define collate"),
        ({"model": lambda _: (nn.ReLU(), nn.ReLU())}, "ModuleDict"),
        ({"optimizer": lambda _, m: torch.optim.LBFGS(m.parameters())}, "step.closure"),
        ({"optimizer": lambda _, m: [sgd(m), sgd(m)]}, "define train_step"),
        ({"optimizer": lambda _, m: None}, "gives a NoneType"),
        ({"scheduler": lambda _, o, n: torch.optim.lr_scheduler.ReduceLROnPlateau(o)}, "context"),
        ({"loss": backward_in_loss}, "move that to train_step"),
        ({"loss": lambda *given: backward_in_loss(*given).detach()}, "yourself in train_step"),
        ({"loss": lambda *given: {"loss": Line.loss(*given)}}, "come from metrics"),
        ({"train_step": lambda *_: None}, "must return the batch's loss"),
        ({"train_step": lambda *_: float("nan")}, "the loss is nan at step 1"),
        ({"sample_weights": lambda *_: [1, 9]}, r"shape \(2,\) for 50 samples"),
        ({"sample_weights": lambda *_: [-1] * 50}, "negative"),
        ({"sample_weights": lambda *_: [0] * 50}, "no weight above 0"),
        ({"sample_weights": lambda *_: data.WeightedRandomSampler([1], 1)}, "a number for each"),
        ({"loss": lambda self, *_: self.context.statistics["x"]}, "set statistics = true"),
    ],
)
def test_what_is_unsupported_gets_a_sentence(members, words):
    with pytest.raises(EmberError, match=words):
        trained(having(**members), steps=2)


@pytest.mark.parametrize("key", ["accumulate", "max_grad_norm", "proximal_mu"])
def test_a_setting_that_train_step_would_ignore_is_refused(key):
    with pytest.raises(EmberError, match=f"Leave {key} out"):
        trained(loops.TwoPaces, **{key: 2})


def test_the_default_train_step_is_the_agents_own():
    calling_it = having(train_step=lambda *given: Task.train_step(*given))
    assert (trained(calling_it, steps=4)[0] == trained(Line, steps=4)[0]).all()
