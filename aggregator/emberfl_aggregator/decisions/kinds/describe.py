"""Devices report on their data, and the reports are pooled into statistics."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from emberfl_aggregator.decisions import data_differences
from emberfl_aggregator.decisions.kinds.base import Delivery, FleetFacts, Inputs, Kind, Outcome
from emberfl_aggregator.decisions.rounds import Rules
from emberfl_shared.errors import EmberError
from emberfl_shared.job_spec import MAX_PARAMS_BYTES, JobSpec
from emberfl_shared.privacy.masked_sum import Totals
from emberfl_shared.statistics import fleet_params, pooling
from emberfl_shared.views.findings import DataSummary, DeviceData
from emberfl_shared.views.scores import MAX_DEVICES
from emberfl_shared.wire.statistics import MAX_COLUMNS, ColumnSums, DataReport, Statistics

_NAMED_DEVICES = 3
_LIGHT_BYTES = 32 << 10  # Each of a job's assignments carries its statistics.


class Describe(Kind):
    name = "describe"
    title = "statistics"
    asks_everyone = True

    def rules(self, spec: JobSpec, fleet: FleetFacts) -> Rules:
        deadline, everyone = spec.deadline_seconds, max(min(fleet.size, MAX_DEVICES), 1)
        if spec.only:
            return Rules(everyone, int(spec.masked), deadline)
        if spec.reproducible:
            return Rules(everyone, everyone, deadline)
        # Half, so that the first device awake does not set the scales and classes for all.
        return Rules(everyone, min(spec.quorum or (everyone + 1) // 2, everyone), deadline)

    def least_results(self, spec: JobSpec) -> int:
        return spec.least_updates if spec.masked else int(not spec.only)

    def close(self, inputs: Inputs, deliveries: Sequence[Delivery]) -> Outcome:
        reports = {d.device: d.result.report for d in deliveries if d.result.report}
        if not reports and inputs.spec.only:
            return Outcome()
        return outcome(inputs.spec, pooling.add(reports.values()), reports)

    def close_sum(self, inputs: Inputs, totals: Totals) -> Outcome:
        if totals.report is None:
            raise EmberError(f"the devices' reports have over {MAX_COLUMNS:,} columns between them")
        return outcome(inputs.spec, totals.report, {})


def outcome(spec: JobSpec, total: DataReport, reports: Mapping[str, DataReport]) -> Outcome:
    """`reports` is empty if only their sum is known. Raises EmberError if they do not fit."""
    if not total.surveys:
        _require_one_shape(total, reports)
    statistics = pooling.pool(total)
    own = {device: pooling.pool(report) for device, report in reports.items()}
    differences = data_differences.find(statistics, own) if own else {}
    withheld, stored = list(pooling.withheld(total, statistics)), _dumped(statistics)
    if not spec.only:
        _require_usable(spec, statistics)
        if len(json.dumps(stored)) > _LIGHT_BYTES:
            stored = _without_histograms(stored)
            withheld.append("the histograms, which are too many to send with every assignment")
        if len(json.dumps(stored)) > MAX_PARAMS_BYTES:
            raise EmberError("the statistics are over 256 KiB; describe fewer values and labels")
    summary = DataSummary(
        samples=total.samples,
        device_count=total.devices,
        devices={
            device: DeviceData(samples=report.samples, differences=differences.get(device, []))
            for device, report in sorted(reports.items())
        },
        withheld=withheld,
    )
    return Outcome(job_fields={"statistics": stored, "data_summary": summary.model_dump()})


def _require_usable(spec: JobSpec, statistics: Statistics) -> None:
    """So that the job fails here, with the cause, and not on every device."""
    if not statistics:
        raise EmberError(f"statistics are asked for, but the task {spec.task} has no describe_data")
    fleet_params.completed(spec.task, spec.params, statistics)


def _require_one_shape(total: DataReport, reports: Mapping[str, DataReport]) -> None:
    for name, places in pooling.by_name(total).items():
        if places[0].devices == total.devices and not any(map(pooling.is_mixed, places)):
            continue
        holders = defaultdict(list)
        for device, report in sorted(reports.items()):
            holders[_shape(next((s for s in report.columns if s.name == name), None))].append(
                device
            )
        where = [f"{shape} on {_listed(devices)}" for shape, devices in holders.items()]
        how = f"it is {', but '.join(where)}" if where else "they do not all give the same"
        raise EmberError(f"the statistic {name!r} differs in shape between devices: {how}")


def _shape(sums: ColumnSums | None) -> str:
    if sums is None:
        return "absent"
    if sums.width:
        return f"a vector of {sums.width}"
    return "a number" if sums.numbers else "a label" if sums.labelled else "empty"


def _listed(devices: list[str]) -> str:
    more = len(devices) - _NAMED_DEVICES
    return ", ".join(devices[:_NAMED_DEVICES]) + f" and {more:,} more" * (more > 0)


def _dumped(statistics: Statistics) -> dict[str, Any]:
    return {
        name: column.model_dump(mode="json", exclude_defaults=True, exclude_computed_fields=True)
        for name, column in statistics.items()
    }


def _without_histograms(stored: dict[str, Any]) -> dict[str, Any]:
    def light(column: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in column.items() if key not in ("histogram", "places")}

    return {name: light(column) for name, column in stored.items()}
