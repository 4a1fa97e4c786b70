"""What comes out of a masked sum is what the same updates and figures give in the clear."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from emberfl_agent.trainer.scoring.histograms import Column, histograms
from emberfl_aggregator.decisions import pooling as score_pooling
from emberfl_aggregator.decisions.merging.averaging import average
from emberfl_shared.errors import BadBlobError
from emberfl_shared.privacy.grid import grid_for
from emberfl_shared.privacy.masked_sum import fault_in_envelope, mean_without_masks
from emberfl_shared.privacy.rounding import DivergedError, Rounding
from emberfl_shared.privacy.sections import integers
from emberfl_shared.privacy.tallies import Tally
from emberfl_shared.privacy.upload import Trained, mask
from emberfl_shared.statistics import counting, pooling
from emberfl_shared.wire.conditions import Concerns
from emberfl_shared.wire.data_trouble import DataTrouble
from emberfl_shared.wire.evaluation import Errors, Evaluation
from emberfl_shared.wire.privacy import Privacy, Spent
from emberfl_shared.wire.protocol import Result
from tests.support import masked

DEVICES = "abcd"


@pytest.fixture
def ledgers(tmp_path):
    return [masked.new_ledger(tmp_path / name) for name in ("one", "two")]


def moved(base, size, rng):
    return {n: (t + size * rng.standard_normal(t.shape)).astype(t.dtype) for n, t in base.items()}


def plain_mean(updates):
    return average((samples, tensors.items()) for samples, tensors in updates)


def masked_round(ledgers, base, updates, **options):
    layout = masked.layout_of(base)
    terms = masked.terms_for(ledgers, layout, **options)
    uploads = [
        masked.upload_of(name, terms, Result(samples=samples), Trained(layout, base, tensors))
        for name, (samples, tensors) in zip(DEVICES, updates, strict=False)
    ]
    totals = masked.totals_of(terms, uploads, ledgers)
    return totals.model(layout, base), totals.ranges(layout), terms


def unmasked_round(base, updates, ranges=None, most=4, weighting="samples"):
    layout = masked.layout_of(base)
    return mean_without_masks(layout, base, updates, most=most, weighting=weighting, ranges=ranges)


def figures_of(ledgers, results):
    terms = masked.terms_for(ledgers)
    uploads = [masked.upload_of(n, terms, r) for n, r in zip(DEVICES, results, strict=False)]
    return masked.totals_of(terms, uploads, ledgers), uploads


def assert_within_grid(model, base, updates, grid):
    expected, weight = plain_mean(updates), sum(samples for samples, _ in updates)
    for (name, tensor), (_, step) in zip(sorted(model.items()), grid, strict=True):
        assert (tensor.dtype, tensor.shape) == (base[name].dtype, base[name].shape)
        largest = np.max([np.abs(tensors[name]) for _, tensors in updates], axis=0)
        digit = 2.0**-7 if tensor.dtype == bfloat16 else float(np.finfo(tensor.dtype).eps)
        gap = np.abs(tensor.astype(complex) - expected[name].astype(complex))
        assert (gap <= 1.5 * len(updates) * step / weight + 2 * digit * largest.astype(float)).all()


def test_the_sum_is_the_weighted_mean_and_masks_change_no_bit_of_it(ledgers):
    rng = np.random.default_rng(0)
    kinds = (np.float16, bfloat16, np.float32, np.float64, np.complex64)
    base = {np.dtype(kind).name: rng.standard_normal((5, 7)).astype(kind) for kind in kinds}
    base |= {"buffer": np.ones(3, np.float32), "empty": np.ones((0, 2)), "scalar": np.ones(())}
    base["large"], ranges = rng.standard_normal(70_000).astype(np.float32), None
    for bits in (32, 16):
        updates = [(n, moved(base, 0.05, rng)) for n in (20, 1500, 317, 60_000)]
        model, after, terms = masked_round(ledgers, base, updates, ranges=ranges)
        assert dict(zip(sorted(base), terms.grid, strict=True))["large"][0] == bits
        assert_within_grid(model, base, updates, terms.grid)
        simulated, same_ranges = unmasked_round(base, updates[::-1], ranges)
        assert all(model[name].tobytes() == simulated[name].tobytes() for name in base)
        assert after == same_ranges
        base, ranges = model, after


@pytest.mark.parametrize("seed", range(12))
def test_a_site_with_a_hundred_times_the_change_counts_in_full(seed):
    rng = np.random.default_rng(seed)
    size, samples, devices = 10 ** rng.uniform(-6, 3), int(10 ** rng.uniform(1, 7)), 3 + seed
    base = {"large": rng.standard_normal(40_000) * size, "buffer": np.zeros(8)}
    ranges = unmasked_round(base, [(samples, moved(base, size, rng))] * 3, most=devices)[1]
    updates = [(samples, moved(base, size * (1 if n else 100), rng)) for n in range(devices)]
    model = unmasked_round(base, updates, ranges, most=devices)[0]
    grid = grid_for(masked.layout_of(base), devices, ranges)
    assert_within_grid({"large": model["large"]}, base, updates, grid[1:])
    error = model["large"] - plain_mean(updates)["large"]
    assert error.std() < 0.5 * size / np.sqrt(devices)
    np.testing.assert_allclose(model["buffer"], plain_mean(updates)["buffer"], atol=1e-9 * size)


@pytest.mark.parametrize("size", [1e-3, 1.0, 1e6, 1e15])
def test_no_change_wraps_around_and_the_next_grid_fits_it(size):
    base = {"weight": np.zeros(50), "buffer": np.zeros(50)}
    shares = np.linspace(0.1, 1, 4)
    updates = [
        (10**9 // 4**n, {k: t + size * shares[n] for k, t in base.items()}) for n in range(4)
    ]
    model, ranges = unmasked_round(base, updates)
    assert all((size * 0.1 <= t).all() and (t <= size).all() for t in model.values())
    for name, tensor in unmasked_round(base, updates, ranges)[0].items():
        np.testing.assert_allclose(tensor, plain_mean(updates)[name], rtol=1e-3)


def test_counters_flags_infinities_and_variances():
    base = {
        "buffer_steps": np.array(2**60),
        "buffer_seen": np.zeros(3, bool),
        "buffer_mask": np.array([0, -np.inf, np.inf], np.float32),
        "buffer_variance": np.array([1, 1] + [1e-9] * 500, np.float32),
    }
    updates = []
    for n, samples in enumerate((10, 5000, 70)):
        tensors = {
            "buffer_steps": base["buffer_steps"] + 50,
            "buffer_seen": np.array([n == 0, True, False]),
            "buffer_mask": np.array([0, -np.inf, 3], np.float32),
            "buffer_variance": np.array([1e8 * (n + 1), 1e-3] + [1e-12] * 500, np.float32),
        }
        updates.append((samples, tensors))
    model, expected = unmasked_round(base, updates)[0], plain_mean(updates)
    for name in ("buffer_steps", "buffer_seen", "buffer_mask"):
        np.testing.assert_array_equal(model[name], expected[name], strict=True)
    np.testing.assert_allclose(model["buffer_variance"], expected["buffer_variance"], 1e-6, 1e-9)
    assert model["buffer_variance"].min() >= 0


def test_equal_weighting_ignores_the_samples():
    base = {"weight": np.zeros(4)}
    updates = [(10**n, {"weight": np.full(4, n / 10)}) for n in (1, 2, 6)]
    model = unmasked_round(base, updates, weighting="equal")[0]
    np.testing.assert_allclose(model["weight"], 0.3, atol=1e-5)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e20])
def test_a_diverged_device_sends_nothing(value):
    with pytest.raises(DivergedError, match="'weight'"):
        unmasked_round({"weight": np.zeros(2)}, [(10, {"weight": np.array([0, value])})])


def test_an_exact_sum_of_half_precision_changes_cannot_be_taken_apart():
    rng, weights, gap = np.random.default_rng(0), np.array([1009, 2777, 5003]), 2.0**-7
    base = {"weight": np.full(500, 1.5, bfloat16)}
    layout, moves = masked.layout_of(base), rng.integers(-2, 3, (3, 500))
    grid = grid_for(layout, 4, None)
    rounding, total = Rounding(layout, grid, 4), 0
    for weight, move in zip(weights.tolist(), moves, strict=True):
        vector = rounding.vector(base, {"weight": (1.5 + move * gap).astype(bfloat16)}, weight)
        total += vector[rounding.sections[1]].view("<i4") * grid[0][1] / gap
    guesses = np.stack(np.meshgrid(*[range(-2, 3)] * 3), -1).reshape(-1, 3)

    def share_found(sums):
        best = guesses[np.abs(sums[:, None] - guesses @ weights).argmin(axis=1)]
        return (best == moves.T).all(axis=1).mean()

    assert share_found(weights @ moves) == 1 and share_found(total) < 0.15


def _classified(rng, samples, classes=4):
    true = rng.integers(0, classes - (samples < 100), samples)  # The small site lacks a class.
    logits = rng.standard_normal((samples, classes)) + 1.5 * np.eye(classes)[true]
    scores, columns = np.exp(logits) / np.exp(logits).sum(1, keepdims=True), []
    for number in range(classes):
        columns.append(Column())
        columns[-1].add(scores[:, number], true == number)
    pairs, counts = np.unique(np.stack([true, logits.argmax(1)], 1), axis=0, return_counts=True)
    return Evaluation(
        samples=samples,
        metrics={"loss": rng.uniform(0.5, 2)},
        confusion=np.column_stack([pairs, counts]).tolist(),
        class_scores=histograms(columns),
    )


def test_losses_counts_and_scores_are_pooled_and_none_travels_in_the_clear(ledgers):
    rng = np.random.default_rng(0)
    results = [
        Result(samples=n, skipped_samples=1, loss=1 / n, evaluation=_classified(rng, n))
        for n in (60, 400, 900)
    ]
    totals, uploads = figures_of(ledgers, results)
    evaluations = [result.evaluation for result in results]
    assert (totals.samples, totals.skipped_samples, totals.scored) == (1360, 3, ["a", "b", "c"])
    assert totals.loss == pytest.approx(3 / 1360, rel=1e-15)
    loss = sum(e.samples * e.metrics["loss"] for e in evaluations) / 1360
    assert totals.evaluation.metrics == {"loss": pytest.approx(loss, rel=1e-15)}
    assert totals.evaluation.confusion == score_pooling.pool_confusion(evaluations)
    expected = score_pooling.pooled(evaluations, "classes")
    assert score_pooling.pooled([totals.evaluation], "classes") == pytest.approx(expected, abs=2e-3)
    assert len({tuple(upload.member.envelope.sections) for upload in uploads}) == 1

    trouble = Concerns(data=DataTrouble(share=0.5, lost_classes=("cat",)))
    told = results[0].model_copy(update={"label_check": [(0, 1, 20)], "concerns": trouble})
    public = mask(masked.assignment_for("a", masked.terms_for(ledgers)), b"secret", told)[1]
    clear = public.model_dump(exclude_defaults=True, exclude={"envelope"})
    assert clear == {"concerns": {"data": {}}}


@pytest.mark.parametrize(("exact", "told"), [(1.21, 1.5), (1.49, 1.5), (2.94, 3), (3, 3)])
def test_the_budget_spent_is_too_coarse_to_tell_the_sample_count(ledgers, exact, told):
    privacy = Privacy(secure_aggregation=True, epsilon=3)
    recipe = masked.RECIPE.model_copy(update={"privacy": privacy})
    work = masked.assignment_for("a", masked.terms_for(ledgers), recipe=recipe)
    _, public = mask(work, masked.secret_of("a"), Result(spent=Spent(epsilon=exact, in_run=exact)))
    assert public.spent == Spent(epsilon=told, in_run=told)


def test_errors_near_a_billion_pool_exactly(ledgers):
    sums = [
        Errors(count=n, target_mean=1e9 + n / 7, target_squares=n, squared=n / 3, absolute=n / 2)
        for n in (10, 20, 45)
    ]
    evaluations = [Evaluation(samples=e.count, metrics={}, errors=[e]) for e in sums]
    totals = figures_of(ledgers, [Result(evaluation=e) for e in evaluations])[0]
    expected = score_pooling.pooled(evaluations, "numbers")
    assert score_pooling.pooled([totals.evaluation], "numbers") == pytest.approx(expected)


def test_an_auc_that_the_bins_cannot_resolve_is_withheld(ledgers):
    column = Column()
    column.add(1000 + np.linspace(0, 1, 50), np.arange(50) > 20)
    column.add(3 + np.linspace(0, 1e-3, 500), np.arange(500) > 200)
    evaluation = Evaluation(samples=550, metrics={}, label_scores=histograms([column]))
    pooled = figures_of(ledgers, [Result(evaluation=evaluation)] * 3)[0].evaluation
    assert (pooled.label_scores, pooled.withheld) == (None, {"auc": "too_close"})


def test_scores_that_too_few_devices_have_stay_masked(ledgers):
    rng = np.random.default_rng(0)
    lone = Result(samples=9, evaluation=_classified(rng, 200))
    totals = figures_of(ledgers, [lone, Result(samples=9), Result(samples=9)])[0]
    assert (totals.samples, totals.evaluation, totals.scored) == (27, None, [])


def test_a_device_with_other_scores_is_in_none_of_their_sums(ledgers):
    rng = np.random.default_rng(0)
    odd = Result(evaluation=Evaluation(samples=50, metrics={"loss": 9}))
    totals = figures_of(ledgers, [odd, *(Result(evaluation=_classified(rng, 200)) for _ in "bcd")])
    assert (totals[0].evaluation.samples, totals[0].scored) == (600, ["b", "c", "d"])


def test_statistics_pool_as_they_do_in_the_clear(ledgers):
    rng, reports = np.random.default_rng(0), []
    for site in range(3):
        far, place = counting.ColumnCounter("größe"), counting.ColumnCounter("x", 2, 1)
        label, own = counting.ColumnCounter("label"), counting.ColumnCounter(f"only {site}")
        far.add_numbers(1e9 + rng.standard_normal(300))
        place.add_numbers(-(10.0**site) * rng.random(300))
        label.add_labels({"ok": 200, f"fault {site}": 99, "rare": 1})
        reports.append(counting.report(300, [far, place, label, own], 10))
    totals, uploads = figures_of(ledgers[:1], [Result(report=report) for report in reports])
    assert totals.report.model_dump() == pooling.add(reports).model_dump()
    assert len({tuple(upload.member.envelope.sections) for upload in uploads}) == 1


@pytest.mark.parametrize(("keys", "fits"), [(0, True), (200, True), (400, False)])
def test_a_tally_lists_all_keys_up_to_its_capacity_or_none(keys, fits):
    tally, entries = Tally("t", 200, 8, 64), {f"k{n}".encode(): n for n in range(keys)}
    ((section, content),) = tally.section(entries).items()
    twice = [2 * cell for cell in integers(section, content)]
    assert tally.entries(twice) == ({key: 2 * n for key, n in entries.items()} if fits else None)


def test_an_upload_looks_like_noise_until_every_holder_has_answered(ledgers):
    base = {"weight": np.zeros(20_000, np.float32)}
    layout, tensors = masked.layout_of(base), moved(base, 1, np.random.default_rng(0))
    terms, update = masked.terms_for(ledgers, layout), Trained(layout, base, tensors)
    uploads = [masked.upload_of(name, terms, Result(samples=50), update) for name in "abc"]
    words = np.frombuffer(uploads[0].content[-80_000:], "<i4")
    assert abs(np.corrcoef(words, tensors["weight"])[0, 1]) < 0.05
    with pytest.raises(BadBlobError, match="do not unmask"):
        masked.totals_of(terms, uploads, ledgers[:1])


def test_the_same_update_has_the_same_bytes_and_any_other_has_another_mask(ledgers):
    base = {"weight": np.zeros(1000, np.float32)}
    layout, terms = masked.layout_of(base), masked.terms_for(ledgers, masked.layout_of(base))

    def content(loss):
        update = Trained(layout, base, {"weight": base["weight"] + 1})
        upload = masked.upload_of("a", terms, Result(samples=50, loss=loss), update)
        return np.frombuffer(upload.content, np.uint8)

    assert (content(1.0) == content(1.0)).all()
    assert (content(1.0) == content(1.0000001)).mean() < 0.02


def test_an_unsound_envelope_is_known_on_arrival(ledgers):
    base = {"weight": np.zeros(10, np.float32)}
    layout, terms = masked.layout_of(base), masked.terms_for(ledgers, masked.layout_of(base))
    member, content = masked.upload_of("a", terms, Result(samples=5), Trained(layout, base, base))
    envelope, size = member.envelope, len(content)
    assert fault_in_envelope(envelope, terms, "a-1", layout, size) is None
    assert "bytes" in fault_in_envelope(envelope, terms, "a-1", layout, size - 1)
    assert "not signed" in fault_in_envelope(envelope, terms, "b-1", layout, size)
    wider = masked.layout_of({"weight": np.zeros(11, np.float32)})
    assert "tensors/32" in fault_in_envelope(envelope, terms, "a-1", wider, size)
