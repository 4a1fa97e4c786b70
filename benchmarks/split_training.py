"""What a helper spares a weak device that tunes ResNet-18's last stage, with real processes.

    python -m benchmarks.split_training TRAIN TEST --weights model.safetensors

TRAIN and TEST have a folder for each class. One device holds some of TRAIN, and does one job alone
and with a helper. First it has default settings, which cache the front. Then it is `reproducible`,
so that both runs draw the same batches, and the device and its helper are each killed once. Its CPU
time is that of all its processes from their start, and its bytes are counted inside TCP.
"""

import argparse
import shutil
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file

from emberfl_agent.tasks.images import Images
from emberfl_cli.local import LocalAgent, LocalAggregator
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.views import ENDED, TokenRequest
from emberfl_shared.wire.trust import JoinToken
from tests.support.fleet import events
from tests.support.helpers import pair
from tests.support.proxies import Relay

POLL_SECONDS, PATIENCE_SECONDS = 0.1, 3600.0
RUNS = {
    "alone": "Alone",
    "helped": "With a helper",
    "same": "Alone, reproducible",
    "split": "With a helper, reproducible, and two kills",
}


@dataclass
class Meter:
    agent: LocalAgent
    before_kill: float = 0
    since_start: float = 0
    peak_mib: float = 0
    latest_mib: float = 0

    def read(self) -> None:
        with suppress(psutil.Error):  # A trainer that has ended counts among the daemon's children.
            daemon = psutil.Process(self.agent.pid)
            processes = [daemon, *daemon.children(recursive=True)]
            self.since_start = sum(sum(process.cpu_times()[:4]) for process in processes)
            self.latest_mib = sum(process.memory_info().rss for process in processes) / 2**20
            self.peak_mib = max(self.peak_mib, self.latest_mib)

    def kill_and_restart(self) -> None:
        self.read()
        self.agent.cut()
        self.before_kill, self.since_start = self.before_kill + self.since_start, 0
        self.agent.start()

    @property
    def cpu_seconds(self) -> float:
        return self.before_kill + self.since_start


def run(spec: JobSpec, data: Path, folder: Path, *, split: bool) -> list[str]:
    """Leaves the job's model in the folder."""
    with ExitStack() as stack:
        aggregator = LocalAggregator(folder / "state")
        stack.callback(aggregator.cut)
        aggregator.start()
        client = stack.enter_context(aggregator.client())
        relay = stack.enter_context(Relay(aggregator.port))
        token = JoinToken.decode(client.create_token(TokenRequest(uses=2)).token)
        weak, helper = Meter(LocalAgent(folder / "pi", "pi")), Meter(LocalAgent(folder / "h", "h"))
        weak.agent.join(
            token.model_copy(update={"addresses": [relay.url]}).encode(), "images", data
        )
        if split:
            helper.agent.join(token.encode(), "digits", folder)
            pair(weak.agent, helper.agent, "--task", "images")
        meters = [weak, helper][: 1 + split]
        for meter in meters:
            stack.callback(meter.agent.cut)
            meter.agent.start()
        client.submit(spec)
        kills = [
            (weak, lambda: any(weak.agent.home.glob("spool/parcels/*/*/*.samples-*"))),
            (helper, lambda: events(helper.agent, "started", round=(spec.rounds + 1) // 2)),
        ] * (split and spec.reproducible)
        give_up, working_mib = time.monotonic() + PATIENCE_SECONDS, 0.0
        for look in range(10**9):
            for meter in meters:
                meter.read()
            if kills and kills[0][1]():
                kills.pop(0)[0].kill_and_restart()
            if look % 10 == 0:
                if (view := client.job_status(spec.name)).state in ENDED:
                    break
                working_mib = weak.latest_mib if view.rounds_done < spec.rounds else working_mib
                if time.monotonic() > give_up:
                    raise SystemExit(f"the job is stuck: {view.reason}")
            time.sleep(POLL_SECONDS)
        if view.state != "finished" or kills:
            raise SystemExit(f"the job is {view.state}, with {len(kills)} kills to go")
        client.export(spec.name, folder / "model.safetensors")
    megabytes = (f"{relay.passed[way] / 1e6:.1f}" for way in ("up", "down"))
    helped = f"{helper.cpu_seconds:.1f}" if split else ""
    return [
        f"{weak.cpu_seconds:.1f}",
        f"{weak.peak_mib:.0f}",
        f"{working_mib:.0f}",
        *megabytes,
        helped,
    ]


def accuracy(spec: JobSpec, weights: Path, pictures: Path) -> float:
    task, right, count = Images(spec.params), 0, 0
    model = task.model().eval()
    model.load_state_dict(load_file(weights))
    with torch.no_grad():
        for label, name in enumerate(task.settings.classes):
            inputs = torch.stack(
                [task.encode(path) for path in sorted((pictures / name).iterdir())]
            )
            right += sum(int((model(some).argmax(1) == label).sum()) for some in inputs.split(25))
            count += len(inputs)
    return right / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--weights", type=Path, help="of timm/resnet18.a1_in1k; else random ones")
    parser.add_argument("--count", type=int, default=500, help="pictures on the device")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--size", type=int, default=112)
    parser.add_argument("--model", default="resnet18")
    parser.add_argument("--train-from", default="layer4")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    options = parser.parse_args()
    torch.set_num_threads(1)
    classes = sorted(path.name for path in options.train.iterdir() if path.is_dir())
    print(
        "| The device | CPU seconds | Peak MiB | MiB in the last round | MB up | MB down |", end=""
    )
    print(" The helper's CPU seconds | Accuracy |\n" + "|---" * 8 + "|")
    with tempfile.TemporaryDirectory(prefix="split-", dir=".") as name:
        scratch = Path(name).resolve()
        for label in classes:
            (folder := scratch / "data" / label).mkdir(parents=True)
            for path in sorted((options.train / label).iterdir())[: options.count // len(classes)]:
                shutil.copy(path, folder / f"{label}-{path.name}")
        for kind in options.runs:
            spec = JobSpec(
                name="last-stage",
                task="images",
                rounds=options.rounds,
                devices_per_round=1,
                steps=options.steps,
                learning_rate=0.03,
                reproducible=kind in ("same", "split"),
                initial_weights=options.weights and str(options.weights.resolve()),
                reinitialize=["fc.*"] if options.weights else [],
                params={"classes": classes, "size": options.size}
                | {"model": options.model, "train_from": options.train_from},
            )
            cells = run(spec, scratch / "data", scratch / kind, split=kind in ("helped", "split"))
            score = accuracy(spec, scratch / kind / "model.safetensors", options.test)
            print(f"| {RUNS[kind]}", *cells, f"{score:.2%} |", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
