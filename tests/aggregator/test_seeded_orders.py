"""Which of a job's models a device is told that it can build from the seed."""

import numpy as np

from emberfl_shared.privacy.envelopes import work_digest
from tests.support.scripted import ok

MODEL = {"w": np.zeros(4, np.float32), "head": np.ones(2, np.float32)}


def test_the_first_model_is_named_for_as_long_as_a_difference_can_come_from_it(server):
    [a] = server.join("a")
    server.start(rounds=5)
    first, named = a.assignment().model, []
    for number in range(1, 5):
        named.append((work := a.assignment()).seeded)
        ok(a.deliver({name: array + number for name, array in a.base(work).items()}))
        server.settle()
    assert named == [[first]] * 3 + [[]]


def test_local_tensors_are_named_too_and_an_agent_that_ignores_them_does_the_same_work(server):
    [a] = server.join("a")
    server.start(MODEL, {"head": "local"})
    work = a.assignment()
    assert work.seeded == [work.model, work.local_start]
    assert work_digest(work) == work_digest(work.model_copy(update={"seeded": []}))
