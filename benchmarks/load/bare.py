"""Bare uvicorn that writes each request's body to a file: FOLDER CERTIFICATE PORT [sync]."""

import asyncio
import itertools
import os
import sys
from pathlib import Path

import uvicorn

FILES = 16


def main(folder: str, certificate: str, port: str, sync: str = "") -> None:
    numbers = itertools.cycle(range(FILES))

    async def app(_scope, receive, send) -> None:
        with Path(folder, f"body-{next(numbers)}").open("wb") as file:
            message = {"more_body": True}
            while message.get("more_body"):
                message = await receive()
                file.write(message.get("body", b""))
            if sync:
                file.flush()
                await asyncio.to_thread(os.fsync, file.fileno())
        await send({"type": "http.response.start", "status": 204})
        await send({"type": "http.response.body"})

    uvicorn.run(app, port=int(port), ssl_certfile=certificate, lifespan="off", log_level="error")


if __name__ == "__main__":
    main(*sys.argv[1:])
