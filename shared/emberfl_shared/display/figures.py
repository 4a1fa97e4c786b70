"""How many digits a figure needs."""

import math


def digits_for(value: float, gap: float) -> int:
    """Enough to show a change of `gap` in it, such as a spread of 1 around a billion."""
    ratio = abs(value / gap) if gap else 1
    return min(3 + math.ceil(math.log10(max(ratio, 1))), 17) if math.isfinite(ratio) else 17
