"""Searches for the highest rate that meets the SLOs."""

import math
from collections.abc import Callable

# For `crossing`. Slopes and steps are on the logarithm of the rate.
_WIDEST_BRACKET = 1.12  # The ratio of two rates that is close enough to interpolate between.
_LONGEST_EXTRAPOLATION = 0.03
_LONGEST_STEP = 0.8
_USUAL_SLOPE = 0.35
_LEAST_SLOPE = 0.02
_STEEPEST_BORROWED_SLOPE = 1.0  # Another search may have ended at a cliff, which says nothing of this one.


def highest_rate(
    meets: Callable[[float], bool], estimate: float, precision: float, stride: int = 1, reach: float = 256
) -> float:
    """Finds a rate that passes, within `precision` of one that fails; or 0, if `estimate / reach` fails.

    The rates tried are rungs of one ladder, so the result does not depend on the estimate. It leaves
    the estimate `stride` rungs at a time, doubling that from the second miss, and then halves the bracket.
    """
    ratio = 1 + precision
    start, limit = math.floor(math.log(estimate, ratio) + 1e-9), round(math.log(reach, ratio))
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


def crossing(
    surplus: Callable[[float], float], rate: float, lowest: float, highest: float, slope: float | None = None
) -> tuple[float, float | None]:
    """Where `surplus` falls through 0, if it falls gently, as attainment does under early refusal.

    It is a secant search on the logarithm of the rate, and also returns the slope there. Given that of a like
    search, one try may be enough. 0 if even `lowest` fails.
    """
    seen: dict[float, float] = {}
    slope = slope and min(slope, _STEEPEST_BORROWED_SLOPE)
    while True:
        seen[rate] = found = surplus(rate)
        low = max((each for each in seen if seen[each] >= 0), default=None)
        high = min((each for each in seen if seen[each] < 0 and each > (low or 0)), default=None)
        if low and high and high / low <= _WIDEST_BRACKET:
            measured = (seen[low] - seen[high]) / math.log(high / low)
            return low * math.exp(seen[low] / measured), measured
        if slope and abs(found) <= _LONGEST_EXTRAPOLATION * slope:
            return rate * math.exp(found / slope), slope
        if low and high:
            rate = low * (high / low) ** min(max(seen[low] / (seen[low] - seen[high]), 0.2), 0.8)
        elif (low and rate >= highest) or (not low and rate <= lowest):
            return low or 0.0, slope
        else:
            before = list(seen)[-2] if len(seen) > 1 else rate
            falls = slope or _USUAL_SLOPE
            if before != rate:
                falls = max(_LEAST_SLOPE, (seen[before] - found) / math.log(rate / before))
            step = min(_LONGEST_STEP, abs(found / falls) + (0 if slope else _LONGEST_EXTRAPOLATION))
            step = max(step, _LONGEST_EXTRAPOLATION)
            rate = min(highest, max(lowest, rate * math.exp(step if low else -step)))
