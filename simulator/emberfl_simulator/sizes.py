"""How many bytes a job's transfers take. They are typical ratios, not the codec's output."""

from emberfl_shared.privacy.grid import Ranges, grid_for
from emberfl_shared.privacy.rounding import Rounding
from emberfl_shared.tensors import layout_bytes
from emberfl_shared.updates.catalog import COMPRESSIONS, WHOLE_MODEL_RATIO, update_ratio
from emberfl_shared.wire.layout import Layout, kept, local, sent
from emberfl_simulator.engine.attempt import Sizes
from emberfl_simulator.scenario import Scenario

PAPER_CNN_BYTES = 6_653_480


def assumed(scenario: Scenario) -> Sizes:
    """With no task to measure."""
    return _sizes(scenario, PAPER_CNN_BYTES, frozen=0, own=0)


def of_model(scenario: Scenario, layout: Layout, builds_frozen: bool) -> Sizes:
    frozen = 0 if builds_frozen else layout_bytes(kept(layout))
    return _sizes(scenario, layout_bytes(sent(layout)), frozen, layout_bytes(local(layout)))


def masked_update(layout: Layout, most: int, ranges: Ranges | None) -> int:
    rounding = Rounding(layout, grid_for(layout, most, ranges), most)
    return sum(section.size for section in rounding.sections)


def _sizes(scenario: Scenario, shared: int, frozen: int, own: int) -> Sizes:
    model, job = scenario.model, scenario.job
    shared = shared if model.size is None else model.size
    frozen = frozen if model.frozen_size is None else model.frozen_size
    ratio = model.ratio or COMPRESSIONS[job.compression].typical_ratio
    return Sizes(
        whole_model=(shared + own) * WHOLE_MODEL_RATIO,
        difference=shared * ratio,
        # Masks do not compress.
        update=shared * (model.ratio or (1 if job.masked else update_ratio(job))),
        checkpoint=(shared + own) * ratio,
        frozen=frozen * WHOLE_MODEL_RATIO,
    )
