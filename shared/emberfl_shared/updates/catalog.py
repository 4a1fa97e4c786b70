"""The update steps and compressions that this version has. Importing this brings no NumPy."""

from collections.abc import Callable
from dataclasses import dataclass

from emberfl_shared.job_spec import JobSpec
from emberfl_shared.wire.protocol import Recipe


@dataclass(frozen=True)
class StepEntry:
    source: str  # `module:Class`, an UpdateStep
    is_on: Callable[[Recipe], bool]


@dataclass(frozen=True)
class CompressionTraits:
    exact: bool  # If not, the checkpoints that a device uploads are lossy too.
    typical_ratio: float  # an update's bytes over the model's, until a device has measured its own
    chained: bool = False  # Models are rounded too, and travel as chains of sparse differences.


LONGEST_CHAIN = 128
WHOLE_MODEL_RATIO = 0.84  # of the codec, with no earlier model to take a difference from


# In the order in which a device applies them.
STEPS = {
    "int8": StepEntry(
        "emberfl_shared.updates.int8:Int8",
        lambda recipe: recipe.compression == "int8" or recipe.dense_updates,
    ),
    "sparse": StepEntry(
        "emberfl_shared.updates.sparse:Sparse",
        lambda recipe: recipe.compression == "sparse" and not recipe.dense_updates,
    ),
}

COMPRESSIONS = {
    "lossless": CompressionTraits(exact=True, typical_ratio=0.6),
    "int8": CompressionTraits(exact=False, typical_ratio=0.13),
    "sparse": CompressionTraits(exact=False, typical_ratio=0.012, chained=True),
}


def update_ratio(spec: JobSpec) -> float:
    return COMPRESSIONS["int8" if spec.dense_updates else spec.compression].typical_ratio


def steps_of(recipe: Recipe) -> list[str]:
    return [name for name, entry in STEPS.items() if entry.is_on(recipe)]
