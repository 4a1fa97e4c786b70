"""Transactions, with one writer at a time and every commit synced. This is the SQLite form."""

import json
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import alembic.command
import alembic.config
import alembic.util
import pydantic_core
from sqlalchemy import (
    URL,
    Connection,
    Engine,
    Select,
    bindparam,
    create_engine,
    event,
    inspect,
    select,
)
from sqlmodel import Session

from emberfl_shared.errors import EmberError

MIGRATIONS = Path(__file__).parent / "migrations"

Wake = Callable[[Collection[str] | None], None]  # those devices, or with None all


class _Session(Session):
    def get(self, entity: Any, ident: Any, **options: Any) -> Any:
        """SQLAlchemy's own builds its statement anew each time, which costs more than the query."""
        values = ident if isinstance(ident, tuple) else (ident,)
        if any(options.values()) or (entity, values, None) in self.identity_map:
            return super().get(entity, ident, **options)
        keys = {f"key{n}": value for n, value in enumerate(values)}
        return self.scalars(_by_key(entity), keys).first()


@cache
def _by_key(entity: Any) -> Select[Any]:
    key = enumerate(inspect(entity).primary_key)
    return select(entity).where(*(column == bindparam(f"key{n}") for n, column in key))


class _Transaction(_Session):
    """Holds on to its rows. A plain session lets them go, and fetches them again when asked."""


@event.listens_for(_Transaction, "loaded_as_persistent")
@event.listens_for(_Transaction, "pending_to_persistent")
def _hold(session: Session, row: object) -> None:
    session.info.setdefault("rows", []).append(row)


class Database:
    is_shared = False  # between replicas

    def __init__(self, engine: Engine, title: str) -> None:
        self.engine, self.title = engine, title
        self._snapshots = engine
        # One writer also rules out the race between a write and a WAL checkpoint that can
        # corrupt a database in SQLite before 3.51.3.
        self._writer = threading.Lock()
        self._queue = threading.Lock()  # All but one of the ordinary writers wait here.

    @contextmanager
    def read(self) -> Iterator[Session]:
        """A snapshot."""
        with _Session(self._snapshots, autoflush=False) as session:
            yield session

    @contextmanager
    def write(self, *, urgent: bool = False) -> Iterator[Session]:
        """An urgent one waits only for the writer that is at work."""
        queue = nullcontext() if urgent else self._queue
        with queue, self._writer, _Transaction(self.engine, expire_on_commit=False) as session:
            self._exclude_replicas(session)
            yield session
            session.commit()

    def probe(self) -> None:
        """Raises unless it answers, and would take a write."""
        with self.read() as session:
            session.connection().exec_driver_sql("SELECT 1 FROM tokens LIMIT 1")

    def clock(self) -> float:
        return time.time()

    def announce(self, session: Session, devices: Collection[str]) -> None:
        """Tell other replicas, once the transaction commits, that these devices have news."""

    def listening(self, wake: Wake) -> AbstractContextManager[None]:
        """Hear what other replicas announce."""
        return nullcontext()

    def migrate(self) -> None:
        with self.write() as session:
            try:
                alembic.command.upgrade(alembic_config(session.connection()), "head")
            except alembic.util.CommandError as error:
                raise EmberError(f"{self.title} was written by a newer emberfl ({error})") from None

    def close(self) -> None:
        self.engine.dispose()

    def _exclude_replicas(self, session: Session) -> None:
        pass


def open_sqlite(path: Path) -> Database:
    if not path.exists():  # Closing any descriptor of the file would drop this process's locks.
        path.touch(mode=0o600)  # SQLite gives its journal the same mode.
    url = URL.create("sqlite", database=str(path))
    engine = create_engine(
        url,
        max_overflow=-1,
        pool_use_lifo=True,  # Each connection that is used fills a cache of its own.
        hide_parameters=True,  # One is the CA's key.
        json_deserializer=_from_json,
    )
    event.listen(engine, "connect", _configure)
    event.listen(engine, "begin", _begin)
    database = Database(engine, str(path))
    database.migrate()
    return database


def alembic_config(connection: Connection) -> alembic.config.Config:
    config = alembic.config.Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    return config


def _from_json(text: str) -> Any:
    try:
        return pydantic_core.from_json(text)  # A fifth of the time, and a device has ten of them.
    except ValueError:  # It refuses lone surrogates and deep nesting.
        return json.loads(text)


def _configure(connection: Any, _record: object) -> None:
    # Left to itself, sqlite3 begins no transaction before a read or a schema change.
    connection.isolation_level = None
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
        connection.execute(f"PRAGMA {pragma}")


def _begin(connection: Connection) -> None:
    driver: Any = connection.connection.driver_connection
    driver.execute("BEGIN")
