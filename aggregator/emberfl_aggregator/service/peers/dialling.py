"""`emberfl serve --peer`: a thread for each token, which keeps its link up in both directions."""

import asyncio
import logging
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

from emberfl_aggregator.service.access import memberships, peers
from emberfl_aggregator.service.context import Aggregator
from emberfl_aggregator.service.peers import exchange
from emberfl_aggregator.service.refusals import ForbiddenError
from emberfl_aggregator.store.stores import Stores
from emberfl_aggregator.store.tables import DeviceRow
from emberfl_shared.client.joining import NotReachedError
from emberfl_shared.client.link import Link, RefusedError, UnreachableError
from emberfl_shared.errors import EmberError
from emberfl_shared.wire.peers import HOLD_SECONDS, PART_BYTES, News, Part, pin_of
from emberfl_shared.wire.trust import JoinToken, hash_secret, new_secret

log = logging.getLogger(__name__)

RETRY_SECONDS = 2.0
UNDIALLED = "`emberfl serve` was started without its --peer token; give that again, or revoke it"


class Dialler:
    def __init__(self, aggregator: Aggregator, stores: Stores, token: JoinToken) -> None:
        self._aggregator, self._stores, self._token = aggregator, stores, token
        self._pin = pin_of(token.ca_sha256, token.server_name, token.addresses)
        if self._pin == exchange.own_pin(aggregator):
            raise EmberError("--peer takes a token of another aggregator, and this is its own")
        self.name = self._make_row()

    def run(self, stopping: threading.Event) -> None:
        pause = 0.0
        while not stopping.wait(pause):
            try:
                pause = self._dial(stopping)
            except Exception:
                pause = HOLD_SECONDS
                if not stopping.is_set():
                    log.exception("the link to %s failed, and will be tried again", self.name)

    def _dial(self, stopping: threading.Event) -> float:
        """Until the link breaks. Gives the seconds to wait."""
        aggregator = self._aggregator
        try:
            own = exchange.tell(aggregator, self.name)  # A peer that is set aside is not called.
            joined = memberships.join(
                self._stores, exchange.membership_key(self._pin), self._token, None, peer=True
            )
            if own.calls_with != hash_secret(joined.credential):
                with aggregator.transaction() as tx:  # A peer that calls too must hear of it now.
                    tx.wake.update(peers.link_names(tx.session))
            asyncio.run(self._keep_up(joined, stopping))
        except ForbiddenError:
            pass
        except (NotReachedError, UnreachableError) as error:
            self._note(unreachable=" ".join(str(error).split()))
            return min(RETRY_SECONDS, aggregator.heartbeats.heartbeat)
        except (EmberError, RefusedError) as refusal:
            is_old = isinstance(refusal, RefusedError) and refusal.status == 404
            cause = "its release has no peers, so upgrade it" if is_old else str(refusal)[:500]
            self._note(refusal=f"the peer refuses this aggregator: {cause}")
        return aggregator.heartbeats.heartbeat

    async def _keep_up(self, joined: memberships.Joined, stopping: threading.Event) -> None:
        aggregator, heard = self._aggregator, None
        tried: list[Part] = []
        async with joined.link() as link:
            await self._reach(link)
            while not stopping.is_set():
                with aggregator.wakeups.listen(self.name) as woken:
                    own = exchange.tell(aggregator, self.name)
                    heard = heard if own.wants in ([], tried) else None
                    asking = asyncio.ensure_future(_ask(link, own, heard))
                    if heard:  # Only a held call gives way, so that some answers do get through.
                        waking = asyncio.ensure_future(woken.wait())
                        await asyncio.wait([asking, waking], return_when=asyncio.FIRST_COMPLETED)
                        waking.cancel()
                        if asking.cancel():
                            heard = None
                            continue
                    news = await asking
                exchange.hear(aggregator, self.name, news)
                heard, tried = news.sha256, exchange.tell(aggregator, self.name).wants
                await asyncio.gather(self._fetch(link, tried), self._send(link, news.wants))

    async def _reach(self, link: Link) -> None:
        """A call that fails moves the link on to the peer's next address."""
        for _ in link.addresses[1:]:
            with suppress(UnreachableError):
                async with link.request("GET", "/health", expect=(200,)):
                    return

    async def _fetch(self, link: Link, parts: Sequence[Part]) -> None:
        for part in parts:
            with suppress(RefusedError, EmberError):  # The next news says what holds now.
                content = b""
                async with link.request("GET", part.path, expect=(200,)) as reply:
                    async for chunk in reply.aiter_raw():
                        if len(content := content + chunk) > PART_BYTES:
                            break
                exchange.accept_part(self._aggregator, self.name, part, content)

    async def _send(self, link: Link, parts: Sequence[Part]) -> None:
        for part in parts:
            with suppress(RefusedError, EmberError):
                content = exchange.read_part(self._aggregator, self.name, part)
                async with link.request("PUT", part.path, content, expect=(204,)) as reply:
                    await reply.aread()

    def _note(self, *, unreachable: str | None = None, refusal: str | None = None) -> None:
        with self._aggregator.transaction() as tx:
            row = tx.session.get_one(DeviceRow, self.name)
            known = peers.link_of(row)
            if refusal and refusal != row.error:
                tx.tell("notice", f"{row.name}: {refusal}", device=row.name)
                row.error, tx.chores = refusal, True
            if unreachable and not known.unreachable:
                log.warning("the peer %s is out of reach: %s", row.name, unreachable)
            known.unreachable = unreachable
            row.peer, row.expected_by = known.model_dump(), 0

    def _make_row(self) -> str:
        """A new token stands for the operator's trust, and so undoes a revocation."""
        link = peers.PeerLink(token_sha256=hash_secret(self._token.secret), pin=self._pin)
        host = re.sub(r"[^A-Za-z0-9.-]", "", urlsplit(self._token.addresses[0]).hostname or "")
        name = f"{host.lstrip('.-')[:50] or 'peer'}-{self._pin[:6]}"
        with self._aggregator.transaction() as tx:
            for row in (neighbour.links[0] for neighbour in peers.neighbours(tx.session)):
                if (known := peers.link_of(row)).token_sha256 and known.pin == self._pin:
                    if known.token_sha256 == link.token_sha256:
                        return row.name
                    link.reached, row.revoked, row.error = known.reached, False, None
                    break
            else:
                if tx.session.get(DeviceRow, name):
                    raise EmberError(f"--peer: a device has taken the peer's name, {name}")
                row = DeviceRow(name=name, credential_sha256="", last_seen=tx.now, expected_by=0)
                tx.session.add(row)
            row.credential_sha256 = hash_secret(new_secret())  # Nobody calls with it.
            peers.admit(row, link)
            return row.name


async def _ask(link: Link, own: News, heard: str | None) -> News:
    told = own.model_copy(update={"heard": heard})
    return await link.ask("POST", "/device/peer/news", told, News, 2 * HOLD_SECONDS)


def _note_undialled(aggregator: Aggregator, pins: set[str]) -> None:
    with aggregator.transaction() as tx:
        for row in (neighbour.links[0] for neighbour in peers.neighbours(tx.session)):
            if (known := peers.link_of(row)).token_sha256:
                known.unreachable = None if known.pin in pins else UNDIALLED
                row.peer = known.model_dump()


@contextmanager
def running(aggregator: Aggregator, stores: Stores, tokens: Sequence[JoinToken]) -> Iterator[None]:
    pins = {pin_of(token.ca_sha256, token.server_name, token.addresses) for token in tokens}
    if len(pins) < len(tokens):
        raise EmberError("two tokens of --peer are of one aggregator; keep the newer")
    _note_undialled(aggregator, pins)
    stopping = threading.Event()
    for dialler in [Dialler(aggregator, stores, token) for token in tokens]:
        threading.Thread(target=dialler.run, args=[stopping], name="peer", daemon=True).start()
    try:
        yield
    finally:
        stopping.set()
