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
    start, limit = math.floor(math.log(guess, ratio) + 1e-9), math.log(reach, ratio)
    passed: int | None = None
    failed: int | None = None
    rung, tries = start, 0
    while abs(rung - start) <= limit:
        passed, failed = (rung, failed) if meets(ratio**rung) else (passed, rung)
        if passed is None or failed is None:
            rung += (stride << max(0, tries - 1)) * (-1 if passed is None else 1)
            tries += 1
        elif failed - passed > 1:
            rung = (passed + failed) // 2
        else:
            break
    return 0.0 if passed is None else ratio**passed
