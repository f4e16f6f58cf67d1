"""Continuous laws. Each takes plain numbers, or the column `y`; with `x`, it is a regression on that vector."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .. import random, special
from .._functions.gamma_ratios import LOG_ROOT_TWO_PI, log_gamma_kernel
from .._functions.rejection import uniform
from .._inputs.aliases import ColumnName, Params, Row
from .._inputs.domains import interval, positive, real
from ._ready import Family, ReadyModel, Start, predictor, require_positive
from ._rough import fitted, least_deviations, least_squares, library, or_else, root_mean_square, spread

_ABOVE_ZERO = (lambda y: y > 0), "be positive"


def _response(y: Any, x: Any) -> Any:
    return "y" if y is None and x is not None else y


def _location(theta: Params, row: Row, x: Any) -> Array:
    return theta["mu"] if x is None else predictor(theta["beta"], row, x)


def _named_location(value: Any, x: Any) -> dict[str, Any]:
    return {"mu" if x is None else "beta": value}


def _symmetric(logpdf: Callable[..., Array], logcdf: Callable[..., Array], draw: Callable[..., Array]) -> Family:
    """The location-scale family of a law that is symmetric about 0."""
    return Family(
        lambda y, mu, sigma, *shape: logpdf((y - mu) / sigma, *shape) - jnp.log(sigma),
        lambda key, mu, sigma, *shape: mu + sigma * draw(key, *shape),
        real,
        lambda y, mu, sigma, *shape: logcdf((y - mu) / sigma, *shape),
        lambda y, mu, sigma, *shape: logcdf((mu - y) / sigma, *shape),
    )


def _laplace_logcdf(z: Array) -> Array:
    return jnp.where(z < 0, z - math.log(2), jnp.log1p(-0.5 * jnp.exp(jnp.where(z < 0, 0.0, -z))))


def _laplace_draw(key: Array) -> Array:
    u = uniform(key, ()) - 0.5
    return -jnp.sign(u) * jnp.log1p(-2 * jnp.abs(u))


NORMAL = _symmetric(lambda z: -0.5 * z * z - LOG_ROOT_TWO_PI, special.log_ndtr, jax.random.normal)
_LAPLACE = _symmetric(lambda z: -jnp.abs(z) - math.log(2), _laplace_logcdf, _laplace_draw)
_CAUCHY = _symmetric(
    lambda z: -jnp.log1p(z * z) - math.log(math.pi),
    lambda z: jnp.log(jnp.arctan2(1.0, -z) / math.pi),
    lambda key: jnp.tan(math.pi * (uniform(key, ()) - 0.5)),
)
_STUDENT = _symmetric(special.t_logpdf, special.t_logcdf, random.t)


def _location_scale(name: str, family: Family, y: Any, x: Any, start: Callable[..., Any], *shape: Any) -> ReadyModel:
    y = _response(y, x)
    return family.model(
        name,
        lambda theta, row: (_location(theta, row, x), theta["sigma"], *shape),
        y,
        Start(start, (y,), (x,)),
        constraints={"sigma": positive},
    )


def _moment_start(y: Any, x: Any) -> dict[str, Any]:
    centre = least_squares(y, x)
    return {**_named_location(centre, x), "sigma": root_mean_square(y - fitted(centre, x))}


def _median_start(y: Any, x: Any) -> dict[str, Any]:
    centre = least_deviations(y, x)
    return {**_named_location(centre, x), "sigma": 0.75 * spread(y - fitted(centre, x))}


def normal(y: ColumnName | None = None, x: ColumnName | None = None) -> ReadyModel:
    """N(`mu`, `sigma`²). With `x`, the mean is xᵀ`beta`.

    Args:
        y: The column of the response. By default the data are one array, or with `x` the column is "y".
        x: The column of covariates, for a regression.

    Returns:
        A model with the parameters `mu` or `beta`, and `sigma`.

    Examples:
        >>> import asympt as ap
        >>> model = ap.models.normal()
        >>> fit = ap.fit(model, [1.0, 2.0, 3.0, 6.0], model.start)
        >>> round(float(fit.params["mu"]), 3)
        3.0
    """
    return _location_scale("Normal", NORMAL, y, x, _moment_start)


def linear(y: ColumnName = "y", x: ColumnName = "x") -> ReadyModel:
    """y ~ N(xᵀ`beta`, `sigma`²). As the maximum likelihood estimate, σ̂² is RSS/n.

    Args:
        y: The column of the response.
        x: The column of covariates, a vector in each row. It has an intercept only if you give it one.

    Returns:
        A model with the parameters `beta` and `sigma`.

    Examples:
        >>> import asympt as ap
        >>> model = ap.models.linear()
        >>> data = {"y": [1.0, 3.0, 4.0, 6.0], "x": [[1, 0], [1, 0], [1, 1], [1, 1]]}
        >>> fit = ap.fit(model, data, model.start)
        >>> [round(float(b), 3) for b in fit.params["beta"]]
        [2.0, 3.0]
    """
    return normal(y, x)


def laplace(y: ColumnName | None = None, x: ColumnName | None = None) -> ReadyModel:
    """The density exp(−|y − `mu`|/`sigma`)/(2·`sigma`). With `x`, the location is xᵀ`beta`.

    Args:
        y: The column of the response. By default the data are one array, or with `x` the column is "y".
        x: The column of covariates, for a regression.

    Returns:
        A model with the parameters `mu` or `beta`, and `sigma`.

    Examples:
        >>> import asympt as ap
        >>> model = ap.models.laplace()
        >>> fit = ap.fit(model, [1.0, 2.0, 3.0, 6.0, 20.0], model.start)
        >>> round(float(fit.params["mu"]), 3)  # the median
        3.0
    """
    return _location_scale("Laplace", _LAPLACE, y, x, _median_start)


def cauchy(y: ColumnName | None = None, x: ColumnName | None = None) -> ReadyModel:
    """The density 1/(π·`sigma`·(1 + z²)), z = (y − `mu`)/`sigma`. With `x`, the location is xᵀ`beta`.

    Args:
        y: The column of the response. By default the data are one array, or with `x` the column is "y".
        x: The column of covariates, for a regression.

    Returns:
        A model with the parameters `mu` or `beta`, and `sigma`.

    Examples:
        >>> import asympt as ap
        >>> model = ap.models.cauchy()
        >>> fit = ap.fit(model, [1.0, 2.0, 4.0, 5.0], model.start)
        >>> round(float(fit.params["mu"]), 3)
        3.0
    """
    return _location_scale("Cauchy", _CAUCHY, y, x, _median_start)


def student_t(y: ColumnName | None = None, x: ColumnName | None = None, *, df: float | None = None) -> ReadyModel:
    """(y − `mu`)/`sigma` is Student's t. `df` is a parameter unless given. With `x`, the location is xᵀ`beta`.

    Args:
        y: The column of the response. By default the data are one array, or with `x` the column is "y".
        x: The column of covariates, for a regression.
        df: The degrees of freedom, if they are known.

    Returns:
        A model with the parameters `mu` or `beta`, `sigma`, and `df` unless it is given.

    Examples:
        >>> import asympt as ap
        >>> model = ap.models.student_t(df=4)
        >>> fit = ap.fit(model, [1.0, 2.0, 4.0, 5.0], model.start)
        >>> round(float(fit.params["mu"]), 3)
        3.0
    """
    if df is not None:
        require_positive(df, "df")
        return _location_scale("Student's t", _STUDENT, y, x, _median_start, df)
    y = _response(y, x)
    return _STUDENT.model(
        "Student's t",
        lambda theta, row: (_location(theta, row, x), theta["sigma"], theta["df"]),
        y,
        Start(lambda y, x: {**_median_start(y, x), "df": 4.0}, (y,), (x,)),
        constraints={"sigma": positive, "df": positive},
    )


def _on_positive(logpdf: Any, draw: Any, logcdf: Any, logsf: Any) -> Family:
    """A family on (0, ∞), whose functions need only be right there. An entry time of 0 reads them at the end."""

    def extended(function: Callable[..., Array], below: float) -> Callable[..., Array]:
        return lambda y, *rest: jnp.where(y > 0, function(jnp.where(y > 0, y, 1.0), *rest), below)

    return Family(logpdf, draw, positive, extended(logcdf, -np.inf), extended(logsf, 0.0), _ABOVE_ZERO)


def _gamma_logpdf(y: Array, shape: Array, log_mean: Array) -> Array:
    # In this form the large terms of a large shape cancel before they are rounded.
    log_ratio = jnp.log(y) - log_mean
    return log_gamma_kernel(shape, shape) + shape * (log_ratio + 1 - y * jnp.exp(-log_mean)) - jnp.log(y)


_GAMMA = _on_positive(
    _gamma_logpdf,
    lambda key, shape, log_mean: random.gamma(key, shape) * jnp.exp(log_mean) / shape,
    lambda y, shape, log_mean: special.log_gammainc(shape, y * shape * jnp.exp(-log_mean)),
    lambda y, shape, log_mean: special.log_gammaincc(shape, y * shape * jnp.exp(-log_mean)),
)


def _gamma_start(y: Any, x: Any) -> dict[str, Any]:
    xp = library(y, x)
    logs = xp.log(y)
    gap = or_else(xp.log(xp.exp(logs - fitted(least_squares(logs, x), x)).mean()))
    # An approximate root of log a − ψ(a) = gap. Minka (2002), *Estimating a gamma distribution*.
    shape = (3 - gap + xp.sqrt((gap - 3) ** 2 + 24 * gap)) / (12 * gap)
    return {"shape": shape, **({"rate": shape / y.mean()} if x is None else {"beta": least_squares(logs + gap, x)})}


def gamma(y: ColumnName | None = None, x: ColumnName | None = None) -> ReadyModel:
    """The density ∝ y^(`shape` − 1)·exp(−`rate`·y). With `x`, the mean is exp(xᵀ`beta`), and there is no `rate`.

    Args:
        y: The column of the response. By default the data are one array, or with `x` the column is "y".
        x: The column of covariates, for a regression.

    Returns:
        A model with the parameters `shape`, and `rate` or `beta`.

    Examples:
        >>> import asympt as ap
        >>> model = ap.models.gamma()
        >>> fit = ap.fit(model, [1.0, 2.0, 3.0, 6.0], model.start)
        >>> round(float(fit.params["shape"] / fit.params["rate"]), 3)  # the mean
        3.0
    """

    def parameters(theta: Params, row: Row) -> tuple[Array, Array]:
        shape = theta["shape"]
        return shape, jnp.log(shape) - jnp.log(theta["rate"]) if x is None else predictor(theta["beta"], row, x)

    y, names = _response(y, x), ["shape", "rate"] if x is None else ["shape"]
    return _GAMMA.model(
        "Gamma", parameters, y, Start(_gamma_start, (y,), (x,)), constraints=dict.fromkeys(names, positive)
    )


def _log_cumulative_hazard(y: Array, shape: Array, log_scale: Array) -> Array:
    return shape * (jnp.log(y) - log_scale)


def _weibull_logpdf(y: Array, shape: Array, log_scale: Array) -> Array:
    z = _log_cumulative_hazard(y, shape, log_scale)
    return jnp.log(shape) - jnp.log(y) + z - jnp.exp(z)


_WEIBULL = _on_positive(
    _weibull_logpdf,
    lambda key, shape, log_scale: jnp.exp(log_scale + jnp.log(-jnp.log(uniform(key, ()))) / shape),
    lambda *args: special.log1mexp(-jnp.exp(_log_cumulative_hazard(*args))),
    lambda *args: -jnp.exp(_log_cumulative_hazard(*args)),
)


def _weibull_start(y: Any, x: Any) -> dict[str, Any]:
    xp = library(y, x)
    logs = xp.log(y)
    residuals = logs - fitted(least_squares(logs, x), x)
    width = xp.maximum(root_mean_square(residuals) * math.sqrt(6) / math.pi, residuals.max() / 10)
    centre = least_squares(logs + np.euler_gamma * width, x)
    return {"shape": 1 / width, **({"scale": xp.exp(centre)} if x is None else {"beta": centre})}


def weibull(y: ColumnName | None = None, x: ColumnName | None = None) -> ReadyModel:
    """P(Y > y) = exp(−(y/`scale`)^`shape`). With `x` the scale is exp(xᵀ`beta`): accelerated failure times.

    Args:
        y: The column of the response. By default the data are one array, or with `x` the column is "y".
        x: The column of covariates, for a regression.

    Returns:
        A model with the parameters `shape`, and `scale` or `beta`.

    Examples:
        >>> import numpy as np, asympt as ap
        >>> model = ap.models.weibull()
        >>> data = 2 * np.random.default_rng(0).weibull(3.0, 5000)
        >>> fit = ap.fit(model, data, model.start)
        >>> round(float(fit.params["scale"]), 1)
        2.0
    """

    def parameters(theta: Params, row: Row) -> tuple[Array, Array]:
        return theta["shape"], jnp.log(theta["scale"]) if x is None else predictor(theta["beta"], row, x)

    y, names = _response(y, x), ["shape", "scale"] if x is None else ["shape"]
    return _WEIBULL.model(
        "Weibull", parameters, y, Start(_weibull_start, (y,), (x,)), constraints=dict.fromkeys(names, positive)
    )


_BETA = Family(
    lambda y, a, b: (a - 1) * jnp.log(y) + (b - 1) * jnp.log1p(-y) - special.betaln(a, b),
    random.beta,
    interval(0.0, 1.0),
    lambda y, a, b: special.log_betainc(a, b, jnp.clip(y, 0, 1)),
    lambda y, a, b: special.log_betaincc(a, b, jnp.clip(y, 0, 1)),
    (lambda y: (y > 0) & (y < 1), "lie strictly between 0 and 1"),
)


def _beta_start(y: Any) -> dict[str, Any]:
    mean = y.mean()
    total = or_else((y * (1 - y)).mean() / or_else(y.var()))
    return {"a": mean * total, "b": (1 - mean) * total}


def beta(y: ColumnName | None = None) -> ReadyModel:
    """The density ∝ y^(`a` − 1)·(1 − y)^(`b` − 1) on (0, 1).

    Args:
        y: The column of the response. By default the data are one array.

    Returns:
        A model with the parameters `a` and `b`.

    Examples:
        >>> import numpy as np, asympt as ap
        >>> model = ap.models.beta()
        >>> data = np.random.default_rng(0).beta(2.0, 3.0, 5000)
        >>> fit = ap.fit(model, data, model.start)
        >>> fit.flat.round().tolist()
        [2.0, 3.0]
    """
    constraints = {"a": positive, "b": positive}
    return _BETA.model(
        "Beta", lambda theta, _: (theta["a"], theta["b"]), y, Start(_beta_start, (y,)), constraints=constraints
    )


def _as_gumbel(y: Array, mu: Array, sigma: Array, xi: Array) -> tuple[Array, Array]:
    """Whether y is in the support, and there log(1 + ξz)/ξ, which has the standard Gumbel law."""
    z = (y - mu) / sigma
    inside = xi * z > -1
    z = jnp.where(inside, z, 0.0)
    return inside, z * special.log1prel(xi * z)


def _gev_logpdf(y: Array, mu: Array, sigma: Array, xi: Array) -> Array:
    inside, g = _as_gumbel(y, mu, sigma, xi)
    return jnp.where(inside, -jnp.log(sigma) - (1 + xi) * g - jnp.exp(-g), -np.inf)


def _gev_logcdf(y: Array, mu: Array, sigma: Array, xi: Array) -> Array:
    inside, g = _as_gumbel(y, mu, sigma, xi)
    return jnp.where(inside, -jnp.exp(-g), jnp.where(xi > 0, -np.inf, 0.0))


def _gev_logsf(y: Array, mu: Array, sigma: Array, xi: Array) -> Array:
    inside, g = _as_gumbel(y, mu, sigma, xi)
    return jnp.where(inside, special.log1mexp(-jnp.exp(-g)), jnp.where(xi > 0, 0.0, -np.inf))


def _gev_draw(key: Array, mu: Array, sigma: Array, xi: Array) -> Array:
    g = -jnp.log(-jnp.log(uniform(key, ())))
    return mu + sigma * g * special.exprel(xi * g)


def _gev_support(mu: Array, sigma: Array, xi: Array) -> Any:
    end = mu - sigma / jnp.where(xi == 0, 1.0, xi)
    return interval(jnp.where(xi > 0, end, -np.inf), jnp.where(xi < 0, end, np.inf))


_GEV = Family(_gev_logpdf, _gev_draw, _gev_support, _gev_logcdf, _gev_logsf)


def _gev_start(y: Any, x: Any) -> dict[str, Any]:
    # A Gumbel law, under which every value is possible, and wide enough that none is absurd.
    residuals = y - fitted(least_deviations(y, x), x)
    sigma = library(residuals).maximum(0.9 * spread(residuals), -residuals.min() / 3)
    centre = least_squares(y - residuals + math.log(math.log(2)) * sigma, x)
    return {**_named_location(centre, x), "sigma": sigma, "xi": 0.0}


def gev(y: ColumnName | None = None, x: ColumnName | None = None) -> ReadyModel:
    """P(Y ≤ y) = exp(−(1 + ξz)^(−1/ξ)), z = (y − `mu`)/`sigma`. ξ = `xi` > 0 is the heavy tail, and 0 is Gumbel.

    With `x`, the location is xᵀ`beta`. Wald errors need ξ > −½: Smith (1985), *Maximum likelihood estimation
    in a class of nonregular cases*.

    Args:
        y: The column of the response. By default the data are one array, or with `x` the column is "y".
        x: The column of covariates, for a regression.

    Returns:
        A model with the parameters `mu` or `beta`, `sigma` and `xi`.

    Examples:
        >>> import numpy as np, asympt as ap
        >>> model = ap.models.gev()
        >>> data = np.random.default_rng(0).gumbel(2.0, 1.0, 5000)
        >>> fit = ap.fit(model, data, model.start)
        >>> round(float(fit.params["mu"]), 1)
        2.0
    """
    y = _response(y, x)
    return _GEV.model(
        "GEV",
        lambda theta, row: (_location(theta, row, x), theta["sigma"], theta["xi"]),
        y,
        Start(_gev_start, (y,), (x,)),
        constraints={"sigma": positive},
    )
