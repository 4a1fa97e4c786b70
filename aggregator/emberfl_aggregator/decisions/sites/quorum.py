"""The default quorum of a round above sites."""

import math
from collections.abc import Callable, Collection, Mapping

from emberfl_shared.job_spec import JobSpec


def with_sites(
    spec: JobSpec,
    cohort: int,
    quorum: int,
    counted: Collection[str],
    sizes: Callable[[], Mapping[str, int]],
) -> int:
    """One more update is needed while these speak for fewer devices than it takes without sites.

    Or a lone device would run through the job while a site of thirty is cut off. `sizes` gives
    the number of devices behind each one that the job may use.
    """
    # A site whose budgets are spent never comes back.
    is_default = not (spec.quorum or spec.close_at or spec.privacy.epsilon)
    if not is_default or not quorum <= len(counted) < cohort / 2:
        return quorum
    behind = sizes()
    needed = math.ceil(min(cohort, sum(behind.values())) / 2)
    has_sites = any(size > 1 for size in behind.values())
    is_short = has_sites and sum(behind.get(name, 1) for name in counted) < needed
    return len(counted) + 1 if is_short else quorum
