"""A cron line means what it means to cron."""

import random
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from emberfl_aggregator.decisions.run_times import local_time, next_after
from emberfl_shared.errors import EmberError
from emberfl_shared.job_spec import JobChange
from emberfl_shared.settings_file import validate


def times(line, start, count):
    every, at, found = validate(JobChange, {"every": line}).every, _instant(start), []
    for _ in range(count):
        at = next_after(every, _instant(start), at)
        found.append(local_time(every, at).replace("2027-", ""))
    return ", ".join(found)


def _instant(text):
    return datetime.fromisoformat(f"2027-{text}+00:00").timestamp()


@pytest.mark.parametrize(
    ("line", "start", "expected"),
    [
        ("0 2 * * 0", "01-01 00:00", "Sun 01-03 02:00 UTC"),
        ("0 2 * * 7", "01-01 00:00", "Sun 01-03 02:00 UTC"),
        ("0 2 * * 1-5", "01-01 03:00", "Mon 01-04 02:00 UTC"),
        ("0 2 * * SAT-sun", "01-01 03:00", "Sat 01-02 02:00 UTC, Sun 01-03 02:00 UTC"),
        ("0 2 * * mon-fri/2", "01-04 03:00", "Wed 01-06 02:00 UTC"),
        ("0 2 * * mon-fri/2 CET", "01-04 03:00", "Wed 01-06 02:00 CET"),
        ("0 2 * * */3", "01-03 03:00", "Wed 01-06 02:00 UTC, Sat 01-09 02:00 UTC"),
        ("0 0 5 * fri", "01-02 00:00", "Tue 01-05 00:00 UTC, Fri 01-08 00:00 UTC"),
        ("0 0 */2 * fri", "01-02 00:00", "Fri 01-15 00:00 UTC"),
        ("0 0 29 feb *", "01-01 00:00", "Tue 2028-02-29 00:00 UTC"),
        ("@weekly Asia/Tokyo", "01-01 00:00", "Sun 01-03 00:00 JST"),
        ("@daily UTC", "01-01 00:00", "Sat 01-02 00:00 UTC"),
        ("CRON_TZ=Asia/Tokyo 0 9 * * *", "01-01 00:00", "Sat 01-02 09:00 JST"),
        ("30 2 * * * Europe/Berlin", "03-27 12:00", "Sun 03-28 03:00 CEST, Mon 03-29 02:30 CEST"),
        ("30 2 * * * Europe/Berlin", "10-30 12:00", "Sun 10-31 02:30 CEST, Mon 11-01 02:30 CET"),
        ("30 2 * * * Europe/Berlin", "10-31 01:10", "Mon 11-01 02:30 CET"),
        ("30 * * * * Europe/Berlin", "03-28 00:00", "Sun 03-28 01:30 CET, Sun 03-28 03:30 CEST"),
        ("30 * * * * Europe/Berlin", "10-31 00:00", "Sun 10-31 02:30 CEST, Sun 10-31 02:30 CET"),
        ("1 day 2 hours 3 min", "01-01 00:00", "Sat 01-02 02:03 UTC, Sun 01-03 04:06 UTC"),
    ],
)
def test_times(line, start, expected):
    assert times(line, start, expected.count(",") + 1) == expected


@pytest.mark.parametrize(
    ("zone", "change"),
    [
        ("America/Havana", "03-14"),  # at midnight
        ("America/Havana", "11-07"),
        ("Australia/Lord_Howe", "04-03"),  # by half an hour
        ("Australia/Lord_Howe", "10-02"),
    ],
)
@pytest.mark.parametrize("fixed", [False, True])
def test_they_are_those_of_a_daemon_that_looks_at_the_clock(zone, change, fixed):
    draw, tick = random.Random(change), timedelta(minutes=15)
    minutes, hours = draw.sample([0, 15, 30, 45], 2), [0, 1, 2] if fixed else range(24)
    listed = ",".join(map(str, minutes)), "0-2" if fixed else "*"
    start = int(_instant(f"{change} 00:00"))
    seen, expected, offsets = None, [], set()
    for now in range(start, start + 86_400, tick.seconds):
        local = datetime.fromtimestamp(now, ZoneInfo(zone))
        wall = local.replace(tzinfo=None)
        unseen = [seen + (n + 1) * tick for n in range((wall - seen) // tick)] if seen else []
        due = unseen if fixed or not seen else [wall]
        expected += [now] * any(at.minute in minutes and at.hour in hours for at in due)
        seen = max(seen or wall, wall)
        offsets.add(local.utcoffset())
    line = f"{' '.join(listed)} * * * {zone}"
    assert len(offsets) == 2
    assert [next_after(line, 0, after) for after in [start, *expected[:-1]]] == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("0 2 * *", "has 5 fields .* this has 4"),
        ("0 2 * * Europe/Berlin", "this has 4"),
        ("0 0 2 * * *", "this has 6"),
        ("60 2 * * *", "the minute is '60'; use 0 to 59"),
        ("0 2 * * 8", "the day of the week is '8'; use 0 to 7, or sun to sat"),
        ("0 2 * * monday", "the day of the week is 'monday'"),
        ("0 22-2 * * *", "runs backwards"),
        ("*/0 * * * *", "write it like"),
        ("*/90 * * * *", "cannot go in steps of 90"),
        ("0 0 30 2 *", "no run would ever come"),
        ("@reboot", "is not one of @hourly"),
        ("TZ=UTC", "this has"),
        ("nightly", "a length of time of 1s or more"),
        (0, "a length of time of 1s or more"),
        ("0," * 300 + "0 * * * *", "over 500 characters"),
    ],
)
def test_a_bad_line_is_refused_with_the_cause(line, cause):
    with pytest.raises(EmberError, match=cause):
        validate(JobChange, {"every": line})
