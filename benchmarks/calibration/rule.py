"""The measures of calibration, their Monte Carlo errors, and the rule that judges them."""

from typing import NamedTuple

import numpy as np
from scipy import stats

LEVEL = 0.95
# The chance that Monte Carlo error alone fails a row whose true values all lie at the edge of their tolerance.
FALSE_ALARM = 0.01


class Tolerance(NamedTuple):
    """How far the true ratio may be from 1, and the true coverage from the level, at a finite sample size."""

    name: str
    ratio: float
    coverage: float


# For terms of order 1/n, or 1/G with G clusters.
TIGHT = Tolerance("tight", 0.03, 0.01)
# For terms that fall as n^(-1/3) or n^(-1/2): kernel estimates, and the skewness on one side of a bound.
LOOSE = Tolerance("loose", 0.10, 0.025)

# The range for the share of replicates in which a parameter has an error.
Range = tuple[float, float]
ALWAYS: Range = (0.99, 1.0)
HALF: Range = (0.45, 0.55)
NEVER: Range = (0.0, 0.01)


class Replicates(NamedTuple):
    """One parameter's results, with an entry for each replicate."""

    claimed: np.ndarray
    estimate: np.ndarray
    se: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


class Measure(NamedTuple):
    value: float
    mcse: float


class Verdict(NamedTuple):
    """`used` is the largest part of its allowance that a measure takes up. Above 1, the parameter fails."""

    share: Measure
    ratio: Measure | None
    coverage: Measure | None
    used: float

    @property
    def passed(self) -> bool:
        return self.used <= 1


def _proportion(events: np.ndarray) -> Measure:
    share = float(np.mean(events))
    return Measure(share, _binomial_error(share, len(events)))


def _binomial_error(chance: float, count: int) -> float:
    return float(np.sqrt(chance * (1 - chance) / count))


@np.errstate(all="ignore")
def _ratio(se: np.ndarray, misses: np.ndarray) -> Measure:
    """√(mean se² / mean miss²). Its error is by the delta method, and allows for the two means' correlation."""
    reported, actual = np.mean(se**2), np.mean(misses**2)
    ratio = np.sqrt(reported / actual)
    influence = (se**2 / reported - misses**2 / actual) / 2
    return Measure(float(ratio), float(ratio * np.std(influence, ddof=1) / np.sqrt(len(se))))


def judge(found: Replicates, truth: float, tolerance: Tolerance, claims: Range, parameters: int) -> Verdict:
    """Judges one of a row's `parameters`, on the replicates in which it has an error."""
    # Bonferroni's bound, for three two-sided comparisons for each parameter.
    z = stats.norm.isf(FALSE_ALARM / (6 * parameters))
    share, (low, high), reps = _proportion(found.claimed), claims, len(found.claimed)
    used = [0.0]
    if share.value < low:
        used.append(_outside(low - share.value, z * _binomial_error(low, reps)))
    if share.value > high:
        used.append(_outside(share.value - high, z * _binomial_error(high, reps)))
    if claims == NEVER:
        return Verdict(share, None, None, max(used))
    _, estimate, se, lower, upper = (values[found.claimed] for values in found)
    if len(estimate) < 2:
        return Verdict(share, None, None, np.inf)

    ratio, coverage = _ratio(se, estimate - truth), _proportion((lower <= truth) & (truth <= upper))
    # A few wild values inflate the ratio's own Monte Carlo error, and must not buy it a wider allowance.
    ratio_error = min(ratio.mcse, 1 / np.sqrt(len(estimate)))
    coverage_error = _binomial_error(LEVEL, len(estimate))
    used.append(_outside(abs(ratio.value - 1), tolerance.ratio + z * ratio_error))
    used.append(_outside(abs(coverage.value - LEVEL), tolerance.coverage + z * coverage_error))
    return Verdict(share, ratio, coverage, max(used))


def _outside(distance: float, allowance: float) -> float:
    """The distance in units of the allowance. One that is not a number fails."""
    part = float(distance / allowance)
    return np.inf if np.isnan(part) else part
