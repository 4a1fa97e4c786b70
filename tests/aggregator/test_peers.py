"""Aggregators that exchange models as equals."""

import hashlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from emberfl_aggregator.decisions import peering
from emberfl_aggregator.decisions.merging.sparse_model import with_remainder
from emberfl_aggregator.service.access import memberships
from emberfl_aggregator.service.peers import dialling, exchange
from emberfl_aggregator.service.refusals import ForbiddenError
from emberfl_aggregator.service.rounds import mixing
from emberfl_aggregator.service.upkeep import backup, inventory
from emberfl_aggregator.store.tables import JobRow
from emberfl_shared.errors import EmberError
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.tensors import to_safetensors
from emberfl_shared.wire.peers import PART_BYTES, Offer
from tests.aggregator import test_sparse_jobs as sparse
from tests.support.masked_fleet import CAPABLE, SECURE, join_holder, join_masking
from tests.support.peering import Line, settle
from tests.support.scripted import Scripted, ScriptedDevice, ok, weights
from tests.support.visitor import Visitor

slow, long = pytest.mark.slow, pytest.mark.long


@pytest.fixture
def servers(tmp_path):
    made = []

    def make(*, devices=1):
        made.append(server := Scripted(tmp_path / f"state-{len(made)}"))
        server.aggregator.addresses = [f"https://peer-{len(made)}"]
        server.join(*(f"device-{n}" for n in range(devices)))
        return server

    yield make
    for server in made:
        server.aggregator.database.close()


@pytest.fixture
def pair(servers):
    a, b = servers(), servers()
    return a, b, Line(a, b)


def train(server, change, samples=1):
    device = server.devices[0]
    base = device.base(device.assignment())
    ok(device.deliver({"w": base["w"] + np.float32(change)}, samples))
    server.settle()


def value(server):
    return pytest.approx(float(server.model()["w"][0]), rel=1e-5)


def links(server):
    return {link["name"]: link for link in ok(server.call("GET", "/links")).json()}


def job_row(server):
    with server.aggregator.database.read() as session:
        return session.get_one(JobRow, "job")


def offer_by_hand(line, model, **claims):
    """The caller offers any bytes as its first round's, and sends them. Gives the last reply."""
    own = exchange.tell(line.caller.aggregator, line.dialled)
    content = model if isinstance(model, bytes) else to_safetensors(model)
    sha256 = claims.pop("sha256", hashlib.sha256(content).hexdigest())
    claims = {"round": 1, "samples": 1, "models": [sha256], "trains": False} | claims
    ok(
        line.say(
            own.model_copy(update={"offers": {"job": own.offers["job"].model_copy(update=claims)}})
        )
    )
    return line.call("PUT", f"/peer/jobs/job/models/{sha256}/parts/0", content=content)


@slow
def test_a_pair_that_can_be_reached_one_way_makes_the_flat_jobs_model(pair):
    a, b, line = pair
    assert links(a)[line.dialled]["last_reached"] is None
    for server in (a, b):
        server.start(rounds=2)
    for done in (1, 2):
        train(a, 2)
        assert a.job()["rounds_done"] == done - 1
        assert f"waiting for the model of {line.dialled}" in a.job()["reason"]
        train(b, 6)
        settle(line)
        assert value(a) == 4 * done == value(b)
    assert (a.job()["state"], b.job()["state"]) == ("finished", "finished")
    assert b.job()["peers"] == {line.name: "last counted in round 2"}
    assert links(a)[line.dialled]["reachable"]
    assert links(b)[line.name]["last_reached"]
    for server, name in ((a, line.dialled), (b, line.name)):
        visitor = Visitor(server.http.app).log_in()
        assert f"{name} peer" in visitor.read("fleet").text
        assert "last counted in round 2" in visitor.read("jobs/job").text.lower()
        assert name in visitor.read(f"devices/{name}").text


@given(st.integers(0, 10**15), st.integers(0, 10**15), st.integers(1, 10**9), st.integers(1, 99))
def test_no_claim_outweighs_the_rounds_own_devices(samples, number, own, updates):
    state, offer = peering.Peering(round=5, samples=own), Offer(round=number, samples=samples)
    for weighting, most in (("samples", 1), ("equal", 1 / updates)):
        spec = JobSpec(name="job", task="task", weighting=weighting)
        assert 0 <= peering.share(spec, state, offer, updates) <= most


@long
def test_a_pair_that_names_each_other_is_one_peer_until_it_is_revoked(servers):
    a, b = servers(), servers()
    there, back = Line(a, b), Line(b, a)
    for server in (a, b):
        server.start(rounds=3)
    settle(there, back)
    train(a, 2)
    train(b, 6)
    settle(there, back)
    assert value(a) == 4 == value(b)
    assert list(links(a)) == list(a.job()["peers"]) == [there.dialled]

    train(b, 100)
    there.swap()  # Its model has arrived, and has yet to count.
    assert mixing.state_of(job_row(a)).peers[there.dialled].arrived
    ok(a.call("POST", f"/devices/{there.dialled}/revoke"))
    train(a, 1)
    assert (a.job()["rounds_done"], value(a)) == (2, 5)
    assert links(a)[there.dialled]["trouble"] == f"{there.dialled} is revoked"
    assert back.say(exchange.tell(b.aggregator, back.dialled)).status_code == 401
    assert back.call("POST", "/check-in", json={"run": "a", "tasks": ["task"]}).status_code == 401
    with pytest.raises(ForbiddenError):
        there.swap()

    dialling.Dialler(a.aggregator, None, b.token())
    there.swap()
    assert links(a)[there.dialled]["trouble"] is None
    assert links(a)[back.name]["trouble"] == f"{back.name} is revoked"


@long
def test_a_round_waits_for_a_peer_at_work_for_a_deadline_and_for_one_that_is_off_only_once(pair):
    a, b, line = pair
    for server in (a, b):
        server.start(rounds=4, deadline=100)
    train(a, 1)
    for _ in range(4):
        line.swap()
        a.wait(24, a.devices)
    assert a.job()["rounds_done"] == 0
    a.wait(5, a.devices)
    assert a.job()["rounds_done"] == 1
    assert a.job()["peers"][line.dialled] == "not counted; rounds go on without it"
    assert "not here by the deadline" in ok(a.call("GET", "/events")).text

    train(b, 9)  # too late for that round
    settle(line)
    train(a, 1)
    a.wait(peering.PATIENCE_SECONDS - 1, a.devices)
    assert a.job()["rounds_done"] == 1
    a.restart(after=500)  # That time is not the peer's.
    a.settle()
    assert a.job()["rounds_done"] == 1
    a.wait(peering.PATIENCE_SECONDS, a.devices)
    # It is one round of two behind, so it has half the weight, in one pass.
    assert (a.job()["rounds_done"], value(a)) == (2, (once := (2 + 0.5 * 3) / 1.5))
    train(a, 1)
    train(a, 1)
    assert (a.job()["state"], value(a)) == ("finished", once + 2)


def test_an_automatic_deadline_does_not_leave_a_slower_peer_behind():
    spec, state = JobSpec(name="job", task="task"), peering.Peering()
    assert peering.is_awaited(spec, state, peering.Peer(busy_at=500), deadline=30, now=510)
    assert not peering.is_awaited(spec, state, peering.Peer(busy_at=600), deadline=30, now=610)
    assert not peering.is_awaited(spec, state, peering.Peer(busy_at=400), deadline=30, now=510)


@slow
def test_jobs_that_differ_train_alone_and_say_why(pair):
    a, b, line = pair
    frozen = {"roles": {"base": "frozen"}}
    cases = {
        "seed": ({}, {"seed": 1}),
        "the model's layout": ({}, {"model": {"w": np.zeros(5, np.float32)}}),
        "[params]": ({"params": {"classes": ["a", "b"]}}, {"params": {"classes": ["b", "a"]}}),
        "frozen tensors": [
            {"model": weights() | {"base": np.full(2, n)}, **frozen} for n in (1, 2)
        ],
        "reproducible": ({"reproducible": True}, {}),
        "robust average": ({}, {"averaging": "median"}),
    }
    for number, (cause, (ours, theirs)) in enumerate(cases.items()):
        a.start(name=(name := f"job-{number}"), **ours)
        b.start(name=name, **theirs)
        settle(line)
        train(a, 1)
        assert (a.job(name)["state"], a.model(name, trainable=True)["w"][0]) == ("finished", 1)
        assert cause in a.job(name)["peers"][line.dialled]
        assert cause.removeprefix("robust ")[:6] in links(b)[line.name]["trouble"]
        ok(b.call("POST", f"/jobs/{name}/cancel"))
    assert links(b)[line.name]["trouble"] is None


@slow
def test_other_versions_of_a_task_do_not_mix_until_the_job_is_put_right(pair):
    a, b, line = pair

    def start(server, version):
        server.devices[0].code = {"version": version}
        server.start()
        settle(line)

    start(a, "1")
    start(b, "2")
    assert links(a)[line.dialled]["trouble"] == "job job: the two jobs differ in task_version"
    ok(b.call("POST", "/jobs/job/cancel"))
    ok(b.call("DELETE", "/jobs/job"))
    b.settle()
    start(b, "1")
    assert links(a)[line.dialled]["trouble"] is None


@slow
def test_a_job_that_trains_no_more_stores_no_model_of_a_peer(pair):
    a, b, line = pair
    for server in (a, b):
        server.start()
    train(a, 2)
    train(b, 6)
    settle(line)
    b.settle()
    before = b.blobs()
    own = exchange.tell(a.aggregator, line.dialled)
    content = to_safetensors(weights(9))
    sha256 = hashlib.sha256(content).hexdigest()
    terms = exchange._terms(job_row(b))
    own.offers["job"] = Offer(terms=terms, trains=True, round=2, samples=1, models=[sha256])
    ok(line.say(own))
    sent = line.call("PUT", f"/peer/jobs/job/models/{sha256}/parts/0", content=content)
    assert (sent.status_code, b.blobs()) == (404, before)


def test_other_statistics_or_weaker_privacy_are_a_mismatch():
    def terms(statistics=None, **privacy):
        spec = JobSpec(name="job", task="task", privacy=privacy)
        return peering.terms_of(spec, "1", "layout", None, statistics)

    assert not peering.mismatch(terms(epsilon=3), Offer(terms=terms(epsilon=3)))
    for ours in (terms(epsilon=3), terms(secure_aggregation=True)):
        assert "[privacy]" in peering.mismatch(ours, Offer(terms=terms()))
    assert "under [params]" in peering.mismatch(terms({"mean": 1}), Offer(terms=terms({"mean": 2})))


@slow
def test_a_peers_model_is_screened_and_its_claims_steer_nothing(pair):
    a, b, line = pair
    a.start(model=weights(1))
    b.start(model=weights(1), rounds=7)
    before, oversized = b.job()["spec"], to_safetensors(weights()) + b" "
    assert offer_by_hand(line, oversized).status_code == 422
    for model, claims, fault in (
        (weights(np.nan), {}, "NaN"),
        (weights(1e9), {}, "times as much as is usual"),
        ({"v": weights()["w"]}, {}, "not the job's"),
        (b"x" * len(oversized[1:]), {}, "left out"),
        (weights(2), {"sha256": "0" * 64}, "damaged"),
    ):
        ok(offer_by_hand(line, model, round=1000, **claims))
        train(b, 1)
        assert fault in b.job()["peers"][line.name]
    assert value(b) == 6

    ok(offer_by_hand(line, weights(-7), round=10**12, samples=10**15))  # far off, but honest
    train(b, 1)
    assert (value(b), b.job()["peers"][line.name]) == (0, "last counted in round 6")
    train(b, 1)
    job = b.job()
    assert (value(b), job["state"], job["spec"], job["promoted"]) == (1, "finished", before, None)


@slow
def test_a_token_gives_no_more_sight_than_it_gives_a_device(servers):
    a, b, c = servers(), servers(), servers()
    b.start(name="earlier")
    train(b, 1)
    line, device = Line(a, b), b.devices[0]
    ok(b.call("PATCH", f"/devices/{device.name}/labels", json={"add": ["ward"]}))
    b.start(name="targeted", target=["ward"])
    train(b, 1)
    assert b.job("targeted")["state"] == "finished"
    b.start(rounds=2)
    train(b, 1)
    for name in ("earlier", "targeted", "job"):
        a.start(name=name, seed=1)
        ok(a.call("POST", f"/jobs/{name}/pause"))
    own = exchange.tell(a.aggregator, line.dialled)
    asking = {name: offer.model_copy(update={"trains": True}) for name, offer in own.offers.items()}
    offers = ok(line.say(own.model_copy(update={"offers": asking}))).json()["offers"]
    assert list(offers) == ["job"]
    part = f"/peer/jobs/job/models/{offers['job']['models'][0]}/parts/0"
    assert line.call("GET", part).status_code == 404  # Its job is another.
    assert device.call("GET", part).status_code == 403
    assert device.call("POST", "/peer/news", json=own.model_dump()).status_code == 403

    impostor = Line(c, b)
    Line(b, a).swap()
    ok(impostor.say(own))
    assert impostor.name in links(b)
    line.task = "task"
    line.check_in()
    assert "checked in as a device" in line.say(own).json()["detail"]
    with dialling.running(a.aggregator, None, []):
        a.now += 100
        assert "without its --peer token" in links(a)[line.dialled]["trouble"]
    with pytest.raises(EmberError, match="its own"):
        dialling.Dialler(b.aggregator, None, b.token())


@slow
def test_a_caller_that_takes_a_peers_name_and_pin_does_not_get_its_labels(servers):
    a, b = servers(), servers()
    line = Line(a, b)
    for name in (line.dialled, a.devices[0].name):
        ok(a.call("PATCH", f"/devices/{name}/labels", json={"add": ["ward"]}))
    a.start(target=["ward"])
    news, own = line.swap()
    assert list(own.offers) == ["job"]
    with b.aggregator.database.read() as session:
        stranger = ScriptedDevice(a, memberships.default_name(session), None)
    body = {"name": stranger.name, "credential": stranger.credential, "tasks": [], "peer": True}
    ok(a.http.post("/enrolment", json=body | {"join_secret": a.token().secret}))
    assert "offers" not in ok(stranger.call("POST", "/peer/news", json=news.model_dump())).json()
    assert set(links(a)) == {line.dialled, stranger.name}


@slow
def test_under_masks_peers_see_only_sums(servers):
    a, b = servers(devices=0), servers(devices=0)
    line = Line(a, b)
    for server, changes in ((a, (1, 2, 3)), (b, (4, 6, 8))):
        devices, holder = join_masking(server, "x", "y", "z"), join_holder(server)
        server.start(**SECURE)
        for device, change in zip(devices, changes, strict=True):
            ok(device.send(change / 100))
        server.settle()
        link = line.dialled if server is a else line.name
        assert not exchange.tell(server.aggregator, link).offers["job"].models
        holder.answer()
    settle(line)
    assert [server.model()["w"][0] for server in (a, b)] == pytest.approx([0.04] * 2, abs=1e-4)


@long
def test_a_large_model_goes_on_after_restarts_and_is_backed_up_and_deleted(pair, tmp_path):
    a, b, line = pair
    for server, change in ((a, 2), (b, 6)):
        server.start(model={"w": np.zeros(PART_BYTES * 5 // 8, np.float32)}, rounds=2)
        train(server, change)
    line.swap()
    line.swap()
    for server in (a, b):
        addresses = server.aggregator.addresses
        server.restart()
        server.aggregator.addresses = addresses
    assert [part.number for part in exchange.tell(a.aggregator, line.dialled).wants] == [2]
    line.swap()
    assert not backup.back_up(a.urls, tmp_path / "backup").faults
    settle(line)
    assert value(a) == 4 == value(b)

    ok(a.call("POST", "/jobs/job/rollback?round=0"))
    assert not exchange.tell(a.aggregator, line.dialled).offers["job"].models
    train(b, 1)
    ok(b.call("POST", "/jobs/job/rollback?round=1"))  # while it waits for its peer
    assert value(b) == 4
    ok(b.call("POST", "/jobs/job/cancel"))
    b.settle()
    assert not inventory.verify(b.urls).faults
    ok(b.call("DELETE", "/jobs/job"))
    settle(line)
    assert b.blobs() == []


@long
def test_repeating_jobs_with_momentum_mix_in_every_run(pair):
    a, b, line = pair
    for server in (a, b):
        server.devices[0].capabilities = CAPABLE
        server.devices[0].reboot()
        server.start(every="10m", server_optimizer="fedavgm", server_momentum=0.5)
    for expected in (4, 4 + 6):
        train(a, 2)
        train(b, 6)
        settle(line)
        assert value(a) == expected == value(b)
        for server in (a, b):
            server.now += 600
            server.devices[0].check_in()
            server.settle()


@slow
def test_sparse_peers_that_agree_do_not_correct_each_other_again(servers):
    """Their devices are sent one pull towards the peer bit by bit, and it must not be repeated."""
    a, b = servers(devices=0), servers(devices=0)
    line, still = Line(a, b), np.zeros((100, 80), np.float32)
    for server in (a, b):
        sparse.start(server)
    ((_, change),) = sparse.train(a, sparse.noise(1))
    a.wait(peering.PATIENCE_SECONDS + 1, a.devices)
    sparse.train(b, still)
    b.wait(peering.PATIENCE_SECONDS + 1, b.devices)
    for _ in range(3):
        settle(line)
        for server in (a, b):
            sparse.train(server, still)
        settle(line)
    for server in (a, b):
        job, models = job_row(server), server.aggregator.models
        layout, owed = models.layout("job", job.layout_sha256), models.read("job", job.optimizer)
        moved = with_remainder(server.model(), layout, owed)["w"] - sparse.noise(0)
        assert np.linalg.norm(moved - change / 2) < 0.01 * np.linalg.norm(change)
