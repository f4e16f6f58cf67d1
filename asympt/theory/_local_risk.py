"""Risk under local alternatives, against the local asymptotic minimax bound."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._compiling.closure import Closure, close
from .._derivatives.mistakes import must_trace
from .._inputs.aliases import FlatParams, Params, Row, Shift
from .._inputs.arguments import number_between, whole_number
from .._inputs.layout import Layout, ravel
from .._laws.aliases import Covariates
from .._laws.base import RowFunction
from .._laws.model import Model
from .._laws.standard_normal import standard_normal
from .._montecarlo.means import simulated_means
from .._reporting.report import Report
from .._risk.grids import Target
from .._risk.normal import normal_risk
from .._risk.number import Number
from ..decision import risk
from ._efficiency import convolution_bound
from ._geometry import root_of
from ._local import alternatives, sampling_law, shifts
from ._summaries import Summarised, shift_labels

ErrorLoss = Callable[[Any], Any] | None


def hodges(
    estimate: Params,
    n: float | Array,
    *,
    centre: float | Array = 0.0,
    shrink: float | Array = 0.0,
    scale: float | Array = 1.0,
    exponent: float = 0.25,
) -> Params:
    """Hodges' estimator, which shrinks `estimate` towards `centre` if it lies within `scale`·n^−`exponent` of it.

    At `centre` its limiting variance is `shrink`² times the estimate's, and elsewhere it is the same. The price is a
    risk nearby that grows without bound. van der Vaart (1998), *Asymptotic statistics*, example 8.1.

    Args:
        estimate: A pytree, each of whose elements is treated alone.
        n: The sample size.
        centre: The point to shrink towards.
        shrink: What the distance from `centre` is multiplied by.
        scale: The radius at n = 1.
        exponent: The power of n at which the radius falls.

    Returns:
        The new estimate, in the same shape.

    Examples:
        >>> import asympt as ap
        >>> [float(ap.theory.hodges(mean, 16)) for mean in (0.25, 0.75)]
        [0.0, 0.75]
    """
    radius = scale * n ** -number_between(exponent, "exponent", 0, np.inf)
    return jax.tree.map(lambda x: jnp.where(jnp.abs(x - centre) < radius, centre + shrink * (x - centre), x), estimate)


@dataclass(frozen=True, eq=False, repr=False)
class LocalRisk(Summarised):
    """An estimator's risk near θ₀. `worst` is the largest.

    Attributes:
        h: The shifts, as rows.
        n: The sample size.
        risk: The risk at each shift.
        error: The errors of the risks.
        bound: The local asymptotic minimax bound, below which the worst risk over a wide range of h cannot stay as n
            grows.
    """

    h: np.ndarray
    n: int
    risk: np.ndarray
    error: np.ndarray
    bound: Number

    @property
    def worst(self) -> float:
        return float(np.max(self.risk))

    def summary(self) -> Report:
        rows = list(zip(shift_labels(self.h), self.risk, self.error, strict=True))
        title = f"Local risk at n = {self.n:,}; the minimax bound is {self.bound:.6g}"
        return Report([title], ["h", "risk", "error"], rows)


@must_trace("loss")
def _loss_of(loss: ErrorLoss, error: Array) -> Array:
    value = jnp.ravel(jnp.sum(error**2) if loss is None else loss(error[0] if len(error) == 1 else error))
    if value.shape != (1,):
        raise ValueError(f"`loss` must return one number, but it returns {value.size}. Sum over the parts.")
    return value[0].astype(float)


def target_order(names: Any, aim: Layout) -> np.ndarray:
    """Where each element of the target is among the estimate's `names`."""
    if set(names) == set(aim.names):
        return np.array([list(names).index(name) for name in aim.names])
    unnamed = any(all(name.startswith("theta") for name in some) for some in (names, aim.names))
    if len(names) != aim.size or not (unnamed or aim.size == 1):
        raise ValueError(f"The estimator gives {list(names)[:9]}, not {list(aim.names)[:9]}. Give a `target`.")
    return np.arange(aim.size)


def _scaled_loss(loss: ErrorLoss, target: Target, factor: float) -> Callable[[Any, Any], Array]:
    def value(theta: Params, action: Any) -> Array:
        (aim, wanted), (guess, given) = ravel(theta if target is None else target(theta)), ravel(action, "the estimate")
        return _loss_of(loss, factor * (guess[target_order(given.names, wanted)] - aim))

    return value


def minimax_bound(
    model: Model, theta0: Params, loss: ErrorLoss = None, *, target: Target = None, covariates: Covariates = None
) -> Number:
    """The local asymptotic minimax bound E `loss`(Z), Z ~ N(0, G·I⁻¹·Gᵀ), for estimating `target`(θ) near θ₀.

    Hájek (1972), *Local asymptotic minimax and admissibility in estimation*.

    Args:
        model: A model with a `support` or a `sample`.
        theta0: The parameters θ₀.
        loss: A bowl-shaped function of √n times the error, a number or a flat vector; by default its squared length.
        target: The function of θ that is estimated. The default is θ itself.
        covariates: A regression's covariates, as in `Model.at`.

    Returns:
        The bound, as a float with an attribute `error`.

    Examples:
        >>> import asympt as ap
        >>> from jax.scipy.stats import norm
        >>> normal = ap.Model(lambda mu, y: norm.logpdf(y, mu), support=ap.real)
        >>> round(ap.theory.minimax_bound(normal, 0.0, abs), 4)  # √(2/π)
        0.7979
    """
    best = convolution_bound(model, theta0, target, covariates=covariates)
    if not best.se_ok:
        raise ValueError(best.message)
    if loss is None:
        return Number(np.trace(best.cov), best.cov_error.sum())
    return normal_risk(lambda error: _loss_of(loss, error), root_of(best.cov), ravel(np.zeros(len(best.cov)))[1])


def local_risk(
    estimator: Callable[[Any], Any],
    model: Model,
    theta0: Params,
    h: Shift,
    loss: ErrorLoss = None,
    *,
    n: int,
    target: Target = None,
    rate: float = 0.5,
    covariates: Covariates = None,
    reps: int = 10_000,
    seed: int = 0,
) -> LocalRisk:
    """The risk E `loss`(√n(`estimator`(data) − `target`(θ))) at θ = θ₀ + h/√n for each h, beside `minimax_bound`.

    It is computed by `ap.decision.risk`: exactly if a discrete model's samples can be listed, and otherwise from
    `reps` samples. Another `rate` puts n^rate in place of √n, and has no bound.

    Args:
        estimator: A function of a data set that gives the estimate.
        model: A model with a `support` or a `sample`.
        theta0: The parameters θ₀.
        h: A shift, shaped like θ₀ or as a dict of some names; or a list of shifts.
        loss: A function of the scaled error, as in `minimax_bound`.
        n: The sample size.
        target: The function of θ that is estimated. The default is θ itself.
        rate: The power of n at which the shift shrinks.
        covariates: A regression's covariates, as in `Model.at`.
        reps: The number of simulated samples.
        seed: The seed of the simulation.

    Returns:
        A `LocalRisk`.

    Examples:
        >>> import asympt as ap
        >>> from jax.scipy.stats import norm
        >>> normal = ap.Model(lambda mu, y: norm.logpdf(y, mu), support=ap.real)
        >>> ap.theory.local_risk(lambda y: y.mean(), normal, 0.0, [0.0, 2.0], n=10).risk.round(1).tolist()
        [1.0, 1.0]
    """
    law, n = sampling_law(model, theta0, covariates), whole_number(n, "n")
    layout, rate = law.program.layout, number_between(rate, "rate", 0, np.inf)
    steps = shifts(layout, h)[0]
    grid = [layout.unravel(point) for point in alternatives(law.program.chart, law.theta, steps, n, rate)]
    bound = minimax_bound(model, theta0, loss, target=target, covariates=covariates) if rate == 0.5 else Number(np.nan)
    scaled = _scaled_loss(loss, target, n**rate)
    found = risk(model, estimator, grid, scaled, n=n, covariates=covariates, reps=reps, seed=seed)
    return LocalRisk(steps, n, found.risk, found.error, bound)


class _LossOfNoise(RowFunction):
    loss: Closure
    theta: FlatParams
    root: Any

    def __call__(self, row: Row) -> Array:
        return self.loss(self.theta, self.theta + self.root @ jnp.ravel(row))


def limit_risk(
    rule: Callable[[Any], Any],
    model: Model,
    theta0: Params,
    h: Shift,
    loss: ErrorLoss = None,
    *,
    n: int,
    target: Target = None,
    covariates: Covariates = None,
    reps: int = 100_000,
    seed: int = 0,
) -> LocalRisk:
    """`local_risk` of `rule`(θ̂), where the efficient estimate θ̂ is given its limit law N(θ₀ + h/√n, I⁻¹/n).

    So it is exact for a normal mean, and predicts the risk in other models, at a cost that does not grow with n. It
    is an integral for one parameter, and a mean over `reps` draws of θ̂ for more.

    Args:
        rule: A function of the efficient estimate.
        model: A model with a `support` or a `sample`.
        theta0: The parameters θ₀.
        h: A shift, shaped like θ₀ or as a dict of some names; or a list of shifts.
        loss: A function of the scaled error, as in `minimax_bound`.
        n: The sample size.
        target: The function of θ that is estimated. The default is θ itself.
        covariates: A regression's covariates, as in `Model.at`.
        reps: The number of draws, if there are several parameters.
        seed: The seed of the simulation.

    Returns:
        A `LocalRisk`.

    Examples:
        >>> import asympt as ap
        >>> from jax.scipy.stats import norm
        >>> normal = ap.Model(lambda mu, y: norm.logpdf(y, mu), support=ap.real)
        >>> ap.theory.limit_risk(lambda mean: mean / 2, normal, 0.0, [0.0, 2.0], n=100).risk.round(6).tolist()
        [0.25, 1.25]
    """
    best, n = convolution_bound(model, theta0, covariates=covariates), whole_number(n, "n")
    layout, steps, root = best.layout, shifts(best.layout, h)[0], root_of(best.cov) / math.sqrt(n)
    points = alternatives(best.law.program.chart, best.flat, steps, n)
    bound = minimax_bound(model, theta0, loss, target=target, covariates=covariates)
    scaled = _scaled_loss(loss, target, math.sqrt(n))
    of_pair = lambda theta, estimate: scaled(layout.unravel(theta), rule(layout.unravel(estimate)))
    with must_trace("rule or target"):
        closure = close(of_pair, best.flat, best.flat)
    if root.shape[1] == 1:
        found = [standard_normal().expect(_LossOfNoise(closure, point, root)) for point in points]
        risks, errors = np.array([(one.value, one.error) for one in found]).T
    else:
        draw = lambda key, _, theta: _LossOfNoise(closure, theta, root)(jax.random.normal(key, root.shape[1:]))[None]
        means = simulated_means(draw, points, reps, seed)
        risks, errors = (x[:, 0] for x in means)
    if np.isnan(risks).any():
        raise ValueError("The risk is infinite, or the rule is not finite at some values of the estimate.")
    return LocalRisk(steps, n, risks, errors, bound)
