"""A Jetson, played by marker files and a torch that claims a GPU, as its people see it."""

import json
import os

import pytest

from tests.support.fleet import TASKS, events, wait_for
from tests.support.warm import run_agent
from tests.system.test_doctor import doctor

# Read by every Python that starts. Only trainers may import torch.
STAND_IN = """
import os, pathlib, sys
from emberfl_agent.system import hardware
hardware.ROOT = pathlib.Path(os.environ["GPU_FAULT"]).parent
if "emberfl_agent.trainer" in sys.orig_argv:
    import tests.support.broken_gpu
elif "run" in sys.orig_argv:
    from emberfl_agent.daemon.supervision import gpu_use
    from emberfl_agent.daemon.work import gpu_probe
    gpu_probe.LOOK_SECONDS, gpu_use.FIRST_PAUSE = 0.2, 2.0
"""


def jetson(root, fault):
    (root / "etc").mkdir(parents=True)
    (root / "etc" / "nv_tegra_release").touch()
    (root / "fault").write_text(fault)
    (root / "sitecustomize.py").write_text(STAND_IN)
    path = os.pathsep.join([str(root), str(TASKS.parents[2]), os.getenv("PYTHONPATH", "")])
    return {"GPU_FAULT": str(root / "fault"), "PYTHONPATH": path}


def status(agent):
    return run_agent("status", "--home", agent.home).stdout


@pytest.mark.long
def test_a_gpu_that_only_the_service_cannot_open_is_named_before_any_job(fleet, tmp_path):
    sandbox = jetson(tmp_path / "sandbox", "unseen")
    (tmp_path / "sandbox/proc/self").mkdir(parents=True)
    (tmp_path / "sandbox/proc/self/cgroup").write_text("0::/\n")
    (tmp_path / "sandbox/sys/fs/cgroup").mkdir(parents=True)
    (tmp_path / "sandbox/sys/fs/cgroup/memory.max").write_text(str(100 << 20))
    agent = fleet.add("orin", environment=sandbox)
    assert wait_for(lambda: fleet.device("orin").trains_on).endswith("cannot open its GPU")
    assert events(agent, "processor", processor="gpu_unseen")
    assert "the CPU, as the agent cannot open its GPU (torch" in status(agent)

    findings = doctor(agent.home, **jetson(tmp_path / "shell", "works"))
    assert (findings["gpu"]["status"], findings["service gpu"]["status"]) == ("ok", "warning")
    memory = findings["memory of task tiny"]
    assert memory["status"] == "failed" and "allows 100.0 MiB" in memory["detail"]

    (tmp_path / "sandbox" / "fault").write_text("works")
    wait_for(lambda: fleet.device("orin").trains_on == "the GPU")


@pytest.mark.long
def test_doctor_does_not_pass_a_gpu_that_it_did_not_use(tmp_path):
    gpu = doctor(tmp_path / "home", **jetson(tmp_path / "root", "unseen"))["gpu"]
    assert gpu["status"] == "warning" and "cannot open its GPU" in gpu["detail"]


@pytest.mark.slow
def test_skipped_data_reaches_the_owner_and_the_operator(fleet):
    agent = fleet.add("pi")
    for number in range(40):
        (agent.home / "data" / f"gone-{number}.json").symlink_to("nowhere")
    fleet.submit(steps=30)
    fleet.finish()
    assert "data of tiny: It skips 40% of its data" in status(agent)
    shown = json.dumps(fleet.device("pi").model_dump(mode="json"))
    assert "It skips 40% of its data" in shown and "nowhere" not in shown and ".json" not in shown
    assert wait_for(lambda: fleet.device("pi").trains_on)
