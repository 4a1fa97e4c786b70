"""The operator's view of peers."""

from sqlmodel import Session

from emberfl_aggregator.decisions.peering import Peer
from emberfl_aggregator.service.access import peers
from emberfl_aggregator.service.context import moment
from emberfl_aggregator.service.rounds import mixing
from emberfl_aggregator.store.tables import JobRow
from emberfl_shared.views import ENDED
from emberfl_shared.views.links import LinkView


def links(session: Session, now: float) -> list[LinkView]:
    return [_link(peer, now) for peer in peers.neighbours(session)]


def of_job(session: Session, job: JobRow) -> dict[str, str]:
    """By peer, when its model last counted, and why it does not now."""
    known, found = mixing.state_of(job).peers, {}
    for neighbour in peers.neighbours(session):
        if neighbour.name in known or job.state not in ENDED:
            peer = known.get(neighbour.name, Peer())
            why_not = mixing.why_alone(job) or neighbour.why_not_in(job) or peer.fault
            counted = (
                f"last counted in round {peer.counted_in}" if peer.counted_in else "not counted"
            )
            found[neighbour.name] = f"{counted}; {why_not}" if why_not else counted
    return {} if job.spec.get("only") else found


def _link(peer: peers.Neighbour, now: float) -> LinkView:
    rows, first = peer.links, peers.link_of(peer.links[0])
    reached = [row.last_seen for row in rows if peers.link_of(row).name]
    is_reachable = bool(reached) and not peer.barred and any(r.expected_by >= now for r in rows)
    troubles = (
        peer.barred,
        *(row.error for row in rows),
        None if is_reachable else first.unreachable,
        *(f"{subject}: {warning}" for subject, warning in rows[0].warnings.items()),
    )
    ways = ["named by --peer"] * bool(first.token_sha256)
    ways += [f"calls as {row.name}" for row in rows if not peers.link_of(row).token_sha256]
    return LinkView(
        role="peer",
        name=peer.name,
        last_reached=moment(max(reached)) if reached else None,
        reachable=is_reachable,
        detail=", and ".join(ways),
        trouble="; ".join(filter(None, troubles)) or None,
    )
