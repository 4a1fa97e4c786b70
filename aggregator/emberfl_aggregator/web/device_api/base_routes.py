"""A job's frozen tensors. docs/pretrained-models.md says when they travel."""

from fastapi import APIRouter

from emberfl_aggregator.service.devices import base_transfers
from emberfl_aggregator.web import workers
from emberfl_aggregator.web.callers import CallingDevice, Service
from emberfl_shared.fields import Name, Sha256
from emberfl_shared.wire.protocol import Assignment

router = APIRouter(prefix="/device", tags=["device"])


@router.put("/assignments/{assignment}/base", status_code=204)
async def hand_in_base(aggregator: Service, device: CallingDevice, assignment: Name) -> None:
    """The frozen tensors that `send_base` asked for have been uploaded, as a safetensors file."""
    await workers.results.run(base_transfers.accept, aggregator, device, assignment)


@router.delete("/assignments/{assignment}/base", status_code=204)
async def decline_base(aggregator: Service, device: CallingDevice, assignment: Name) -> None:
    """The device cannot send them, so another is asked."""
    await workers.brief.run(base_transfers.decline, aggregator, device, assignment)


@router.get("/bases/{sha256}/assignment", response_model_exclude_defaults=True)
async def describe_base(aggregator: Service, device: CallingDevice, sha256: Sha256) -> Assignment:
    """With it a device can try to build these frozen tensors itself."""
    return await workers.brief.run(base_transfers.how_to_build, aggregator, device, sha256)
