"""The aggregator's peak memory on each path that a frozen base takes, for bases of several sizes.

    python benchmarks/frozen_base.py [--megabytes 1 268]

The base is one tensor, under a head of 3 MB. Each figure is the kernel's high-water mark of a real
`emberfl serve` up to the end of that step, but the last, which is that of `emberfl backup`.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

from emberfl_cli.local import LocalAgent, LocalAggregator
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.views import TokenRequest

TASK = """
import torch
from emberfl_agent import Task

class Adapted(Task):
    name = "adapted"

    def model(self):
        model = torch.nn.Linear(1000, 750)
        base = torch.randn(self.params["megabytes"] * 250_000) + (self.context.device == "odd")
        model.base = torch.nn.Parameter(base, requires_grad=False)
        return model

    def dataset(self, data_dir):
        return torch.randn(50, 1000)

    def loss(self, model, batch):
        return model(batch).square().mean()
"""
BACKUP = """
import sys
from pathlib import Path
from emberfl_cli.main import main
main(["backup", sys.argv[1], "--state", sys.argv[2]], standalone_mode=False)
print(Path("/proc/self/status").read_text())
"""


def peak_mib(status: str) -> float:
    return int(re.findall(r"VmHWM:\s+(\d+) kB", status)[0]) / 1024


def peaks(megabytes: int, folder: Path, stack: ExitStack) -> Iterator[tuple[str, float]]:
    aggregator, task, export = LocalAggregator(folder / "state"), folder / "t.py", folder / "export"
    task.write_text(TASK)
    stack.callback(aggregator.cut)
    aggregator.start()
    client = stack.enter_context(aggregator.client())

    def peak() -> float:
        return peak_mib(Path(f"/proc/{aggregator.pid}/status").read_text())

    def wait_until(condition: Callable[[], object]) -> None:
        give_up = time.monotonic() + 600
        while not condition():
            if time.monotonic() > give_up:
                raise SystemExit(f"the job is stuck:\n{aggregator.last_words()}")
            time.sleep(0.3)

    def add(name: str) -> None:
        agent = LocalAgent(folder / name, name)
        agent.join(client.create_token(TokenRequest()).token, f"{task}:Adapted", folder)
        stack.callback(agent.cut)
        agent.start()

    def run(name: str, weights: str | None = None, devices: int = 1) -> None:
        spec = JobSpec(
            name=name,
            task="adapted",
            rounds=1,
            steps=2,
            devices_per_round=devices,
            final_evaluation=False,
            initial_weights=weights,
            params={"megabytes": megabytes},
        )
        client.submit(spec)
        wait_until(lambda: client.job_status(name).state == "finished")

    yield "Idle", peak()
    add("builder")
    run("first")
    client.export("first", export)
    yield "First model, a round, the base's upload, export", peak()
    client.promote("first")
    wait_until((folder / "builder/models/first.safetensors").exists)
    yield "Promotion", peak()
    run("from-file", str(export))
    yield "A job from that export", peak()
    add("odd")
    run("from-job", "job:first", devices=2)
    yield "A job from the first, with a device that downloads the base", peak()
    wait_until(lambda: len(list(aggregator.state.glob("blobs/bases/*"))) == 1)
    yield "Garbage collection", peak()
    command = [sys.executable, "-c", BACKUP, str(folder / "backup"), str(aggregator.state)]
    yield "Backup", peak_mib(subprocess.check_output(command, text=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[1, 268])
    sizes, columns = parser.parse_args().megabytes, []
    for megabytes in sizes:
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            columns.append(dict(peaks(megabytes, Path(folder), stack)))
    print("| Peak RSS in MiB, with a base of |", *(f"{size} MB |" for size in sizes))
    print("|---" * (len(sizes) + 1) + "|")
    for step in columns[0]:
        print(f"| {step} |", *(f"{column[step]:.0f} |" for column in columns))


if __name__ == "__main__":
    main()
