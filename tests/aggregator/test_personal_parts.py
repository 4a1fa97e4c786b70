"""Which local tensors go with which model, and promotions that hold only what changed."""

import hashlib
import random

import numpy as np
import pytest

from emberfl_agent.daemon.capabilities import CAN
from emberfl_aggregator.decisions.lineage import Jump, lineage_of
from emberfl_shared.tensors import from_safetensors
from emberfl_shared.wire.capabilities import LASTING_STORAGE, Capabilities
from emberfl_shared.wire.job_updates import AcceptedUpdate, JobUpdates
from emberfl_shared.wire.promotion_parts import PromotionParts
from tests.support import bases
from tests.support.scripted import PLAIN, ok, weights

pytestmark = pytest.mark.slow

NEW = Capabilities(version="0.3.0", can=[*CAN, LASTING_STORAGE])
MODEL = weights() | {"other": np.arange(5000, dtype=np.float32)}


@pytest.fixture
def pair(server):
    for device in server.join("a", "b"):
        device.capabilities = NEW
        device.check_in()
    return server.devices[:2]


def told(device, job="job", **query):
    return JobUpdates(**ok(device.call("GET", f"/jobs/{job}/updates", params=query)).json())


def deliver(device, value):
    assignment = device.assignment()
    sha256 = device.stage(weights(value), assignment)
    device.put(assignment, "result", sha256=sha256, samples=1)
    return AcceptedUpdate(job=assignment.job, assignment=assignment.id, sha256=sha256)


def train(server, value):
    """A round, and the update that the first device made for it."""
    update, _ = (deliver(device, value) for device in server.devices[:2])
    server.settle()
    return update


def promote(server, job="job", **query):
    return ok(server.call("POST", f"/jobs/{job}/promote", params=query)).json()


def parts(device, job="job"):
    return PromotionParts(**ok(device.call("GET", f"/jobs/{job}/promotion")).json())


@pytest.mark.parametrize("seed", range(20))
def test_a_lineage_is_what_a_walk_back_through_the_rollbacks_finds(seed):
    rng = random.Random(seed)
    counted = {number: f"u{number}" for number in range(1, 30) if rng.random() < 0.5}
    rolled_back = {number: rng.randrange(number) for number in range(1, 30) if rng.random() < 0.2}
    started_from = {number: rng.randrange(number) for number in range(1, 30) if rng.random() < 0.2}
    jumps = [Jump(n, to, n in rolled_back) for n, to in (started_from | rolled_back).items()]
    for number in range(30):
        at, lineage = number, lineage_of(number, jumps)
        while at and (at in rolled_back or at not in counted):
            at = rolled_back.get(at, started_from.get(at, at - 1))
        assert at == max((n for n in counted if n in lineage), default=0)


def test_only_an_update_that_a_closed_round_counted_is_accepted(server, pair):
    a, b = pair
    server.start(rounds=4, quorum=1, **PLAIN)
    first = deliver(a, 1)
    assert told(a).start.accepted is None and told(a).undecided == [first.assignment]
    deliver(b, 1)
    server.settle()
    a.assignment()
    deliver(b, 2)
    server.wait(101, alive=[b])  # It misses the round.
    a.check_in()
    server.settle()
    deliver(a, np.nan)
    assert (told(a).start.accepted, told(a).kept) == (first, [first])
    assert told(a, "gone") == JobUpdates(over=True)


def test_states_follow_rollbacks_and_stay_only_while_a_model_can_use_them(server, pair):
    a, _ = pair
    server.start(MODEL, {"other": "local"}, rounds=5, keep_models=2, guard=False)
    assert not told(a).start.personalised
    first = train(server, 1)
    promote(server)
    _, third, fourth = (train(server, value) for value in (2, 3, 4))
    assert set(told(a).kept) == {first, third, fourth}
    dropped = deliver(a, 5)
    ok(server.call("POST", "/jobs/job/rollback", params={"round": 3}))
    assert told(a).start.accepted == third and told(a, round=4).start.accepted == fourth
    assert dropped not in told(a).kept and dropped.assignment not in told(a).undecided
    sixth = train(server, 6)
    assert (set(told(a).kept), told(a).over) == ({first, third, sixth}, True)
    assert (parts(a).local_from, parts(a).local_shapes) == (first, {"other": (5000,)})
    assert np.array_equal(server.model()["other"], MODEL["other"])
    assert "local_tensors" in server.job()["labels_unchecked"]


def test_they_carry_over_and_stay_until_the_later_job_has_its_own(server, pair):
    a, _ = pair
    server.start(MODEL, {"other": "local"}, rounds=4, keep_models=2, **PLAIN)
    first = train(server, 1)
    ok(server.call("POST", "/jobs/job/pause"))
    later = {"name": "later", "initial_weights": "job:job", "keep_models": 2}
    server.start(MODEL, {"other": "local"}, rounds=2, **later, **PLAIN)
    promote(server, "later")
    assert parts(a, "later").local_from == told(a, "later").start.accepted == first
    ok(server.call("POST", "/models/later/withdraw"))  # or it would keep them too
    ok(server.call("POST", "/jobs/later/pause"))
    ok(server.call("POST", "/jobs/job/resume"))
    for value in (2, 3, 4):
        train(server, value)
    assert first in told(a).kept
    ok(server.call("POST", "/jobs/later/resume"))
    train(server, 1)
    own = train(server, 2)
    promote(server, "later")
    assert parts(a, "later").local_from == own and first not in told(a).kept


def test_an_untrained_device_is_told_so_and_an_older_agent_is_offered_nothing(server, pair):
    server.start(MODEL, {"other": "local"}, **PLAIN)
    train(server, 1)
    promote(server)
    old, late = server.join("old", "late")
    late.capabilities = NEW
    assert late.check_in().promotions and not old.check_in().promotions
    assert parts(late).local_from is None
    late.check_in(shelf={"error": "untrained"})
    assert "has not trained its local_tensors" in server.fleet()["late"]["error"]
    assert server.job()["promoted"]["untrained"] == ["late"]


def test_a_promotion_sends_what_changed_and_counts_as_traffic(server, pair):
    a, _ = pair
    server.start(MODEL, {"other": "frozen"}, **PLAIN)
    train(server, 1)
    view, (old,) = promote(server), server.join("old")

    def fetched(device, path, start=0):
        before = server.job()["spent"]["bytes_down"]
        content = ok(device.call("GET", path, {"range": f"bytes={start}-"})).content
        assert server.job()["spent"]["bytes_down"] == before + len(content)
        return content

    (changing,), (whole,) = a.check_in().promotions, old.check_in().promotions
    assert list(from_safetensors(fetched(a, f"/promotions/{changing.sha256}"))) == ["w"]
    frozen = fetched(a, "/jobs/job/promotion/frozen")
    assert hashlib.sha256(frozen).hexdigest() == parts(a).frozen

    export = ok(server.call("GET", "/jobs/job/model")).content
    assert (whole.sha256, whole.size) == (hashlib.sha256(export).hexdigest(), len(export))
    assert view["sha256"] == whole.sha256 and not whole.in_parts
    assert fetched(old, f"/promotions/{whole.sha256}", 1000) == export[1000:]
    assert [key for key in server.blobs() if "promoted" in key] == [f"promoted/{changing.sha256}"]

    a.check_in(shelf={"held": [changing.model_dump()]})
    old.check_in(shelf={"held": [whole.model_dump()]})
    old.capabilities = NEW
    assert not old.check_in().promotions, "an upgrade is no reason to fetch it again"
    assert server.job()["promoted"]["held_by"] == ["a", "old"]
    assert server.fleet()["old"]["models_awaited"] == {}
    (stranger,) = server.join("stranger", task="another")
    assert stranger.call("GET", "/jobs/job/promotion/frozen").status_code == 404


def test_a_promotion_does_not_wait_for_the_base_but_an_older_agent_does(server):
    (holder,) = bases.joined(server, "holder")
    bases.begin(server, holder)
    assert promote(server)["in_parts"] and holder.check_in().promotions
    (old,) = server.join("old")
    assert holder.call("GET", "/jobs/job/promotion/frozen").status_code == 404
    assert not old.check_in().promotions
    ok(holder.send_base())
    server.settle()
    (whole,) = old.check_in().promotions
    content = ok(old.call("GET", f"/promotions/{whole.sha256}")).content
    assert content == ok(server.call("GET", "/jobs/job/model")).content
