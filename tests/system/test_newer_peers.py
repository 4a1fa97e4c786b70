"""What a newer aggregator says never stops an agent or the command, and is blamed on no proxy."""

import json
import sys

import pytest

from emberfl_agent.daemon import capabilities
from emberfl_agent.daemon.net.newer_orders import ReceivedOrders
from emberfl_cli.render import devices, jobs, rounds
from emberfl_shared import views
from emberfl_shared.wire import protocol
from tests.support.fleet import Fleet, events, wait_for
from tests.support.proxies import Proxy, Relay
from tests.support.scripted import Scripted, ok


@pytest.fixture
def server(tmp_path):
    scripted = Scripted(tmp_path / "state")
    scripted.join("a")
    scripted.start()
    yield scripted
    scripted.aggregator.database.close()


def closed_lists(model):
    """The models in it that have a list of kinds, and refuse any other."""

    def is_closed(node):
        if not isinstance(node, dict | list):
            return False
        if isinstance(node, list):
            return not any("pattern" in str(each) for each in node) and any(map(is_closed, node))
        return "enum" in node or any(map(is_closed, node.values()))

    schema = model.model_json_schema()
    parts = schema.pop("$defs", {}) | {model.__name__: schema}
    return {name for name, part in parts.items() if is_closed(part)}


def test_each_list_of_kinds_in_a_view_or_an_agents_message_may_grow():
    shown = [views.JobView, views.RoundDetail, views.DeviceDetail, views.FleetSummary]
    told = [protocol.CheckIn, protocol.CheckpointNote, protocol.Result, protocol.Failure]
    closed = set().union(*map(closed_lists, (*shown, views.TokenView, *told)))
    # A view takes a newer spec as a whole, and a layout must be understood to be averaged.
    assert closed == {"JobSpec", "Promote", "TensorSpec"}


def test_the_command_shows_the_views_of_a_newer_aggregator(server):
    job, round_, device = (
        ok(server.call("GET", path)).json()
        for path in ("/jobs/job", "/jobs/job/rounds/1", "/devices/a")
    )
    job |= {"state": "dozing", "status": "dozing", "weather": {}}
    job["spec"] |= {"compression": "tiny", "tide": "low"}
    read = views.JobView.model_validate_json(json.dumps(job))
    assert "dozing" in "".join(jobs.detail(read))
    assert json.loads(read.model_dump_json())["spec"]["compression"] == "tiny"

    round_ |= {"kind": "unmask", "state": "sealed"}
    round_["timeline"]["lanes"][0]["marks"] = [{"kind": "masked", "at": 0}]
    assert "(unmask)" in "".join(rounds.detail(views.RoundDetail(**round_)))
    device["state"] = "holding_keys"
    assert "holding keys" in "".join(devices.detail(views.DeviceDetail(**device)))


@pytest.mark.parametrize(
    ("change", "recipe_change", "is_declined"),
    [
        ({"colour": "red"}, {}, False),
        ({"kind": "dance"}, {}, True),
        ({}, {"compression": "tiny"}, True),
        ({}, {"noise": 1.1}, True),
        ({"plan": "later"}, {}, True),
    ],
)
def test_only_work_that_is_understood_is_taken(server, change, recipe_change, is_declined):
    orders = server.devices[0].check_in().model_dump(mode="json", exclude_defaults=True)
    work = orders["assignment"]
    work["recipe"] |= recipe_change
    known = {"job": "job", "round": 1, "sha256": "0" * 64, "size": 1}
    orders |= {"assignment": work | change, "promotions": [{"patch": 1}, known], "tide": "low"}
    read = ReceivedOrders.model_validate_json(json.dumps(orders))
    assert (read.assignment is None, read.unknown_work == work["id"]) == (is_declined, is_declined)
    assert (read.keep, read.promotions) == ([work["id"]], [protocol.Promotion(**known)])


@pytest.mark.parametrize(
    ("source", "missing"),
    [
        ("table", []),
        ("images", ["images"]),
        ("emberfl_agent.tasks.images:Images", ["images"]),
        ("images:Mine", []),
    ],
)
def test_missing_extras_are_found_for_built_in_tasks(monkeypatch, source, missing):
    monkeypatch.setitem(sys.modules, "PIL", None)
    assert capabilities.missing_extras(source) == missing
    monkeypatch.setitem(sys.modules, "torch", None)
    assert capabilities.missing_extras(source) == ["train", *missing]


@pytest.mark.slow
def test_an_agent_says_once_what_it_can_do_and_works_on_under_a_newer_aggregator(tmp_path):
    told, garbled = [], []

    def rewrite(path, asked, reply):
        if not path.endswith("check-in"):
            return reply
        told.append("capabilities" in json.loads(asked))
        orders = json.loads(reply) | {"tide": "low"}
        if not garbled:
            garbled.append(orders.pop("keep"))
        if (work := orders["assignment"]) and work["job"] == "newer":
            work["recipe"]["noise"] = 1.1
        return json.dumps(orders).encode()

    with Relay() as relay, Fleet(tmp_path, "--advertise", relay.url) as fleet:
        relay.target = fleet.aggregator.port
        agent = fleet.add("pi", start=False)
        with Proxy(fleet.aggregator) as proxy:
            proxy.rewrite, relay.target = rewrite, proxy.port
            agent.start()
            fleet.submit("newer")
            wait_for(lambda: "upgrade the agent" in fleet.client.job("newer").reason)
            fleet.submit(final_evaluation=False, params={"step_seconds": 0.15})
            wait_for(lambda: events(agent, "started"))
            # Now it is the aggregator that does not understand.
            proxy.meddle = lambda _, path: "422" if path.endswith("check-in") else None
            wait_for(lambda: events(agent, "barred"))
            assert fleet.finish().rounds[0].delivered == ["pi"]
    said = "\n".join(entry["message"] for entry in agent.log)
    assert "not understood (keep: Field required)" in said and "proxy" not in said
    assert events(agent, "declined") and not events(agent, "started", job="newer")
    assert told[:2] == [True, True] and not told[-1]  # The first reply was of no use.
