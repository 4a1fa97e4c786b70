"""A key holder's private key, and the uploads that it has unmasked, in one file.

Whatever loses the ledger loses the key, so no seed can be spent twice.
"""

import sqlite3
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from emberfl_shared.errors import EmberError
from emberfl_shared.privacy.envelopes import holder_key
from emberfl_shared.privacy.holding import open_set
from emberfl_shared.system.durable import sync_folder, write_durably
from emberfl_shared.wire.masking import FrozenSet, RefusedSetError

_KEPT_BYTES = 16  # of each hash


class Ledger:
    def __init__(self, path: Path) -> None:
        self._path = path.absolute()

    def create(self) -> str:
        """Returns the public key, which is new only if there was none."""
        if not self._path.exists():
            write_durably(self._path, b"")  # for its owner's eyes only
        with self._transaction() as database:
            if not (private := _private_key(database)):
                private = X25519PrivateKey.generate()
                database.execute("CREATE TABLE key (private BLOB NOT NULL)")
                database.execute(
                    "CREATE TABLE spent (upload BLOB PRIMARY KEY, in_set BLOB) WITHOUT ROWID"
                )
                database.execute("INSERT INTO key VALUES (?)", [private.private_bytes_raw()])
        return holder_key(private)

    @property
    def public_key(self) -> str | None:
        if not self._path.exists():
            return None
        with self._transaction() as database:
            private = _private_key(database)
        return holder_key(private) if private else None

    def answer(self, frozen: FrozenSet, admitted: Collection[str] | None = None) -> Iterator[bytes]:
        """The sum of the set's masks, once the set is on disk. Raises RefusedSetError."""
        if not self._path.exists():
            raise RefusedSetError("other_key")
        with self._transaction() as database:
            if not (private := _private_key(database)):
                raise RefusedSetError("other_key")
            opened = open_set(frozen, private, admitted)
            this_set, elsewhere = opened.digest[:_KEPT_BYTES], []
            for member, spend in zip(frozen.members, opened.spends, strict=True):
                row = (spend[:_KEPT_BYTES], this_set)
                database.execute("INSERT OR IGNORE INTO spent VALUES (?, ?)", row)
                other = "SELECT 1 FROM spent WHERE upload = ? AND in_set != ?"
                if database.execute(other, row).fetchone():
                    elsewhere.append(member)
            if elsewhere:
                raise RefusedSetError("spent", elsewhere)
        return opened.chunks()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        address = f"{self._path.as_uri()}?mode=rw"
        try:
            with closing(sqlite3.connect(address, uri=True, isolation_level=None)) as database:
                database.execute("PRAGMA synchronous = FULL")
                database.execute("BEGIN IMMEDIATE")
                yield database
                database.execute("COMMIT")
        except sqlite3.Error as error:
            raise EmberError(f"cannot use the key holder's ledger {self._path}: {error}") from error
        # The removal of the journal is the commit, also that of a process that was then killed.
        sync_folder(self._path.parent)


def _private_key(database: sqlite3.Connection) -> X25519PrivateKey | None:
    if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'key'").fetchone():
        return None
    (private,) = database.execute("SELECT private FROM key").fetchone()
    return X25519PrivateKey.from_private_bytes(private)
