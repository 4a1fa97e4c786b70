"""The model of one simulated run. It is kept on disk after each round, to go on after a stop."""

import hashlib
import statistics
import tempfile
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import Executor, Future
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO

from pydantic import Field

from emberfl_aggregator.decisions import labels
from emberfl_aggregator.decisions.masking import SpoiledSumError
from emberfl_aggregator.decisions.merging import averaging, sparse_model
from emberfl_aggregator.decisions.merging.merge import (
    Contribution,
    Merged,
    MergeState,
    merge,
    merge_sum,
)
from emberfl_aggregator.decisions.orchestration import quarantine
from emberfl_shared.errors import EmberError
from emberfl_shared.fields import Message
from emberfl_shared.privacy.grid import Ranges
from emberfl_shared.privacy.masked_sum import mean_without_masks
from emberfl_shared.privacy_budget import Account
from emberfl_shared.system.durable import write_durably
from emberfl_shared.tensors import Tensors, from_safetensors, to_safetensors
from emberfl_shared.views.scores import Scores
from emberfl_shared.wire.layout import local
from emberfl_simulator import sizes
from emberfl_simulator.fleet.devices import device_names
from emberfl_simulator.scenario import Scenario, Training
from emberfl_simulator.training.calls import Budgeted, First, Setup, Trained, Work
from emberfl_simulator.training.dispatch import call
from emberfl_simulator.training.scorer import Pending, Scorer

IN_FLIGHT = 32  # updates of one round that are being made or waiting
HELD_BYTES = 256 << 20  # Beyond this a round's updates wait on disk.
LOCAL, STEPS = "local:", "steps:"


@dataclass(frozen=True)
class ClosedRound:
    """What the engine has decided."""

    number: int
    made_for: Mapping[str, int]  # the round of each update that counts in this one
    keep: Collection[int]  # older rounds, whose models late work still needs
    scoring: Collection[str]  # quarantined devices whose turn it is to check their labels
    usable: quarantine.Usable
    room: int  # for updates in a masked sum
    turns: int | None  # under epsilon


class Report(Message):
    """What the aggregator learns from one update."""

    samples: int
    loss: float | None


class _Log(Message):
    reports: dict[int, dict[str, Report]] = Field(default_factory=dict)  # by round and device
    quarantines: dict[int, dict[str, str]] = Field(default_factory=dict)  # in force after a round
    standings: dict[str, labels.Standing] = Field(default_factory=dict)
    checks: dict[str, labels.Check] = Field(default_factory=dict)  # the latest last
    metrics: dict[int, dict[str, float]] = Field(default_factory=dict)
    typical_norms: dict[int, float | None] = Field(default_factory=dict)
    accounts: dict[str, Account] = Field(default_factory=dict)
    ranges: Ranges = Field(default_factory=dict)  # of the latest masked sum
    masked_bytes: dict[int, int] = Field(default_factory=dict)
    sparse_bytes: dict[int, tuple[float, int]] = Field(default_factory=dict)


class Federation:
    def __init__(self, scenario: Scenario, training: Training, pool: Executor, saved: Path) -> None:
        setup = Setup(job=scenario.job, training=training, fleet_size=scenario.fleet_size)
        pooled = pool.submit(call, "statistics", setup).result()
        self._setup = setup.model_copy(update={"statistics": pooled})
        self._pool, self._saved = pool, saved
        names = device_names(scenario)
        self._indexes = {name: index for index, name in enumerate(names)}
        groups = (group for group in scenario.devices for _ in range(group.count))
        self._bad = {name: g.bad for name, g in zip(names, groups, strict=True) if g.bad}
        first: First = pool.submit(call, "first", self._setup).result()
        self.layout, self.builds_frozen = first.layout, first.builds_frozen
        # The model that each round starts from, and under "optimizer" that one's state.
        self._held: dict[str, Tensors] = {"1": first.model}
        self._local: dict[str, Tensors] = {}  # of each device that has trained them
        self._of_steps: dict[str, Tensors] = {}  # what each device's last update left out
        self._scorer = Scorer(self._setup, pool, names, personal=bool(local(self.layout)))
        self._log = _Log()
        self._turns: dict[int, int | None] = {}
        self._scoring: dict[int, Pending] = {}
        if saved.exists():
            self._restore()

    def sample_counts(self) -> dict[str, int]:
        counts = self._pool.submit(call, "sample_counts", self._setup, list(self._indexes)).result()
        return dict(zip(self._indexes, counts, strict=True))

    def train(self, closed: ClosedRound) -> dict[str, Report]:
        """Make the round's model from each device's update."""
        number = closed.number
        self._turns[number] = closed.turns
        if number not in self._log.reports:
            checks = self._check_labels(number, closed.scoring)
            self._log.reports[number] = self._merge(closed, checks)
            self._log.quarantines[number] = self._judge(checks, closed.usable)
            wanted = {"optimizer", *map(str, (*closed.keep, number + 1))}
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
            scores = self._scorer.pooled(number, self._scoring.pop(number))
            self._log.metrics[number] = scores.metrics
        return self._log.metrics.get(number, {})

    def quarantines(self, number: int) -> dict[str, str]:
        """The devices that are kept out after that round, and why."""
        return self._log.quarantines.get(number, {})

    def masked_bytes(self, number: int) -> int | None:
        """Of an update in the round after, whose grid follows from that one's sum."""
        return self._log.masked_bytes.get(number)

    def sparse_bytes(self, number: int) -> tuple[float, int] | None:
        """Of that round's mean update, and of the difference to its model."""
        return self._log.sparse_bytes.get(number)

    def epsilon_spent(self) -> float | None:
        """The most that any device has spent on training."""
        privacy = self._setup.job.privacy
        spent = (account.epsilon(privacy.delta) for account in self._log.accounts.values())
        return privacy.epsilon and max(spent, default=0.0)

    def finish(self) -> tuple[Scores, str]:
        """The last model's scores, on all the test data, and its hash."""
        last = max(self._log.reports, default=0)
        pending = self._score(last, None) if self._setup.job.final_evaluation else {}
        scores = self._scorer.pooled(last, pending)
        return scores, hashlib.sha256(to_safetensors(self._held[str(last + 1)])).hexdigest()

    def _check_labels(self, number: int, names: Collection[str]) -> dict[str, labels.Check]:
        asked = {
            name: self._pool.submit(call, "check", self._setup, self._work(name, number))
            for name in names
        }
        return {name: check for name, future in asked.items() if (check := future.result())}

    def _judge(
        self, checks: Mapping[str, labels.Check], usable: quarantine.Usable
    ) -> dict[str, str]:
        log = self._log
        earlier = [pair for pair in log.checks.items() if pair[0] not in checks]
        log.checks.clear()
        log.checks.update([*earlier, *checks.items()][-labels.COMPARED_DEVICES :])
        log.standings.update(
            quarantine.review(self._setup.job, checks, log.checks, log.standings, usable)
        )
        return {name: s.reason for name, s in log.standings.items() if s.is_barred}

    def _work(self, name: str, number: int) -> Work:
        bad = self._bad.get(name)
        bad = bad if bad and number >= bad.from_round else None
        base, budgeted = self._held[str(number)] | self._local.get(name, {}), None
        if turns := self._turns[number]:
            budgeted = Budgeted(self._log.accounts.get(name, Account()), turns)
        return Work(self._indexes[name], name, number, base, bad, budgeted)

    def _merge(self, closed: ClosedRound, checks: dict[str, labels.Check]) -> dict[str, Report]:
        """Adds the devices' label checks to `checks`."""
        job, log, number, made_for = self._setup.job, self._log, closed.number, closed.made_for
        self._held[str(number + 1)] = self._held[str(number)]
        made, reports, own, of_steps, sent = {}, {}, {}, {}, []
        with tempfile.SpooledTemporaryFile(HELD_BYTES) as updates:
            for name, trained in self._trainings(made_for):
                made[name] = Contribution(
                    samples=trained.samples,
                    staleness=number - made_for[name],
                    summary=trained.summary,
                    base=partial(self._held.__getitem__, str(made_for[name])),
                    tensors=partial(_read, updates, updates.tell(), updates.write(trained.content)),
                )
                reports[name] = Report(samples=trained.samples, loss=trained.loss)
                own[name], of_steps[name] = trained.local, trained.of_steps
                sent.append(trained.sent_bytes or 0)
                if trained.check:
                    checks[name] = trained.check
                if trained.account:
                    log.accounts[name] = trained.account
            if made_for and not made:
                raise EmberError(f"training diverged in round {number}; try a lower learning_rate")
            if len(made) < (job.least_updates if job.masked else 1):
                return {}
            merged = self._merged(closed, list(made.values()), statistics.fmean(sent))
        self._held |= {str(number + 1): merged.model, "optimizer": merged.state.optimizer}
        log.typical_norms[number] = merged.state.typical_norm
        accepted = [name for n, name in enumerate(made) if n not in merged.left_out]
        self._local |= {name: own[name] for name in accepted if own[name]}
        self._of_steps |= {name: of_steps[name] for name in accepted}
        usual = statistics.median_low(report.loss or 0.0 for report in reports.values())
        for name, bad in self._bad.items():
            if bad.hides_loss and name in reports and reports[name].loss is not None:
                reports[name] = Report(samples=reports[name].samples, loss=usual)
        return reports

    def _merged(self, closed: ClosedRound, made: list[Contribution], update_bytes: float) -> Merged:
        job, log, layout, number = self._setup.job, self._log, self.layout, closed.number
        current = self._held[str(number)]
        state = MergeState(self._held.get("optimizer", {}), log.typical_norms.get(number - 1))
        if not job.masked:
            merged = merge(job, layout, current, made, state, tempfile.TemporaryFile)
            merged, difference = sparse_model.rounded(job, layout, current, state, merged)
            if difference:
                log.sparse_bytes[number] = (update_bytes, len(difference))
            return merged
        updates = ((update.samples, dict(update.tensors())) for update in made)
        mean, ranges = mean_without_masks(
            layout, current, updates, most=closed.room, weighting=job.weighting, ranges=log.ranges
        )
        log.ranges.update(ranges)
        log.masked_bytes[number] = sizes.masked_update(layout, closed.room, log.ranges)
        try:
            return merge_sum(job, layout, current, mean, state)
        except SpoiledSumError as error:
            raise EmberError(f"round {number} would fail the job: {error}") from None

    def _trainings(self, made_for: Mapping[str, int]) -> Iterator[tuple[str, Trained]]:
        pending: deque[tuple[str, Future[Trained | None]]] = deque()
        order = sorted(made_for)
        while order or pending:
            while order and len(pending) < IN_FLIGHT:
                name = order.pop(0)
                work = self._work(name, made_for[name])
                work = replace(work, of_steps=self._of_steps.get(name, {}))
                pending.append((name, self._pool.submit(call, "train", self._setup, work)))
            name, future = pending.popleft()
            if trained := future.result():
                yield name, trained

    def _score(self, number: int, at_most: int | None) -> Pending:
        return self._scorer.begin(number, self._held[str(number + 1)], self._local, at_most)

    def _save(self) -> None:
        every = self._held | {LOCAL + name: tensors for name, tensors in self._local.items()}
        every |= {STEPS + name: tensors for name, tensors in self._of_steps.items()}
        flat = {f"{key}/{n}": t for key, held in every.items() for n, t in held.items()}
        line = self._log.model_dump_json().encode()
        write_durably(self._saved, [line, b"\n", to_safetensors(flat)])

    def _restore(self) -> None:
        line, _, content = self._saved.read_bytes().partition(b"\n")
        self._log, self._held = _Log.model_validate_json(line), {}
        for path, tensor in from_safetensors(content).items():
            key, _, name = path.partition("/")
            prefix = next(prefix for prefix in (LOCAL, STEPS, "") if key.startswith(prefix))
            held = {LOCAL: self._local, STEPS: self._of_steps, "": self._held}[prefix]
            held.setdefault(key.removeprefix(prefix), {})[name] = tensor


def _read(updates: IO[bytes], start: int, length: int) -> averaging.Update:
    updates.seek(start)
    return from_safetensors(updates.read(length)).items()
