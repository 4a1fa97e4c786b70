"""The files that a study leaves in its folder."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from emberfl_shared.display.spreadsheets import to_csv
from emberfl_shared.fields import Message
from emberfl_shared.system.durable import write_durably
from emberfl_simulator.reports.report import report
from emberfl_simulator.reports.summary import Summary, setting_text, summarise
from emberfl_simulator.results import RunResult
from emberfl_simulator.study import Run

Record = dict[str, object]


class Results(Message):
    format: int = 1
    summary: list[Summary]
    runs: list[RunResult]


def write_results(folder: Path, title: str, study: Sequence[Run], runs: list[RunResult]) -> Results:
    results = Results(summary=summarise(runs), runs=runs)
    write_durably(folder / "results.json", results.model_dump_json().encode())
    write_durably(folder / "runs.csv", to_csv(map(_run_record, runs)))
    write_durably(folder / "rounds.csv", to_csv(r for run in runs for r in _round_records(run)))
    write_durably(folder / "report.html", report(title, study, runs).encode(errors="replace"))
    return results


def _identity(run: RunResult) -> Record:
    settings = {
        key: value if type(value) in (int, float) else setting_text(value)
        for key, value in run.settings.items()
    }
    return {**settings, "seed": run.seed}


def _scores(metrics: dict[str, float]) -> Record:
    return {f"metrics.{name}": value for name, value in metrics.items()}


def _run_record(run: RunResult) -> Record:
    return {
        **_identity(run),
        "rounds": len(run.rounds),
        **run.model_dump(include={"seconds", "assignments", "failed", "late", "empty_places"}),
        **asdict(run.cost),
        **_scores(run.metrics),
        **run.model_dump(include={"reached_target", "model_sha256", "stalled"}),
        **run.model_dump(include={"epsilon_spent"}),
    }


def _round_records(run: RunResult) -> Iterator[Record]:
    for round_ in run.rounds:
        yield {
            **_identity(run),
            "round": round_.number,
            "start": round_.start,
            "seconds": round_.seconds,
            "delivered": len(round_.delivered),
            "failed": len(round_.failed),
            "late": len(round_.late),
            **asdict(round_.cost),
            "loss": round_.loss,
            **_scores(round_.metrics),
        }
