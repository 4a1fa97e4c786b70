import hashlib
import json

import ml_dtypes
import numpy as np
import pytest

from emberfl_shared import codec
from tests.support.scripted import ok, weights


def packed(tensors):
    return b"".join(codec.encode(tensors, {}))


BAD_BLOBS = {
    "NaN or infinite": packed(weights(np.nan)),
    "infinite values": packed(weights(np.inf)),
    "values beyond": packed(weights(3e38)),
    "shape": packed({"w": np.zeros(5, np.float32)}),
    "'w'": packed({}),
    "cut short": packed(weights(1))[:-9],
    "refused": b"",
}


@pytest.mark.parametrize("cause", BAD_BLOBS)
def test_a_bad_update_is_refused_by_name_and_the_others_count(server, cause):
    a, b, c = server.join("a", "b", "c")
    server.start()
    assignment = b.assignment()
    reply = b.put(assignment, "result", sha256=b.upload(assignment, BAD_BLOBS[cause]), samples=1)
    assert reply.status_code == 422
    ok(a.deliver(weights(1)))
    ok(c.deliver(weights(3)))
    server.settle()
    [round_] = server.job()["rounds"]
    assert (round_["delivered"], round_["failed"]) == (["a", "c"], ["b"])
    assert cause in round_["problems"]["b"]
    assert cause in server.fleet()["b"]["error"]
    assert server.model()["w"].tolist() == [2] * 4


def test_a_zstd_bomb_is_refused_by_its_header(server):
    [a] = server.join("a")
    server.start()
    bomb = packed({"w": np.broadcast_to(np.float32(0), 1 << 26)})
    assert len(bomb) < 1 << 17
    assignment = a.assignment()
    reply = a.put(assignment, "result", sha256=a.upload(assignment, bomb), samples=1)
    assert (reply.status_code, "shape" in reply.text) == (422, True)


@pytest.mark.parametrize("counts", [(0, 0), (-1, 10**18)])
def test_impossible_sample_counts_leave_the_model_as_it_was(server, counts):
    devices = server.join("a", "b")
    server.start(weights(7))
    for device, samples in zip(devices, counts, strict=True):
        assert device.deliver(weights(1), samples).status_code == 422
    server.settle()
    assert f"a: its update was refused: its sample count, {counts[0]}," in server.job()["reason"]
    assert server.model()["w"].tolist() == [7] * 4

    server.wait(4, alive=devices)
    assert devices[0].assignment().attempt == 2
    assert devices[0].deliver(weights(1), 0).status_code == 422
    ok(devices[1].deliver(weights(5), 5))
    server.settle()
    assert server.model()["w"].tolist() == [5] * 4


def test_a_negative_variance_is_refused_but_a_standing_mask_is_not(server):
    def model(variance, first=0):
        mask = np.array([first, -np.inf], ml_dtypes.bfloat16)
        return {"norm.running_var": np.full(3, variance, np.float32), "mask": mask}

    a, b = server.join("a", "b")
    server.start(model(1e-4))
    assert "negative variance" in a.deliver(model(-1e-6)).text
    ok(b.deliver(model(2e-4, first=1)))
    server.settle()
    assert server.model()["mask"].tolist() == [1, -np.inf]


def test_an_upload_damaged_on_the_way_can_be_sent_again(server):
    [a] = server.join("a")
    server.start()
    assignment, content = a.assignment(), packed(weights(2))
    sha256 = hashlib.sha256(content).hexdigest()
    ok(a.begin_upload(assignment, sha256, len(content)))
    ok(a.patch(assignment, sha256, 0, content[:10]))
    assert "not finished: 10 of" in a.put(assignment, "result", sha256=sha256, samples=1).text
    ok(a.patch(assignment, sha256, 10, bytes(len(content) - 10)))
    assert "does not match" in a.put(assignment, "result", sha256=sha256, samples=1).text
    ok(a.put(assignment, "result", sha256=a.upload(assignment, content), samples=1))


def test_oversized_bodies_are_refused(server):
    [a] = server.join("a")
    server.start()
    assignment = a.assignment()
    assert "at most" in a.begin_upload(assignment, "0" * 64, 10**9).json()["detail"]
    ok(a.begin_upload(assignment, "0" * 64, 10))
    assert a.patch(assignment, "0" * 64, 0, bytes(11)).status_code == 413
    reply = a.call("POST", "/check-in", content=bytes(9 << 20))
    assert (reply.status_code, "8,388,608 bytes" in reply.json()["detail"]) == (413, True)
    undeclared = (bytes(1 << 20) for _ in range(9))
    assert a.call("POST", "/check-in", content=undeclared).status_code == 413


@pytest.mark.parametrize("body", ["[" * 100_000, json.dumps({"loss": float("nan")}), "\udc80"])
def test_malformed_json_is_the_callers_error(server, body):
    [a] = server.join("a")
    server.start()
    path, headers = f"/assignments/{a.assignment().id}/result", {"content-type": "application/json"}
    reply = a.call("PUT", path, headers, content=body.encode(errors="surrogateescape"))
    assert reply.status_code in (400, 422)
    assert reply.headers["content-type"] == "application/problem+json"
