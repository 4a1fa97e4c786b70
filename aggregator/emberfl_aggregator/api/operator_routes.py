"""The calls that an operator makes."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from emberfl_aggregator.api.callers import Service, require_operator
from emberfl_aggregator.decisions.planning.advice import advise
from emberfl_aggregator.service import credentials, fleet, job_views, jobs, promotions, weights
from emberfl_shared.fields import Name, Sha256
from emberfl_shared.job_spec import JobChange, JobSpec
from emberfl_shared.plan_views import PlanRequest, PlanView
from emberfl_shared.tensors import to_safetensors
from emberfl_shared.views import (
    DeviceView,
    JobSummary,
    JobView,
    PromotionView,
    TokenRequest,
    TokenView,
)

RoundNumber = Annotated[int, Query(ge=0, le=10**9)]
KeptRound = Annotated[int | None, Query(alias="round", ge=0, le=10**9)]

router = APIRouter(dependencies=[Depends(require_operator)], tags=["operator"])


@router.post("/tokens", status_code=201)
def create_join_token(aggregator: Service, request: TokenRequest) -> TokenView:
    return credentials.create_join_token(aggregator, request)


@router.get("/devices")
def list_devices(aggregator: Service) -> list[DeviceView]:
    return fleet.list_devices(aggregator)


@router.post("/devices/{name}/revoke", status_code=204)
def revoke_device(aggregator: Service, name: Name) -> None:
    fleet.revoke(aggregator, name)


@router.post("/devices/{name}/quarantine", status_code=204)
def quarantine_device(aggregator: Service, name: Name) -> None:
    fleet.set_quarantine(aggregator, name, quarantined=True)


@router.post("/devices/{name}/release", status_code=204)
def release_device(aggregator: Service, name: Name) -> None:
    fleet.set_quarantine(aggregator, name, quarantined=False)


@router.post("/plan")
def plan(request: PlanRequest) -> PlanView:
    """What `emberfl plan` prints. It changes nothing."""
    return advise(request)


@router.put("/weights/{sha256}", status_code=204)
async def upload_weights(request: Request, aggregator: Service, sha256: Sha256) -> None:
    """A safetensors file, which a job then names as `initial_weights = "sha256:HASH"`."""
    await run_in_threadpool(weights.receive, aggregator, sha256, await request.body())


@router.post("/jobs", status_code=201)
def submit_job(aggregator: Service, spec: JobSpec, response: Response) -> JobView:
    """Answers 200 if the same job had been submitted before."""
    if not jobs.submit(aggregator, spec):
        response.status_code = 200
    return job_views.show_job(aggregator, spec.name)


@router.get("/jobs")
def list_jobs(aggregator: Service) -> list[JobSummary]:
    return job_views.list_jobs(aggregator)


@router.get("/jobs/{name}")
def show_job(aggregator: Service, name: Name, after: RoundNumber = 0) -> JobView:
    return job_views.show_job(aggregator, name, after)


@router.patch("/jobs/{name}")
def update_job(aggregator: Service, name: Name, change: JobChange) -> JobView:
    jobs.update(aggregator, name, change)
    return job_views.show_job(aggregator, name)


@router.post("/jobs/{name}/pause")
def pause_job(aggregator: Service, name: Name) -> JobView:
    jobs.pause(aggregator, name)
    return job_views.show_job(aggregator, name)


@router.post("/jobs/{name}/resume")
def resume_job(aggregator: Service, name: Name) -> JobView:
    jobs.resume(aggregator, name)
    return job_views.show_job(aggregator, name)


@router.post("/jobs/{name}/cancel")
def cancel_job(aggregator: Service, name: Name) -> JobView:
    jobs.cancel(aggregator, name)
    return job_views.show_job(aggregator, name)


@router.post("/jobs/{name}/promote")
def promote_model(aggregator: Service, name: Name, number: KeptRound = None) -> PromotionView:
    """Has every device that offers the job's task fetch this model, now or when it is back."""
    return promotions.promote(aggregator, name, number)


@router.get("/jobs/{name}/model")
def export_model(aggregator: Service, name: Name, number: KeptRound = None) -> Response:
    """A safetensors file that loads with `load_state_dict`."""
    content = to_safetensors(weights.export(aggregator, name, number))
    return Response(content, media_type="application/octet-stream")
