"""What the aggregator heard of an assignment, as a lane of a timeline."""

from collections.abc import Iterable
from typing import Literal

from emberfl_shared.timeline import Mark, MarkKind, Span, SpanKind

# `silent` turns out to be a `cut` if the device restarts, and is `heard` again if it does not.
# From `held` until `released`, the job is paused.
Moment = Literal[
    "start",
    "checkpoint",
    "uploaded",
    "silent",
    "heard",
    "cut",
    "back",
    "resume",
    "doubted",
    "trained",
    "held",
    "released",
]
Heard = tuple[Moment, float, int]  # what, when, and at which step

_MARKS: dict[Moment, MarkKind] = {
    "checkpoint": "checkpoint",
    "uploaded": "uploaded",
    "cut": "cut",
    "resume": "resume",
    "doubted": "replaced",
}
_BEGINS: dict[Moment, SpanKind] = {
    "start": "train",
    "heard": "train",
    "resume": "train",
    "silent": "down",
    "cut": "down",
    "back": "restart",
    "trained": "upload",
}


def draw(
    story: Iterable[Heard], start: float, end: float, step_seconds: float | None
) -> tuple[list[Span], list[Mark]]:
    """Times in `story` count from `start`. Redone work is placed by the device's step time."""
    spans: list[Span] = []
    marks: list[Mark] = []
    doing: SpanKind = "download"
    since, redone_until, furthest, held = start, start, 0, False

    def go_on_until(time: float) -> None:
        if held and doing != "down":
            return
        split = min(max(redone_until, since), time) if doing == "train" else since
        spans.append(Span(kind="redo", start=since, end=split))
        spans.append(Span(kind=doing, start=split, end=time))

    for moment, offset, step in story:
        at = min(max(start + offset, since), end)
        if moment in _MARKS:
            marks.append(Mark(kind=_MARKS[moment], at=at, note=f"step {step}"))
        if moment in (*_BEGINS, "held", "released"):
            go_on_until(at)
            doing, since = _BEGINS.get(moment, doing), at
            held = moment == "held" or (held and moment != "released")
        if moment == "resume":
            redone_until = at + max(furthest - step, 0) * (step_seconds or 0)
        furthest = max(furthest, step)
    go_on_until(max(end, since))
    return [span for span in spans if span.end > span.start], marks
