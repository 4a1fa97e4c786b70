"""Dependencies that tell who is looking, and what they sent."""

from typing import Annotated
from urllib.parse import parse_qsl

from fastapi import Depends, Request
from starlette.datastructures import ImmutableMultiDict

from emberfl_aggregator.api import callers
from emberfl_aggregator.service import sessions
from emberfl_aggregator.service.credentials import Caller
from emberfl_aggregator.service.refusals import ForbiddenError

COOKIE = "__Host-emberfl"  # With this prefix, no neighbouring domain can set it.

Fields = ImmutableMultiDict[str, str]


async def same_origin(request: Request) -> None:
    """SameSite alone would let in another port of this host, or a neighbouring domain."""
    headers = request.headers
    if site := headers.get("sec-fetch-site"):
        ours = site == "same-origin"
    else:
        ours = headers.get("origin") == f"https://{headers.get('host')}"
    if not ours:
        raise ForbiddenError("that request did not come from one of the dashboard's own pages")


def viewer(request: Request, aggregator: callers.Service) -> Caller:
    caller = sessions.identify(aggregator, request.cookies.get(COOKIE, ""))
    request.state.viewer = caller
    return caller


async def _operator(
    _origin: Annotated[None, Depends(same_origin)], caller: Annotated[Caller, Depends(viewer)]
) -> str:
    return await callers.operator(caller)


async def _form(request: Request) -> Fields:
    """Without the fields that were left empty."""
    pairs = parse_qsl((await request.body()).decode(errors="replace"))
    return Fields([(name, value.strip()) for name, value in pairs if value.strip()])


Operator = Annotated[str, Depends(_operator)]
Form = Annotated[Fields, Depends(_form)]
