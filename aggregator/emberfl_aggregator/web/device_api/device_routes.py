"""The calls that an agent makes, apart from check-ins and transfers."""

from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import PlainTextResponse

from emberfl_aggregator.service.devices import code_offers, enrolment, sites
from emberfl_aggregator.service.models import job_updates
from emberfl_aggregator.service.refusals import NotFoundError
from emberfl_aggregator.service.rounds import deliveries
from emberfl_aggregator.web import workers
from emberfl_aggregator.web.callers import CallingDevice, Service
from emberfl_shared.fields import Count, Name
from emberfl_shared.wire.job_updates import JobUpdates
from emberfl_shared.wire.protocol import (
    CheckpointNote,
    Enrolment,
    Failure,
    Plan,
    ProgressNote,
    Result,
    TrialVerdict,
)
from emberfl_shared.wire.sites import Briefing, SiteNews, SiteReport

router = APIRouter(tags=["device"])


@router.get("/enrolment/ca", response_class=PlainTextResponse)
async def certificate_authority(aggregator: Service) -> str:
    """The CA that a join token pins, to be checked against its hash before any secret is sent."""
    if aggregator.trust.ca is None:
        raise NotFoundError("this aggregator's certificate comes from a public authority")
    return aggregator.trust.ca


@router.post("/enrolment", status_code=204)
async def enrol(aggregator: Service, message: Enrolment) -> None:
    await workers.brief.run(enrolment.enrol, aggregator, message)


@router.put("/device/assignments/{assignment}/checkpoint")
async def put_checkpoint(
    aggregator: Service, device: CallingDevice, assignment: Name, note: CheckpointNote
) -> Plan:
    return await workers.checkpoints.run(
        deliveries.accept_checkpoint, aggregator, device, assignment, note
    )


@router.put("/device/assignments/{assignment}/progress")
async def put_progress(
    aggregator: Service, device: CallingDevice, assignment: Name, note: ProgressNote
) -> Plan:
    return await workers.brief.run(deliveries.accept_progress, aggregator, device, assignment, note)


@router.put("/device/assignments/{assignment}/result", status_code=204)
async def put_result(
    aggregator: Service, device: CallingDevice, assignment: Name, result: Result
) -> None:
    await workers.results.run(deliveries.accept_result, aggregator, device, assignment, result)


@router.put("/device/assignments/{assignment}/failure", status_code=204)
async def put_failure(
    aggregator: Service, device: CallingDevice, assignment: Name, failure: Failure
) -> None:
    await workers.brief.run(deliveries.accept_failure, aggregator, device, assignment, failure)


@router.get("/device/jobs/{job}/updates")
async def get_job_updates(
    aggregator: Service,
    device: CallingDevice,
    job: Name,
    number: Annotated[Count | None, Query(alias="round")] = None,
) -> JobUpdates:
    """What has become of this device's updates in a job, which may be gone."""
    return await workers.brief.run(job_updates.read, aggregator, device, job, number)


@router.post("/device/site")
async def report_site(aggregator: Service, device: CallingDevice, report: SiteReport) -> SiteNews:
    """A site says how its devices are, and learns what has become of its jobs and models."""
    return await workers.brief.run(sites.hear, aggregator, device, report)


@router.get("/device/assignments/{assignment}/briefing")
async def get_briefing(
    aggregator: Service, device: CallingDevice, assignment: Name, layout: bool = False
) -> Briefing:
    """For a site, which runs the assignment among its own devices."""
    return await workers.brief.run(sites.brief, aggregator, device, assignment, layout)


@router.put("/device/trial", status_code=204)
async def report_trial(aggregator: Service, device: CallingDevice, verdict: TrialVerdict) -> None:
    """How the code that the orders offered has fared."""
    await workers.brief.run(code_offers.hear_verdict, aggregator, device, verdict)
