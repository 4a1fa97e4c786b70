"""Rounds of ResNet-18's head on a real aggregator and agent, beside a bare PyTorch loop.

    python -m benchmarks.frozen_front PICTURES --weights model.safetensors

PICTURES has a folder for each class. Both sides train on one thread, from the same weights, on the
same pictures, of which a tenth are held out. emberfl is timed from submitting the job until it has
finished, with an empty cache: that counts the base's upload and download, checkpoints, scores,
checks of labels and the final evaluation. The bare loop only takes the same number of steps.
"""

import argparse
import itertools
import shutil
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader

from emberfl_agent.storage.front_store import stores_in
from emberfl_agent.tasks.images import Images
from emberfl_cli.local import LocalAgent, LocalAggregator
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.views import ENDED, TokenRequest

POLL_SECONDS = 0.5  # Asking costs the aggregator time too.


def cpu_seconds(*pids: int) -> float:
    parents = [psutil.Process(pid) for pid in pids]
    processes = [*parents, *(child for p in parents for child in p.children(recursive=True))]
    return sum(sum(process.cpu_times()[:4]) for process in processes)


def federated(spec: JobSpec, data: Path, scratch: Path) -> tuple[float, float, float]:
    """Seconds, CPU seconds of all its processes, and accuracy."""
    with ExitStack() as stack:
        aggregator, agent = LocalAggregator(scratch / "state"), LocalAgent(scratch / "home", "pi")
        stack.callback(aggregator.cut)
        aggregator.start()
        client = stack.enter_context(aggregator.client())
        agent.join(client.create_token(TokenRequest()).token, "images", data)
        stack.callback(agent.cut)
        agent.start()

        def run(job: JobSpec) -> int:
            cached = 0
            client.submit(job)
            while (view := client.job(job.name, after=job.rounds)).state not in ENDED:
                if view.current and view.current.problems:
                    raise SystemExit(f"emberfl is stuck: {view.reason}")
                sizes = (path.stat().st_size for path in stores_in(agent.home / "spool"))
                with suppress(FileNotFoundError):
                    cached = max(cached, sum(sizes))
                time.sleep(POLL_SECONDS)
            return cached

        # Neither side is timed while it imports torch.
        params = {"classes": spec.params["classes"]}
        run(
            JobSpec(
                name="warm", task="images", rounds=1, devices_per_round=1, steps=1, params=params
            )
        )
        began, used = time.monotonic(), cpu_seconds(aggregator.pid, agent.pid)
        cached = run(spec)
        seconds, used = time.monotonic() - began, cpu_seconds(aggregator.pid, agent.pid) - used
        view = client.job(spec.name)
        print("Rounds, in seconds:", *(f"{round_.seconds:.2f}" for round_ in view.rounds))
        print(f"Cache: {cached / 1e6:.1f} MB")
        return seconds, used, view.metrics["accuracy"]


def bare(spec: JobSpec, data: Path, rounds: int) -> tuple[float, float, float]:
    torch.set_num_threads(1)
    torch.manual_seed(spec.seed)
    task = Images(spec.params)
    model = task.model().eval()  # A frozen BatchNorm keeps its statistics.
    if spec.initial_weights:
        weights = load_file(spec.initial_weights)
        model.load_state_dict({n: t for n, t in weights.items() if n[:3] != "fc."}, strict=False)
    training: Any = task.dataset(data)
    validation: Any = task.validation_dataset(data)
    optimizer = torch.optim.SGD(model.get_submodule("fc").parameters(), spec.learning_rate)
    loader = DataLoader(training, spec.batch_size, shuffle=True, drop_last=True)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    began, used = time.monotonic(), time.process_time()
    for pictures, labels in itertools.islice(batches, rounds * spec.steps):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(pictures), labels).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
    seconds, used = time.monotonic() - began, time.process_time() - used
    with torch.no_grad():
        right = sum(int((model(x).argmax(dim=1) == y).sum()) for x, y in DataLoader(validation, 20))
    return seconds, used, right / len(validation)


def copy_some(pictures: Path, count: int, data: Path) -> list[str]:
    """As many of each class. Returns the classes."""
    folders = sorted(path for path in pictures.iterdir() if path.is_dir())
    for folder in folders:
        (data / folder.name).mkdir(parents=True)
        for path in sorted(folder.iterdir())[: count // len(folders)]:
            shutil.copy(path, data / folder.name / f"{folder.name}-{path.name}")
    return [folder.name for folder in folders]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", type=Path)
    parser.add_argument("--weights", type=Path, help="of timm/resnet18.a1_in1k; else random ones")
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--batch-size", type=int, default=20)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--bare-rounds", type=int, help="time only so many, and scale them up")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="front-", dir=".") as folder:
        scratch = Path(folder).resolve()
        classes = copy_some(options.pictures, options.count, data := scratch / "data")
        spec = JobSpec(
            name="head",
            task="images",
            rounds=options.rounds,
            devices_per_round=1,
            steps=options.steps,
            batch_size=options.batch_size,
            learning_rate=0.1,
            initial_weights=options.weights and str(options.weights.resolve()),
            reinitialize=["fc.*"] if options.weights else [],
            params={
                "classes": classes,
                "model": "resnet18",
                "size": options.size,
                "head_only": True,
            },
        )
        ours = federated(spec, data, scratch)
        timed = options.bare_rounds or spec.rounds
        seconds, used, accuracy = bare(spec, data, timed)
    scale = spec.rounds / timed
    print("| | Seconds | CPU seconds | Accuracy |\n|---|---|---|---|")
    print("| emberfl | {:.1f} | {:.1f} | {:.1%} |".format(*ours))
    label = "Bare" if scale == 1 else f"Bare, {scale:g} times the first {timed} rounds"
    print(f"| {label} | {seconds * scale:.1f} | {used * scale:.1f} | {accuracy:.1%} |")
    print(f"| Ratio | {seconds * scale / ours[0]:.1f} | {used * scale / ours[1]:.1f} | |")


if __name__ == "__main__":
    main()
