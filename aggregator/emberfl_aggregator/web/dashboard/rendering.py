"""From a template's name and its values to a page."""

from functools import partial
from typing import Any

from fastapi import Request, Response
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from emberfl_aggregator.decisions.kinds import KINDS
from emberfl_aggregator.web.dashboard import addresses, assets, words
from emberfl_shared import cron
from emberfl_shared.display.scores import SHOWN_DEVICES
from emberfl_shared.text import printable
from emberfl_shared.views import ENDED


def _visible(value: object) -> object:
    """Escaping leaves control characters alone, and some of those reorder the text around them."""
    plain = isinstance(value, str) and not isinstance(value, Markup) and not value.isprintable()
    return printable(str(value)) if plain else value


_TEMPLATES = Environment(
    loader=PackageLoader("emberfl_aggregator.web.dashboard"),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=_visible,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.filters.update(words.FILTERS)
_TEMPLATES.globals.update(assets=assets.VERSION, ENDED=ENDED, SHOWN_DEVICES=SHOWN_DEVICES)
_TEMPLATES.globals.update(KINDS=KINDS, schedule=cron.described)


def render(request: Request, template: str, status: int = 200, **values: Any) -> Response:
    viewer = getattr(request.state, "viewer", None)
    page = _TEMPLATES.get_template(template).render(
        root=addresses.root(request),
        requery=partial(addresses.requery, request),
        viewer=viewer,
        revision=viewer and request.state.revision,
        may_steer=bool(viewer and viewer.may_steer),
        outage=request.app.state.aggregator.outage.cause(),
        now=request.app.state.aggregator.clock(),
        **values,
    )
    return HTMLResponse(page, status)
