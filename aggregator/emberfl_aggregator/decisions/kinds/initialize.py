"""One device builds the job's first model from the seed."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial

from emberfl_aggregator.decisions import first_model, schedule
from emberfl_aggregator.decisions.kinds.base import Delivery, FleetFacts, Inputs, Kind, Outcome
from emberfl_aggregator.decisions.merging import screening
from emberfl_aggregator.decisions.rounds import Rules
from emberfl_shared import class_rows, codec
from emberfl_shared.errors import BadBlobError, EmberError
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.lazy_tensors import LazyTensor, lazy, spilled
from emberfl_shared.system.durable import Chunk
from emberfl_shared.tensors import dtype_named, layout_bytes
from emberfl_shared.wire.layout import Layout, averaged, kept, local, sent
from emberfl_shared.wire.protocol import Result

# It takes no training, so a dead device should not hold it up for long.
LONGEST_DEADLINE = 60.0


class Initialize(Kind):
    name = "initialize"
    title = "first model"
    sends_tensors = pins_code = True

    def rules(self, spec: JobSpec, fleet: FleetFacts) -> Rules:
        return Rules(1, 1, min(schedule.deadline_for(spec, fleet.typical_work), LONGEST_DEADLINE))

    def least_results(self, spec: JobSpec) -> int:
        return 1

    def screen(self, inputs: Inputs, result: Result, upload: Iterable[bytes]) -> str | None:
        if result.layout is None:
            return "it does not describe the model"
        try:
            if fault := first_model.fault_in_layout(result.layout):
                return fault
            layout, provided = result.layout, set(inputs.job.provided)
            frozen = {name for name, spec in layout.items() if spec.traits.kept}
            if result.frozen and (not frozen or frozen & provided):
                return "it names frozen tensors that cannot be the job's"
            stays = result.frozen is not None
            expected = first_model.expected_from_device(layout, provided, frozen_stays=stays)
            return screening.fault_in_seeded(codec.Decoder(upload, {}, expect=expected).tensors())
        except BadBlobError as error:
            return str(error)

    def close(self, inputs: Inputs, deliveries: Sequence[Delivery]) -> Outcome:
        job, models, result = inputs.job, inputs.models, deliveries[0].result
        spec, layout = inputs.spec, result.layout or {}
        stored, metadata = models.open(job.name, job.initial) if job.initial else ({}, {})
        origin = first_model.Origin.from_metadata(metadata)
        inherited = _inherited(inputs, origin.frozen)
        given = {**stored, **inherited}
        statistics = job.statistics and class_rows.with_head(job.statistics, result.classes_of)
        initial, notice = first_model.fitted(
            layout,
            {name: given[name] for name in job.provided},
            origin.classes,
            class_rows.names_in(spec.task, spec.params, statistics),
        )
        if spec.only == "evaluate":
            for name in sorted(averaged(layout).keys() - initial.keys()):
                raise EmberError(f"the model lacks the tensor {name!r}, so it cannot be scored")
        with inputs.scratch() as scratch:
            seeded = deliveries[0].read(lambda upload: codec.Decoder(upload, {}).tensors())
            tensors = {
                name: spilled(array, scratch) if layout[name].traits.kept else lazy(array)
                for name, array in seeded
            } | initial
            frozen = {name: tensors[name] for name in kept(layout) if name in tensors}
            base, base_state = result.frozen, "awaited"
            if frozen and frozen == {n: inherited[n] for n in kept(origin.frozen)}:
                base = job.initial_base
            elif frozen:
                base, base_state = models.save_base(frozen), "stored"
        if origin.trained_on not in (None, base):
            raise EmberError(
                "initial_weights was exported without its frozen tensors, and the task's model() "
                'builds other ones; use the whole export, or initial_weights = "job:NAME"'
            )

        def save(names: Layout) -> str | None:
            return models.save_lazily(job.name, {n: tensors[n] for n in names}) if names else None

        model, local_start = save(averaged(layout)), save(local(layout))
        parts = ((model, averaged(layout)), (local_start, local(layout)))
        pinned: dict[str, object] = {
            "task_version": result.task_version,
            "task_digest": result.task_digest,
            "layout_sha256": models.save_layout(job.name, layout),
            "frozen": base,
            "base_state": base and base_state,
            "local_start": local_start,
            "seeded": [sha256 for sha256, names in parts if names and not names.keys() & initial],
            "changing_bytes": layout_bytes(sent(layout)),
            "statistics": statistics,
            "initial": None,
            "initial_base": None,
            "provided": [],
        }
        return Outcome(model, pinned, notice=notice)


def _inherited(inputs: Inputs, frozen: Layout) -> dict[str, LazyTensor]:
    """The base of the job that this one starts from. Unless it changes, it need not be there."""
    base = cache(partial(inputs.models.open_base, inputs.job.initial_base or ""))

    def chunks(name: str) -> Iterator[Chunk]:
        try:
            tensors = base()
        except FileNotFoundError:
            raise BadBlobError("the frozen tensors of initial_weights have yet to arrive") from None
        yield from tensors[name].chunks()

    tensors = {
        name: LazyTensor(dtype_named(spec.dtype), spec.shape, partial(chunks, name))
        for name, spec in kept(frozen).items()
    }
    return {name: tensors[spec.tied_to or name] for name, spec in frozen.items()}
