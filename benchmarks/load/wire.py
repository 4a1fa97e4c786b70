"""Just enough HTTP/1.1 over TLS. With httpx, the generator would tire before the aggregator."""

import asyncio
import json
import ssl
from dataclasses import dataclass

from emberfl_shared.client.link import CONNECT_SECONDS, UnreachableError


@dataclass(frozen=True)
class Reply:
    status: int
    headers: dict[str, str]
    body: bytes

    def json(self):
        return json.loads(self.body)


class Wire:
    """One connection, to the first of the ports that answers."""

    def __init__(self, ports: list[int], tls: ssl.SSLContext, token: str) -> None:
        self._ports, self._tls, self._token = list(ports), tls, token
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def call(
        self,
        method: str,
        path: str,
        body=b"",
        headers: dict | None = None,
        *,
        keep_body: bool = True,
    ) -> Reply:
        if isinstance(body, dict):
            body, headers = json.dumps(body).encode(), {"content-type": "application/json"}
        fields = {"host": "localhost", "authorization": f"Bearer {self._token}", **(headers or {})}
        lines = [f"{method} /v1{path} HTTP/1.1", f"content-length: {len(body)}"]
        head = "\r\n".join([*lines, *map(": ".join, fields.items()), "", ""]).encode()
        try:
            reply = await self._exchange(head, body, keep_body)
        except (OSError, EOFError, asyncio.TimeoutError) as error:
            self.close()
            self._ports.append(self._ports.pop(0))
            raise UnreachableError(repr(error)) from None
        except asyncio.CancelledError:
            self.close()
            raise
        if reply.status >= 500 or reply.status == 429:
            busy = UnreachableError(reply.body.decode())
            busy.retry_after = float(reply.headers.get("retry-after", 0))
            raise busy
        return reply

    def close(self) -> None:
        if self._streams:
            self._streams[1].transport.abort()
        self._streams = None

    async def _exchange(self, head: bytes, body, keep_body: bool) -> Reply:
        if self._streams is None or self._streams[1].is_closing():
            connecting = asyncio.open_connection(
                "127.0.0.1",
                self._ports[0],
                ssl=self._tls,
                server_hostname="localhost",
                limit=1 << 20,
            )
            self._streams = await asyncio.wait_for(connecting, CONNECT_SECONDS)
        reader, writer = self._streams
        writer.writelines([head, body])
        status, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        headers = dict(line.lower().split(": ", 1) for line in lines)
        left, parts = int(headers.get("content-length", 0)), []
        while left:
            part = await reader.readexactly(min(left, 1 << 18))
            left -= len(part)
            parts += [part] * keep_body
        if headers.get("connection") == "close":
            self.close()
        return Reply(int(status.split()[1]), headers, b"".join(parts))
