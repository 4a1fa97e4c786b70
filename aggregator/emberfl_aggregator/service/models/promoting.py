"""Changes which version of a named model the devices are to hold."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import NamedTuple

from sqlmodel import Session, col, delete

from emberfl_aggregator.service import labels, queries
from emberfl_aggregator.service.actions import Actor, act, check, on_job, on_model
from emberfl_aggregator.service.context import Aggregator, Transaction
from emberfl_aggregator.service.models import job_updates, model_files, promotions
from emberfl_aggregator.service.models.promotions import KEPT, SERVED, Making
from emberfl_aggregator.service.refusals import ConflictError, NotFoundError, UnchangedError
from emberfl_aggregator.store.models import ModelStore, promoted_key
from emberfl_aggregator.store.tables import JobRow, PromotedLocalRow, PromotionRow, ScoresRow
from emberfl_shared.errors import EmberError
from emberfl_shared.promote_settings import Promote
from emberfl_shared.views.models import ModelAction, VersionState
from emberfl_shared.views.scores import Scores
from emberfl_shared.wire.job_updates import AcceptedUpdate
from emberfl_shared.wire.layout import averaged, local

KEPT_PREVIOUS = 2  # versions that one can go back to
HISTORY = 100  # rows for each name, beside those that are kept


class Staged(NamedTuple):
    """Its blob has been written."""

    row: PromotionRow
    locals: dict[str, AcceptedUpdate]  # by device


def usual_name(aggregator: Aggregator, job_name: str) -> str:
    """That of the job's [promote], or else its own."""
    with aggregator.database.read() as session:
        job = session.get(JobRow, job_name)
    return (job and (job.spec.get("promote") or {}).get("name")) or job_name


def promote(
    aggregator: Aggregator, actor: Actor, job_name: str, round_number: int | None, to: Promote
) -> None:
    subject, name = on_job(job_name, minds_rounds=round_number is None), to.name or job_name
    arguments = f"{name} {round_number} {to.first}"
    with aggregator.database.read() as session:  # By a repeat, its model may be old or gone.
        check(session, actor, subject, "model_promoted", arguments)
        job = queries.job_named(session, job_name)
        number, model = model_files.kept_model(session, job, round_number)
        row = entry(session, job, number, to)
        trying = queries.targeted(job.task, [*row.target, *row.first])
        if row.first and not session.exec(trying.limit(1)).first():
            raise EmberError(
                f"no device of the job has the labels {', '.join(row.first)}; give them with "
                "`emberfl device label`"
            )
        staged = stage(aggregator.models, session, job, model, row)
    row.actor, subject = actor.name, replace(subject, number=number)
    with act(aggregator, actor, subject, "model_promoted", story_of(row), arguments) as tx:
        queries.job_named(tx.session, job_name)  # It may have been deleted meanwhile.
        if fault := clash(tx.session, row):
            raise ConflictError(fault)
        if aggregator.blobs.size(promoted_key(row.sha256)) is None:  # A spent version shared it.
            aggregator.models.save_promoted(job.name, model, model_files.metadata(job))
        ship(tx, job, staged)
    promotions.offer_whole_files(aggregator)


def entry(session: Session, job: JobRow, number: int, to: Promote) -> PromotionRow:
    """For the history. It is not yet added."""
    scored = queries.round_numbered(session, job.name, number)
    return PromotionRow(
        name=to.name or job.name,
        job=job.name,
        round=number,
        task=job.task,
        target=job.spec["target"],
        first=labels.meant(session, to.first),
        metrics=scored.metrics,
        scored_samples=scored.scored_samples,
    )


def story_of(row: PromotionRow) -> str:
    named = f" as {row.name}" * (row.name != row.job)
    trial = f", first to devices with {', '.join(row.first)}" * bool(row.first)
    return f"round {row.round} of {row.job} was promoted{named}{trial}"


def clash(session: Session, row: PromotionRow) -> str | None:
    for other in promotions.versions(session, row.name):
        if other.state in SERVED and other.actor == promotions.FROM_ABOVE:
            return f"the model {row.name!r} is the upstream's; choose another name"
        if other.state in SERVED and other.task != row.task:
            return (
                f"the model {row.name!r} is one of the task {other.task!r}; choose another name, "
                "or withdraw it"
            )
    return None


def stage(
    models: ModelStore, session: Session, job: JobRow, model: str, row: PromotionRow
) -> Staged:
    layout, latest = models.layout(job.name, job.layout_sha256), session.get(ScoresRow, job.name)
    scored = Scores.model_validate(latest.scores) if latest else None
    making = Making(
        layout_sha256=str(job.layout_sha256),
        params=job.spec["params"],
        statistics=job.statistics or {},
        ties={key: tensor.tied_to for key, tensor in layout.items() if tensor.tied_to},
        local_shapes={key: tensor.shape for key, tensor in local(layout).items()},
        confusion=scored.confusion if scored and scored.round == row.round else None,
    )
    row.sha256, row.size = models.save_promoted(job.name, model, model_files.metadata(job))
    row.in_parts, row.frozen = len(averaged(layout)) < len(layout), job.frozen
    row.making = making.model_dump(mode="json")
    devices = session.exec(queries.eligible_for(job)).all() if job.local_start else ()
    found = {device: _local_from(session, device, job, row.round, making) for device in devices}
    return Staged(row, {device: update for device, update in found.items() if update})


def ship(tx: Transaction, job: JobRow, staged: Staged) -> None:
    assert tx.models
    if job.frozen and not job.base_state:
        tx.models.share_base(job.name, job.frozen)
    offer(tx, staged)


def offer(tx: Transaction, staged: Staged) -> None:
    row, earlier = staged.row, promotions.versions(tx.session, staged.row.name)
    trial, current = _in_state(earlier, "trial"), _in_state(earlier, "current")
    if trial and _is_same(trial, row):
        trial.first = row.first or trial.first
        if not row.first:
            _make_current(tx, trial, earlier)
    elif current and _is_same(current, row):  # Its blob has been written afresh.
        _retire(tx, trial, "withdrawn")
    else:
        _retire(tx, trial, "spent")
        record(tx, row)
        for device, update in staged.locals.items():
            tx.session.add(
                PromotedLocalRow(device=device, name=row.name, version=row.version, **dict(update))
            )
        row.state = "trial"
        if not row.first:
            _make_current(tx, row, earlier)
    _wake(tx, row.task)


def record(tx: Transaction, row: PromotionRow) -> None:
    earlier = promotions.versions(tx.session, row.name)
    row.version, row.at = earlier[-1].version + 1 if earlier else 1, tx.now
    tx.session.add(row)
    # The latest that devices had stays, so that one that has long been off is still told of it.
    last_had = next((old for old in reversed(earlier) if old.state != "rejected"), None)
    for old in earlier[: 1 - HISTORY]:
        if old.state not in KEPT and old is not last_had:
            tx.session.delete(old)


def steer(aggregator: Aggregator, actor: Actor, name: str, action: ModelAction) -> None:
    kind, change = _ACTIONS[action]
    with act(aggregator, actor, on_model(name), kind, "", f"{name} {action}") as tx:
        if not (rows := promotions.versions(tx.session, name)):
            raise NotFoundError(f"there is no model {name!r}")
        if actor.name != promotions.FROM_ABOVE and any(
            row.state in SERVED and row.actor == promotions.FROM_ABOVE for row in rows
        ):
            raise ConflictError(f"the model {name!r} is the upstream's; do that there")
        tx.events[-1].message = change(tx, name, rows)
        _wake(tx, *{row.task for row in rows})


def _release(tx: Transaction, name: str, rows: Sequence[PromotionRow]) -> str:
    if not (trial := _in_state(rows, "trial")):
        raise ConflictError(f"no version of {name!r} is on trial")
    _make_current(tx, trial, rows)
    return f"version {trial.version} of {name} was released to all its devices"


def _roll_back(tx: Transaction, name: str, rows: Sequence[PromotionRow]) -> str:
    trial, current = _in_state(rows, "trial"), _in_state(rows, "current")
    if not (before := current if trial else _in_state(rows, "previous")):
        raise ConflictError(
            f"no earlier version of {name!r} is kept; `emberfl model withdraw` takes it off the "
            "devices"
        )
    _retire(tx, trial or current, "withdrawn")
    before.state = "current"
    return f"the model {name} went back to version {before.version}"


def _withdraw(tx: Transaction, name: str, rows: Sequence[PromotionRow]) -> str:
    if not (kept := [row for row in rows if row.state in KEPT]):
        raise UnchangedError(f"no version of {name} is promoted")
    for row in kept:
        _retire(tx, row, "withdrawn" if row.state in SERVED else "spent")
    return f"the model {name} was withdrawn"


_Change = Callable[[Transaction, str, Sequence[PromotionRow]], str]
_ACTIONS: dict[ModelAction, tuple[str, _Change]] = {
    "release": ("model_promoted", _release),
    "rollback": ("model_rolled_back", _roll_back),
    "withdraw": ("model_withdrawn", _withdraw),
}


def _make_current(tx: Transaction, row: PromotionRow, others: Sequence[PromotionRow]) -> None:
    before = [other for other in others if other.state in ("previous", "current")]
    for other in before:
        other.state = "previous"
    for other in before[:-KEPT_PREVIOUS]:
        _retire(tx, other, "spent")
    row.state = "current"


def _retire(tx: Transaction, row: PromotionRow | None, state: VersionState) -> None:
    if row:
        row.state, row.making, row.frozen, row.trouble = state, None, None, None
        its = (col(PromotedLocalRow.name) == row.name, col(PromotedLocalRow.version) == row.version)
        tx.session.exec(delete(PromotedLocalRow).where(*its))


def _in_state(rows: Sequence[PromotionRow], state: VersionState) -> PromotionRow | None:
    return next((row for row in reversed(rows) if row.state == state), None)


def _is_same(old: PromotionRow, new: PromotionRow) -> bool:
    same = (old.job, old.round, old.sha256) == (new.job, new.round, new.sha256)
    return same and not old.job_deleted and old.making is not None  # A gate needs that.


def _wake(tx: Transaction, *tasks: str) -> None:
    tx.chores = True
    for task in tasks:
        tx.wake.update(tx.session.exec(queries.targeted(task, ())))


def _local_from(
    session: Session, device: str, job: JobRow, number: int, making: Making
) -> AcceptedUpdate | None:
    """What another job left must be trained here first, unless it carries over just as it is."""
    start = job_updates.start_at(session, device, job, number)
    is_reset = any(fnmatchcase(key, p) for key in making.local_shapes for p in start.reinitialize)
    fits = start.classes in (None, job_updates.classes_of(job)) and not is_reset
    return start.accepted if fits else None
