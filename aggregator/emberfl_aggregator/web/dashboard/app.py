"""The dashboard is an application of its own, so its cookie and error pages stay out of /v1."""

from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import RedirectResponse
from starlette.middleware.gzip import GZipMiddleware

from emberfl_aggregator.service.refusals import UnchangedError
from emberfl_aggregator.web import problems
from emberfl_aggregator.web.dashboard import (
    assets,
    comparison_pages,
    fleet_pages,
    job_pages,
    login,
    model_pages,
    overview_pages,
    round_pages,
    task_pages,
    token_pages,
)
from emberfl_aggregator.web.dashboard.addresses import MOUNT
from emberfl_aggregator.web.dashboard.rendering import render
from emberfl_shared.wire.protocol import Problem

HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-store",
}
_MODELS = ("application/octet-stream",)  # gzip would take seconds to save a few percent.


def install(api: FastAPI) -> None:
    # A redirect to add or drop a slash would be absolute, and so wrong behind a proxy.
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state.aggregator = api.state.aggregator
    about_jobs = (job_pages, comparison_pages, round_pages, model_pages, task_pages)
    for pages in (assets, login, overview_pages, fleet_pages, token_pages, *about_jobs):
        app.include_router(pages.router)
    problems.install(app)
    for kind, respond in list(app.exception_handlers.items()):
        app.add_exception_handler(kind, _as_page(respond))
    app.middleware("http")(_add_headers)
    app.add_middleware(GZipMiddleware, compresslevel=4, exclude_content_types=_MODELS)

    for path in ("/", f"/{MOUNT}"):
        api.add_api_route(path, _to_overview, include_in_schema=False)
    api.mount(f"/{MOUNT}", app)


async def _to_overview() -> Response:
    return RedirectResponse(f"{MOUNT}/")


async def _add_headers(
    request: Request, call_next: Callable[[Request], Awaitable[Response]]
) -> Response:
    response = await call_next(request)
    for name, value in HEADERS.items():
        response.headers.setdefault(name, value)
    return response


def _as_page(respond: Callable[..., Any]) -> Callable[[Request, Exception], Awaitable[Response]]:
    """The status and the words that the API would answer with."""

    async def show(request: Request, error: Exception) -> Response:
        problem = Problem.model_validate_json((await respond(request, error)).body)
        if problem.status == HTTPStatus.UNAUTHORIZED and request.method == "GET":
            return login.redirect(request)
        status = HTTPStatus.OK if isinstance(error, UnchangedError) else problem.status
        return render(request, "problem.html", status, problem=problem)

    return show
