"""Carries out a job's [promote] at the end of each run.

With `if_better`, the run's final evaluation also scores the promoted model, its rival. The verdict
and the promotion are made in the transaction that ends the run, so a cut cannot part them.
"""

from collections.abc import Mapping, Sequence

from sqlmodel import Session, col

from emberfl_aggregator.decisions import gate
from emberfl_aggregator.decisions.gate import Before, Pair
from emberfl_aggregator.service import queries
from emberfl_aggregator.service.context import Transaction
from emberfl_aggregator.service.models import model_files, promoting, promotions
from emberfl_aggregator.service.models.promotions import Making
from emberfl_aggregator.store.tables import AssignmentRow, JobRow, PromotionRow, RoundRow
from emberfl_shared.errors import BadBlobError, EmberError
from emberfl_shared.fields import Message
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.promote_settings import Promote
from emberfl_shared.views.models import Verdict
from emberfl_shared.views.scores import Scores
from emberfl_shared.wire.job_updates import AcceptedUpdate
from emberfl_shared.wire.protocol import Result
from emberfl_shared.wire.rival import Rival

_BY_HAND = "so the two cannot be compared; promote one of this job's models by hand"


class _Contest(Message):
    """A job's `gate`. Between runs it only names the version that the last one left promoted."""

    name: str
    version: int | None = None  # the rival's; None if nothing was promoted
    rival: Rival | None = None
    obstacle: str | None = None  # why it cannot be scored
    verdict: Verdict | None = None


def open_contest(tx: Transaction, job: JobRow, spec: JobSpec) -> None:
    """As the final evaluation opens, before any device is asked."""
    if spec.promote and spec.is_gated:
        row = _promoted(tx.session, job, spec.promote)
        found = _as_rival(tx, job, row) if row else None
        job.gate = _Contest(
            name=spec.promote.name or job.name,
            version=row.version if row else None,
            rival=found if isinstance(found, Rival) else None,
            obstacle=found if isinstance(found, str) else None,
        ).model_dump(mode="json")


def rival_for(
    session: Session, job: JobRow, assignment: AssignmentRow
) -> tuple[Rival | None, AcceptedUpdate | None]:
    """With the device's local tensors for it."""
    if not queries.rival_model(job):
        return None, None
    contest = _Contest.model_validate(job.gate)
    key = (assignment.device, contest.name, contest.version or 0)
    return contest.rival, promotions.local_from(session, *key) if job.local_start else None


def hear(
    tx: Transaction,
    job: JobRow,
    row: RoundRow,
    counted: Sequence[AssignmentRow],
    pooled: Scores | None,
    summed: Pair | None,
) -> None:
    """As any round closes. Raises EmberError if the job's gate can never work."""
    # A running job's latest model is promoted before it has been scored.
    if pooled and row.started_from is None:
        its = (promotions.made_by(job.name), col(PromotionRow.round) == pooled.round)
        for version in promotions.where(tx.session, *its):
            _note_first_scores(version, pooled)
    if not (job.spec.get("promote") or {}).get("if_better"):
        return
    spec = queries.spec_of(job)
    assert spec.promote
    if _shows_the_task(tx.session, job, spec, row, counted, pooled) and (
        why := gate.why_unfit(str(spec.promote.if_better), pooled)
    ):
        raise EmberError(why)
    if job.gate and row.kind == "evaluate":
        sites = {"the fleet": summed} if summed else _pairs(tx.session, job, counted)
        devices = (
            pooled.device_count if summed and pooled else sum(p.new.devices for p in sites.values())
        )
        found = _verdict(tx, job, spec.promote, sites, devices, len(counted))
        verdict = Verdict(ships=False, reason=found) if isinstance(found, str) else found
        job.gate = job.gate | {"verdict": verdict.model_dump(mode="json")}


def end_run(tx: Transaction, job: JobRow) -> tuple[str, int] | None:
    """If the run is rejected: the promoted model, and this job's round that made it or else 0."""
    if not (rule := queries.spec_of(job).promote):
        return None
    assert tx.models
    contest, job.gate = _Contest.model_validate(job.gate) if job.gate else None, None
    number, model = model_files.kept_model(tx.session, job, None)
    row = promoting.entry(tx.session, job, number, rule)
    verdict = contest.verdict if contest else None
    if fault := promoting.clash(tx.session, row):
        verdict = Verdict(ships=False, reason=fault)
    row.verdict = verdict.model_dump(mode="json", exclude_defaults=True) if verdict else None
    because = f": {verdict.reason}" if verdict else ""
    if verdict is None or verdict.ships:
        promoting.ship(tx, job, promoting.stage(tx.models, tx.session, job, model, row))
        story = promoting.story_of(row) + because
        tx.tell("model_promoted", story, job=job.name, number=number, arguments=f"{row.name} run")
        if contest and (shipped := _promoted(tx.session, job, rule)):
            job.gate = _Contest(name=row.name, version=shipped.version).model_dump(mode="json")
        return None
    promoting.record(tx, row)
    story = f"round {number} of {job.name} was not promoted as {row.name}{because}"
    tx.tell("model_rejected", story, job=job.name, number=number)
    if not contest:
        return None
    job.gate = _Contest(name=row.name, version=contest.version).model_dump(mode="json")
    old = _promoted(tx.session, job, rule)
    return _as_start(job, old, contest.rival) if old and old.version == contest.version else None


def begin_run(tx: Transaction, job: JobRow) -> tuple[str, int] | None:
    """The promoted model, as `end_run` gives it, if it has been changed since then."""
    left, job.gate = job.gate, None
    if not (left and (rule := queries.spec_of(job).promote)):
        return None
    row = _promoted(tx.session, job, rule)
    if row is None or row.version == left["version"]:
        return None
    found = _as_rival(tx, job, row)
    return _as_start(job, row, found) if isinstance(found, Rival) else None


def _as_start(job: JobRow, row: PromotionRow, rival: Rival | None) -> tuple[str, int] | None:
    if rival is None or rival.layout_sha256 != job.layout_sha256:
        return None
    return rival.model, row.round if row.job == job.name and not row.job_deleted else 0


def _promoted(session: Session, job: JobRow, rule: Promote) -> PromotionRow | None:
    """The version that the new one would replace."""
    states = promotions.SERVED if rule.first else ("current",)
    named = col(PromotionRow.name) == (rule.name or job.name)
    rows = promotions.where(session, named, col(PromotionRow.state).in_(states))
    return rows[-1] if rows else None


def _as_rival(tx: Transaction, job: JobRow, row: PromotionRow) -> Rival | str:
    assert tx.models
    if not row.making or row.task != job.task:
        return f"the promoted model is of an earlier release or another task, {_BY_HAND}"
    making = Making.model_validate(row.making)
    is_personal = bool(making.local_shapes or job.local_start)
    if row.frozen != job.frozen or (is_personal and making.layout_sha256 != job.layout_sha256):
        return f"the promoted model has other frozen or local tensors, {_BY_HAND}"
    try:
        model = tx.models.take_promoted(job.name, row.sha256)
    except (BadBlobError, FileNotFoundError):
        return f"the store has lost the promoted model, {_BY_HAND}"
    return Rival(model=model, **making.model_dump(include=set(Rival.model_fields)))


def _shows_the_task(
    session: Session,
    job: JobRow,
    spec: JobSpec,
    row: RoundRow,
    counted: Sequence[AssignmentRow],
    pooled: Scores | None,
) -> bool:
    """Whether what its scores lack is the task's doing. A later run's is put down to its data."""
    if row.kind == "evaluate":
        return not job.runs_done and len(counted) >= spec.least_updates
    if row.number != 1 or not spec.evaluation_samples or job.carried_from:
        return False
    return pooled is not None or len(counted) >= len(queries.fleet_of(session, job))


def _pairs(session: Session, job: JobRow, counted: Sequence[AssignmentRow]) -> dict[str, Pair]:
    """A quarantined device's labels have been shown to be wrong, so it has no say."""
    trusted = set(queries.fleet_of(session, job))
    results = {a.device: Result.model_validate(a.result) for a in counted if a.device in trusted}
    return {
        device: Pair(result.evaluation, result.rival)
        for device, result in results.items()
        if result.evaluation and result.rival
    }


def _verdict(
    tx: Transaction,
    job: JobRow,
    rule: Promote,
    sites: Mapping[str, Pair],
    devices: int,
    answers: int,
) -> Verdict | str:
    """Words alone are a rejection."""
    contest, old = _Contest.model_validate(job.gate), _promoted(tx.session, job, rule)
    if (old.version if old else None) != contest.version:
        return "the promoted model was changed while the two were being scored"
    if old is None:
        return Verdict(ships=True, reason="there was no promoted model to compare it with")
    if contest.obstacle:
        return contest.obstacle
    latest = queries.trained_rounds(job.name).order_by(col(RoundRow.number).desc()).limit(1)
    trained = max((row.updates for row in tx.session.exec(latest)), default=0)
    if 2 * answers < trained:
        return f"too few devices scored it: {answers:,}, where {trained:,} had trained it"
    if not sites:
        if answers and contest.rival and contest.rival.layout_sha256 != job.layout_sha256:
            return f"the promoted model has other tensors, and no device built it, {_BY_HAND}"
        return "no device scored both models on the same samples"
    before = Before(old.metrics, Making.model_validate(old.making).confusion)
    verdict, now, trouble = gate.judge(rule, sites, before, devices)
    _note_first_scores(old, now)
    if trouble and not old.trouble and not (verdict.ships and not rule.first):
        story = f"the promoted model {old.name} is in trouble: {trouble}"
        tx.tell("model_degraded", story, job=job.name)
    old.trouble = trouble
    return verdict


def _note_first_scores(version: PromotionRow, found: Scores) -> None:
    if not version.metrics:
        version.metrics, version.scored_samples = found.metrics, found.samples
        if version.making:
            version.making = version.making | {"confusion": found.confusion}
