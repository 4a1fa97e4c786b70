"""A device joins the fleet with a join token, and brings its own credential."""

from sqlmodel import col, delete, select, update

from emberfl_aggregator.service.access import peers
from emberfl_aggregator.service.context import Aggregator, Transaction
from emberfl_aggregator.service.devices import check_ins, device_actions, sites
from emberfl_aggregator.service.refusals import ConflictError, UnauthenticatedError
from emberfl_aggregator.store.tables import (
    AssignmentRow,
    DeviceRow,
    LabelCheckRow,
    ParticipantRow,
    TokenRow,
)
from emberfl_shared.durations import spoken
from emberfl_shared.wire.masking import MAX_HOLDERS
from emberfl_shared.wire.protocol import Enrolment
from emberfl_shared.wire.trust import hash_secret


def enrol(aggregator: Aggregator, enrolment: Enrolment) -> None:
    """A repeat succeeds and spends nothing. A revoked device's name may be taken again."""
    credential = hash_secret(enrolment.credential)
    with aggregator.transaction() as tx:
        query = select(DeviceRow).where(DeviceRow.credential_sha256 == credential)
        if known := tx.session.exec(query).first():
            if known.revoked:
                raise UnauthenticatedError("this device was revoked; join from a new home folder")
            if known.name != enrolment.name:
                raise ConflictError(f"this device has already joined as {known.name!r}")
            _take_key(tx, known, enrolment.holder_key)
            return
        token = _spend(tx, enrolment.join_secret)
        namesake = tx.session.get(DeviceRow, enrolment.name)
        if namesake and not namesake.revoked:
            raise ConflictError(
                f"the name {enrolment.name!r} is taken; choose another, or free it with "
                f"`emberfl device revoke {enrolment.name}`"
            )
        device = DeviceRow(
            name=enrolment.name,
            credential_sha256=credential,
            last_seen=tx.now,
            expected_by=tx.now + tx.heartbeats.silence_allowed(working=True),
        )
        sites.admit(tx.session, device, enrolment.site)
        if enrolment.peer:
            peers.admit(device)
        device = tx.session.merge(device)
        tx.session.flush()
        if namesake:
            _forget_predecessor(tx, device.name)
        check_ins.set_offers(tx, device.name, [] if enrolment.peer else enrolment.tasks)
        device_actions.set_labels(tx, device.name, token.labels)
        story = f"{device.name} joined{' as a peer' * enrolment.peer}"
        story += ", under the name of a revoked device" * bool(namesake)
        tx.tell("joined", story, device=device.name)
        _take_key(tx, device, enrolment.holder_key)


def _take_key(tx: Transaction, device: DeviceRow, key: str | None) -> None:
    """A new key stands for a new key holder, and rounds that need the old one start again."""
    if key and key != device.holder_key:
        holds_one = (~col(DeviceRow.revoked), col(DeviceRow.holder_key).is_not(None))
        query = select(DeviceRow.holder_key, DeviceRow.name).where(DeviceRow.name != device.name)
        others = dict(tx.session.exec(query.where(*holds_one)).all())
        if key in others:
            raise ConflictError(f"{others[key]} holds that key; join from a new home folder")
        if len(others) >= MAX_HOLDERS:
            raise ConflictError(f"a fleet has at most {MAX_HOLDERS} key holders; revoke one first")
        device.holder_key = key
        tx.tell("notice", f"{device.name} is a key holder, with the key {key}", device=device.name)


def _forget_predecessor(tx: Transaction, name: str) -> None:
    """A name keeps its place in each job's queue, and nothing else of the old device."""
    kept = {"job", "device", "last_round"}
    fresh = ParticipantRow(job="", device=name).model_dump(exclude=kept)
    own_rows = col(ParticipantRow.device) == name
    tx.session.exec(update(ParticipantRow).where(own_rows).values(fresh))
    own_work = col(AssignmentRow.device) == name
    tx.session.exec(update(AssignmentRow).where(own_work).values(of_namesake=True))
    tx.session.exec(delete(LabelCheckRow).where(col(LabelCheckRow.device) == name))


def _spend(tx: Transaction, secret: str) -> TokenRow:
    token = tx.session.get(TokenRow, hash_secret(secret))
    remedy = "make another with `emberfl token create`"
    if token is None or token.kind != "join":
        raise UnauthenticatedError(f"this aggregator did not issue the join token; {remedy}")
    if token.expires_at is not None and token.expires_at <= tx.now:
        ago = spoken(tx.now - token.expires_at)
        raise UnauthenticatedError(f"the join token expired {ago} ago; {remedy}")
    if not token.uses_left:
        raise UnauthenticatedError(f"the join token is used up; {remedy}")
    token.uses_left -= 1
    return token
