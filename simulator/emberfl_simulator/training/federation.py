"""The model of one simulated run. It is kept on disk after each round, to go on after a stop."""

import hashlib
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from pathlib import Path

from pydantic import Field

from emberfl_aggregator.decisions import averaging, screening
from emberfl_shared.durable import write_durably
from emberfl_shared.errors import EmberError
from emberfl_shared.fields import Message
from emberfl_shared.layout import changing
from emberfl_shared.protocol import Evaluation
from emberfl_shared.tensors import Tensors, from_safetensors, to_safetensors
from emberfl_simulator.devices import device_names
from emberfl_simulator.scenario import Scenario, Training
from emberfl_simulator.training.calls import Setup, Trained, call

IN_FLIGHT = 32  # updates of one round that are being made or waiting, which bounds memory


class Scores(Message):
    losses: dict[int, float | None] = Field(default_factory=dict)  # by round
    metrics: dict[int, dict[str, float]] = Field(default_factory=dict)


class Federation:
    def __init__(self, scenario: Scenario, training: Training, pool: Executor, saved: Path) -> None:
        self._setup = Setup(job=scenario.job, training=training, fleet_size=scenario.fleet_size)
        self._pool, self._saved = pool, saved
        self._indexes = {name: index for index, name in enumerate(device_names(scenario))}
        self.layout, first = pool.submit(call, "first", self._setup).result()
        self.model: Tensors = {name: first[name] for name in changing(self.layout)}
        self.scores = Scores()
        if saved.exists():
            line, _, content = saved.read_bytes().partition(b"\n")
            self.scores, self.model = Scores.model_validate_json(line), from_safetensors(content)

    def train(self, number: int, devices: list[str]) -> None:
        if number in self.scores.losses:
            return
        # As on real devices, a model is scored while the next round trains from it.
        at_most = self._setup.training.evaluation_samples
        scoring = self._score(at_most) if number > 1 and at_most else []
        by_samples = self._setup.job.weighting == "samples"
        losses: list[tuple[float, int]] = []

        def updates() -> Iterator[tuple[float, averaging.Update]]:
            for trained in self._trainings(number, devices):
                if trained and not screening.fault_in_tensors(trained.tensors.items(), self.model):
                    losses.append((trained.loss, trained.samples))
                    yield trained.samples if by_samples else 1, trained.tensors.items()

        self.model = averaging.average(updates()) or self.model
        if devices and not losses:
            raise EmberError(f"training diverged in round {number}; try a lower learning_rate")
        self.scores.losses[number] = averaging.weighted_mean(losses) if losses else None
        self.scores.metrics[number - 1] = _mean(scoring)
        line = self.scores.model_dump_json().encode()
        write_durably(self._saved, [line, b"\n", to_safetensors(self.model)])

    def finish(self) -> tuple[dict[str, float], str]:
        """The last model's metrics and hash."""
        metrics = _mean(self._score(None)) if self._setup.job.final_evaluation else {}
        self.scores.metrics[max(self.scores.losses, default=0)] = metrics
        return metrics, hashlib.sha256(to_safetensors(self.model)).hexdigest()

    def _trainings(self, number: int, devices: list[str]) -> Iterator[Trained | None]:
        pending: deque[Future[Trained | None]] = deque()
        for name in devices:
            arguments = (self._setup, self._indexes[name], name, number, self.model)
            pending.append(self._pool.submit(call, "train", *arguments))
            if len(pending) == IN_FLIGHT:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def _score(self, at_most: int | None) -> list[Future[Evaluation | None]]:
        training = self._setup.training
        folders = [training.data]
        if training.split == "folders":
            folders = [training.data / name for name in self._indexes]
            at_most = at_most and max(1, at_most // len(folders))
        return [
            self._pool.submit(call, "score", self._setup, folder, self.model, at_most)
            for folder in folders
        ]


def _mean(scoring: list[Future[Evaluation | None]]) -> dict[str, float]:
    return averaging.mean_metrics(filter(None, (future.result() for future in scoring)))
