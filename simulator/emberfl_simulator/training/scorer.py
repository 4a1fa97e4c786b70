"""Scores a simulated run's models in the pool, while the next round trains."""

from collections.abc import Mapping
from concurrent.futures import Executor, Future

from emberfl_aggregator.decisions import scoring
from emberfl_shared.tensors import Tensors
from emberfl_shared.views.scores import Scores
from emberfl_shared.wire.protocol import Evaluation
from emberfl_simulator.training.calls import Setup, Work
from emberfl_simulator.training.dispatch import call

Pending = dict[str, Future[Evaluation | None]]


class Scorer:
    """Each device scores if it has a folder or local tensors of its own."""

    def __init__(self, setup: Setup, pool: Executor, devices: list[str], *, personal: bool) -> None:
        self._setup, self._pool, self._personal = setup, pool, personal
        self._apart = setup.training.split == "folders"
        self._names = devices if self._apart or personal else [setup.training.data.name]

    def begin(
        self, number: int, model: Tensors, local: Mapping[str, Tensors], at_most: int | None
    ) -> Pending:
        """`local` has the tensors of each device that has trained its own."""
        data, needs_own = self._setup.training.data, self._personal and number
        able = [(n, name) for n, name in enumerate(self._names) if name in local or not needs_own]
        at_most = at_most and max(1, at_most // max(len(able), 1))
        pending = {}
        for index, name in able:
            work = Work(index, name, number + 1, model | local.get(name, {}))
            folder = data / name if self._apart else data
            pending[name] = self._pool.submit(call, "score", self._setup, folder, work, at_most)
        return pending

    def pooled(self, number: int, pending: Pending) -> Scores:
        scored = {name: evaluation for name, one in pending.items() if (evaluation := one.result())}
        return scoring.score(number, scored, self._names)
