"""The model of one simulated run. It is kept on disk after each round, to go on after a stop."""

import hashlib
import statistics
import tempfile
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import Executor, Future
from functools import partial
from pathlib import Path
from typing import IO

from pydantic import Field

from emberfl_aggregator.decisions.merging import averaging
from emberfl_aggregator.decisions.merging.merge import Contribution, Memory, merge
from emberfl_shared.durable import write_durably
from emberfl_shared.errors import EmberError
from emberfl_shared.fields import Message
from emberfl_shared.layout import changing
from emberfl_shared.protocol import Evaluation
from emberfl_shared.tensors import Tensors, from_safetensors, to_safetensors
from emberfl_simulator.devices import device_names
from emberfl_simulator.scenario import Scenario, Training
from emberfl_simulator.training.calls import Setup, Trained, call

IN_FLIGHT = 32  # updates of one round that are being made or waiting
HELD_BYTES = 256 << 20  # Beyond this a round's updates wait on disk.


class Report(Message):
    """What the aggregator learns from one update."""

    samples: int
    loss: float
    judged: bool
    evidence: str | None


class _Log(Message):
    reports: dict[int, dict[str, Report]] = Field(default_factory=dict)  # by round and device
    metrics: dict[int, dict[str, float]] = Field(default_factory=dict)
    typical_norms: dict[int, float | None] = Field(default_factory=dict)


class Federation:
    def __init__(self, scenario: Scenario, training: Training, pool: Executor, saved: Path) -> None:
        self._setup = Setup(job=scenario.job, training=training, fleet_size=scenario.fleet_size)
        self._pool, self._saved = pool, saved
        names = device_names(scenario)
        self._indexes = {name: index for index, name in enumerate(names)}
        groups = (group for group in scenario.devices for _ in range(group.count))
        self._bad = {name: g.bad for name, g in zip(names, groups, strict=True) if g.bad}
        self.layout, first = pool.submit(call, "first", self._setup).result()
        # The model that each round starts from, and under "optimizer" that one's state.
        self._held: dict[str, Tensors] = {"1": {key: first[key] for key in changing(self.layout)}}
        self._log = _Log()
        self._scoring: dict[int, list[Future[Evaluation | None]]] = {}
        if saved.exists():
            self._restore()

    def sample_counts(self) -> dict[str, int]:
        counts = self._pool.submit(call, "sample_counts", self._setup, list(self._indexes)).result()
        return dict(zip(self._indexes, counts, strict=True))

    def train(
        self, number: int, made_for: Mapping[str, int], keep: Collection[int]
    ) -> dict[str, Report]:
        """Make round `number`'s model from each device's update, and `keep` older bases."""
        if number not in self._log.reports:
            self._log.reports[number] = self._merge(number, made_for)
            wanted = {"optimizer", *map(str, (*keep, number + 1))}
            self._held = {key: tensors for key, tensors in self._held.items() if key in wanted}
            self.metrics(number - 1)
            self._save()
        # As on real devices, a model is scored while the next round trains from it.
        at_most = self._setup.training.evaluation_samples
        if at_most and number not in self._log.metrics:
            self._scoring[number] = self._score(number, at_most)
        return self._log.reports[number]

    def metrics(self, number: int) -> dict[str, float]:
        if number in self._scoring:
            self._log.metrics[number] = _mean(self._scoring.pop(number))
        return self._log.metrics.get(number, {})

    def finish(self) -> tuple[dict[str, float], str]:
        """The last model's metrics, on all the test data, and its hash."""
        last = max(self._log.reports, default=0)
        metrics = _mean(self._score(last, None)) if self._setup.job.final_evaluation else {}
        return metrics, hashlib.sha256(to_safetensors(self._held[str(last + 1)])).hexdigest()

    def _merge(self, number: int, made_for: Mapping[str, int]) -> dict[str, Report]:
        current = self._held[str(number + 1)] = self._held[str(number)]
        with tempfile.SpooledTemporaryFile(HELD_BYTES) as shelf:
            made = {}
            for name, trained in self._trainings(made_for):
                read = partial(_read, shelf, shelf.tell(), shelf.write(trained.content))
                made[name] = (trained.samples, trained.loss, trained.summary, read)
            if made_for and not made:
                raise EmberError(f"training diverged in round {number}; try a lower learning_rate")
            if not made:
                return {}
            usual = statistics.median_low(loss for _, loss, _, _ in made.values())
            contributions = [
                Contribution(
                    samples=samples,
                    loss=usual if name in self._bad and self._bad[name].hides_loss else loss,
                    staleness=number - made_for[name],
                    summary=summary,
                    trusted=False,
                    base=partial(self._held.__getitem__, str(made_for[name])),
                    tensors=read,
                )
                for name, (samples, loss, summary, read) in made.items()
            ]
            memory = Memory(
                self._held.get("optimizer", {}), self._log.typical_norms.get(number - 1)
            )
            merged = merge(
                self._setup.job, self.layout, current, contributions, memory, tempfile.TemporaryFile
            )
        self._held |= {str(number + 1): merged.model, "optimizer": merged.memory.optimizer}
        self._log.typical_norms[number] = merged.memory.typical_norm
        return {
            name: Report(
                samples=update.samples,
                loss=update.loss or 0,
                judged=n in merged.verdicts,
                evidence=merged.verdicts.get(n),
            )
            for n, (name, update) in enumerate(zip(made, contributions, strict=True))
        }

    def _trainings(self, made_for: Mapping[str, int]) -> Iterator[tuple[str, Trained]]:
        pending: deque[tuple[str, Future[Trained | None]]] = deque()
        order = sorted(made_for)
        while order or pending:
            while order and len(pending) < IN_FLIGHT:
                name = order.pop(0)
                number, bad = made_for[name], self._bad.get(name)
                bad = bad if bad and number >= bad.from_round else None
                arguments = (self._indexes[name], name, number, self._held[str(number)], bad)
                pending.append((name, self._pool.submit(call, "train", self._setup, *arguments)))
            name, future = pending.popleft()
            if trained := future.result():
                yield name, trained

    def _score(self, number: int, at_most: int | None) -> list[Future[Evaluation | None]]:
        training, model = self._setup.training, self._held[str(number + 1)]
        folders = [training.data]
        if training.split == "folders":
            folders = [training.data / name for name in self._indexes]
            at_most = at_most and max(1, at_most // len(folders))
        return [
            self._pool.submit(call, "score", self._setup, folder, model, at_most)
            for folder in folders
        ]

    def _save(self) -> None:
        flat = {f"{key}/{n}": t for key, held in self._held.items() for n, t in held.items()}
        line = self._log.model_dump_json().encode()
        write_durably(self._saved, [line, b"\n", to_safetensors(flat)])

    def _restore(self) -> None:
        line, _, content = self._saved.read_bytes().partition(b"\n")
        self._log, self._held = _Log.model_validate_json(line), {}
        for path, tensor in from_safetensors(content).items():
            key, _, name = path.partition("/")
            self._held.setdefault(key, {})[name] = tensor


def _read(shelf: IO[bytes], start: int, length: int) -> averaging.Update:
    shelf.seek(start)
    return from_safetensors(shelf.read(length)).items()


def _mean(scoring: list[Future[Evaluation | None]]) -> dict[str, float]:
    return averaging.mean_metrics(filter(None, (future.result() for future in scoring)))
