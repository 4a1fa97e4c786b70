"""Keeps the scores that devices give a round's model."""

from collections.abc import Sequence

from sqlmodel import Session, select

from emberfl_aggregator.decisions import scoring
from emberfl_aggregator.service import queries
from emberfl_aggregator.service.context import Transaction
from emberfl_aggregator.store.tables import AssignmentRow, JobRow, RoundRow, ScoresRow
from emberfl_shared import class_rows
from emberfl_shared.views.scores import Scores
from emberfl_shared.wire.protocol import Evaluation

_BULKY = ("evaluation", "rival", "label_check", "report", "envelope")


def pool(
    session: Session, job: JobRow, row: RoundRow, counted: Sequence[AssignmentRow]
) -> Scores | None:
    """At the close of `row`, whose devices were given the model of the round before."""
    evaluations = {
        assignment.device: Evaluation.model_validate(scored)
        for assignment in (*counted, *quarantined_in(session, row))
        if assignment.round == row.number
        and (scored := (assignment.result or {}).get("evaluation"))
    }
    if not evaluations:
        return None
    found = scoring.score(row.number - 1, evaluations, session.exec(queries.eligible_for(job)))
    return scoring.without_devices(found) if queries.spec_of(job).privacy.epsilon else found


def record(
    tx: Transaction, row: RoundRow, counted: Sequence[AssignmentRow], scores: Scores | None
) -> None:
    # A site has yet to send them up.
    for assignment in () if row.upstream else (*counted, *quarantined_in(tx.session, row)):
        drop_sums(assignment)
    if scores and row.started_from is None:
        scored = tx.session.get_one(RoundRow, (row.job, scores.round))
        if scored.metrics and scored.rolled_back_to is None:
            return  # The evaluation that ended a run rests on more samples.
        scored.metrics = scores.metrics
        scored.scored_samples, scored.scored_devices = scores.samples, scores.device_count
        tx.session.merge(ScoresRow(job=row.job, scores=scores.model_dump(mode="json")))


def drop_sums(assignment: AssignmentRow) -> None:
    """Its row stays for ever."""
    if assignment.result:
        assignment.result = {k: v for k, v in assignment.result.items() if k not in _BULKY}


def latest(session: Session, job: JobRow) -> Scores | None:
    row = session.get(ScoresRow, job.name)
    if row is None:
        return None
    classes = class_rows.names_in(job.task, job.spec["params"], job.statistics)
    return Scores.model_validate(row.scores | {"classes": classes})


def quarantined_in(session: Session, row: RoundRow) -> Sequence[AssignmentRow]:
    own = select(AssignmentRow).where(
        AssignmentRow.job == row.job, AssignmentRow.round == row.number
    )
    return session.exec(own.where(AssignmentRow.scores_only)).all()
