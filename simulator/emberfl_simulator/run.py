"""One run of one scenario."""

from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from pathlib import Path

from emberfl_aggregator.decisions import masking
from emberfl_aggregator.decisions.merging.averaging import weighted_mean
from emberfl_aggregator.decisions.selection import participation
from emberfl_shared.wire.privacy import protects_nothing
from emberfl_simulator import sizes
from emberfl_simulator.engine.engine import Engine
from emberfl_simulator.results import RoundResult, RunResult
from emberfl_simulator.scenario import Scenario
from emberfl_simulator.training.federation import ClosedRound, Federation, Report


def time_only(scenario: Scenario, on_round: Callable[[], None] = lambda: None) -> RunResult:
    engine = Engine(scenario, sizes.assumed(scenario))
    played: list[RoundResult] = []
    while len(played) < scenario.job.rounds and (round_ := engine.play_round()):
        for name in (*round_.delivered, *round_.late):
            engine.fleet.note_samples(name)
        played.append(round_)
        on_round()
    return _result(engine, played)


def with_training(
    scenario: Scenario, pool: Executor, saved: Path, on_round: Callable[[], None] = lambda: None
) -> RunResult:
    """`saved` holds the model so far. Timing is cheap, so after a stop it is played again."""
    training = scenario.training
    assert training
    federation = Federation(scenario, training, pool, saved)
    counts = federation.sample_counts() if scenario.profiled or scenario.job.epochs else None
    engine = Engine(
        scenario, sizes.of_model(scenario, federation.layout, federation.builds_frozen), counts
    )
    played: list[RoundResult] = []
    reached, is_measured = False, scenario.model.size is None and scenario.model.ratio is None
    while len(played) < scenario.job.rounds and not reached and (round_ := engine.play_round()):
        reports = federation.train(_closed(engine, round_))
        if (size := federation.masked_bytes(round_.number)) and is_measured:
            engine.job.sizes.update = size
        if (sparse := federation.sparse_bytes(round_.number)) and is_measured:
            engine.job.sizes.update, engine.job.sizes.difference = sparse
        played.append(_heard(engine, round_, reports, federation.quarantines(round_.number)))
        on_round()
        if training.target_accuracy is not None:
            accuracy = federation.metrics(round_.number).get("accuracy", 0)
            reached = accuracy >= training.target_accuracy
    scored = [r.model_copy(update={"metrics": federation.metrics(r.number)}) for r in played]
    scores, sha256 = federation.finish()
    metrics = scores.metrics
    if scored and metrics:
        scored[-1] = scored[-1].model_copy(update={"metrics": metrics})
    reached_target = None if training.target_accuracy is None else reached
    return _result(engine, scored).model_copy(
        update={
            "metrics": metrics,
            "evaluation": scores if scores.devices else None,
            "epsilon_spent": federation.epsilon_spent(),
            "model_sha256": sha256,
            "reached_target": reached_target,
        }
    )


def _closed(engine: Engine, round_: RoundResult) -> ClosedRound:
    job = engine.job
    return ClosedRound(
        number=round_.number,
        made_for=dict.fromkeys(round_.delivered, round_.number) | round_.late,
        keep=engine.bases_in_use(),
        scoring=job.round.scoring,
        usable=engine.fleet.usable,
        room=masking.room(job.spec, job.state.rules, len(engine.fleet.devices)),
        turns=job.round.turns,
    )


def _heard(
    engine: Engine, round_: RoundResult, reports: Mapping[str, Report], barred: Mapping[str, str]
) -> RoundResult:
    fleet = engine.fleet
    for name, report in reports.items():
        fleet.devices[name].samples = report.samples
        fleet.note_samples(name)
        if protects_nothing(engine.spec.privacy):
            fleet.records[name].loss = report.loss
    quarantined = {name: why for name, why in barred.items() if name not in fleet.barred}
    fleet.barred = set(barred)
    losses = [
        (report.loss, report.samples) for report in reports.values() if report.loss is not None
    ]
    loss = weighted_mean(losses) if losses else None
    return round_.model_copy(update={"loss": loss, "quarantined": quarantined})


def _result(engine: Engine, played: list[RoundResult]) -> RunResult:
    cost = engine.stop()
    asked = [record.asked for record in engine.fleet.records.values()]
    for round_ in played:
        cost.add(round_.cost)
    return RunResult(
        seed=engine.spec.seed,
        stalled=engine.stalled,
        seconds=sum(round_.seconds for round_ in played),
        assignments=sum(len(round_.delivered) + len(round_.failed) for round_ in played),
        failed=sum(len(round_.failed) for round_ in played),
        late=sum(len(round_.late) for round_ in played),
        empty_places=sum(round_.empty_places for round_ in played),
        participation=participation(asked, len(engine.fleet.devices)),
        cost=cost,
        rounds=played,
        calibration=engine.calibration,
        timeline=engine.timeline,
    )
