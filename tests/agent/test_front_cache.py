"""A frozen front runs once for each sample, and its cache never shows in an update."""

import copy
import gc
import random
import shutil
import threading
import time
import weakref
from itertools import count

import numpy as np
import pytest
import torch
from torch import nn

from emberfl_agent.storage.front_store import LIFE_HOURS, FrontStore, drop_stores, stores_in
from emberfl_agent.trainer import reading_ahead
from emberfl_agent.trainer.front.caching import FrontCache
from emberfl_agent.trainer.front.finding import find_front
from emberfl_agent.trainer.front.front import Front
from emberfl_agent.trainer.front.prepacking import is_available, prepacked
from emberfl_agent.trainer.private import one_pass
from emberfl_agent.trainer.seeding import draws
from emberfl_agent.trainer.weights import enter_training_mode
from emberfl_agent.trainer_messages import Observed, Watch
from tests.support.fronts import Net, write_pictures
from tests.support.trainer import TASKS, Job, cut_after, result_of, resume, run

FRONTS = TASKS.with_name("fronts.py")
PICTURES = torch.randn(6, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def job_of(tmp_path, task="Fixed", **recipe):
    data = write_pictures(tmp_path / "data")
    return Job(tmp_path / "spool", f"{FRONTS}:{task}", data, **recipe)


def cached(job, name, **assignment):
    return job.work(name, **assignment).model_copy(update={"front_megabytes": 1})


@pytest.fixture
def computed(monkeypatch):
    """Gives the number of outputs that were stored since it was last called."""
    sizes, put = [], FrontStore.put
    monkeypatch.setattr(FrontStore, "put", lambda s, new: (sizes.append(len(new)), put(s, new)))

    def since():
        total = sum(sizes)
        sizes.clear()
        return total

    return since


@pytest.mark.parametrize("task", ["Fixed", "Weighted", "Flipping", "Jittering"])
def test_it_trains_as_plain_training_does(tmp_path, task, computed):
    job = job_of(tmp_path, task)
    plain = job.trained("plain", result_of(job.work("plain")))
    assert not computed()
    for name, array in job.trained("cached", result_of(cached(job, "cached"))).items():
        np.testing.assert_allclose(
            array, plain[name], atol=2e-3 if torch.cuda.is_initialized() else 1e-5
        )
    assert computed()


def test_each_sample_is_computed_once_until_it_changes(tmp_path, computed):
    job = job_of(tmp_path)
    scoring = {"evaluation_samples": 20, "label_check_samples": 20}
    first = result_of(cached(job, "one", **scoring))
    assert first.evaluation.samples == 12 and 24 < computed() <= 48  # Scoring has no dropout.
    assert result_of(cached(job, "two", **scoring)).sha256 == first.sha256
    assert result_of(cached(job, "last", kind="evaluate", **scoring)).evaluation == first.evaluation
    assert not computed()
    pictures = np.load(job.source.data / "pictures.npy")
    pictures[20, 0, 0, 0] += 1
    np.save(job.source.data / "pictures.npy", pictures)
    assert result_of(cached(job, "three")).sha256 != first.sha256
    assert computed() == 1
    result_of(cached(job, "four", recipe=job.recipe.model_copy(update={"params": {"other": 1}})))
    assert computed() == 24
    job.pinned["frozen"] = job.store(job.frozen | {"deep.bias": job.frozen["deep.bias"] + 1})
    result_of(cached(job, "five"))
    assert computed() == 24
    (store,) = stores_in(job.spool.path)
    assert store.stat().st_mode & 0o077 == store.parent.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("privacy", [{}, pytest.param({"epsilon": 3}, marks=pytest.mark.slow)])
def test_resuming_is_exact_whatever_became_of_the_cache(tmp_path, computed, privacy):
    if privacy:
        pytest.importorskip("opacus")
    job = job_of(tmp_path, privacy=privacy)
    work, folder = cached(job, "work", interval=4, rounds=1), job.spool.work("work").path
    straight = cut_after(job, work, 4)
    assert 0 < computed() <= 48
    (store,) = stores_in(job.spool.path)
    whole = store.read_bytes()
    flipped = bytearray(whole)
    flipped[-3000::400] = bytes(byte ^ 1 for byte in flipped[-3000::400])
    shutil.copytree(folder, tmp_path / "cut")
    for remains in (whole, b"", flipped):
        store.write_bytes(remains)
        step, resumed = resume(work)
        assert (step, resumed.sha256) == (4, straight.sha256)
        assert bool(computed()) == (remains is not whole)
        shutil.rmtree(folder)
        shutil.copytree(tmp_path / "cut", folder)


def test_a_rounds_model_is_freed_without_the_collector(tmp_path, monkeypatch):
    job, models, serve = job_of(tmp_path), [], FrontCache.serve
    result_of(cached(job, "imports"))
    monkeypatch.setattr(
        FrontCache, "serve", lambda c, n: (models.append(weakref.ref(c._model)), serve(c, n))
    )
    gc.disable()
    try:
        result_of(cached(job, "work", evaluation_samples=20))
        assert models and not any(model() for model in models)
    finally:
        gc.enable()


def test_it_is_left_out_where_it_would_not_pay(tmp_path):
    job = job_of(tmp_path, steps=3)
    result_of(cached(job, "one-epoch", rounds=1))
    result_of(cached(job, "scores", kind="evaluate", evaluation_samples=20))
    write_pictures(job.source.data, 3000)
    too_many = result_of(cached(job, "too-many", rounds=1000))
    assert not stores_in(job.spool.path)
    assert too_many.sha256 == result_of(job.work("plain")).sha256


def test_a_store_that_a_cut_tore_gives_only_what_was_put(tmp_path):
    """Nothing is synced, so each page may be as it was at any earlier time, or absent."""
    rng, store, versions = random.Random(0), FrontStore(tmp_path, "job", 1), [b""]
    outputs = {rng.randbytes(32): rng.randbytes(rng.choice([300, 9000])) for _ in range(40)}
    for key, content in outputs.items():
        store.put({key: content})
        versions.append(store.path.read_bytes())
    for _ in range(60):
        pages = range(0, rng.randrange(len(versions[-1])) + 1, 4096)
        pool = [*versions, *versions[-1:] * rng.choice([0, 400])]
        store.path.write_bytes(
            b"".join(rng.choice(pool)[p : p + 4096].ljust(4096, b"\0") for p in pages)
        )
        assert store.get(list(outputs)).items() <= outputs.items()
        store.put(outputs)
        assert store.get(list(outputs)).items() <= outputs.items()


def _later(monkeypatch, hours):
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + hours * 3600)


def test_stores_share_one_budget_and_are_written_at_most_once_a_day(tmp_path, monkeypatch):
    def fill(job, numbers):
        store = FrontStore(tmp_path, job, 1)
        for number in numbers:
            store.put({b"%d" % number: bytes(10_000)})
            assert sum(path.stat().st_size for path in stores_in(tmp_path)) <= 1 << 20
        return {int(key) for key in store.get([b"0", b"70", b"149", b"200"])}

    assert fill("one", range(150)) == {0, 70}
    before = (tmp_path / "fronts/one").read_bytes()
    assert fill("one", [200]) == {0, 70} and not fill("two", range(150))
    assert (tmp_path / "fronts/one").read_bytes() == before
    _later(monkeypatch, 25)
    assert fill("two", range(150)) == {0, 70}
    _later(monkeypatch, 25)
    assert fill("two", [200]) == {200}


def test_a_store_keeps_to_a_lowered_budget_and_off_a_crowded_disk(tmp_path, monkeypatch):
    FrontStore(tmp_path, "job", 4).put({b"large": bytes(3 << 20)})
    (store := FrontStore(tmp_path, "job", 1)).put({b"first": b"1"})
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    store.put({b"second": b"2"})
    assert store.get([b"large", b"first", b"second"]) == {b"first": b"1"}


@pytest.mark.parametrize(("hours", "stays"), [(100, True), (170, False), (-170, False)])
def test_a_store_ends_after_a_week_though_it_is_in_use(tmp_path, monkeypatch, hours, stays):
    (store := FrontStore(tmp_path, "job", 1)).put({b"old": b"1"})
    _later(monkeypatch, hours)
    store.put({b"new": b"2"})
    drop_stores(tmp_path, LIFE_HOURS)
    assert bool(stores_in(tmp_path)) == stays


class ByBrightest(nn.Module):
    def forward(self, x):
        return x / x.abs().max()


class ClampedInTraining(nn.Module):
    def forward(self, x):
        return x.clamp(-2, 2) if self.training else x


class OnlyPositive(nn.Module):
    def forward(self, x):
        assert x.min() > 0.01
        return x


class Viewing(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1).view_as(x)


class Block(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers).requires_grad_(False)

    def forward(self, x):
        return self.layers(x)


def _served(tmp_path, model):
    """Returns a copy that is not."""
    plain = copy.deepcopy(model)
    FrontCache(model, FrontStore(tmp_path, "job", 1), [str(tmp_path)]).serve(6)
    return plain


@pytest.mark.parametrize("layer", [ByBrightest, ClampedInTraining, OnlyPositive, Viewing])
def test_an_unusual_layer_gives_what_it_does_plainly(tmp_path, layer):
    front = Block(layer(), nn.Conv2d(3, 8, 3), Viewing())
    model = nn.Sequential(front, nn.Flatten(), nn.Linear(8 * 6 * 6, 2))
    plain, pictures = _served(tmp_path, model), PICTURES.abs() + 0.1
    for mode in (True, False):
        for batch in (pictures[:1], pictures):
            torch.testing.assert_close(model.train(mode)(batch), plain.train(mode)(batch))


def test_a_layer_that_is_frozen_only_for_a_while_is_not_cached(tmp_path, computed):
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 2))
    plain, words = _served(tmp_path, model), torch.arange(3, 9)
    for _ in range(2):
        for each in (model, plain):
            each[0].requires_grad_(False).weight[5] += 1  # as steps in between would
        torch.testing.assert_close(model(words), plain(words))
    assert not computed()


def test_a_sample_may_be_one_number(tmp_path, computed):
    model = nn.Sequential(nn.Embedding(9, 4).requires_grad_(False), nn.Linear(4, 2))
    plain, words = _served(tmp_path, model), torch.tensor([3, 8, 3, 5])
    torch.testing.assert_close(model(words), plain(words))
    assert computed() == 3


@pytest.mark.skipif(not is_available(), reason="needs oneDNN on x86")
def test_prepacked_convolutions_agree_with_torchs():
    rng = random.Random(0)
    for _ in range(40):
        groups, kernel, stride, dilation = (rng.randint(1, 3) for _ in range(4))
        layer = nn.Conv2d(
            groups * rng.choice([1, 5]),
            groups * rng.choice([1, 16]),
            (kernel, rng.randint(1, 3)),
            (stride, 1),
            rng.choice([0, (2, 1), "valid"]),
            (1, dilation),
            groups,
            bias=rng.random() < 0.5,
            padding_mode=rng.choice(["zeros", "reflect"]),
        ).requires_grad_(False)
        layer.to(memory_format=rng.choice([torch.channels_last, torch.contiguous_format]))
        picture, kernels = torch.randn(1, layer.in_channels, 9, 11), prepacked(layer.parameters())
        with kernels:
            first, again = layer(picture), layer(picture)
        assert torch.equal(first, again)
        torch.testing.assert_close(first, layer(picture))
        assert first.is_contiguous() or not layer(picture).is_contiguous()


class Skipping(Net):
    def forward(self, x):
        early = self.norm(self.conv(x))
        return self.head(self.deep(early).flatten(1)) + early.mean((1, 2, 3))[:, None]


def _with(name, layer):
    model = Net()
    setattr(model, name, layer.requires_grad_(False))
    return model


def _hooked():
    model = Net()
    model.norm.register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    ("build", "last"),
    [
        (Net, "gelu"),
        (Skipping, "norm"),
        (lambda: _with("norm", nn.BatchNorm2d(8, track_running_stats=False)), "conv"),
        (lambda: _with("relu", nn.Sequential(nn.ReLU(), nn.Dropout2d())), "relu.0"),
        (lambda: _with("conv", nn.Sequential(nn.Dropout(), nn.Conv2d(3, 8, 3))), None),
        (lambda: Net().requires_grad_(), None),
        (_hooked, None),
    ],
)
def test_the_front_ends_before_what_cannot_be_cached(build, last):
    model = build()
    model.head = nn.Sequential(model.head, nn.BatchNorm1d(2))
    enter_training_mode(model)
    state, before = copy.deepcopy(model.state_dict()), draws()
    front = find_front(model, (PICTURES,))
    assert (front and front.names[-1]) == last
    assert draws() == before and all(map(torch.equal, state.values(), model.state_dict().values()))


def test_a_private_step_is_served_in_its_one_pass(tmp_path, computed):
    model = Net().eval()
    trained, batches = list(model.head.parameters()), list(PICTURES.split(1))

    def squared_norms():
        found = one_pass.gradients_of(lambda x: model(x).square().sum(), batches, trained)
        return found[0].squared_norms()

    expected = squared_norms()
    FrontCache(model, FrontStore(tmp_path, "job", 1), ()).serve(6)
    model(PICTURES[:1])  # As the trial of the loss does, which finds the front.
    torch.testing.assert_close(squared_norms(), expected)
    assert computed() == 6


def test_the_rest_runs_from_outputs_alone():
    model = Net().eval()
    expected, front = model(PICTURES), find_front(model, (PICTURES,))
    rest = copy.deepcopy(model)
    Front(rest, front.names).replace(lambda outputs: outputs)
    torch.testing.assert_close(rest(front.outputs(PICTURES)), expected)


def test_what_a_task_does_to_its_model_is_respected(tmp_path, computed):
    model = Net().eval()
    plain, cache = copy.deepcopy(model), FrontCache(model, FrontStore(tmp_path, "job", 1), ())
    cache.serve(6)
    model(PICTURES)
    assert computed() == 6
    teacher = copy.deepcopy(model)
    teacher.conv.weight.zero_()
    assert not torch.allclose(teacher(PICTURES), model(PICTURES))
    model.norm.eps = plain.norm.eps = 0.5
    torch.testing.assert_close(model(PICTURES), plain(PICTURES))
    model.conv.bias.add_(1), plain.conv.bias.add_(1)
    torch.testing.assert_close(model(PICTURES), plain(PICTURES))
    attacked = PICTURES.clone().requires_grad_()
    model(attacked).sum().backward()
    assert attacked.grad.any()
    model.train(), plain.train(), model.drop.eval(), plain.drop.eval()  # The norm gathers again.
    torch.testing.assert_close(model(PICTURES), plain(PICTURES))
    torch.testing.assert_close(model.norm.running_mean, plain.norm.running_mean)


@pytest.mark.parametrize(
    ("task", "words"),
    [("Weighted", None), ("Flipping", "changes a sample"), ("Jittering", "another sample")],
)
def test_a_trial_belies_a_wrong_claim_and_leaves_the_update(tmp_path, task, words):
    job = job_of(tmp_path, task)
    reports = run(cached(job, "trial").model_copy(update={"watch": Watch(cut_step=6)}))
    last = [report for report in reports if isinstance(report, Observed)][-1]
    assert last.front and (words in last.unfixed if words else last.unfixed is None)
    assert reports[-1].result.sha256 == result_of(cached(job, "real")).sha256


@pytest.mark.parametrize(("task", "is_ahead"), [("Fixed", True), ("Jittering", False)])
def test_reading_ahead_changes_no_update(tmp_path, monkeypatch, task, is_ahead):
    job, submit, submitted = job_of(tmp_path, task), reading_ahead._reader.submit, count()
    monkeypatch.setattr(reading_ahead, "WORTH_SECONDS", float("inf"))
    in_turn = result_of(job.work("in-turn"))
    monkeypatch.setattr(reading_ahead, "WORTH_SECONDS", 0)
    monkeypatch.setattr(
        reading_ahead._reader, "submit", lambda *a: (next(submitted), submit(*a))[1]
    )
    assert result_of(job.work("ahead")).sha256 == in_turn.sha256
    assert next(submitted) == 11 * is_ahead


def test_a_data_set_that_belongs_to_the_main_thread_is_read_there(monkeypatch):
    def read(positions):
        assert threading.current_thread() is threading.main_thread()
        return positions, []

    monkeypatch.setattr(reading_ahead, "WORTH_SECONDS", 0)
    ahead = reading_ahead.ReadAhead(read, allowed=True)
    ahead.expect(lambda: [1, 2])
    assert ahead.read([1, 2]) == ([1, 2], [])
