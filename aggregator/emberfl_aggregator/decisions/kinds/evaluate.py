"""Devices score the latest model, and train nothing."""

from emberfl_aggregator.decisions import schedule
from emberfl_aggregator.decisions.kinds.base import FleetFacts, Inputs, Kind, Outcome, Request
from emberfl_aggregator.decisions.rounds import Rules
from emberfl_shared.job_spec import JobSpec, count_of
from emberfl_shared.privacy.masked_sum import Totals
from emberfl_shared.views.scores import MAX_DEVICES

MOST_SCORED = 100  # devices, unless the cohort is larger


class Evaluate(Kind):
    name = "evaluate"
    title = "final evaluation"
    asks_everyone = True  # A device that cannot train may well be able to score.

    def rules(self, spec: JobSpec, fleet: FleetFacts) -> Rules:
        deadline = schedule.deadline_for(spec, fleet.typical_work)
        if spec.only:
            return Rules(max(min(fleet.size, MAX_DEVICES), 1), int(spec.masked), deadline)
        if spec.reproducible:
            return schedule.reproducible_rules(spec, fleet.size, deadline)
        cohort = count_of(spec.devices_per_round, fleet.size)
        return Rules(max(cohort, min(fleet.size, MOST_SCORED)), 0, deadline)

    def request(self, spec: JobSpec) -> Request:
        return Request(evaluation_samples=None)

    def close_sum(self, inputs: Inputs, totals: Totals) -> Outcome:
        least = inputs.spec.least_updates
        why = f"the scores stay masked, as fewer than {least} devices have validation data"
        return Outcome(notice=None if totals.evaluation else why)
