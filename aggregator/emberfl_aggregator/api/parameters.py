"""Parameters that several routes share."""

from typing import Annotated

from fastapi import Depends, Path, Query

from emberfl_aggregator.service.paging import Window
from emberfl_shared.views import MAX_PAGE

Offset = Annotated[int, Query(ge=0, le=10**9)]
Limit = Annotated[int, Query(ge=0, le=MAX_PAGE)]
RoundNumber = Annotated[int, Path(ge=0, le=10**9)]


async def _window(offset: Offset = 0, limit: Limit = 100) -> Window:
    return Window(offset, limit)


Paging = Annotated[Window, Depends(_window)]
