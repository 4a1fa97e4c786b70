"""Named models."""

from collections.abc import Iterator, Sequence

from emberfl_cli.render import words
from emberfl_cli.render.console import Tinted, paint
from emberfl_cli.render.tables import Cell, facts, section, table
from emberfl_shared.display.verdicts import verdict_of
from emberfl_shared.views.models import ModelSummary, ModelVersion, ModelView, ServedVersion

SHOWN_METRICS = 2


def listing(models: Sequence[ModelSummary]) -> list[str]:
    rows = (
        (m.name, m.task, str(v.version), words.state(v.state), _source(v), _held(v), _trouble(v))
        for m in models
        for v in _served(m)
    )
    return table(("NAME", "TASK", "VERSION", "STATE", "FROM", "HELD BY", "TROUBLE"), rows)


def status(model: ModelSummary) -> list[str]:
    return facts([("Model", f"{model.name} (task {model.task})"), *_facts(model)])


def detail(model: ModelView, limit: int) -> list[str]:
    shown = model.history[:limit]
    rows = (
        (
            str(version.version),
            words.state(version.state),
            _source(version),
            version.by or "[promote]" * bool(version.at) or None,
            words.local_time(version.at) if version.at else None,
            words.scores(version.metrics, SHOWN_METRICS),
        )
        for version in shown
    )
    history = table(("VERSION", "STATE", "FROM", "BY", "WHEN", "SCORES"), rows)
    verdicts = [paint(f"Version {v.version} {verdict_of(v)}", None) for v in shown if v.verdict]
    return status(model) + section(history) + section(verdicts)


def _facts(model: ModelSummary) -> Iterator[tuple[str, Cell]]:
    for version in _served(model):
        title = "Current" if version.state == "current" else "On trial"
        where = f" with {', '.join(version.first)}" * (version.state == "trial")
        yield (
            title,
            f"version {version.version}, {_source(version)}; held by {_held(version)}{where}",
        )
        yield "Trouble", _trouble(version)
    if not _served(model):
        yield "Current", "none"


def _served(model: ModelSummary) -> list[ServedVersion]:
    return [version for version in (model.current, model.trial) if version]


def _source(version: ModelVersion) -> str:
    return f"round {version.round} of {version.job}"


def _held(version: ServedVersion) -> str:
    devices = words.counted(version.held_count + version.awaited_count, "device")
    return f"{version.held_count:,} of {devices}"


def _trouble(version: ServedVersion) -> Cell:
    return Tinted(version.trouble, "red") if version.trouble else None
