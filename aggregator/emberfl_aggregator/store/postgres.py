"""PostgreSQL, shared by any number of replicas.

Writers take turns under one advisory lock, so the service code is the same as on SQLite.
"""

import secrets
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import psycopg
from sqlalchemy import create_engine, make_url, text
from sqlalchemy.exc import ArgumentError, OperationalError
from sqlmodel import Session

from emberfl_aggregator.store.database import Database, Wake
from emberfl_shared.errors import EmberError

WRITER_LOCK = int.from_bytes(b"emberfl", "big")
CHANNEL = "emberfl"
NAMES_A_NOTICE = 100  # A notice holds 8,000 bytes.
# A replica that loses power closes no connection, and must not keep the lock.
_SERVER_SIDE = {
    "synchronous_commit": "on",
    "tcp_keepalives_idle": "3",
    "tcp_keepalives_interval": "1",
    "tcp_keepalives_count": "3",
    "tcp_user_timeout": "6000",
}
_OUR_SIDE = {
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 2,
    "tcp_user_timeout": 20_000,
}
_TAKE_TURN = text(
    "SELECT set_config('idle_in_transaction_session_timeout', '30s', true), "  # A frozen one too.
    f"extract(epoch FROM clock_timestamp()) FROM pg_advisory_xact_lock({WRITER_LOCK})"
)


class Postgres(Database):
    is_shared = True

    def __init__(self, address: str) -> None:
        if address.count("@") > 1:  # Part of the password would be shown as the host.
            raise EmberError("write an @ in the database's user or password as %40")
        try:
            url = make_url(address)
        except (ArgumentError, ValueError):
            raise EmberError("--database takes postgresql://USER:PASSWORD@HOST/NAME") from None
        self._address = url.set(drivername="postgresql").render_as_string(hide_password=False)
        engine = create_engine(
            "postgresql+psycopg://", creator=self._connect, pool_size=8, max_overflow=8
        )
        super().__init__(engine, url.set(query={}).render_as_string())
        self._snapshots = engine.execution_options(isolation_level="REPEATABLE READ")
        self._own_id = secrets.token_hex(4)
        self._clock_offset = time.time() - time.monotonic()
        try:
            self.migrate()
        except OperationalError as error:
            raise EmberError(f"cannot use {self.title}: {error.orig}") from None

    def clock(self) -> float:
        """The database's, so that replicas agree."""
        return time.monotonic() + self._clock_offset

    def announce(self, session: Session, devices: Collection[str]) -> None:
        names = list(devices)
        for start in range(0, len(names), NAMES_A_NOTICE):
            notice = " ".join([self._own_id, *names[start : start + NAMES_A_NOTICE]])
            session.connection().exec_driver_sql("SELECT pg_notify(%s, %s)", (CHANNEL, notice))

    @contextmanager
    def listening(self, wake: Wake) -> Iterator[None]:
        stopping = threading.Event()
        listener = threading.Thread(target=self._listen, args=(wake, stopping), name="notices")
        listener.start()
        try:
            yield
        finally:
            stopping.set()
            listener.join()

    def _listen(self, wake: Wake, stopping: threading.Event) -> None:
        while not stopping.is_set():
            try:
                with self._connect() as connection:
                    connection.autocommit = True
                    connection.execute(f"LISTEN {CHANNEL}")
                    wake(None)  # Notices sent while nobody listened are gone.
                    while not stopping.is_set():
                        for notice in connection.notifies(timeout=0.5):
                            sender, *devices = notice.payload.split()
                            if sender != self._own_id:
                                wake(devices)
                            if stopping.is_set():
                                break
            except psycopg.Error:
                stopping.wait(1)

    def _connect(self) -> psycopg.Connection:
        settings = _OUR_SIDE | psycopg.conninfo.conninfo_to_dict(self._address)
        connection = psycopg.connect(psycopg.conninfo.make_conninfo("", **settings))
        connection.execute("; ".join(f"SET {key} = {value}" for key, value in _SERVER_SIDE.items()))
        connection.commit()
        return connection

    def _exclude_replicas(self, session: Session) -> None:
        _, now = session.connection().execute(_TAKE_TURN).one()
        self._clock_offset = float(now) - time.monotonic()
