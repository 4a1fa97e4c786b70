"""Works out the noise with which a device's turns in a job spend its budget, and no more."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import cache, lru_cache

from emberfl_shared.privacy_budget import (
    ORDERS,
    Account,
    Budget,
    Charge,
    PlannedCharge,
    added,
    scoring_charge,
)
from emberfl_shared.wire.protocol import Recipe

# The noise is one of these, each a thousandth above the last.
_LEAST_NOISE, _GROWTH, _LEVELS = 0.1, 1.001, 16_000


def next_charge(
    account: Account, recipe: Recipe, samples: int, turns: int, rounds_left: int
) -> PlannedCharge | None:
    """For a device that is to train `turns` times in all. None if its budget is spent.

    What is left of the budget is spread over the turns that are left, so a missed round lowers the
    noise of the later ones, and an added round raises it.
    """
    if account.exhausted:
        return None
    budget = Budget.of(recipe.privacy)
    rate, steps = min(recipe.batch_size * recipe.accumulate / samples, 1), recipe.steps_for(samples)
    turns_left = max(min(turns - account.turns, rounds_left), 1)
    bound = added([account.divergences, divergences_of(scoring_charge(budget))])
    room = {order: budget.capacity(order) - gone for order, gone in zip(ORDERS, bound, strict=True)}
    orders = [order for order in ORDERS if room[order] > 0 and account.order in (None, order)]
    if not orders:
        return None

    @cache
    def least_level(order: float) -> int:
        def fits(level: int) -> bool:
            return _divergence(rate, _noise_at(level), order) * steps * turns_left <= room[order]

        return bisect_left(range(_LEVELS), True, key=fits)

    def is_past_the_best(n: int) -> bool:  # The noise falls with the order, and then rises.
        return least_level(orders[n]) <= least_level(orders[min(n + 1, len(orders) - 1)])

    order = orders[bisect_left(range(len(orders)), True, key=is_past_the_best)]
    if (level := least_level(order)) == _LEVELS:
        return None
    return PlannedCharge(
        rate=rate, noise=_noise_at(level), steps=steps, order=order, turns_left=turns_left
    )


def charge_for_score(account: Account, budget: Budget) -> PlannedCharge:
    charge = scoring_charge(budget)
    order = account.order or budget.best_order(divergences_of(charge))
    return PlannedCharge(**dict(charge), order=order, turns_left=0)


def rest_of_plan(charge: PlannedCharge, budget: Budget) -> list[float]:
    """The divergences of this turn, of those after it, and of the score at the end."""
    turns = [divergence * charge.turns_left for divergence in divergences_of(charge)]
    return added([turns, divergences_of(scoring_charge(budget))])


def charged(account: Account, charge: PlannedCharge) -> Account:
    steps = {(each.rate, each.noise): each.steps for each in account.charges}
    steps[charge.rate, charge.noise] = steps.get((charge.rate, charge.noise), 0) + charge.steps
    return Account(
        charges=[Charge(rate=rate, noise=noise, steps=n) for (rate, noise), n in steps.items()],
        divergences=added([account.divergences, divergences_of(charge)]),
        order=account.order or charge.order,
        turns=account.turns + (charge.turns_left > 0),
        exhausted=account.exhausted or charge.turns_left == 1,
        run_began_at=account.run_began_at,
        earlier_runs=account.earlier_runs,
    )


def divergences_of(charge: Charge) -> list[float]:
    return [each * charge.steps for each in _at_every_order(charge.rate, charge.noise)]


@lru_cache(maxsize=64)
def _at_every_order(rate: float, noise: float) -> Sequence[float]:
    return [_divergence(rate, noise, order) for order in ORDERS]


def _divergence(rate: float, noise: float, order: float) -> float:
    """Of one step."""
    # Opacus takes seconds to import, which a device that resumes its steps should not wait for.
    from opacus.accountants.analysis.rdp import compute_rdp  # noqa: PLC0415

    found = float(compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=float(order)))
    unsampled = order / (2 * noise**2)
    return max(found, 0) if math.isfinite(found) else unsampled


def _noise_at(level: int) -> float:
    return float(f"{_LEAST_NOISE * _GROWTH**level:.5g}")
