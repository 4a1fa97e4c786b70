"""The examples of docs/own-loop.md, with their own job files."""

import tarfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from emberfl_agent.tasks.idx import write_split
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.settings_file import read_settings
from tests.support.fleet import events, wait_for
from tests.support.warm import WarmAgent

EXAMPLES = Path(__file__).parents[2] / "examples"
# It holds the trainer still at a step, so that the kill never depends on timing.
HELD = """
import os, sys, time
from pathlib import Path
sys.path.append({examples!r})
from {module} import {name} as Example

class Held(Example):
    steps = 0

    def dataset(self, data_dir):
        self.hold = data_dir.with_name("hold")
        return super().dataset(data_dir)

    def collate(self, samples):
        self.steps += 1
        while self.steps == 8 and self.context.round == 2 and self.hold.exists():
            time.sleep(0.02)
        return super().collate(samples)
"""


def join(fleet, module, name, sites):
    task = fleet.folder / "held.py"
    task.write_text(HELD.format(examples=str(EXAMPLES), module=module, name=name))
    for site in sites:
        fleet.agents.append(agent := WarmAgent(fleet.folder / site, site))
        agent.join(fleet.token(), f"{task}:Held", agent.home / "data")
        agent.start()


def submit(fleet, module, name, **changes):
    spec = read_settings(JobSpec, EXAMPLES / f"{module}.toml").model_dump()
    fleet.client.submit(JobSpec(**spec | {"name": name} | changes))


def straight_and_killed(fleet, module, while_down=lambda: None, **changes):
    """Returns the second job, once it has made the same model as the first."""
    changes |= {"reproducible": True, "rounds": 2, "devices_per_round": 2, "checkpoint": 5}
    submit(fleet, module, "straight", **changes)
    fleet.finish("straight")
    agent = fleet.agents[0]
    (agent.home / "hold").touch()
    submit(fleet, module, "killed", **changes)
    wait_for(lambda: events(agent, "saved", job="killed", round=2, step=5))
    agent.cut()
    (agent.home / "hold").unlink()
    while_down()
    agent.start()
    killed = fleet.finish("killed")
    assert events(agent, "resumed", job="killed", round=2, step=5)
    exports = [fleet.folder / f"{job}.safetensors" for job in ("straight", "killed")]
    for path in exports:
        fleet.client.export(path.stem, path)
    one, other = (load_file(path) for path in exports)
    assert one and {n: a.tobytes() for n, a in one.items()} == {
        n: a.tobytes() for n, a in other.items()
    }
    return killed


def readings(start, count, phase):
    wave = np.sin(np.arange(start, start + count) / 5 + phase)
    noise = np.random.default_rng(start).normal(size=(count, 3)) * [0.5, 0.02, 0.001]
    rows = np.stack([300 + 20 * wave, 4 - wave, 0.05 * wave**2], 1) + noise
    return "".join(f"{start + n},{a},{b},{c}\n" for n, (a, b, c) in enumerate(rows))


@pytest.mark.slow
def test_the_autoencoder_is_the_same_through_a_kill_in_which_its_logs_grow(fleet):
    logs = [fleet.folder / site / "data" / "monday.csv" for site in ("north", "south")]
    for log, count in zip(logs, (3000, 1200), strict=True):
        log.parent.mkdir(parents=True)
        log.write_text("time,heat,current,vibration\n" + readings(0, count, count))
    join(fleet, "autoencoder", "Autoencoder", ("north", "south"))

    def grow():
        with logs[0].open("a") as log:
            log.write(readings(3000, 500, 3000) + "3500,31")
        earlier = "time,heat,current,vibration\n" + readings(9000, 200, 0)
        logs[0].with_name("friday.csv").write_text(earlier)

    first, second = straight_and_killed(fleet, "autoencoder", grow).rounds
    assert second.loss < first.loss / 2 < 0.5


@pytest.mark.slow
def test_the_gan_is_the_same_through_a_kill(fleet):
    for seed, site in enumerate(("north", "south")):
        pictures = np.random.default_rng(seed).integers(256, size=(90, 28, 28), dtype=np.uint8)
        write_split(fleet.folder / site / "data", "train", pictures, np.zeros(90, np.uint8))
    join(fleet, "gan", "Gan", ("north", "south"))
    straight_and_killed(fleet, "gan", steps=12)


@pytest.mark.long
def test_the_cifar_example_learns_as_it_comes(fleet, public_data):
    with tarfile.open(public_data / "cifar10" / "cifar10_jpeg_subset.tar.xz") as archive:
        for member in (member for member in archive if member.name.endswith(".jpg")):
            site = "south" if int(Path(member.name).stem) % 4 else "north"
            (path := fleet.folder / site / "data" / member.name).parent.mkdir(0o777, True, True)
            path.write_bytes(archive.extractfile(member).read())
    join(fleet, "cifar", "Cifar", ("north", "south"))
    submit(fleet, "cifar", "cifar")
    accuracy = fleet.finish("cifar").evaluation.metrics["accuracy"]
    print(f"accuracy {accuracy:.3f}")
    assert accuracy > 0.25
