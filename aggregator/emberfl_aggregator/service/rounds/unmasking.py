"""Takes the key holders' answers for a frozen set, and subtracts them from the sum of its uploads.

An answer is kept in parts below the set's name. A key holder always gives the same one, so a backup
leaves them out, and one that is lost is asked for again.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

from sqlmodel import Session

from emberfl_aggregator.decisions import schedule
from emberfl_aggregator.decisions.masking import SpoiledSumError
from emberfl_aggregator.service import queries
from emberfl_aggregator.service.context import Aggregator, Transaction
from emberfl_aggregator.service.refusals import ConflictError, NotFoundError, TooLargeError
from emberfl_aggregator.service.rounds import masked_rounds, round_driver
from emberfl_aggregator.store.repositories import StoredBytes
from emberfl_aggregator.store.tables import AssignmentRow, DeviceRow, RoundRow
from emberfl_shared.errors import BadBlobError
from emberfl_shared.privacy.masked_sum import MaskedSum, Totals
from emberfl_shared.system.durable import sha256_of
from emberfl_shared.wire.masking import PART_BYTES, REFUSAL_MEANINGS, Answer, FrozenSet

SETS = "sets"


class LostAnswerError(Exception):
    """The store no longer has that key holder's answer intact."""


def read_set(aggregator: Aggregator, holder: str, name: str) -> FrozenSet:
    with aggregator.database.read() as session:
        row = _awaiting(session, holder, name)
        frozen = masked_rounds.frozen_set(row, queries.counted_in(session, row.job, row.number))
    held, count = aggregator.blobs.children(_folder(name, holder)), 0
    while str(count) in held:
        count += 1
    return frozen.model_copy(update={"parts_held": count})


def accept_part(aggregator: Aggregator, holder: str, name: str, number: int, part: bytes) -> None:
    with aggregator.database.read() as session:
        size = masked_rounds.of(_awaiting(session, holder, name)).answer_bytes
    if number * PART_BYTES + max(len(part), 1) > size or len(part) > PART_BYTES:
        raise TooLargeError(f"this answer has {size:,} bytes, in parts of {PART_BYTES:,}")
    aggregator.blobs.put(f"{_folder(name, holder)}/{number}", part)


def accept_answer(aggregator: Aggregator, holder: str, name: str, answer: Answer) -> None:
    with aggregator.database.read() as session:
        row = _awaiting(session, holder, name)
    if not answer.refusal and not _is_stored(aggregator, row, holder, answer.sha256):
        aggregator.blobs.delete_below(_folder(name, holder))
        raise ConflictError("the parts do not match their SHA-256; send them again")
    with aggregator.transaction() as tx:
        row = _awaiting(tx.session, holder, name)
        if answer.refusal:
            why = f"the key holder {holder} refused its sum: {REFUSAL_MEANINGS[answer.refusal]}"
            if answer.refusal in ("bad_seal", "repeated_device"):
                _rest(tx, row, answer.devices, why)
            round_driver.spoil(tx, row, why)
        else:
            masked_rounds.amend(
                row, answers=masked_rounds.of(row).answers | {holder: answer.sha256}
            )
            row.closer, row.watched_at, tx.chores = tx.replica, tx.now, True


def ask_again(aggregator: Aggregator, tx: Transaction, row: RoundRow, holder: str) -> None:
    state = masked_rounds.of(row)
    aggregator.blobs.delete_below(_folder(str(state.frozen_set), holder))
    masked_rounds.amend(row, answers={h: sha for h, sha in state.answers.items() if h != holder})
    tx.wake.add(holder)


def totals(
    aggregator: Aggregator,
    row: RoundRow,
    counted: Sequence[AssignmentRow],
    uploads: Mapping[str, StoredBytes],
) -> Totals:
    """Once every key holder has answered. It holds one sum, however large the cohort."""
    frozen = masked_rounds.frozen_set(row, counted)
    total = MaskedSum(frozen)
    for holder, sha256 in masked_rounds.of(row).answers.items():
        try:
            total.subtract(_checked(_parts(aggregator, row, holder), sha256))
        except (BadBlobError, FileNotFoundError):
            raise LostAnswerError(holder) from None
    for member, sent in zip(frozen.members, counted, strict=True):
        try:
            total.add(member, _checked(uploads[sent.id].stream(), (sent.result or {})["sha256"]))
        except BadBlobError:
            why = f"the upload of {member.device} was damaged in the aggregator's store"
            raise SpoiledSumError(why) from None
    try:
        return total.totals()
    except BadBlobError:
        raise SpoiledSumError("a device or a key holder sent masks that do not cancel") from None


def collect(aggregator: Aggregator) -> None:
    if listed := set(aggregator.blobs.children(SETS)):  # before the query, so that none is newer
        with aggregator.database.read() as session:
            needed = masked_rounds.frozen_rounds(session)
        for name in listed.difference(needed):
            aggregator.blobs.delete_below(f"{SETS}/{name}")


def _awaiting(session: Session, holder: str, name: str) -> RoundRow:
    row = masked_rounds.frozen_rounds(session).get(name)
    if row is None or holder not in masked_rounds.of(row).awaited:
        raise NotFoundError("no such set awaits this key holder")
    return row


def _rest(tx: Transaction, row: RoundRow, at_fault: Iterable[str], why: str) -> None:
    """Or else they would spoil the next sum too."""
    members = {a.device for a in queries.counted_in(tx.session, row.job, row.number)}
    for name in members.intersection(at_fault):
        participant = queries.participant_in(tx.session, row.job, name)
        participant.failures_in_a_row += 1
        participant.rests_until = tx.now + schedule.LONGEST_REST
        tx.session.get_one(DeviceRow, name).error = why


def _is_stored(aggregator: Aggregator, row: RoundRow, holder: str, sha256: str | None) -> bool:
    try:
        return sha256_of(_parts(aggregator, row, holder)) == sha256
    except (BadBlobError, FileNotFoundError):
        return False


def _parts(aggregator: Aggregator, row: RoundRow, holder: str) -> Iterator[bytes]:
    state, size = masked_rounds.of(row), 0
    for number in range(-(-state.answer_bytes // PART_BYTES)):
        for chunk in aggregator.blobs.stream(f"{_folder(str(state.frozen_set), holder)}/{number}"):
            size += len(chunk)
            yield chunk
    if size != state.answer_bytes:
        raise BadBlobError("a part of it is short")


def _checked(chunks: Iterable[bytes], sha256: str) -> Iterator[bytes]:
    """Masked bytes look like noise, so nothing else would show damage."""
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
        yield chunk
    if digest.hexdigest() != sha256:
        raise BadBlobError("it does not match its SHA-256")


def _folder(name: str, holder: str) -> str:
    return f"{SETS}/{name}/{holder}"
