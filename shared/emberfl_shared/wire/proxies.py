"""The way to one address: straight there, or through the proxy that the environment names.

httpx reads the same variables, but fails on a range in `no_proxy`, and quotes a bad URL's password.
"""

import ipaddress
import re
import ssl
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import httpx
import socksio

from emberfl_shared.errors import EmberError

SOCKS_SECONDS = 15.0
KEEP_ALIVE = httpx.Limits(keepalive_expiry=30)


def proxy_for(address: str) -> httpx.Proxy | None:
    url, settings = httpx.URL(address), urllib.request.getproxies()
    kind = next((kind for kind in (url.scheme, "all") if settings.get(kind)), None)
    exempt = settings.get("no", "").lower().replace(",", " ").split()
    if kind is None or any(_covers(entry, url) for entry in exempt):
        return None
    text = settings[kind].strip()
    with suppress(httpx.InvalidURL, ValueError):
        proxy = httpx.Proxy(text if "://" in text else f"http://{text}")
        # With a / ? or # in the password, its start would be taken for the host and the port.
        if proxy.url.host and "@" not in str(proxy.url) and (proxy.url.port or 0) < 1 << 16:
            return proxy
    raise EmberError(
        f"{kind}_proxy must look like http://USER:PASSWORD@HOST:PORT, or start with https:// or "
        "socks5://; in a password, write / as %2F, ? as %3F and # as %23"
    )


def _covers(entry: str, url: httpx.URL) -> bool:
    """An entry is *, a range, an address, or a name and those below it, perhaps with a port."""
    port = url.port or (443 if url.scheme == "https" else 80)
    entry = entry.removeprefix(f"{url.scheme}://")
    for host in (entry, entry.removesuffix(f":{port}")):
        with suppress(ValueError):
            network = ipaddress.ip_network(re.sub(r"^\[(.*)\](?!:)", r"\1", host), strict=False)
            return ipaddress.ip_address(url.host) in network
    is_name = not url.host.replace(".", "").isdecimal()
    return host == "*" or (is_name and f".{url.host.rstrip('.')}".endswith(f".{host.strip('*.')}"))


class Transport(httpx.HTTPTransport):
    def __init__(self, address: str, verify: ssl.SSLContext | bool, direct: bool = False) -> None:
        self._proxy = None if direct else proxy_for(address)
        super().__init__(verify=verify, proxy=self._proxy, limits=KEEP_ALIVE)

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        if self._proxy:
            request.extensions["trace"] = _limit_socks
        with _naming(self._proxy):
            return super().handle_request(request)


class AsyncTransport(httpx.AsyncHTTPTransport):
    def __init__(self, address: str, verify: ssl.SSLContext) -> None:
        self._proxy = proxy_for(address)
        super().__init__(verify=verify, proxy=self._proxy, limits=KEEP_ALIVE)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        request.extensions["trace"] = _fit_async_stream
        with _naming(self._proxy):
            return await super().handle_async_request(request)


def _limit_socks(step: str, facts: dict[str, Any]) -> None:
    """httpcore would wait for ever for a SOCKS proxy's answer."""
    if step == "socks.connect_tcp.complete":
        stream = facts["return_value"]
        stream.read = partial(stream.read, timeout=SOCKS_SECONDS)


async def _fit_async_stream(step: str, facts: dict[str, Any]) -> None:
    _limit_socks(step, facts)
    if step.endswith(".start_tls.complete"):
        _read_all_records(facts["return_value"])


def _read_all_records(stream: Any) -> None:
    """A read gives one TLS record, and its way up through httpx costs more than decrypting it."""
    read_record, tls = stream.read, stream.get_extra_info("ssl_object")

    async def read(max_bytes: int, timeout: float | None = None) -> bytes:
        records = [await read_record(max_bytes, timeout)]
        with suppress(ssl.SSLWantReadError, ssl.SSLZeroReturnError):
            while records[-1] and (max_bytes := max_bytes - len(records[-1])):
                records.append(tls.read(max_bytes))
        return b"".join(records)

    stream.read = read


@contextmanager
def _naming(proxy: httpx.Proxy | None) -> Iterator[None]:
    """Or the aggregator would get the blame. httpx keeps the password out of `proxy.url`."""
    try:
        yield
    except (httpx.TransportError, socksio.SOCKSError) as error:
        if proxy is None:
            raise
        kind = type(error) if isinstance(error, httpx.TransportError) else httpx.ProxyError
        raise kind(f"{str(error) or kind.__name__} (through the proxy {proxy.url})") from error
