"""Who may call: the operator's token, join tokens, and each device's credential."""

import logging
from datetime import datetime, timezone

from sqlmodel import col, delete, select

from emberfl_aggregator.service import check_ins
from emberfl_aggregator.service.context import Aggregator, Change
from emberfl_aggregator.service.refusals import ConflictError, UnauthenticatedError
from emberfl_aggregator.store.tables import DeviceRow, TokenRow
from emberfl_shared.durations import spoken
from emberfl_shared.protocol import Enrolment
from emberfl_shared.trust import JoinToken, fingerprint, hash_secret, new_secret
from emberfl_shared.views import TokenRequest, TokenView

log = logging.getLogger(__name__)


def set_operator_token(aggregator: Aggregator, token: str) -> None:
    with aggregator.change() as change:
        change.session.exec(delete(TokenRow).where(col(TokenRow.kind) == "operator"))
        change.session.add(TokenRow(sha256=hash_secret(token), kind="operator"))


def check_operator(aggregator: Aggregator, token: str) -> None:
    with aggregator.database.read() as session:
        row = session.get(TokenRow, hash_secret(token))
        if row is None or row.kind != "operator":
            raise UnauthenticatedError("that is not this aggregator's operator token")


def identify_device(aggregator: Aggregator, credential: str) -> str:
    with aggregator.database.read() as session:
        device = session.exec(
            select(DeviceRow.name, DeviceRow.revoked).where(
                DeviceRow.credential_sha256 == hash_secret(credential)
            )
        ).first()
    if device is None:
        raise UnauthenticatedError("this aggregator does not know the device; join it again")
    if device[1]:
        raise UnauthenticatedError("the operator has revoked this device")
    return device[0]


def create_join_token(aggregator: Aggregator, request: TokenRequest) -> TokenView:
    trust = aggregator.trust
    token = JoinToken(
        addresses=aggregator.addresses,
        ca_sha256=fingerprint(trust.ca) if trust.ca else None,
        server_name=trust.server_name,
        secret=new_secret(),
    )
    with aggregator.change() as change:
        expires_at = change.now + request.lifetime
        change.session.add(
            TokenRow(
                sha256=hash_secret(token.secret),
                kind="join",
                expires_at=expires_at,
                uses_left=request.uses,
            )
        )
    expiry = datetime.fromtimestamp(expires_at, timezone.utc)
    return TokenView(token=token.encode(), uses=request.uses, expires_at=expiry)


def enrol(aggregator: Aggregator, enrolment: Enrolment) -> None:
    """A repeat succeeds and spends nothing. A revoked device's name may be taken again."""
    credential = hash_secret(enrolment.credential)
    with aggregator.change() as change:
        query = select(DeviceRow).where(DeviceRow.credential_sha256 == credential)
        if known := change.session.exec(query).first():
            if known.revoked:
                raise UnauthenticatedError("this device was revoked; join from a new home folder")
            if known.name != enrolment.name:
                raise ConflictError(f"this device has already joined as {known.name!r}")
            return
        _spend(change, enrolment.join_secret)
        namesake = change.session.get(DeviceRow, enrolment.name)
        if namesake and not namesake.revoked:
            raise ConflictError(
                f"the name {enrolment.name!r} is taken; choose another, or free it with "
                f"`emberfl device revoke {enrolment.name}`"
            )
        device = DeviceRow(
            name=enrolment.name,
            credential_sha256=credential,
            last_seen=change.now,
            expected_by=change.now + change.pace.silence_allowed(working=True),
        )
        change.session.merge(device)
        change.session.flush()
        check_ins.set_offers(change, device.name, enrolment.tasks)
    log.info("device %s joined", enrolment.name)


def _spend(change: Change, secret: str) -> None:
    token = change.session.get(TokenRow, hash_secret(secret))
    remedy = "make another with `emberfl token create`"
    if token is None or token.kind != "join":
        raise UnauthenticatedError(f"this aggregator did not issue the join token; {remedy}")
    if token.expires_at is not None and token.expires_at <= change.now:
        ago = spoken(change.now - token.expires_at)
        raise UnauthenticatedError(f"the join token expired {ago} ago; {remedy}")
    if not token.uses_left:
        raise UnauthenticatedError(f"the join token is used up; {remedy}")
    token.uses_left -= 1
