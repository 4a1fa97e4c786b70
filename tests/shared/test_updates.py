from dataclasses import replace
from typing import get_args

import numpy as np
import pytest

from emberfl_shared import codec
from emberfl_shared.errors import BadBlobError
from emberfl_shared.fields import Compression
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.updates.catalog import COMPRESSIONS, STEPS, StepEntry
from emberfl_shared.updates.pipeline import UpdatePipeline
from emberfl_shared.updates.step import UpdateStep
from emberfl_shared.wire import layout as layouts
from emberfl_shared.wire.layout import TensorSpec

LAYOUT = {
    "w": TensorSpec(dtype="float32", shape=(64,), role="parameter"),
    "alias": TensorSpec(dtype="float32", shape=(64,), role="parameter", tied_to="w"),
    "mean": TensorSpec(dtype="float32", shape=(64,), role="buffer"),
    "base": TensorSpec(dtype="float32", shape=(64,), role="frozen"),
}
BASE = {name: np.zeros(64, np.float32) for name in ("mean", "w")}
TRAINED = {name: np.arange(64, dtype=np.float32) ** 2 for name in BASE}


def pipeline(**settings):
    return UpdatePipeline(JobSpec(name="job", task="task", **settings).recipe(), LAYOUT, BASE)


class Shift(UpdateStep):
    def on_device(self, update, state):
        tensors = {name: tensor + 1 for name, tensor in update.tensors.items()}
        return replace(update, tensors=tensors), {"uses": state.get("uses", np.array(0)) + 1}

    def on_aggregator(self, tensors):
        return ((name, tensor - 1) for name, tensor in tensors)


class Double(UpdateStep):
    def on_device(self, update, state):
        tensors = {name: tensor * 2 for name, tensor in update.tensors.items()}
        return replace(update, tensors=tensors), {} if state else {"uses": np.array(10)}

    def on_aggregator(self, tensors):
        return ((name, tensor / 2) for name, tensor in tensors)


@pytest.fixture
def two_steps(monkeypatch):
    for name in ("Shift", "Double"):
        monkeypatch.setitem(STEPS, name, StepEntry(f"{__name__}:{name}", lambda _: True))
    return pipeline()


def test_the_aggregator_undoes_steps_in_the_opposite_order(two_steps):
    chunks = list(two_steps.encode(TRAINED, {})[0])
    assert np.array_equal(codec.decode(chunks, BASE)["w"], (TRAINED["w"] + 1) * 2)
    assert np.array_equal(dict(two_steps.decode(chunks))["w"], TRAINED["w"])


def test_each_step_has_state_of_its_own_and_other_state_stays(two_steps):
    _, first = two_steps.encode(TRAINED, {"other/uses": np.array(7)})
    _, second = two_steps.encode(TRAINED, first)
    assert first == {"Shift/uses": 1, "Double/uses": 10, "other/uses": 7}
    assert second == {"Shift/uses": 2, "other/uses": 7}


@pytest.mark.parametrize("compression", get_args(Compression))
def test_a_compression_is_as_exact_as_it_says_and_spares_buffers(compression):
    received, *_ = pipeline(compression=compression).as_received(TRAINED, {})
    assert np.array_equal(received["w"], TRAINED["w"]) == COMPRESSIONS[compression].exact
    assert np.array_equal(received["mean"], TRAINED["mean"])


def test_an_update_with_a_tensor_that_is_not_sent_is_refused():
    with pytest.raises(BadBlobError, match=r"'base'.* is not expected"):
        dict(pipeline().decode(codec.encode(TRAINED | {"base": BASE["w"]}, BASE)))


def test_roles_say_what_happens_to_a_tensor_and_add_nothing_to_a_layout():
    for question in (layouts.checkpointed, layouts.sent, layouts.averaged):
        assert list(question(LAYOUT)) == ["w", "mean"]
    assert (list(layouts.trained(LAYOUT)), list(layouts.kept(LAYOUT))) == (["w"], ["base"])
    assert list(layouts.distinct(LAYOUT)) == ["w", "mean", "base"]
    assert list(LAYOUT["w"].model_dump()) == ["dtype", "shape", "role", "tied_to"]
