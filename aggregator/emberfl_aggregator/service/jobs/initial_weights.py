"""The weights that a job starts from: an uploaded file, or another job's model."""

import io
import re
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from emberfl_aggregator.decisions import first_model
from emberfl_aggregator.decisions.first_model import Origin
from emberfl_aggregator.service import queries
from emberfl_aggregator.service.context import Aggregator
from emberfl_aggregator.service.models import model_files
from emberfl_aggregator.service.models.model_files import INBOX
from emberfl_shared import class_rows
from emberfl_shared.errors import BadBlobError, EmberError
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.lazy_tensors import LazyTensors, tensors_in
from emberfl_shared.safetensors_header import write_header
from emberfl_shared.splicing import Source
from emberfl_shared.statistics import model_notes
from emberfl_shared.system.durable import sha256_of


@dataclass(frozen=True)
class _Start:
    tensors: LazyTensors
    origin: Origin
    job_fields: dict[str, Any] = field(default_factory=dict)


def receive(aggregator: Aggregator, sha256: str, source: Source, length: int) -> None:
    """Hold a safetensors file for an hour, for a job that is about to be submitted."""
    if sha256_of(source(0)) != sha256:
        raise EmberError("the weights do not match their SHA-256")
    try:
        if not (tensors := tensors_in(source, length)[0]):
            raise EmberError("initial_weights holds no tensors")
        if any("\0" in name for name in tensors):
            raise EmberError("initial_weights has a NUL character in a tensor's name")
    except BadBlobError as error:
        raise EmberError(f"initial_weights must be a safetensors file: {error}") from None
    aggregator.blobs.put(f"{INBOX}/{sha256}", source(0))


def job_fields(aggregator: Aggregator, spec: JobSpec) -> dict[str, Any]:
    """Copies them for a job that is being submitted, but for a base, which it shares."""
    if spec.initial_weights is None:
        return {}
    start = _named(aggregator, spec.initial_weights)
    provided = first_model.remaining([*start.tensors, *start.origin.frozen], spec.reinitialize)
    tensors = {name: start.tensors[name] for name in provided if name in start.tensors}
    first_model.require_numbers(tensors)
    initial = aggregator.models.save_lazily(spec.name, tensors, start.origin.as_metadata())
    fresh = {"statistics": None, "data_summary": None} if spec.statistics == "afresh" else {}
    return start.job_fields | fresh | {"initial": initial, "provided": provided}


def _named(aggregator: Aggregator, reference: str) -> _Start:
    if match := re.fullmatch(r"job:(.*?)(?:@([0-9]{1,9}))?", reference, re.DOTALL):
        return _of_job(aggregator, match[1], int(match[2]) if match[2] else None)
    if match := re.fullmatch(r"sha256:([0-9a-f]{64})", reference):
        return _of_upload(aggregator, f"{INBOX}/{match[1]}")
    raise EmberError("over REST, initial_weights is `job:NAME` or `sha256:HASH` of an upload")


def _of_job(aggregator: Aggregator, name: str, round_number: int | None) -> _Start:
    with aggregator.database.read() as session:
        job = queries.job_named(session, name)
        number, model = model_files.kept_model(session, job, round_number)
    shares = job.base_state is not None
    file = model_files.assemble(aggregator, job, model, trainable=shares)
    layout = aggregator.models.layout(name, job.layout_sha256)
    origin = Origin(
        classes=class_rows.names_in(job.task, job.spec["params"], job.statistics),
        frozen={key: spec for key, spec in layout.items() if shares and spec.traits.kept},
    )
    fields = {
        "initial_base": job.frozen if shares else None,
        "carried_from": {"job": name, "round": number},
        "statistics": job.statistics,
        "data_summary": job.data_summary,
    }
    return _Start(tensors_in(file.stream, file.length)[0], origin, fields)


def _of_upload(aggregator: Aggregator, key: str) -> _Start:
    if (length := aggregator.blobs.size(key)) is None:
        raise EmberError("initial_weights: upload the file to /v1/weights first")
    tensors, metadata = tensors_in(partial(aggregator.blobs.stream, key), length)
    notes = model_notes.read(io.BytesIO(write_header({}, metadata)[0]))
    origin = Origin(trained_on=metadata.get(model_files.LEFT_OUT))
    if notes is None:
        return _Start(tensors, origin)
    statistics = notes.model_dump(mode="json")["statistics"] or None
    classes = class_rows.names_in(notes.task, notes.params, statistics)
    origin = origin.model_copy(update={"classes": classes})
    return _Start(tensors, origin, {"statistics": statistics})
