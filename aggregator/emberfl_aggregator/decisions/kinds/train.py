"""Devices train from the latest model, and their updates are averaged into the next."""

import math
from collections.abc import Iterable, Sequence
from functools import partial

from emberfl_aggregator.decisions import labels, schedule
from emberfl_aggregator.decisions.kinds.base import (
    Delivery,
    FleetFacts,
    Inputs,
    Kind,
    Outcome,
    Request,
)
from emberfl_aggregator.decisions.masking import SpoiledSumError
from emberfl_aggregator.decisions.merging import screening, sparse_model
from emberfl_aggregator.decisions.merging.merge import (
    Contribution,
    Merged,
    MergeState,
    merge,
    merge_sum,
)
from emberfl_aggregator.decisions.merging.summary import Summariser, Summary
from emberfl_aggregator.decisions.rounds import Rules
from emberfl_shared.errors import BadBlobError
from emberfl_shared.job_spec import JobSpec, count_of
from emberfl_shared.privacy.masked_sum import Totals
from emberfl_shared.tensors import Tensors
from emberfl_shared.updates.catalog import COMPRESSIONS
from emberfl_shared.updates.pipeline import UpdatePipeline
from emberfl_shared.wire.layout import Layout
from emberfl_shared.wire.protocol import Result


class Train(Kind):
    name = "train"
    trains = sends_tensors = True

    def rules(self, spec: JobSpec, fleet: FleetFacts) -> Rules:
        deadline = schedule.deadline_for(spec, fleet.typical_work)
        if spec.reproducible:
            return schedule.reproducible_rules(spec, fleet.size, deadline)
        cohort = count_of(spec.devices_per_round, fleet.size)
        close_at = count_of(spec.close_at, cohort) if spec.close_at else None
        # Half, so that the first device awake cannot run through the job on its own data.
        half = min(math.ceil(min(cohort, fleet.size) / 2), close_at or cohort)
        quorum = max(spec.quorum or half, spec.least_updates)
        # Late work takes seats, or else each stand-in would add to a backlog that never clears.
        spares = _spares(spec, cohort, fleet) - fleet.late_work
        second_call = spec.replacement_rule == "fedfm"
        return Rules(max(cohort, quorum), quorum, deadline, spares, close_at, second_call)

    def request(self, spec: JobSpec) -> Request:
        return Request(spec.evaluation_samples, labels.CHECKED_SAMPLES if spec.quarantines else 0)

    def least_results(self, spec: JobSpec) -> int:
        return spec.least_updates

    def screen(self, inputs: Inputs, result: Result, upload: Iterable[bytes]) -> Summary | str:
        # Outside the `try`, as damage to the aggregator's own files is not the device's fault.
        layout, base = _starting_model(inputs)
        summariser = Summariser(layout, base)
        try:
            update = inputs.hold(UpdatePipeline(inputs.spec.recipe(), layout, base).decode(upload))
            return (
                screening.fault_in_samples(result.samples)
                or screening.fault_in_tensors(summariser.watch(update), base)
                or summariser.summary()
            )
        except BadBlobError as error:
            return str(error)

    def close(self, inputs: Inputs, deliveries: Sequence[Delivery]) -> Outcome:
        layout, current = _starting_model(inputs)
        updates = [_contribution(inputs, layout, delivery) for delivery in deliveries]
        state = _merge_state(inputs)
        merged = merge(inputs.spec, layout, current, updates, state, inputs.scratch)
        samples = sum(u.samples for n, u in enumerate(updates) if n not in merged.left_out)
        merged = inputs.with_peers(merged, samples)
        merged, difference = sparse_model.rounded(inputs.spec, layout, current, state, merged)
        outcome, base = _saved(inputs, merged), inputs.base_model
        if difference and outcome.model and base and outcome.model != base:
            inputs.models.differences.save(inputs.job.name, outcome.model, base, difference)
        return outcome

    def close_sum(self, inputs: Inputs, totals: Totals) -> Outcome:
        layout, current = _starting_model(inputs)
        mean, devices = totals.model(layout, current), len(totals.trained)
        if mean is None or not devices <= totals.samples <= devices * screening.MAX_SAMPLES:
            raise SpoiledSumError(f"its sum counts {totals.samples:,} samples on {devices} devices")
        merged = merge_sum(inputs.spec, layout, current, mean, _merge_state(inputs))
        return _saved(inputs, inputs.with_peers(merged, totals.samples), grid=totals.ranges(layout))


def _merge_state(inputs: Inputs) -> MergeState:
    job = inputs.job
    optimizer = inputs.models.read(job.name, job.optimizer) if job.optimizer else {}
    return MergeState(optimizer, job.typical_norm)


def _saved(inputs: Inputs, merged: Merged, **job_fields: object) -> Outcome:
    models, job, after = inputs.models, inputs.job.name, merged.state
    is_chained = COMPRESSIONS[inputs.spec.compression].chained  # It has its own differences.
    model = models.save_next(job, merged.model, None if is_chained else inputs.base_model)
    optimizer = models.save(job, after.optimizer) if after.optimizer else None
    job_fields |= {"optimizer": optimizer, "typical_norm": after.typical_norm}
    return Outcome(model, job_fields, merged)


def _spares(spec: JobSpec, cohort: int, fleet: FleetFacts) -> int:
    if spec.over_select is not None:
        return count_of(spec.over_select, cohort)
    # Without late work the slow devices' energy and data would be thrown away.
    if not fleet.uneven or not spec.most_staleness or spec.close_at:
        return 0
    # Half of the spare devices stay free, to stand in and to give selection a choice.
    return min(cohort, max(fleet.size - cohort, 0) // 2)


def _starting_model(inputs: Inputs) -> tuple[Layout, Tensors]:
    job, models = inputs.job, inputs.models
    assert inputs.base_model and job.layout_sha256
    return models.layout(job.name, job.layout_sha256), models.load(job.name, inputs.base_model)


def _contribution(inputs: Inputs, layout: Layout, delivery: Delivery) -> Contribution:
    assert delivery.base_model and delivery.summary
    base = partial(inputs.models.load, inputs.job.name, delivery.base_model)
    recipe = inputs.spec.recipe()
    return Contribution(
        samples=delivery.result.samples,
        devices=delivery.result.devices,
        staleness=delivery.staleness,
        summary=delivery.summary,
        base=base,
        tensors=lambda: delivery.read(UpdatePipeline(recipe, layout, base()).decode),
    )
