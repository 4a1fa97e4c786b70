"""Who this aggregator's peers are, and which jobs each may share.

Each link to a peer is a row among the devices, whichever side dials, so that the operator revokes,
quarantines and labels it as any other. A pair that names each other has two links, and is one peer.
"""

from dataclasses import dataclass

from pydantic import BaseModel, Field
from sqlmodel import Session, col, select

from emberfl_aggregator.service import queries
from emberfl_aggregator.store.tables import DeviceRow, JobRow

# In place of an agent's run. No check-in can claim it, so a peer that acts as a device loses it.
RUN = "(peer)"


class PeerLink(BaseModel):
    """`DeviceRow.peer`."""

    token_sha256: str | None = None  # of the join token, if this side dials
    pin: str | None = None  # of the peer: from that token, or else as it says
    calls_with: str | None = None  # the hash of its credential here, as it says
    reached: bool = False  # ever
    unreachable: str | None = None  # why
    training: list[str] = Field(default_factory=list)  # its jobs


@dataclass(frozen=True)
class Neighbour:
    links: tuple[DeviceRow, ...]  # First is the one that this side dials, if any.
    labels: frozenset[str]

    @property
    def name(self) -> str:
        return self.links[0].name

    @property
    def barred(self) -> str | None:
        for row in self.links:
            for state in ("revoked", "quarantined", "drained"):
                if getattr(row, state):
                    return f"{row.name} is {state}"
            if row.run != RUN:
                return f"{row.name} has checked in as a device, and cannot be a peer too"
        return None

    def why_not_in(self, job: JobRow) -> str | None:
        lacking = ", ".join(sorted(set(job.spec["target"]) - self.labels))
        return self.barred or (f"it lacks the job's target label {lacking}" if lacking else None)


def link_of(row: DeviceRow) -> PeerLink:
    return PeerLink.model_validate(row.peer)


def admit(row: DeviceRow, link: PeerLink | None = None) -> None:
    row.peer, row.run = (link or PeerLink()).model_dump(), RUN


def neighbours(session: Session) -> list[Neighbour]:
    """Two links are one peer only if each vouches for the other, so none can pass for a third.

    A new token restores one link of a revoked pair, which then stands alone.
    """
    query = select(DeviceRow).where(col(DeviceRow.peer).is_not(None)).order_by(DeviceRow.name)
    rows = session.exec(query).all()
    callers = {row.credential_sha256: row for row in rows if not link_of(row).token_sha256}
    groups: list[tuple[DeviceRow, ...]] = []
    for row in rows:
        if (link := link_of(row)).token_sha256:
            twin = callers.get(key := link.calls_with or "")
            is_twin = twin and (link_of(twin).pin, twin.revoked) == (link.pin, row.revoked)
            groups.append((row, callers.pop(key)) if is_twin else (row,))
    return [
        Neighbour(links, frozenset().union(*(queries.labels_of(session, r.name) for r in links)))
        for links in [*groups, *((row,) for row in callers.values())]
    ]


def with_twin(session: Session, device: DeviceRow) -> tuple[DeviceRow, ...]:
    """What the operator does to one link of a pair is done to both."""
    known = neighbours(session) if device.peer is not None else ()
    return next((peer.links for peer in known if any(r is device for r in peer.links)), (device,))


def link_names(session: Session) -> list[str]:
    return list(session.exec(select(DeviceRow.name).where(col(DeviceRow.peer).is_not(None))))
