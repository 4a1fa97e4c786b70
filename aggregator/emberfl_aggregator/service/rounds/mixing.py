"""Holds a round that is being averaged while it mixes with peers, by `decisions.peering`.

Each pass is one commit, so a cut repeats at most one, and no model counts twice.
"""

from collections.abc import Iterator
from dataclasses import replace

from sqlmodel import Session

from emberfl_aggregator.decisions import peering
from emberfl_aggregator.decisions.merging import guard, screening
from emberfl_aggregator.decisions.merging.averaging import Update, average
from emberfl_aggregator.decisions.merging.merge import Contribution, Merged, MergeState, absurd
from emberfl_aggregator.decisions.merging.sparse_model import with_remainder
from emberfl_aggregator.decisions.merging.summary import Summariser
from emberfl_aggregator.decisions.peering import Peer, Peering
from emberfl_aggregator.service import queries
from emberfl_aggregator.service.access import peers
from emberfl_aggregator.service.context import Aggregator, Transaction
from emberfl_aggregator.store.tables import JobRow, RoundRow
from emberfl_shared.errors import BadBlobError
from emberfl_shared.tensors import Tensors
from emberfl_shared.views import ENDED

WAITING = "; waiting for the model of "


class WaitingError(Exception):
    """The round is tried again when a peer has news, and with the next chores."""


def state_of(job: JobRow) -> Peering:
    state = Peering.model_validate(job.peering or {})
    return state if state.run == job.rounds_before else Peering(run=job.rounds_before)


def keep(job: JobRow, state: Peering) -> None:
    job.peering = state.model_dump(exclude_defaults=True)


def why_alone(job: JobRow) -> str | None:
    return peering.why_alone(queries.spec_of(job), from_upstream=bool(job.upstream))


def needed_models(job: JobRow) -> set[str]:
    if not job.peering:
        return set()
    state = Peering.model_validate(job.peering)
    theirs = (p.model for p in state.peers.values() if p.arrived and job.state not in ENDED)
    return {*state.models[-peering.KEPT_MODELS :], *filter(None, theirs)}


def with_peers(aggregator: Aggregator, row: RoundRow, merged: Merged, samples: int) -> Merged:
    """A round's own mean is offered. Once its passes are done, it is made again and gives way."""
    with aggregator.database.read() as session:
        job = session.get_one(JobRow, row.job)
        names = _members(session, job)
    if not names or why_alone(job):
        return merged
    # Under `sparse`, mixing rounded models would make each correction again until it had been
    # sent, and the peers would swing ever further apart.
    models, layout = aggregator.models, aggregator.models.layout(job.name, job.layout_sha256)
    owed = models.read(job.name, job.optimizer) if job.optimizer else {}
    own = models.save(job.name, with_remainder(merged.model, layout, owed))
    state, number = state_of(job), row.number - job.rounds_before
    if state.round != number or state.models[:1] != [own]:  # An update may have been withdrawn.
        with aggregator.transaction() as tx:
            job, state = _amending(tx, row)
            is_last = row.number >= queries.last_round_of(job)
            state.round, state.models, state.since = number, [own], tx.now
            state.passes = peering.LAST_PASSES if is_last else peering.PASSES
            state.samples, state.typical_norm = max(samples, 1), merged.state.typical_norm
            state.peers = {name: state.peers.get(name, Peer()) for name in names}
            keep(job, state)
        state = make_passes(aggregator, row)
    mixed = models.load(job.name, state.models[-1])
    return replace(merged, model=with_remainder(mixed, layout, owed, -1))


def make_passes(aggregator: Aggregator, row: RoundRow) -> Peering:
    """All that the round still lacks, or else it raises WaitingError."""
    while True:
        with aggregator.database.read() as session:
            job = session.get_one(JobRow, row.job)
            state = state_of(job)
            if not (state.is_mixing and state.run + state.round == row.number):
                return state
            present = {name: state.peers.get(name, Peer()) for name in _members(session, job)}
            reason = session.get_one(RoundRow, (row.job, row.number)).reason
        due = [name for name, peer in present.items() if peering.is_due(state, peer)]
        spec, now = queries.spec_of(job), aggregator.clock()
        awaited = [n for n in due if peering.is_awaited(spec, state, present[n], row.deadline, now)]
        if awaited:
            if not reason.endswith(told := WAITING + ", ".join(awaited)):
                with aggregator.transaction() as tx:
                    _explain(tx, row, told)
            raise WaitingError
        come = {name: peer for name, peer in present.items() if peering.has_come(state, peer)}
        mixed, faults = _mix(aggregator, job, row, state, come)
        with aggregator.transaction() as tx:
            job, latest = _amending(tx, row)
            if latest.models == state.models:  # Or else another replica was first.
                _record_pass(tx, job, row, latest, due, come, faults)
                latest.models.append(mixed)
                keep(job, latest)


def forgive_outage(tx: Transaction) -> None:
    """After a start, peers have their whole time again."""
    for row in queries.unclosed_rounds(tx.session):
        job = tx.session.get_one(JobRow, row.job)
        if (state := state_of(job)).is_mixing:
            state.since = tx.now
            keep(job, state)


def set_fault(tx: Transaction, job: JobRow, name: str, peer: Peer, fault: str | None) -> None:
    if fault and fault != peer.fault:
        story = f"job {job.name} does without the peer {name}: {fault}"
        tx.tell("notice", story, job=job.name, device=name)
    peer.fault = fault


def _members(session: Session, job: JobRow) -> list[str]:
    """Without those that have turned this aggregator away."""
    return [
        peer.name
        for peer in peers.neighbours(session)
        if not (peer.why_not_in(job) or all(link.error for link in peer.links))
    ]


def _amending(tx: Transaction, row: RoundRow) -> tuple[JobRow, Peering]:
    if tx.session.get_one(RoundRow, (row.job, row.number)).state != "averaging":
        raise WaitingError
    tx.wake.update(peers.link_names(tx.session))
    job = tx.session.get_one(JobRow, row.job)
    return job, state_of(job)


def _explain(tx: Transaction, row: RoundRow, more: str) -> None:
    current = tx.session.get_one(RoundRow, (row.job, row.number))
    current.reason = current.reason.partition(WAITING)[0] + more


def _mix(
    aggregator: Aggregator, job: JobRow, row: RoundRow, state: Peering, come: dict[str, Peer]
) -> tuple[str, dict[str, str]]:
    """The model after this pass, and why some peers' are not in it."""
    spec, models, faults = queries.spec_of(job), aggregator.models, {}
    own = models.load(job.name, state.models[-1])

    def weighted() -> Iterator[tuple[float, Update]]:
        yield 1.0, own.items()
        for name, peer in come.items():
            assert peer.model and peer.offer
            try:
                theirs = models.read(job.name, peer.model)
                fault = _fault_in(aggregator, job, state, own, theirs)
            except (BadBlobError, FileNotFoundError) as error:
                fault = str(error)
            if fault:
                faults[name] = f"its model was left out, as {fault}"
            else:
                yield peering.share(spec, state, peer.offer, row.updates), theirs.items()

    return (models.save(job.name, average(weighted())) if come else state.models[-1]), faults


def _fault_in(
    aggregator: Aggregator, job: JobRow, state: Peering, own: Tensors, theirs: Tensors
) -> str | None:
    """As an update is screened and guarded."""
    shapes = [{name: (t.dtype, t.shape) for name, t in model.items()} for model in (own, theirs)]
    if shapes[0] != shapes[1]:
        return "its tensors are not the job's"
    spec, layout = queries.spec_of(job), aggregator.models.layout(job.name, job.layout_sha256)
    summariser = Summariser(layout, own)
    if fault := screening.fault_in_tensors(summariser.watch(theirs.items()), own):
        return fault
    update = Contribution(1, 0, summariser.summary(), lambda: own, theirs.items)
    if spec.guard or spec.masked:  # Masks hide updates from the guard, and not this.
        found = absurd(layout, own, [update], MergeState(typical_norm=state.typical_norm))
        return found[0].removeprefix(guard.LEFT_OUT).strip() if found else None
    return None


def _record_pass(
    tx: Transaction,
    job: JobRow,
    row: RoundRow,
    state: Peering,
    due: list[str],
    come: dict[str, Peer],
    faults: dict[str, str],
) -> None:
    _explain(tx, row, "")
    for name in due:
        if not (peer := state.peers.setdefault(name, Peer())).given_up:
            peer.given_up, why = True, peering.why_missed(peer, tx.now)
            story = f"round {row.number} of {job.name} goes on without the peer {name}: {why}"
            tx.tell("peer_missed", story, job=job.name, number=row.number, device=name)
    for name, used in come.items():
        peer = state.peers[name]
        peer.spent = used.model
        peer.counted_in = peer.counted_in if name in faults else row.number
        set_fault(tx, job, name, peer, faults.get(name))
