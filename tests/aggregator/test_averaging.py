import ml_dtypes
import numpy as np
import pytest

from emberfl_aggregator.decisions.merging.averaging import average
from tests.support.scripted import ok, weights


def mean_of(*weighted):
    return average((weight, tensors.items()) for weight, tensors in weighted)


def test_counters_and_flags_take_the_maximum_and_keep_their_type():
    one = {"batches": np.array(7, np.int64), "mask": np.array([True, False, False])}
    other = {"batches": np.array(10, np.int64), "mask": np.array([False, True, False])}
    mean = mean_of((5, one), (1, other))
    assert (mean["batches"].dtype, mean["batches"].shape, mean["batches"]) == (np.int64, (), 10)
    assert (mean["mask"].dtype, mean["mask"].tolist()) == (bool, [True, True, False])


def test_a_hundred_equal_updates_average_to_the_same_bits():
    random = np.random.default_rng(0)
    types = (ml_dtypes.bfloat16, np.float16, np.float32, np.complex64)
    update = {np.dtype(kind).name: random.normal(size=70_000).astype(kind) for kind in types}
    update |= {"scalar": np.array(0.1, np.float32), "empty": np.zeros((0, 3), np.float32)}
    mean = mean_of(*((int(n), update) for n in random.integers(1, 10**5, 100)))
    for name, tensor in update.items():
        assert (mean[name].dtype, mean[name].shape) == (tensor.dtype, tensor.shape)
        assert mean[name].tobytes() == tensor.tobytes()


@pytest.mark.parametrize("count", range(1, 6))
def test_the_mean_has_the_bits_of_a_wide_sum_in_order(count):
    random = np.random.default_rng(count)
    updates = [
        (random.uniform(1, 1e4), {"w": np.append(random.normal(size=70_000), -0.0).astype("f4")})
        for _ in range(count)
    ]
    before = [tensors["w"].tobytes() for _, tensors in updates]
    wide, total = np.zeros(70_001), 0.0
    for weight, tensors in updates:
        wide, total = wide + tensors["w"].astype("f8") * weight, total + weight
    assert mean_of(*updates)["w"].tobytes() == (wide / total).astype("f4").tobytes()
    assert [tensors["w"].tobytes() for _, tensors in updates] == before


@pytest.mark.parametrize(("weighting", "expected"), [("samples", 3), ("equal", 2)])
def test_buffers_are_averaged_like_weights(server, weighting, expected):
    def model(value):
        return weights(value) | {"norm.running_mean": np.full(2, value, np.float32)}

    a, b = server.join("a", "b")
    server.start(model(9), {"norm.running_mean": "buffer"}, weighting=weighting)
    ok(a.deliver(model(0), samples=1))
    ok(b.deliver(model(4), samples=3))
    server.settle()
    assert {float(v) for tensor in server.model().values() for v in tensor} == {expected}


def test_scores_go_to_the_round_that_made_the_model(server):
    a, b = server.join("a", "b")
    server.start(final_evaluation=True)
    ok(a.deliver(weights(), 1, loss=1.0, evaluation={"samples": 9, "metrics": {"accuracy": 0.1}}))
    ok(b.deliver(weights(), 3, loss=5.0))
    server.settle()
    for device, samples, accuracy in ((a, 10, 0.5), (b, 30, 0.9)):
        evaluation = {"samples": samples, "metrics": {"accuracy": accuracy}}
        ok(device.put(device.assignment(), "result", evaluation=evaluation))
    server.settle()
    job = server.job()
    assert (job["state"], job["rounds"][0]["loss"]) == ("finished", 4)
    assert job["metrics"] == job["rounds"][0]["metrics"] == {"accuracy": pytest.approx(0.8)}
