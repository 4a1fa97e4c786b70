"""Refuses what is too large, too frequent or too slow, and sheds load. docs/scaling.md lists it."""

import math
import time
from collections import Counter

import anyio.to_thread
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from emberfl_aggregator import connections
from emberfl_aggregator.api import problems
from emberfl_shared.layout import MAX_MODEL_BYTES

MAX_BODY_BYTES = 8 << 20
MAX_OPEN_BODY_BYTES = 16 << 10  # from callers with no token
WINDOW_SECONDS, REQUESTS_A_WINDOW = 10, 5000  # for one credential, or else one address
LONGEST_QUEUE = 400  # of requests that wait for a thread


class Limits:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._window_ends = 0.0
        self._requests: Counter[int] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        limit = _body_limit(scope["path"]) if "authorization" in headers else MAX_OPEN_BODY_BYTES
        app: ASGIApp = RequestBodyLimitMiddleware(self._app, limit)  # for an undeclared length
        if int(headers.get("content-length", 0)) > limit:
            app = problems.problem(413, f"the body of this request is at most {limit:,} bytes")
        elif scope["path"] in ("/v1/health", "/v1/ready"):
            pass  # A balancer would move a busy replica's devices onto the others.
        elif wait := self._wait_for(headers.get("authorization") or (scope["client"] or "?")[0]):
            rate = f"a caller may make {REQUESTS_A_WINDOW:,} requests in {WINDOW_SECONDS} s"
            app = problems.problem(429, rate, {"Retry-After": str(wait)})
        elif _is_overloaded():
            app = problems.problem(503, "the aggregator is overloaded")
        await app(scope, _impatient(receive), send)

    def _wait_for(self, caller: str) -> int:
        now = time.monotonic()
        if now >= self._window_ends:
            self._window_ends, self._requests = now + WINDOW_SECONDS, Counter()
        self._requests[key := hash(caller)] += 1
        return math.ceil(self._window_ends - now) if self._requests[key] > REQUESTS_A_WINDOW else 0


def _body_limit(path: str) -> int:
    if path.startswith("/v1/weights/"):
        return MAX_MODEL_BYTES  # Read only after the operator's token has been checked.
    is_open = path == "/v1/enrolment" or not path.startswith("/v1/")
    return MAX_OPEN_BODY_BYTES if is_open else MAX_BODY_BYTES


def _is_overloaded() -> bool:
    threads = anyio.to_thread.current_default_thread_limiter()
    return not threads.available_tokens and threads.statistics().tasks_waiting >= LONGEST_QUEUE


def _impatient(receive: Receive) -> Receive:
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
