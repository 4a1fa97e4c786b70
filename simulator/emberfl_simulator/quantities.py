"""Values in a scenario that may differ from device to device."""

import math
import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
)

from emberfl_shared.durations import Duration
from emberfl_shared.settings_file import explain

_SIZE = TypeAdapter(ByteSize)


@dataclass(frozen=True)
class Spread:
    """`3` for every device, `[1, 5]` spaced evenly over them, or `{ values = [1, 2, 9] }`."""

    values: tuple[float, ...]
    is_range: bool = False

    def over(self, count: int, chance: random.Random) -> list[float]:
        """Shuffled, so that a slow device is not also the one with the worst link."""
        if self.is_range:
            low, high = self.values
            shares = [n / (count - 1) for n in range(count)] if count > 1 else [0.5]
            dealt = [low + (high - low) * share for share in shares]
        elif len(self.values) > count:
            return chance.sample(self.values, count)
        else:
            dealt = [self.values[n % len(self.values)] for n in range(count)]
        chance.shuffle(dealt)
        return dealt

    def written(self) -> object:
        return list(self.values) if self.is_range else {"values": list(self.values)}


def same(value: float) -> Spread:
    return Spread((value,))


def _spread_of(kind: Any) -> Callable[[object], Spread]:
    values = TypeAdapter(Annotated[tuple[kind, ...], Field(min_length=1)])

    def read(written: object) -> Spread:
        try:
            match written:
                case Spread():
                    return written
                case {"values": list(listed), **others} if not others:
                    return Spread(values.validate_python(listed))
                case [_, _] if all(map(math.isfinite, ends := values.validate_python(written))):
                    return Spread(ends, is_range=True)
                case list() | dict():
                    raise ValueError("write one value, [lowest, highest] or { values = [...] }")
            return Spread(values.validate_python([written]))
        except ValidationError as error:
            raise ValueError(explain([{**error.errors()[0], "loc": ()}])) from None

    return read


def _bytes(written: object) -> object:
    if not isinstance(written, str):
        return written
    # ByteSize ignores letter case, and so would take megabits for megabytes.
    text = re.sub(r"(?<=[kKMG ])b$", "bit", written.strip())
    try:
        if "," in text:
            raise ValueError
        return int(_SIZE.validate_python(text))
    except ValueError:
        raise ValueError(f"{written!r} is not a size such as 6.5MB or 10Mbit") from None


def _rate(written: object) -> object:
    if written == "unlimited":
        return math.inf
    return _bytes(re.sub(r"(/s|ps)$", "", written.strip()) if isinstance(written, str) else written)


def _moves_bytes(rate: float) -> float:
    if not rate > 0:
        raise ValueError("a device with no bandwidth could never fetch a model")
    return rate


def _beside_scenario(path: Path, info: ValidationInfo) -> Path:
    found = (info.context or {}).get("folder", Path()) / path.expanduser()
    if not found.exists():
        raise ValueError(f"{found} does not exist")
    return Path(found).resolve()


Size = Annotated[int, Field(ge=0, le=10**13), BeforeValidator(_bytes)]
Existing = Annotated[Path, AfterValidator(_beside_scenario)]
_Rate = Annotated[float, BeforeValidator(_rate), AfterValidator(_moves_bytes)]
_WRITTEN = PlainSerializer(Spread.written)

Times = Annotated[Spread, PlainValidator(_spread_of(Duration)), _WRITTEN]
LongTimes = Annotated[
    Spread, PlainValidator(_spread_of(Annotated[Duration, Field(gt=0)])), _WRITTEN
]
Rates = Annotated[Spread, PlainValidator(_spread_of(_Rate)), _WRITTEN]
Shares = Annotated[
    Spread, PlainValidator(_spread_of(Annotated[float, Field(ge=0, le=1)])), _WRITTEN
]
Amounts = Annotated[
    Spread, PlainValidator(_spread_of(Annotated[float, Field(ge=0, le=1e9)])), _WRITTEN
]
