import functools
import json
import math
import random
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from emberfl_aggregator.decisions.planning import Costs, History, Position, Risk, learn, plan
from emberfl_shared.job_spec import JobSpec

FREE = Costs(1800, checkpoint_bytes=1e6, update_bytes=1e6, bandwidth=math.inf)
LINKED = Costs(10, 1, checkpoint_bytes=5e6, update_bytes=5e6, bandwidth=1e6)


def job(steps=50, deadline=108_000, **more):
    return JobSpec(name="job", task="task", steps=steps, deadline=deadline, **more)


def first_plan(spec, costs, risk):
    return plan(spec, costs, risk, Position(0, 0, 0, spec.deadline))


def per_step(p):
    return Risk.known(-math.log1p(-p) / 1800)


def table_3_device(spec, p):
    """The exact chance of a miss and mean checkpoints of a device that follows its plans."""

    @functools.cache
    def restart(saved, left):
        if left < 50 - saved:
            return np.array([1.0, 0])
        planned = plan(spec, FREE, per_step(p), Position(saved, saved, saved, left * 1800))
        outcome, unharmed = np.zeros(2), 1.0
        for run, step in enumerate(range(saved + 1, 51), 1):
            outcome += unharmed * p * restart(saved, left - run)
            unharmed *= 1 - p
            if step == planned.next_save(saved) and step < 50:
                saved, outcome[1] = step, outcome[1] + unharmed
        return outcome

    return restart(0, 60)


TABLE_3_FLEET = (0.1 + 1.9 * (np.arange(25) + 0.5) / 25) / 24


def test_the_defaults_beat_the_paper_on_its_own_fleet():
    missed, checkpoints = np.mean([table_3_device(job(), p) for p in TABLE_3_FLEET], axis=0)
    assert 300 * missed <= 11
    assert 100 * checkpoints <= 1600
    predicted = [first_plan(job(), FREE, per_step(p)).miss_probability for p in TABLE_3_FLEET]
    assert np.mean(predicted) == pytest.approx(missed, rel=0.1)


@pytest.mark.parametrize(
    ("interval", "failed"), [(1, 0.4), (3, 33.7), (5, 83.9), (10, 152.5), (25, 212.1)]
)
def test_fixed_intervals_miss_as_often_as_exact_calculation_says(interval, failed):
    plans = [first_plan(job(checkpoint=interval), FREE, per_step(p)) for p in TABLE_3_FLEET]
    predicted = 300 * np.mean([planned.miss_probability for planned in plans])
    assert predicted == pytest.approx(failed, rel=0.02, abs=0.15)


def misses(spec, costs, risk, chance):
    saved = uploaded = 0
    left = spec.deadline - costs.update_bytes / costs.bandwidth
    while left >= (spec.steps - saved) * costs.step_seconds:
        position = Position(saved, saved, uploaded, left + costs.update_bytes / costs.bandwidth)
        planned = plan(spec, costs, risk, position)
        while True:
            count = min(planned.next_save(saved) or spec.steps, spec.steps) - saved
            lasts = math.ceil(chance.expovariate(risk.fault_rate) / costs.step_seconds)
            left -= min(count, lasts) * costs.step_seconds
            if lasts <= count:
                break
            saved += count
            if saved == spec.steps:
                return left < 0
            left -= costs.save_seconds
            uploaded = saved if planned.uploads(saved, uploaded) else uploaded
        left -= chance.choice(risk.downtimes) + risk.restart_seconds
        saved = uploaded if chance.random() < risk.spool_loss else saved
    return True


@pytest.mark.parametrize("checkpoint", ["adaptive", "paper", "never", 7])
@pytest.mark.parametrize(("steps", "spool_loss"), [(60, 1.0), (60, 0.2), (3000, 0.2)])
def test_the_miss_probability_agrees_with_monte_carlo(checkpoint, steps, spool_loss):
    spec = job(steps, 840, checkpoint=checkpoint)
    costs = Costs(600 / steps, 0.2, 2e6, 2e6, 1e6)
    risk = Risk.known(1 / 300, (1, 10, 30, 100, 5000), 10, spool_loss)
    chance = random.Random(0)
    seen = np.mean([misses(spec, costs, risk, chance) for _ in range(1000)])
    assert first_plan(spec, costs, risk).miss_probability == pytest.approx(seen, abs=0.05)


@pytest.mark.parametrize("checkpoint", ["adaptive", 441])
def test_a_round_with_a_hundred_faults_saves_to_its_end(checkpoint):
    # It takes 1,045,000 s on average, give or take 3,000.
    costs, risk = Costs(1, 10, bandwidth=math.inf), Risk.known(1e-4)
    roomy, tight = (job(10**6, seconds, checkpoint=checkpoint) for seconds in (1.07e6, 1.03e6))
    assert first_plan(roomy, costs, risk).miss_probability < 0.02
    assert first_plan(tight, costs, risk).miss_probability > 0.98
    near_the_end = plan(roomy, costs, risk, Position(990_000, 990_000, 990_000, 40_000))
    assert near_the_end.interval == pytest.approx(447, rel=0.1)


@settings(max_examples=40)
@given(st.floats(2, 60), st.floats(2e4, 1e6), st.floats(0.05, 5), st.integers(8, 200))
def test_a_loose_deadline_gives_the_interval_of_young_and_daly(cost, mean_up, step, intervals):
    young = math.sqrt(2 * cost * mean_up) / step
    steps = min(round(young * intervals), 10**6)
    costs = Costs(step, cost, bandwidth=math.inf)
    planned = first_plan(job(steps, 10 * steps * step), costs, Risk.known(1 / mean_up))
    if steps >= 8 * young:
        assert planned.interval == pytest.approx(young, rel=0.1)


def test_a_device_that_is_behind_saves_more_often():
    def interval(seconds_left):
        return plan(job(), FREE, per_step(0.02), Position(10, 10, 10, seconds_left)).interval

    assert interval(45 * 1800) < interval(100 * 1800)


def test_a_device_that_never_fails_never_saves():
    planned = first_plan(job(), FREE, Risk.known(0))
    assert (planned.saves, planned.miss_probability) == ([50], 0)


def test_a_device_that_nearly_always_fails_saves_every_step():
    planned = first_plan(job(), FREE, per_step(1 - 1e-9))
    assert (planned.saves, planned.miss_probability) == (list(range(1, 51)), 1)


def test_finishing_on_the_deadline_counts_and_a_moment_later_does_not():
    assert first_plan(job(deadline=90_000), FREE, Risk.known(0)).miss_probability == 0
    assert first_plan(job(deadline=89_999), FREE, Risk.known(0)).miss_probability == 1


def test_an_impossible_deadline_is_named_and_the_work_is_still_saved():
    planned = first_plan(job(deadline=3600), FREE, per_step(0.04))
    assert planned.miss_probability == 1
    assert "needs 24 h more" in planned.reason
    assert planned.interval < 10


@pytest.mark.parametrize("checkpoint", ["adaptive", "paper"])
def test_zero_bandwidth_is_named(checkpoint):
    planned = first_plan(job(checkpoint=checkpoint), replace(FREE, bandwidth=0), per_step(0.04))
    assert planned.miss_probability == 1
    assert "bandwidth is zero" in planned.reason


def test_a_slow_link_and_a_safe_spool_each_mean_fewer_uploads():
    def uploads(bandwidth, spool_loss):
        risk = Risk.known(1 / 2000, spool_loss=spool_loss)
        planned = first_plan(job(1000, 1e5), replace(LINKED, bandwidth=bandwidth), risk)
        return max(planned.upload_interval, planned.interval)

    assert 2 * uploads(1e6, 1) < uploads(1e6, 0.5) < uploads(1e4, 0.5)


def test_bytes_have_a_price_however_fast_the_link_unless_the_job_names_its_own():
    def uploads(size, **settings):
        costs = replace(LINKED, checkpoint_bytes=size, bandwidth=100 * size)
        risk = Risk.known(1 / 20_000, spool_loss=0.1)
        return first_plan(job(1000, 1e5, **settings), costs, risk).upload_interval

    assert uploads(1e5) < 250 and uploads(1e8) is None
    assert uploads(1e8, checkpoint_cost=6) < 250


@pytest.mark.parametrize(
    ("rule", "spool_loss", "interval"),
    [("adaptive", 0.05, None), ("adaptive", 1, 1), ("paper", 0.05, 1), (5, 0.05, 1)],
)
@pytest.mark.parametrize("step_seconds", [None, 0.1])
def test_who_uploads_each_save_before_and_after_a_step_is_timed(
    rule, spool_loss, interval, step_seconds
):
    costs = replace(LINKED, step_seconds=step_seconds)
    risk = Risk.known(1 / 3600, spool_loss=spool_loss)
    assert first_plan(job(checkpoint=rule), costs, risk).upload_interval == interval


def test_a_low_battery_saves_less_and_a_nearly_empty_one_more():
    def saves(percent, on_mains=False):
        costs = replace(LINKED, save_seconds=0.1, battery_percent=percent, on_mains=on_mains)
        return len(first_plan(job(60, 700, miss_cost=10), costs, Risk.known(1 / 20_000)).saves)

    assert saves(15) < saves(90) == saves(3, on_mains=True) < saves(3)


def test_dearer_checkpoints_are_fewer():
    def interval(**price):
        return first_plan(job(1000, 1e6, **price), LINKED, Risk.known(1e-4)).interval

    assert interval(checkpoint_cost=24) == pytest.approx(2 * interval(), rel=0.1)


extreme = st.sampled_from([0, 1e-9, 0.01, 1, 300, 1e6, 1e15])


@pytest.mark.filterwarnings("error")
@settings(max_examples=150)
@given(
    st.sampled_from([1, 2, 64, 65, 10**6]),
    st.sampled_from(["adaptive", "paper", "never", 1, 10**6]),
    st.tuples(*[extreme] * 9),
    st.sampled_from([0, 0.3, 1]),
    st.sampled_from([0, 0.5, 1, 3]),
)
def test_any_input_gives_a_plan_that_can_be_followed(steps, rule, values, spool_loss, progress):
    step, save, size, bandwidth, rate, down, restart, left, joules = values
    costs = Costs(step or 1, save, size, size, bandwidth, None, None, 1, joules)
    at = round(steps * progress)
    risk = Risk.known(rate, (down,), restart, spool_loss)
    planned = plan(job(steps, checkpoint=rule), costs, risk, Position(at, at // 2, 0, left))
    assert 0 <= planned.miss_probability <= 1
    assert planned.saves == sorted(set(planned.saves))
    assert planned.interval is None or planned.interval >= 1


def lived(faults, seconds_between, history=None):
    history = history or History()
    for _ in range(faults):
        history = history.worked(seconds_between).faulted().was_down(128).restarted(20, False)
    return history


def test_a_device_starts_from_the_fleet_and_moves_to_its_own_rate():
    fleet = lived(2000, 3600)
    new, known = learn(History(), fleet), learn(lived(40, 300), fleet)
    assert 1 / new.fault_rate == pytest.approx(3600, rel=0.05)
    assert (set(new.downtimes), new.restart_seconds) == ({128}, pytest.approx(20))
    assert new.spool_loss < 0.01
    assert 300 < 1 / known.fault_rate < 700


def test_a_learned_risk_is_rounded_with_little_harm_to_the_forecast():
    learned = learn(History(), lived(200, 400))
    for step in (3, 4.1, 5, 5.8, 7):
        costs, spec = replace(LINKED, step_seconds=step), job(60, 60 * step + 300)
        rough = first_plan(spec, costs, learned)
        fine = plan(spec, costs, learned, Position(0, 0, 0, spec.deadline), precise=True)
        assert rough.miss_probability == pytest.approx(fine.miss_probability, abs=0.05)


def test_a_good_past_is_forgotten():
    turned_bad = lived(150, 300, lived(100, 86_400))
    assert 1 / learn(turned_bad, lived(100, 3600)).fault_rate < 1000


def test_spools_are_trusted_until_a_device_loses_two_in_a_row_whatever_its_past():
    assert learn(History(), History()).spool_loss == pytest.approx(0.05)
    fleet, own, losses = lived(1000, 3600), lived(100, 3600), []
    for lost in (True, None, True, False):
        own = own.restarted(20, lost)
        losses.append(learn(own, fleet).spool_loss)
    assert losses == pytest.approx([0.5, 0.5, 1, 0.02], abs=0.01)


def test_ten_faults_outweigh_what_a_new_fleet_is_assumed_to_have():
    assert 1 / learn(History(), lived(10, 60)).fault_rate == pytest.approx(60, rel=0.1)


def test_a_forecast_is_a_guess_until_the_fleet_has_a_record_unless_the_miss_is_certain():
    def guessed(own, fleet, left=1000, first_round=False):
        risk = learn(History().worked(own), History().worked(fleet))
        return plan(job(50, 1000), LINKED, risk, Position(0, 0, 0, left, first_round)).guessed

    assert guessed(0, 9000) and not guessed(0, 10_000)
    assert guessed(500, 1e6, first_round=True) and not guessed(1000, 1e6, first_round=True)
    assert not guessed(0, 0, left=400)


def test_a_history_survives_json():
    history = lived(3, 100)
    assert History.from_json(json.loads(json.dumps(history.to_json()))) == history
