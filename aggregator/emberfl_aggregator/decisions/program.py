"""A job's program: which kind of round comes next.

Round 0 makes the first model, and rounds 1 to `rounds` train it. Statistics come before them all,
as the model's shape may depend on them. The round after them evaluates, and gives its number up if
the job trains again: `rounds` is then the last round of the present run.
"""

from emberfl_aggregator.decisions.kinds import KINDS
from emberfl_aggregator.decisions.kinds.base import Kind
from emberfl_shared.job_spec import JobSpec

STATISTICS_ROUND = -1


def first_round(spec: JobSpec, *, has_statistics: bool = False) -> int:
    wants_statistics = spec.only == "describe" or (spec.statistics and not has_statistics)
    return STATISTICS_ROUND if wants_statistics else 0


def kind_of_round(spec: JobSpec, number: int) -> Kind | None:
    """None once the job is over."""
    if number == STATISTICS_ROUND:
        return KINDS["describe"]
    if spec.only == "describe":
        return None
    if number == 0:
        return KINDS["initialize"]
    if trains_in(spec, number):
        return KINDS["train"]
    is_scored = spec.final_evaluation or spec.only == "evaluate"
    return KINDS["evaluate"] if number == _training_rounds(spec) + 1 and is_scored else None


def kinds_in(spec: JobSpec) -> set[str]:
    """Those that its devices may be asked for. Quarantined ones evaluate while others train."""
    numbers = (first_round(spec), 0, 1, spec.rounds + 1)
    planned = {kind.name for number in numbers if (kind := kind_of_round(spec, number))}
    return {*planned, *["evaluate"] * spec.quarantines}


def trains_in(spec: JobSpec, number: int) -> bool:
    return 1 <= number <= _training_rounds(spec)


def has_finished_training(spec: JobSpec, number: int) -> bool:
    """By the time that round `number` opens."""
    return spec.only is not None or number > spec.rounds


def waits_for_all(spec: JobSpec, number: int) -> bool:
    """Whether it is the one round that waits even for devices that have long been off."""
    surely_describes = spec.statistics and not spec.initial_weights
    return spec.only is None and number == (STATISTICS_ROUND if surely_describes else 1)


def _training_rounds(spec: JobSpec) -> int:
    return 0 if spec.only else spec.rounds
