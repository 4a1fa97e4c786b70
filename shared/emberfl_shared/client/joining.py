"""Enrolling with an aggregator, from one of its join tokens."""

import asyncio
import ssl

import httpx

from emberfl_shared.client.link import Link, RefusedError, UnreachableError
from emberfl_shared.errors import EmberError
from emberfl_shared.fields import Name
from emberfl_shared.wire.protocol import Enrolment
from emberfl_shared.wire.proxies import Transport
from emberfl_shared.wire.trust import JoinToken, Trust, fingerprint

MAX_CA_BYTES = 1 << 16


class Membership(Trust):
    """The aggregator that this device has joined, and under which name."""

    name: Name
    addresses: list[str]

    def is_with_maker_of(self, token: JoinToken) -> bool:
        same_ca = token.ca_sha256 == (fingerprint(self.ca) if self.ca else None)
        # Only an aggregator's own CA, which comes with a fixed name, is its alone.
        return same_ca and bool(self.server_name or set(token.addresses) & set(self.addresses))


class NotReachedError(EmberError):
    """None of a token's addresses answered."""


class NotAdmittedError(EmberError):
    """The aggregator accepts neither the token nor the credential."""


def enrol(token: JoinToken, enrolment: Enrolment) -> Membership:
    """Safe to repeat, if the credential was stored before it was first sent."""
    causes = []
    for address in token.addresses:
        try:
            membership = Membership(
                name=enrolment.name,
                addresses=list(dict.fromkeys([address, *token.addresses])),
                ca=_fetch_ca(address, token.ca_sha256) if token.ca_sha256 else None,
                server_name=token.server_name,
            )
            asyncio.run(_send(membership, enrolment))
        except (UnreachableError, httpx.HTTPError, httpx.InvalidURL) as error:
            causes.append(f"{address}: {error}")
        except RefusedError as refusal:
            raise (NotAdmittedError if refusal.status == 401 else EmberError)(
                refusal.detail
            ) from None
        else:
            return membership
    raise NotReachedError("cannot reach the aggregator\n  " + "\n  ".join(causes))


def _fetch_ca(address: str, pinned: str) -> str:
    """Unverified, and with no secret: the hash in the token is what vouches for the answer."""
    url, plain = f"{address}/v1/enrolment/ca", {"accept-encoding": "identity"}
    with (
        httpx.Client(transport=Transport(address, verify=False), timeout=10) as client,
        client.stream("GET", url, headers=plain) as reply,
    ):
        start = next(reply.iter_raw(MAX_CA_BYTES), b"")  # Whatever answers may never stop.
    try:
        if fingerprint(pem := start.decode()) == pinned:
            # Rebuilt from what was hashed, so that no second certificate rides along.
            return ssl.DER_cert_to_PEM_cert(ssl.PEM_cert_to_DER_cert(pem))
    except ValueError:
        pass
    raise UnreachableError("what answers there is not the aggregator that made the token")


async def _send(membership: Membership, enrolment: Enrolment) -> None:
    async with Link(membership, membership.addresses, credential=None) as link:
        await link.tell("POST", "/enrolment", enrolment)
