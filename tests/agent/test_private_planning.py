"""The accountant, the noise that it works out from a plan, and the generator behind the noise."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from emberfl_agent.trainer.private import planning
from emberfl_agent.trainer.private.secret_draws import SecretDraws
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.privacy_budget import Account, Budget, Charge, added, epsilon_of

pytestmark = pytest.mark.slow  # Opacus takes seconds to import.

# Rates, noises and steps, with the epsilon that the RdpAccountant of dp-accounting 0.7.0 gives.
INDEPENDENT = [
    ([(256 / 60_000, 1.1, 14063)], 2.59666),
    ([(0.05, 1.9, 500)], 2.96461),
    ([(2e-05, 0.42, 500)], 2.97840),
    ([(1, 4.8, 10)], 2.94531),
    ([(0.5, 7.3, 500)], 7.85721),
    ([(0.0128, 3.7, 500)], 0.29769),
    ([(0.01, 0.9, 300), (0.2, 3.0, 40), (1, 7.5, 1)], 2.65701),
]


def recipe_of(epsilon, **others):
    return JobSpec(name="job", task="task", privacy={"epsilon": epsilon}, **others).recipe()


@pytest.mark.parametrize(("charges", "expected"), INDEPENDENT)
def test_epsilon_agrees_with_an_independent_accountant(charges, expected):
    each = (Charge(rate=rate, noise=noise, steps=steps) for rate, noise, steps in charges)
    total = added(map(planning.divergences_of, each))
    assert epsilon_of(total, 1e-5) == pytest.approx(expected, rel=0.01)


@settings(max_examples=15)
@given(
    epsilon=st.floats(0.2, 10),
    work=st.sampled_from([{"steps": 50}, {"steps": 2, "accumulate": 4}, {"epochs": 2}]),
    sizes=st.lists(st.sampled_from([12, 900, 1000, 10**6]), min_size=1, max_size=4),
)
def test_turns_as_planned_spend_nearly_all_and_never_more(epsilon, work, sizes):
    recipe, account = recipe_of(epsilon, **work), Account()
    for done, samples in enumerate(sizes):  # The data may grow or shrink between them.
        charge = planning.next_charge(account, recipe, samples, len(sizes), len(sizes) - done)
        account = planning.charged(account, charge)
    assert account.epsilon(1e-5) >= 0.9 * epsilon and account.exhausted
    assert planning.next_charge(account, recipe, 1000, 100, 100) is None
    score = planning.charge_for_score(account, Budget.of(recipe.privacy))
    assert planning.charged(account, score).epsilon(1e-5) <= epsilon


def test_added_rounds_raise_the_noise_and_missed_ones_lower_it():
    recipe = recipe_of(3)
    first = planning.next_charge(Account(), recipe, 1000, 4, 4)
    account = planning.charged(Account(), first)
    planned, longer, shorter = (
        planning.next_charge(account, recipe, 1000, turns, rounds_left).noise
        for turns, rounds_left in ((4, 3), (9, 8), (4, 1))
    )
    assert shorter < planned < longer and planned == pytest.approx(first.noise, rel=0.01)


def test_the_noise_is_normal_and_follows_from_its_key_alone():
    noise = SecretDraws(b"key", "noise").normal(300_001, 2.0).numpy()
    assert stats.kstest(noise, "norm", (0, 2)).pvalue > 0.01
    halves = noise[: 1 << 16].reshape(2, -1)  # They share their radii.
    assert abs(np.corrcoef(halves**2)[0, 1]) < 0.02 and abs(np.corrcoef(halves)[0, 1]) < 0.02
    assert (noise == SecretDraws(b"key", "noise").normal(300_001, 2.0).numpy()).all()
    for other in (SecretDraws(b"kez", "noise"), SecretDraws(b"key", "more")):
        assert abs(np.corrcoef(noise, other.normal(300_001, 2.0))[0, 1]) < 0.01


@pytest.mark.parametrize(("count", "rate"), [(7, 0.1), (700, 0.6)])
def test_each_sample_joins_a_batch_by_its_own_draw(count, rate):
    joined = np.zeros((2000, count))
    for step, row in enumerate(joined):
        np.add.at(row, SecretDraws(b"key", str(step)).poisson_batch(count, rate), 1)
    assert joined.max() == 1
    assert abs(joined.mean(0) - rate).max() < 4 * (rate * (1 - rate) / len(joined)) ** 0.5
    assert joined.sum(1).var() == pytest.approx(count * rate * (1 - rate), rel=0.12)
