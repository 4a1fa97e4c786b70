"""Closes connections that have stalled, which uvicorn would keep for ever."""

import asyncio
from collections.abc import Collection
from typing import Any

STALL_SECONDS = 120.0


async def close_stalled(connections: Collection[Any]) -> None:
    """Those that send no whole request, or read none of their reply, between two looks."""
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
