"""The fleet, one device, and what an operator does to them."""

from urllib.parse import unquote

from fastapi import APIRouter, Depends, Request, Response

from emberfl_aggregator.service import events
from emberfl_aggregator.service.devices import device_actions
from emberfl_aggregator.service.paging import Window
from emberfl_aggregator.service.views import fleet_views, link_views
from emberfl_aggregator.web.callers import Service
from emberfl_aggregator.web.dashboard.access import Form, Operator, viewer
from emberfl_aggregator.web.dashboard.rendering import render
from emberfl_aggregator.web.parameters import Offset
from emberfl_shared.errors import EmberError
from emberfl_shared.fields import Name
from emberfl_shared.settings_file import validate
from emberfl_shared.views import DeviceAction, DeviceFilter, EventFilter, LabelChange

PAGE, RECENT_EVENTS = 50, 8

router = APIRouter(dependencies=[Depends(viewer)])


@router.get("/fleet")
def fleet_page(request: Request, aggregator: Service, offset: Offset = 0) -> Response:
    given = request.query_params
    wanted = validate(
        DeviceFilter, {k: given[k] for k in DeviceFilter.model_fields if given.get(k)}
    )
    window = Window(offset, PAGE)
    return render(
        request,
        "fleet.html",
        fleet=fleet_views.summarise(aggregator, wanted),
        links=link_views.links(aggregator),
        wanted=wanted,
        window=window,
        page=fleet_views.list_devices(aggregator, wanted, window),
    )


@router.get("/devices/{name}")
def device_page(request: Request, aggregator: Service, name: Name) -> Response:
    return render(
        request,
        "device.html",
        device=fleet_views.show_device(aggregator, name),
        events=events.list_events(aggregator, EventFilter(device=name), RECENT_EVENTS)[::-1],
    )


@router.post("/devices/{name}/labels", status_code=204)
def label_device(aggregator: Service, actor: Operator, name: Name, form: Form) -> None:
    if not form:
        raise EmberError("type a label to add, or tick one to remove")
    # The page quotes the old ones, since it shows some characters as other than they are.
    wanted = {"add": form.getlist("add"), "remove": list(map(unquote, form.getlist("remove")))}
    device_actions.relabel(aggregator, actor, name, validate(LabelChange, wanted))


@router.post("/devices/{name}/{action}", status_code=204)
def steer_device(aggregator: Service, actor: Operator, name: Name, action: DeviceAction) -> None:
    device_actions.steer(aggregator, actor, name, action)
