"""Named models, and promoting a job's model to one."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query

from emberfl_aggregator.service.models import promoting
from emberfl_aggregator.service.views import model_views
from emberfl_aggregator.web.callers import Service, reader
from emberfl_aggregator.web.operator_api.job_routes import KeptOrLatest
from emberfl_aggregator.web.parameters import TAGGED, Acting, Paging, repeatable
from emberfl_shared.fields import DeviceLabel, Name
from emberfl_shared.promote_settings import Promote
from emberfl_shared.views import Page, PromotionView
from emberfl_shared.views.models import ModelAction, ModelSummary, ModelView

router = APIRouter(dependencies=[Depends(reader)], tags=["models"])


@router.post("/jobs/{name}/promote")
def promote_model(
    aggregator: Service,
    actor: Acting,
    name: Name,
    number: KeptOrLatest = None,
    as_name: Annotated[Name | None, Query(alias="as")] = None,
    first: Annotated[list[DeviceLabel] | None, Query(max_length=20)] = None,
) -> PromotionView:
    """Has every device that the job targets fetch this model, now or when it is back.

    With `first`, only those that have all these labels, until it is released.
    """
    as_name = as_name or promoting.usual_name(aggregator, name)
    with repeatable:
        promoting.promote(aggregator, actor, name, number, Promote(name=as_name, first=first or []))
    return model_views.show_promotion(aggregator, as_name)


@router.get("/models", dependencies=TAGGED)
def list_models(aggregator: Service, window: Paging) -> Page[ModelSummary]:
    return model_views.list_models(aggregator, window)


@router.get("/models/{name}", dependencies=TAGGED)
def show_model(aggregator: Service, name: Name) -> ModelView:
    return model_views.show_model(aggregator, name)


@router.post("/models/{name}/{action}")
def steer_model(aggregator: Service, actor: Acting, name: Name, action: ModelAction) -> ModelView:
    with repeatable:
        promoting.steer(aggregator, actor, name, action)
    return model_views.show_model(aggregator, name)
