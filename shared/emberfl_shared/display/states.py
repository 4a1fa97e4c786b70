"""The word and the tone of each state, for the command, the dashboard and the charts alike."""

import re
from functools import lru_cache
from typing import Literal

Tone = Literal["good", "done", "warn", "bad"]

_BY_TONE: dict[Tone, str] = {
    "good": "training running open averaging working online",
    "done": "finished closed delivered late",
    "warn": "paused waiting silent missed drained probation",
    "bad": "stalled offline failed quarantined",
}
TONES = {state: tone for tone, states in _BY_TONE.items() for state in states.split()}


def word(state: str) -> str:
    return state.replace("_", " ")


@lru_cache(maxsize=2**15)
@lru_cache(maxsize=2**14)  # A fleet's names are sorted for every page.
def natural(name: str) -> tuple[str, str]:
    """Sorts `node-2` before `node-10`, and capitals among the rest."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(63), name.casefold()), name
