"""The slope of a test, and Pitman's efficiency."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._inputs.aliases import Params, Shift
from .._inputs.arguments import whole_number
from .._laws.aliases import Covariates
from .._laws.model import Model
from .._laws.model_law import ModelLaw
from .._montecarlo.simulate import simulate
from .._risk.number import Number
from ._efficiency import convolution_bound
from ._geometry import require_tangent
from ._integrands import Terms
from ._local import one_shift, sampling_law
from ._third_lemma import Linear, Statistic, linearised


def linear_slopes(found: Linear, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The slope along each row of `steps`, and its error."""
    if len(found.value) != 1:
        raise ValueError(f"A slope needs a statistic of one number, not {len(found.value)}. Use `transform`.")
    variance = found.cov[0, 0]
    if not variance > (1e-13 * found.value[0]) ** 2:
        raise ValueError("The statistic is constant under the model, so it has no slope.")
    slopes = steps @ found.drift[0] / math.sqrt(variance)
    relative = found.cov_error[0, 0] / (2 * variance)
    return slopes, np.abs(steps) @ found.drift_error[0] / math.sqrt(variance) + np.abs(slopes) * relative


def _correlations(statistics: list[Any], law: ModelLaw, step: np.ndarray, n: int, reps: int, seed: int) -> Any:
    """Each statistic's correlation with the score, and each replicate's influence on it."""
    if not all(map(callable, statistics)):
        raise TypeError("With `n`, a statistic must be a function of a data set.")
    terms = Terms(law.program, law.captured)
    central = lambda data: jnp.sum(jax.vmap(lambda row: terms.score(law.theta, row))(data) @ step)
    named = {str(i): statistic for i, statistic in enumerate([central, *statistics])}
    study = simulate(lambda key: law.draw(key, n), named, reps=whole_number(reps, "reps", 10), seed=seed)
    columns = np.column_stack([study.estimates[name] for name in named])
    if columns.shape[1] != len(named) or np.isnan(columns).any() or not np.all(columns.std(0) > 0):
        raise ValueError("A statistic must give one finite number on every sample, and must vary, as must θ with `h`.")
    scaled = (columns - columns.mean(0)) / columns.std(0)
    x, y = scaled[:, :1], scaled[:, 1:]
    correlations = np.mean(x * y, 0)
    return correlations, x * y - correlations * (x**2 + y**2) / 2


def _slopes(
    statistics: list[Any], model: Model, theta0: Params, h: Any, covariates: Covariates, n: Any, reps: int, seed: int
) -> Any:
    """Slopes, and a matrix whose Gram matrix is the covariance of their errors."""
    best = convolution_bound(model, theta0, covariates=covariates)
    if h is None and best.layout.size > 1:
        raise ValueError(f"Give the direction `h` of the alternative, such as {{{best.names[0]!r}: 1}}.")
    step = np.ones(1) if h is None else one_shift(best.layout, h)
    require_tangent(best.law.program.chart, best.flat, step[None])
    if n is not None:
        law, bound = sampling_law(model, theta0, covariates), math.sqrt(step @ best.meat @ step)
        correlations, influence = _correlations(statistics, law, step, whole_number(n, "n"), reps, seed)
        return bound * correlations, bound * influence / len(influence)
    slopes, errors = np.hstack([linear_slopes(linearised(s, best), step[None]) for s in statistics])
    return slopes, np.diag(errors)


def slope(
    statistic: Statistic,
    model: Model,
    theta0: Params,
    h: Shift = None,
    *,
    covariates: Covariates = None,
    n: int | None = None,
    reps: int = 10_000,
    seed: int = 0,
) -> Number:
    """The slope μ′/σ of the test that rejects for large `statistic`, whose power under θ₀ + h/√n is Φ(slope − z).

    With `n`, the slope is √(hᵀIh) times the statistic's correlation with the score, over `reps` samples of that size.
    van der Vaart (1998), *Asymptotic statistics*, chapter 14.

    Args:
        statistic: As in `third_lemma`. With `n` it is instead any function of a data set, such as a rank statistic.
        model: A model with a `support` or a `sample`.
        theta0: The parameters θ₀.
        h: The direction of the alternative. With one parameter it is 1 by default.
        covariates: A regression's covariates, as in `Model.at`.
        n: The sample size at which to simulate. By default the slope is an integral.
        reps: The number of simulated samples.
        seed: The seed of the simulation.

    Returns:
        The slope, as a float with an attribute `error`.

    Examples:
        >>> import asympt as ap
        >>> from jax.scipy.stats import norm
        >>> normal = ap.Model(lambda mu, y: norm.logpdf(y, mu), support=ap.real)
        >>> round(ap.theory.slope(lambda y: y > 0, normal, 0.0), 4)  # √(2/π)
        0.7979
    """
    slopes, errors = _slopes([statistic], model, theta0, h, covariates, n, reps, seed)
    return Number(slopes[0], np.linalg.norm(errors))


def pitman_efficiency(
    first: Statistic,
    second: Statistic,
    model: Model,
    theta0: Params,
    h: Shift = None,
    *,
    covariates: Covariates = None,
    n: int | None = None,
    reps: int = 10_000,
    seed: int = 0,
) -> Number:
    """How many rows the test by `second` needs for each of `first`'s: the squared ratio of their `slope`s.

    Args:
        first: A statistic, as for `slope`.
        second: The statistic to compare it with.
        model: A model with a `support` or a `sample`.
        theta0: The parameters θ₀.
        h: The direction of the alternative. With one parameter it is 1 by default.
        covariates: A regression's covariates, as in `Model.at`.
        n: The sample size at which to simulate. By default the slopes are integrals.
        reps: The number of simulated samples.
        seed: The seed of the simulation.

    Returns:
        The efficiency, as a float with an attribute `error`.

    Examples:
        >>> import asympt as ap
        >>> from jax.scipy.stats import norm
        >>> normal = ap.Model(lambda mu, y: norm.logpdf(y, mu), support=ap.real)
        >>> round(ap.theory.pitman_efficiency(lambda y: y > 0, lambda y: y, normal, 0.0), 4)  # 2/π
        0.6366
    """
    (a, b), errors = _slopes([first, second], model, theta0, h, covariates, n, reps, seed)
    if abs(b) <= 3 * np.linalg.norm(errors[:, 1]) + 1e-12 * abs(a):
        raise ValueError("The second statistic has no slope in this direction, so its test has no local power.")
    return Number((a / b) ** 2, np.linalg.norm(errors @ [2 * a / b**2, -2 * a**2 / b**3]))
