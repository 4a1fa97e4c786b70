"""A real trainer under secure aggregation: what it sends, and that a cut changes none of it."""

import os

import numpy as np
import pytest
import torch

from emberfl_agent.padding import padded, unpadded
from emberfl_agent.tasks.bc_resnet import bc_resnet
from emberfl_agent.trainer import weights
from emberfl_agent.trainer_messages import Saved
from emberfl_aggregator.decisions.merging.averaging import average
from emberfl_shared.privacy.masked_sum import mean_without_masks
from emberfl_shared.wire.layout import trained
from emberfl_shared.wire.privacy import NO_PRIVACY
from tests.support import masked
from tests.support.masked_trainers import Trainers
from tests.support.trainer import cut_after, result_of, resume, run

SCORED = {"evaluation_samples": 40, "label_check_samples": 20}


@pytest.fixture
def ledger(tmp_path):
    return masked.new_ledger(tmp_path / "holder")


def test_the_sum_of_an_awkward_model_is_the_mean_of_the_same_work_in_the_clear(tmp_path, ledger):
    trainers = Trainers(tmp_path, "Awkward", steps=4)
    layout, base = trainers.job.layout, trainers.job.base
    terms = masked.terms_for([ledger], layout)
    works = [trainers.work(name, terms, **SCORED) for name in "abc"]
    results = [result_of(work) for work in works]
    totals = masked.totals_of(terms, list(map(trainers.upload, works, results)), [ledger])

    plain = [trainers.in_the_clear(name, **SCORED) for name in "abc"]
    expected = average((result.samples, tensors.items()) for result, tensors in plain)
    model = totals.model(layout, base)
    assert model.keys() == expected.keys() > trained(layout).keys()
    for name, tensor in expected.items():
        assert model[name].dtype == tensor.dtype
        digits = 1e-2 if tensor.itemsize == 2 else 1e-6
        np.testing.assert_allclose(model[name].astype(float), tensor.astype(float), digits, 1e-4)
    assert totals.samples == sum(result.samples for result, _ in plain)
    assert totals.loss == pytest.approx(sum(r.samples * r.loss for r, _ in plain) / totals.samples)
    assert totals.evaluation.metrics == pytest.approx(plain[0][0].evaluation.metrics, rel=0.2)
    for result in results:
        told = result.model_dump(exclude_defaults=True)
        assert told.keys() == {"sha256", "envelope", "step_seconds"}


def test_an_evaluation_is_masked_too(tmp_path, ledger):
    trainers = Trainers(tmp_path)
    terms = masked.terms_for([ledger])
    works = [trainers.work(name, terms, kind="evaluate", **SCORED) for name in "abc"]
    results = [result_of(work) for work in works]
    assert all(
        r.model_dump(exclude_defaults=True).keys() == {"sha256", "envelope"} for r in results
    )
    totals = masked.totals_of(terms, list(map(trainers.upload, works, results)), [ledger])
    own = trainers.in_the_clear("a", **SCORED)[0].evaluation  # All have the same validation data.
    assert totals.evaluation.samples == 3 * own.samples
    assert totals.evaluation.metrics == pytest.approx(own.metrics)


def test_an_upload_has_the_same_bytes_after_a_cut(tmp_path, ledger):
    trainers = Trainers(tmp_path, "Awkward", steps=6, reproducible=False)
    work = trainers.work("a", masked.terms_for([ledger], trainers.job.layout), interval=3, **SCORED)
    whole = cut_after(trainers.job, work, 3)
    step, resumed = resume(work)
    assert (step, resumed.sha256) == (3, whole.sha256)


@pytest.mark.parametrize("is_masked", [True, False])
def test_only_under_masks_a_checkpoints_size_says_nothing_of_the_change(
    tmp_path, ledger, is_masked
):
    trainers, sizes = Trainers(tmp_path, steps=2, params={"hidden": 64}), set()
    terms = masked.terms_for([ledger], trainers.job.layout) if is_masked else None
    for device, rate in (("a", 1e-7), ("b", 0.5)):
        changes = {"learning_rate": rate} | ({} if is_masked else {"privacy": NO_PRIVACY})
        recipe = trainers.job.recipe.model_copy(update=changes)
        reports = run(trainers.work(device, terms, interval=1, recipe=recipe, **SCORED))
        sizes.add(tuple(report.upload_bytes for report in reports if isinstance(report, Saved)))
    assert len(sizes) == (1 if is_masked else 2) and all(len(saved) == 2 for saved in sizes)


@pytest.mark.parametrize(("size", "whole"), [(0, 66_537), (66_000, 66_537), (70_000, 263_148)])
def test_padding_comes_off_and_grows_in_few_steps(size, whole):
    content = os.urandom(size)
    chunks = list(padded([content[:10], b"", content[10:]], 1000))
    assert sum(map(len, chunks)) == whole and b"".join(unpadded(chunks)) == content


@pytest.mark.slow
def test_batch_norm_on_raw_inputs_needs_no_tuning():
    """In the speech task's network, with a site whose inputs are a hundred times the others'."""
    torch.manual_seed(0)
    model, ranges = bc_resnet(2, 0.5), None
    layout = weights.layout_of(model)

    def read():
        return {name: view.copy() for name, view in weights.read_weights(model, layout).items()}

    def trained_on(scale):
        weights.load_weights(model, layout, base)
        optimizer = torch.optim.SGD(model.train().parameters(), lr=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            scores = model(scale * torch.randn(4, 1, 40, 12))
            torch.nn.functional.cross_entropy(scores, torch.arange(4) % 2).backward()
            optimizer.step()
        return read()

    base = read()
    for scales in ((30, 30, 30), (30, 30, 3000)):
        updates = list(zip((50, 4000, 700), map(trained_on, scales), strict=True))
        expected = average((samples, tensors.items()) for samples, tensors in updates)
        options = {"most": 5, "weighting": "samples", "ranges": ranges}
        base, ranges = mean_without_masks(layout, base, updates, **options)
        for name, tensor in expected.items():
            np.testing.assert_allclose(base[name], tensor, 1e-5, 2e-5, err_msg=name)
    assert max(tensor.max() for tensor in base.values()) > 1e4
