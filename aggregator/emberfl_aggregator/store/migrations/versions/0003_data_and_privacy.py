"""Pooled data, shared bases and privacy"""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    _name_the_promotions()
    op.create_table(
        "publications",
        sa.Column("task", sa.String(), nullable=False),
        sa.Column("key_id", sa.String(), nullable=False),
        sa.Column("version", sa.String(), nullable=False),
        sa.Column("sha256", sa.String(), nullable=False),
        sa.Column("signed", sa.JSON(), nullable=False),
        sa.Column("published_at", sa.Float(), nullable=False),
        sa.Column("published_by", sa.String(), nullable=False),
        sa.PrimaryKeyConstraint("task", "key_id", "version", name=op.f("pk_publications")),
    )
    op.create_table(
        "archives",
        sa.Column("job", sa.String(), nullable=False),
        sa.Column("block", sa.Integer(), nullable=False),
        sa.Column("packed", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["job"], ["jobs.name"], name=op.f("fk_archives_job")),
        sa.PrimaryKeyConstraint("job", "block", name=op.f("pk_archives")),
    )
    op.create_table(
        "inheritances",
        sa.Column("job", sa.String(), nullable=False),
        sa.Column("device", sa.String(), nullable=False),
        sa.Column("start", sa.JSON(), nullable=False),
        sa.ForeignKeyConstraint(["job"], ["jobs.name"], name=op.f("fk_inheritances_job")),
        sa.ForeignKeyConstraint(["device"], ["devices.name"], name=op.f("fk_inheritances_device")),
        sa.PrimaryKeyConstraint("job", "device", name=op.f("pk_inheritances")),
    )
    op.create_table(
        "alerts",
        sa.Column("subject", sa.String(), nullable=False),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("since", sa.Float(), nullable=False),
        sa.Column("told", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("subject", "name", name=op.f("pk_alerts")),
    )
    op.create_table(
        "webhook",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("url_sha256", sa.String(), nullable=False),
        sa.Column("sent_to", sa.Integer(), nullable=False),
        sa.Column("next_try_at", sa.Float(), nullable=False),
        sa.Column("failures", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_webhook")),
    )
    for table, name, kind, default in (
        ("devices", "holder_key", sa.String(), None),
        ("jobs", "grid", sa.JSON(), None),
        ("rounds", "masking", sa.JSON(), None),
        ("assignments", "steps", sa.BigInteger(), None),
        ("participants", "steps", sa.BigInteger(), None),
        ("rounds", "rounds_planned", sa.Integer(), None),
        ("jobs", "task_needs", sa.JSON(), "[]"),
        ("jobs", "local_start", sa.String(), None),
        ("jobs", "carried_from", sa.JSON(), None),
        ("jobs", "base_state", sa.String(), None),
        ("jobs", "base_sender", sa.String(), None),
        ("jobs", "initial_base", sa.String(), None),
        ("assignments", "lacks_base", sa.Boolean(), sa.false()),
        ("jobs", "statistics", sa.JSON(), None),
        ("jobs", "data_summary", sa.JSON(), None),
        ("jobs", "epsilon_spent", sa.Float(), "0"),
        ("participants", "budget_spent", sa.Boolean(), sa.false()),
        ("assignments", "turns", sa.Integer(), None),
        ("devices", "trials", sa.JSON(), "{}"),
        ("rounds", "task_version", sa.String(), None),
        ("rounds", "task_digest", sa.String(), None),
        ("jobs", "last_round", sa.Integer(), None),
        ("jobs", "rounds_before", sa.Integer(), "0"),
        ("jobs", "runs_done", sa.Integer(), "0"),
        ("jobs", "run_began_at", sa.Float(), "0"),
        ("jobs", "resting", sa.Boolean(), sa.false()),
        ("jobs", "next_run_at", sa.Float(), None),
        ("jobs", "planned_at", sa.Float(), "0"),
        ("jobs", "restart_model", sa.String(), None),
        ("jobs", "restart_round", sa.Integer(), None),
        ("jobs", "epsilon_spent_in_run", sa.Float(), "0"),
        ("rounds", "started_from", sa.Integer(), None),
        ("jobs", "thinned_to", sa.Integer(), "0"),
        ("jobs", "thinned_jumps", sa.JSON(), "[]"),
        ("jobs", "predates_thinning", sa.Boolean(), sa.true()),
        ("jobs", "spent", sa.JSON(), None),
        ("jobs", "deleted", sa.Boolean(), sa.false()),
        ("participants", "thinned_updates", sa.JSON(), "[]"),
        ("fleet", "jobs_deleted", sa.Integer(), "0"),
        ("jobs", "gate", sa.JSON(), None),
    ):
        op.add_column(
            table, sa.Column(name, kind, nullable=default is None, server_default=default)
        )
    for table, *columns in (
        ("assignments", "device", "assigned_at"),
        ("inheritances", "device"),
        ("model_versions", "job", "state"),
        ("model_versions", "job", "version"),
        ("model_versions", "state"),
        ("rounds", "job", "deadline"),
        ("rounds", "job", "rolled_back_to"),
        ("rounds", "job", "started_from"),
    ):
        op.create_index(op.f("_".join(["ix", table, *columns])), table, columns)
    op.create_index(
        op.f("ix_assignments_device_job_counted_in"),
        "assignments",
        ["device", "job", "counted_in"],
        sqlite_where=sa.text("counted_in IS NOT NULL"),
    )


def _name_the_promotions() -> None:
    """Each becomes the first version of a model with its job's name."""
    op.create_table(
        "model_versions",
        *(
            sa.Column(name, kind, nullable=False)
            for kind, names in (
                (sa.String(), "name state job task sha256"),
                (sa.Integer(), "version round"),
                (sa.BigInteger(), "size"),
            )
            for name in names.split()
        ),
        sa.Column("target", sa.JSON(), nullable=False),
        sa.Column("first", sa.JSON(), nullable=False, server_default="[]"),
        sa.Column("metrics", sa.JSON(), nullable=False, server_default="{}"),
        sa.Column("job_deleted", sa.Boolean(), nullable=False, server_default=sa.false()),
        sa.Column("in_parts", sa.Boolean(), nullable=False, server_default=sa.false()),
        sa.Column("whole_size", sa.BigInteger(), nullable=False, server_default="0"),
        *(sa.Column(name, sa.String()) for name in ("actor", "whole_sha256", "frozen", "trouble")),
        *(sa.Column(name, sa.JSON()) for name in ("making", "verdict")),
        sa.Column("at", sa.Float()),
        sa.Column("scored_samples", sa.BigInteger()),
        sa.PrimaryKeyConstraint("name", "version", name=op.f("pk_model_versions")),
    )
    op.execute(
        "INSERT INTO model_versions (name, version, state, job, task, target, round, sha256, size) "
        "SELECT job, 1, 'current', job, task, target, round, sha256, size FROM promotions"
    )
    op.drop_table("promotions")
    op.create_table(
        "promoted_locals",
        *(
            sa.Column(name, sa.String(), nullable=False)
            for name in ("device", "name", "job", "assignment", "sha256")
        ),
        sa.Column("version", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("device", "name", "version", name=op.f("pk_promoted_locals")),
    )
