"""The named models, one of them, and what an operator does to one."""

from fastapi import APIRouter, Depends, Request, Response

from emberfl_aggregator.service.models import promoting
from emberfl_aggregator.service.paging import Window
from emberfl_aggregator.service.views import model_views
from emberfl_aggregator.web.callers import Service
from emberfl_aggregator.web.dashboard.access import Operator, viewer
from emberfl_aggregator.web.dashboard.rendering import render
from emberfl_aggregator.web.parameters import Offset
from emberfl_shared.fields import Name
from emberfl_shared.views.models import ModelAction

PAGE = 20

router = APIRouter(dependencies=[Depends(viewer)])


@router.get("/models")
def models_page(request: Request, aggregator: Service, offset: Offset = 0) -> Response:
    window = Window(offset, PAGE)
    page = model_views.list_models(aggregator, window)
    return render(request, "models.html", window=window, page=page)


@router.get("/models/{name}")
def model_page(request: Request, aggregator: Service, name: Name) -> Response:
    return render(request, "model.html", model=model_views.show_model(aggregator, name))


@router.post("/models/{name}/{action}", status_code=204)
def steer_model(aggregator: Service, actor: Operator, name: Name, action: ModelAction) -> None:
    promoting.steer(aggregator, actor, name, action)
