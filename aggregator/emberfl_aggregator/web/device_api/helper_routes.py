"""Split training: a device hands an assignment to its helper, which then makes the usual calls."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse

from emberfl_aggregator.service.devices import handovers
from emberfl_aggregator.service.transfers import downloads
from emberfl_aggregator.service.transfers.uploads import Upload
from emberfl_aggregator.web import workers
from emberfl_aggregator.web.callers import CallingDevice, Service
from emberfl_aggregator.web.device_api.download_routes import ByteRange, send
from emberfl_shared.fields import Count, Name, Sha256
from emberfl_shared.wire.job_updates import JobUpdates
from emberfl_shared.wire.split import Handover

router = APIRouter(prefix="/device", tags=["device"])


@router.put("/assignments/{assignment}/handover", status_code=204)
async def put_handover(
    aggregator: Service, device: CallingDevice, assignment: Name, handover: Handover
) -> None:
    """If the helper that the device has named cannot take it, the attempt ends with the cause."""
    await workers.brief.run(handovers.hand_over, aggregator, device, assignment, handover)


@router.get("/assignments/{assignment}/parcels/{sha256}")
async def download_parcel(
    aggregator: Service,
    helper: CallingDevice,
    assignment: Name,
    sha256: Sha256,
    byte_range: ByteRange = "",
) -> StreamingResponse:
    """409 means that it has yet to be uploaded, and that the assignment has gone back for that."""
    upload = Upload(helper, assignment, sha256)
    stored = await workers.brief.run(handovers.parcel, aggregator, upload)
    return send(stored, byte_range, partial(downloads.count_sent, aggregator, assignment))


@router.get("/helped/{device}/jobs/{job}/updates")
async def get_helped_updates(
    aggregator: Service,
    helper: CallingDevice,
    device: Name,
    job: Name,
    number: Annotated[Count | None, Query(alias="round")] = None,
) -> JobUpdates:
    """What has become of the updates of a device that has named the caller as its helper."""
    return await workers.brief.run(handovers.updates_of, aggregator, helper, device, job, number)
