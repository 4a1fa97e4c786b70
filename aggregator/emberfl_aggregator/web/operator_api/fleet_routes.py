"""The operator's calls about devices and tokens."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query

from emberfl_aggregator.service.access import credentials
from emberfl_aggregator.service.devices import device_actions
from emberfl_aggregator.service.paging import Window
from emberfl_aggregator.service.views import fleet_views, link_views
from emberfl_aggregator.web.callers import Service, reader
from emberfl_aggregator.web.parameters import TAGGED, Acting, Limit, Offset, Paging, repeatable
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
from emberfl_shared.views.links import LinkView

router = APIRouter(dependencies=[Depends(reader)], tags=["fleet"])


class DeviceQuery(DeviceFilter):
    offset: Offset = 0
    limit: Limit = 100


@router.get("/fleet")
def summarise_fleet(aggregator: Service) -> FleetSummary:
    return fleet_views.summarise(aggregator)


@router.get("/links")
def list_links(aggregator: Service) -> list[LinkView]:
    """The upstream, sites, peers and helpers."""
    return link_views.links(aggregator)


@router.get("/devices")
def list_devices(aggregator: Service, query: Annotated[DeviceQuery, Query()]) -> Page[DeviceView]:
    return fleet_views.list_devices(aggregator, query, Window(query.offset, query.limit))


@router.get("/devices/{name}", dependencies=TAGGED)
def show_device(aggregator: Service, name: Name) -> DeviceDetail:
    return fleet_views.show_device(aggregator, name)


@router.patch("/devices/{name}/labels")
def label_device(
    aggregator: Service, actor: Acting, name: Name, change: LabelChange
) -> DeviceDetail:
    with repeatable:
        device_actions.relabel(aggregator, actor, name, change)
    return fleet_views.show_device(aggregator, name)


@router.post("/devices/{name}/{action}")
def steer_device(
    aggregator: Service, actor: Acting, name: Name, action: DeviceAction
) -> DeviceDetail:
    """A drained device gets no more work. `release` ends that and any quarantine."""
    with repeatable:
        device_actions.steer(aggregator, actor, name, action)
    return fleet_views.show_device(aggregator, name)


@router.post("/tokens", status_code=201)
def create_token(aggregator: Service, actor: Acting, request: TokenRequest) -> TokenView:
    return credentials.create_token(aggregator, actor, request)


@router.get("/tokens", dependencies=TAGGED)
def list_tokens(aggregator: Service, window: Paging) -> Page[TokenSummary]:
    """Those that are still valid, without their secrets."""
    return credentials.list_tokens(aggregator, window)


@router.delete("/tokens/{name}", status_code=204)
def revoke_token(aggregator: Service, actor: Acting, name: Name) -> None:
    with repeatable:
        credentials.revoke_token(aggregator, actor, name)
