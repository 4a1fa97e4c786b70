"""Times the operator's features through the API, the command and the dashboard.

python -m benchmarks.features

The fleet, its links and the job's past are invented. Scripted devices give the statistics, the
scores and a round of a sparse job.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import click
import numpy as np
from sqlmodel import Session, select, update

from benchmarks.cli import measure
from benchmarks.dashboard import browser_of
from emberfl_agent.daemon.capabilities import CAN
from emberfl_aggregator.service import queries
from emberfl_aggregator.service.access import peers
from emberfl_aggregator.store.tables import DeviceRow
from emberfl_cli.local import LocalAggregator
from emberfl_shared.statistics import counting
from emberfl_shared.updates.pipeline import UpdatePipeline
from emberfl_shared.wire.capabilities import EXTRA_DP, LASTING_STORAGE, Capabilities
from emberfl_shared.wire.layout import TensorSpec
from emberfl_shared.wire.sites import Members
from tests.support import signing
from tests.support.populate import TASK, populate
from tests.support.scripted import Scripted, ok

COLUMNS, CLASSES = 40, 20
# The API's path, the command and the dashboard's page.
READS = {
    "Statistics": ("jobs/data/findings", None, None),
    "Evaluation": ("jobs/scores/findings", None, None),
    "A job with a model and new code": ("jobs/keywords", "job show keywords", "jobs/keywords"),
    "A repeating job": ("jobs/nightly", "job show nightly", "jobs/nightly"),
    "A private job": ("jobs/private", "job show private", "jobs/private"),
    "A sparse job": ("jobs/thin", "job show thin", "jobs/thin"),
    "Its round": ("jobs/thin/rounds/1", "round show thin 1", "jobs/thin/rounds/1"),
    "Jobs": ("jobs", "job list", "jobs"),
    "Overview": ("fleet", None, ""),
    "Fleet": ("devices?limit=10000", "fleet", "fleet"),
    "Named models": ("models", "model list", "models"),
    "One named model": ("models/spotter", "model show spotter", "models/spotter"),
    "Publications": ("publications", "task list", "tasks"),
    "Sites, peers and helpers": ("links", "links", "fleet"),
    "History": ("jobs/keywords/history.csv", "job history keywords", "jobs/keywords/history.csv"),
    "Export": ("jobs/wide/model", "job export wide -o {folder}/model", "jobs/wide/model?round=0"),
    "Export, sparse": (
        "jobs/thin/model",
        "job export thin -o {folder}/thin",
        "jobs/thin/model?round=1",
    ),
    "Metrics": ("metrics", None, None),
}
ACTS = {
    "Promotion": ("POST", "jobs/wide/promote"),
    "Cancelling": ("POST", "jobs/keywords/cancel"),
    "Deletion": ("DELETE", "jobs/keywords"),
}


@click.command(help=__doc__)
@click.option("--devices", default=10_000)
@click.option("--rounds", default=1_000)
@click.option("--answers", default=100, help="Devices that give statistics and scores.")
@click.option("--megabytes", default=46, help="Of the model that is exported.")
@click.option("--repeats", default=3)
@click.option("--commands/--no-commands", default=True)
def main(devices, rounds, answers, megabytes, repeats, commands):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        prepare(folder, devices, rounds, answers, megabytes)
        aggregator = LocalAggregator(folder)
        stack.callback(aggregator.cut)
        aggregator.start()
        http = stack.enter_context(browser_of(aggregator))
        api = http.base_url.join("/v1/")
        profile = stack.enter_context(aggregator.client()).profile
        token = {"authorization": f"Bearer {profile.token}"}

        def call(method, path):
            return ok(http.request(method, api.join(path), headers=token))

        def median_ms(act: Callable[[str], object], what: str | None) -> str:
            if what is None:
                return ""
            return f"{statistics.median(_ms(act, what) for _ in range(repeats)):.0f}"

        print("| Feature | API, ms | Command, ms | Dashboard, ms |\n|---|---|---|---|")
        for name, (path, command, page) in READS.items():
            command = command.format(folder=folder) if command and commands else None
            cells = (
                median_ms(lambda path: call("GET", path), path),
                median_ms(lambda command: measure(aggregator, command), command),
                median_ms(lambda page: ok(http.get(page)), page),
            )
            print(f"| {name} | {' | '.join(cells)} |")
        for name, request in ACTS.items():
            print(f"| {name} | {_ms(call, *request):.0f} | | |")
    print(f"Load average {os.getloadavg()[0]:.1f}")


def _ms(act: Callable, *arguments: str) -> float:
    began = time.perf_counter()
    act(*arguments)
    return 1000 * (time.perf_counter() - began)


def prepare(folder: Path, devices: int, rounds: int, answers: int, megabytes: int) -> None:
    server = Scripted(folder)
    server.now = time.time()
    _answer(server, answers, megabytes)
    populate(server.aggregator, devices, rounds, cohort=100)
    able = {"can": queries.packed([*CAN, EXTRA_DP, LASTING_STORAGE]), "version": "0.4.0"}
    with server.aggregator.transaction() as tx:
        tx.session.exec(update(DeviceRow).values(able))
        _link(tx.session, devices)
    ok(server.call("POST", "/jobs/keywords/promote", params={"as": "spotter"}))
    publication = signing.request(*signing.signed("2", task=TASK))
    ok(server.call("POST", "/publications", json=publication))
    others = {"task": TASK, "devices_per_round": min(devices, 100), "deadline": "1h"}
    ok(server.submit("nightly", every="24h", **others))
    ok(server.submit("private", privacy={"epsilon": 3}, **others))
    server.aggregator.database.close()


def _answer(server: Scripted, count: int, megabytes: int) -> None:
    chance, fleet = np.random.default_rng(0), server.join(*(f"site-{n}" for n in range(count)))
    for device in fleet:
        device.capabilities = Capabilities(version="0.4.0", can=CAN)
        device.check_in()
    ok(server.submit("data", only="describe"))
    for device in fleet:
        counters = [counting.ColumnCounter(f"x{n}", 0, 0) for n in range(COLUMNS)]
        for counter in counters:
            counter.add_numbers(chance.normal(size=100))
        report = counting.report(100, counters, 10).model_dump(mode="json")
        ok(device.put(device.assignment(), "result", report=report))
    server.settle()
    server.start(name="small")
    ok(server.call("POST", "/jobs/small/cancel"))
    ok(server.submit("scores", only="evaluate", initial_weights="job:small"))
    first = next(device for device in fleet if device.assignment())
    ok(first.initialize({"w": np.zeros(4, np.float32)}, {}))
    server.settle()
    cells = [(true, called, 5) for true in range(CLASSES) for called in range(CLASSES)]
    for device in fleet:
        evaluation = {"samples": 5 * len(cells), "metrics": {"loss": 1.0}, "confusion": cells}
        ok(device.put(device.assignment(), "result", evaluation=evaluation))
    server.settle()
    server.start({"w": chance.standard_normal(megabytes * 250_000, np.float32)}, name="wide")
    ok(server.call("POST", "/jobs/wide/pause"))
    _train_sparsely(server, chance.standard_normal((megabytes * 250, 1000), np.float32))


def _train_sparsely(server: Scripted, first: np.ndarray) -> None:
    server.start({"w": first}, name="thin", compression="sparse", devices_per_round=2)
    layout = {"w": TensorSpec(dtype="float32", shape=first.shape, role="parameter")}
    for device in server.devices:
        if assignment := device.assignment():
            pipeline = UpdatePipeline(assignment.recipe, layout, {"w": first})
            content = b"".join(pipeline.encode({"w": first * np.float32(1.01)}, {})[0])
            sha256 = device.upload(assignment, content)
            ok(device.put(assignment, "result", sha256=sha256, samples=1))
    server.settle()


def _link(session: Session, devices: int) -> None:
    """Of each hundred devices one is a site, and one helps ten others. There are eight peers."""
    fleet = session.exec(select(DeviceRow).order_by(DeviceRow.name).limit(devices)).all()
    for start in range(0, len(fleet) - 1, 100):
        site, helper, *weak = fleet[start : start + 12]
        site.site = Members(devices=50, online=47).model_dump()
        helper.helps = [device.name for device in weak]
        for device in weak:
            device.helper = helper.name
    for number in range(8):
        name = f"peer-{number}"
        peer = DeviceRow(name=name, credential_sha256=name, last_seen=0, expected_by=0)
        peers.admit(peer)
        session.add(peer)


if __name__ == "__main__":
    main()
