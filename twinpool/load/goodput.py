"""Searches for the highest rate that meets the targets."""

import math
from collections.abc import Callable


def highest_rate(
    meets: Callable[[float], bool], guess: float, precision: float, stride: int = 1, reach: float = 256
) -> float:
    """A rate that passed, within `precision` of one that failed. 0 if none down to `guess / reach` does.

    The rates tried are rungs of one ladder, so the result does not depend on the guess. It leaves the
    guess `stride` rungs at a time, doubling that from the second miss, and then halves the bracket.
    """
    ratio = 1 + precision
    start, limit = math.floor(math.log(guess, ratio) + 1e-9), round(math.log(reach, ratio))
    passed, failed = start - limit - 1, start + limit + 1  # Just off the ladder, until one is seen.
    rung, tries = start, 0
    while failed - passed > 1:
        passed, failed = (rung, failed) if meets(ratio**rung) else (passed, rung)
        step, tries = stride << max(0, tries - 1), tries + 1
        if passed < start - limit:
            rung = max(rung - step, passed + 1)
        elif failed > start + limit:
            rung = min(rung + step, failed - 1)
        else:
            rung = (passed + failed) // 2
    return 0.0 if passed < start - limit else ratio**passed
