"""The operator's view of peers."""

from sqlmodel import Session, col, select

from emberfl_aggregator.decisions.peering import Peer, Peering
from emberfl_aggregator.service.access import peers
from emberfl_aggregator.service.context import moment
from emberfl_aggregator.service.rounds import mixing
from emberfl_aggregator.store.tables import JobRow
from emberfl_shared.views import ENDED
from emberfl_shared.views.links import LinkView


def links(session: Session, now: float) -> list[LinkView]:
    if not (neighbours := peers.neighbours(session)):
        return []
    unended = select(JobRow).where(col(JobRow.state).not_in(ENDED)).order_by(JobRow.name)
    states = {job.name: mixing.state_of(job) for job in session.exec(unended)}
    return [_link(peer, states, now) for peer in neighbours]


def of_job(session: Session, job: JobRow) -> dict[str, str]:
    """By peer, when its model last counted, and why it does not now."""
    known, found = mixing.state_of(job).peers, {}
    for neighbour in peers.neighbours(session):
        if neighbour.name in known or job.state not in ENDED:
            peer = known.get(neighbour.name, Peer())
            why_not = mixing.why_alone(job) or neighbour.why_not_in(job) or peer.fault
            if peer.given_up and not why_not:
                why_not = "rounds go on without it"
            counted = (
                f"last counted in round {peer.counted_in}" if peer.counted_in else "not counted"
            )
            found[neighbour.name] = f"{counted}; {why_not}" if why_not else counted
    return {} if job.spec.get("only") else found


def _link(peer: peers.Neighbour, jobs: dict[str, Peering], now: float) -> LinkView:
    rows, first = peer.links, peers.link_of(peer.links[0])
    reached = [row.last_seen for row in rows if peers.link_of(row).reached]
    is_reachable = bool(reached) and not peer.barred and any(r.expected_by >= now for r in rows)
    faults = {job: state.peers.get(peer.name, Peer()).fault for job, state in jobs.items()}
    troubles = (
        peer.barred,
        *(row.error for row in rows),
        None if is_reachable else first.unreachable,
        *(f"job {job}: {fault}" for job, fault in faults.items() if fault),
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
