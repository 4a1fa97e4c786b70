"""One round, with a timeline for each device."""

from collections.abc import Sequence

from emberfl_cli.render import jobs, words
from emberfl_cli.render.console import one_line
from emberfl_cli.render.tables import Cell, facts, section, table
from emberfl_shared.durations import spoken
from emberfl_shared.views import AssignmentView, RoundDetail
from emberfl_shared.views.timeline import Lane

WIDTH = 30
_SPANS = {"download": "v", "train": "=", "redo": "~", "down": ".", "restart": ".", "upload": "^"}
_MARKS = {"checkpoint": "o", "crash": "!", "cut": "X"}  # A later kind is drawn over an earlier.
LEGEND = "v download  = training  o checkpoint  X power cut  ! crash  . down  ~ redone  ^ upload"


def detail(view: RoundDetail) -> list[str]:
    left = view.seconds_left
    deadline = None if left is None else f"in {spoken(left)}" if left else "passed"
    lines = facts(
        [
            ("Round", f"{view.number} of {view.job} ({view.kind})"),
            ("State", words.state(view.state)),
            ("Status", view.reason),
            ("Task", view.task_version and f"version {view.task_version}"),
            ("Time", spoken(view.seconds)),
            ("Deadline", deadline),
            ("Updates", f"{view.updates:,} of {view.cohort:,}; the quorum is {view.quorum:,}"),
            ("Late work", ", ".join(f"{name} (round {n})" for name, n in view.late.items())),
            ("Loss", None if view.loss is None else f"{view.loss:.4g}"),
            ("Validation", words.scores(view.metrics) + jobs.basis(view)),
            *jobs.spending(view),
            ("Devices", "no longer known: this round has been thinned" if view.thinned else None),
        ]
    )
    if not view.assignments.items:
        return lines
    pairs = zip(view.assignments.items, view.timeline.lanes, strict=True)
    rows = (_row(work, _drawn(lane, view.timeline.seconds)) for work, lane in pairs)
    axis = "0" + spoken(view.timeline.seconds).rjust(WIDTH - 1)
    lines += section(table(("DEVICE", "STATE", "STEP", "FAULTS", axis, "NOTE"), rows))
    if more := view.timeline.more_devices:
        lines.append(f"and {more:,} more; --limit shows them")
    return lines + section([LEGEND])


def status(view: RoundDetail) -> str:
    left = f"; {spoken(view.seconds_left)} to its deadline" if view.seconds_left else ""
    return one_line(f"round {view.number} of {view.job}: {view.reason}{left}")


def _row(work: AssignmentView, picture: str) -> Sequence[Cell]:
    note = "; ".join(filter(None, (work.problem, work.note)))
    faults = str(work.cuts + work.crashes)
    return work.device, words.state(work.outcome), str(work.step), faults, picture, note


def _drawn(lane: Lane, seconds: float) -> str:
    def column(time: float) -> int:
        return min(max(int(WIDTH * time / seconds), 0), WIDTH - 1) if seconds else 0

    cells = [" "] * WIDTH
    for span in lane.spans:
        for index in range(column(span.start), column(span.end) + 1):
            cells[index] = _SPANS.get(span.kind, "?")  # A newer aggregator may know more.
    for kind, sign in _MARKS.items():
        for mark in lane.marks:
            if mark.kind == kind:
                cells[column(mark.at)] = sign
    return "".join(cells)
