"""The operator's calls about devices and tokens."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query

from emberfl_aggregator.api.callers import Operator, Service, reader
from emberfl_aggregator.api.parameters import Limit, Offset, Paging
from emberfl_aggregator.service import credentials, fleet, fleet_views
from emberfl_aggregator.service.paging import Window
from emberfl_shared.fields import Name
from emberfl_shared.views import (
    DeviceAction,
    DeviceDetail,
    DeviceFilter,
    DeviceView,
    FleetSummary,
    LabelChange,
    Page,
    TokenRequest,
    TokenSummary,
    TokenView,
)

router = APIRouter(dependencies=[Depends(reader)], tags=["fleet"])


class DeviceQuery(DeviceFilter):
    offset: Offset = 0
    limit: Limit = 100


@router.get("/fleet")
def summarise_fleet(aggregator: Service) -> FleetSummary:
    return fleet_views.summarise(aggregator)


@router.get("/devices")
def list_devices(aggregator: Service, query: Annotated[DeviceQuery, Query()]) -> Page[DeviceView]:
    return fleet_views.list_devices(aggregator, query, Window(query.offset, query.limit))


@router.get("/devices/{name}")
def show_device(aggregator: Service, name: Name) -> DeviceDetail:
    return fleet_views.show_device(aggregator, name)


@router.patch("/devices/{name}/labels")
def label_device(
    aggregator: Service, actor: Operator, name: Name, change: LabelChange
) -> DeviceDetail:
    fleet.relabel(aggregator, actor, name, change)
    return fleet_views.show_device(aggregator, name)


@router.post("/devices/{name}/{action}")
def steer_device(
    aggregator: Service, actor: Operator, name: Name, action: DeviceAction
) -> DeviceDetail:
    """A drained device finishes its work and gets no more. `release` ends that, and quarantines."""
    fleet.steer(aggregator, actor, name, action)
    return fleet_views.show_device(aggregator, name)


@router.post("/tokens", status_code=201)
def create_token(aggregator: Service, actor: Operator, request: TokenRequest) -> TokenView:
    return credentials.create_token(aggregator, actor, request)


@router.get("/tokens")
def list_tokens(aggregator: Service, window: Paging) -> Page[TokenSummary]:
    """Those that are still valid, without their secrets."""
    return credentials.list_tokens(aggregator, window)


@router.delete("/tokens/{name}", status_code=204)
def revoke_token(aggregator: Service, actor: Operator, name: Name) -> None:
    credentials.revoke_token(aggregator, actor, name)
