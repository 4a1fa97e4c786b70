"""Refuses what is too large, too frequent or too slow, and sheds load. docs/scaling.md lists it."""

import math
import time
from collections import Counter

import anyio.to_thread
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from emberfl_aggregator.service.refusals import ForbiddenError, UnauthenticatedError
from emberfl_aggregator.web import connections, problems
from emberfl_aggregator.web.callers import TokenCheck
from emberfl_shared.errors import EmberError
from emberfl_shared.wire.layout import MAX_MODEL_BYTES

MAX_BODY_BYTES = 8 << 20
MAX_OPEN_BODY_BYTES = 16 << 10  # from callers with no token
WINDOW_SECONDS, REQUESTS_A_WINDOW = 10, 5000  # for one valid token, or else one address
LONGEST_QUEUE = 400  # of requests that wait for a thread
_PROBES = ("/v1/health", "/v1/ready")
_OPEN = (*_PROBES, "/v1/enrolment", "/v1/enrolment/ca")


class Limits:
    def __init__(self, app: ASGIApp, tokens: TokenCheck) -> None:
        self._app, self._tokens = app, tokens
        self._window_ends = 0.0
        self._requests: Counter[tuple[str, str]] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, headers = scope["path"], Headers(scope=scope)
        address, length = (scope["client"] or "?")[0], int(headers.get("content-length", 0))
        caller, limit, receive = (
            ("open", address),
            MAX_OPEN_BODY_BYTES,
            _with_stall_timeout(receive),
        )
        if path.startswith("/v1/") and path not in _OPEN:
            limit = MAX_MODEL_BYTES if path.startswith("/v1/weights/") else MAX_BODY_BYTES
            is_large = length > MAX_OPEN_BODY_BYTES or "transfer-encoding" in headers
            try:
                caller = ("token", await self._tokens.admit(scope, headers, is_large))
            except (UnauthenticatedError, ForbiddenError) as refusal:
                # Counted apart, so that they cost the others behind the same address nothing.
                caller, receive = ("refused", address), _refusing_body(refusal)
            except (EmberError, *problems.DATABASE_AWAY) as error:
                return await problems.response_to(error)(scope, receive, send)
        app: ASGIApp = RequestBodyLimitMiddleware(self._app, limit)  # for an undeclared length
        if length > limit:
            app = problems.problem(413, f"the body of this request is at most {limit:,} bytes")
        elif path in _PROBES:
            pass  # A balancer would move a busy replica's devices onto the others.
        elif wait := self._wait_for(caller):
            rate = f"a caller may make {REQUESTS_A_WINDOW:,} requests in {WINDOW_SECONDS} s"
            app = problems.problem(429, rate, {"Retry-After": str(wait)})
        elif _is_overloaded():
            app = problems.problem(503, "the aggregator is overloaded")
        return await app(scope, receive, send)

    def _wait_for(self, caller: tuple[str, str]) -> int:
        now = time.monotonic()
        if now >= self._window_ends:
            self._window_ends, self._requests = now + WINDOW_SECONDS, Counter()
        self._requests[caller] += 1
        is_over = self._requests[caller] > REQUESTS_A_WINDOW
        return math.ceil(self._window_ends - now) if is_over else 0


def _refusing_body(refusal: EmberError) -> Receive:
    """FastAPI would parse the body first, and only then ask who has sent it."""

    async def refuse() -> Message:
        raise HTTPException(problems.status_of(refusal), str(refusal))

    return refuse


def _is_overloaded() -> bool:
    threads = anyio.to_thread.current_default_thread_limiter()
    return not threads.available_tokens and threads.statistics().tasks_waiting >= LONGEST_QUEUE


def _with_stall_timeout(receive: Receive) -> Receive:
    """A body may take any time, as long as it keeps coming."""
    expecting = True

    async def receive_in_time() -> Message:
        nonlocal expecting
        try:
            with anyio.fail_after(connections.STALL_SECONDS if expecting else None):
                message = await receive()
        except TimeoutError:
            raise HTTPException(408, "the request stalled", {"Connection": "close"}) from None
        expecting = message.get("more_body", False)
        return message

    return receive_in_time
