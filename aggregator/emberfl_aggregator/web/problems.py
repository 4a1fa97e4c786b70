"""Every error as an RFC 9457 problem."""

import logging
from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from sqlalchemy.exc import InternalError, OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from emberfl_aggregator.service import outage, refusals
from emberfl_shared.errors import BadBlobError, EmberError
from emberfl_shared.settings_file import explain
from emberfl_shared.wire.protocol import PROBLEM_CONTENT_TYPE, Problem

log = logging.getLogger(__name__)

RETRY_SECONDS = 3
DATABASE_AWAY = (OperationalError, InternalError, PoolTimeoutError)
_STATUSES: dict[type[Exception], int] = {
    refusals.UnauthenticatedError: 401,
    refusals.ForbiddenError: 403,
    refusals.NotFoundError: 404,
    refusals.ConflictError: 409,
    refusals.OverError: 410,
    refusals.StaleError: 412,
    refusals.TooLargeError: 413,
    refusals.ArrivingError: 423,
    refusals.BusyError: 503,
    BadBlobError: 503,  # Damage to what a caller sent is caught earlier, so this is our own store.
    EmberError: 422,
}


def problem(status: int, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    # A caller's text may hold lone surrogates, which JSON in UTF-8 cannot.
    detail = detail[:2000].encode(errors="replace").decode()
    body = Problem(title=HTTPStatus(status).phrase, status=status, detail=detail)
    if status == 401:
        headers = {"WWW-Authenticate": "Bearer"}
    if status in (503, 507):
        headers = {"Retry-After": str(RETRY_SECONDS), **(headers or {})}
    return Response(body.model_dump_json(), status, headers, PROBLEM_CONTENT_TYPE)


def status_of(error: EmberError) -> int:
    return next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)


def install(app: FastAPI) -> None:
    kinds = (EmberError, RequestValidationError, HTTPException, ClientDisconnect)
    for kind in (*kinds, OSError, *DATABASE_AWAY):
        app.add_exception_handler(kind, _respond)
    app.add_exception_handler(Exception, _internal_error)


async def _internal_error(_request: Request, _error: Exception) -> Response:
    """Starlette then raises the error again, and uvicorn logs its traceback."""
    return problem(500, "the aggregator met a fault of its own; its log has the cause")


async def _respond(request: Request, error: Exception) -> Response:
    if isinstance(error, OSError) and outage.is_full(error):
        request.app.state.aggregator.outage.blob_refused()
    return response_to(error)


def response_to(error: Exception) -> Response:
    match error:
        case EmberError():
            return problem(status_of(error), str(error))
        case RequestValidationError():
            return problem(422, explain(error.errors()))
        case HTTPException():
            return problem(error.status_code, error.detail, error.headers)
        case ClientDisconnect():
            return problem(400, "the request was cut short")
        case _ if outage.is_full(error):
            status, cause = 507, outage.DISK_FULL
        case _ if isinstance(error, DATABASE_AWAY):
            # A driver's message names hosts and users, and this caller may have no token.
            log.error("the database failed: %s", getattr(error, "orig", error))
            return problem(503, "the aggregator's database failed; its log has the cause")
        case _:
            status, cause = 503, f"the aggregator's store failed: {getattr(error, 'strerror', '')}"
    log.error("%s", cause)
    return problem(status, cause)
