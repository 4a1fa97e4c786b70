"""Published code is offered to those that trust its key, and jobs take it up."""

import pytest

from emberfl_aggregator.service.models import model_files
from emberfl_aggregator.service.upkeep import backup, inventory
from emberfl_aggregator.store.stores import StoreUrls
from emberfl_shared.wire.capabilities import FIRST_RELEASE
from emberfl_shared.wire.publications import TRUSTS, key_id
from tests.support.scripted import ok, weights
from tests.support.signing import OWNER, STRANGER, public, request, signed

OLD = {"version": "1", "digest": "code-1"}
TRUSTING = FIRST_RELEASE.model_copy(
    update={"can": [*FIRST_RELEASE.can, TRUSTS + key_id(public(OWNER))]}
)


def fleet(server, names="abc"):
    for device in (devices := server.join(*names)):
        device.code, device.capabilities = OLD, TRUSTING
        device.check_in()
    return devices


def publish(server, version, digest=None, **options):
    body = request(*signed(version, **options), digest=digest)
    return server.call("POST", "/publications", json=body)


def published(server):
    return ok(server.call("GET", "/publications")).json()[-1]


def take(device, **verdict):
    """As an agent does after a trial. Returns the version."""
    offer = device.check_in().code
    version = offer.publication.version
    if "error" not in verdict and version != device.code["version"]:
        kept = [*device.code.get("kept", ()), device.code["digest"]]
        device.code = {"version": version, "digest": f"code-{version}", "kept": kept}
    body = {"task": "task", "version": version, "trial": offer.trial, "fits": True} | verdict
    ok(device.call("PUT", "/trial", json=body))
    device.check_in()
    return version


def train(server, devices):
    for device in devices:
        ok(device.deliver(weights(1)))
    server.settle()


def test_a_job_adopts_at_a_rounds_start_once_a_quorum_has_the_code(server):
    a, b, c = fleet(server)
    server.start(rounds=4)
    assert publish(server, "2").status_code == 201
    take(a)
    train(server, (a, b, c))
    assert a.assignment().task_version == "1"
    assert "waits for 2 of its devices" in server.job()["advice"][0]
    assert not a.check_in().spent_codes

    take(b)
    assert b.assignment().task_version == "1"
    train(server, (a, b, c))
    assert (a.assignment().task_version, a.assignment().task_digest) == ("2", "code-2")
    assert a.check_in().spent_codes == {"task": ["code-1"]}
    assert c.assignment() is None
    take(c)
    server.settle()
    train(server, (a, b, c))
    assert [round_["task_version"] for round_ in server.job()["rounds"]] == ["1", "1", "2"]
    assert (published(server)["held"], a.check_in().code) == (3, None)


@pytest.mark.slow
def test_late_work_keeps_the_code_of_its_round(server):
    a, b, late = fleet(server)
    server.start(rounds=4, close_at=2)
    ok(late.checkpoint(in_hand := late.assignment(), 5, b"saved"))
    ok(publish(server, "2"))
    for device in server.devices:
        take(device)
    train(server, (a, b))
    orders = late.check_in()
    assert (orders.assignment.id, orders.assignment.task_digest) == (in_hand.id, "code-1")
    assert (a.assignment().task_version, orders.spent_codes) == ("2", {})
    ok(late.deliver(weights(1)))
    assert late.check_in().spent_codes == {"task": ["code-1"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "verdict", "why"),
    [
        ({}, {"fits": False}, "other tensors"),
        ({}, {"error": "task_error"}, "now 0"),
        ({"task_version": "1"}, {}, "its task_version holds it"),
    ],
)
def test_a_job_that_cannot_adopt_goes_on_with_its_code(server, settings, verdict, why):
    devices = fleet(server)
    server.start(rounds=3, **settings)
    ok(publish(server, "2"))
    for device in devices:
        take(device, **verdict)
    train(server, devices)
    for orders in (device.check_in() for device in devices):
        assert (orders.assignment.task_version, orders.spent_codes, orders.code) == ("1", {}, None)
    assert why in published(server)["jobs"]["job"]


@pytest.mark.slow
@pytest.mark.parametrize("error", ["task_error", "diverged"])
def test_a_job_that_has_stalled_or_failed_on_the_bug_goes_on(server, error):
    devices = fleet(server, "ab")
    server.start(rounds=2)
    train(server, devices)
    for _ in range(4):
        for device in devices:
            if work := device.assignment():
                ok(device.put(work, "failure", error=error))
        server.wait(20, devices)
    assert (server.job()["state"] == "failed") == (error == "diverged")
    ok(publish(server, "2"))
    for device in devices:
        take(device)
    ok(server.call("POST", "/jobs/job/resume"))
    server.settle()
    train(server, devices)
    assert [round_["task_version"] for round_ in server.job()["rounds"]] == ["1", "2"]


@pytest.mark.slow
def test_a_refusal_is_shown_and_tried_again_after_a_restart_or_a_repeat(server):
    (device,) = fleet(server, "a")
    ok(publish(server, "2"))
    for again in (device.reboot, lambda: ok(publish(server, "2"))):
        take(device, error="missing_package")
        assert "package that the task needs" in server.fleet()["a"]["trouble"]
        assert (published(server)["refused"], device.check_in().code) == (1, None)
        again()
    take(device)
    assert server.fleet()["a"]["trouble"] is None


def test_no_code_reaches_a_device_that_does_not_trust_its_key(server):
    trusting, wary = fleet(server, "ab")
    wary.capabilities = FIRST_RELEASE
    ok(publish(server, "9", key=STRANGER))
    assert trusting.check_in().code is None
    sha256 = ok(publish(server, "2")).json()["sha256"]
    assert wary.check_in().code is None
    assert wary.call("GET", f"/publications/{sha256}").status_code == 404
    assert ok(trusting.call("GET", f"/publications/{sha256}")).content == signed("2")[1]


@pytest.mark.slow
def test_versions_only_rise_and_what_was_not_signed_is_refused(server):
    fleet(server, "a")
    assert "a has other code as version 1" in publish(server, "1", digest="fixed").text
    assert "higher version" in publish(server, "0.9").text
    ok(publish(server, "10"))
    assert publish(server, "10").status_code == 200
    for refused in (publish(server, "9"), publish(server, "10", files={"task.py": b"other"})):
        assert "version 10 of task is published" in refused.text
    publication, packed = signed("11")
    for body, why in (
        (request(publication, packed + b"x"), "not the one that was signed"),
        (request(publication.model_copy(update={"version": "12"}), packed), "signature"),
        (request(*signed("11", packed=b"no zip")), "damaged"),
    ):
        assert why in server.call("POST", "/publications", json=body).json()["detail"]


@pytest.mark.slow
def test_old_versions_are_freed_and_the_rest_are_backed_up(server, tmp_path, monkeypatch):
    monkeypatch.setattr(model_files, "INBOX_SECONDS", -1)
    first, newcomer = fleet(server, "ab")
    ok(publish(server, "2"))
    take(first)
    newcomer.code = first.code
    newcomer.check_in()
    server.start(rounds=3)
    for version in ("3", "4"):
        ok(publish(server, version))
    server.settle()
    hashes = {version: signed(version)[0].sha256 for version in "234"}
    assert set(server.aggregator.blobs.children("tasks")) == {hashes["2"], hashes["4"]}
    newcomer.code = OLD
    assert [take(newcomer), take(newcomer)] == ["2", "4"]

    assert not backup.back_up(server.urls, tmp_path / "copy").faults
    assert not inventory.verify(StoreUrls(tmp_path / "copy")).faults
    server.aggregator.blobs.put(f"tasks/{hashes['4']}", b"damaged")
    assert inventory.verify(server.urls).faults == [
        "version 4 of the task task is missing or damaged"
    ]
    ok(publish(server, "4"))
    ok(server.call("POST", "/jobs/job/cancel"))
    server.settle()
    assert set(server.aggregator.blobs.children("tasks")) == {hashes["4"]}
    assert not inventory.verify(server.urls).faults
