"""Mixtures of normal laws."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._functions.rejection import normal_from, uniform
from .._functions.stable import smooth
from .._inputs.aliases import ColumnName
from .._inputs.arguments import whole_number
from .._inputs.domains import positive, real, simplex
from ._continuous import NORMAL
from ._ready import Family, ReadyModel, Start
from ._rough import library, repeat, root_mean_square


@smooth
def log_mix(weights: Array | float, logs: Array) -> Array:
    """log Σ weights·exp(logs). The weights stay outside the exponent, so one of 0 has finite derivatives."""
    top = lax.stop_gradient(jnp.max(logs))
    return top + jnp.log(jnp.sum(weights * jnp.exp(logs - top)))


def _mixed(function: Any) -> Callable[..., Array]:
    return lambda y, weights, mu, sigma: log_mix(weights, function(y, mu, sigma))


def _mixture_draw(key: Array, weights: Array, mu: Array, sigma: Array) -> Array:
    choice, *pair = uniform(key, (3,))
    component = jnp.sum(choice > jnp.cumsum(jnp.asarray(weights))[:-1])
    return jnp.asarray(mu)[component] + jnp.asarray(sigma)[component] * normal_from(*pair)


_MIXTURE = Family(_mixed(NORMAL.logpdf), _mixture_draw, real, _mixed(NORMAL.logcdf), _mixed(NORMAL.logsf))


def _mixture_start(y: Any, components: int) -> dict[str, Any]:
    xp, width = library(y), root_mean_square(y - y.mean()) / components
    centres = xp.quantile(y, (np.arange(components) + 0.5) / components)

    def em_step(theta: dict[str, Any]) -> dict[str, Any]:
        weights, mu, sigma = (theta[name][:, None] for name in ("weights", "mu", "sigma"))
        logs = -0.5 * ((y[None, :] - mu) / sigma) ** 2
        shares = weights / sigma * xp.exp(logs - logs.max(0, keepdims=True))
        shares = shares / shares.sum(0, keepdims=True) + 1e-12
        counts = shares.sum(1)
        means = shares @ y / counts
        # One made-up observation of the usual width keeps a component from collapsing.
        squares = (shares * (y[None, :] - means[:, None]) ** 2).sum(1) + width**2
        return {"weights": counts / counts.sum(), "mu": means, "sigma": xp.sqrt(squares / (counts + 1))}

    ones = np.ones(components)
    return repeat(em_step, {"weights": ones / components, "mu": centres, "sigma": width * ones}, 10)


def normal_mixture(components: int = 2, y: ColumnName | None = None) -> ReadyModel:
    """The density Σₖ `weights`ₖ·N(y; `mu`ₖ, `sigma`ₖ²). The start takes a few EM steps from the quantiles.

    The likelihood is unbounded and has several local maxima. The fit is the one that its start leads to.

    Args:
        components: The number of components, at least 2.
        y: The column of the response. By default the data are one array.

    Returns:
        A model whose parameters `weights`, `mu` and `sigma` are vectors.

    Examples:
        >>> import asympt as ap
        >>> model = ap.models.normal_mixture(2)
        >>> fit = ap.fit(model, [0.0, 1.0, 2.0, 20.0, 21.0, 22.0], model.start)
        >>> [round(float(b), 3) for b in fit.params["mu"]]
        [1.0, 21.0]
    """
    components = whole_number(components, "components", 2)
    return _MIXTURE.model(
        "Normal mixture",
        lambda theta, _: (theta["weights"], theta["mu"], theta["sigma"]),
        y,
        Start(lambda y: _mixture_start(y, components), (y,)),
        constraints={"weights": simplex, "sigma": positive},
    )
