"""Peak memory of an agent that trains the paper's CNN, against a bare PyTorch loop.

    python benchmarks/memory.py --mnist DIR

Both sides have one thread, batches of 20 and the same data, kept as bytes. RSS is the kernel's
high-water mark, summed over daemon and trainer, so the libraries that they share count twice.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from emberfl_cli.local import LocalAgent, LocalAggregator
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.views import TokenRequest

STEPS, ROUNDS, TARGET_MIB = 50, 3, 80
# It imports nothing of emberfl's, whose libraries would count against the bare side.
BARE_LOOP = """
import gzip, sys
from pathlib import Path
import numpy as np, torch
from torch import nn

def read(pattern, header):
    path = min(Path(sys.argv[1]).rglob(pattern))
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return np.frombuffer(content, np.uint8, offset=header)

torch.set_num_threads(1)
images, labels = read("train-images*", 16).reshape(-1, 1, 28, 28), read("train-labels*", 8)
model = nn.Sequential(
    nn.Conv2d(1, 32, 5, padding=2), nn.MaxPool2d(2), nn.ReLU(),
    nn.Conv2d(32, 64, 5, padding=2), nn.MaxPool2d(2), nn.ReLU(),
    nn.Flatten(), nn.Linear(64 * 7 * 7, 512), nn.ReLU(), nn.Linear(512, 10),
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.03)
for _ in range(int(sys.argv[2])):
    batch = np.random.randint(len(labels), size=20)
    x, y = torch.tensor(images[batch]) / 255, torch.tensor(labels[batch]).long()
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
print(Path("/proc/self/status").read_text())
"""


def peak_mib(status: str) -> float:
    return int(re.findall(r"VmHWM:\s+(\d+) kB", status)[0]) / 1024


def bare_peak(mnist: Path) -> float:
    command = [sys.executable, "-c", BARE_LOOP, str(mnist), str(STEPS * ROUNDS)]
    return peak_mib(subprocess.check_output(command, text=True))


def agent_peaks(mnist: Path, scratch: Path) -> tuple[float, float]:
    """The daemon's and the trainer's, over whole rounds with evaluation and checkpoints."""
    aggregator, agent = LocalAggregator(scratch / "aggregator"), LocalAgent(scratch / "pi", "pi")
    try:
        aggregator.start()
        with aggregator.client() as client:
            agent.join(client.create_token(TokenRequest()).token, "mnist", mnist)
            agent.start()
            # The job is left running, as the trainer's figures would end with it.
            settings = {"rounds": 1000, "devices_per_round": 1, "steps": STEPS, "checkpoint": 5}
            client.submit(JobSpec(name="memory", task="mnist", **settings))
            while len(client.job("memory").rounds) < ROUNDS:
                if any(entry.get("event") == "failed" for entry in agent.log) or not agent.running:
                    raise SystemExit(f"the agent failed:\n{agent.last_words()}")
                time.sleep(0.5)
        (trainer,) = psutil.Process(agent.pid).children()
        statuses = (Path(f"/proc/{pid}/status").read_text() for pid in (agent.pid, trainer.pid))
        of_daemon, of_trainer = map(peak_mib, statuses)
        return of_daemon, of_trainer
    finally:
        agent.cut()
        aggregator.cut()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", type=Path, required=True, help="a folder of IDX files")
    mnist = parser.parse_args().mnist
    bare = bare_peak(mnist)
    with tempfile.TemporaryDirectory() as scratch:
        daemon, trainer = agent_peaks(mnist, Path(scratch))
    print("| Peak RSS | MiB |\n|---|---|")
    rows = {"Bare loop": bare, "Daemon": daemon, "Trainer": trainer, "Both": daemon + trainer}
    rows[f"Above the bare loop (target: {TARGET_MIB})"] = daemon + trainer - bare
    for name, mib in rows.items():
        print(f"| {name} | {mib:.0f} |")


if __name__ == "__main__":
    main()
