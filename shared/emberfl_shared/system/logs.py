"""Logs on standard error, for people or as one JSON object a line."""

import json
import logging
from datetime import datetime, timezone

from emberfl_shared.text import printable

LOG_FORMATS = ("text", "json")


def event(name: str, **fields: object) -> dict[str, object]:
    """For a log call's `extra`: what a program reading the JSON form needs."""
    return {"fields": {"event": name, **fields}}


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # Indented, a further line cannot pass for an entry of its own.
        return printable(super().format(record)).replace("\n", "\n    ")


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, timezone.utc).isoformat(),
            "level": record.levelname.lower(),
            "pid": record.process,
            "message": super().format(record),
        }
        return json.dumps(entry | getattr(record, "fields", {}))


def configure(log_format: str) -> None:
    handler = logging.StreamHandler()
    text = _TextFormatter("%(asctime)s %(levelname)-7s %(message)s", "%Y-%m-%d %H:%M:%S")
    handler.setFormatter(_JsonFormatter() if log_format == "json" else text)
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
    for chatty in ("alembic", "httpx", "uvicorn"):
        logging.getLogger(chatty).setLevel(logging.WARNING)
    logging.getLogger("apscheduler").setLevel(logging.ERROR)
