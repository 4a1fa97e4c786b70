"""Real sites below a real centre, with real agents."""

from functools import partial
from pathlib import Path

import pytest

from emberfl_agent.storage.home import Home
from emberfl_agent.storage.privacy_ledger import PrivacyLedger
from emberfl_aggregator.service.upkeep import inventory
from emberfl_aggregator.store.stores import StoreUrls
from emberfl_shared.errors import EmberError
from emberfl_shared.tensors import to_safetensors
from tests.support import personal
from tests.support.fleet import events, wait_for
from tests.support.signing import write_key
from tests.support.sites import Centre
from tests.system.test_fleet_data import command
from tests.system.test_personal_parts import differing, exported, installed
from tests.system.test_published_code import publish, trusting, write_task

pytestmark = [pytest.mark.slow, pytest.mark.local_stores]

SAMPLES = {"a": 40, "b": 120}


@pytest.fixture
def centre(tmp_path):
    with Centre(tmp_path) as centre:
        yield centre


def test_a_revoked_site_says_so_and_finishes_the_job_with_a_new_token(centre):
    site = centre.site("farm", SAMPLES)
    assert "2 of 2 devices online" in command(centre, "links")
    centre.submit(rounds=3, devices_per_round=1, params={"step_seconds": 0.02})
    wait_for(lambda: events(site.aggregator, "sent_up", round=1))
    centre.client.steer_device("farm", "revoke")
    wait_for(lambda: "revoked" in (site.link().trouble or ""))
    assert "a new token for --upstream" in site.link().trouble
    assert "it is revoked" in command(centre, "fleet")

    site.aggregator.cut()
    arguments = site.aggregator.command
    arguments[arguments.index("--upstream") + 1] = centre.token()
    site.aggregator.start()
    view = centre.finish()
    assert [round_.updates for round_ in view.rounds] == [1] * 3
    assert view.evaluation.device_count == 2 and site.link().reachable

    centre.aggregator.cut()
    centre.aggregator.command += ["--upstream", site.token()]
    with pytest.raises(EmberError, match="close a loop of upstreams"):
        centre.aggregator.start()
    del centre.aggregator.command[-2:]
    centre.aggregator.start()
    assert centre.client.job("job").rounds == view.rounds


@pytest.mark.long
def test_budgets_and_an_owners_demands_hold_through_a_site(centre):
    site = centre.site("farm", {"a": 200, "b": 400})
    strict = site.add("strict", samples=200, start=False)
    with Home(strict.home).settings_path.open("a") as settings:
        settings.write("\n[privacy]\nepsilon = 8\n")
    strict.start()
    centre.await_online("farm", 3)
    centre.submit("plain", devices_per_round=1)
    plain = centre.finish("plain")
    assert plain.evaluation.missing == ["farm/strict"]
    assert not events(strict, "delivered")

    private = {"privacy": {"epsilon": 8}, "batch_size": 32, "learning_rate": 0.5}
    centre.submit(rounds=2, local_rounds=2, steps=15, devices_per_round=1, **private)
    view = centre.finish()
    assert 0.9 * 8 <= view.privacy.epsilon_spent <= 8 and view.privacy.accuracy_noise < 0.1
    assert view.evaluation.metrics.keys() == {"accuracy"} and view.evaluation.device_count == 3
    assert [round_.loss for round_ in view.rounds[:2]] == [None] * 2
    for agent in site.agents:
        assert PrivacyLedger(Home(agent.home).ledger).read().account("job").turns == 4


@pytest.mark.long
def test_local_tensors_a_frozen_base_and_gated_promotions_pass_through(centre):
    site = centre.site("farm", SAMPLES, f"{personal.__file__}:Personal")
    settings = {"task": "personal", "devices_per_round": 1, "rounds": 2, "steps": 10}
    gate = {"name": "pumps", "if_better": "accuracy"}
    centre.submit(promote=gate, local_rounds=2, learning_rate=0.001, **settings)
    assert centre.finish().judged.verdict.ships
    wait_for(lambda: centre.device("farm").models == {"pumps": 2})
    a, b = (installed(site, agent, "pumps", 2) for agent in site.agents)
    assert differing(a, b) == differing(a, exported(centre, "job")) == {"head", "norm"}

    settings |= {"rounds": 3, "steps": 40, "initial_weights": "job:job"}
    centre.submit("next", promote=gate, **settings)
    assert centre.finish("next").judged.verdict.ships
    assert differing(installed(site, site.agents[0], "pumps", 3), a) >= {"head", "body"}
    assert command(centre, "evaluate", "next", "--json")["device_count"] == 2


@pytest.mark.long
def test_statistics_are_pooled_and_a_small_device_withholds_its_own(centre):
    source = Path(__file__).parents[1] / "support/described.py"
    centre.site("farm", {"a": 200, "b": 120, "tiny": 9}, f"{source}:Described")
    data = partial(command, centre, "data", "described")
    found = data("--json")
    assert (found["samples"], found["missing"]) == (320, ["farm/tiny"])
    assert "it is a site" in data("--secure", status=1)
    centre.submit(task="described", statistics=True, devices_per_round=1)
    centre.finish()


@pytest.mark.long
def test_signed_code_reaches_only_the_devices_that_trust_its_key(centre):
    key, own = centre.folder / "key", write_task(centre.folder / "own", 1, fails_from=2)
    site = centre.site("farm")
    trusting(site, "a", own, write_key(key))
    site.add("wary", own)
    centre.await_online("farm", 2)
    centre.submit(rounds=3, steps=3, devices_per_round=1)
    wait_for(lambda: events(site.agents[0], "failed", round=2))
    publish(centre, write_task(centre.folder / "new", 2), key)
    assert centre.finish().rounds[-1].task_version == "2"
    versions = {name: site.device(name).task_codes["tiny"].version for name in ("a", "wary")}
    assert versions == {"a": "2", "wary": "1"}


@pytest.mark.long
def test_a_sparse_uplink_is_small_and_exact_through_a_kill(centre):
    site = centre.site("farm", SAMPLES)
    settings = {"rounds": 4, "devices_per_round": 1, "compression": "sparse", "reproducible": True}
    settings["params"] = {"hidden": 4000}
    centre.submit("calm", **settings)
    calm, size = centre.finish("calm"), sum(t.nbytes for t in exported(centre, "calm").values())
    assert max(max(r.bytes_up, r.bytes_down) for r in calm.rounds[1:4]) < size / 30
    centre.submit(**settings)
    wait_for(lambda: events(site.aggregator, "round_closed", job="job", round=2))
    site.aggregator.cut()
    site.aggregator.start()
    assert [r.model_sha256 for r in centre.finish().rounds] == [r.model_sha256 for r in calm.rounds]


@pytest.mark.long
def test_a_base_that_devices_cannot_build_comes_through_the_site(centre):
    site = centre.site("farm", SAMPLES, "FrozenBackbone")
    settings = {"task": "frozen-backbone", "devices_per_round": 1, "steps": 3}
    centre.submit("seeded", **settings)
    centre.finish("seeded")
    weights = dict(exported(centre, "seeded"))
    weights["backbone.0.weight"] = 2 * weights["backbone.0.weight"]
    (path := centre.folder / "pretrained.safetensors").write_bytes(to_safetensors(weights))
    centre.submit(rounds=2, initial_weights=str(path), **settings)
    assert centre.finish().evaluation.device_count == 2
    late = site.add("late", "FrozenBackbone")
    centre.client.promote("job")
    for agent in (site.agents[0], late):
        assert differing(installed(site, agent, "job", 2), weights) == {"head"}
    assert not inventory.verify(StoreUrls(site.aggregator.state)).faults
