"""The FastAPI application."""

from importlib.metadata import version

from fastapi import Depends, FastAPI
from starlette.datastructures import Headers
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from emberfl_aggregator.api import (
    device_routes,
    download_routes,
    event_routes,
    fleet_routes,
    health_routes,
    job_routes,
    login_routes,
    metrics_routes,
    problems,
    upload_routes,
)
from emberfl_aggregator.api.storable import storable_text
from emberfl_aggregator.dashboard import app as dashboard
from emberfl_aggregator.service.context import Aggregator
from emberfl_shared.layout import MAX_MODEL_BYTES

MAX_BODY_BYTES = 8 << 20
MAX_ENROLMENT_BYTES = 16 << 10


class BodyLimits:
    """Refuses a declared length at once, with the limit; Starlette guards the undeclared."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        limit = _body_limit(scope["path"])
        app: ASGIApp = RequestBodyLimitMiddleware(self._app, limit)
        if int(Headers(scope=scope).get("content-length", 0)) > limit:
            app = problems.problem(413, f"the body of this request is at most {limit:,} bytes")
        await app(scope, receive, send)


def _body_limit(path: str) -> int:
    if path.startswith("/v1/weights/"):
        return MAX_MODEL_BYTES  # Read only after the operator's token has been checked.
    is_open = path == "/v1/enrolment" or not path.startswith("/v1/")  # to callers with no token
    return MAX_ENROLMENT_BYTES if is_open else MAX_BODY_BYTES


def create_app(aggregator: Aggregator) -> FastAPI:
    app = FastAPI(title="emberfl", version=version("emberfl"), openapi_url=None)
    app.state.aggregator = aggregator
    for routes in (
        device_routes,
        upload_routes,
        download_routes,
        fleet_routes,
        job_routes,
        event_routes,
        health_routes,
        login_routes,
        metrics_routes,
    ):
        app.include_router(routes.router, prefix="/v1", dependencies=[Depends(storable_text)])
    dashboard.install(app)
    problems.install(app)
    app.add_middleware(BodyLimits)
    metrics_routes.install(app, aggregator)
    return app
