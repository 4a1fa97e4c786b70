"""A job that starts from a model with other classes keeps the rows that its head has learned."""

import hashlib
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from emberfl_shared import codec
from emberfl_shared.class_rows import row_map
from emberfl_shared.errors import EmberError
from emberfl_shared.statistics import counting
from emberfl_shared.wire.layout import TensorSpec
from tests.aggregator.test_statistics_rounds import join
from tests.support.scripted import ok

CLASSES = st.lists(st.sampled_from("abcdef"), min_size=2, unique=True)


def model(rows, head="fc"):
    rows = np.float32(rows)
    return {
        "hidden.bias": np.float32([7, 8, 9]),
        f"{head}.bias": rows,
        f"{head}.weight": np.outer(rows, np.float32([1, 2, 3])),
    }


def carried(earlier, count, before, after, head="fc"):
    layout = {
        name: TensorSpec(dtype="float32", shape=tensor.shape, role="parameter")
        for name, tensor in model(np.zeros(count), head).items()
    }
    rows = row_map({name: t.shape for name, t in earlier.items()}, layout, before, after)
    return {name: rows.apply(name, tensor) for name, tensor in earlier.items()}, rows.story


@given(CLASSES, CLASSES)
def test_each_class_keeps_its_row_and_a_new_one_wins_nothing(before, after):
    if set(before).isdisjoint(after):
        return
    earlier = model([ord(name) for name in before])
    tensors, story = carried(earlier, len(after), before, after)
    mean = np.mean([ord(name) for name in before if name in after])
    expected = model([ord(name) if name in before else mean for name in after])
    for name, tensor in expected.items():
        np.testing.assert_allclose(tensors[name], tensor, rtol=1e-6)
    assert (story is None) == (before == after)


def test_without_names_rows_are_added_at_the_end_and_the_operator_is_told():
    tensors, story = carried(model([2, 4]), 3, None, None)
    assert tensors["fc.bias"].tolist() == [2, 4, 3] and "after those of initial_weights" in story


@pytest.mark.parametrize(
    ("rows", "before", "after", "cause"),
    [
        (2, None, "abc", "does not say what their classes are"),
        (2, "xy", "abc", "none of the classes"),
        (3, "cba", "abc", "could be the head"),
    ],
)
def test_a_mapping_that_would_be_a_guess_is_refused(rows, before, after, cause):
    with pytest.raises(EmberError, match=cause):
        carried(model(range(rows), "out"), len(after), before, after, "out")


def test_a_class_that_sorts_into_the_middle_from_a_job_and_from_its_export(server):
    (a,) = server.join("a")
    server.start(model([0, 0]), params={"classes": ["cat", "fox"]})
    ok(a.deliver(model([2, 6])))
    server.settle()
    content = ok(server.call("GET", "/jobs/job/model")).content
    sha256 = hashlib.sha256(content).hexdigest()
    ok(server.call("PUT", f"/weights/{sha256}", content=content))
    for name, weights in (("from-job", "job:job"), ("from-file", f"sha256:{sha256}")):
        params = {"classes": ["cat", "dog", "fox"]}
        server.start(model([0, 0, 0]), name=name, initial_weights=weights, params=params)
        first = server.model(name)
        assert all(np.array_equal(first[key], t) for key, t in model([2, 4, 6]).items())
        assert "new: 'dog'" in server.call("GET", "/events", params={"job": name}).text
        ok(server.call("POST", f"/jobs/{name}/cancel"))


def test_classes_that_come_from_statistics_keep_their_rows(server):
    (a,) = join(server, "a")

    def begin(name, classes, **settings):
        ok(server.submit(name, statistics="afresh", **settings))
        (labels := counting.ColumnCounter("kind")).add_labels(Counter(classes * 10))
        ok(a.put(a.assignment(), "result", report=counting.report(30, [labels], 10).model_dump()))
        server.settle()
        tensors, work = model([0] * len(classes)), a.assignment()
        layout = {
            key: {"dtype": "float32", "shape": t.shape, "role": "parameter"}
            for key, t in tensors.items()
        }
        sent = codec.encode({k: t for k, t in tensors.items() if k not in work.provided}, {})
        result = {"sha256": a.upload(work, b"".join(sent)), "layout": layout, "task_version": "1"}
        ok(a.put(work, "result", classes_of="kind", **result))
        server.settle()

    begin("job", ["cat", "fox"])
    evaluation = {"samples": 20, "metrics": {}, "confusion": [[0, 0, 9], [1, 1, 11]]}
    ok(a.deliver(model([2, 6]), evaluation=evaluation, concerns={"lost_local": True}))
    server.settle()
    assert server.job()["evaluation"]["classes"] == ["cat", "fox"]
    assert "a has lost its local tensors" in server.call("GET", "/events").text
    begin("later", ["cat", "dog", "fox"], initial_weights="job:job")
    assert server.model("later")["fc.bias"].tolist() == [2, 4, 6]
