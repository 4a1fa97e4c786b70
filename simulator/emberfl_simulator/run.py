"""One run of one scenario."""

from collections.abc import Callable
from concurrent.futures import Executor
from pathlib import Path

from emberfl_aggregator.decisions.planning import TYPICAL_RATIO
from emberfl_shared.layout import changing
from emberfl_shared.tensors import layout_bytes
from emberfl_simulator.attempt import Sizes
from emberfl_simulator.engine import Engine
from emberfl_simulator.results import Cost, RoundResult, RunResult
from emberfl_simulator.scenario import Scenario
from emberfl_simulator.training.federation import Federation

PAPER_CNN_BYTES = 6_653_480
WHOLE_MODEL_RATIO = 0.84  # of the codec, with no earlier model to take a difference from


def time_only(scenario: Scenario, on_round: Callable[[], None] = lambda: None) -> RunResult:
    engine = Engine(scenario, _sizes(scenario, PAPER_CNN_BYTES))
    played = []
    for round_ in engine.play():
        played.append(round_)
        on_round()
    return _result(engine, played)


def with_training(
    scenario: Scenario, pool: Executor, saved: Path, on_round: Callable[[], None] = lambda: None
) -> RunResult:
    """`saved` holds the model so far. Timing is cheap, so after a stop it is played again."""
    assert scenario.training
    federation = Federation(scenario, scenario.training, pool, saved)
    engine = Engine(scenario, _sizes(scenario, layout_bytes(changing(federation.layout))))
    played = []
    for round_ in engine.play():
        federation.train(round_.number, round_.delivered)
        played.append(round_)
        on_round()
    metrics, sha256 = federation.finish()
    scores = federation.scores
    scored = [
        r.model_copy(update={"loss": scores.losses[r.number], "metrics": scores.metrics[r.number]})
        for r in played
    ]
    return _result(engine, scored).model_copy(update={"metrics": metrics, "model_sha256": sha256})


def _sizes(scenario: Scenario, model_bytes: int) -> Sizes:
    size = model_bytes if scenario.model.size is None else scenario.model.size
    ratio = scenario.model.ratio or TYPICAL_RATIO[scenario.job.compression]
    return Sizes(whole_model=size * WHOLE_MODEL_RATIO, difference=size * ratio)


def _result(engine: Engine, played: list[RoundResult]) -> RunResult:
    cost = Cost()
    for round_ in played:
        cost.add(round_.cost)
    return RunResult(
        seed=engine.spec.seed,
        stalled=engine.stalled,
        seconds=sum(round_.seconds for round_ in played),
        assignments=sum(len(round_.delivered) + len(round_.failed) for round_ in played),
        failed=sum(len(round_.failed) for round_ in played),
        cost=cost,
        rounds=played,
        calibration=engine.calibration,
        timeline=engine.timeline,
    )
