"""A job's rollbacks, and its runs that began from an earlier model."""

import sys
from collections.abc import Callable

from sqlmodel import Session, col, select

from emberfl_aggregator.decisions.lineage import Jump, lineage_of
from emberfl_aggregator.store.tables import JobRow, RoundRow


def of(session: Session, job: JobRow) -> list[Jump]:
    """Oldest first."""
    found: dict[int, Jump] = {}
    for column, is_rollback in ((RoundRow.started_from, False), (RoundRow.rolled_back_to, True)):
        rows = select(RoundRow.number, column).where(RoundRow.job == job.name, col(column) >= 0)
        found |= {number: Jump(number, to or 0, is_rollback) for number, to in session.exec(rows)}
    return [*(Jump(*jump) for jump in job.thinned_jumps), *sorted(found.values())]


def undone(session: Session, job: JobRow) -> Callable[[int], bool]:
    """Says of a round whether the job's model no longer descends from it."""
    every = (jump._replace(is_rollback=False) for jump in of(session, job))
    lineage = lineage_of(sys.maxsize - 1, every)
    return lambda number: number > 0 and number not in lineage
