"""Requests to an aggregator, and its refusals as exceptions."""

import os
import re
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import httpx
from pydantic import BaseModel, TypeAdapter, ValidationError

from emberfl_cli.exits import Exit
from emberfl_shared.errors import EmberError
from emberfl_shared.views import MAX_PAGE, Page
from emberfl_shared.wire.protocol import Problem
from emberfl_shared.wire.proxies import Transport
from emberfl_shared.wire.trust import PROFILE_FILE, Profile, default_state_folder

T = TypeVar("T")
ConnectionT = TypeVar("ConnectionT", bound="Connection")

_EXITS = {401: Exit.NOT_ALLOWED, 403: Exit.NOT_ALLOWED, 404: Exit.NOT_FOUND}

OWN_CA_WARNING = (
    "Your browser will warn that the connection is not private, as it does not know this "
    "aggregator's own CA. On this machine it is safe to go on; from another, see docs/dashboard.md."
)


class UnreachableError(EmberError):
    """The aggregator did not answer, or its store is failing. A later call may succeed."""

    exit_code = Exit.UNREACHABLE


class RefusedError(EmberError):
    """The aggregator turned the request down, with this HTTP `status`."""

    def __init__(self, detail: str, status: int) -> None:
        super().__init__(detail)
        self.status = status
        self.exit_code = _EXITS.get(status, Exit.FAILED)


class Connection:
    def __init__(self, profile: Profile, *, use_proxies: bool = True, timeout: float = 300) -> None:
        self.profile = profile
        self._http = httpx.Client(
            base_url=f"{profile.url.rstrip('/')}/v1",
            transport=Transport(profile.url, profile.ssl_context(), direct=not use_proxies),
            headers={"authorization": f"Bearer {profile.token}"},
            timeout=httpx.Timeout(timeout, connect=min(timeout, 10)),
        )

    @classmethod
    def from_profile(
        cls: type[ConnectionT],
        path: Path | None = None,
        *,
        use_proxies: bool = True,
        timeout: float = 300,
    ) -> ConnectionT:
        """By default $EMBERFL_PROFILE, or else the aggregator on this machine."""
        path = Path(path or os.environ.get("EMBERFL_PROFILE") or default_state_folder())
        path = path / PROFILE_FILE if path.is_dir() or path == default_state_folder() else path
        try:
            profile = Profile.model_validate_json(path.read_bytes())
            return cls(profile, use_proxies=use_proxies, timeout=timeout)
        except FileNotFoundError:
            raise EmberError(
                f"there is no profile at {path}; start `emberfl serve`, or point "
                f"EMBERFL_PROFILE at the {PROFILE_FILE} in its state folder"
            ) from None
        except ValidationError:
            raise EmberError(f"{path} is not an aggregator's {PROFILE_FILE}") from None
        except (httpx.InvalidURL, ssl.SSLError, TypeError, ValueError) as error:
            raise EmberError(f"cannot connect as {path} says: {error}") from None

    def __enter__(self: ConnectionT) -> ConnectionT:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def _all(self, kind: type[Page[T]], path: str, **query: Any) -> list[T]:
        items: list[T] = []
        offset: int | None = 0
        while offset is not None:
            page = self._call(kind, "GET", path, offset=offset, limit=MAX_PAGE, **query)
            items, offset = items + page.items, page.next
        return items

    def _call(
        self,
        answer: type[T],
        method: str,
        path: str,
        body: BaseModel | None = None,
        headers: Mapping[str, str] = {},
        **query: Any,
    ) -> T:
        # An older aggregator would refuse a key that it does not know, even at its default.
        content = body and body.model_dump(mode="json", exclude_unset=True)
        with self._request(
            method, path, "application/json", query, json=content, headers=headers
        ) as reply:
            return self._parse(answer, reply.read())

    def _parse(self, kind: type[T], text: str | bytes) -> T:
        try:
            return TypeAdapter(kind).validate_json(text)
        except ValidationError:
            cause = "the answer is not an aggregator's, or is that of a newer emberfl than this one"
            raise self._unreachable(cause) from None

    @contextmanager
    def _request(
        self,
        method: str,
        path: str,
        media_type: str | None = None,  # of the answer; None is one with no body
        query: Mapping[str, Any] = {},
        **options: Any,
    ) -> Iterator[httpx.Response]:
        options["params"] = {key: value for key, value in query.items() if value is not None}
        try:
            with self._http.stream(method, path, **options) as reply:
                if not reply.is_success:
                    raise self._refusal(reply)
                found = reply.headers.get("content-type", "").partition(";")[0]
                # Such as a proxy's login page, which must not be saved as a model.
                if not (found == media_type if media_type else reply.status_code == 204):
                    raise self._unreachable("the answer is not an aggregator's")
                yield reply
        except httpx.HTTPError as error:
            raise self._unreachable(str(error) or type(error).__name__) from None

    def _refusal(self, reply: httpx.Response) -> EmberError:
        try:
            detail = Problem.model_validate_json(reply.read()).detail
        except ValidationError:
            return self._unreachable(f"HTTP {reply.status_code} {reply.reason_phrase}")
        if reply.is_server_error:
            return self._unreachable(detail)
        return RefusedError(detail, reply.status_code)

    def _unreachable(self, cause: str) -> UnreachableError:
        address = httpx.URL(self.profile.url).copy_with(userinfo=b"")
        return UnreachableError(f"cannot use the aggregator at {address}: {cause}")


def route(*segments: str | int) -> str:
    """A path in which each name stays one segment. No other text can name anything."""
    for segment in (segment for segment in segments if isinstance(segment, str)):
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", segment):
            raise RefusedError(f"nothing is named {segment[:100]!r}", 404)
    return "".join(f"/{segment}" for segment in segments)
