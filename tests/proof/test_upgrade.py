"""A fleet of release 0.1.0 is cut in mid-round, and upgraded one machine at a time.

A model's bytes depend on the processor, so that release makes them here, to compare with.
"""

import os
from contextlib import ExitStack

import httpx
import pytest

from emberfl_cli.local import LocalAgent, LocalAggregator
from emberfl_shared.tensors import from_safetensors
from tests.support.fleet import events, wait_for
from tests.support.released import released, released_environment
from tests.support.samples import write_samples
from tests.support.servers import new_database
from tests.support.warm import WarmAgent, WarmAggregator

pytestmark = [pytest.mark.slow, pytest.mark.local_stores]

ORDINARY = {"task": "awkward", "rounds": 2, "steps": 20, "devices_per_round": 2}
PLAIN = ORDINARY | {"reproducible": True, "guard": False, "learning_rate": 0.01, "checkpoint": 5}
FANCY = PLAIN | {"compression": "int8", "proximal_mu": 0.1, "server_optimizer": "fedavgm"}


class OldFleet(ExitStack):
    """It is steered over bare HTTP, which is the same for both releases."""

    def __init__(self, folder, *options):
        super().__init__()
        self.folder, self.options = folder, ("--heartbeat", "0.5", *options)
        self.aggregator = LocalAggregator(folder / "aggregator", *self.options)
        self.aggregator.environment |= released_environment()
        self.run(self.aggregator)
        with self.aggregator.client() as client:
            profile = client.profile
        headers = {"authorization": f"Bearer {profile.token}"}
        self.http = self.enter_context(
            httpx.Client(
                base_url=f"{profile.url}/v1",
                headers=headers,
                verify=profile.ssl_context(),
                trust_env=False,
                timeout=120,
                limits=httpx.Limits(max_keepalive_connections=0),
            )
        )

    def run(self, service):
        self.callback(lambda: print(f"--- {service.command[2:]}\n{service.last_words()}"))
        self.callback(service.cut)
        service.start()
        return service

    def call(self, method, path, body=None):
        reply = self.http.request(method, path, json=body)
        assert reply.is_success, reply.text
        return reply

    def join(self, name, **environment):
        agent = LocalAgent(self.folder / name, name, released_environment() | environment)
        write_samples(agent.home / "data", 40, seed=name)
        task = f"{released()}/tests/support/tasks.py:Awkward"
        agent.join(self.call("POST", "/tokens", {}).json()["token"], task, agent.home / "data")
        with (agent.home / "settings.toml").open("a") as settings:
            settings.write(f'\n[tasks.table]\nsource = "table"\ndata = "{agent.home}/table"\n')
        (agent.home / "table").mkdir()
        rows = "".join(f'"{n},5",{"ab"[n % 2]}\n' for n in range(40))
        (agent.home / "table" / "rows.csv").write_text(f"x,label\n{rows}")
        return self.run(agent)

    def upgrade_aggregator(self):
        old = self.aggregator
        old.cut()
        self.aggregator = self.run(WarmAggregator(old.state, *self.options, port=old.port))

    def upgrade(self, agent):
        agent.cut()
        return self.run(WarmAgent(agent.home, agent.name))

    def submit(self, name, settings):
        self.call("POST", "/jobs", {"name": name, **settings})

    def job(self, name):
        return self.call("GET", f"/jobs/{name}").json()

    def finish(self, name):
        wait_for(lambda: events(self.aggregator, "job_finished", job=name), 280)
        return self.job(name)

    def model(self, name, settings=None):
        if settings:
            self.submit(name, settings)
        assert [each["delivered"] for each in self.finish(name)["rounds"]] == [["a", "b"]] * 2
        return self.call("GET", f"/jobs/{name}/model").content

    def versions(self):
        return [device.get("version") for device in self.call("GET", "/devices").json()["items"]]

    def cut_in_mid_round(self, slow, quick):
        """One update of round 2 is in, and the other is part done. The quick agent runs on."""
        self.submit("cut", PLAIN | {"params": {"step_seconds": 0.001}})
        wait_for(lambda: events(slow, "saved", job="cut", round=2, step=5))
        slow.cut()
        wait_for(lambda: events(quick, "delivered", job="cut", round=2))
        assert self.job("cut")["current"]["delivered"] == ["b"]
        assert self.versions() == [None, None]  # So this is the old aggregator.


def same_tensors(*files):
    """The file of a job that has [params] also holds a note of them."""
    one, other = ({n: t.tobytes() for n, t in from_safetensors(f).items()} for f in files)
    return one and one == other


def resumed(agent):
    return [entry["step"] >= 5 for entry in events(agent, "resumed", job="cut", round=2)]


@pytest.mark.timeout(900)
def test_models_keep_their_bytes_through_an_upgrade_and_old_agents_work_on(tmp_path):
    with OldFleet(tmp_path) as fleet:
        a, b = fleet.join("a", TASK_SLOWDOWN="300"), fleet.join("b")
        plain, fancy = fleet.model("plain", PLAIN), fleet.model("fancy", FANCY)
        assert plain != fancy
        fleet.cut_in_mid_round(a, b)

        fleet.upgrade_aggregator()
        a = fleet.upgrade(a)
        assert same_tensors(fleet.model("cut"), plain)
        assert resumed(a) == [True]
        assert fleet.model("mixed", PLAIN) == plain
        assert fleet.model("mixed-fancy", FANCY) == fancy
        assert fleet.versions()[1] == "0.1.0" != fleet.versions()[0]

        fleet.model("ordinary", ORDINARY)
        assert fleet.job("ordinary")["evaluation"]["devices"].keys() == {"a", "b"}

        params = {"classes": ["a", "b"], "label": "label", "numbers": ["x"], "decimal": ","}
        fleet.submit("newer", ORDINARY | {"task": "table", "params": params})
        newer = fleet.finish("newer")
        assert [each["delivered"] for each in newer["rounds"]] == [["a"]] * 2
        assert "emberfl 0.1.0 lacks params.table.decimal" in newer["left_out"]["b"]
        assert not [entry for entry in b.log if entry.get("job") == "newer"]
        assert len(events(b, "up")) == 1 and not events(b, "failed")

        fleet.upgrade(b)
        assert fleet.model("new", PLAIN) == plain
        assert fleet.model("new-fancy", FANCY) == fancy


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.usefixtures("shared_stores")
def test_an_old_postgresql_database_finishes_its_round(tmp_path):
    database = new_database(os.environ["EMBERFL_TEST_POSTGRES"])
    with OldFleet(tmp_path, f"--database={database}") as fleet:
        a, b = fleet.join("a", TASK_SLOWDOWN="300"), fleet.join("b")
        plain = fleet.model("plain", PLAIN)
        fleet.cut_in_mid_round(a, b)

        fleet.upgrade_aggregator()
        a = fleet.upgrade(a)
        assert same_tensors(fleet.model("cut"), plain)
        assert resumed(a) == [True]
        assert not (fleet.aggregator.state / "emberfl.db").exists()
