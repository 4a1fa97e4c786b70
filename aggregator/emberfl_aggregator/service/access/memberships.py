"""This aggregator's own credentials at others, which it has joined as a device would."""

import re
import socket
from typing import Any

from pydantic import Field
from sqlmodel import Session

from emberfl_aggregator.store.stores import OWNER_KEY, Stores
from emberfl_aggregator.store.tables import ConstantRow
from emberfl_shared.client.joining import Membership, NotAdmittedError, enrol
from emberfl_shared.client.link import Link
from emberfl_shared.errors import EmberError
from emberfl_shared.settings_file import validate
from emberfl_shared.wire.protocol import Enrolment
from emberfl_shared.wire.trust import JoinToken, hash_secret, new_secret


class Joined(Membership):
    credential: str = Field(repr=False)
    token_sha256: str  # of the join token's secret

    def link(self) -> Link:
        return Link(self, list(self.addresses), self.credential)


def own_id(session: Session) -> str:
    """It stays through restarts and restores."""
    return hash_secret(session.get_one(ConstantRow, OWNER_KEY).value)[:16]


def default_name(session: Session) -> str:
    """Several aggregators may share a host name."""
    host = re.sub(r"[^A-Za-z0-9-]", "", socket.gethostname().partition(".")[0]).lstrip("-")
    return f"{host[:40] or 'aggregator'}-{own_id(session)[:4]}"


def read(session: Session, key: str) -> Joined | None:
    row = session.get(ConstantRow, key)
    return Joined.model_validate_json(row.value) if row else None


def save(session: Session, key: str, joined: Joined) -> None:
    session.merge(ConstantRow(name=key, value=joined.model_dump_json()))


def forget(session: Session, key: str) -> None:
    for name in (key, _next_credential(key)):
        if row := session.get(ConstantRow, name):
            session.delete(row)


def join(stores: Stores, key: str, token: JoinToken, name: str | None, **fields: Any) -> Joined:
    """Safe to repeat after a cut at any point. With the token of last time it makes no call.

    `fields` are further ones of the enrolment. Another token of the same aggregator brings its
    present addresses, and after a revocation a new credential.
    """
    with stores.database.read() as session:
        known, usual_name = read(session, key), default_name(session)
    name, token_sha256 = name or (known.name if known else usual_name), hash_secret(token.secret)
    if known and (known.token_sha256, known.name) == (token_sha256, name):
        return known
    if known and not known.is_with_maker_of(token):
        raise EmberError(f"this aggregator has joined another one, at {known.addresses[0]}")

    def enrolled(credential: str) -> Joined:
        told = {"join_secret": token.secret, "name": name, "credential": credential, "tasks": []}
        membership = enrol(token, validate(Enrolment, told | fields))
        return Joined(**dict(membership), credential=credential, token_sha256=token_sha256)

    try:
        joined = enrolled(known.credential) if known else None
    except NotAdmittedError:
        joined = None
    # A credential is on disk before it is sent, so that a lost reply can be asked for again.
    joined = joined or enrolled(stores.constant(_next_credential(key), new_secret))
    with stores.database.write() as session:
        if spent := session.get(ConstantRow, _next_credential(key)):
            session.delete(spent)
        save(session, key, joined)
    return joined


def _next_credential(key: str) -> str:
    return f"next credential for {key}"
