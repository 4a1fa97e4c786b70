"""What a job needs of an agent, and why an agent falls short. The names are `Capabilities`'."""

from collections.abc import Iterable, Sequence

from emberfl_aggregator.decisions.program import kinds_in
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.wire.capabilities import (
    EXTRA_DP,
    FIRST_RECIPE_KEYS,
    LASTING_STORAGE,
    LATER_PARAMS,
    SITE,
    Capabilities,
)
from emberfl_shared.wire.rival import SCORES_RIVAL

MASKS = "masks"  # No agent says this. All that know [privacy] have it, but for sites.


def needs_of(spec: JobSpec, of_its_task: Iterable[str] = ()) -> frozenset[str]:
    """A key that is added to the recipe is needed as soon as a job departs from its default."""
    recipe_keys = spec.recipe().model_dump(exclude_defaults=True).keys() - FIRST_RECIPE_KEYS
    return frozenset(
        {f"compression.{spec.compression}", *of_its_task}
        | {f"kind.{kind}" for kind in kinds_in(spec)}
        | {f"recipe.{key}" for key in recipe_keys}
        | ({f"params.{spec.task}.{key}" for key in spec.params} & LATER_PARAMS)
        | ({EXTRA_DP, LASTING_STORAGE} if spec.privacy.epsilon else set())
        | ({SCORES_RIVAL} if spec.is_gated else set())
        | ({MASKS} if spec.masked else set())
    )


def shortfall(task: str, needs: Iterable[str], agent: Capabilities | None) -> str | None:
    """An agent that has yet to say is asked, and loses the work if it then falls short."""
    if agent is None:
        return None
    lacking = set(needs).difference(agent.can)
    if MASKS in lacking and SITE in agent.can:
        return (
            "it is a site, which would see its devices' updates, and secure_aggregation forbids "
            "that; join them here directly, or run the job at the site"
        )
    lacking.discard(MASKS)
    extras = [*agent.missing_extras.get(task, ()), *["dp"] * (EXTRA_DP in lacking)]
    wants = [extras_named(extras)] if extras else []
    if newer := sorted(lacking - {EXTRA_DP, LASTING_STORAGE}):
        wants.append(f"an upgrade, as emberfl {agent.version} lacks {', '.join(newer)}")
    elif LASTING_STORAGE in lacking:
        wants.append(
            "lasting storage, for local tensors or a privacy ledger, and its home is read-only "
            "or in memory"
        )
    return f"it needs {', and '.join(wants)}" if wants else None


def extras_named(extras: Sequence[str]) -> str:
    return f"the extra{'s' * (len(extras) > 1)} {' and '.join(map(repr, extras))}"
