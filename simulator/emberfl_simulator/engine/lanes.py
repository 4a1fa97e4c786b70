"""An attempt's log as a lane of a timeline."""

from emberfl_shared.views.timeline import Lane, Mark, Span
from emberfl_simulator.engine.attempt import Attempt


def lane_of(attempt: Attempt, opened_at: float, closed_at: float, *, delivered: bool) -> Lane:
    spans, marks = [], []
    furthest = 0.0
    for activity in attempt.history(closed_at):
        if activity.start > closed_at:
            continue
        start, end = activity.start - opened_at, min(activity.end, closed_at) - opened_at
        kind, step = activity.kind, activity.step
        if kind == "train":
            redone = min(max(furthest - step, 0), activity.amount)
            split = start + redone * attempt.device.step_seconds
            furthest = max(furthest, step + activity.amount)
            note = f"steps {step + 1} to {int(step + activity.amount)}"
            spans.append(Span(kind="redo", start=start, end=split, note=note))
            spans.append(Span(kind="train", start=split, end=end, note=note))
        elif kind == "save":
            marks.append(Mark(kind="checkpoint", at=end, note=f"step {step}"))
        elif kind == "backup":
            marks.append(Mark(kind="uploaded", at=end, note=f"step {step}"))
        else:
            spans.append(Span(kind=kind, start=start, end=end))
            if kind == "down":
                marks.append(Mark(kind="cut", at=start))
            elif kind == "restart" and activity.end <= closed_at:
                marks.append(Mark(kind="resume", at=end))
    return Lane(
        device=attempt.device.name,
        outcome="delivered" if delivered else "failed",
        note="" if delivered else f"at step {attempt.step_at(closed_at)} of {attempt.device.steps}",
        spans=[span for span in spans if span.end - span.start > 1e-9],
        marks=marks,
    )
