"""Dependencies that tell who is calling."""

from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from emberfl_aggregator.service import credentials
from emberfl_aggregator.service.context import Aggregator
from emberfl_aggregator.service.refusals import ForbiddenError, UnauthenticatedError
from emberfl_shared.trust import hash_secret

_bearer = HTTPBearer(auto_error=False)


async def _aggregator(request: Request) -> Aggregator:
    aggregator: Aggregator = request.app.state.aggregator
    return aggregator


async def _secret(header: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]) -> str:
    if header is None:
        raise UnauthenticatedError("send a token in an `Authorization: Bearer` header")
    return header.credentials


Service = Annotated[Aggregator, Depends(_aggregator)]
Secret = Annotated[str, Depends(_secret)]


async def _device(request: Request, secret: Secret) -> str:
    name: str = await request.app.state.identifying.ask(hash_secret(secret))
    return name


def reader(aggregator: Service, secret: Secret) -> credentials.Caller:
    return credentials.identify_caller(aggregator, hash_secret(secret))


Reader = Annotated[credentials.Caller, Depends(reader)]


async def operator(caller: Reader) -> str:
    """The name of the caller's token, for the audit trail."""
    if not caller.may_steer:
        raise ForbiddenError(f"the token {caller.name!r} may only read")
    return caller.name


Device = Annotated[str, Depends(_device)]
Operator = Annotated[str, Depends(operator)]
