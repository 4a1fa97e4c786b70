"""When a repeating job's runs are due.

APScheduler finds the dates and times that match a cron line. It counts weekdays from Monday, wants
both kinds of day to match, and fires twice in the hour that clocks repeat. Cron does none of that,
so the triggers are given plain numbers and a calendar with no changes of the clocks.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta, timezone
from zoneinfo import ZoneInfo, available_timezones

from apscheduler.triggers.combining import OrTrigger
from apscheduler.triggers.cron import CronTrigger
from apscheduler.triggers.interval import IntervalTrigger

from emberfl_shared.cron import CronLine, read_cron
from emberfl_shared.errors import EmberError
from emberfl_shared.settings_file import suggest

_UTC, _SECOND = timezone.utc, timedelta(seconds=1)
_LARGEST_CHANGE = timedelta(hours=2)  # of any zone's clocks


def check(every: float | str | None) -> None:
    if isinstance(every, str):
        # "localtime" could differ from replica to replica.
        zone, known = read_cron(every).zone, available_timezones() - {"localtime"}
        if zone not in known:
            raise EmberError(
                f"every: there is no time zone {zone!r}{suggest(zone, sorted(known))}; "
                "name one like Europe/Berlin or UTC"
            )


def next_after(every: float | str, submitted_at: float, after: float) -> float:
    """A length of time counts from the submission, so that late runs make no later one drift."""
    if isinstance(every, str):
        return _next_of_cron(read_cron(every), after)
    start = datetime.fromtimestamp(submitted_at % every, _UTC)
    trigger = IntervalTrigger(seconds=every, start_date=start, timezone=_UTC)
    # The trigger rounds to microseconds, and would give `after` itself.
    return float(
        trigger.get_next_fire_time(None, datetime.fromtimestamp(after + 1e-3, _UTC)).timestamp()
    )


def local_time(every: float | str, instant: float) -> str:
    zone = ZoneInfo(read_cron(every).zone) if isinstance(every, str) else _UTC
    text = f"{datetime.fromtimestamp(instant, zone):%a %Y-%m-%d %H:%M:%S %Z}"
    return text.replace(":00 ", " ")


def _next_of_cron(line: CronLine, after: float) -> float:
    zone, soonest = ZoneInfo(line.zone), math.inf
    on_the_wall = datetime.fromtimestamp(after, zone).replace(tzinfo=_UTC)
    for reading in _readings(line, on_the_wall - _LARGEST_CHANGE):
        instants = _instants(line, reading.replace(tzinfo=zone))
        soonest = min([soonest, *(instant for instant in instants if instant > after)])
        if instants and instants[0] > after:
            break
    return soonest


def _readings(line: CronLine, start: datetime) -> Iterator[datetime]:
    """Those of a wall clock that match the line, in order."""
    times = {"minute": line.minutes, "hour": line.hours, "month": line.months}
    days = {"day": line.days}
    weekdays = {"day_of_week": frozenset((day - 1) % 7 for day in line.weekdays)}
    choices = [days, weekdays] if line.either_day else [days | weekdays]
    trigger = OrTrigger(
        [
            CronTrigger(timezone=_UTC, **{k: _listed(v) for k, v in (times | choice).items()})
            for choice in choices
        ]
    )
    while reading := trigger.get_next_fire_time(None, start):
        yield reading
        start = reading + _SECOND


def _listed(values: Iterable[int]) -> str:
    return ",".join(map(str, sorted(values)))


def _instants(line: CronLine, reading: datetime) -> list[float]:
    """At which cron would act on that reading of the clock."""
    first, second = (int(reading.replace(fold=fold).timestamp()) for fold in (0, 1))
    if first <= second:  # They differ if the clocks go back over it.
        return [first] if line.fixed_time else [first, second]
    if not line.fixed_time:
        return []

    def is_past(instant: int) -> bool:
        return datetime.fromtimestamp(instant, reading.tzinfo) > reading

    return [second + bisect_left(range(second, first), True, key=is_past)]  # as they jump over it
