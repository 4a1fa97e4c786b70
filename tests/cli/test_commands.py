"""The commands as a user types them."""

import json
import os
import re
import signal
import ssl
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

import httpx
import numpy as np
import pytest
import safetensors.numpy

from tests.support.fleet import TASKS, run
from tests.support.visitor import SAME_ORIGIN

JOB = """
name = "first"
task = "tiny"
rounds = 2
steps = 5
initial_weights = "start.safetensors"
"""


def refusal(process):
    assert process.returncode != 0
    assert process.stdout == ""
    assert "Traceback" not in process.stderr
    return process.stderr


@pytest.mark.slow
def test_a_job_from_submission_to_export(fleet, tmp_path):
    environment = os.environ | {"EMBERFL_PROFILE": str(fleet.aggregator.state / "operator.json")}

    def emberfl(*arguments):
        process = run("emberfl", *arguments, env=environment)
        assert process.returncode == 0, process.stderr
        return process.stdout

    token = emberfl("token", "create", "--uses", 2)
    assert len(token.split()) == 1
    fleet.add("pi-1", token=token)
    safetensors.numpy.save_file({"2.bias": np.full(4, 50, "f4")}, tmp_path / "start.safetensors")
    (tmp_path / "job.toml").write_text(JOB)

    job = json.loads(emberfl("job", "submit", tmp_path / "job.toml", "--wait", "--json"))
    assert job == json.loads(emberfl("job", "show", "first", "--json"))
    assert job["state"] == "finished"
    assert [(r["number"], r["delivered"], r["failed"]) for r in job["rounds"]] == [
        (1, ["pi-1"], []),
        (2, ["pi-1"], []),
    ]
    assert all(r["seconds"] and r["bytes_up"] and r["bytes_down"] for r in job["rounds"])
    [device] = json.loads(emberfl("fleet", "--json"))
    assert device.keys() >= {
        "name",
        "state",
        "battery_percent",
        "faults",
        "interval",
        "quarantined",
    }
    assert device["bandwidth"] > 0
    assert emberfl("fleet").splitlines()[1].split()[:2] == ["pi-1", "idle"]
    assert "2/2" in emberfl("job", "list")
    assert "accuracy" in emberfl("job", "show", "first")

    emberfl("job", "export", "first", "-o", tmp_path / "out.safetensors")
    assert safetensors.numpy.load_file(tmp_path / "out.safetensors")["2.bias"].min() > 49
    assert "did you mean 'first'" in refusal(
        run("emberfl", "job", "show", "frist", env=environment)
    )
    second = run("emberfl", "serve", "--state", fleet.aggregator.state, "--listen", "127.0.0.1:0")
    assert "another aggregator" in refusal(second)
    assert fleet.aggregator.stop() == 0
    assert "cannot use the aggregator at" in refusal(run("emberfl", "fleet", env=environment))


@pytest.mark.long
def test_a_failed_join_spends_nothing_and_can_be_repeated(fleet, tmp_path):
    home, token = tmp_path / "home", fleet.token()

    def join(token=token, task="mnist", data=tmp_path, name="pi"):
        options = ("--home", home, "--name", name, "--task", task, "--data", data)
        return run("emberfl-agent", "join", token, *options)

    assert "no device has joined" in refusal(run("emberfl-agent", "run", "--home", home))
    assert "nowhere does not exist" in refusal(join(data=tmp_path / "nowhere"))
    assert "did you mean 'mnist'" in refusal(join(task="minst"))
    assert "Tiny" in refusal(join(task=f"{TASKS}:Tinny"))
    assert "cut short" in refusal(join(token=token[:-20]))
    assert "name: use up to 63" in refusal(join(name="my pi"))
    assert [join().returncode for _ in range(2)] == [0, 0]
    assert "already joined as 'pi'" in refusal(join(name="other"))

    add = run("emberfl-agent", "task", "add", "digits", "--data", tmp_path, "--home", home)
    remove = run("emberfl-agent", "task", "remove", "mnist", "--home", home)
    assert (add.returncode, remove.returncode) == (0, 0)
    assert "[tasks.digits]" in (home / "settings.toml").read_text()
    assert "mnist" not in (home / "settings.toml").read_text()


def demo(*options):
    process = run("emberfl", "demo", "--json", *options)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.mark.long
def test_the_demo_learns_through_its_cuts_and_stays_up():
    command = [sys.executable, "-m", "emberfl_cli", "demo", "--json", "--stay"]
    command += ["--devices", "2", "--rounds", "5", "--power-cuts", "2"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            said = "".join(takewhile(lambda line: "Ctrl-C" not in line, process.stderr))
            links = re.findall(r"(https://\S+)/login#(\S+)", said)
            assert len(links) == 2, said
            (address, code), state = links[-1], Path(re.search("EMBERFL_PROFILE=(.+)", said)[1])
            trusted = ssl.create_default_context(cafile=state / "tls" / "ca.crt")
            with httpx.Client(
                verify=trusted, trust_env=False, follow_redirects=True, timeout=60
            ) as browser:
                page = browser.post(f"{address}/login", data={"secret": code}, headers=SAME_ORIGIN)
            assert "Finished after 5 rounds" in page.text
        finally:
            process.terminate()
        outcome = json.load(process.stdout)
    assert (process.returncode, state.exists()) == (128 + signal.SIGTERM, False)
    assert outcome["accuracy"] >= 0.9
    assert (outcome["power_cuts"], outcome["resumes"]) == (2, 2)


@pytest.mark.long
@pytest.mark.timeout(600)
def test_mnist_ends_in_the_same_model_after_twenty_cuts(public_data):
    options = ("--mnist", public_data / "mnist", "--devices", 4, "--rounds", 10)
    cut, unbroken = demo(*options, "--power-cuts", 20), demo(*options, "--power-cuts", 0)
    assert cut["accuracy"] >= 0.96
    assert (cut["power_cuts"], unbroken["power_cuts"]) == (20, 0)
    assert cut["model_sha256"] == unbroken["model_sha256"]
