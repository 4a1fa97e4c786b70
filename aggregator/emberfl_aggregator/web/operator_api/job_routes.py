"""The operator's calls about jobs, their rounds and their models."""

import asyncio
import tempfile
import time
from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from emberfl_aggregator.decisions.planning.advice import advise
from emberfl_aggregator.service.jobs import deletion, findings, initial_weights, job_actions
from emberfl_aggregator.service.models import model_files
from emberfl_aggregator.service.paging import Window
from emberfl_aggregator.service.refusals import ArrivingError
from emberfl_aggregator.service.transfers.bases import NoSenderError
from emberfl_aggregator.service.views import job_views, round_views
from emberfl_aggregator.web.callers import Operator, Service, reader
from emberfl_aggregator.web.parameters import (
    TAGGED,
    Acting,
    Limit,
    Offset,
    Paging,
    RoundNumber,
    repeatable,
)
from emberfl_shared.fields import Name, Sha256
from emberfl_shared.job_spec import JobChange, JobSpec
from emberfl_shared.lazy_tensors import read_from
from emberfl_shared.views import (
    Extension,
    JobSummary,
    JobView,
    Page,
    RoundDetail,
    RoundFigures,
)
from emberfl_shared.views.findings import Findings
from emberfl_shared.views.plans import PlanRequest, PlanView

KeptRound = Annotated[int, Query(alias="round", ge=0, le=10**9)]
KeptOrLatest = Annotated[int | None, Query(alias="round", ge=0, le=10**9)]

# An export is held this long for frozen tensors that are on their way; less than proxies wait.
HOLD_SECONDS, POLL_SECONDS = 20.0, 0.25

router = APIRouter(dependencies=[Depends(reader)], tags=["jobs"])


@router.post("/plan")
def plan(request: PlanRequest) -> PlanView:
    """What `emberfl plan` prints. It changes nothing."""
    return advise(request)


@router.put("/weights/{sha256}", status_code=204)
async def upload_weights(
    request: Request, aggregator: Service, _actor: Operator, sha256: Sha256
) -> None:
    """A safetensors file, which a job then names as `initial_weights = "sha256:HASH"`."""
    with tempfile.TemporaryFile(dir=aggregator.state) as file:  # /tmp may be in memory.
        async for chunk in request.stream():
            await run_in_threadpool(file.write, chunk)
        source = partial(read_from, file)
        await run_in_threadpool(initial_weights.receive, aggregator, sha256, source, file.tell())


@router.post("/jobs", status_code=201, responses={200: {"model": JobView}})
def submit_job(aggregator: Service, actor: Operator, spec: JobSpec, response: Response) -> JobView:
    """Answers 200 if the same job had been submitted before."""
    if not job_actions.submit(aggregator, actor, spec):
        response.status_code = 200
    return job_views.show_job(aggregator, spec.name, limit=0)


@router.get("/jobs")
def list_jobs(aggregator: Service, window: Paging) -> Page[JobSummary]:
    """Newest first."""
    return job_views.list_jobs(aggregator, window)


@router.get("/jobs/{name}", dependencies=TAGGED)
def show_job(aggregator: Service, name: Name, after: Offset = 0, limit: Limit = 100) -> JobView:
    """With up to `limit` of the closed rounds that are numbered above `after`, and not thinned."""
    return job_views.show_job(aggregator, name, after, limit)


@router.get("/jobs/{name}/findings")
def show_findings(aggregator: Service, name: Name) -> Findings:
    """Its pooled statistics, or the scores of a job that only evaluates, and who is missing."""
    return findings.show(aggregator, name)


@router.patch("/jobs/{name}")
def update_job(aggregator: Service, actor: Acting, name: Name, change: JobChange) -> JobView:
    with repeatable:
        job_actions.update(aggregator, actor, name, change)
    return job_views.show_job(aggregator, name, limit=0)


@router.delete("/jobs/{name}", status_code=204)
def delete_job(aggregator: Service, actor: Acting, name: Name) -> None:
    """One that has ended, with its history and models. Promoted models and the audit trail stay."""
    with repeatable:
        deletion.delete_job(aggregator, actor, name)


@router.post("/jobs/{name}/rollback")
def roll_back_job(aggregator: Service, actor: Acting, name: Name, number: KeptRound) -> JobView:
    """Calls the open round off, and goes on from a kept round's model."""
    with repeatable:
        job_actions.roll_back(aggregator, actor, name, number)
    return job_views.show_job(aggregator, name, limit=0)


@router.post("/jobs/{name}/{action}")
def steer_job(
    aggregator: Service, actor: Acting, name: Name, action: Literal["pause", "resume", "cancel"]
) -> JobView:
    with repeatable:
        job_actions.STEERING[action](aggregator, actor, name)
    return job_views.show_job(aggregator, name, limit=0)


class _Binary(Response):
    media_type = "application/octet-stream"


class _Csv(Response):
    media_type = "text/csv"


@router.get("/jobs/{name}/model", response_class=_Binary)
async def export_model(
    aggregator: Service, name: Name, number: KeptOrLatest = None, trainable: bool = False
) -> Response:
    """A safetensors file that loads with `load_state_dict`. `trainable` leaves frozen tensors out.

    The answer is 423 while a device is uploading those, and 409 while none can.
    """
    give_up = time.monotonic() + HOLD_SECONDS
    export = partial(model_files.export_file, aggregator, name, number, trainable=trainable)
    while True:
        try:
            file = await run_in_threadpool(export)
        except (ArrivingError, NoSenderError):
            if time.monotonic() >= give_up or aggregator.stopping:
                raise
            await asyncio.sleep(POLL_SECONDS)
        else:
            headers = {"Content-Length": str(file.length)}
            return StreamingResponse(file.stream(), 200, headers, _Binary.media_type)


@router.get("/jobs/{name}/history")
def show_history(aggregator: Service, name: Name, window: Paging) -> Page[RoundFigures]:
    return job_views.history(aggregator, name, window)


@router.get("/jobs/{name}/history.csv", response_class=_Csv)
def export_history(aggregator: Service, name: Name) -> Response:
    return _Csv(job_views.history_csv(aggregator, name))


@router.get("/jobs/{name}/rounds/{number}", dependencies=TAGGED)
def show_round(aggregator: Service, name: Name, number: RoundNumber, window: Paging) -> RoundDetail:
    """`offset` and `limit` page through its assignments."""
    return round_views.show_round(aggregator, name, number, window)


@router.post("/jobs/{name}/rounds/{number}/close")
def close_round(aggregator: Service, actor: Acting, name: Name, number: RoundNumber) -> RoundDetail:
    """Makes the next model from the updates that are in, whatever the quorum."""
    with repeatable:
        job_actions.close_round(aggregator, actor, name, number)
    return round_views.show_round(aggregator, name, number, Window())


@router.post("/jobs/{name}/rounds/{number}/extend")
def extend_round(
    aggregator: Service, actor: Acting, name: Name, number: RoundNumber, extension: Extension
) -> RoundDetail:
    with repeatable:
        job_actions.extend_round(aggregator, actor, name, number, extension.by)
    return round_views.show_round(aggregator, name, number, Window())
