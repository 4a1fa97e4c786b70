"""`emberfl serve`: puts the parts together and runs them under uvicorn."""

import asyncio
import logging
import signal
import socket
import ssl
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import uvicorn
from pydantic import ValidationError

from emberfl_aggregator.server import addresses, process
from emberfl_aggregator.server.certificates import (
    OperatorCertificate,
    OwnAuthority,
    mended,
    new_authority,
)
from emberfl_aggregator.service.access import credentials, revocations
from emberfl_aggregator.service.context import KEEP_HISTORY_SECONDS, Aggregator, Heartbeats
from emberfl_aggregator.service.peers import dialling
from emberfl_aggregator.service.refusals import UnauthenticatedError
from emberfl_aggregator.service.upkeep import background, webhook
from emberfl_aggregator.service.upstream import joining, uplink
from emberfl_aggregator.store.blobs import FolderStore
from emberfl_aggregator.store.stores import Stores, StoreUrls, holding
from emberfl_aggregator.web import connections
from emberfl_aggregator.web.app import create_app
from emberfl_shared.errors import EmberError
from emberfl_shared.system.durable import write_durably
from emberfl_shared.system.logs import event
from emberfl_shared.system.service_manager import keep_notified
from emberfl_shared.wire.trust import PROFILE_FILE, JoinToken, Profile, hash_secret, new_secret

log = logging.getLogger(__name__)

RENEWAL_SECONDS = 86_400
# Longer than a client keeps an idle connection, so that it is never this side that hangs up.
KEEP_ALIVE_SECONDS = 75


class _Server(uvicorn.Server):
    def __init__(self, aggregator: Aggregator, identity: OwnAuthority | OperatorCertificate):
        self._aggregator, self._identity = aggregator, identity
        self._tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self._tls.num_tickets = 0  # No client resumes a session, and a handshake costs less.
        identity.load_into(self._tls)
        super().__init__(
            uvicorn.Config(
                create_app(aggregator),
                ssl_context_factory=lambda _config, _default: self._tls,
                lifespan="off",
                ws="none",
                http=connections.Http,
                backlog=4096,
                log_config=None,
                access_log=False,
                proxy_headers=False,  # A caller could name a new address with each request.
                server_header=False,
                date_header=False,
                timeout_keep_alive=KEEP_ALIVE_SECONDS,
                timeout_graceful_shutdown=3,
            )
        )

    async def main_loop(self) -> None:
        reaping = connections.close_stalled(self.server_state.connections)
        chores = (self._renew_daily(), keep_notified(), reaping, process.collect_garbage_seldom())
        tasks = list(map(asyncio.create_task, chores))
        await super().main_loop()
        for task in tasks:
            task.cancel()

    async def on_tick(self, counter: int) -> bool:
        crowded = len(self.server_state.connections) > connections.FEW_CONNECTIONS
        process.fit_the_heap(crowded=crowded)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._aggregator.stopping = True
        self._aggregator.wakeups.wake(None)
        await super().shutdown(sockets)

    async def _renew_daily(self) -> None:
        while True:
            await asyncio.sleep(RENEWAL_SECONDS)
            try:
                self._identity.load_into(self._tls)
            except (OSError, EmberError) as error:
                log.error("the certificate in use was not renewed: %s", error)


def serve(
    urls: StoreUrls,
    listen: str,
    advertise: list[str],
    heartbeats: Heartbeats,
    certificate: OperatorCertificate | None = None,
    webhook_url: str | None = None,
    keep_history: float = KEEP_HISTORY_SECONDS,
    peers: Sequence[JoinToken] = (),
    upstream: joining.Upstream | None = None,
) -> None:
    advertised = [addresses.checked(address) for address in advertise]
    if certificate and not advertised:
        raise EmberError("with your own certificate, --advertise an address that it names")
    webhook_url = webhook_url and webhook.checked(webhook_url)
    state = urls.state
    process.allow_many_connections()
    process.fit_the_heap(crowded=False)
    process.shorten_switch_interval()
    with holding(state), addresses.bind(listen) as listener:
        advertised = advertised or addresses.default_addresses(listener)
        url = advertised[0] if certificate else addresses.local_url(listener)
        hosts = ["localhost", *map(addresses.host_of, [url, *advertised])]
        stores = Stores(urls)
        stores.claim()
        if isinstance(stores.blobs, FolderStore) and not stores.database.is_shared:
            stores.blobs.drop_unfinished()
        _keep_the_revoked_out(stores)
        identity = certificate or OwnAuthority(_authority(stores), state / "tls", hosts)
        aggregator = Aggregator(stores, advertised, identity.trust(), heartbeats)
        aggregator.keep_history = keep_history
        joining.arrange(aggregator, stores, upstream)
        server = _Server(aggregator, identity)
        posting = webhook.running(aggregator, webhook_url) if webhook_url else nullcontext()
        with (
            background.running(aggregator),
            posting,
            dialling.running(aggregator, stores, peers),
            uplink.running(aggregator),
        ):
            _write_profile(aggregator, state / PROFILE_FILE, url)
            up = event("up", port=listener.getsockname()[1])
            log.info("serving at %s", ", ".join(advertised), extra=up)
            log.info("operator's profile: %s", state / PROFILE_FILE)
            # uvicorn raises a signal again once it has stopped; this lets us tidy up first.
            for stop in (signal.SIGINT, signal.SIGTERM):
                signal.signal(stop, server.handle_exit)
            server.run([listener])
        aggregator.database.close()


def _keep_the_revoked_out(stores: Stores) -> None:
    """The database may have been put back by other means than `emberfl restore`."""
    revoked = revocations.complete(stores)
    with stores.database.write() as session:
        for note in revocations.enforce(session, revoked):
            log.warning("%s", note)


def _authority(stores: Stores) -> str:
    authority = stores.constant("ca", new_authority)
    return authority + stores.constant("mended ca", lambda: mended(authority))


def _write_profile(aggregator: Aggregator, path: Path, url: str) -> None:
    """Deleting the file is how an operator's token is replaced."""
    try:
        token = Profile.model_validate_json(path.read_bytes()).token
        credentials.identify_caller(aggregator, hash_secret(token))
    except (FileNotFoundError, ValidationError, UnauthenticatedError):
        token, name = new_secret(), credentials.PROFILE_TOKEN
        # Each replica has a file of its own, and must not withdraw the others' tokens.
        shared = aggregator.database.is_shared
        credentials.set_operator_token(
            aggregator, token, f"{name}-{aggregator.replica}" if shared else name
        )
    profile = Profile(url=url, token=token, **dict(aggregator.trust))
    write_durably(path, profile.model_dump_json(indent=2).encode())
