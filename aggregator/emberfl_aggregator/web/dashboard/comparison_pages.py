"""Two jobs side by side."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response

from emberfl_aggregator.service.views import job_views
from emberfl_aggregator.web.callers import Service
from emberfl_aggregator.web.dashboard import plots
from emberfl_aggregator.web.dashboard.access import viewer
from emberfl_aggregator.web.dashboard.rendering import render
from emberfl_shared.fields import Name
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.views import JobView

MOST_CHOICES = 200

router = APIRouter(dependencies=[Depends(viewer)])


@router.get("/compare")
def comparison_page(
    request: Request,
    aggregator: Service,
    job: Name | None = None,
    other: Annotated[Name | None, Query(alias="with")] = None,
) -> Response:
    """By default the newest job, with the newest other one of its task."""
    tasks = job_views.newest_tasks(aggregator, MOST_CHOICES)
    job = job or next(iter(tasks), None)
    rest = [name for name in tasks if name != job]
    other = other or min(rest, key=lambda name: tasks[name] != tasks.get(job or ""), default=None)
    names = [name for name in (job, other) if name]
    jobs = [job_views.show_job(aggregator, name, limit=0) for name in names]
    histories = {
        name: job_views.sampled_history(aggregator, name, plots.CURVE_POINTS) for name in names
    }
    return render(
        request,
        "comparison.html",
        jobs=jobs,
        choices=list(dict.fromkeys([*tasks, *names])),
        curves=plots.compared(histories),
        differences=_differences(jobs),
    )


def _differences(jobs: list[JobView]) -> dict[str, list[object]]:
    each = [_settings(job.spec) for job in jobs]
    rows = {key: [one.get(key) for one in each] for settings in each for key in settings}
    return {key: values for key, values in rows.items() if values[0] != values[-1]}


def _settings(spec: JobSpec) -> dict[str, object]:
    flat: dict[str, object] = {}
    for key, value in spec.model_dump(mode="json", exclude={"name"}).items():
        inner = value if isinstance(value, dict) else {"": value}
        flat |= {f"{key}.{name}".removesuffix("."): one for name, one in inner.items()}
    return flat
