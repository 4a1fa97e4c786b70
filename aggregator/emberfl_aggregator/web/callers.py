"""Who is calling: a first check of the token, and the routes' dependencies."""

from collections.abc import Sequence
from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from fastapi.security.utils import get_authorization_scheme_param
from starlette.datastructures import Headers
from starlette.types import Scope

from emberfl_aggregator.service.access import credentials
from emberfl_aggregator.service.context import Aggregator
from emberfl_aggregator.service.refusals import ForbiddenError, UnauthenticatedError
from emberfl_aggregator.web.batching import Batcher
from emberfl_shared.wire.trust import hash_secret

_bearer = HTTPBearer(auto_error=False)
_NO_TOKEN = "send a token in an `Authorization: Bearer` header"
_CHECKED_DEVICE = "emberfl.device"  # in the scope, if the database has just named it


async def _aggregator(request: Request) -> Aggregator:
    aggregator: Aggregator = request.app.state.aggregator
    return aggregator


async def _secret(header: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]) -> str:
    if header is None:
        raise UnauthenticatedError(_NO_TOKEN)
    return header.credentials


Service = Annotated[Aggregator, Depends(_aggregator)]
Secret = Annotated[str, Depends(_secret)]


async def _device(request: Request, secret: Secret) -> str:
    name: str | None = request.scope.get(_CHECKED_DEVICE)
    return name or await request.app.state.identifying.ask(hash_secret(secret))


def reader(aggregator: Service, secret: Secret) -> credentials.Caller:
    return credentials.identify_caller(aggregator, hash_secret(secret))


Reader = Annotated[credentials.Caller, Depends(reader)]


async def operator(caller: Reader) -> str:
    """The name of the caller's token, for the audit trail."""
    if not caller.may_steer:
        raise ForbiddenError(f"the token {caller.name!r} may only read")
    return caller.name


CallingDevice = Annotated[str, Depends(_device)]
Operator = Annotated[str, Depends(operator)]


class TokenCheck:
    """Stands before the routes, which still ask the database whether a token holds."""

    def __init__(self, aggregator: Aggregator, devices: Batcher[str, str]) -> None:
        self._aggregator, self._devices = aggregator, devices
        self._others = Batcher(self._identify)  # One thread, however many wrong tokens come.
        self._passed: set[tuple[bool, str]] = set()

    async def admit(self, scope: Scope, headers: Headers, is_large: bool) -> str:
        """The token's hash. One that has passed before costs no query, unless its body is large."""
        scheme, secret = get_authorization_scheme_param(headers.get("authorization"))
        if scheme.lower() != "bearer" or not secret:
            raise UnauthenticatedError(_NO_TOKEN)
        key = is_device, sha256 = scope["path"].startswith("/v1/device/"), hash_secret(secret)
        if is_large or key not in self._passed:
            if is_device:
                scope[_CHECKED_DEVICE] = await self._devices.ask(sha256)
            else:
                caller = await self._others.ask(sha256)
                if is_large:
                    await operator(caller)
            self._passed.add(key)
        return sha256

    def _identify(self, hashes: Sequence[str]) -> list[credentials.Caller | Exception]:
        def identify(sha256: str) -> credentials.Caller | Exception:
            try:
                return credentials.identify_caller(self._aggregator, sha256)
            except UnauthenticatedError as refusal:
                return refusal

        return [identify(sha256) for sha256 in hashes]
