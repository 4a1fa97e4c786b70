"""The operator's view of rounds."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from sqlalchemy import select as select_columns
from sqlmodel import Session, case, col, select

from emberfl_aggregator.decisions import lanes
from emberfl_aggregator.decisions.kinds import KINDS
from emberfl_aggregator.decisions.rounds import UNDECIDED
from emberfl_aggregator.service import paging, queries
from emberfl_aggregator.service.context import Aggregator, moment
from emberfl_aggregator.service.models import jumps
from emberfl_aggregator.service.views.progress import Progress
from emberfl_aggregator.store import round_archive
from emberfl_aggregator.store.tables import (
    AssignmentRow,
    DeviceRow,
    JobRow,
    ParticipantRow,
    RoundRow,
)
from emberfl_shared.display.states import natural
from emberfl_shared.views import AssignmentView, RoundDetail, RoundFigures, RoundView
from emberfl_shared.views.timeline import Lane, Timeline

_LISTED = "round device state problem doubt remark counted_in bytes_up bytes_down rescued_steps"
_PLAIN = RoundFigures.model_fields.keys() - {"seconds", "model_sha256", "undone", "closed_at"}
_IN_TROUBLE_FIRST = case(
    (col(AssignmentRow.state).in_(("silent", "failed", "missed")), 0),
    (col(AssignmentRow.redone_steps) + AssignmentRow.rescued_steps > 0, 1),
    else_=2,
)


def history(session: Session, job: JobRow, numbers: Sequence[int]) -> list[RoundFigures]:
    """Of those that are closed, oldest first."""
    is_undone, number = jumps.undone(session, job), col(RoundRow.number)
    thinned = round_archive.read(session, job.name, [n for n in numbers if 0 < n <= job.thinned_to])
    whole = select(RoundRow).where(RoundRow.job == job.name, number.in_(numbers))
    return [
        RoundFigures(**_figures(row, row.closed_at), undone=is_undone(row.number))
        for row in sorted([*thinned, *session.connection().execute(whole)], key=lambda r: r.number)
        if row.state == "closed"
    ]


def round_views(progress: Progress, job: JobRow, rows: Sequence[RoundRow]) -> list[RoundView]:
    """Of consecutive rounds of one job."""
    if not rows:
        return []
    session, numbers = progress.session, (rows[0].number, rows[-1].number)
    columns = select_columns(
        *(getattr(AssignmentRow, name) for name in _LISTED.split()),
        col(AssignmentRow.result)["skipped_samples"].as_float().label("skipped"),
    ).where(col(AssignmentRow.job) == rows[0].job, ~col(AssignmentRow.scores_only))
    in_order = columns.order_by(col(AssignmentRow.device), col(AssignmentRow.attempt))
    own, late = defaultdict(list), defaultdict(list)
    for a in session.connection().execute(
        in_order.where(col(AssignmentRow.round).between(*numbers))
    ):
        own[a.round].append(a)
    counted_later = col(AssignmentRow.counted_in) != AssignmentRow.round
    for a in session.connection().execute(
        columns.where(col(AssignmentRow.counted_in).between(*numbers), counted_later)
    ):
        late[a.counted_in].append(a)
    is_undone = jumps.undone(session, job)
    return [
        _round_view(
            row,
            own[row.number],
            late[row.number],
            _figures(row, progress.clock_of(job, row)) | {"undone": is_undone(row.number)},
        )
        for row in rows
    ]


def show_round(
    aggregator: Aggregator, name: str, number: int, window: paging.Window
) -> RoundDetail:
    with aggregator.database.read() as session:
        job = queries.job_named(session, name)
        if 0 < number <= job.thinned_to:
            return _thinned_round(session, job, number)
        progress, row = Progress(aggregator, session), queries.round_numbered(session, name, number)
        is_open = row.state == "open"
        shown, total = _page_of_work(session, row, window)
        views = [assignment_view(progress, assignment) for assignment in shown]
        clock, end = progress.clock_of(job, row), row.closed_at or progress.now
        deadline_at = progress.deadline_of(job, row) if is_open else row.deadline_at
        return RoundDetail(
            **dict(round_views(progress, job, [row])[0]),
            job=name,
            kind=row.kind,
            state=row.state,
            cohort=row.cohort,
            quorum=row.quorum,
            seconds_left=max(deadline_at - clock, 0) if is_open else None,
            assignments=window.page(views, total),
            timeline=Timeline(
                round=number,
                seconds=max(end - row.opened_at, 0),
                deadline=deadline_at - row.opened_at + (end - clock),
                lanes=[
                    _lane(session, job, row, assignment, view, end)
                    for assignment, view in zip(shown, views, strict=True)
                ],
                more_devices=total - len(shown),
            ),
        )


def assignment_view(progress: Progress, assignment: AssignmentRow) -> AssignmentView:
    session, is_open = progress.session, assignment.state in UNDECIDED
    offline = paused = False
    if is_open:
        offline = session.get_one(DeviceRow, assignment.holder).expected_by < progress.heard_until
        paused = session.get_one(JobRow, assignment.job).state == "paused"
    age = (assignment.ended_at or progress.now) - assignment.assigned_at
    moments = [what for what, _, _ in assignment.marks]
    helped = assignment.helper and f"handed over to its helper {assignment.helper}"
    plain = set(AssignmentView.model_fields) - {"assigned_at", "problem"}
    return AssignmentView(
        **assignment.model_dump(include=plain),
        outcome=lanes.outcome(assignment, offline=offline, paused=paused),
        assigned_at=moment(assignment.assigned_at),
        seconds=max(age - lanes.seconds_held(assignment.marks, age), 0),
        cuts=moments.count("cut"),
        crashes=moments.count("crash"),
        problem=None if lanes.is_called_off(assignment) else assignment.problem,
        note="; ".join(filter(None, (helped, _note(assignment)))) or None,
    )


def _thinned_round(session: Session, job: JobRow, number: int) -> RoundDetail:
    (row,) = round_archive.read(session, job.name, [number])
    figures = _figures(row, row.closed_at) | {"undone": jumps.undone(session, job)(number)}
    counts = {"updates": row.updates, "missed": row.missed}
    return RoundDetail(
        **dict(_round_view(row, [], [], figures)) | counts,
        job=job.name,
        kind=row.kind,
        state=row.state,
        cohort=row.cohort,
        quorum=row.quorum,
        seconds_left=None,
        assignments=paging.Window().page([], 0),
        timeline=Timeline(
            round=number, seconds=figures["seconds"], deadline=row.deadline, lanes=[]
        ),
        thinned=True,
    )


def _figures(row: Any, clock: float) -> dict[str, Any]:
    """The keys of `RoundFigures`, from a round's row or its columns."""
    return {key: getattr(row, key) for key in _PLAIN} | {
        "seconds": max(clock - row.opened_at - row.stood_still, 0),
        "model_sha256": row.model,
        "closed_at": None if row.closed_at is None else moment(row.closed_at),
    }


def _page_of_work(
    session: Session, row: RoundRow, window: paging.Window
) -> tuple[list[AssignmentRow], int]:
    every = session.exec(
        select(AssignmentRow.id, _IN_TROUBLE_FIRST, AssignmentRow.device, AssignmentRow.attempt)
        .where(AssignmentRow.job == row.job, AssignmentRow.round == row.number)
        .where(~col(AssignmentRow.scores_only))
    ).all()
    paged = len(every) > window.limit  # A round on one page keeps its lanes still as they change.
    in_order = sorted(every, key=lambda a: (a[1] * paged, natural(a[2]), a[3]))
    ids = [id_ for id_, *_ in in_order[window.offset :][: window.limit]]
    rows = session.exec(select(AssignmentRow).where(col(AssignmentRow.id).in_(ids)))
    by_id = {assignment.id: assignment for assignment in rows}
    return [by_id[id_] for id_ in ids], len(every)


def _round_view(
    row: RoundRow, own: list[Any], late: list[Any], totals: dict[str, Any]
) -> RoundView:
    latest = {a.device: a for a in own}
    counted = {a.device for a in (*own, *late) if a.counted_in == row.number}
    unfinished = [a for a in latest.values() if a.state in UNDECIDED]
    working = [a.device for a in unfinished if row.state == "open"]
    called_off = {name for name, a in latest.items() if lanes.is_called_off(a)}
    not_in = sorted(latest.keys() - counted - set(working) - called_off)
    failed = [name for name in not_in if latest[name].state in ("silent", "failed", "missed")]
    for key in ("bytes_up", "bytes_down", "rescued_steps"):
        totals[key] += sum(getattr(a, key) for a in unfinished)
    return RoundView(
        **totals | {"updates": len(counted), "missed": len(not_in)},
        delivered=sorted(counted),
        late={a.device: a.round for a in late},
        failed=failed,
        carried_over=[name for name in not_in if latest[name].state not in ("failed", "missed")],
        working=working,
        # A problem stands until the device delivers, through any further attempts.
        problems={
            a.device: a.problem
            for a in own
            if a.problem and a.device not in counted and not lanes.is_called_off(a)
        },
        notes={a.device: note for a in (*own, *late) if (note := _note(a))},
        skipped_samples=int(sum(a.skipped or 0 for a in own)),
    )


def _note(assignment: Any) -> str:
    late = assignment.counted_in not in (None, assignment.round)
    notes = (
        assignment.doubt and f"a stand-in was asked for: {assignment.doubt}",
        f"made for round {assignment.round}, counted in round {assignment.counted_in}" * late,
        assignment.remark,
    )
    return "; ".join(filter(None, notes))


def _lane(
    session: Session,
    job: JobRow,
    row: RoundRow,
    assignment: AssignmentRow,
    view: AssignmentView,
    round_end: float,
) -> Lane:
    known = session.get_one(ParticipantRow, (assignment.job, assignment.device))
    end = min(assignment.ended_at or round_end, round_end) - row.opened_at
    spans, marks = lanes.draw(
        assignment.marks, assignment.assigned_at - row.opened_at, end, known.step_seconds
    )
    steps = assignment.steps or job.spec.get("steps")  # In epochs, the device has yet to say.
    note = f"at step {assignment.step}" + f" of {steps}" * bool(steps)
    note *= KINDS[row.kind].trains
    if assignment.state == "delivered":
        note = f"in round {assignment.counted_in}" * (view.outcome == "late")
    return Lane(device=assignment.device, outcome=view.outcome, note=note, spans=spans, marks=marks)
