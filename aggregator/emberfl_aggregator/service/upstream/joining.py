"""Becoming a site, and ceasing to be one."""

from typing import NamedTuple

from sqlmodel import select

from emberfl_aggregator.service.access import memberships
from emberfl_aggregator.service.context import Aggregator
from emberfl_aggregator.service.devices.sites import CONTACT, UPSTREAM
from emberfl_aggregator.service.models import promotions
from emberfl_aggregator.service.rounds.site_rounds import IS_FROM_ABOVE
from emberfl_aggregator.service.upstream import series
from emberfl_aggregator.store.stores import Stores
from emberfl_aggregator.store.tables import ConstantRow, JobRow
from emberfl_shared.errors import EmberError
from emberfl_shared.wire.trust import JoinToken, fingerprint


class Upstream(NamedTuple):
    token: JoinToken | None  # None leaves the present one.
    name: str | None = None


def arrange(aggregator: Aggregator, stores: Stores, wanted: Upstream | None) -> None:
    """At a start. If nothing is asked for, it stays as it was."""
    if wanted and wanted.token:
        _join(aggregator, stores, wanted.token, wanted.name)
    elif wanted:
        _leave(aggregator)


def _join(aggregator: Aggregator, stores: Stores, token: JoinToken, name: str | None) -> None:
    if aggregator.database.is_shared:
        raise EmberError("a site is one process, which keeps its state in SQLite; drop --database")
    with aggregator.database.read() as session:
        known, site_id = memberships.read(session, UPSTREAM), memberships.own_id(session)
    trust = aggregator.trust
    is_own_ca = token.ca_sha256 == (fingerprint(trust.ca) if trust.ca else None)
    if is_own_ca and (trust.server_name or set(token.addresses) & set(aggregator.addresses)):
        raise EmberError("--upstream: this aggregator made the token itself, which would be a loop")
    if known and not known.is_with_maker_of(token):
        raise EmberError(
            f"--upstream: this is a site of another aggregator, at {known.addresses[0]}; start it "
            "once with --upstream none to leave that one"
        )
    try:
        memberships.join(stores, UPSTREAM, token, name, site=site_id)
    except EmberError as error:
        raise EmberError(f"--upstream: {error}") from None


def _leave(aggregator: Aggregator) -> None:
    """The upstream's jobs end here, and keep their models. Those that it promoted stay too."""
    with aggregator.transaction() as tx:
        if memberships.read(tx.session, UPSTREAM) is None:
            return
        for job in tx.session.exec(select(JobRow).where(IS_FROM_ABOVE)).all():
            series.end(tx, job, "cancelled", "this site has left its upstream")
            job.upstream = None
        for model in promotions.from_above(tx.session):
            model.actor = f"{promotions.FROM_ABOVE}, since left"
        memberships.forget(tx.session, UPSTREAM)
        if contact := tx.session.get(ConstantRow, CONTACT):
            tx.session.delete(contact)
        tx.tell("notice", "this aggregator has left its upstream")
