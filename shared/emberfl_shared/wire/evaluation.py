"""What a device reports of a model's quality on its own validation data."""

import math
from collections.abc import Iterable
from functools import reduce
from typing import Annotated, Literal

from pydantic import Field, model_validator

from emberfl_shared.fields import Count, Label, Meanings, Message, Open
from emberfl_shared.wire.confusion import MAX_CELLS, Confusion

MAX_METRICS = 50
MAX_COLUMNS = 256  # classes or outputs that have a histogram or sums of their own
MAX_BINS = 60_000  # in all of a device's histograms of one kind
MOST_NAMED = 100  # of a site's devices that were not scored

CLASS_METRICS = ("accuracy", "f1", "precision", "recall", "auc")
NUMBER_METRICS = ("rmse", "mae", "r2")
PREDICTIONS = "predictions"  # among the withheld, it stands for all that the hook would give

# As with errors, only the kind of a reason leaves a device.
Reason = Literal[
    "ambiguous",
    "bad_targets",
    "no_mean",
    "not_finite",
    "partial",
    "too_close",
    "too_many_cells",
    "too_many_classes",
    "unchecked",
]
_USE_PREDICTIONS = "return scores and targets from the task's predictions()"
REASONS: Meanings[Reason] = Meanings(
    ambiguous=(
        "two dimensions of the scores could be the classes; have predictions() return them as "
        "N x classes"
    ),
    bad_targets="a target from predictions() is not finite, or not the number of a class",
    no_mean=(
        "metrics() gives a value that is no mean over samples, so an average of it would be "
        f"wrong; for F1, AUC or RMSE, {_USE_PREDICTIONS}"
    ),
    not_finite="it was NaN or infinite on some samples",
    partial=f"metrics() gave it for only some batches; for F1, AUC or RMSE, {_USE_PREDICTIONS}",
    too_close="the scores lie too close together for the fixed bins of a masked sum",
    too_many_cells=f"the confusion matrix has over {MAX_CELLS:,} cells that are not empty",
    too_many_classes=f"it is measured for at most {MAX_COLUMNS} classes",
    unchecked=(
        "metrics() raises on a part of a batch, so it cannot be shown to be a mean over samples; "
        f"for F1, AUC or RMSE, {_USE_PREDICTIONS}"
    ),
)

Metrics = Annotated[dict[Label, float], Field(max_length=MAX_METRICS)]
Many = Annotated[int, Field(ge=1, le=10**15)]
Sum = Annotated[float, Field(ge=0)]
# Of a device below a site, after the names of any sites in between.
MemberName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._/-]*$", max_length=1000)]
Bin = tuple[float, float, Many]  # So many scores lie between these two, both included.


class Histograms(Message):
    """One class's scores. Bins carry their own ends, so devices need not agree on a range."""

    positive: list[Bin]  # of the samples that are of the class
    negative: list[Bin]
    auc: Annotated[float, Field(ge=0, le=1)] | None  # on this device, before binning


class Errors(Message):
    """One output's sums. Squares are taken around the mean, to stay exact for large targets."""

    count: Many
    target_mean: float
    target_squares: Sum
    squared: Sum
    absolute: Sum


Columns = Annotated[list[Histograms], Field(min_length=1, max_length=MAX_COLUMNS)]


class SiteShare(Message):
    """The devices that a site's evaluation rests on."""

    devices: Annotated[int, Field(ge=1, le=10**6)]
    missing: Annotated[list[MemberName], Field(max_length=MOST_NAMED)] = Field(default_factory=list)
    missing_count: Count = 0


class Evaluation(Message):
    """Scores that are shaped like their targets may be read in several ways.

    A device sends the sums for each way that its samples allow, and the whole fleet's decide.
    """

    samples: Annotated[int, Field(ge=1, le=10**9)]
    metrics: Metrics  # means per sample
    withheld: Annotated[dict[Label, Open[Reason]], Field(max_length=2 * MAX_METRICS)] = Field(
        default_factory=dict
    )
    confusion: Confusion | None = None  # if the task predicts classes
    class_scores: Columns | None = None  # with it: probabilities; of two classes, the second's
    label_scores: Columns | None = None  # if each score has a target of 0 or 1
    errors: Annotated[list[Errors], Field(min_length=1, max_length=MAX_COLUMNS)] | None = None
    site: SiteShare | None = Field(None, exclude_if=lambda share: share is None)

    @property
    def devices(self) -> int:
        return self.site.devices if self.site else 1

    @model_validator(mode="after")
    def _has_sound_bins(self) -> "Evaluation":
        for columns in filter(None, (self.class_scores, self.label_scores)):
            bins = [bin_ for column in columns for bin_ in (*column.positive, *column.negative)]
            if len(bins) > MAX_BINS or any(low > high for low, high, _ in bins):
                raise ValueError(f"histograms have at most {MAX_BINS:,} bins, each low to high")
        return self


def bin_depth(columns: int) -> int:
    """A histogram has at most about twice as many bins. Classes' errors average out."""
    return max(48, round(320 / math.sqrt(columns)))


def pool_errors(parts: Iterable[Errors]) -> Errors:
    """The result is not validated: its sums may have overflowed."""
    return reduce(_add_errors, parts)


def _add_errors(one: Errors, other: Errors) -> Errors:
    count, gap = one.count + other.count, other.target_mean - one.target_mean
    between = gap * gap * (one.count * other.count / count)
    return Errors.model_construct(
        count=count,
        target_mean=one.target_mean + gap * (other.count / count),
        target_squares=one.target_squares + other.target_squares + between,
        squared=one.squared + other.squared,
        absolute=one.absolute + other.absolute,
    )
