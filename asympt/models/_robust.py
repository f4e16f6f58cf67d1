"""Regressions that resist outliers."""

import math
import statistics
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from .._inputs.aliases import ColumnName, Params, Row
from .._inputs.data import make_column
from .._inputs.domains import positive
from ._ready import ReadyCriterion, ReadyEquations, Rule, Start, predictor, require_positive
from ._rough import least_deviations, least_squares, library, or_else, repeat, spread

# With this constant the bisquare's ρ has the mean ½ at the standard normal, and so its scale breaks down at ½.
_HALF_BREAKDOWN = 1.547644980928226


def leverage_weights(x: ArrayLike) -> Array | np.ndarray:
    """min(1, b/dᵢ) for each row of the design `x`, which keeps wᵢ·xᵢ bounded.

    dᵢ is the length of the row after each column has been centred at its median and scaled by its median
    absolute deviation. b² is about the 95% point of χ² on the number of columns that vary.

    Args:
        x: The design, with a row for each observation.

    Returns:
        A vector of weights, for `mallows`.

    Examples:
        >>> import asympt as ap
        >>> ap.models.leverage_weights([1.0, 2.0, 3.0, 4.0, 100.0]).round(2).tolist()
        [1.0, 1.0, 1.0, 1.0, 0.03]
    """
    column = make_column(x, "x")
    x = column.read().reshape(column.shape[0], -1)
    xp = library(x)
    centred = x - xp.median(x, axis=0)[None, :]
    # A dummy's median deviation is 0, and it is bounded anyway.
    dummy = ((centred == 0) | (abs(centred) == abs(centred).max(0)[None, :])).all(0)
    scale = xp.where(dummy, or_else(abs(centred).max(0)), spread(centred))
    varying = xp.maximum((centred != 0).any(0).sum(), 1)
    # Wilson and Hilferty's approximation.
    bound = varying * (1 - 2 / (9 * varying) + 1.645 * xp.sqrt(2 / (9 * varying))) ** 3
    return xp.sqrt(bound / xp.maximum(((centred / scale[None, :]) ** 2).sum(1), bound))


def _huber(y: Any, x: Any, k: float, scale: Any, weight: Any) -> ReadyCriterion:
    require_positive(k, "k")
    if scale is not None:
        require_positive(scale, "scale")
    beyond = math.erfc(k / math.sqrt(2))
    mean_square = 1 - beyond - 2 * k * statistics.NormalDist().pdf(k) + k * k * beyond

    def criterion(theta: Params, row: Row) -> Array:
        sigma = theta["sigma"] if scale is None else scale
        u = (row[y] - predictor(theta["beta"], row, x)) / sigma
        loss = jnp.where(jnp.abs(u) <= k, u * u / 2, k * jnp.abs(u) - k * k / 2)
        value = -sigma * (loss + mean_square / 2) if scale is None else -loss
        return value if weight is None else row[weight] * value

    def start(y: Any, weight: Any, x: Any) -> dict[str, Any]:
        beta = least_deviations(y, x, 1.0 if weight is None else weight)
        return {"beta": beta, "sigma": spread(y - x @ beta)} if scale is None else {"beta": beta}

    rules = [] if weight is None else [Rule((weight,), lambda w: w >= 0, "be 0 or more")]
    constraints = {"sigma": positive} if scale is None else None
    name = "Huber regression" if weight is None else "Mallows regression"
    return ReadyCriterion(name, criterion, Start(start, (y, weight), (x,)), rules, constraints=constraints)


def huber(y: ColumnName = "y", x: ColumnName = "x", *, k: float = 1.345, scale: float | None = None) -> ReadyCriterion:
    """Solves Σ ψ(uᵢ)·xᵢ = 0, where u = (y − xᵀ`beta`)/σ and ψ clips to ±k. It resists outliers in y, but not in x.

    σ is `scale`, or else the parameter `sigma`, for which ψ² has its mean at the normal (Huber's proposal 2).
    The joint criterion is concave. Huber and Ronchetti (2009), *Robust statistics*, section 7.7.

    Args:
        y: The column of the response.
        x: The column of covariates, a vector in each row. It has an intercept only if you give it one.
        k: Where ψ clips, in units of σ.
        scale: A known σ. By default it is estimated.

    Returns:
        A `Criterion` with the parameters `beta`, and `sigma` unless `scale` is given.

    Examples:
        >>> import asympt as ap
        >>> model = ap.models.huber(k=1.5, scale=1.0)
        >>> data = {"y": [1.0, 2.0, 3.0, 100.0], "x": [1, 1, 1, 1]}
        >>> fit = ap.fit(model, data, model.start)
        >>> [round(float(b), 3) for b in fit.params["beta"]]  # (1 + 2 + 3 + k)/3
        [2.5]
    """
    return _huber(y, x, k, scale, None)


def mallows(
    y: ColumnName = "y", x: ColumnName = "x", *, weight: ColumnName = "w", k: float = 1.345, scale: float | None = None
) -> ReadyCriterion:
    """Solves Σ wᵢ·ψ(uᵢ)·xᵢ = 0: `huber` with each row's equations multiplied by the column `weight`.

    The influence is bounded if w·x is, as it is for `leverage_weights(x)`. Hampel, Ronchetti, Rousseeuw and
    Stahel (1986), *Robust statistics: the approach based on influence functions*, chapter 6.

    Args:
        y: The column of the response.
        x: The column of covariates, a vector in each row. It has an intercept only if you give it one.
        weight: The column of weights.
        k: Where ψ clips, in units of σ.
        scale: A known σ. By default it is estimated.

    Returns:
        A `Criterion` with the parameters `beta`, and `sigma` unless `scale` is given.

    Examples:
        >>> import asympt as ap
        >>> model = ap.models.mallows(k=1.5, scale=1.0)
        >>> data = {"y": [1.0, 2.0, 3.0, 100.0], "x": [1, 1, 1, 1], "w": [1, 1, 1, 0.5]}
        >>> fit = ap.fit(model, data, model.start)
        >>> [round(float(b), 3) for b in fit.params["beta"]]  # (1 + 2 + 3 + k/2)/3
        [2.25]
    """
    return _huber(y, x, k, scale, weight)


def _remainder(u: Any, c: float) -> Any:
    """1 − (u/c)², or 0 beyond c. The bisquare has ρ ∝ 1 − this³ and ψ = u·this²."""
    return library(u).where(abs(u) < c, 1 - (u / c) ** 2, 0.0)


def tukey(
    y: ColumnName = "y", x: ColumnName = "x", *, c: float = 4.685, scale: float | None = None
) -> ReadyCriterion | ReadyEquations:
    """Solves Σ ψ(uᵢ)·xᵢ = 0 for the bisquare ψ(u) = u·(1 − (u/c)²)², which is 0 beyond c, and u = (y − xᵀ`beta`)/σ.

    σ is `scale`, or else the parameter `sigma`, the bisquare M-scale of the residuals that breaks down at ½.
    There are several roots. The start descends to one from a median regression that discounts outlying x.
    Maronna, Martin and Yohai (2006), *Robust statistics: theory and methods*.

    Args:
        y: The column of the response.
        x: The column of covariates, a vector in each row. It has an intercept only if you give it one.
        c: Where ψ reaches 0, in units of σ.
        scale: A known σ. By default it is estimated.

    Returns:
        `Equations` with the parameters `beta` and `sigma`, or with `scale` a `Criterion` in `beta`.

    Examples:
        >>> import asympt as ap
        >>> model = ap.models.tukey(scale=1.0)
        >>> data = {"y": [1.0, 2.0, 3.0, 100.0], "x": [1, 1, 1, 1]}
        >>> fit = ap.fit(model, data, model.start)
        >>> [round(float(b), 3) for b in fit.params["beta"]]
        [2.0]
    """
    require_positive(c, "c")

    def start(y: Any, x: Any) -> dict[str, Any]:
        def reweigh(state: tuple[Any, Any]) -> tuple[Any, Any]:
            residuals, sigma = y - x @ state[0], state[1]
            if scale is None:
                sigma = sigma * or_else(2 * (1 - _remainder(residuals / sigma, _HALF_BREAKDOWN) ** 3).mean()) ** 0.5
            return state[0] + least_squares(residuals, x, _remainder(residuals / sigma, c) ** 2), sigma

        beta = least_deviations(y, x, leverage_weights(x) ** 2, steps=20)
        beta, sigma = repeat(reweigh, (beta, spread(y - x @ beta) if scale is None else np.ones(()) * scale), 20)
        return {"beta": beta, "sigma": sigma} if scale is None else {"beta": beta}

    def standardised(theta: Params, row: Row) -> Array:
        return (row[y] - predictor(theta["beta"], row, x)) / (theta["sigma"] if scale is None else scale)

    def equations(theta: Params, row: Row) -> dict[str, Array]:
        u = standardised(theta, row)
        return {"beta": u * _remainder(u, c) ** 2 * row[x], "sigma": 0.5 - _remainder(u, _HALF_BREAKDOWN) ** 3}

    if scale is None:
        return ReadyEquations("Tukey regression", equations, Start(start, (y,), (x,)), constraints={"sigma": positive})
    require_positive(scale, "scale")
    criterion = lambda theta, row: c * c / 6 * (_remainder(standardised(theta, row), c) ** 3 - 1)
    return ReadyCriterion("Tukey regression", criterion, Start(start, (y,), (x,)))
