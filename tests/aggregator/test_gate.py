"""`if_better` ships a run's model only if it beats the promoted one."""

from collections import Counter

import numpy as np
import pytest

from emberfl_aggregator.decisions import gate
from emberfl_aggregator.decisions.gate import Before, Pair
from emberfl_shared import codec
from emberfl_shared.promote_settings import Promote
from emberfl_shared.wire.protocol import Evaluation
from tests.aggregator.test_named_models import history, join, promote, train
from tests.aggregator.test_publications import TRUSTING, fleet, publish, take
from tests.support.masked_fleet import CAPABLE, SECURE, join_holder, join_masking
from tests.support.scripted import PLAIN, ok, weights

GATED = {"promote": {"name": "pumps", "if_better": "accuracy"}, "final_evaluation": True}
UNKNOWN = Before({}, None)


def scored(value, samples=200, metric="accuracy"):
    return Evaluation(samples=samples, metrics={metric: value})


def classified(rate, labels=(0, 1, 2, 3), samples=200, seed=0):
    """By a model that is right at that rate, or else guesses. `labels` is for each true class."""
    rng = np.random.default_rng(seed)
    true = rng.integers(4, size=samples)
    called = np.where(rng.random(samples) < rate, true, rng.integers(4, size=samples))
    cells = Counter(zip(np.array(labels)[true].tolist(), called.tolist(), strict=True))
    return Evaluation(samples=samples, metrics={}, confusion=[(*c, n) for c, n in cells.items()])


def judge(pairs, before=UNKNOWN, if_better="accuracy", **rule):
    sites = {f"site{n}": Pair(*pair) for n, pair in enumerate(pairs)}
    return gate.judge(Promote(if_better=if_better, **rule), sites, before, len(sites))


def as_promoted(rate):
    found = judge([(classified(rate, samples=600),) * 2]).promoted
    return Before(found.metrics, found.confusion)


@pytest.mark.parametrize(
    ("metric", "better", "lower_ships"),
    [("auc", None, False), ("loss", None, True), ("own", "lower", True), ("own", "higher", False)],
)
def test_each_metric_points_its_own_way_and_a_tie_does_not_ship(metric, better, lower_ships):
    low, high = scored(0.5, metric=metric), scored(0.6, metric=metric)
    verdicts = [
        judge([pair], if_better=metric, better=better).verdict.ships
        for pair in ((low, high), (high, low), (low, low))
    ]
    assert verdicts == [lower_ships, not lower_ships, False]


def test_a_site_that_is_much_worse_holds_a_better_model_back_unless_it_is_chance():
    gains = (scored(0.9, 1000), scored(0.7, 1000))
    verdict = judge([gains, (scored(0.6), scored(0.8))]).verdict
    assert not verdict.ships and "much worse on site1 (0.6 against 0.8)" in verdict.reason
    assert judge([gains, (scored(0.75), scored(0.8))]).verdict.ships
    assert judge([gains, (scored(0.6, 10), scored(0.8, 10))]).verdict.ships


def test_one_stray_guess_does_not_make_a_skewed_site_much_worse():
    right = [(0, 0, 100), (1, 1, 99)]
    site = [Evaluation(samples=200, metrics={}, confusion=[*right, (1, c, 1)]) for c in (3, 0)]
    assert judge([(classified(0.9), classified(0.6)), site], if_better="f1").verdict.ships


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("before", [UNKNOWN, as_promoted(0.9)])
def test_renumbered_labels_stop_shipping_and_drift_does_not(seed, before):
    def sites(new, old, *numberings):
        return [
            (classified(new, seed=seed + n), classified(old, labels, seed=seed + n))
            for n, labels in enumerate(numberings)
        ]

    right, shifted, swapped = (0, 1, 2, 3), (1, 2, 3, 0), (1, 0, 2, 3)
    verdict = judge(sites(0.9, 0.9, shifted, shifted), before).verdict
    assert verdict.new > verdict.promoted and not verdict.ships
    assert "the validation labels look renumbered" in verdict.reason
    verdict = judge(sites(0.95, 0.9, right, right, swapped), before).verdict
    assert not verdict.ships and "of site2 look renumbered" in verdict.reason
    drifted = judge(sites(0.8, 0.3, right, right), before)
    assert drifted.verdict.ships and bool(drifted.trouble) == bool(before.metrics)


def test_no_model_ships_on_random_labels():
    pairs = [(classified(0, seed=n), classified(0, seed=n + 50)) for n in range(30)]
    verdicts = [judge([pair], as_promoted(0.9)).verdict for pair in pairs]
    assert any(v.new > v.promoted for v in verdicts) and not any(v.ships for v in verdicts)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"promote": {"if_better": "acuracy"}}, "'acuracy' is an unknown metric"),
        ({"promote": {"if_better": "rmse", "better": "higher"}}, "a higher rmse is worse"),
        ({"promote": {"first": " , "}}, "write a word"),
        (GATED | {"final_evaluation": False}, "final_evaluation, which is switched off"),
        (GATED | {"privacy": {"epsilon": 3}}, "under epsilon a device gives one noised score"),
        (GATED, "lacks evaluate.rival"),
    ],
)
def test_a_gate_that_cannot_work_is_refused(server, settings, cause):
    server.join("old")
    assert cause in server.submit(**settings).json()["detail"]


@pytest.mark.parametrize(
    ("metric", "evaluation", "cause"),
    [
        ("accuracy", None, "if_better needs validation data"),
        ("rmse", scored(0.5).model_dump(), "'rmse', which the task does not give; it has accuracy"),
    ],
)
def test_a_task_that_cannot_be_gated_fails_in_its_first_round(server, metric, evaluation, cause):
    (device,) = join(server, "a")
    server.start(rounds=50, final_evaluation=True, promote={"if_better": metric})
    ok(device.deliver(weights(1), evaluation=evaluation))
    server.settle()
    assert server.job()["state"] == "failed" and cause in server.job()["reason"]


def test_a_gated_job_adopts_no_version_that_cannot_be_scored(server):
    (a,) = fleet(server, "a")
    a.capabilities = TRUSTING.model_copy(update={"can": [*TRUSTING.can, *CAPABLE.can]})
    a.check_in()
    server.start(rounds=3, **GATED)
    ok(publish(server, "2"))
    take(a)
    a.code["validates"] = False
    a.check_in()
    ok(a.deliver(weights(1), evaluation=scored(0.5).model_dump()))
    server.settle()
    assert a.assignment().task_version == "1"
    assert "has no validation_dataset" in server.job()["advice"][0]


def scores_by(device, assignment, quality):
    """A model's score follows from its one value."""
    figures = {"evaluation": scored(quality(device.base(assignment)["w"][0].item()))}
    if rival := assignment.rival:
        packed = ok(device.call("GET", f"/assignments/{assignment.id}/models/{rival.model}"))
        figures["rival"] = scored(quality(codec.decode([packed.content], {})["w"][0].item()))
    return figures


def work(server, devices, change, quality=lambda value: value / 10):
    for device in devices:
        assignment = device.assignment()
        figures = {k: e.model_dump() for k, e in scores_by(device, assignment, quality).items()}
        if assignment.kind == "train":
            ok(device.deliver({"w": device.base(assignment)["w"] + change}, **figures))
        else:
            ok(device.put(assignment, "result", **figures))
    server.settle()


def next_run(server):
    server.restart(after=3600)
    for device in server.devices:
        device.check_in()
    server.settle()


def night(server, change, **options):
    """The value that the run began with, and its verdict."""
    began = server.devices[0].base(server.devices[0].assignment())["w"][0]
    for _ in range(2):
        work(server, server.devices, change, **options)
    verdict = server.job()["judged"]["verdict"]
    next_run(server)
    return began, verdict["ships"]


def kinds(server):
    events = ok(server.call("GET", "/events")).json()
    return [event["kind"] for event in events if event["kind"].startswith("model_")]


@pytest.mark.long
def test_a_rejected_run_is_followed_by_one_from_the_promoted_model(server):
    join(server, "a", "b")
    server.start(every="1h", keep_models=2, **GATED, **PLAIN)
    nights = [night(server, change) for change in (5, -1, -2, 0, 1)]
    assert nights == [(0, True), (5, False), (5, False), (5, False), (5, True)]
    assert server.job()["rounds_done"] == 5

    for _ in range(2):
        assert night(server, -1, quality=lambda value: value / 20) == (6, False)
    assert "accuracy has fallen from 0.6 to 0.3" in server.job()["advice"][0]
    assert kinds(server).count("model_degraded") == 1
    night(server, -1)
    assert ok(server.call("GET", "/models/pumps")).json()["current"]["trouble"] is None
    assert Counter(kinds(server)) == {"model_promoted": 2, "model_rejected": 6, "model_degraded": 1}


@pytest.mark.slow
def test_a_run_starts_from_what_the_operator_has_promoted_since_the_last(server):
    (device,) = join(server, "a")
    server.start(every="1h", keep_models=5, **GATED, **PLAIN)

    def start_after(change, *actions):
        for _ in range(2):
            work(server, [device], change)
        for action in actions:
            ok(server.call("POST", action))
        next_run(server)
        return device.base(device.assignment())["w"][0]

    assert start_after(5) == 5
    assert start_after(-1, "/jobs/job/promote") == 4  # It overrules a rejection.
    assert start_after(3, "/models/pumps/rollback") == 4
    assert start_after(2, "/jobs/job/rollback?round=1", "/models/pumps/rollback") == 5


@pytest.mark.slow
def test_another_jobs_model_is_the_rival_and_must_not_change_meanwhile(server):
    devices = join(server, "a", "b", "c")
    train(server, "earlier", 5)
    ok(promote(server, "earlier"))
    server.start(every="1h", **GATED, **PLAIN)
    assert night(server, 2) == (0, False)

    work(server, devices, 3)
    work(server, devices[:1], None)
    server.wait(101, alive=devices[:1])
    assert "too few devices scored it: 1, where 3" in server.job()["judged"]["verdict"]["reason"]
    next_run(server)

    assert devices[0].base(devices[0].assignment())["w"][0] == 5
    work(server, devices, 3)
    ok(promote(server, "earlier", round=0))
    work(server, devices, None)
    assert "was changed while" in server.job()["judged"]["verdict"]["reason"]
    assert [job for job, state in history(server) if state != "rejected"] == ["earlier"] * 2


@pytest.mark.slow
@pytest.mark.parametrize(("change", "ships"), [(6, True), (4, False)])
def test_under_masks_the_sums_of_the_same_devices_decide(server, change, ships):
    holder, devices = join_holder(server), join_masking(server, "a", "b", "c", "d")
    train(server, "earlier", 5)
    ok(promote(server, "earlier"))
    server.start(**GATED, **SECURE)
    for step in (change, None):
        for device in devices:
            figures = scores_by(device, device.assignment(), lambda value: value / 10)
            if device.name == "d":  # It cannot score the rival, so it is in neither sum.
                figures = {"evaluation": scored(0.0)}
            ok(device.send(step, **figures))
        server.settle()
        holder.answer()
        server.settle()
    verdict = server.job()["judged"]["verdict"]
    assert (verdict["ships"], verdict["devices"], verdict["samples"]) == (ships, 3, 600)
    assert (verdict["new"], verdict["promoted"]) == pytest.approx((change / 10, 0.5), abs=1e-3)
