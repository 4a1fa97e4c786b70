"""HTTPS to the aggregator, over a network that fails and through proxies that lie."""

import asyncio
import logging
import random
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Protocol, TypeVar

import httpx
import tenacity
from pydantic import ValidationError

from emberfl_shared.errors import EmberError
from emberfl_shared.fields import Message
from emberfl_shared.settings_file import explain
from emberfl_shared.wire.protocol import PROBLEM_CONTENT_TYPE, Problem
from emberfl_shared.wire.proxies import AsyncTransport
from emberfl_shared.wire.trust import Trust

log = logging.getLogger(__name__)

T = TypeVar("T")
MessageT = TypeVar("MessageT", bound=Message)

CONNECT_SECONDS = 15.0
PATIENCE_SECONDS = 90.0  # for the next byte; a transfer as a whole may take any time
LONGEST_BACKOFF = 60.0
# For a data cap: headers and acknowledgements around a call, and TLS, TCP and IP around its bytes.
BYTES_A_CALL, FRAMING = 700, 1.06
_NOT_YET_VALID, _EXPIRED = 9, 10  # OpenSSL's X509_V_ERR_CERT_* codes


class UnreachableError(Exception):
    """No answer came from the aggregator itself, so the same call is worth making again."""

    retry_after = 0.0  # seconds, if the aggregator has asked for them


class RefusedError(Exception):
    def __init__(self, status: int, detail: str) -> None:
        super().__init__(detail)
        self.status, self.detail = status, detail


class StreamedBody(Protocol):
    def __len__(self) -> int: ...

    def __aiter__(self) -> AsyncIterator[bytes]: ...


class Link:
    def __init__(self, trust: Trust, addresses: list[str], credential: str | None) -> None:
        self.addresses = addresses  # The first is the one in use.
        self.on_bytes: Callable[[int], None] = lambda _: None
        self._tls, self._credential = trust.ssl_context(), credential
        self._clients: dict[str, httpx.AsyncClient] = {}  # Each address may have its own proxy.
        self._troubles: set[str] = set()
        self._restored = asyncio.Event()

    async def __aenter__(self) -> "Link":
        return self

    async def __aexit__(self, *_: object) -> None:
        for client in list(self._clients.values()):
            await client.aclose()

    @property
    def in_trouble(self) -> bool:
        return bool(self._troubles)

    @property
    def trouble(self) -> str | None:
        return "; ".join(sorted(self._troubles)) or None

    def count(self, payload: int) -> None:
        self.on_bytes(round(payload * FRAMING))

    def learn(self, addresses: list[str]) -> None:
        self.addresses = list(dict.fromkeys([self.addresses[0], *addresses]))

    async def persist(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Try for ever. Full jitter keeps a fleet from coming back all at once."""
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(UnreachableError),
            wait=backoff,
            before_sleep=self._note_trouble,
            sleep=self._sleep,
        )

        async def call() -> T:
            return await attempt()

        return await retrying(call)

    def mark_restored(self) -> None:
        """A check-in got through, so other calls need not sit out their back-off."""
        if self._troubles:
            log.info("reached the aggregator at %s", self.addresses[0])
            self._troubles.clear()
            self._restored.set()
            self._restored = asyncio.Event()

    async def tell(self, method: str, path: str, message: Message) -> None:
        async with self.request(method, path, message, expect=(204,)) as reply:
            await reply.aread()

    async def ask(
        self,
        method: str,
        path: str,
        message: Message | None,
        answer: type[MessageT],
        patience: float = PATIENCE_SECONDS,
    ) -> MessageT:
        async with self.request(method, path, message, expect=(200,), patience=patience) as reply:
            try:
                self.count(len(await reply.aread()))
                return answer.model_validate_json(reply.content)
            except ValidationError as error:
                raise _unreadable(reply, answer, error) from None

    @asynccontextmanager
    async def request(
        self,
        method: str,
        path: str,
        body: Message | bytes | StreamedBody | None = None,
        headers: Mapping[str, str] | None = None,
        *,
        expect: tuple[int, ...],
        patience: float = PATIENCE_SECONDS,
    ) -> AsyncIterator[httpx.Response]:
        address, client = self.addresses[0], None
        if isinstance(body, Message):
            headers = {"content-type": "application/json"}
            body = body.model_dump_json(exclude_defaults=True).encode()
        elif body:  # Or httpx would send a streamed one in chunks.
            headers = {**(headers or {}), "content-length": str(len(body))}
        sent = BYTES_A_CALL + len(body or b"")
        try:
            client = self._client_for(address)
            async with client.stream(
                method,
                f"{address}/v1{path}",
                content=body,
                headers=headers,
                timeout=httpx.Timeout(patience, connect=CONNECT_SECONDS),
            ) as reply:
                self.count(sent)
                if reply.status_code not in expect:
                    raise await _unexpected(reply)
                yield reply
        except (httpx.HTTPError, ssl.SSLError, UnreachableError) as error:
            if isinstance(error, httpx.ReadTimeout | httpx.WriteTimeout | httpx.WriteError):
                self.count(sent)
            if self.addresses[0] == address:
                self.addresses = [*self.addresses[1:], address]
            silenced = isinstance(error, httpx.ReadTimeout | httpx.WriteTimeout)
            if silenced and client is self._clients.get(address):
                # What silenced one connection has most likely silenced all. Closing them spares
                # a transfer its own, longer wait, and later calls a dead idle connection each.
                await self._clients.pop(address).aclose()
            if isinstance(error, UnreachableError):
                raise
            raise UnreachableError(_cause(error)) from error

    def _client_for(self, address: str) -> httpx.AsyncClient:
        if address not in self._clients:
            try:
                client = httpx.AsyncClient(transport=AsyncTransport(address, self._tls))
            except EmberError as error:  # Another address may need no proxy.
                raise UnreachableError(str(error)) from None
            # An idle device pays for every header, and httpx would inflate a reply without limit.
            credential = self._credential
            client.headers = {"authorization": f"Bearer {credential}"} if credential else {}
            self._clients[address] = client
        return self._clients[address]

    def _note_trouble(self, attempt: tenacity.RetryCallState) -> None:
        trouble = str(attempt.outcome and attempt.outcome.exception())
        if trouble not in self._troubles:
            log.warning("cannot reach the aggregator, and will keep trying: %s", trouble)
        self._troubles.add(trouble)

    async def _sleep(self, seconds: float) -> None:
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._restored.wait(), seconds)


def backoff(attempt: tenacity.RetryCallState) -> float:
    """A wait that the aggregator asks for is spread over as long again."""
    asked = getattr(attempt.outcome and attempt.outcome.exception(), "retry_after", 0)
    jittered = tenacity.wait_random_exponential(multiplier=0.25, max=LONGEST_BACKOFF)(attempt)
    return max(jittered, min(asked, LONGEST_BACKOFF) * random.uniform(1, 2))


async def _unexpected(reply: httpx.Response) -> Exception:
    """Only the aggregator's own refusals are final. A proxy's say nothing about the request."""
    if reply.headers.get("content-type") == PROBLEM_CONTENT_TYPE:
        with suppress(ValidationError):
            detail = Problem.model_validate_json(await reply.aread()).detail
            final = reply.is_client_error and reply.status_code not in (400, 408, 429)
            if final:
                return RefusedError(reply.status_code, detail)
            busy, wait = UnreachableError(detail), reply.headers.get("retry-after", "")
            busy.retry_after = float(wait) if wait.isascii() and wait.isdecimal() else 0
            return busy
    if reply.status_code == 413:
        return RefusedError(413, "a proxy limits the size of a request")
    return _foreign(reply)


def _unreadable(
    reply: httpx.Response, answer: type[Message], error: ValidationError
) -> UnreachableError:
    """JSON with keys that were expected is the aggregator's own."""
    with suppress(ValueError, TypeError, RecursionError):
        if answer.model_fields.keys() & reply.json():
            cause = explain(error.errors())
            return UnreachableError(f"its answer is not understood ({cause}); upgrade this agent")
    return _foreign(reply)


def _foreign(reply: httpx.Response) -> UnreachableError:
    kind = reply.headers.get("content-type", "no content")
    return UnreachableError(f"a proxy or login page answered instead ({reply.status_code}, {kind})")


def _cause(error: BaseException) -> str:
    inner: BaseException | None = error
    while inner is not None:
        if getattr(inner, "verify_code", None) in (_NOT_YET_VALID, _EXPIRED):
            return f"{error}; this device's clock is the likely cause, so check its date"
        inner = inner.__cause__ or inner.__context__
    return str(error) or type(error).__name__
