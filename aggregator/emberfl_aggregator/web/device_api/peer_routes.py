"""The calls of an aggregator that has dialled this one as its peer."""

from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response

from emberfl_aggregator.service.peers import exchange
from emberfl_aggregator.web import workers
from emberfl_aggregator.web.callers import CallingDevice, Service
from emberfl_shared.fields import Count, Name, Sha256
from emberfl_shared.wire.peers import HOLD_SECONDS, News, Part

router = APIRouter(prefix="/device/peer", tags=["device"])
_PART = "/jobs/{job}/models/{sha256}/parts/{number}"


async def _part(job: Name, sha256: Sha256, number: Count) -> Part:
    return Part(job=job, sha256=sha256, number=number)


NamedPart = Annotated[Part, Depends(_part)]


@router.post("/news", response_model_exclude_defaults=True)
async def swap_news(aggregator: Service, peer: CallingDevice, message: News) -> News:
    """Held while the answer is the one that the caller has heard."""
    with aggregator.wakeups.listen(peer) as woken:
        await workers.brief.run(exchange.hear, aggregator, peer, message)
        news = await workers.brief.run(exchange.tell, aggregator, peer)
        if news.sha256 != message.heard or aggregator.stopping:
            return news
        await woken.wait(min(aggregator.heartbeats.heartbeat, HOLD_SECONDS))
    return await workers.brief.run(exchange.tell, aggregator, peer)


@router.get(_PART)
async def get_peer_part(aggregator: Service, peer: CallingDevice, part: NamedPart) -> Response:
    """Of a model that the news offered."""
    content = await workers.models.run(exchange.read_part, aggregator, peer, part)
    return Response(content, media_type="application/octet-stream")


@router.put(_PART, status_code=204)
async def put_peer_part(
    request: Request, aggregator: Service, peer: CallingDevice, part: NamedPart
) -> None:
    """One that the news wanted."""
    await workers.results.run(exchange.accept_part, aggregator, peer, part, await request.body())
