"""What a device says of its data, and what a task is told of the whole fleet's."""

from itertools import zip_longest
from typing import Annotated, Any

from pydantic import Field, computed_field

from emberfl_shared.fields import Count, Label, Message
from emberfl_shared.wire.evaluation import Many

# Numbers are summed as whole multiples of 2 ** -GRID_BITS, and lie below 2 ** GRID_BITS.
GRID_BITS = 128
MAX_COLUMNS = 1024  # counting each place of a vector
MAX_NAME_BYTES = 100  # of a column, and of a label
MAX_BINS = 32  # of one column on one device
MAX_LABELS = 10_000  # in one device's report

_COUNT_BITS = 50
Level = Annotated[int, Field(ge=-GRID_BITS, le=GRID_BITS)]
Edge = Annotated[float, Field(ge=-(2.0**GRID_BITS), le=2.0**GRID_BITS)]
# So many numbers lie from the edge up to 2 ** level above it. The edge is a multiple of that
# width, so the bins of any two devices nest, and they need not agree on a range.
SentBin = tuple[Level, Edge, Many]


class ColumnSums(Message):
    """One named value of the samples, or one place of a vector. Every count adds up."""

    name: Label
    width: Annotated[int, Field(ge=0, le=MAX_COLUMNS)] = 0  # of the vector, if it is one
    place: Annotated[int, Field(ge=0, lt=MAX_COLUMNS)] = 0
    devices: Count = 1
    missing: Count = 0
    present: Count = 0
    # Of those that are present, these are summed as numbers, and these counted by name.
    # Whole numbers with few values are both.
    numbers: Count = 0
    labelled: Count = 0
    total: int = 0
    squares: Annotated[int, Field(ge=0)] = 0
    bins: list[SentBin] = Field(default_factory=list)  # without those that hold too few
    labels: dict[Label, Many] = Field(default_factory=dict)  # without the rare ones
    withheld: Count = 0  # devices that have too few values to say anything of them


class DataReport(Message):
    """One device's, or the sum of several."""

    samples: Count
    devices: Count = 1
    surveys: Count = 0  # devices whose columns are whatever their files hold
    columns: list[ColumnSums] = Field(default_factory=list)

    def fault(self, devices: int = 1) -> str | None:
        """In what one device has sent, or a site for so many."""
        if self.devices != devices or len(self.columns) > MAX_COLUMNS:
            return f"a report is one device's, and has at most {MAX_COLUMNS} columns"
        if sum(len(column.labels) for column in self.columns) > MAX_LABELS * devices:
            return f"it names over {MAX_LABELS:,} labels"
        shapes = {(column.name, column.width) for column in self.columns}
        widths = sorted(shapes if devices > 1 else dict(shapes).items())  # Devices may differ.
        whole = ((name, w, place) for name, w in widths for place in range(w or 1))
        given = sorted((column.name, column.width, column.place) for column in self.columns)
        if any(one != other for one, other in zip_longest(given, whole)):
            return "it has a column twice, or a part of a vector"
        for column in self.columns:
            if not (
                len(column.bins) <= MAX_BINS * devices
                and 1 <= column.devices <= devices
                and (column.present in (column.numbers, column.labelled) or devices > 1)
                and max(column.numbers, column.labelled) <= column.present < 1 << _COUNT_BITS
                and sum(count for *_, count in column.bins) <= column.numbers
                and sum(column.labels.values()) <= column.labelled
                and column.squares <= column.numbers << 4 * GRID_BITS
                and column.total**2 <= column.numbers * column.squares
                and (column.numbers or not column.total)
            ):
                return f"the sums of {column.name!r} are those of no samples"
        return None


class Column(Message):
    """What the fleet holds under one name. A vector's `mean` and `std` are lists."""

    count: int  # of the values that the figures rest on
    missing: int = 0  # empty, NaN, or no number among numbers
    lacking: int = 0  # devices that have nothing of this name
    mean: Any = None
    std: Any = None  # of the population, as NumPy's is
    histogram: list[tuple[float, float, int]] = Field(default_factory=list)  # from, below, count
    counts: dict[str, int] = Field(default_factory=dict)  # by label, in the order of the names
    rare: int = 0  # values whose label was withheld
    places: list["Column"] = Field(default_factory=list)  # of a vector
    of_head: bool = False  # The job's model has a row for each of its classes.

    @property
    def classes(self) -> list[str]:
        return list(self.counts)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def shares(self) -> dict[str, float]:
        whole = sum(self.counts.values()) + self.rare
        return {label: count / whole for label, count in self.counts.items()}


Statistics = dict[str, Column]
