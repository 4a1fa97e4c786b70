import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from emberfl_aggregator.decisions.planning import paper_rule


def test_wasted_steps_match_figure_4():
    assert paper_rule.wasted_steps(500, 100, 0.01) == pytest.approx(366, abs=0.5)
    assert paper_rule.wasted_steps(500, 100, 0.0001) < 3
    assert paper_rule.wasted_steps(500, 100, 0) == 0


@given(
    st.integers(1, 200),
    st.sampled_from([0, 1e-9, 1e-4, 0.01, 0.2, 0.9]),
    st.sampled_from([0, 0.1, 5, 300]),
    st.floats(0.5, 5),
)
def test_bisection_agrees_with_trying_every_interval(steps, p, checkpoint_seconds, slack):
    means = {
        i: paper_rule.mean_seconds(steps, i, p, 1, checkpoint_seconds) for i in range(1, steps + 1)
    }
    budget = steps * slack + 1e-6
    interval, feasible = paper_rule.optimal_interval(steps, p, 1, checkpoint_seconds, budget)
    fitting = [i for i, mean in means.items() if mean <= budget]
    assert feasible == bool(fitting)
    if feasible:
        assert interval == max(fitting)
    else:
        assert means[interval] == pytest.approx(min(means.values()))


def test_certain_faults_and_huge_rounds_do_not_overflow():
    assert paper_rule.steps_to_pass(1, 1.0) == math.inf
    assert paper_rule.optimal_interval(10**6, 0.5, 1, 1, 10) == (1, False)
