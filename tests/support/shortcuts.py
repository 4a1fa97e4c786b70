"""Work that is the same for each of the hundreds of aggregators in a test process, done once."""

import tempfile
from functools import cache
from pathlib import Path

from emberfl_aggregator.store.database import open_sqlite
from emberfl_aggregator.store.stores import DATABASE_FILE


@cache
def _migrated():
    with tempfile.TemporaryDirectory() as folder:
        open_sqlite(path := Path(folder, DATABASE_FILE)).close()
        return path.read_bytes()


def put_empty_database(state):
    if not (path := state / DATABASE_FILE).exists():
        path.touch(mode=0o600)
        path.write_bytes(_migrated())


class _Statements(dict):
    """SQLAlchemy's key begins with a dialect, of which each engine has its own."""

    def get(self, key):
        return super().get((key[0].name, *key[1:]))

    def __setitem__(self, key, compiled):
        super().__setitem__((key[0].name, *key[1:]), compiled)


_STATEMENTS = _Statements()


def share_compiled_statements(database):
    database.engine.update_execution_options(compiled_cache=_STATEMENTS)
