"""Named models and their histories, for the operator."""

from collections.abc import Sequence
from itertools import groupby

from sqlmodel import Session, col, or_, select

from emberfl_aggregator.service.context import Aggregator, moment
from emberfl_aggregator.service.models import promotions
from emberfl_aggregator.service.paging import Window
from emberfl_aggregator.service.refusals import NotFoundError
from emberfl_aggregator.store.tables import JobRow, PromotionRow
from emberfl_shared.settings_file import suggest
from emberfl_shared.views import Page, Promoted, PromotionView
from emberfl_shared.views.models import ModelSummary, ModelVersion, ModelView, ServedVersion

MOST_NAMED = 100
_NAME, _SERVED = col(PromotionRow.name), col(PromotionRow.state).in_(promotions.SERVED)


def list_models(aggregator: Aggregator, window: Window) -> Page[ModelSummary]:
    """Those that devices are to hold."""
    with aggregator.database.read() as session:
        named = [list(rows) for _, rows in groupby(promotions.current(session), lambda r: r.name)]
        shown = named[window.offset : window.offset + window.limit]
        return window.page([_summary(session, rows) for rows in shown], len(named))


def show_model(aggregator: Aggregator, name: str) -> ModelView:
    with aggregator.database.read() as session:
        if not (rows := promotions.versions(session, name)):
            names = session.exec(select(PromotionRow.name).distinct())
            raise NotFoundError(f"there is no model {name!r}{suggest(name, names)}")
        history = [_version(row) for row in reversed(rows)]
        return ModelView(**dict(_summary(session, rows)), history=history)


def show_promotion(aggregator: Aggregator, name: str) -> PromotionView:
    """Of the newest version that devices are to hold."""
    with aggregator.database.read() as session:
        if not (rows := promotions.where(session, _NAME.in_([name]), _SERVED)):
            raise NotFoundError(f"the model {name!r} has been withdrawn")
        row = rows[-1]
        holding, lacking, _ = promotions.holders(session, row)
    file = dict(promotions.as_whole(row) or promotions.as_stored(row)) | {"job": row.job}
    return PromotionView(**file, name=name, held_by=holding, awaited_by=lacking)


def promoted_of(session: Session, job: JobRow) -> Promoted | None:
    if (row := promotions.of_job(session, job.name)) is None:
        return None
    holding, lacking, untrained = promotions.holders(session, row)
    return Promoted(
        name=row.name,
        round=row.round,
        held_by=holding[:MOST_NAMED],
        held_count=len(holding),
        awaited_by=lacking[:MOST_NAMED],
        awaited_count=len(lacking),
        untrained=untrained[:MOST_NAMED] if job.local_start else [],
    )


def judged_of(session: Session, job: JobRow) -> ModelVersion | None:
    """The latest that its own [promote] has shipped or rejected."""
    if not job.spec.get("promote"):
        return None
    own = select(PromotionRow).where(
        promotions.made_by(job.name), col(PromotionRow.actor).is_(None)
    )
    row = session.exec(own.order_by(col(PromotionRow.version).desc()).limit(1)).first()
    return _version(row) if row else None


def troubles_of(session: Session, job: JobRow) -> list[str]:
    """Of the models that it has made, or is to replace."""
    name = (job.spec.get("promote") or {}).get("name") or job.name
    its = or_(promotions.made_by(job.name), name == _NAME)
    rows = promotions.where(session, its, _SERVED, col(PromotionRow.trouble).is_not(None))
    return [f"The promoted model {row.name} is in trouble: {row.trouble}." for row in rows]


def _summary(session: Session, rows: Sequence[PromotionRow]) -> ModelSummary:
    served = {row.state: _served(session, row) for row in rows if row.state in promotions.SERVED}
    return ModelSummary(
        name=rows[0].name,
        task=next((row for row in rows if row.state in served), rows[-1]).task,
        current=served.get("current"),
        trial=served.get("trial"),
    )


def _served(session: Session, row: PromotionRow) -> ServedVersion:
    holding, lacking, _ = promotions.holders(session, row)
    counts = {"held_count": len(holding), "awaited_count": len(lacking)}
    return ServedVersion(**dict(_version(row)), **counts, trouble=row.trouble)


def _version(row: PromotionRow) -> ModelVersion:
    own = {key: getattr(row, key) for key in ModelVersion.model_fields.keys() - {"at", "by"}}
    return ModelVersion(**own, at=moment(row.at) if row.at else None, by=row.actor)
