"""Searches for the highest rate that meets the targets."""

import math
from collections.abc import Callable


def highest_rate(
    meets: Callable[[float], bool], guess: float, step: float, precision: float, reach: float = 256
) -> float:
    """A rate that passed, within `precision` of one that failed. 0 if none down to `guess / reach` does.

    It leaves `guess` by steps that start at `step` and grow, and then halves the bracket.
    """
    low, high, rate = 0.0, math.inf, guess
    while high > low * (1 + precision) * (1 + 1e-9) and guess / reach <= rate <= guess * reach:
        low, high = (rate, high) if meets(rate) else (low, rate)
        if low and high < math.inf:
            rate = math.sqrt(low * high)
        else:
            rate, step = rate * (1 + step) if low else rate / (1 + step), min(2 * step, 3)
    return low
