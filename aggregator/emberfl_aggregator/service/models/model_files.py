"""A job's kept models, and the files that are exported from them."""

from collections.abc import Iterator
from functools import partial

from sqlmodel import Session

from emberfl_aggregator.service import queries
from emberfl_aggregator.service.context import Aggregator
from emberfl_aggregator.service.refusals import NotFoundError
from emberfl_aggregator.service.transfers import bases
from emberfl_aggregator.store.tables import JobRow
from emberfl_shared.safetensors_header import write_header
from emberfl_shared.splicing import Source, Spliced
from emberfl_shared.statistics import model_notes
from emberfl_shared.system.durable import READ_BYTES

INBOX = "inbox"
INBOX_SECONDS = 3600.0
LEFT_OUT = "emberfl.frozen"  # in an export's metadata: the hash of the base that it lacks


def kept_model(session: Session, job: JobRow, round_number: int | None) -> tuple[int, str]:
    """Its round, by default the latest, and its hash."""
    kept = queries.kept_models(session, job)
    if not kept:
        raise NotFoundError(f"job {job.name!r} has no model yet")
    number = max(kept) if round_number is None else round_number
    if number not in kept:
        raise NotFoundError(
            f"job {job.name!r} has the models of rounds {min(kept)} to {max(kept)} only; "
            "keep_models sets how many stay"
        )
    return number, kept[number]


def metadata(job: JobRow) -> dict[str, str]:
    return model_notes.metadata(job.task, job.spec["params"], job.statistics)


def export_file(
    aggregator: Aggregator, name: str, round_number: int | None, *, trainable: bool = False
) -> Spliced:
    with aggregator.database.read() as session:
        job = queries.job_named(session, name)
        _, model = kept_model(session, job, round_number)
    return assemble(aggregator, job, model, trainable=trainable)


def assemble(
    aggregator: Aggregator, job: JobRow, model: str, *, trainable: bool = False
) -> Spliced:
    """Every tensor of the task's state_dict, tied ones included, or all but the frozen ones.

    Local tensors are as the job began with them. Raises if the base has yet to arrive.
    """
    # These are held, as a round that closes while the file is being sent may have them collected.
    parts = [aggregator.models.content(job.name, part) for part in (model, job.local_start) if part]
    left_out = {LEFT_OUT: job.frozen} if job.frozen and trainable else {}
    untrained = {model_notes.UNTRAINED: "local_tensors"} if job.local_start else {}
    notes, _ = write_header({}, metadata(job) | left_out | untrained)
    sources: list[Source] = [partial(_from_memory, part) for part in (memoryview(notes), *parts)]
    if job.frozen and not trainable:
        with aggregator.database.read() as session:
            bases.require_stored(session, job, aggregator.clock())
        with bases.reading(aggregator, job):
            aggregator.models.verified_size(bases.key(job))
        sources.append(partial(aggregator.blobs.stream, bases.key(job)))
    layout = aggregator.models.layout(job.name, job.layout_sha256)
    wanted = {n: spec for n, spec in layout.items() if not (trainable and spec.traits.kept)}
    return Spliced(sources, {name: spec.tied_to or name for name, spec in wanted.items()})


def _from_memory(content: memoryview, start: int) -> Iterator[bytes]:
    return (bytes(content[at : at + READ_BYTES]) for at in range(start, len(content), READ_BYTES))
