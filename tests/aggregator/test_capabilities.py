"""A job goes only to agents that can do all that it asks, and says what the others need."""

from typing import get_args

import pytest

from emberfl_agent.daemon.capabilities import CAN
from emberfl_agent.tasks.params import BY_TASK
from emberfl_aggregator.decisions.needs import needs_of
from emberfl_cli.render import devices as device_lines
from emberfl_cli.render import jobs as job_lines
from emberfl_shared.fields import Compression
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.views import DeviceView, JobView
from emberfl_shared.wire.capabilities import EXTRA_DP, FIRST_RELEASE, LASTING_STORAGE, Capabilities
from emberfl_shared.wire.protocol import AssignmentKind, Recipe
from tests.support.scripted import ScriptedDevice, ok, weights

CURRENT = Capabilities(version="0.2.0", can=CAN)
NO_TORCH = Capabilities(version="0.2.0", can=CAN, missing_extras={"table": ["train"]})
DECIMAL = {"task": "table", "params": {"decimal": ","}}
UPGRADE = "it needs an upgrade, as emberfl 0.1.0 lacks params.table.decimal"

# What 0.1.0 reads. These lists never grow.
OLD_RECIPE = "task params seed steps batch_size learning_rate compression proximal_mu"
OLD_PARAMS = {
    "table": "label numbers categories words hidden",
    "images": "other_share cache_megabytes model size head_only",
    "speech": "other_share cache_megabytes seconds width speaker",
}
# For each later key of the recipe, the settings of a job that uses it.
LATER_RECIPE = {
    "privacy": {"privacy": {"epsilon": 3}},
    "dense_updates": {"compression": "sparse", "averaging": "median"},
    **{key: {key: 2} for key in ("epochs", "accumulate", "max_grad_norm")},
}


def beyond_the_first_release(**settings):
    needs = needs_of(JobSpec(**{"name": "job", "task": "task"} | settings))
    assert needs <= {*CAN, EXTRA_DP, LASTING_STORAGE}
    return needs - set(FIRST_RELEASE.can)


def fleet_of(server, *capabilities):
    devices = server.join(*"abc"[: len(capabilities)], task="table")
    for device, told in zip(devices, capabilities, strict=True):
        install(device, told)
    return devices


def install(device, capabilities):
    device.capabilities = capabilities
    return device.reboot()


def test_each_key_of_the_recipe_is_known_to_the_first_release_or_is_needed():
    always_done = {"reproducible"}  # 0.1.0 trains in no other way.
    assert Recipe.model_fields.keys() == {*OLD_RECIPE.split(), *always_done, *LATER_RECIPE}
    for key, settings in LATER_RECIPE.items():
        assert f"recipe.{key}" in beyond_the_first_release(**settings)


def test_a_key_that_the_recipe_gains_is_needed_once_it_is_set(monkeypatch):
    class Later(Recipe):
        noise: float = 0

    spec = JobSpec(name="job", task="task")
    plain = spec.recipe().model_dump()
    for noise in (0, 1):
        monkeypatch.setattr(JobSpec, "recipe", lambda _, noise=noise: Later(**plain, noise=noise))
        assert ("recipe.noise" in needs_of(spec)) == bool(noise)


@pytest.mark.parametrize("task", BY_TASK)
def test_each_param_of_a_built_in_task_is_known_to_the_first_release_or_is_needed(task):
    params, old = BY_TASK[task], OLD_PARAMS[task]
    later = params.model_fields.keys() - {"classes", "other", "validation", *old.split()}
    needs = beyond_the_first_release(task=task, params=dict.fromkeys(params.model_fields, 1))
    assert needs == {f"params.{task}.{key}" for key in later}


def test_this_agent_can_do_each_kind_and_compression():
    assert {f"kind.{kind}" for kind in get_args(AssignmentKind)} <= set(CAN)
    assert {f"compression.{name}" for name in get_args(Compression)} <= set(CAN)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"reproducible": True},
        {"compression": "int8", "proximal_mu": 0.1, "task_version": "2"},
        {"params": {"decimal": 3, "levels": 4}},  # of a task of one's own
    ],
)
def test_an_ordinary_job_needs_no_upgrade(settings):
    assert not beyond_the_first_release(**settings)


@pytest.mark.parametrize(
    ("odd", "why"),
    [
        (None, UPGRADE),
        (NO_TORCH, "it needs the extra 'train'"),
        (
            Capabilities(version="9", can=[name for name in CAN if name != "kind.train"]),
            "it needs an upgrade, as emberfl 9 lacks kind.train",
        ),
    ],
)
def test_a_job_goes_on_without_a_device_that_falls_short_and_names_it(server, odd, why):
    a, b, c = fleet_of(server, CURRENT, odd, CURRENT)
    server.start(**DECIMAL)
    job = server.job()
    assert job["current"]["working"] == ["a", "c"]
    assert (job["unable"], job["unable_count"]) == ({"b": why}, 1)
    assert f"b: {why}" in "".join(job_lines.detail(JobView(**job)))
    assert b.assignment() is None
    for device in (a, c):
        ok(device.deliver(weights(1)))
    server.settle()
    job = server.job()
    assert (job["state"], job["left_out"], job["unable"]) == ("finished", {"b": why}, {})


def test_a_job_that_nobody_can_do_is_refused_with_what_each_needs(server):
    fleet_of(server, None, NO_TORCH)
    detail = server.submit(**DECIMAL).json()["detail"]
    assert detail == f"no device can do this job: a ({UPGRADE}), b (it needs the extra 'train')"


def test_a_reproducible_job_draws_only_from_able_devices(server):
    fleet_of(server, CURRENT, None, CURRENT)
    assert "devices_per_round is 3" in server.submit(**DECIMAL, reproducible=True).json()["detail"]
    server.start(**DECIMAL, reproducible=True, devices_per_round=2)
    assert server.job()["current"]["working"] == ["a", "c"]


def test_a_reproducible_job_waits_for_a_device_that_is_unable_for_a_while(server):
    a, b = fleet_of(server, CURRENT, CURRENT)
    server.start(**DECIMAL, reproducible=True)
    ok(a.deliver(weights(1)))
    install(b, NO_TORCH)
    server.settle()
    assert "it cannot use b" in server.job()["reason"]
    install(b, CURRENT)
    server.wait(8, [a, b])
    ok(b.deliver(weights(3)))
    server.settle()
    assert server.model()["w"][0] == 2


def test_a_job_that_loses_its_last_able_device_says_why_and_goes_on_once_it_is_back(server):
    (device,) = fleet_of(server, CURRENT)
    server.start(**DECIMAL)
    install(device, NO_TORCH)
    job = server.job()
    assert job["stalled"] and "it cannot use a (it needs the extra 'train')" in job["reason"]
    assert "other code" not in job["reason"]
    install(device, CURRENT)
    server.wait(8, [device])
    assert device.assignment().attempt == 2


def test_the_fleet_shows_versions_and_missing_extras(server):
    fleet_of(server, CURRENT, None, NO_TORCH)
    ok(ScriptedDevice(server, "d", "table").enrol(server.token().secret))
    fleet = server.fleet()
    assert [device["version"] for device in fleet.values()] == ["0.2.0", "0.1.0", "0.2.0", None]
    assert [fleet[name]["trouble"] for name in "bc"] == [None, "table needs the extra 'train'"]
    assert "0.1.0" in device_lines.listing([DeviceView(**fleet["b"])])[1]
    found = ok(server.call("GET", "/devices", params={"search": "0.1.0"})).json()["items"]
    assert [device["name"] for device in found] == ["b"]


def test_a_downgrade_takes_the_work_away_and_an_upgrade_brings_it_back(server):
    a, b = fleet_of(server, CURRENT, CURRENT)
    server.start(**DECIMAL, rounds=2, quorum=1)
    work = b.assignment()
    orders = install(b, None)
    assert (orders.assignment, orders.keep) == (None, [])
    assert b.put(work, "result", samples=1).status_code == 410
    current = server.job()["current"]
    assert (current["problems"], current["working"]) == ({"b": UPGRADE}, ["a"])
    install(b, CURRENT)
    ok(a.deliver(weights(1)))
    server.settle()
    assert b.assignment().round == 2
    assert server.fleet()["b"]["trouble"] is None
    told = [event["message"] for event in ok(server.call("GET", "/events")).json()]
    assert "b went from emberfl 0.2.0 to 0.1.0" in told


def test_a_downgrade_leaves_ordinary_work_in_place(server):
    (device,) = fleet_of(server, CURRENT)
    server.start(task="table")
    work = device.assignment()
    assert install(device, None).assignment.id == work.id


def test_a_device_that_has_never_run_is_asked_but_gets_no_work_that_it_cannot_do(server):
    (able,) = fleet_of(server, CURRENT)
    ok(server.submit(devices_per_round="100%", **DECIMAL))
    late = ScriptedDevice(server, "b", "table")
    ok(late.enrol(server.token().secret))
    ok(able.initialize(weights(), {}))
    server.settle()
    assert server.job()["current"]["working"] == ["a", "b"]
    assert late.assignment() is None
    assert able.assignment().kind == "train"
    assert server.job()["unable"] == {"b": UPGRADE}


def test_a_digest_alone_is_enough_until_the_aggregator_has_lost_what_it_stands_for(server):
    (device,) = fleet_of(server, NO_TORCH)
    assert not device.check_in(capabilities=None).send_capabilities
    assert server.fleet()["a"]["missing_extras"] == {"table": ["train"]}
    device.capabilities = CURRENT  # as the backup that is now in use never heard
    assert device.check_in(capabilities=None, wait_seconds=1000).send_capabilities
    assert device.check_in(capabilities=None).send_capabilities  # The reply was lost.
    assert not device.check_in().send_capabilities
    assert (server.fleet()["a"]["version"], server.fleet()["a"]["trouble"]) == ("0.2.0", None)


def test_kinds_and_keys_of_a_newer_agent_are_heard(server):
    (a,) = fleet_of(server, CURRENT)
    server.start(task="table", rounds=2)
    a.telemetry = {"processor": "npu", "humidity": 3}
    work, news = a.assignment(), {"shelf": {"error": "flooded"}, "weather": {"rain": True}}
    a.check_in(pause="lunch", **news)
    shown = server.fleet()["a"]
    assert (shown["state"], shown["trains_on"], shown["warnings"]) == ("paused", "npu", {})
    assert "'lunch'" in shown["trouble"] and "'flooded'" in shown["trouble"]
    a.check_in(error="bored", progress={"assignment": work.id})
    assert "'bored'" in server.job()["reason"]

    scores = {"samples": 20, "metrics": {}, "withheld": {"f1": "secret"}}
    ok(a.deliver(weights(1), evaluation=scores, concerns={"data": {"causes": ["moths"]}}))
    server.settle()
    assert "'secret'" in server.job()["evaluation"]["withheld"]["f1"]
    assert "'moths'" in server.fleet()["a"]["trouble"]
    ok(a.put(a.assignment(), "failure", error="over_budget"))
    assert "'over_budget', which only a newer emberfl" in server.job()["reason"]
