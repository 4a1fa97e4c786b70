"""Every script in benchmarks/ runs at a tiny size, so that none rots. No figure is judged.

The dearest are `long`, which CI leaves out.

They run in this process, with forked services, as imports would cost far more than their work.
What needs Flower is left out: benchmarks/flower, and the comparison in `merging`.
"""

import gc
import importlib
import logging
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from emberfl_agent.tasks import idx
from emberfl_aggregator.service.context import Heartbeats
from emberfl_cli.local import LocalAgent, Service
from emberfl_cli.main import main as emberfl
from tests.agent.test_task_images import paint
from tests.support import warm

ROOT = Path(__file__).parents[2]
TINY_MODEL = {"weight": (10, 784)}

pytestmark = pytest.mark.long


@pytest.fixture
def run(monkeypatch, tmp_path, capfd):
    """Runs `python -m benchmarks.LINE` with other constants, and returns what it printed."""

    def run(line, **constants):
        name, *arguments = line.split()
        script = importlib.import_module(f"benchmarks.{name}")
        for constant, value in constants.items():
            monkeypatch.setattr(script, constant, value)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        try:
            script.main()
        except SystemExit as ended:
            assert not ended.code
        return capfd.readouterr().out

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setattr(Service, "start", warm.WarmAgent.start)
    monkeypatch.setattr(LocalAgent, "join", warm.WarmAgent.join)
    # The rest undoes what a script does to its process.
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(logging.getLogger("asyncio"), "disabled", False)
    environment, threads = dict(os.environ), torch.get_num_threads()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)
    torch.set_num_threads(threads)
    os.environ.clear()
    os.environ.update(environment)
    gc.enable()


@pytest.fixture(scope="module")
def mnist(tmp_path_factory):
    folder, chance = tmp_path_factory.mktemp("mnist"), np.random.default_rng(0)
    for split, count in (("train", 400), ("t10k", 40)):
        images = chance.integers(256, size=(count, 28, 28), dtype=np.uint8)
        idx.write_split(folder, split, images, np.arange(count, dtype=np.uint8) % 10)
    return folder


def test_every_script_and_subcommand_has_a_test_here():
    wanted = set()
    for path in ROOT.glob("benchmarks/*.py"):
        if path.stem == "fuzz":  # Its import instruments this process.
            wanted.add("fuzz")
        elif main := getattr(importlib.import_module(f"benchmarks.{path.stem}"), "main", None):
            commands = getattr(main, "commands", ())
            names = {f"{path.stem}_{command}".replace("-", "_") for command in commands}
            wanted |= names or {path.stem}
    assert "scale_attached" in wanted
    assert not [name for name in wanted if f"test_{name}" not in globals()]


def in_own_process(line, folder):
    path = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
    command = [sys.executable, "-m", *f"benchmarks.{line}".split()]
    environment = os.environ | {"PYTHONPATH": path}
    return subprocess.check_output(command, cwd=folder, env=environment, text=True)


def test_bad_network(tmp_path):
    if os.geteuid() or not (shutil.which("ip") and Path("/dev/net/tun").exists()):
        pytest.skip("needs root, ip and TUN devices")
    if subprocess.run(["unshare", "--net", "true"]).returncode:
        pytest.skip("needs network namespaces")
    line = "bad_network --devices 1 --rounds 1 --loss 0.01 --delay 0.001"
    assert "Same models: True" in in_own_process(line, tmp_path)


def test_forecasts(run, monkeypatch, tmp_path):
    from benchmarks import forecasts

    monkeypatch.setattr(forecasts, "FLEETS", {})
    monkeypatch.setattr(forecasts, "COHORTS", {100: 1})
    monkeypatch.setattr(forecasts, "SPANS", ((1, 1), (2, 4)))
    printed = run(f"forecasts --traces {tmp_path}")
    first, later = printed.splitlines()[-1].strip("| ").split(" | ")[2:]
    shown, _, figures = later.partition(": ")
    predicted, missed = map(int, figures.split(", "))
    assert (first, shown) == ("withheld", "100%")
    assert missed > 20 and predicted == pytest.approx(missed, abs=8)


def test_cli(run):
    assert "`round show keywords`" in run("cli --devices 20 --rounds 2 --repeats 1")


def test_codec(run, mnist):
    assert "int8" in run(f"codec --mnist {mnist}", MEASURED_STEPS=(1,), ROUNDS=1, REPEATS=1)


def test_dashboard(run):
    line = "dashboard --devices 20 --rounds 2 --cohort 5 --repeats 1"
    assert "| Audit trail |" in run(line, TARGET_SECONDS=np.inf)


def test_features(run):
    line = "features --devices 20 --rounds 2 --answers 3 --megabytes 1 --repeats 1 --no-commands"
    assert "| Deletion |" in run(line)


def test_defences_honest(run, mnist, monkeypatch):
    monkeypatch.setattr("benchmarks.sites.fleets.HONEST", ("rotated",))
    line = f"defences honest mnist {mnist} --sites 2 --rounds 1 --cohort 2"
    assert "2, rotated, fine-tuning" in run(line, SEEDS=(1,), PRETRAINING_STEPS=1)


def test_defences_shifted(run, mnist):
    assert "3 sites" in run(f"defences shifted mnist {mnist} --sites 3 --rounds 1", SEEDS=(1,))


def test_frozen_front(run, tmp_path):
    paint(tmp_path / "pictures", range(20))
    line = f"frozen_front {tmp_path / 'pictures'} --rounds 2 --steps 5 --batch-size 8 --size 16"
    assert "| Ratio |" in run(line)


def test_split_training(run, tmp_path):
    paint(pictures := tmp_path / "pictures", range(20))
    line = f"split_training {pictures} {pictures} --rounds 2 --steps 2 --size 16 --runs split"
    assert "| With a helper" in run(f"{line} --model lenet --train-from hidden1")


def test_fuzz(tmp_path):
    if not importlib.util.find_spec("atheris"):
        pytest.skip("needs atheris")
    assert "| clean |" in in_own_process("fuzz codec --seconds 1", tmp_path)


def test_idle(run):
    printed = run("idle --check-ins 1", Heartbeats=lambda: Heartbeats(0.5), TARGETS={})
    assert "after-a-job" in printed


def test_job_bytes(run, mnist):
    assert "| int8 |" in run(f"job_bytes --mnist {mnist} --rounds 1 --steps 1 --compression int8")


@pytest.mark.usefixtures("shared_stores")
def test_kills(run):
    job = importlib.import_module("benchmarks.kills").JOB | {"devices_per_round": 1, "steps": 6}
    assert "have the undisturbed run's model" in run("kills --kills 1", NAMES="a", JOB=job)


def test_memory(run, mnist):
    assert "| Trainer |" in run(f"memory --mnist {mnist}", STEPS=2, ROUNDS=1)


def test_merging(run):
    script = importlib.import_module("benchmarks.merging")

    def without_flower(_venv, arrays):
        return {name: script.ours(job, arrays) for name, job in script.JOBS.items()}

    assert "fedyogi" in run("merging --flower .", flowers=without_flower, ROUNDS=2, VALUES=10)


def test_peers(run, mnist):
    assert "gone for good" in run(f"peers mnist {mnist} --rounds 9", START_GAP_SECONDS=0)


def test_planner(run):
    assert "100%" in run("planner", STEPS=(10,), REPEATS=1)


def test_rounds(run, mnist):
    rows = "--row tiny/1-step --row tiny/restart"
    printed = run(f"rounds --mnist {mnist} {rows} --rounds 1 --restarts 1")
    assert "| tiny/1-step |" in printed and "| tiny/restart |" in printed


def test_scale_attached(run):
    assert "3 known" in run("scale attached --devices 3 --cohort 2 --seconds 1 --outage 0")


@pytest.mark.usefixtures("shared_stores")
def test_scale_failover(run):
    assert "delays" in run("scale failover --kills 1", PAPER_CNN=TINY_MODEL)


def test_scale_intake(run):
    printed = run("scale intake --senders 1 --seconds 1", CHECKPOINT_BYTES=100_000)
    assert "bare uvicorn, without" in printed


def test_scale_large(run):
    assert "times the model" in run("scale large", LARGE=TINY_MODEL)


def test_scale_long(run):
    assert "round 5:" in run("scale long --rounds 5")


def test_scale_memory(run):
    assert "2 devices" in run("scale memory --devices 2", PAPER_CNN=TINY_MODEL)


def test_simulator_scale(run):
    assert "20 devices" in run("simulator scale --devices 20 --rounds 2 --cohort 5")


def test_simulator_training(run, mnist):
    job = {"devices_per_round": 1, "batch_size": 2}
    line = f"simulator training --mnist {mnist} --rounds 1 --steps 1 --workers 1"
    assert "| Bare |" in run(line, PAPER_JOB=job, PAPER_DEVICES=2)


@pytest.mark.parametrize("on", ["machine", "service"])
def test_storms(run, on):
    assert "failed: []" in run(f"storms {on} --count 1")


def test_tables(run):
    assert "| numpy.loadtxt | 10,002 |" in run("tables --rows 10000")


def test_talk(run, mnist, tmp_path):
    script = importlib.import_module("benchmarks.talk")
    rows = (",".join([*[str(n % 7)] * script.KDD_FEATURES, "ab"[n % 2]]) for n in range(400))
    (tmp_path / "kdd.txt").write_text("\n".join(rows))
    cases = {
        name: script.cases()[name] for name in ("quantity 1: 25% by_link", "shards: faults, FedFM")
    }
    printed = run(
        f"talk --mnist {mnist} --nsl-kdd {tmp_path}/kdd.txt --out {tmp_path}/out",
        cases=lambda: cases,
        FLEET=script.FLEET | {"seeds": [1, 2]},
        JOB=script.JOB | {"rounds": 1, "steps": 1},
    )
    assert printed.count("faults, FedFM") == 2


def test_tasks(run, tmp_path):
    rows = (f"{n % 7},{'ab'[n % 2]}\n" for n in range(400))
    (tmp_path / "rows.csv").write_text("x,label\n" + "".join(rows))
    emberfl(["split", "table", "rows.csv", "out", "--devices", "1"], standalone_mode=False)
    assert '"by_steps"' in run("tasks out --rounds 1 --power-cuts 0")


def test_traces(run, tmp_path):
    script = importlib.import_module("benchmarks.traces")
    spells = (f"{n % 4},{n * 1000},{n * 1000 + 3900}\n" for n in range(200))
    (tmp_path / "up.csv").write_text("device,start_s,end_s\n" + "".join(spells))
    printed = run(
        f"traces --traces {tmp_path} --rounds 11 --plots plots",
        FLEETS={"few": script.Fleet("up.csv", 4, "shared", 60, 1.5)},
        COHORT=2,
        STEPS=10,
        INTERVALS=(3,),
        MARGINS=(0.8,),
        MISS_COSTS=(6,),
    )
    assert "miss_cost 6" in printed and (tmp_path / "plots/few-10.svg").exists()


def test_training(run, mnist):
    assert "| tiny |" in run(f"training --mnist {mnist} --turns 1 --threads 1", STEPS_PER_TURN=1)


def test_transfers(run):
    line = "transfers --mbits 0 --cuts 50 --directions up"
    assert "| killed agent |" in run(line, HIDDEN=5000)


def test_masking_holder(tmp_path):
    assert "3 devices" in in_own_process("masking holder --devices 3", tmp_path)


def test_masking_grid(run, mnist):
    assert "| 0 |" in run(f"masking grid --mnist {mnist} --rounds 2 --steps 1 --seed 0")


def test_private_accuracy(run, mnist, tmp_path):
    shutil.copytree(mnist, tmp_path / "out/device")
    job = 'task = "private-mnist"\nrounds = 1\nsteps = 2\ndevices_per_round = 1\n'
    (tmp_path / "job.toml").write_text(job)
    task = f"{ROOT}/examples/private_mnist/task.py:PrivateMnist"
    assert "| 3 | " in run(f"private_accuracy out job.toml --task {task} --epsilons 3")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_private_step(run, mnist):
    assert "| Opacus, default |" in run(f"private_step --mnist {mnist} --turns 1", BATCH_SIZE=4)


def test_frozen_base(run):
    assert "MiB" in run("frozen_base --megabytes 1")


def test_personal(run, mnist):
    assert "of 2, and" in run(f"personal mnist {mnist} --sites 2 --rounds 1", SEEDS=(1,))


def test_sparse_accuracy(run, mnist):
    line = f"sparse accuracy mnist {mnist} --rounds 1 --case lora"
    assert "| lora |" in run(line, SEEDS=(1,), SITES=2, COHORT=1)


def test_sparse_link(run, mnist):
    assert "| kB up |" in run(f"sparse link --mnist {mnist} --mbit 1000 --steps 1 --rounds 1")


def test_secure_rounds_times(run, mnist, tmp_path):
    line = f"secure_rounds times --mnist {mnist} --scratch {tmp_path} --steps 1 --rounds 1"
    assert "| secure |" in run(line)


def test_secure_rounds_accuracy(run, mnist, tmp_path):
    line = f"secure_rounds accuracy --mnist {mnist} --scratch {tmp_path} --steps 1 --rounds 1"
    assert "seed 0, secure: " in run(line)


def test_secure_rounds_odd_sites(run, mnist, monkeypatch):
    monkeypatch.setattr("benchmarks.sites.fleets.HONEST", ("rotated",))
    monkeypatch.setattr("benchmarks.defences.PRETRAINING_STEPS", 1)
    line = f"secure_rounds odd-sites --mnist {mnist} --sites 3 --rounds 1"
    assert "rotated, fine-tuning" in run(line)


def test_year(run):
    assert "bytes a round" in run("year --nights 2 --month 1 --devices 3 --cohort 2")
