"""Parameters that several routes share."""

import re
from contextlib import suppress
from typing import Annotated

from fastapi import Depends, Header, Path, Query, Response

from emberfl_aggregator.decisions.program import STATISTICS_ROUND
from emberfl_aggregator.service import events
from emberfl_aggregator.service.actions import Actor
from emberfl_aggregator.service.paging import Window
from emberfl_aggregator.service.refusals import StaleError, UnchangedError
from emberfl_aggregator.web.callers import Operator, Service
from emberfl_shared.views import MAX_PAGE

Offset = Annotated[int, Query(ge=0, le=10**9)]
Limit = Annotated[int, Query(ge=0, le=MAX_PAGE)]
RoundNumber = Annotated[int, Path(ge=STATISTICS_ROUND, le=10**9)]


async def _window(offset: Offset = 0, limit: Limit = 100) -> Window:
    return Window(offset, limit)


Paging = Annotated[Window, Depends(_window)]


async def acting(
    name: Operator,
    if_match: Annotated[str, Header(description="The `ETag` of what the caller saw")] = "*",
) -> Actor:
    if if_match == "*":
        return Actor(name)
    # A proxy that compresses makes a tag weak, and a shell eats its quotes.
    if tag := re.fullmatch(r'(?:W/)?"?([0-9]{1,18})"?', if_match):
        return Actor(name, int(tag[1]))
    raise StaleError('If-Match takes one ETag of this aggregator, such as "412"')


def _tag(aggregator: Service, response: Response) -> None:
    """Before the view is read, so that the view shows all that the tag stands for."""
    response.headers["etag"] = f'"{events.latest_id(aggregator)}"'


Acting = Annotated[Actor, Depends(acting)]
TAGGED = [Depends(_tag)]
repeatable = suppress(UnchangedError)  # A repeat is answered as the first was.
