"""When the daemon takes a trainer for hung, and when it gives work up."""

import errno
from pathlib import Path
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from emberfl_agent.daemon.supervision.hang_detection import HangTimeout
from emberfl_agent.daemon.work import failure_policy
from emberfl_agent.trainer.failures import WorkError, reading_data
from emberfl_agent.trainer_messages import Saved, Started, Stepped
from emberfl_shared.wire.troubles import ErrorKind

KINDS = st.sampled_from(get_args(ErrorKind))


def saved(step):
    return Saved(step=step, step_seconds=1, upload=Path(), upload_bytes=1, stall_seconds=0)


def hangs_until_done(durations, interval):
    """How often a run is taken for hung. The first duration is that of loading the data."""
    timeout, checkpoint = HangTimeout(), 0
    for hangs in range(1000):
        timeout.begin()
        steps = [(0, Started(step=checkpoint, restored=None))]
        steps += [(n, Stepped(step=n, step_seconds=1)) for n in range(1, len(durations))]
        for step, report in steps[:1] + steps[checkpoint + 1 :]:
            if durations[step] > timeout.seconds:
                timeout.count_hang()
                break
            timeout.hear(report, durations[step])
            if step and step % interval == 0:
                timeout.hear(saved(checkpoint := step), 0)
        else:
            return hangs
    raise AssertionError("it never finishes")


@given(st.lists(st.floats(0, 86_400), min_size=2, max_size=30), st.integers(1, 40))
def test_slow_work_always_finishes(durations, interval):
    assert hangs_until_done(durations, interval) <= 10


def test_work_that_is_slow_in_the_usual_ways_is_left_alone():
    assert hangs_until_done([590, 590, 0.1, 110, 1000, 0.1, 9000], 2) == 0
    assert hangs_until_done([1, 590, 590, 590], 2) == 0
    assert hangs_until_done([1, 0.1, 0.1, 130], 2) == 1


@given(KINDS, st.integers(1, 10**6))
def test_trouble_before_the_steps_never_costs_a_checkpoint(kind, failures):
    pause = failure_policy.seconds_until_retry(
        kind, failures, holds_progress=True, failures_in_steps=0
    )
    is_refused = kind.startswith("demands_") or kind.endswith(
        ("budget_spent", "reproducible_refused")
    )
    if is_refused or kind in ("helper_key", "helper_signature", "helper_task"):
        assert pause is None  # The steps could never be delivered.
    elif kind not in ("diverged", "damaged_spool", "private_loss", "private_task"):
        assert 0 < pause <= 60


@given(KINDS)
def test_a_device_with_nothing_to_lose_gives_up_within_seconds(kind):
    pauses = [
        failure_policy.seconds_until_retry(kind, n, holds_progress=False, failures_in_steps=n)
        for n in range(1, 10)
    ]
    assert sum(pauses[: pauses.index(None)]) < 3


def test_a_disk_that_fails_to_read_is_no_bug_of_the_task():
    with pytest.raises(WorkError) as raised, reading_data():
        raise OSError(errno.EIO, "Input/output error")
    assert raised.value.kind == "bad_data"
