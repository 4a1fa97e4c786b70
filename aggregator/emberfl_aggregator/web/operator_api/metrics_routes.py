"""Prometheus metrics. Those of the fleet and its jobs are read from the database at each scrape."""

from collections.abc import Callable, Iterator
from typing import get_args

import prometheus_client
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from sqlmodel import col, func, select

from emberfl_aggregator.service.context import Aggregator
from emberfl_aggregator.service.views import fleet_views, job_views
from emberfl_aggregator.store.tables import DeviceRow, JobRow
from emberfl_aggregator.web.callers import reader
from emberfl_aggregator.web.middleware.request_metrics import RequestMetrics
from emberfl_shared.text import printable
from emberfl_shared.views import DeviceState, JobState, JobView

Reading = Callable[[JobView], float | None]
_JOB_GAUGES: dict[str, tuple[str, Reading]] = {
    "rounds_done": ("Rounds that have closed.", lambda job: job.rounds_done),
    "rounds_planned": ("Rounds in all.", lambda job: job.rounds_planned),
    "stalled": ("1 if it cannot go on as things are.", lambda job: job.stalled),
    "seconds_left": ("Absent while it is uncertain.", lambda job: job.seconds_left),
    "epsilon_spent": (
        "The most, by any device.",
        lambda job: job.privacy.epsilon_spent if job.privacy else None,
    ),
    "round_seconds": ("The open round's age.", lambda j: j.current.seconds if j.current else None),
    "round_updates": ("In the open round.", lambda j: j.current.updates if j.current else None),
}
_JOB_COUNTERS: dict[str, tuple[str, Reading]] = {
    "uploaded_bytes": ("From devices.", lambda job: job.spent.bytes_up),
    "downloaded_bytes": ("To devices.", lambda job: job.spent.bytes_down),
    "energy_joules": ("Of devices that measure their power.", lambda job: job.spent.joules),
    "rescued_steps": ("That checkpoints kept from a fault.", lambda job: job.spent.rescued_steps),
}

router = APIRouter(dependencies=[Depends(reader)], tags=["monitoring"])


@router.get("/metrics", response_class=PlainTextResponse)
def metrics(request: Request) -> Response:
    """In Prometheus's text format."""
    text = prometheus_client.generate_latest(request.app.state.metrics)
    return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")


def install(app: FastAPI, aggregator: Aggregator) -> None:
    registry = app.state.metrics = prometheus_client.CollectorRegistry()
    registry.register(_Stored(aggregator))
    prometheus_client.ProcessCollector(registry=registry)
    app.add_middleware(RequestMetrics, registry)


class _Stored(Collector):
    def __init__(self, aggregator: Aggregator) -> None:
        self._aggregator = aggregator

    def collect(self) -> Iterator[Metric]:
        fleet, state = fleet_views.summarise(self._aggregator), col(JobRow.state)
        with self._aggregator.database.read() as session:
            jobs = dict(session.exec(select(state, func.count()).group_by(state)).all())
            faults = select(func.sum(DeviceRow.power_cuts), func.sum(DeviceRow.crashes))
            cuts, crashes = session.exec(faults).one()
        yield _by_state("devices", {s: fleet.states.get(s, 0) for s in get_args(DeviceState)})
        yield GaugeMetricFamily("emberfl_devices_in_trouble", "Need a look.", fleet.in_trouble)
        yield GaugeMetricFamily("emberfl_device_power_cuts", "Over all devices.", int(cuts or 0))
        yield GaugeMetricFamily("emberfl_device_crashes", "Over all devices.", int(crashes or 0))
        yield GaugeMetricFamily("emberfl_outage", "1 if it cannot write.", bool(fleet.outage))
        yield _by_state("jobs", {s: jobs.get(s, 0) for s in get_args(JobState)})
        yield from _of_jobs(job_views.unended(self._aggregator))


def _by_state(things: str, counts: dict[str, int]) -> Metric:
    family = GaugeMetricFamily(f"emberfl_{things}", f"The {things} in a state.", labels=["state"])
    for state, count in counts.items():
        family.add_metric([state], count)
    return family


def _of_jobs(jobs: list[JobView]) -> Iterator[Metric]:
    # Prometheus puts a label `job` of its own on every series.
    for kind, table in ((GaugeMetricFamily, _JOB_GAUGES), (CounterMetricFamily, _JOB_COUNTERS)):
        for name, (meaning, read) in table.items():
            family = kind(f"emberfl_job_{name}", meaning, labels=["name"])
            for job in jobs:
                if (value := read(job)) is not None:
                    family.add_metric([job.name], value)
            yield family
    scores = GaugeMetricFamily("emberfl_job_score", "On validation.", labels=["name", "metric"])
    for job in jobs:
        for metric, score in job.metrics.items():
            scores.add_metric([job.name, printable(metric)], score)
    yield scores
