"""The operator's actions on devices."""

from collections.abc import Iterable

from sqlmodel import col, delete, select

from emberfl_aggregator.service import labels, queries
from emberfl_aggregator.service.access import peers, revocations
from emberfl_aggregator.service.actions import Actor, act, on_device, on_labels
from emberfl_aggregator.service.context import Aggregator, Transaction
from emberfl_aggregator.service.refusals import ConflictError, UnchangedError
from emberfl_aggregator.service.rounds import deliveries, masked_rounds, quarantine, round_driver
from emberfl_aggregator.store.tables import AssignmentRow, LabelRow
from emberfl_shared.views import DeviceAction, LabelChange

_DONE = {
    "revoke": "revoked",
    "quarantine": "quarantined",
    "drain": "drained",
    "release": "released",
    "dismiss": "cleared",
}


def steer(aggregator: Aggregator, actor: Actor, name: str, action: DeviceAction) -> None:
    kind, story = f"device_{_DONE[action]}", f"{name} was {_DONE[action]}"
    story += " of its errors and warnings" if action == "dismiss" else ""
    with act(aggregator, actor, on_device(name), kind, story) as tx:
        device = queries.device_named(tx.session, name)
        if device.revoked and action != "revoke":
            raise ConflictError(f"{name} was revoked, and must join again with a new token")
        rows = peers.with_twin(tx.session, device)
        for row in rows:
            if action in ("release", "dismiss"):
                row.error, row.warnings = None, {}
            else:
                setattr(row, _DONE[action], True)
            if action == "release":
                row.quarantined = row.drained = False
        if action == "release":
            quarantine.vouch_for(tx, name)
        if action in ("revoke", "quarantine"):
            error = device.error
            _take_work_away(tx, name, f"the operator {_DONE[action]} it")
            device.error = error  # That is no fault of its own, to be shown after a release.
        _reconsider_rounds(tx, name)
    if action == "revoke":
        revocations.record(aggregator, [row.credential_sha256 for row in rows])


def relabel(aggregator: Aggregator, actor: Actor, name: str, wanted: LabelChange) -> None:
    asked = [f"{verb} {', '.join(typed)}" for verb, typed in wanted if typed]
    story = f"{name} was relabelled: {'; '.join(asked)}"
    typed = " ".join(
        [*(f"+{text}" for text in wanted.add), *(f"-{text}" for text in wanted.remove)]
    )
    keys = {labels.key(each) for text in wanted.add + wanted.remove for each in labels.split(text)}
    with act(aggregator, actor, on_labels(name, keys), "device_labelled", story, typed) as tx:
        queries.device_named(tx.session, name)
        before = queries.labels_of(tx.session, name)
        gone = set(labels.meant(tx.session, wanted.remove))
        kept = [old for old in before if not {old, labels.key(old)} & gone]
        if set_labels(tx, name, kept + labels.meant(tx.session, wanted.add)) == before:
            held = ", ".join(before) or "none"
            raise UnchangedError(f"nothing was changed: {name} keeps its labels ({held})")
        _reconsider_rounds(tx, name)


def set_labels(tx: Transaction, device: str, wanted: Iterable[str]) -> list[str]:
    distinct = labels.distinct(wanted)
    tx.session.exec(delete(LabelRow).where(col(LabelRow.device) == device))
    tx.session.add_all(LabelRow(label=label, device=device) for label in distinct)
    return distinct


def _take_work_away(tx: Transaction, name: str, why: str) -> None:
    """Its updates that are not yet part of a model go too, unless their set is frozen."""
    for row in queries.unclosed_rounds(tx.session):
        if masked_rounds.is_frozen(row):
            continue
        by_it = (col(AssignmentRow.device) == name) | (col(AssignmentRow.helper) == name)
        own = select(AssignmentRow).where(AssignmentRow.job == row.job, by_it)
        uncounted = queries.IS_UNDECIDED | (col(AssignmentRow.counted_in) >= row.number)
        for assignment in tx.session.exec(own.where(uncounted)).all():
            assignment.remark = why if assignment.device == name else f"its helper {name}: {why}"
            deliveries.fail(tx, assignment, assignment.remark)


def _reconsider_rounds(tx: Transaction, name: str) -> None:
    round_driver.refit_quorums(tx)
    tx.wake.add(name)
