"""A device refuses any kind of round that falls short of its owner's settings."""

from types import SimpleNamespace
from typing import get_args

import pytest

from emberfl_agent.daemon.work.assignment_runner import AssignmentRunner
from emberfl_agent.owner_demands import Demands, refusal
from emberfl_agent.storage.home import AgentSettings, Home
from emberfl_shared.errors import EmberError
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.wire.masking import Holder, Terms
from emberfl_shared.wire.protocol import Assignment, AssignmentKind, Plan
from emberfl_shared.wire.troubles import ERROR_MEANINGS
from tests.support.masked import assignment_for

PINNED, OTHER = "a" * 64, "b" * 64
MASKED = {"secure_aggregation": True}


def kind_of_refusal(demands, privacy, kind="train", *, keys=(), least=3, allow=None, **job):
    recipe = JobSpec(name="job", task="task", privacy=privacy, **job).recipe()
    holders = [Holder(name="holder", key=key) for key in keys]
    terms = Terms(holders=holders, least=least, most=9) if keys else None
    place = {"id": "a", "job": "job", "round": 1, "attempt": 1, "seconds_left": 1}
    plan = Plan(interval=None, reason="a test")
    assignment = Assignment(kind=kind, recipe=recipe, terms=terms, plan=plan, **place)
    refused = refusal(Demands(**demands), allow, assignment)
    assert refused is None or refused.kind in ERROR_MEANINGS
    return refused and refused.kind


@pytest.mark.parametrize("kind", get_args(AssignmentKind))
def test_demands_cover_every_kind_of_round(kind):
    assert kind_of_refusal({}, {}, kind) is None
    for demands in (MASKED, {"key_holders": [PINNED]}, {"least_count": 2}):
        assert kind_of_refusal(demands, {"epsilon": 1}, kind) == "demands_masks"
        assert kind_of_refusal(demands, MASKED, kind, keys=[OTHER, PINNED]) is None
    for privacy in (MASKED, {"epsilon": 3.1}):
        assert kind_of_refusal({"epsilon": 3}, privacy, kind) == "demands_epsilon"
    unnoised = "unsupported" if kind == "describe" else None
    assert kind_of_refusal({"epsilon": 3}, {"epsilon": 3}, kind) == unnoised


def test_the_terms_count_and_not_the_recipes_word():
    five = MASKED | {"least_count": 5}
    assert kind_of_refusal(MASKED, MASKED) == "demands_masks"
    assert kind_of_refusal(MASKED, MASKED, "initialize") is None  # It sends no data.
    assert kind_of_refusal(five, five, keys=[PINNED], least=4) == "demands_least_count"
    assert kind_of_refusal(MASKED, MASKED, keys=[PINNED], least=2) == "demands_least_count"
    both = {"key_holders": [PINNED, OTHER]}
    assert kind_of_refusal(both, MASKED, keys=[OTHER]) == "demands_key_holders"


@pytest.mark.parametrize(
    ("demands", "allow", "is_refused"),
    [
        ({}, None, False),
        ({}, False, True),
        ({"epsilon": 3}, None, True),
        ({"epsilon": 3}, True, False),
    ],
)
def test_any_demand_refuses_reproducible_jobs_unless_they_are_allowed(demands, allow, is_refused):
    kind = kind_of_refusal(demands, {"epsilon": 1}, allow=allow, reproducible=True)
    assert kind == ("reproducible_refused" if is_refused else None)


def test_work_that_has_passed_cannot_be_swapped_for_work_that_would_not(tmp_path):
    settings = AgentSettings(privacy=Demands(key_holders=[PINNED]))
    pinned, swapped = (
        Terms(holders=[Holder(name="holder", key=key)], least=3, most=9) for key in (PINNED, OTHER)
    )
    device = SimpleNamespace(settings=settings, spool=Home(tmp_path).spool)
    runner = AssignmentRunner(device, assignment_for("a", pinned))
    runner.refresh(later := assignment_for("a", pinned, seconds_left=0.5))
    for terms in (swapped, None):
        runner.refresh(assignment_for("a", terms))
        assert runner.assignment == later


def test_demands_survive_a_rewrite_and_a_typo_is_refused(tmp_path):
    home = Home(tmp_path)
    settings = AgentSettings(
        allow_reproducible=True, privacy=Demands(key_holders=[PINNED], epsilon=9)
    )
    home.save_settings(settings)
    assert home.settings() == settings
    home.settings_path.write_text("[privacy]\nepsilom = 9\n")
    with pytest.raises(EmberError, match="epsilon"):
        home.settings()
