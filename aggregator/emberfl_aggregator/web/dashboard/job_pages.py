"""The jobs, one job, and what an operator does to one."""

from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import Field

from emberfl_aggregator.service.jobs import deletion, job_actions
from emberfl_aggregator.service.models import model_files, promoting
from emberfl_aggregator.service.paging import Window
from emberfl_aggregator.service.views import job_views, round_views
from emberfl_aggregator.web.callers import Service
from emberfl_aggregator.web.dashboard import plots
from emberfl_aggregator.web.dashboard.access import Form, Operator, viewer
from emberfl_aggregator.web.dashboard.rendering import render
from emberfl_aggregator.web.parameters import Offset
from emberfl_shared.errors import EmberError
from emberfl_shared.fields import Name
from emberfl_shared.job_spec import JobChange
from emberfl_shared.promote_settings import Promote
from emberfl_shared.settings_file import Settings, validate

PAGE, LANES = 20, 5

router = APIRouter(dependencies=[Depends(viewer)])


class KeptRound(Settings):
    round: Annotated[int, Field(ge=0, le=10**9)]


@router.get("/jobs")
def jobs_page(request: Request, aggregator: Service, offset: Offset = 0) -> Response:
    window = Window(offset, PAGE)
    return render(request, "jobs.html", window=window, page=job_views.list_jobs(aggregator, window))


@router.get("/jobs/{name}")
def job_page(request: Request, aggregator: Service, name: Name, offset: Offset = 0) -> Response:
    job, window = job_views.show_job(aggregator, name, limit=0), Window(offset, PAGE)
    current = None
    if job.current:
        current = round_views.show_round(aggregator, name, job.current.number, Window(0, LANES))
    return render(
        request,
        "job.html",
        job=job,
        current=current,
        timeline=current and plots.timeline(current.timeline),
        curves=plots.curves(job_views.sampled_history(aggregator, name, plots.CURVE_POINTS)),
        window=window,
        page=job_views.history(aggregator, name, window, newest_first=True),
    )


@router.get("/jobs/{name}/model")
def download_model(
    aggregator: Service, name: Name, kept: Annotated[KeptRound, Query()]
) -> Response:
    file = model_files.export_file(aggregator, name, kept.round)
    headers = _saved_as(f"{name}-{kept.round}.safetensors") | {"content-length": str(file.length)}
    return StreamingResponse(file.stream(), media_type="application/octet-stream", headers=headers)


@router.get("/jobs/{name}/history.csv")
def download_history(aggregator: Service, name: Name) -> Response:
    content = job_views.history_csv(aggregator, name)
    return Response(content, media_type="text/csv", headers=_saved_as(f"{name}.csv"))


@router.post("/jobs/{name}/update", status_code=204)
def update_job(aggregator: Service, actor: Operator, name: Name, form: Form) -> None:
    if not form:
        raise EmberError("fill in at least one setting to change")
    job_actions.update(aggregator, actor, name, validate(JobChange, dict(form)))


@router.post("/jobs/{name}/rollback", status_code=204)
def roll_back_job(aggregator: Service, actor: Operator, name: Name, form: Form) -> None:
    job_actions.roll_back(aggregator, actor, name, validate(KeptRound, dict(form)).round)


@router.post("/jobs/{name}/promote", status_code=204)
def promote_model(aggregator: Service, actor: Operator, name: Name, form: Form) -> None:
    fields = dict(form)
    kept = validate(KeptRound, {"round": fields.pop("round", None)})
    promoting.promote(aggregator, actor, name, kept.round, validate(Promote, fields))


@router.post("/jobs/{name}/delete", status_code=204)
def delete_job(aggregator: Service, actor: Operator, name: Name) -> None:
    deletion.delete_job(aggregator, actor, name)


@router.post("/jobs/{name}/{action}", status_code=204)
def steer_job(
    aggregator: Service, actor: Operator, name: Name, action: Literal["pause", "resume", "cancel"]
) -> None:
    job_actions.STEERING[action](aggregator, actor, name)


def _saved_as(name: str) -> dict[str, str]:
    return {"content-disposition": f'attachment; filename="{name}"'}
