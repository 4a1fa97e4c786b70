"""Size and speed of the tensor codec beside plain zstd, on models trained on MNIST.

Each model takes SGD steps (learning rate 0.03, batch 20) from a base, as a device does in a round.
The base is either the fresh model or the model after 50 steps. r is encoded bytes over raw bytes.
A speed is raw bytes over the median CPU time of one thread. Each range spans both bases and 3, 10
and 50 steps.

    python benchmarks/codec.py --mnist DIR
"""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch
import zstandard
from rich.console import Console
from rich.table import Table
from torch import nn
from torch.utils.data import DataLoader, Dataset

from emberfl_agent.tasks.mnist import Mnist
from emberfl_shared.codec import decode, encode, sparse
from emberfl_shared.tensors import Tensors, to_safetensors
from emberfl_shared.updates.sparse import difference

MEASURED_STEPS = (3, 10, 50)
ROUNDS = 2
REPEATS = 5

Result = tuple[int, float, float]  # encoded bytes, seconds to encode, seconds to decode


def wide_network() -> nn.Module:
    hidden = [nn.Linear(784, 3200), nn.ReLU(), nn.Linear(3200, 3200), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(3200, 10))


def linear_model() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 10))


def weights(model: nn.Module) -> Tensors:
    return {name: tensor.numpy().copy() for name, tensor in model.state_dict().items()}


def snapshots(model: nn.Module, data: Dataset[Any]) -> Iterator[tuple[Tensors, Tensors]]:
    """The weights at each measured step, each with its round's base."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03)
    batches = iter(DataLoader(data, batch_size=20, shuffle=True))
    for _ in range(ROUNDS):
        base = weights(model)
        for step in range(1, max(MEASURED_STEPS) + 1):
            images, labels = next(batches)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            if step in MEASURED_STEPS:
                yield weights(model), base


def cpu_seconds(work: Callable[[], object]) -> float:
    samples = []
    for _ in range(REPEATS):
        start = time.process_time()
        work()
        samples.append(time.process_time() - start)
    return statistics.median(samples)


def plain_zstd(tensors: Tensors, base: Tensors) -> Result:
    raw = to_safetensors(tensors)
    frame = zstandard.compress(raw)
    return (
        len(frame),
        cpu_seconds(lambda: zstandard.compress(raw)),
        cpu_seconds(lambda: zstandard.decompress(frame)),
    )


def codec(tensors: Tensors, base: Tensors, *, int8: bool) -> Result:
    quantise = list(tensors) if int8 else []
    chunks = list(encode(tensors, base, quantise=quantise))
    if not int8 and to_safetensors(decode(chunks, base)) != to_safetensors(tensors):
        raise click.ClickException("the lossless codec changed the tensors")
    return (
        sum(map(len, chunks)),
        cpu_seconds(lambda: list(encode(tensors, base, quantise=quantise))),
        cpu_seconds(lambda: decode(chunks, base)),
    )


def sparse_codec(tensors: Tensors, base: Tensors) -> Result:
    """Encoding takes in a remainder, and makes the next."""
    remainder = difference(tensors, base, base, {})[1]
    content = difference(tensors, base, base, remainder)[0]
    return (
        len(content),
        cpu_seconds(lambda: difference(tensors, base, base, remainder)),
        cpu_seconds(lambda: dict(sparse.decode([content], base))),
    )


CODECS: dict[str, Callable[[Tensors, Tensors], Result]] = {
    "plain zstd": plain_zstd,
    "lossless": partial(codec, int8=False),
    "int8": partial(codec, int8=True),
    "sparse": sparse_codec,
}


def span(values: list[float], digits: int = 0) -> str:
    return f"{min(values):.{digits}f}-{max(values):.{digits}f}"


@click.command(help=__doc__)
@click.option("--mnist", required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--seed", default=0, show_default=True)
def main(mnist: Path, seed: int) -> None:
    torch.set_num_threads(1)
    task = Mnist(params={})
    data = task.dataset(mnist)
    models = {"paper's CNN": task.model, "wide MLP": wide_network, "linear": linear_model}
    table = Table("Model", "MB", "Codec", "r", "Encode MB/s", "Decode MB/s", box=None)
    for name, build in models.items():
        torch.manual_seed(seed)
        model = build()
        size = sum(array.nbytes for array in weights(model).values())
        results = defaultdict(list)
        for tensors, base in snapshots(model, data):
            for label, measure in CODECS.items():
                results[label].append(measure(tensors, base))
        for label, rows in results.items():
            encoded, *timings = zip(*rows, strict=True)
            ratios = span([count / size for count in encoded], digits=3)
            speeds = (span([size / 1e6 / seconds for seconds in timing]) for timing in timings)
            table.add_row(name, f"{size / 1e6:.2f}", label, ratios, *speeds)
    Console().print(table)


if __name__ == "__main__":
    main()
