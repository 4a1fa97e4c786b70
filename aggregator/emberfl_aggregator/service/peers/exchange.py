"""What a link to a peer hears and tells. Both of its ends run this, whichever has dialled."""

from collections.abc import Iterator
from contextlib import suppress

from sqlmodel import Session, col, or_, select

from emberfl_aggregator.decisions import peering
from emberfl_aggregator.decisions.peering import Peer
from emberfl_aggregator.service import queries
from emberfl_aggregator.service.access import memberships, peers
from emberfl_aggregator.service.access.peers import Neighbour
from emberfl_aggregator.service.context import Aggregator, Transaction
from emberfl_aggregator.service.models.model_files import INBOX
from emberfl_aggregator.service.refusals import ForbiddenError, NotFoundError
from emberfl_aggregator.service.rounds import mixing, runs
from emberfl_aggregator.store.models import model_key
from emberfl_aggregator.store.tables import DeviceRow, JobRow
from emberfl_shared.errors import EmberError
from emberfl_shared.system.durable import sha256_of
from emberfl_shared.wire.peers import MAX_JOBS, PART_BYTES, News, Offer, Part, Terms, pin_of
from emberfl_shared.wire.trust import fingerprint, hash_secret


def own_pin(aggregator: Aggregator) -> str:
    trust = aggregator.trust
    return pin_of(trust.ca and fingerprint(trust.ca), trust.server_name, aggregator.addresses)


def membership_key(pin: str | None) -> str:
    return f"peer {pin}"


def hear(aggregator: Aggregator, link: str, news: News) -> None:
    with aggregator.transaction() as tx:
        row = tx.session.get_one(DeviceRow, link)
        if row.peer is not None:
            known = peers.link_of(row)
            known.calls_with = news.calls_with or known.calls_with
            known.pin, known.reached, known.unreachable = known.pin or news.pin, True, None
            known.training = [name for name, offer in news.offers.items() if offer.trains]
            row.peer = known.model_dump()
        neighbour = _admitted(tx.session, link)
        row.last_seen, row.error = tx.now, None
        row.expected_by = tx.now + tx.heartbeats.silence_allowed(working=True) + 1
        for job in _shared_jobs(tx.session, neighbour, row):
            _hear_offer(tx, job, neighbour.name, news.offers.get(job.name))


def tell(aggregator: Aggregator, link: str) -> News:
    with aggregator.database.read() as session:
        neighbour, row = _admitted(session, link), session.get_one(DeviceRow, link)
        jobs = _shared_jobs(session, neighbour, row)
        offers = {job.name: _offer(session, job) for job in jobs}
        # Of a pair's two links, one is enough to bring each model.
        first = neighbour.links[0]
        brings = first is row or first.expected_by < aggregator.clock()
        wants = (_next_part(job, neighbour.name) for job in jobs if offers[job.name].trains)
        joined = memberships.read(session, membership_key(peers.link_of(row).pin))
        return News(
            pin=own_pin(aggregator),
            calls_with=hash_secret(joined.credential) if joined else None,
            offers=offers,
            wants=list(filter(None, wants)) if brings else [],
        )


def read_part(aggregator: Aggregator, link: str, part: Part) -> bytes:
    """Only for a peer that runs the same job."""
    with aggregator.database.read() as session:
        job, name = _shared_job(session, link, part)
    state = mixing.state_of(job)
    offer = state.peers.get(name, Peer()).offer
    content = bytearray()
    if part.sha256 in state.models and offer and offer.terms:  # A job that differs leaves none.
        stream = aggregator.blobs.stream(model_key(job.name, part.sha256), part.number * PART_BYTES)
        with suppress(FileNotFoundError):
            while len(content) < PART_BYTES and (chunk := next(stream, b"")):
                content += chunk
    if not content:
        raise NotFoundError("that model is not on offer")
    return bytes(content[:PART_BYTES])


def accept_part(aggregator: Aggregator, link: str, part: Part, content: bytes) -> None:
    """Each part is durable, so a model goes on from where a cut left it."""
    with aggregator.database.read() as session:
        job, name = _shared_job(session, link, part)
        latest = queries.latest_round(session, job.name)
    own = latest.base_model
    if own is None or not runs.is_training(job, latest) or part != _next_part(job, name):
        raise NotFoundError("that part is not wanted")
    blobs, start = aggregator.blobs, part.number * PART_BYTES
    size = blobs.size(model_key(job.name, own)) or 0  # as of every model with that layout
    if len(content) != min(PART_BYTES, size - start):
        raise EmberError(f"the job's model has {size:,} bytes, which that part does not fit")
    folder = f"{INBOX}/{sha256_of([f'{job.name} {name}'.encode()])}"
    earlier = [f"{folder}-{number}" for number in range(part.number)]
    key, is_last = model_key(job.name, part.sha256), start + len(content) == size

    def whole() -> Iterator[bytes]:
        for piece in earlier:
            yield from blobs.stream(piece)
        yield content

    is_damaged = False
    with suppress(FileNotFoundError):  # Old parts are collected, and it then begins again.
        if not is_last:
            blobs.put(f"{folder}-{part.number}", content)
        elif not (is_damaged := sha256_of(whole()) != part.sha256):
            blobs.put(key, whole())
    with aggregator.transaction() as tx:
        job = tx.session.get_one(JobRow, job.name)
        if part != _next_part(job, name):
            return
        state = mixing.state_of(job)
        peer = state.peers[name]
        # As the one writer, since until this commit the blob may be collected.
        peer.arrived, tx.chores = is_last and blobs.size(key) is not None, is_last
        peer.model, peer.parts = part.sha256, 0 if is_last else part.number + 1
        peer.busy_at = tx.now
        if is_damaged:
            peer.damaged = part.sha256
            mixing.set_fault(tx, job, name, peer, "its model came damaged")
        mixing.keep(job, state)
    for piece in earlier if is_last else ():
        blobs.delete(piece)


def _admitted(session: Session, link: str) -> Neighbour:
    for neighbour in peers.neighbours(session):
        if link in (row.name for row in neighbour.links):
            if neighbour.barred:
                raise ForbiddenError(neighbour.barred)
            return neighbour
    raise ForbiddenError("it joined as a device; a peer joins with `emberfl serve --peer`")


def _shared_jobs(session: Session, neighbour: Neighbour, link: DeviceRow) -> list[JobRow]:
    """A finished one only with a peer of its time that is still training it."""
    is_asked_for = col(JobRow.name).in_(peers.link_of(link).training) & (JobRow.state == "finished")
    query = select(JobRow).where(
        queries.IS_LISTED,
        ~col(JobRow.deleted),
        or_(col(JobRow.state).in_(("running", "paused")), is_asked_for),
    )
    return [
        job
        for job in session.exec(query.order_by(JobRow.name).limit(MAX_JOBS))
        if not neighbour.why_not_in(job)
        and (job.state != "finished" or neighbour.name in mixing.state_of(job).peers)
    ]


def _shared_job(session: Session, link: str, part: Part) -> tuple[JobRow, str]:
    neighbour = _admitted(session, link)
    for job in _shared_jobs(session, neighbour, session.get_one(DeviceRow, link)):
        if job.name == part.job:
            return job, neighbour.name
    raise NotFoundError("no such job is shared with this peer")


def _terms(job: JobRow) -> Terms:
    if job.layout_sha256 is None:
        return {}
    spec = queries.spec_of(job)
    return peering.terms_of(spec, job.task_version, job.layout_sha256, job.frozen, job.statistics)


def _offer(session: Session, job: JobRow) -> Offer:
    if mixing.why_alone(job):
        return Offer(alone=True)
    state, latest = mixing.state_of(job), queries.latest_round(session, job.name)
    trains = runs.is_training(job, latest)
    at_work = any(work.state == "working" for work in queries.undecided_in(session, job.name))
    return Offer(
        terms=_terms(job),
        trains=trains,
        busy=trains and (latest.state == "averaging" or (at_work and job.state == "running")),
        round=state.round,
        samples=state.samples,
        models=state.models,
    )


def _hear_offer(tx: Transaction, job: JobRow, name: str, offer: Offer | None) -> None:
    state = mixing.state_of(job)
    peer, own = state.peers.setdefault(name, Peer()), _terms(job)
    if fault := offer and (mixing.why_alone(job) or peering.mismatch(own, offer)):
        mixing.set_fault(tx, job, name, peer, fault)
        offer = Offer()  # Nothing is taken from it, or waited for.
    elif offer and not (own and offer.terms):  # They cannot be compared yet.
        offer = Offer(trains=offer.trains, busy=offer.busy)
    elif offer and not (peer.offer and peer.offer.terms):
        peer.fault = None  # They have come to agree.
    if offer and offer.busy:
        peer.busy_at = tx.now
    if offer and offer.models and offer.models != (peer.offer and peer.offer.models):
        peer.given_up = False
    tx.chores |= state.is_mixing and offer != peer.offer
    peer.offer = offer
    mixing.keep(job, state)


def _next_part(job: JobRow, name: str) -> Part | None:
    state = mixing.state_of(job)
    peer = state.peers.get(name, Peer())
    if (model := peering.wanted(state, peer)) is None or peering.has_come(state, peer):
        return None
    return Part(job=job.name, sha256=model, number=peer.parts if peer.model == model else 0)
