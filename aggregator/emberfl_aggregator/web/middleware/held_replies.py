"""Lets a route return before its reply is known.

A request that waits within a route keeps every layer above it alive, with its parsed body: some
40 KiB, and hundreds of objects for the garbage collector to walk. One that waits here keeps little.
"""

from collections.abc import Awaitable
from typing import cast

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from emberfl_aggregator.web import problems
from emberfl_shared.errors import EmberError

_KEY = "emberfl.held_reply"


class HeldReply(Response):
    def __init__(self, content: Awaitable[bytes]) -> None:
        """`content` gives JSON."""
        super().__init__()
        self._content = content

    async def __call__(self, scope: Scope, _receive: Receive, _send: Send) -> None:
        scope[_KEY] = self._content


class HeldReplies:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (content := await self._route(scope, receive, send)) is None:
            return
        try:
            reply = Response(await content, media_type="application/json")
        except (EmberError, OSError, *problems.DATABASE_AWAY) as error:
            reply = problems.response_to(error)
        await reply(scope, receive, send)

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[bytes] | None:
        kept = {*scope, "route"}  # The metrics want that one.
        await self._app(scope, receive, send)
        if content := scope.get(_KEY):
            for left_by_inner_layers in scope.keys() - kept:
                del scope[left_by_inner_layers]
        return cast(Awaitable[bytes] | None, content)
