"""A key holder reads a frozen set, and answers with the sum of its masks."""

from fastapi import APIRouter, Request

from emberfl_aggregator.service.rounds import unmasking
from emberfl_aggregator.web import workers
from emberfl_aggregator.web.callers import CallingDevice, Service
from emberfl_shared.fields import Count, Name
from emberfl_shared.wire.masking import Answer, FrozenSet

router = APIRouter(prefix="/device/sets/{name}", tags=["device"])


@router.get("")
async def get_frozen_set(aggregator: Service, holder: CallingDevice, name: Name) -> FrozenSet:
    """One that the holder's orders name. It is gone once answered, or if its round was dropped."""
    return await workers.results.run(unmasking.read_set, aggregator, holder, name)


@router.put("/parts/{number}", status_code=204)
async def put_answer_part(
    request: Request, aggregator: Service, holder: CallingDevice, name: Name, number: Count
) -> None:
    part = await request.body()
    await workers.results.run(unmasking.accept_part, aggregator, holder, name, number, part)


@router.put("/answer", status_code=204)
async def put_answer(
    aggregator: Service, holder: CallingDevice, name: Name, answer: Answer
) -> None:
    await workers.results.run(unmasking.accept_answer, aggregator, holder, name, answer)
