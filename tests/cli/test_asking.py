"""`emberfl data`, `evaluate` and `job init --from-fleet`, with scripted devices."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tomli

from emberfl_aggregator.store.tables import DeviceRow
from emberfl_shared.statistics import counting, model_notes, pooling
from emberfl_shared.tensors import safetensors_chunks, to_safetensors
from tests.aggregator.test_statistics_rounds import describe, join
from tests.support.fleet import wait_for
from tests.support.scripted import ok, weights
from tests.support.visitor import Visitor

pytestmark = pytest.mark.slow

HOSTILE = 'x\x1b[2J\nrounds = 1 "'


def answered(server, answer, *arguments, status=0):
    with ThreadPoolExecutor() as background:
        asked = background.submit(server.emberfl, *arguments, status=status)
        wait_for(lambda: asked.done() or server.devices[0].assignment())
        answer(server.devices[0])
        server.settle()
        return asked.result().output


def send_table(device):
    fault, mode, serial, temp = map(counting.ColumnCounter, ("fault", "mode", "serial", "temp"))
    fault.add_labels(Counter(leak=10, none=30))
    mode.add_labels(Counter({'a "b"': 20, "c": 20}))
    serial.add_labels(Counter(map(str, range(40))))
    temp.add_numbers(np.tile([19.0, 21.0], 20))
    report = counting.report(40, [fault, mode, serial, temp], 10).model_dump() | {"surveys": 1}
    report["columns"][2]["name"] = HOSTILE
    ok(device.put(device.assignment(), "result", report=report))


def test_a_job_is_written_from_the_fleet_and_its_names_stay_text(served, tmp_path):
    join(served, "a", task="table")
    init = ("job", "init", job := tmp_path / "job.toml", "--task", "table", "--from-fleet")
    assert "did you mean 'fault'" in answered(
        served, send_table, *init, "--label", "falt", status=1
    )
    assert "\x1b" not in answered(served, send_table, *init, "--drop", "Temp") + job.read_text()
    written = tomli.loads(job.read_text())
    assert (written["rounds"], written["devices_per_round"]) == (20, 1)
    assert written["params"] == {
        "label": "fault",
        "classes": ["leak", "none"],
        "categories": {"mode": ['a "b"', "c"]},
    }


def test_a_job_that_is_written_from_the_fleet_counts_all_of_a_sites_devices(served, tmp_path):
    def for_three(site):
        fault, temp = map(counting.ColumnCounter, ("fault", "temp"))
        fault.add_labels(Counter(leak=10, none=30))
        temp.add_numbers(np.tile([19.0, 21.0], 20))
        total = pooling.add([counting.report(40, [fault, temp], 10)] * 3)
        share = {"devices": 3, "missing": ["pump"], "missing_count": 1}
        report = total.model_dump() | {"surveys": 3}
        ok(site.put(site.assignment(), "result", report=report, devices=3, site=share))

    join(served, "farm", task="table")
    with served.aggregator.transaction() as tx:
        tx.session.get(DeviceRow, "farm").site = {"devices": 4, "online": 3}
    init = ("job", "init", job := tmp_path / "job.toml", "--task", "table", "--from-fleet")
    assert "farm/pump" in answered(served, for_three, *init)
    assert tomli.loads(job.read_text())["devices_per_round"] == 4  # for the quorum


def test_a_file_that_lacks_a_tensor_is_not_scored(served, tmp_path):
    join(served, "a")
    (file := tmp_path / "model.safetensors").write_bytes(to_safetensors(weights()))

    def build(device):
        ok(device.initialize(weights() | {"head": np.zeros(2, np.float32)}, {}))

    assert "lacks the tensor 'head'" in answered(served, build, "evaluate", file, status=1)
    assert "no file" in served.emberfl("evaluate", tmp_path / "typo", status=1).output


def test_an_export_without_the_devices_own_tensors_says_so(served, tmp_path):
    join(served, "a")
    file, tensors = tmp_path / "model.safetensors", weights() | {"head": np.zeros(2, np.float32)}
    for name, roles in {"shared": {}, "personal": {"head": "local"}}.items():
        served.start(tensors, roles, name=name)
        told = served.emberfl("job", "export", name, "-o", file).output
        assert ("local_tensors" in told) == bool(roles)
        ok(served.call("POST", f"/jobs/{name}/cancel"))
    told = answered(served, lambda a: a.initialize(weights(), {}), "evaluate", file, status=1)
    assert "emberfl evaluate JOB" in told


def test_an_export_keeps_params_secret_and_is_scored_with_them(served, tmp_path):
    join(served, "a")
    file, params = tmp_path / "model.safetensors", {"token": "hush", "classes": ["x", "y"]}
    served.start(params=params)
    served.emberfl("job", "export", "job", "-o", file)
    ok(served.call("POST", "/jobs/job/cancel"))
    assert b"hush" not in file.read_bytes()

    def build(device):
        assert device.assignment().recipe.params == params
        ok(device.initialize(weights() | {"head": np.zeros(2, np.float32)}, {}))

    assert "lacks the tensor" in answered(served, build, "evaluate", file, status=1)
    notes = model_notes.metadata("task", {"token": "another"}, None)
    file.write_bytes(b"".join(safetensors_chunks(weights(), notes)))
    assert "--like" in served.emberfl("evaluate", file, status=1).output


def test_a_job_can_be_looked_at_in_its_round_of_statistics(served):
    (device,) = join(served, "a")
    ok(served.submit(statistics=True))
    visitor = Visitor(served.http.app).log_in()
    assert "statistics" in served.emberfl("job", "show", "job").output.lower()
    assert served.json("round", "show", "job")["kind"] == "describe"
    for page in ("/", "/jobs/job", "/jobs/job/rounds/-1"):
        assert "statistics" in ok(visitor.get(page)).text.lower()
    describe(device, 7)
    served.settle()
    assert served.json("data", "--job", "job")["columns"]["x"]["mean"] == 7
