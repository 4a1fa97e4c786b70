"""A report on a device's data as sections of fixed size, and the fleet's from their sums."""

import hashlib
import struct
from collections import Counter
from typing import Any

from emberfl_shared.privacy.figures import Figures, counts
from emberfl_shared.privacy.sections import Vector
from emberfl_shared.privacy.tallies import Tally
from emberfl_shared.wire.statistics import (
    GRID_BITS,
    MAX_COLUMNS,
    MAX_NAME_BYTES,
    ColumnSums,
    DataReport,
)

REPORT = "report/"
_SHAPE = struct.Struct("<HH")  # a column's width and place, which go before its name
_BIN = struct.Struct("<hd?")  # level, edge, and a last byte that is not zero
_TAG_BYTES = 6  # of the hash that stands for a column
_COUNTS = ("devices", "missing", "present", "numbers", "labelled", "withheld")
_TOTAL_BITS = 2 * GRID_BITS + 50  # Each device adds this power of two, so that none is negative.
_FIELD_BITS = dict.fromkeys(_COUNTS, 64) | {"total": _TOTAL_BITS + 24, "squares": 2 * _TOTAL_BITS}

_COLUMNS = Tally(
    f"{REPORT}columns", MAX_COLUMNS, _SHAPE.size + MAX_NAME_BYTES, sum(_FIELD_BITS.values())
)
_LABELS = Tally(f"{REPORT}labels", 3000, _TAG_BYTES + MAX_NAME_BYTES, 64)
_BINS = Tally(f"{REPORT}bins", 10_000, _TAG_BYTES + _BIN.size, 64)
_HEAD = f"{REPORT}samples"


def sections_of(report: DataReport) -> Vector:
    columns, labels, bins = {}, dict[bytes, int](), Counter[bytes]()
    for column in report.columns:
        key = _SHAPE.pack(column.width, column.place) + column.name.encode()
        columns[key] = _packed(column)
        labels |= {_tag(key) + label.encode(): count for label, count in column.labels.items()}
        for level, edge, count in column.bins:
            bins[_tag(key) + _BIN.pack(level, edge, True)] += count
    head = counts(_HEAD, [report.samples, report.devices, report.surveys])
    return head | _COLUMNS.section(columns) | _LABELS.section(labels) | _BINS.section(bins)


def pooled(sums: Figures) -> DataReport | None:
    """Labels or bins that overflow their table are left out. Raises ValueError if forged."""
    columns, labels, bins = (t.entries(sums.get(t.name, ())) for t in (_COLUMNS, _LABELS, _BINS))
    if columns is None:
        return None
    fields = {_tag(key): _unpacked(key, value) for key, value in columns.items()}
    try:
        for key, count in sorted((labels or {}).items()):
            fields[key[:_TAG_BYTES]]["labels"][key[_TAG_BYTES:].decode()] = count
        for key, count in (bins or {}).items():
            fields[key[:_TAG_BYTES]]["bins"].append((*_BIN.unpack(key[_TAG_BYTES:])[:2], count))
        samples, devices, surveys = sums[_HEAD]
    except (KeyError, struct.error) as error:
        raise ValueError("the report's parts do not belong together") from error
    found = [ColumnSums(**column | {"bins": sorted(column["bins"])}) for column in fields.values()]
    found.sort(key=lambda column: (column.name, column.width, column.place))
    return DataReport(samples=samples, devices=devices, surveys=surveys, columns=found)


def _tag(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()[:_TAG_BYTES]


def _packed(column: ColumnSums) -> int:
    values = vars(column) | {"total": column.total + (column.devices << _TOTAL_BITS)}
    packed = 0
    for field, bits in reversed(_FIELD_BITS.items()):
        packed = packed << bits | values[field]
    return packed


def _unpacked(key: bytes, packed: int) -> dict[str, Any]:
    width, place = _SHAPE.unpack(key[: _SHAPE.size].ljust(_SHAPE.size, b"\0"))
    fields: dict[str, Any] = {"name": key[_SHAPE.size :].decode(), "width": width, "place": place}
    for field, bits in _FIELD_BITS.items():
        packed, fields[field] = divmod(packed, 1 << bits)
    fields["total"] -= fields["devices"] << _TOTAL_BITS
    return fields | {"labels": {}, "bins": []}
