"""The operator's commands, run in this process against a scripted aggregator."""

import csv
import hashlib
import io
import json
from types import SimpleNamespace

import click
import httpx
import pytest
from click.testing import CliRunner

from emberfl_agent.daemon.capabilities import CAN
from emberfl_cli import client as client_module
from emberfl_cli.commands import common
from emberfl_cli.main import main
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.settings_file import read_settings
from emberfl_shared.views.plans import PlanRequest
from emberfl_shared.wire.capabilities import Capabilities
from emberfl_shared.wire.proxies import Transport
from tests.support.scripted import PLAIN, ok, weights

SCORES = {"samples": 10, "metrics": {"accuracy": 0.75}}


def first_words(result):
    return [line.split()[0] for line in result.stdout.splitlines()]


def train(served, rounds):
    for number in range(rounds):
        served.wait(8, alive=served.devices)
        for device in served.devices:
            ok(device.deliver(weights(number + 1), loss=0.5, evaluation=SCORES))
        served.settle()


def test_every_command_that_reports_has_json():
    def leaves(group):
        for listed in group.commands.values():
            command = listed.load() if group is main else listed
            yield from leaves(command) if isinstance(command, click.Group) else [command]

    without = {c.name for c in leaves(main) if not any("--json" in p.opts for p in c.params)}
    assert without <= {"completion", "dashboard", "serve"}


def test_the_fleet_is_filtered_and_sorted(served):
    assert "emberfl token create" in served.emberfl("fleet").stderr
    assert served.json("fleet") == []
    a, b, c = served.join("a", "b", "c")
    assert "No device is in trouble" in served.emberfl("fleet", "--trouble").stderr
    for device, percent in ((a, 80), (b, 9), (c, 40)):
        device.telemetry = {"battery_percent": percent, "bandwidth": 2e6}
        device.check_in(pause="low_battery" if device is b else None)
    served.emberfl("device", "label", "c", "site=north")

    assert served.emberfl("fleet").stdout.splitlines()[1].split()[:5] == [
        "a",
        "idle",
        "80%",
        "2.0",
        "MB/s",
    ]
    assert first_words(served.emberfl("fleet", "--sort", "battery")) == ["NAME", "b", "c", "a"]
    assert first_words(served.emberfl("fleet", "--descending")) == ["NAME", "c", "b", "a"]
    assert first_words(served.emberfl("fleet", "--state", "idle")) == ["NAME", "a", "c"]
    assert first_words(served.emberfl("fleet", "--label", "site=north")) == ["NAME", "c"]
    [_, row] = served.emberfl("fleet", "--trouble").stdout.splitlines()
    assert row.startswith("b ")
    assert row.endswith("its battery is low")
    promised = {
        "name",
        "state",
        "battery_percent",
        "bandwidth",
        "faults",
        "interval",
        "quarantined",
    }
    assert served.json("fleet")[0].keys() >= promised


def test_a_device_is_shown_and_steered(served):
    [a] = served.join("a")
    served.start(rounds=3)
    ok(a.put(a.assignment(), "failure", error="disk_full"))
    served.emberfl("device", "label", "a", "site=north", "solar")
    assert served.json("device", "label", "a", "--remove", "site")["labels"] == ["solar"]
    shown = served.emberfl("device", "show", "a").stdout
    assert "Trouble:" in shown
    assert shown.count("its disk is full") == 2  # now, and in its history
    assert served.json("device", "drain", "a")["drained"]
    assert served.emberfl("fleet").stdout.splitlines()[1].split()[1] == "drained"
    assert served.json("device", "quarantine", "a")["quarantined"]
    released = served.json("device", "release", "a")
    assert (released["drained"], released["quarantined"]) == (False, False)
    assert served.emberfl("device", "revoke", "a").stderr == "Revoked a.\n"
    assert (
        a.call("POST", "/check-in", json={"run": "r", "tasks": [], "telemetry": {}}).status_code
        == 401
    )


def test_tokens_and_what_each_may_do(served):
    served.join("a")
    [joining] = served.emberfl("token", "create", "--uses", 2, "-l", "solar").stdout.split()
    [reading] = served.emberfl("token", "create", "--read-only", "grafana").stdout.split()
    steering = served.json("token", "create", "--operator", "ci", "--lifetime", "1h")["token"]
    assert joining.startswith("ember1.")
    assert first_words(served.emberfl("token", "list"))[:3] == ["NAME", "ci", "grafana"]
    served.emberfl("token", "create", "--operator", "x", "--read-only", "y", status=2)
    served.emberfl("token", "create", "--operator", "", status=1)

    served.use_token(reading)
    served.emberfl("fleet")
    assert "may only read" in served.emberfl("device", "drain", "a", status=4).stderr
    served.use_token(steering)
    served.emberfl("token", "revoke", "grafana")
    assert served.emberfl("events", "--audit", "-n", 1).stdout.endswith("revoked (by ci)\n")
    served.use_token(reading)
    served.emberfl("fleet", status=4)


def test_job_init_writes_a_job_that_is_valid_with_or_without_its_suggestions(served, tmp_path):
    file = tmp_path / "job.toml"
    served.emberfl("job", "init", file, "--task", "task", "--name", "first")
    assert read_settings(JobSpec, file) == JobSpec(name="first", task="task")
    text = file.read_text()
    assert "File exists" in served.emberfl("job", "init", file, status=1).stderr
    assert file.read_text() == text
    lines = text.splitlines()
    file.write_text("\n".join(s.removeprefix("# ") if " = " in s else s for s in lines))
    assert "keep_models" in read_settings(JobSpec, file).model_fields_set
    (device,) = served.join("a")
    device.capabilities = Capabilities(version="0.4.0", can=CAN)
    device.reboot()
    assert served.json("job", "submit", file)["state"] == "running"


def test_a_job_is_shown_changed_rolled_back_and_exported(served, tmp_path):
    served.join("a", "b")
    served.start(rounds=10, devices_per_round=4, quorum=2, deadline=8, **PLAIN)
    train(served, 3)
    lines = [
        " ".join(line.split()) for line in served.emberfl("job", "show", "job").stdout.splitlines()
    ]
    assert {
        "Rounds: 3 of 10",
        "Time left: about 56 s",
        "Validation: accuracy 0.75 after round 2",
        "Devices: each asked 4 times (evenness 1.00)",
        "Kept models: rounds 1 to 3",
    } <= set(lines)
    assert any(line.startswith("Advice: devices_per_round is 4, and only 2") for line in lines)

    spec = served.json("job", "update", "job", "--devices-per-round", "100%", "--deadline", "auto")[
        "spec"
    ]
    assert (spec["devices_per_round"], spec["deadline"]) == ("100%", "auto")
    spec = served.json("job", "update", "job", "--devices-per-round", 2, "--deadline", "5m")["spec"]
    assert (spec["devices_per_round"], spec["deadline"]) == (2, 300)
    refused = served.emberfl("job", "update", "job", "--devices-per-round", "160%", status=1)
    assert 'a share such as "60%"' in refused.stderr

    rows = list(csv.DictReader(io.StringIO(served.emberfl("job", "history", "job").stdout)))
    assert [(r["number"], r["validation_accuracy"]) for r in rows] == [
        ("1", "0.75"),
        ("2", "0.75"),
        ("3", ""),
    ]
    assert [figures["updates"] for figures in served.json("job", "history", "job")] == [2, 2, 2]

    file = tmp_path / "model.safetensors"
    second = served.json("job", "export", "job", "--round", 2, "-o", file)["sha256"]
    assert second == hashlib.sha256(file.read_bytes()).hexdigest()
    served.emberfl("job", "rollback", "job", "--round", 2)
    assert served.json("job", "export", "job", "-o", file)["sha256"] == second


def test_an_action_whose_answers_are_lost_is_done_once(served, monkeypatch):
    served.join("a")
    served.start(rounds=10, **PLAIN)
    train(served, 2)
    send, to_lose = Transport.handle_request, [1]

    def lossy(transport, request):
        reply = send(transport, request)
        if request.method == "POST" and to_lose:
            to_lose.pop()
            reply.close()
            train(served, 1)
            raise httpx.ReadError("the link broke")
        return reply

    monkeypatch.setattr(Transport, "handle_request", lossy)
    monkeypatch.setattr(client_module, "RECONNECT_SECONDS", 0)
    assert served.json("job", "rollback", "job", "--round", 1)["rounds_planned"] == 11

    to_lose += [1] * client_module.TRIES
    command = ("job", "rollback", "job", "--round", 4)
    advice = served.emberfl(*command, status=6).stderr.split("`")[1].split()
    assert served.json(*command, *advice)["rounds_planned"] == 12


def test_a_submission_whose_answer_is_lost_is_sent_again(served, monkeypatch, tmp_path):
    served.join("a")
    (file := tmp_path / "job.toml").write_text('name = "job"\ntask = "task"\n')
    send, to_lose = Transport.handle_request, [1] * (2 * client_module.TRIES - 1)

    def lossy(transport, request):
        reply = send(transport, request)
        if request.method == "POST" and to_lose:
            to_lose.pop()
            reply.close()
            raise httpx.ReadError("the link broke")
        return reply

    monkeypatch.setattr(Transport, "handle_request", lossy)
    monkeypatch.setattr(client_module, "RECONNECT_SECONDS", 0)
    assert "submitting the same job" in served.emberfl("job", "submit", file, status=6).stderr
    assert served.json("job", "submit", file)["state"] == "running"
    assert not to_lose and len(served.json("job", "list")) == 1


def test_a_yes_holds_only_for_what_the_question_said(served, monkeypatch):
    served.join("a")
    served.start(rounds=10, **PLAIN)
    train(served, 2)
    terminal, asked = SimpleNamespace(isatty=lambda: True), []
    monkeypatch.setattr(common, "sys", SimpleNamespace(stdin=terminal, stderr=terminal))

    def hesitate(question, **_):
        asked.append(question)
        train(served, 1)

    monkeypatch.setattr(click, "confirm", hesitate)
    refused = served.emberfl("job", "rollback", "job", "--round", 1, status=1)
    assert "from round 2 to round 1" in asked[0]
    assert "since you looked, round 3" in refused.stderr
    assert served.json("job", "cancel", "job")["state"] == "cancelled"


def test_what_people_type_is_understood_and_what_follows_is_said(served, tmp_path):
    served.join("a", "b", "c")
    typed = ("a=1,", "b=2", "site", "=", "west")
    assert served.json("device", "label", "a", *typed)["labels"] == ["a=1", "b=2", "site=west"]
    for action in ("drain", "quarantine"):
        served.emberfl("device", action, "a")
    assert "no longer quarantined or drained" in served.emberfl("device", "release", "a").stderr
    file = tmp_path / "job.toml"
    file.write_text('name = "job"\ntask = "task"\nquorum = 8')
    assert "the job has 3 to draw on" in served.emberfl("job", "submit", file).stderr
    changed = served.json("job", "update", "job", "--rounds", "1,000", "--deadline", "Auto")
    assert changed["rounds_planned"] == 1000


def test_submitting_a_finished_job_again_says_that_nothing_was_trained(served, tmp_path):
    served.join("a")
    settings = {"rounds": 2, "deadline": 100, "final_evaluation": False, "devices_per_round": 1}
    served.start(**settings)
    file = tmp_path / "job.toml"
    settings |= {"name": "job", "task": "task"}
    file.write_text("\n".join(f"{key} = {json.dumps(value)}" for key, value in settings.items()))
    train(served, 1)
    assert "Nothing new was started" in served.emberfl("job", "submit", file).stderr
    train(served, 1)
    for options in ((), ("--wait",), ("--wait", "--json")):
        [said] = served.emberfl("job", "submit", file, *options).stderr.splitlines()
        assert said.startswith("Nothing was trained")


def test_a_budget_that_fell_under_params_is_pointed_out(served, tmp_path):
    served.join("a")
    file = tmp_path / "job.toml"
    file.write_text('name = "job"\ntask = "task"\n[params]\nwidth = 2\nepsilon = 3')
    assert "It adds no privacy" in served.emberfl("job", "submit", file).stderr


def test_a_round_is_drawn_extended_and_closed(served):
    a, b = served.join("a", "b")
    served.start(rounds=3, quorum=2)
    work = b.assignment()
    b.check_in(progress={"assignment": work.id, "start": "first"})
    served.wait(8, alive=[a])
    ok(b.checkpoint(work, 10, b"sealed", start="first"))
    served.wait(8, alive=[a])
    b.telemetry = {"power_cuts": 1}
    b.reboot()
    served.wait(4, alive=[a])
    b.check_in(progress={"assignment": work.id, "step": 10, "start": "again", "started_from": 10})
    served.wait(8, alive=[a, b])
    ok(a.deliver(weights(1)))

    [lane] = [
        s for s in served.emberfl("round", "show", "job").stdout.splitlines() if s[:2] == "b "
    ]
    assert lane.split()[:4] == ["b", "working", "10", "1"]
    assert set(lane.split()[4]) >= set("=X.")
    assert served.json("round", "extend", "job", "--by", "1m")["seconds_left"] == 132
    served.emberfl("round", "close", "job", 1)
    served.settle()
    assert served.json("round", "show", "job", 1)["delivered"] == ["a"]
    assert served.json("round", "show", "job")["number"] == 2


def test_late_work_shows_in_the_job_and_its_round(served):
    a, b = served.join("a", "b")
    served.start(rounds=3, quorum=1, close_at=1)
    slow = b.assignment()
    ok(a.deliver(weights(1)))
    served.settle()
    ok(b.put(slow, "result", sha256=b.stage(weights(1), slow), samples=1))
    ok(a.deliver(weights(2)))
    served.settle()
    assert "b: made for round 1, counted in round 2" in served.emberfl("job", "show", "job").stdout
    assert "b (round 1)" in served.emberfl("round", "show", "job", 2).stdout


def test_a_stalled_job_says_what_it_waits_for(served):
    served.join("a", "b")
    served.start(quorum=2, deadline=10)
    served.wait(60)
    [_, row] = served.emberfl("job", "list").stdout.splitlines()
    assert row.split()[2] == "stalled"
    assert "waiting for" in row


def test_watching_ends_with_the_job_and_fails_unless_it_finished(served):
    served.join("a")
    served.start(rounds=2)
    train(served, 2)
    watched = served.emberfl("job", "watch", "job")
    assert [line[:9] for line in watched.stderr.splitlines()] == ["round 1/2", "round 2/2"]
    assert watched.stdout.startswith("job: finished")
    served.start(name="other")
    served.emberfl("job", "cancel", "other")
    [line] = served.emberfl("job", "watch", "other", "--json", status=3).stdout.splitlines()
    assert json.loads(line)["state"] == "cancelled"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["jbo", "job/model", "..", "", "\udcff", "a\nb", "a" * 99])
def test_a_wrong_name_is_one_line_on_standard_error(served, name):
    served.join("a")
    served.start()
    result = served.emberfl("job", "show", name, "--json", status=5)
    assert (result.stdout, len(result.stderr.splitlines())) == ("", 1)


def test_exit_codes_tell_the_causes_apart(served):
    served.join("pi-1")
    assert "did you mean 'pi-1'" in served.emberfl("events", "--device", "pi1", status=5).stderr
    served.emberfl("job", "update", "job", status=2)
    served.hang_up()
    for command in (["fleet"], ["fleet", "-w"], ["events", "-f"], ["job", "watch", "job"]):
        assert "cannot use the aggregator" in served.emberfl(*command, status=6).stderr
    good = json.loads(served.profile.read_text())
    for damage in ({"ca": "nonsense"}, {"url": "https://127.0.0.1:port"}, {"token": "\u00e9"}):
        served.profile.write_text(json.dumps(good | damage))
        assert str(served.profile) in served.emberfl("fleet", status=1).stderr


def test_completion_offers_commands_and_names_and_is_silent_with_no_aggregator(served):
    def offered(line):
        words = {"COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
        runner = CliRunner(env=served.environment | words | {"_EMBERFL_COMPLETE": "bash_complete"})
        return runner.invoke(main, prog_name="emberfl").output.replace("plain,", "").split()

    served.join("pi-1", "pi-2", "old-pi-3")
    served.start()
    assert offered("emberfl ro") == ["round"]
    assert offered("emberfl device drain pi") == ["pi-1", "pi-2"]
    assert offered("emberfl round show ") == offered("emberfl events --job j") == ["job"]
    assert offered("emberfl token revoke o") == ["operator"]
    served.hang_up()
    assert offered("emberfl job show ") == []
    assert "_EMBERFL_COMPLETE=zsh_complete" in served.emberfl("completion", "zsh").stdout


def test_the_calls_that_no_command_makes(served):
    request = PlanRequest(steps=10, step_time=1, deadline=20, fault_probability=0.1, interval=5)
    with served.client() as client:
        client.require_ready()
        assert client.plan(request).interval == 5
        assert "emberfl_devices_in_trouble 0.0" in client.metrics()


def test_a_newer_command_submits_a_job_that_sets_no_new_key(served):
    class NewerSpec(JobSpec):
        new_key: bool = False

    served.join("a")
    with served.client() as client:
        assert client.submit(NewerSpec(name="plain", task="task")).name == "plain"
        with pytest.raises(client_module.RefusedError, match="new_key"):
            client.submit(NewerSpec(name="newer", task="task", new_key=True))
