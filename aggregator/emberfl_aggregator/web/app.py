"""The FastAPI application."""

from functools import partial
from importlib.metadata import version

from fastapi import Depends, FastAPI

from emberfl_aggregator.service.access import credentials
from emberfl_aggregator.service.context import Aggregator
from emberfl_aggregator.service.transfers import uploads
from emberfl_aggregator.web import problems
from emberfl_aggregator.web.batching import Batcher
from emberfl_aggregator.web.callers import TokenCheck
from emberfl_aggregator.web.dashboard import app as dashboard
from emberfl_aggregator.web.device_api import (
    base_routes,
    check_in_routes,
    device_routes,
    download_routes,
    helper_routes,
    key_holder_routes,
    peer_routes,
    upload_routes,
)
from emberfl_aggregator.web.device_api.admission import Admission
from emberfl_aggregator.web.middleware.held_replies import HeldReplies
from emberfl_aggregator.web.middleware.limits import Limits
from emberfl_aggregator.web.middleware.storable_text import storable_text
from emberfl_aggregator.web.operator_api import (
    event_routes,
    fleet_routes,
    health_routes,
    job_routes,
    login_routes,
    metrics_routes,
    model_routes,
    task_routes,
)


def create_app(aggregator: Aggregator) -> FastAPI:
    app = FastAPI(title="emberfl", version=version("emberfl"), openapi_url=None)
    app.state.aggregator = aggregator
    app.state.identifying = Batcher(partial(credentials.identify_devices, aggregator))
    app.state.check_ins = check_in_routes.CheckInHandler(aggregator, app.state.identifying)
    app.state.admission = Admission()
    app.state.recording = Batcher(partial(uploads.record, aggregator))
    for routes in (
        check_in_routes,
        device_routes,
        upload_routes,
        download_routes,
        base_routes,
        helper_routes,
        key_holder_routes,
        peer_routes,
        fleet_routes,
        model_routes,
        job_routes,
        task_routes,
        event_routes,
        health_routes,
        login_routes,
        metrics_routes,
    ):
        app.include_router(routes.router, prefix="/v1", dependencies=[Depends(storable_text)])
    dashboard.install(app)
    problems.install(app)
    app.add_middleware(Limits, tokens=TokenCheck(aggregator, app.state.identifying))
    app.add_middleware(HeldReplies)
    metrics_routes.install(app, aggregator)
    return app
