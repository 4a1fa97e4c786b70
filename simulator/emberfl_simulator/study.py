"""scenario.toml: one scenario, and the cases, sweeps and seeds that make many runs of it."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import tomli
from pydantic import Field, ValidationError

from emberfl_shared.errors import EmberError
from emberfl_shared.job_spec import Positive
from emberfl_shared.settings_file import Settings, explain, read_toml, validate
from emberfl_simulator.scenario import GROUP_NAME, Group, Scenario

MAX_RUNS = 10_000
# What a strict deadline makes the defaults, as it stands for the papers' simple server.
PLAIN_FEDAVG = {
    "selection": "random",
    "replacement": "none",
    "late_rounds": 0,
    "guard": False,
    "quarantine": False,
}
# `epsilon = "none"` drops these, so that a sweep can hold the job without noise too.
NOISE_KEYS = ("epsilon", "delta", "clipping_norm")
Table = dict[str, Any]


class _Variations(Settings):
    seeds: Positive | Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)] = 1
    cases: dict[str, Table] = Field(default_factory=dict)
    sweep: Table = Field(default_factory=dict)


@dataclass(frozen=True)
class Run:
    settings: dict[str, Any]  # what sets it apart from the other runs, the seed aside
    scenario: Scenario

    @cached_property
    def key(self) -> str:
        """Changes with anything that the result depends on, so that no stale one is reused."""
        scenario, training = self.scenario, self.scenario.training
        inputs = [group.faults.trace for group in scenario.devices]
        inputs.append(Path(scenario.job.initial_weights or "-"))
        if training:
            inputs += [Path((training.source or "-").rpartition(":")[0]), training.data]
            inputs += sorted(training.data.rglob("*"))
        stats = [(path, path.stat()) for path in inputs if path and path.is_file()]
        stamps = [(str(path), stat.st_size, stat.st_mtime_ns) for path, stat in stats]
        text = json.dumps([version("emberfl"), scenario.model_dump(), stamps], default=str)
        return hashlib.sha256(text.encode()).hexdigest()[:16]


def read_study(path: Path, overrides: Sequence[str] = ()) -> list[Run]:
    """`overrides` are `key=value` from a command line, and win over a sweep of the same key."""
    table = read_toml(path)
    changes = dict(map(_override, overrides))
    for key, value in changes.items():
        table = _with(table, key, value)
    table["sweep"] = {k: v for k, v in _flat(table.get("sweep", {})) if k not in changes}
    return runs_of(table, path.parent, path)


def runs_of(table: Table, folder: Path = Path(), source: object = "scenario") -> list[Run]:
    own = {key: value for key, value in table.items() if key in _Variations.model_fields}
    variations = validate(_Variations, own, source)
    base = {key: value for key, value in table.items() if key not in own}
    sweep = dict(_flat(variations.sweep))
    for key, values in sweep.items():
        if not isinstance(values, list) or not values:
            raise EmberError(f"{source}: sweep.{key} must be a list of values")
    runs = []
    for case, changes in (variations.cases or {"": {}}).items():
        for values in itertools.product(*sweep.values()):
            settings = dict(zip(sweep, values, strict=True))
            varied = base
            for key, value in (*_flat(changes), *settings.items()):
                varied = _with(varied, key, value)
            settings = {"case": case, **settings} if case else settings
            for scenario in _seeded(_scenario(varied, folder, source), variations.seeds):
                runs.append(Run(settings, scenario))
                if len(runs) > MAX_RUNS:
                    raise EmberError(f"{source}: a study has at most {MAX_RUNS:,} runs")
    return runs


def group_key(dotted: str, names: Sequence[object]) -> tuple[str | None, str]:
    """Of what follows `devices.`: the group that it names, or None for all, and the group's key."""
    if dotted.partition(".")[0] in Group.model_fields:
        return None, dotted
    for name in sorted(map(str, names), key=len, reverse=True):  # A name may hold dots.
        if dotted.startswith(f"{name}."):
            return name, dotted.removeprefix(f"{name}.")
    if "." in dotted or dotted in names:
        known = ", ".join(dict.fromkeys(map(str, names)))
        raise EmberError(f"devices.{dotted} is no key of a group; the groups are named {known}")
    return None, dotted


def _seeded(scenario: Scenario, seeds: int | list[int]) -> Iterator[Scenario]:
    first = scenario.job.seed
    for seed in range(first, first + seeds) if isinstance(seeds, int) else dict.fromkeys(seeds):
        yield scenario.model_copy(update={"job": scenario.job.model_copy(update={"seed": seed})})


def _scenario(table: Table, folder: Path, source: object) -> Scenario:
    job = table.get("job", {})
    if isinstance(job, dict):
        if "training" in table and "task" not in job:
            raise EmberError(f"{source}: [training] needs job.task")
        plain = PLAIN_FEDAVG if table.get("strict_deadline") is True else {}
        job = {"name": "simulated", "task": "none", **plain, **job}
        if isinstance(privacy := job.get("privacy"), dict) and privacy.get("epsilon") == "none":
            job["privacy"] = {key: privacy[key] for key in privacy if key not in NOISE_KEYS}
        if isinstance(weights := job.get("initial_weights"), str):
            job["initial_weights"] = str((folder / weights).resolve())
    try:
        scenario = Scenario.model_validate(table | {"job": job}, context={"folder": folder})
    except ValidationError as error:
        raise EmberError(f"{source}: {explain(error.errors())}") from None
    if (training := scenario.training) and training.source and ".py:" in training.source:
        training = training.model_copy(update={"source": f"{folder.resolve() / training.source}"})
        scenario = scenario.model_copy(update={"training": training})
    return scenario


def _override(text: str) -> tuple[str, Any]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise EmberError(f"--set takes KEY=VALUE, such as job.deadline=2h, not {text!r}")
    with suppress(tomli.TOMLDecodeError):  # Or else it is a string, whose quotes a shell has eaten.
        value = tomli.loads(f"value = {value}")["value"]
    if key.endswith(("data", "trace", "initial_weights")):  # Typed paths start from here.
        return key, str(Path(str(value)).expanduser().absolute())
    return key, value


def _flat(table: object, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(table, Mapping):
        raise EmberError("sweep must be a table of lists")
    for key, value in table.items():
        if isinstance(value, Mapping) and "values" not in value:
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _with(table: Any, dotted: str, value: Any) -> Any:
    """A copy with one value set."""
    key, _, rest = dotted.partition(".")
    if isinstance(table, list):
        names = [
            group.get("name", GROUP_NAME) if isinstance(group, dict) else "" for group in table
        ]
        chosen, inner = group_key(dotted, names)
        return [
            _with(group, inner, value) if chosen in (None, name) else group
            for name, group in zip(names, table, strict=True)
        ]
    if not isinstance(table, dict):
        raise EmberError(f"cannot set {dotted!r} inside the value {table!r}")
    return table | {key: _with(table.get(key, {}), rest, value) if rest else value}
