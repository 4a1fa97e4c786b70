"""A year of nightly runs on the real service with a moved clock, and what grows meanwhile.

    python -m benchmarks.year

Devices are scripted and the model has 1,000 weights; tests/proof/nightly_fleet.py has the rest.
It fails unless each night's run begins once and on time, or as soon as an outage ends. A night
that an outage covers up to the next one's run has none. "Database" counts the pages in use. `job
show` is the two reads of that command, in statements, in steps of SQLite's machine and in CPU time.
"""

import gc
import random
import resource
import tempfile
import time
from contextlib import closing
from datetime import date, datetime
from pathlib import Path
from unittest import mock

import click
from sqlalchemy import Engine, event

from emberfl_aggregator.decisions.kinds import evaluate
from emberfl_aggregator.service.context import Aggregator
from emberfl_aggregator.service.views import job_views
from emberfl_aggregator.store.stores import DATABASE_FILE
from emberfl_cli.render.jobs import SHOWN_ROUNDS
from tests.proof.nightly_fleet import JOB, NightlyFleet

COLUMNS = (
    *("Night", "Rounds", "Database kB", "Blobs", "Blob kB", "Memory MB"),
    *("Show: statements", "steps", "ms"),
)
OUTAGE_HOURS = (6, 6, 12, 12, 60)


def database_bytes(aggregator: Aggregator) -> int:
    with aggregator.database.read() as session:
        pages, free, size = (
            session.connection().exec_driver_sql(f"PRAGMA {name}").scalar_one()
            for name in ("page_count", "freelist_count", "page_size")
        )
    return int((pages - free) * size)


def show(aggregator: Aggregator) -> int:
    done = job_views.show_job(aggregator, JOB, limit=0).rounds_done
    job_views.show_job(aggregator, JOB, max(done - SHOWN_ROUNDS, 0), 500)
    return done


def cost_of_show(aggregator: Aggregator) -> tuple[int, int, float]:
    statements, steps, counted = [], [], set()

    def count(_connection, cursor, statement, *_):  # type: ignore[no-untyped-def]
        statements.append(statement)
        counted.add(cursor.connection)
        cursor.connection.set_progress_handler(lambda: steps.append(1), 1)

    event.listen(Engine, "before_cursor_execute", count)
    show(aggregator)
    event.remove(Engine, "before_cursor_execute", count)
    for connection in counted:
        connection.set_progress_handler(None, 1)
    seconds = []
    for _ in range(5):
        began = time.process_time()
        show(aggregator)
        seconds.append(time.process_time() - began)
    return len(statements), len(steps), min(seconds)


def measure(fleet: NightlyFleet, night: int) -> tuple[int, int]:
    """Prints a row, and returns the rounds and the database's bytes."""
    aggregator = fleet.aggregator
    files = (path for path in fleet.folder.rglob("*") if path.is_file())
    blobs = [path.stat().st_size for path in files if not path.name.startswith(DATABASE_FILE)]
    gc.collect()
    memory = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    rounds, size = show(aggregator), database_bytes(aggregator)
    assert rounds == fleet.runs * fleet.rounds
    statements, steps, seconds = cost_of_show(aggregator)
    figures = (night, rounds, size / 1e3, len(blobs), sum(blobs) / 1e3, memory / 1e6)
    print_row([f"{figure:,.0f}" for figure in (*figures, statements, steps, seconds * 1e3)])
    return rounds, size


def print_row(cells: list[str]) -> None:
    click.echo(f"| {' | '.join(cells)} |")


@click.command(help=__doc__)
@click.option("--nights", type=click.IntRange(1), default=365, show_default=True)
@click.option("--first", type=click.DateTime(["%Y-%m-%d"]), default=str(date(2027, 1, 1)))
@click.option("--devices", type=click.IntRange(1), default=50, show_default=True)
@click.option("--cohort", type=click.IntRange(1), default=5, show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=2, show_default=True, help="A night.")
@click.option("--month", type=click.IntRange(1), default=30, help="Nights from row to row.")
@click.option("--scoring", default=evaluate.MOST_SCORED, help="The most devices that score a run.")
def main(nights: int, first: datetime, month: int, scoring: int, **plan: int) -> None:
    print_row(list(COLUMNS))
    print_row(["---"] * len(COLUMNS))
    draw, sizes = random.Random(0), []
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(NightlyFleet(Path(folder), first.date(), **plan)) as fleet,
        mock.patch.object(evaluate, "MOST_SCORED", scoring),
    ):
        for night in range(1, nights + 1):
            has_outage = draw.random() < 0.05 and fleet.down_until < fleet.now
            fleet.night(draw.choice(OUTAGE_HOURS) if has_outage else 0)
            if night % month == 0 or night == nights:
                sizes.append(measure(fleet, night))
    click.echo(", ".join(f"{what}: {count:,}" for what, count in sorted(fleet.seen.items())))
    if more := sizes[-1][0] - sizes[0][0]:
        click.echo(
            f"From the first row on: {(sizes[-1][1] - sizes[0][1]) / more:,.0f} bytes a round"
        )


if __name__ == "__main__":
    main()
