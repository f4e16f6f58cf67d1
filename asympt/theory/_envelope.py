"""How far a one-sided test falls short of the Neyman–Pearson envelope, near the null and far from it."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._inputs.aliases import Params, Shift
from .._inputs.arguments import number_between, whole_number
from .._laws.aliases import Covariates
from .._laws.model import Model
from .._laws.model_law import ModelLaw, drawn_at
from .._montecarlo.means import simulated_means
from .._reporting.report import Report
from ._geometry import is_inside
from ._limit_result import Limit
from ._local import alternatives, moved, sampling_law, shifts
from ._power import Null, hypothesis, one_sided_power
from ._slopes import linear_slopes
from ._summaries import EVIDENCE, Summarised, shift_labels
from ._third_lemma import Linear, Statistic, linearised

# Distant alternatives, in standard deviations of one row's estimate, and the sample size that must detect them.
_FAR, _LARGE = 4.0 ** np.arange(-1, 11), 1e6


@dataclass(frozen=True, eq=False, repr=False)
class PowerGap(Summarised):
    """A test's power beside the most that any test can have. `gap` is the difference.

    Attributes:
        h: The shifts, as rows.
        power: The test's power at each shift.
        error: The errors of the powers.
        envelope: The power envelope at each shift.
        size: The test's size.
        far_power: The least power at distant alternatives.
        amp: For each shift, whether the test is asymptotically most powerful there.
        laump: Whether it is so at all of them: locally uniformly most powerful.
        aump: Whether its power also stays near 1 however far θ moves on: uniformly most powerful.
    """

    h: np.ndarray
    power: np.ndarray
    error: np.ndarray
    envelope: np.ndarray
    size: float
    far_power: float
    amp: np.ndarray
    laump: bool
    aump: bool

    @property
    def gap(self) -> np.ndarray:
        return self.envelope - self.power

    def summary(self) -> Report:
        labels = shift_labels(self.h)
        rows = zip(labels, self.power, self.error, self.envelope, self.gap, map(str, self.amp), strict=True)
        title = f"Size {self.size:.4g}; LAUMP: {self.laump}; AUMP: {self.aump}"
        return Report([title], ["h", "power", "error", "envelope", "gap", "AMP"], list(rows), [EVIDENCE])


def _far_points(best: Limit, unit: np.ndarray, distances: np.ndarray) -> list[np.ndarray]:
    """Points along a ray. Where the domain ends, they close in on its edge instead."""
    chart, points, reached = best.law.program.chart, [], 0.0
    for distance in distances:
        for trial in reached + (distance - reached) * 0.5 ** np.arange(40):
            if is_inside(chart, best.flat + trial * unit):
                points.append(best.flat + trial * unit)
                reached = trial
                break
    return points


def _far_power(found: Linear, best: Limit, unit: np.ndarray, alpha: float) -> float:
    from scipy.special import ndtr, ndtri

    least = np.nan
    for point in _far_points(best, unit, _FAR):
        try:
            mean, square = (x.item() for x in found.moments_under(moved(best.law, point)))
        except ValueError:
            # So far out, the density has overflowed.
            break
        margin = np.sqrt(_LARGE) * mean + ndtri(alpha) * np.sqrt(found.cov[0, 0])
        least = np.fmin(least, ndtr(margin / np.sqrt(max(square - mean**2, 1e-12 * square, 1e-300))))
    return float(least)


def _rejections(test: Statistic, law: ModelLaw, points: Any, alpha: float, n: int, reps: int, seed: int) -> Any:
    if not callable(test):
        raise TypeError("With `n`, the test must be a function of a data set.")

    def rejects(key: Array, _: Array, theta: Array) -> Array:
        result: Any = test(drawn_at(law, theta).draw(key, n))
        value = jnp.ravel(getattr(result, "pvalue", result))
        if value.shape != (1,):
            raise ValueError("With `n`, the test must return a test result, one p-value, or whether it rejects.")
        if value.dtype == bool:
            return jnp.stack([value[0], False]).astype(float)
        return jnp.stack([value[0] <= alpha, (value[0] < 0) | (value[0] > 1)]).astype(float)

    means, errors = simulated_means(rejects, np.array(points), reps, seed)
    if means[:, 1].any():
        raise ValueError("The test returned a p-value outside [0, 1]. With `n`, give a test rather than a statistic.")
    return means[:, 0], errors[:, 0]


def power_gap(
    test: Statistic,
    model: Model,
    theta0: Params,
    h: Shift,
    *,
    null: Null = None,
    alpha: float = 0.05,
    covariates: Covariates = None,
    n: int | None = None,
    reps: int = 10_000,
    seed: int = 0,
    tolerance: float = 0.02,
) -> PowerGap:
    """The power of a one-sided test under θ₀ + h/√n, against `power_envelope`, with verdicts on its optimality.

    Distant alternatives lie along the largest `h`. Lehmann and Romano (2005), *Testing statistical hypotheses*, 13.3.

    Args:
        test: A statistic as in `third_lemma`, whose large values reject. With `n` it is instead a function of a data
            set that gives a test result, a p-value, or whether it rejects.
        model: A model with a `support` or a `sample`.
        theta0: The parameters θ₀.
        h: A shift, shaped like θ₀ or as a dict of some names; or a list of shifts.
        null: What is tested, as in `local_power`.
        alpha: The level of the test.
        covariates: A regression's covariates, as in `Model.at`.
        n: The sample size at which to simulate the powers. By default they are limits.
        reps: The number of simulated samples.
        seed: The seed of the simulation.
        tolerance: How far beyond Monte Carlo error simulated powers may miss the envelope, and the size `alpha`.

    Returns:
        A `PowerGap`.

    Examples:
        >>> import asympt as ap
        >>> from jax.scipy.stats import norm
        >>> normal = ap.Model(lambda mu, y: norm.logpdf(y, mu), support=ap.real)
        >>> ap.theory.power_gap(lambda y: y, normal, 0.0, [1.0, 2.0]).aump
        True
    """
    alpha, tolerance = number_between(alpha, "alpha", 0, 1), number_between(tolerance, "tolerance", 0, 1, closed=True)
    tested = hypothesis(model, theta0, null, covariates, True)
    best, steps = tested.best, shifts(tested.best.layout, h)[0]
    distances = np.linalg.norm(tested.means(steps), axis=1)
    if not distances.max() > 0:
        raise ValueError("`h` must hold an alternative that leaves the null.")
    envelope, unit = one_sided_power(distances, alpha), steps[distances.argmax()] / distances.max()
    if n is None:
        found = linearised(test, best)
        slopes, errors = linear_slopes(found, steps)
        along = best.cov @ found.drift[0]
        if np.sum((tested.whitener @ along) ** 2) < (1 - 1e-6 - 12 * tested.doubt) * (found.drift[0] @ along):
            raise ValueError("The statistic drifts with the nuisance parameters, so its test does not keep its level.")
        power = one_sided_power(slopes, alpha)
        error, size = one_sided_power(slopes + errors, alpha) - power, alpha
        amp = slopes + 4 * errors >= distances * (1 - 1e-6 - 4 * tested.doubt)
        far = _far_power(found, best, unit, alpha)
    else:
        n = whole_number(n, "n")
        near = alternatives(best.law.program.chart, best.flat, steps, n)
        beyond = _far_points(best, unit, _FAR[_FAR * np.sqrt(n) >= 8])
        law = sampling_law(model, theta0, covariates)
        powers, errors = _rejections(test, law, [best.flat, *near, *beyond], alpha, n, reps, seed)
        size, power, error = powers[0], powers[1 : len(steps) + 1], errors[1 : len(steps) + 1]
        amp = (envelope - power <= tolerance + 3 * error) & (size - alpha <= tolerance + 3 * errors[0])
        far = np.min(powers[len(steps) + 1 :]) if beyond else np.nan
    local = bool(amp.all())
    return PowerGap(steps, power, error, envelope, float(size), float(far), amp, local, local and bool(far > 0.95))
