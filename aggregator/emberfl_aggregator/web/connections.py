"""Keeps connections from holding memory for nothing."""

import asyncio
from collections.abc import Collection
from typing import Any, ClassVar

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

STALL_SECONDS = 120.0
LARGE_TRANSFER = 1 << 20
UNSENT_BYTES, UNREAD_BYTES = 16 << 10, 64 << 10
FEW_CONNECTIONS = 32  # whose buffers together stay small, however swollen


class Http(HttpToolsProtocol):
    all_open: ClassVar[Collection[Any]] = ()

    def connection_made(self, transport: Any) -> None:
        """The kernel's buffer keeps a link busy. TLS would queue 512 KiB more for each transfer."""
        super().connection_made(transport)
        Http.all_open = self.connections
        transport.set_write_buffer_limits(UNSENT_BYTES)
        transport.set_read_buffer_limits(UNREAD_BYTES)


def closing_after(length: int) -> dict[str, str]:
    """Headers for a transfer's last reply. TLS buffers that it has swollen never shrink again."""
    is_dear = length >= LARGE_TRANSFER and len(Http.all_open) > FEW_CONNECTIONS
    return {"Connection": "close"} if is_dear else {}


async def close_stalled(connections: Collection[Any]) -> None:
    """Those that send no whole request, or read none of their reply, between two looks.

    uvicorn would keep them for ever.
    """
    seen: dict[Any, object] = {}
    while True:
        await asyncio.sleep(STALL_SECONDS)
        before, seen = seen, {}
        for connection in list(connections):
            cycle, unsent = connection.cycle, connection.transport.get_write_buffer_size()
            if cycle is None or cycle.response_complete or connection.flow.write_paused:
                # The count of bytes still owed tells a slow download from one that stands still.
                seen[connection] = (cycle, unsent, cycle and cycle.expected_content_length)
                if before.get(connection) == seen[connection]:
                    connection.transport.abort()
