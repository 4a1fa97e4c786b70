"""Reads `every`: a length of time, or a line of crontab(5) with a time zone."""

import calendar
import re
from functools import lru_cache
from typing import Annotated, NamedTuple

from pydantic import BeforeValidator, TypeAdapter, ValidationError

from emberfl_shared.durations import Duration, spoken

_EXAMPLE = '"0 2 * * * Europe/Berlin"'
_LONGEST = 500
_SECONDS = TypeAdapter[float](Duration)
_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


class _Field(NamedTuple):
    title: str
    least: int
    most: int
    names: str = ""


_FIELDS = (
    _Field("minute", 0, 59),
    _Field("hour", 0, 23),
    _Field("day of the month", 1, 31),
    _Field("month", 1, 12, "jan feb mar apr may jun jul aug sep oct nov dec"),
    _Field("day of the week", 0, 7, "sun mon tue wed thu fri sat"),
)


class CronLine(NamedTuple):
    minutes: frozenset[int]
    hours: frozenset[int]
    days: frozenset[int]
    months: frozenset[int]
    weekdays: frozenset[int]  # 0 and 7 are Sunday.
    zone: str
    either_day: bool  # Both kinds of day are named, and a date need match only one.
    fixed_time: bool  # It names times of day, which a change of the clocks must not drop or double.


@lru_cache(maxsize=256)
def read_cron(line: str) -> CronLine:
    """Raises ValueError. Only the aggregator need know the zone, so it is not looked up."""
    words = line.split()
    if words[0].startswith(("CRON_TZ=", "TZ=")):
        words = [*words[1:], words[0].partition("=")[2]]
    if words[0].startswith("@"):
        if words[0].lower() not in _NICKNAMES:
            raise ValueError(f"{words[0]!r} is not one of {', '.join(_NICKNAMES)}")
        words[:1] = _NICKNAMES[words[0].lower()].split()
    has_zone = len(words) > 1 and re.match(r"[A-Za-z]{3}[\w/+-]*$", words[-1])
    zone = words.pop() if has_zone and (len(words) > 5 or "/" in words[-1][3:-2]) else "UTC"
    if len(words) != len(_FIELDS):
        raise ValueError(
            "a cron line has 5 fields (minute, hour, day of the month, month, day of the week) "
            f"and then a time zone, like {_EXAMPLE}; this has {len(words)}"
        )
    minutes, hours, days, months, weekdays = map(_values, words, _FIELDS)
    any_minute, any_hour, any_day, _, any_weekday = (word.startswith("*") for word in words)
    either_day, fixed_time = not (any_day or any_weekday), not (any_minute or any_hour)
    if not either_day and all(min(days) > calendar.monthrange(2000, m)[1] for m in months):
        raise ValueError(f"the month {words[3]} has no day {words[2]}, so no run would ever come")
    return CronLine(minutes, hours, days, months, weekdays, zone, either_day, fixed_time)


def described(every: float | str) -> str:
    if not isinstance(every, str):
        return f"every {spoken(every)}"
    zone = read_cron(every).zone
    return f"at {every}" if zone in every else f"at {every} {zone}"


def _values(word: str, field: _Field) -> frozenset[int]:
    values: set[int] = set()
    for part in word.lower().split(","):
        if not (found := re.fullmatch(r"(?:\*|(\w+)(?:-(\w+))?)(?:/(0*[1-9][0-9]*))?", part)):
            raise ValueError(f"the {field.title} is {word!r}; write it like *, 5, 1-5, 1,3 or */2")
        first, last, step = found.groups()
        start = _number(first, field) if first else field.least
        end = _number(last, field) if last else start if first and not step else field.most
        end = field.most if last == "sun" and start else end
        if end < start:
            raise ValueError(f"the {field.title} {part!r} runs backwards; write it as two ranges")
        if step and int(step) > field.most + 1:
            raise ValueError(
                f"the {field.title} cannot go in steps of {step}; use a length of time, like 90m"
            )
        values.update(range(start, end + 1, int(step or 1)))
    return frozenset(values)


def _number(word: str, field: _Field) -> int:
    if word in (names := field.names.split()):
        return names.index(word) + field.least
    if word.isdecimal() and field.least <= int(word) <= field.most:
        return int(word)
    named = f", or {names[0]} to {names[-1]}" if names else ""
    raise ValueError(f"the {field.title} is {word!r}; use {field.least} to {field.most}{named}")


def _read_every(value: object) -> float | str:
    if isinstance(value, str):
        if len(value) > _LONGEST:
            raise ValueError(f"it is over {_LONGEST} characters")
        if re.search(r"[*@=]|^\s*([\d,/-]+\s+){2}\S", value):
            read_cron(line := " ".join(value.split()))
            return line
    try:
        seconds = _SECONDS.validate_python(value)
    except ValidationError:
        seconds = 0
    if seconds < 1 or isinstance(value, bool):
        raise ValueError(
            f'use a length of time of 1s or more, like "24h", or a cron line, like {_EXAMPLE}'
        )
    return seconds


Every = Annotated[float | str, BeforeValidator(_read_every)]
