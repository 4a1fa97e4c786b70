"""`compression = "sparse"` on the aggregator: chains of differences, and both remainders."""

import hashlib

import numpy as np
import pytest

from emberfl_agent.daemon.capabilities import CAN
from emberfl_aggregator.decisions.advice import Recent, advice
from emberfl_aggregator.service.upkeep import backup, inventory
from emberfl_aggregator.store.differences import differences_folder
from emberfl_aggregator.store.stores import StoreUrls
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.tensors import to_safetensors
from emberfl_shared.updates.downloads import unpacked
from emberfl_shared.updates.pipeline import UpdatePipeline
from emberfl_shared.wire.capabilities import Capabilities
from emberfl_shared.wire.job_updates import JobUpdates
from emberfl_shared.wire.layout import TensorSpec
from tests.support.scripted import Scripted, ok

pytestmark = pytest.mark.slow


def noise(seed, shape=(100, 80)):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def start(server, names="a", shape=(100, 80), **settings):
    for device in server.join(*names):
        device.capabilities = Capabilities(version="0.4.0", can=CAN)
        device.check_in()
    server.start({"w": noise(0, shape)}, **{"compression": "sparse", "rounds": 20} | settings)
    return server.devices


def deliver(device, change):
    """Returns the assignment's id, and the change as it arrives."""
    assignment = device.assignment()
    base = device.base(assignment)
    layout = {"w": TensorSpec(dtype="float32", shape=change.shape, role="parameter")}
    pipeline = UpdatePipeline(assignment.recipe, layout, base)
    content = b"".join(pipeline.encode({"w": base["w"] + change}, {})[0])
    ok(device.put(assignment, "result", sha256=device.upload(assignment, content), samples=1))
    return assignment.id, dict(pipeline.decode([content]))["w"] - base["w"]


def train(server, *changes):
    sent = [deliver(device, change) for device, change in zip(server.devices, changes, strict=True)]
    server.settle()
    return sent


def hash_of(model):
    return hashlib.sha256(to_safetensors(model)).hexdigest()


def fetch(device, held):
    """The bytes that take it from that model to its assignment's, or None if it is refused."""
    assignment = device.assignment()
    path = f"/assignments/{assignment.id}/models/{assignment.model}"
    reply = device.call("GET", path, params={"base": hash_of(held)})
    if reply.status_code == 404:
        return None
    assert hash_of(unpacked([ok(reply).content], held)) == assignment.model
    return len(reply.content)


def differences(server):
    return server.aggregator.blobs.children(differences_folder("job"))


def test_a_device_catches_up_by_a_chain_that_outlasts_the_models_and_the_job_frees_it(server):
    (device,), models = start(server, rounds=7, keep_models=2), []
    for seed in range(1, 7):
        models.append(server.model())
        train(server, noise(seed))
    server.restart()
    assert fetch(device, models[-1]) < 32_000 / 40 < fetch(device, models[0]) < 6 * 32_000 / 40
    assert hash_of(server.model()) == device.assignment().model
    train(server, noise(7))
    assert server.job()["state"] == "finished"
    assert len([key for key in server.blobs() if "/layouts/" not in key]) == 2


def test_a_chain_ends_where_the_whole_model_is_smaller(server):
    (device,), models = start(server, shape=(200,), keep_models=2), []
    for seed in range(1, 9):
        models.append(server.model())
        train(server, noise(seed, (200,)))
    sizes = [fetch(device, model) for model in models]
    assert sizes[0] is None and 0 < max(filter(None, sizes)) < 800
    assert len(differences(server)) < 8


@pytest.mark.parametrize("is_cut_short", [False, True])
def test_a_damaged_difference_goes_and_the_others_stay(server, is_cut_short):
    (device,), models = start(server, keep_models=2), []
    for seed in range(1, 4):
        models.append(server.model())
        train(server, noise(seed))
    (first,) = (name for name in differences(server) if f"from-{hash_of(models[0])}" in name)
    blobs, key = server.aggregator.blobs, f"{differences_folder('job')}/{first}"
    blobs.put(key, bytes(blobs.size(key) - is_cut_short))
    if not is_cut_short:  # Otherwise no download would end, and so no device would complain.
        server.aggregator.models.drop_packed("job")
    assert fetch(device, models[0]) is None and fetch(device, models[1])


@pytest.mark.parametrize("settings", [{}, {"server_optimizer": "fedavgm", "server_momentum": 0.5}])
def test_what_the_model_lacks_arrives_later_through_restarts(server, settings):
    start(server, "abc", (30, 30), **settings)
    first, nothing = server.model()["w"], np.zeros((30, 30), np.float32)
    mean = np.mean([sent for _, sent in train(server, *(noise(n, (30, 30)) for n in (1, 2, 3)))], 0)
    lacking = np.linalg.norm(server.model()["w"] - first - mean)
    with server.aggregator.database.read() as session:
        assert sum("the model" in item.title for item in inventory.items(session)) == 3
    for _ in range(3):
        server.restart()
        train(server, nothing, nothing, nothing)
    gain = sum(settings.get("server_momentum", 0) ** age for age in range(4))
    assert np.linalg.norm(server.model()["w"] - first - gain * mean) < gain * lacking * 0.7


def test_a_rollback_leaves_nothing_of_the_rounds_that_it_drops(server):
    (device, _), first = start(server, "ab"), server.model()
    (kept, _), _ = train(server, noise(1), noise(2))
    good = server.model()
    train(server, noise(3), noise(4))
    dropped = server.model()
    ok(server.call("POST", "/jobs/job/rollback", params={"round": 1}))
    assert fetch(device, first) and fetch(device, dropped)
    assert accepted(device) == kept
    train(server, 0 * noise(1), 0 * noise(1))
    assert hash_of(server.model()) == hash_of(good)


def accepted(device):
    return JobUpdates(
        **ok(device.call("GET", "/jobs/job/updates")).json()
    ).start.accepted.assignment


def test_the_remainder_of_an_update_that_the_guard_leaves_out_is_dropped(server):
    a, b, _ = start(server, "abc")
    (sound, _), *_ = train(server, *(noise(seed) / 100 for seed in (1, 2, 3)))
    _, (later, _), _ = train(server, noise(4) * 1e6, noise(5) / 100, noise(6) / 100)
    assert (accepted(a), accepted(b)) == (sound, later)
    assert np.abs(server.model()["w"]).max() < 10


def test_a_late_update_counts_once_against_its_own_model_and_its_remainder_follows(server):
    slow, fast = start(server, "ab", (30, 30), quorum=1, late_rounds=1)
    nothing, change = np.zeros((30, 30), np.float32), noise(1, (30, 1)) @ noise(2, (1, 30))
    _, missed = deliver(fast, noise(3, (30, 1)) @ noise(4, (1, 30)))
    server.wait(101, alive=server.devices)
    before = server.model()["w"]
    late, arrived = deliver(slow, change)
    assert slow.assignment() is None  # New work would begin from the remainder before that one.
    deliver(fast, nothing)
    server.settle()
    assert (slow.assignment().round, accepted(slow)) == (3, late)
    both = np.stack([arrived.ravel(), missed.ravel()], axis=1)
    shares = np.linalg.lstsq(both, (server.model()["w"] - before).ravel())[0]
    assert shares == pytest.approx([2**-0.5 / (1 + 2**-0.5), 0], abs=0.05)


def test_work_that_is_refused_or_too_late_leaves_the_remainder_as_it_was(server):
    slow, fast = start(server, "ab", quorum=1, late_rounds=0)
    (sound, _), _ = train(server, noise(1), noise(2))
    with pytest.raises(AssertionError, match="NaN"):
        deliver(slow, noise(3) * np.nan)
    for seed in (4, 5):
        deliver(fast, noise(seed))
        server.wait(101, alive=server.devices)
        assert accepted(slow) == sound


@pytest.mark.local_stores
def test_a_backup_holds_the_remainder_and_devices_do_without_the_chain(server, tmp_path):
    (device,), first = start(server), server.model()
    ((kept, _),) = train(server, noise(1))
    assert not backup.back_up(server.urls, tmp_path / "backup").faults
    train(server, 0 * noise(1))
    ahead = server.model()
    backup.restore(tmp_path / "backup", StoreUrls(tmp_path / "restored"))
    device.server = restored = Scripted(tmp_path / "restored")
    restored.devices = [device]
    assert accepted(device) == kept
    assert fetch(device, ahead) is None and fetch(device, first) > 32_000 / 40
    assert hash_of(restored.model()) != hash_of(ahead)
    train(restored, 0 * noise(1))
    assert hash_of(restored.model()) == hash_of(ahead)


def test_a_median_gets_whole_updates_and_still_sends_its_model_sparsely(server):
    (device, *_), first = start(server, "abc", averaging="median"), server.model()
    (_, arrived), *_ = train(server, noise(1), noise(2), noise(3))
    assert np.abs(arrived - noise(1)).max() < 0.02
    assert fetch(device, first) < 32_000 / 40


def test_older_agents_get_no_such_work_and_masks_refuse_it(server):
    (old,) = server.join("old")
    refusal = server.submit(compression="sparse", privacy={"secure_aggregation": True})
    assert "which secure_aggregation hides" in refusal.text
    assert "lacks compression.sparse" in server.submit(compression="sparse").text
    start(server, "a", devices_per_round=2)
    assert old.assignment() is None


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"privacy": {"epsilon": 3}}, "noise"), ({"server_optimizer": "fedavgm"}, "server_momentum")],
)
def test_settings_that_it_would_spoil_refuse_it_and_are_advised_int8(settings, cause):
    job = {"name": "job", "task": "tiny"} | settings
    with pytest.raises(ValueError, match=cause):
        JobSpec(**job, compression="sparse")
    slow_link = Recent(5, 0, 5, 0, 0, 600, typical_work=10, typical_sending=100, fleet_size=100)
    assert '"int8"' in advice(JobSpec(**job), slow_link)[0]
    assert '"sparse"' in advice(JobSpec(name="job", task="tiny"), slow_link)[0]
