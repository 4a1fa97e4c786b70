"""Figures as the pages write them. These are the templates' filters."""

from collections.abc import Callable
from datetime import datetime

import humanize

from emberfl_shared.display import privacy, scores, states
from emberfl_shared.display.charts.scales import time_unit
from emberfl_shared.display.task_names import versioned
from emberfl_shared.display.verdicts import verdict_of
from emberfl_shared.durations import spoken

JUST_NOW = 5.0


def count(number: int) -> str:
    return f"{number:,}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def energy(joules: float) -> str:
    return humanize.metric(joules / 3600, "Wh") if joules >= 3600 else humanize.metric(joules, "J")


def score(value: float, name: str = "") -> str:
    return f"{value:.1%}" if name == "accuracy" and 0 <= value <= 1 else f"{value:.4g}"


def metric(name: str) -> str:
    return name.upper() if name in ("auc", "rmse", "mae") else sentence(name)


def ago(moment: datetime, now: float) -> str:
    seconds = now - moment.timestamp()
    unit, name = time_unit(seconds, least=1)
    return "just now" if seconds < JUST_NOW else f"{seconds // unit:,.0f} {name} ago"


def sentence(text: str) -> str:
    """For a message that starts with our own words: a name would lose its case."""
    return text[:1].upper() + text[1:]


FILTERS: dict[str, Callable[..., object]] = {
    "ago": ago,
    "count": count,
    "counted": counted,
    "device_metrics": scores.device_metrics,
    "energy": energy,
    "left_out_otherwise": privacy.left_out_otherwise,
    "matrix": scores.matrix,
    "metric": metric,
    "mistakes": scores.mistakes,
    "privacy_facts": privacy.facts,
    "protection": privacy.protection,
    "ranked": scores.ranked,
    "refusals": privacy.refusals,
    "score": score,
    "sentence": sentence,
    "size": humanize.naturalsize,
    "spoken": spoken,
    "tone": lambda state: states.TONES.get(state, ""),
    "verdict": verdict_of,
    "versioned": versioned,
    "word": states.word,
    "worst_first": scores.worst_first,
}
