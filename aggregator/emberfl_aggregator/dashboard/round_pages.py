"""One round, and what an operator does to it."""

from fastapi import APIRouter, Depends, Request, Response

from emberfl_aggregator.api.callers import Service
from emberfl_aggregator.api.parameters import Offset, RoundNumber
from emberfl_aggregator.dashboard import plots
from emberfl_aggregator.dashboard.access import Form, Operator, viewer
from emberfl_aggregator.dashboard.rendering import render
from emberfl_aggregator.service import job_views, jobs, round_views
from emberfl_aggregator.service.paging import Window
from emberfl_shared.fields import Name
from emberfl_shared.settings_file import validate
from emberfl_shared.views import Extension

PAGE = 30

router = APIRouter(prefix="/jobs/{name}/rounds/{number}", dependencies=[Depends(viewer)])


@router.get("")
def round_page(
    request: Request, aggregator: Service, name: Name, number: RoundNumber, offset: Offset = 0
) -> Response:
    window = Window(offset, PAGE)
    detail = round_views.show_round(aggregator, name, number, window)
    job_state, latest = job_views.position(aggregator, name)
    return render(
        request,
        "round.html",
        round=detail,
        job_state=job_state,
        latest=latest,
        window=window,
        timeline=plots.timeline(detail.timeline),
    )


@router.post("/close", status_code=204)
def close_round(aggregator: Service, actor: Operator, name: Name, number: RoundNumber) -> None:
    jobs.close_round(aggregator, actor, name, number)


@router.post("/extend", status_code=204)
def extend_round(
    aggregator: Service, actor: Operator, name: Name, number: RoundNumber, form: Form
) -> None:
    jobs.extend_round(aggregator, actor, name, number, validate(Extension, dict(form)).by)
