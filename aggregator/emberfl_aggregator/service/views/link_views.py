"""The upstream, the sites, the peers and the helpers, each with when it was last reached."""

from collections import defaultdict

from sqlmodel import Session, col, select

from emberfl_aggregator.service.access import memberships
from emberfl_aggregator.service.context import Aggregator, moment
from emberfl_aggregator.service.devices import sites
from emberfl_aggregator.service.views import peer_views
from emberfl_aggregator.store.tables import DeviceRow
from emberfl_shared.views.links import LinkView


def links(aggregator: Aggregator) -> list[LinkView]:
    now = aggregator.outage.heard_until(aggregator.clock())
    with aggregator.database.read() as session:
        peers = peer_views.links(session, now)
        return [*_upstream(session), *_sites(session, now), *peers, *_helpers(session, now)]


def _upstream(session: Session) -> list[LinkView]:
    if (joined := memberships.read(session, sites.UPSTREAM)) is None:
        return []
    contact = sites.contact(session)
    return [
        LinkView(
            role="upstream",
            name=joined.addresses[0],
            last_reached=moment(contact.reached_at) if contact.reached_at else None,
            reachable=bool(contact.reached_at) and not contact.trouble,
            detail=f"this site is {joined.name} there",
            trouble=contact.trouble,
        )
    ]


def _sites(session: Session, now: float) -> list[LinkView]:
    is_site = col(DeviceRow.site)["devices"].as_integer().is_not(None)
    found = session.exec(select(DeviceRow).where(is_site).order_by(col(DeviceRow.name)))
    return [_site(device, now) for device in found]


def _site(device: DeviceRow, now: float) -> LinkView:
    reachable = bool(device.run) and device.expected_by >= now and not device.revoked
    members = sites.members_of(device, now)
    count = f"{members.devices:,} device{'s' * (members.devices != 1)}"
    trouble = device.error or device.warnings.get(sites.ITS_DEVICES)
    return LinkView(
        role="site",
        name=device.name,
        last_reached=moment(device.last_seen),
        reachable=reachable,
        detail=f"{members.online:,} of {count} online" if reachable else count,
        trouble="it is revoked" if device.revoked else trouble,
    )


def _helpers(session: Session, now: float) -> list[LinkView]:
    named_by = defaultdict(list)
    has_one = (col(DeviceRow.helper).is_not(None), ~col(DeviceRow.revoked))
    for helper, name in session.exec(select(DeviceRow.helper, DeviceRow.name).where(*has_one)):
        named_by[str(helper)].append(name)
    return [
        _helper(name, session.get(DeviceRow, name), sorted(devices), now)
        for name, devices in sorted(named_by.items())
    ]


def _helper(name: str, device: DeviceRow | None, named_by: list[str], now: float) -> LinkView:
    trouble = None
    if device is None or device.revoked:
        trouble = "it is revoked" if device else "no device of that name has joined"
    elif strangers := [other for other in named_by if other not in device.helps]:
        trouble = f"it has not admitted {', '.join(strangers)}"
    return LinkView(
        role="helper",
        name=name,
        last_reached=moment(device.last_seen) if device else None,
        reachable=bool(device and device.run and device.expected_by >= now and not device.revoked),
        detail=f"trains for {', '.join(named_by)}",
        trouble=trouble,
    )
