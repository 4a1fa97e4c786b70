"""Sparse updates, sites, peers and helpers"""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    for table, name, kind, default in (
        ("devices", "helper", sa.String(), None),
        ("devices", "helps", sa.JSON(), "[]"),
        ("assignments", "helper", sa.String(), None),
        ("assignments", "handover", sa.JSON(), None),
        ("jobs", "seeded", sa.JSON(), "[]"),
        ("jobs", "upstream", sa.JSON(), None),
        ("rounds", "upstream", sa.JSON(), None),
        ("devices", "site", sa.JSON(), None),
        ("devices", "peer", sa.JSON(), None),
        ("jobs", "peering", sa.JSON(), None),
    ):
        op.add_column(
            table, sa.Column(name, kind, nullable=default is None, server_default=default)
        )
    op.create_index(op.f("ix_devices_helper"), "devices", ["helper"])
    op.create_index(op.f("ix_assignments_helper_state"), "assignments", ["helper", "state"])
