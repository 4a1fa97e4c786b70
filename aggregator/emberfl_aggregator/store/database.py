"""Transactions on SQLite, with one writer at a time and every commit synced."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import alembic.command
import alembic.config
import alembic.util
from sqlalchemy import URL, Connection, create_engine, event
from sqlmodel import Session

from emberfl_shared.errors import EmberError

MIGRATIONS = Path(__file__).parent / "migrations"


class Database:
    def __init__(self, path: Path) -> None:
        path.touch(mode=0o600)  # SQLite gives its journal the same mode.
        self.engine = create_engine(URL.create("sqlite", database=str(path)), max_overflow=-1)
        event.listen(self.engine, "connect", _configure)
        event.listen(self.engine, "begin", _begin)
        # One writer also rules out the race between a write and a WAL checkpoint that can
        # corrupt a database in SQLite before 3.51.3.
        self._writer = threading.Lock()
        self._migrate(path)

    @contextmanager
    def read(self) -> Iterator[Session]:
        with Session(self.engine, autoflush=False) as session:
            yield session

    @contextmanager
    def write(self) -> Iterator[Session]:
        with self._writer, Session(self.engine, expire_on_commit=False) as session:
            yield session
            session.commit()

    def close(self) -> None:
        self.engine.dispose()

    def _migrate(self, path: Path) -> None:
        with self.engine.begin() as connection:
            try:
                alembic.command.upgrade(alembic_config(connection), "head")
            except alembic.util.CommandError as error:
                raise EmberError(f"{path} was written by a newer emberfl ({error})") from None


def alembic_config(connection: Connection) -> alembic.config.Config:
    config = alembic.config.Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    return config


def _configure(connection: Any, _record: object) -> None:
    # Left to itself, sqlite3 begins no transaction before a read or a schema change.
    connection.isolation_level = None
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
        connection.execute(f"PRAGMA {pragma}")


def _begin(connection: Connection) -> None:
    connection.exec_driver_sql("BEGIN")
