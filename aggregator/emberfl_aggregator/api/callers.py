"""Dependencies that tell who is calling."""

from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from emberfl_aggregator.service import credentials
from emberfl_aggregator.service.context import Aggregator
from emberfl_aggregator.service.refusals import UnauthenticatedError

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


def _device(aggregator: Service, secret: Secret) -> str:
    return credentials.identify_device(aggregator, secret)


def require_operator(aggregator: Service, secret: Secret) -> None:
    credentials.check_operator(aggregator, secret)


Device = Annotated[str, Depends(_device)]
