import struct

import ml_dtypes
import numpy as np
import pytest
from threadpoolctl import threadpool_info

from emberfl_shared import codec
from emberfl_shared.codec import sparse
from emberfl_shared.codec.records import RecordWriter
from emberfl_shared.errors import BadBlobError
from emberfl_shared.tensors import to_safetensors
from emberfl_shared.updates.downloads import unpacked
from emberfl_shared.updates.sparse import adapters, difference, restored
from emberfl_shared.wire.layout import TensorSpec

MEAN, VARIANCE = "norm.running_mean", "norm.running_var"


def noise(seed, *shape, scale=1.0):
    return (scale * np.random.default_rng(seed).standard_normal(shape)).astype(np.float32)


def sent(model, base, remainder=None, parameters=("w", "v")):
    content, remainder = difference(model, base, parameters, remainder or {})
    return dict(sparse.decode([content], base)), remainder, len(content)


@pytest.mark.parametrize("shape", [(30_000,), (300, 100), (400, 40, 5, 5)])
@pytest.mark.parametrize("scale", [1e-12, 1e-3, 1e6])
def test_a_change_of_any_scale_takes_under_a_fiftieth_of_the_bytes(shape, scale):
    base = {"w": noise(0, *shape, scale=scale)}
    change = noise(1, *shape, scale=scale / 10)
    received, _, length = sent({"w": base["w"] + change}, base)
    assert length < base["w"].nbytes / 50
    assert np.linalg.norm(base["w"] + change - received["w"]) < 0.92 * np.linalg.norm(change)


@pytest.mark.parametrize("shape", [(200, 300), (3000, 100)])
def test_a_change_by_a_few_samples_arrives_almost_whole(shape):
    base, change = {"w": noise(0, *shape)}, noise(1, shape[0], 9) @ noise(2, 9, shape[1])
    change[5] = 0
    received, _, _ = sent({"w": base["w"] + change}, base)
    assert np.linalg.norm(base["w"] + change - received["w"]) < 0.3 * np.linalg.norm(change)
    assert np.array_equal(received["w"][5], base["w"][5])


def test_thin_tensors_beside_a_frozen_network_get_more_bits():
    shapes = {"w": (8, 500), "v": (100, 100), "frozen": (500, 500)}
    roles = {"w": "parameter", "v": "parameter", "frozen": "frozen"}
    layout = {n: TensorSpec(dtype="float32", shape=s, role=roles[n]) for n, s in shapes.items()}
    assert (adapters(layout), adapters({"w": layout["w"]})) == ({"w"}, set())
    base, model = {"w": np.zeros((8, 500), np.float32)}, {"w": noise(0, 8, 500)}
    content, remainder = difference(model, base, ["w"], {}, ["w"])
    assert restored(remainder["w"]).std() < 0.4 and len(content) < base["w"].nbytes / 10


def test_numpys_own_blas_is_left_with_one_thread():
    sent({"w": noise(0, 200, 300)}, {"w": noise(1, 200, 300)})
    own = {lib["num_threads"] for lib in threadpool_info() if "numpy.libs" in lib["filepath"]}
    if not own:
        pytest.skip("this NumPy came without a BLAS of its own")
    assert own == {1}


def test_the_largest_products_add_up_exactly_in_float32():
    weights = np.full(sparse.MOST_RANK, sparse.LARGEST_WEIGHT, np.uint8)
    rows = np.full((sparse.MOST_RANK, 2), sparse.LARGEST_FACTOR, np.int8)
    rows[0] -= 2
    weights[0] -= 1
    exact = (rows.T.astype(int) * weights) @ rows
    assert exact.max() % 2 and exact.max() < 2**24
    assert sparse.Factors(np.float32(1), weights, rows, rows).product().tolist() == [*exact.flat]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, ml_dtypes.bfloat16])
def test_what_has_arrived_and_the_remainder_add_up_to_every_change(dtype):
    base = {"w": noise(0, 100, 80).astype(dtype).T, "v": np.array(1, dtype)}
    owed, remainder = {name: np.zeros(array.shape) for name, array in base.items()}, {}
    for seed in range(1, 6):
        model = {n: (a + noise(seed, *a.shape, scale=0.1)).astype(dtype) for n, a in base.items()}
        received, remainder, _ = sent(model, base, remainder)
        for name in base:
            owed[name] += model[name].astype(float) - received[name].astype(float)
        base = received
    for name in base:
        assert np.allclose(owed[name].ravel(), restored(remainder[name]), atol=0.005)
    assert owed["w"].std() > 0.1


def test_a_small_steady_change_arrives_in_the_end_beside_large_ones():
    model, remainder = {"w": np.zeros(10_000, np.float32), "v": np.zeros(10, np.float32)}, {}
    for seed in range(60):
        trained = {"w": model["w"] + noise(seed, 10_000), "v": model["v"] + 0.5}
        model, remainder, _ = sent(trained, model, remainder)
    assert (model["v"] > 20).all()


@pytest.mark.parametrize("moved", [0, 3, 200_000])
def test_a_change_to_no_value_or_a_few_or_equally_to_all_is_small_and_close(moved):
    base = {"w": np.zeros(200_000, np.float32)}
    model = {"w": base["w"].copy()}
    model["w"][1 : moved + 1] = 0.5
    received, _, length = sent(model, base)
    assert np.abs(received["w"] - model["w"]).max() <= 0.5 / 3
    assert length < 300


def test_buffers_do_not_set_the_step_and_variances_stay_positive():
    base = {"w": noise(0, 9000), MEAN: np.zeros(5, np.float32), VARIANCE: np.ones(5, np.float32)}
    model = {"w": base["w"] + noise(1, 9000, scale=1e-3)}
    alone = sent(model, {"w": base["w"]})[0]["w"]
    model[MEAN] = np.array([0, 1e-2, -3, 1e6, 1000], np.float32)
    model[VARIANCE] = np.array([0, 1e-9, 0.9, 1e12, 1], np.float32)
    received, remainder, _ = sent(model, base)
    assert np.array_equal(received["w"], alone)
    assert np.allclose(received[VARIANCE], model[VARIANCE], rtol=0.02, atol=0)
    assert (abs(received[MEAN] - model[MEAN]) <= np.sqrt(model[VARIANCE] + 1e-5) / 60).all()
    model[VARIANCE] = model[VARIANCE] / 1e6
    assert np.allclose(sent(model, received, remainder)[0][VARIANCE], model[VARIANCE], 0.05, 1e-30)


def test_statistics_follow_a_drift_of_less_than_a_step_a_round():
    model, remainder = {MEAN: np.zeros(4, np.float32), VARIANCE: np.ones(4, np.float32)}, {}
    for _ in range(50):
        model, remainder, _ = sent({n: a + 0.004 for n, a in model.items()}, model, remainder)
    assert np.allclose(model[MEAN], 0.2, atol=0.03)
    assert np.allclose(model[VARIANCE], 1.2, atol=0.03)


def test_all_else_is_exact_so_that_masks_last_and_broken_values_are_seen():
    base = {
        "w": np.array([-np.inf, 1], np.float32),
        "v": np.ones(2, np.float32),
        "count": np.array(3),
        "flags": np.array([True, False]),
        "empty": np.zeros((0, 3), np.float32),
        "queue": noise(0, 40),
        MEAN: np.zeros(2, np.float32),
        VARIANCE: np.ones(2, np.float32),
    }
    model = base | {"w": base["w"] * 3, "v": base["v"] * np.nan, "count": np.array(53)}
    model |= {"flags": ~base["flags"], "queue": noise(1, 40), VARIANCE: -base[VARIANCE]}
    received, remainder, _ = sent(model, base)
    assert to_safetensors(received) == to_safetensors(model)
    assert not remainder


def test_a_download_is_a_chain_or_an_ordinary_stream_in_chunks_of_any_size():
    first = model = {"w": noise(0, 3000)}
    chain = b""
    for seed in range(1, 4):
        content, _ = difference({"w": model["w"] + noise(seed, 3000)}, model, ["w"], {})
        model, chain = dict(sparse.decode([content], model)), chain + content
    for whole in (chain, b"".join(codec.encode(model, first))):
        chunks = [whole[:1], whole[1:3], whole[3:]]
        assert np.array_equal(unpacked(chunks, first)["w"], model["w"])
    with pytest.raises(BadBlobError, match="cut short"):
        unpacked([chain[:-1]], first)


def forged(step=1.0, large=(), ways=(1, 2), counts=(0, 1), gaps=(0,), rank=0, exact=b"\0"):
    planes = np.array(large, "<u4").view(np.uint8).reshape(-1, 4).T.tobytes()
    parts = (struct.pack("<fQ", step, len(large)), (*ways, 0, rank), b"", b"")
    parts += (planes, counts, gaps, (0,), exact)
    body = b"".join(map(RecordWriter().record, map(bytes, parts)))
    return sparse.MAGIC + struct.pack("<Q", len(body)) + body


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"EMBT" + forged()[4:], "not a sparse difference"),
        (forged() + b"\0", "extra bytes"),
        (forged(step=np.nan), "not a positive number"),
        (forged(ways=(2, 2)), "'flag' changes in a way"),
        (forged(ways=(1, 4)), "'w' changes in a way"),
        (forged(ways=(1, 9)), "'w' changes in a way"),
        (forged(counts=(0, 255), large=[1 << 31]), "more values than a tensor has"),
        (forged(rank=2), "'w' has too many products"),
        (forged(gaps=(4,)), "past the end of 'w'"),
        (forged(gaps=(255,)), "lacks some numbers"),
        (forged(large=[7]), "too many numbers"),
        (forged(large=[7] * 100), "too many numbers"),
        (forged(exact=b"\2"), "holds no bools"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_forged_difference_is_refused_with_its_cause(content, cause):
    base = {"flag": np.array(False), "w": np.zeros(4, np.float32)}
    assert dict(sparse.decode([forged()], base))["w"].tolist() == [1, 0, 0, 0]
    with pytest.raises(BadBlobError, match=cause):
        dict(sparse.decode([content], base))
