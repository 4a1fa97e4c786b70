"""The [privacy] table of a device's settings.toml, and why a job falls short of it."""

from typing import Annotated, NamedTuple

from pydantic import Field, model_validator

from emberfl_shared.privacy_budget import Budget
from emberfl_shared.settings_file import Settings
from emberfl_shared.wire.masking import MAX_HOLDERS, PublicKey
from emberfl_shared.wire.privacy import LEAST_COUNT, NO_PRIVACY
from emberfl_shared.wire.protocol import Assignment
from emberfl_shared.wire.troubles import ErrorKind


class Demands(Settings):
    secure_aggregation: bool = False  # Either of the next two demands it as well.
    key_holders: Annotated[list[PublicKey], Field(max_length=MAX_HOLDERS)] = Field(
        default_factory=list
    )
    least_count: Annotated[int, Field(ge=2, le=1000)] | None = None
    epsilon: Annotated[float, Field(gt=0, le=1000)] | None = None  # for the device's whole life
    delta: Annotated[float, Field(gt=0, le=0.01)] = NO_PRIVACY.delta

    @property
    def masks(self) -> bool:
        return bool(self.secure_aggregation or self.key_holders or self.least_count)

    @property
    def budget(self) -> Budget | None:
        return None if self.epsilon is None else Budget(epsilon=self.epsilon, delta=self.delta)

    @model_validator(mode="after")
    def _delta_is_used(self) -> "Demands":
        if self.epsilon is None and self.delta != NO_PRIVACY.delta:
            raise ValueError("delta is that of epsilon, which is not set")
        return self


class Refusal(NamedTuple):
    kind: ErrorKind  # for the operator
    why: str  # for the device's own log


def refusal(
    demands: Demands, allow_reproducible: bool | None, assignment: Assignment
) -> Refusal | None:
    """It holds for every kind of round. The ledger says whether a budget has room left."""
    recipe, epsilon = assignment.recipe, assignment.recipe.privacy.epsilon
    if allow_reproducible is None:
        allow_reproducible = not (demands.masks or demands.epsilon)
    if demands.masks and (refused := _lack_of_masks(demands, assignment)):
        return refused
    if demands.epsilon and (epsilon is None or epsilon > demands.epsilon):
        return Refusal(
            "demands_epsilon",
            f"settings.toml gives this device an epsilon of {demands.epsilon:g} for its whole "
            f"life, and the job's is {'not set' if epsilon is None else format(epsilon, 'g')}",
        )
    if epsilon and assignment.kind not in ("initialize", "train", "evaluate"):
        return Refusal("unsupported", f"epsilon does not cover a round of kind {assignment.kind}")
    if recipe.reproducible and not allow_reproducible:
        return Refusal(
            "reproducible_refused",
            "the job is reproducible, so its operator could repeat this device's random draws, "
            "and settings.toml does not have allow_reproducible = true",
        )
    return None


def _lack_of_masks(demands: Demands, assignment: Assignment) -> Refusal | None:
    privacy, terms = assignment.recipe.privacy, assignment.terms
    sends_no_data = assignment.kind == "initialize"
    if not privacy.secure_aggregation or not (terms or sends_no_data):
        return Refusal("demands_masks", "settings.toml demands secure aggregation of every job")
    # The key holders enforce the terms, whatever the recipe says.
    least = terms.least if terms else privacy.least_count
    if least < (wanted := demands.least_count or LEAST_COUNT):
        return Refusal(
            "demands_least_count",
            f"settings.toml demands sums of at least {wanted} devices, and the job allows {least}",
        )
    # More holders do no harm: one honest holder is enough.
    if terms and (absent := set(demands.key_holders) - {holder.key for holder in terms.holders}):
        return Refusal(
            "demands_key_holders",
            f"settings.toml pins the key holder {min(absent)}, which the job does not use",
        )
    return None
