"""Regressions for binary, counted, ordered and unordered responses."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .. import random, special
from .._functions.incomplete import negative_binomial_tails
from .._functions.rejection import uniform
from .._functions.stable import floats
from .._inputs.aliases import ColumnName, Params, Row
from .._inputs.domains import counts, finite, ordered, positive
from .._inputs.layout import not_found
from ._mixture import log_mix
from ._ready import Family, ReadyModel, Start, one_of, predictor
from ._rough import least_squares, library

# From here the logistic estimate is some 7% too large, where Var(xᵀβ) = 5.
_MANY_COEFFICIENTS, _CROWDED = 10, 0.05
_MAX_LEVELS = 200

_WHOLE = (lambda y: (y >= 0) & (y == library(y).floor(y))), "be a whole number from 0"


class _Link(NamedTuple):
    """A symmetric law for the noise. `width` is its scale beside the logistic law's."""

    logcdf: Callable[[Array], Array]
    log_between: Callable[[Array, Array], Array]
    noise: Callable[[Array], Array]
    width: float


def _logistic_between(lower: Array, upper: Array) -> Array:
    return special.log_sigmoid(upper) + special.log_sigmoid(-lower) + special.log1mexp(lower - upper)


def _logistic_noise(key: Array) -> Array:
    u = uniform(key, ())
    return jnp.log(u / (1 - u))


_LINKS = {
    "logit": _Link(special.log_sigmoid, _logistic_between, _logistic_noise, 1.0),
    "probit": _Link(special.log_ndtr, special.log_ndtr_between, jax.random.normal, 0.6),
}


class Logistic(ReadyModel):
    def notes(self, fit: Any) -> list[str]:
        p, n = int(fit.inputs.task.free_count), float(fit.n)
        if p < _MANY_COEFFICIENTS or p < _CROWDED * n:
            return []
        return [
            f"Warning: p/n = {p / n:.3g} with p = {p}. From p = {_MANY_COEFFICIENTS} and p/n = {_CROWDED}, logistic "
            "estimates are biased away from 0, and these errors and p-values are too small. Use "
            "ap.highdim.corrected_logistic(fit)."
        ]


def _binary(name: str, link: _Link, y: Any, x: Any, offset: Any, kind: type[ReadyModel]) -> ReadyModel:
    family = Family(
        lambda y, eta: link.logcdf((2 * y - 1) * eta),
        lambda key, eta: (link.noise(key) < eta).astype(float),
        finite([0, 1]),
        rule=one_of(y, (0, 1))[1:],
    )

    def start(_: Any, offset: Any, x: Any) -> dict[str, Any]:
        return {"beta": np.zeros(x.shape[1]) if offset is None else least_squares(-offset, x)}

    parameters = lambda theta, row: (predictor(theta["beta"], row, x, offset),)
    return family.model(name, parameters, y, Start(start, (y, offset), (x,)), kind=kind)


def logistic(y: ColumnName = "y", x: ColumnName = "x", *, offset: ColumnName | None = None) -> ReadyModel:
    """P(y = 1) = 1/(1 + exp(−xᵀ`beta` − offset)), for y coded 0 or 1.

    The summary warns if there are at least 10 coefficients and at most 20 rows for each. Sur and Candès (2019),
    *A modern maximum-likelihood theory for high-dimensional logistic regression*.

    Args:
        y: The column of the response.
        x: The column of covariates, a vector in each row. It has an intercept only if you give it one.
        offset: A column to add to xᵀ`beta`.

    Returns:
        A model with the parameter `beta`.

    Examples:
        >>> import asympt as ap
        >>> model = ap.models.logistic()
        >>> data = {"y": [0, 1, 1, 1], "x": [1, 1, 1, 1]}
        >>> fit = ap.fit(model, data, model.start)
        >>> [round(float(b), 3) for b in fit.params["beta"]]  # log 3
        [1.099]
    """
    return _binary("Logistic", _LINKS["logit"], y, x, offset, Logistic)


def probit(y: ColumnName = "y", x: ColumnName = "x", *, offset: ColumnName | None = None) -> ReadyModel:
    """P(y = 1) = Φ(xᵀ`beta` + offset), for y coded 0 or 1.

    Args:
        y: The column of the response.
        x: The column of covariates, a vector in each row. It has an intercept only if you give it one.
        offset: A column to add to xᵀ`beta`.

    Returns:
        A model with the parameter `beta`.

    Examples:
        >>> import asympt as ap
        >>> model = ap.models.probit()
        >>> data = {"y": [0, 1, 1, 1], "x": [1, 1, 1, 1]}
        >>> fit = ap.fit(model, data, model.start)
        >>> [round(float(b), 3) for b in fit.params["beta"]]  # Φ⁻¹(¾)
        [0.674]
    """
    return _binary("Probit", _LINKS["probit"], y, x, offset, ReadyModel)


def _on_counts(logpdf: Any, draw: Any, tails: Callable[..., tuple[Array, Array]]) -> Family:
    """`tails` gives log P(Y < k) and log P(Y ≥ k) for a whole k ≥ 1."""

    def tail(side: int, below: float) -> Callable[..., Array]:
        return lambda y, *rest: jnp.where(y < 0, below, tails(jnp.maximum(jnp.floor(y), 0) + 1, *rest)[side])

    return Family(logpdf, draw, counts, tail(0, -np.inf), tail(1, 0.0), _WHOLE)


_POISSON = _on_counts(
    lambda y, eta: y * eta - jnp.exp(eta) - lax.lgamma(y + 1.0),
    lambda key, eta: random.poisson(key, jnp.exp(eta)),
    lambda k, eta: (special.log_gammaincc(k, jnp.exp(eta)), special.log_gammainc(k, jnp.exp(eta))),
)


def _negative_binomial_logpdf(y: Array, eta: Array, alpha: Array) -> Array:
    mean = jnp.exp(eta)
    powers = y * eta - (1 + alpha * y) * mean * special.log1prel(alpha * mean)
    return special.log_rising_product(y, alpha) + powers - lax.lgamma(y + 1.0)


def _negative_binomial_draw(key: Array, eta: Array, alpha: Array) -> Array:
    first, second = jax.random.split(key)
    frailty = alpha * random.gamma(first, 1 / jnp.where(alpha == 0, 1.0, alpha))
    return random.poisson(second, jnp.exp(eta) * jnp.where(alpha == 0, 1.0, frailty))


def _negative_binomial_tails(k: Array, eta: Array, alpha: Array) -> tuple[Array, Array]:
    return negative_binomial_tails(*floats(k, jnp.exp(eta), alpha, _negative_binomial_logpdf(k, eta, alpha)))


_NEGATIVE_BINOMIAL = _on_counts(_negative_binomial_logpdf, _negative_binomial_draw, _negative_binomial_tails)


def _count_start(y: Any, offset: Any, x: Any) -> tuple[Any, Any]:
    """One scoring step from means halfway between the counts and their average, and the means that it gives."""
    xp, offset = library(y, offset, x), 0.0 if offset is None else offset
    guess = (y + y.mean()) / 2 + 0.01
    beta = least_squares(xp.log(guess) - offset + y / guess - 1, x, guess)
    return beta, xp.exp(x @ beta + offset)


def poisson(y: ColumnName = "y", x: ColumnName = "x", *, offset: ColumnName | None = None) -> ReadyModel:
    """Counts with the mean exp(xᵀ`beta` + offset). For an exposure, the offset column holds its log.

    Args:
        y: The column of the response.
        x: The column of covariates, a vector in each row. It has an intercept only if you give it one.
        offset: A column to add to xᵀ`beta`.

    Returns:
        A model with the parameter `beta`.

    Examples:
        >>> import asympt as ap
        >>> model = ap.models.poisson()
        >>> data = {"y": [1, 3, 5, 7], "x": [[1, 0], [1, 0], [1, 1], [1, 1]]}
        >>> fit = ap.fit(model, data, model.start)
        >>> [round(float(b), 3) for b in fit.params["beta"]]  # log 2 and log 3
        [0.693, 1.099]
    """
    start = Start(lambda *columns: {"beta": _count_start(*columns)[0]}, (y, offset), (x,))
    return _POISSON.model("Poisson", lambda theta, row: (predictor(theta["beta"], row, x, offset),), y, start)


def _negative_binomial_start(y: Any, offset: Any, x: Any) -> dict[str, Any]:
    beta, mean = _count_start(y, offset, x)
    excess = ((y - mean) ** 2 - mean).sum() / (mean**2).sum()
    return {"beta": beta, "alpha": library(excess).maximum(excess, 0.1 / (1 + mean.mean()))}


def negative_binomial(y: ColumnName = "y", x: ColumnName = "x", *, offset: ColumnName | None = None) -> ReadyModel:
    """Counts with the mean μ = exp(xᵀ`beta` + offset) and the variance μ + `alpha`·μ². R's θ is 1/`alpha`.

    Counts that are not overdispersed give `alpha` = 0, the Poisson fit, flagged as on the boundary.

    Args:
        y: The column of the response.
        x: The column of covariates, a vector in each row. It has an intercept only if you give it one.
        offset: A column to add to xᵀ`beta`.

    Returns:
        A model with the parameters `beta` and `alpha`.

    Examples:
        >>> import asympt as ap
        >>> model = ap.models.negative_binomial()
        >>> data = {"y": [0, 1, 2, 9], "x": [1, 1, 1, 1]}
        >>> fit = ap.fit(model, data, model.start)
        >>> [round(float(b), 3) for b in fit.params["beta"]]  # log 3
        [1.099]
    """
    return _NEGATIVE_BINOMIAL.model(
        "Negative binomial",
        lambda theta, row: (predictor(theta["beta"], row, x, offset), theta["alpha"]),
        y,
        Start(_negative_binomial_start, (y, offset), (x,)),
        constraints={"alpha": positive},
    )


def _level_values(levels: int | Sequence[float]) -> tuple[float, ...]:
    values: Any = range(levels) if isinstance(levels, int | np.integer) else levels
    if not hasattr(values, "__len__") or not 2 <= len(values) <= _MAX_LEVELS or isinstance(next(iter(values)), str):
        raise ValueError(f"`levels` must be a count from 2 to {_MAX_LEVELS}, or that many numbers, not {levels!r}.")
    return tuple(finite(values).values.tolist())


def _pick(y: Array, values: Sequence[float], options: Any) -> Array:
    """The option that goes with y's value, or 0 if y is not among `values`."""
    return jnp.sum(jnp.where(y == np.array(values), options, 0.0))


def _require_length(array: Array, length: int, name: str) -> None:
    if jnp.shape(array)[-1] != length:
        raise ValueError(f"{name} must have {length} entries on its last axis, one less than there are levels")


def ordinal(
    levels: int | Sequence[float], y: ColumnName = "y", x: ColumnName = "x", *, link: str = "logit"
) -> ReadyModel:
    """P(y ≤ level k) = F(`cuts`ₖ − xᵀ`beta`), where F is the logistic or, for `link="probit"`, the normal cdf.

    McCullagh (1980), *Regression models for ordinal data*.

    Args:
        levels: The values of y from lowest to highest, or K for 0, …, K − 1.
        y: The column of the response.
        x: The column of covariates. The cuts stand in for an intercept, so it must have none.
        link: "logit" or "probit".

    Returns:
        A model with the parameters `beta` and `cuts`.

    Examples:
        >>> import asympt as ap
        >>> model = ap.models.ordinal(3)
        >>> data = {"y": [0, 1, 2, 0, 1, 2], "x": [0, 0, 0, 1, 1, 1]}
        >>> fit = ap.fit(model, data, model.start)
        >>> [round(float(b), 3) for b in fit.params["cuts"]]  # the logits of ⅓ and ⅔
        [-0.693, 0.693]
    """
    if link not in _LINKS:
        raise ValueError(not_found(link, _LINKS, "link"))
    values, law = _level_values(levels), _LINKS[link]

    def logpdf(y: Array, eta: Array, cuts: Array) -> Array:
        _require_length(cuts, len(values) - 1, "cuts")
        lower, upper = _pick(y, values[1:], cuts) - eta, _pick(y, values[:-1], cuts) - eta
        bottom, end = y == values[0], (y == values[0]) | (y == values[-1])
        between = law.log_between(jnp.where(end, -1.0, lower), jnp.where(end, 1.0, upper))
        return jnp.where(end, law.logcdf(jnp.where(bottom, upper, -lower)), between)

    def draw(key: Array, eta: Array, cuts: Array) -> Array:
        return jnp.array(values)[jnp.sum(eta + law.noise(key) > cuts)]

    def start(y: Any, x: Any) -> dict[str, Any]:
        below = ((y[:, None] == np.array([values])).sum(0) + 0.5).cumsum()
        return {"beta": np.zeros(x.shape[1]), "cuts": law.width * library(y).log(below[:-1] / (below[-1] - below[:-1]))}

    return Family(logpdf, draw, finite(values), rule=one_of(y, values)[1:]).model(
        f"Ordinal {link}",
        lambda theta, row: (predictor(theta["beta"], row, x), theta["cuts"]),
        y,
        Start(start, (y,), (x,)),
        constraints={"cuts": ordered},
        intercept=False,
    )


def multinomial(levels: int | Sequence[float], y: ColumnName = "y", x: ColumnName = "x") -> ReadyModel:
    """P(y = level k + 1) / P(y = level 0) = exp(xᵀ`beta`[:, k]), so the first level is the reference.

    McFadden (1974), *Conditional logit analysis of qualitative choice behavior*.

    Args:
        levels: The values of y, or K for 0, …, K − 1.
        y: The column of the response.
        x: The column of covariates, a vector in each row. It has an intercept only if you give it one.

    Returns:
        A model whose parameter `beta` is a matrix, with a column for each level but the first.

    Examples:
        >>> import asympt as ap
        >>> model = ap.models.multinomial(3)
        >>> data = {"y": [0, 1, 1, 2, 2, 2], "x": [1, 1, 1, 1, 1, 1]}
        >>> fit = ap.fit(model, data, model.start)
        >>> [round(float(b), 3) for b in fit.params["beta"][0]]  # log 2 and log 3
        [0.693, 1.099]
    """
    values = _level_values(levels)

    def utilities(theta: Params, row: Row) -> tuple[Array]:
        _require_length(theta["beta"], len(values) - 1, "beta")
        return (jnp.concatenate([jnp.zeros(1), predictor(theta["beta"], row, x)]),)

    def draw(key: Array, eta: Array) -> Array:
        below = jnp.cumsum(jnp.exp(eta - jnp.max(eta)))
        return jnp.array(values)[jnp.sum(uniform(key, ()) * below[-1] > below[:-1])]

    logpdf = lambda y, eta: _pick(y, values, eta) - log_mix(1.0, eta)
    start = Start(lambda _, x: {"beta": np.zeros((x.shape[1], len(values) - 1))}, (y,), (x,))
    return Family(logpdf, draw, finite(values), rule=one_of(y, values)[1:]).model(
        "Multinomial logit", utilities, y, start
    )
