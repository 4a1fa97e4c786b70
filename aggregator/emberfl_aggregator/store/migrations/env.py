"""Alembic's entry point. `Database` hands it an open connection."""

from alembic import context

from emberfl_aggregator.store.tables import METADATA

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=METADATA,
    render_as_batch=True,  # SQLite can alter a table only by copying it.
    transactional_ddl=True,
)
context.run_migrations()
