"""The tail areas of any model's response: its own formulas, or else sums over its support."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._inputs.aliases import Params, Row
from .._inputs.domains import Counts, Finite, Interval
from .._integration.axis import locate
from .._jaxprs.markers import held_constant
from .._laws.aliases import Support
from .._laws.model import Model
from ..special import log1mexp
from ._ready import RowFunction, cell, with_cell

# Two tails that miss a total of 1 by more than this are NaN.
_TOLERANCE = 1e-8
_COUNTS_EACH_WAY = 1024
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(10)
# Panels' edges on the axis, about its centre and about the limit, beside which a far tail has its mass.
_ABOUT_CENTRE = np.r_[np.arange(0.5, 4.5, 0.5), 5, 6, 8, 11, 16, 24, 36, 54, 80, 120]
_ABOUT_LIMIT = 2.5 ** np.arange(-7.0, 2.0)

LogDensity = Callable[[Array], Array]


def _log_sum(logf: LogDensity, frozen: LogDensity, x: Array, log_weights: Array, chosen: Array) -> Array:
    """log Σ weights·f(x) over the chosen points. `frozen` is `logf` without derivatives."""

    def choose() -> tuple[Array, Array, Array]:
        terms = jax.vmap(frozen)(x) + log_weights
        terms = jnp.where(jnp.isfinite(terms), terms, -np.inf)
        top = jnp.max(jnp.where(chosen, terms, -np.inf))
        # A point that does not matter may have NaN derivatives, so it is moved to the heaviest.
        matters = chosen & (terms > top - 45)
        return top, matters, jnp.where(matters, x, x[jnp.argmax(terms)])

    top, matters, points = held_constant(choose)
    logs = jax.vmap(logf)(points) + log_weights
    total = jnp.sum(jnp.where(matters, jnp.exp(jnp.where(matters, logs - top, 0.0)), 0.0))
    return top + jnp.log(jnp.where(jnp.any(matters), total, 1.0))


def _points(support: Support, frozen: LogDensity, limit: Array) -> tuple[Array, Array]:
    """Points and log-weights that integrate a density to either side of `limit`."""
    if isinstance(support, Counts):
        x = jnp.maximum(jnp.floor(limit) - _COUNTS_EACH_WAY, 0) + np.arange(2.0 * _COUNTS_EACH_WAY)
        return x, jnp.zeros_like(x)
    axis = locate(frozen, jnp.asarray(support.lower, float), jnp.asarray(support.upper, float), limit[None])
    at = jnp.clip(axis.position(limit), -_ABOUT_CENTRE[-1], _ABOUT_CENTRE[-1])
    around = lambda steps: np.r_[-steps, 0, steps]
    edges = jnp.sort(jnp.concatenate([around(_ABOUT_CENTRE), at + around(_ABOUT_LIMIT)]))
    half = jnp.diff(edges)[:, None] / 2
    x, slope = axis.point((edges[:-1, None] + half * (1 + _NODES[None, :])).ravel())
    inside = (x > support.lower) & (x < support.upper)
    return x, jnp.where(inside, jnp.log(slope * (half * _WEIGHTS[None, :]).ravel()), -np.inf)


def _summed_tail(model: Model, side: int, theta: Params, row: Row) -> Array:
    """The lower tail for `side` 0 and the upper for 1. Both are summed, so that their total can be checked."""

    def density(theta: Params, row: Row) -> LogDensity:
        return lambda y: model.logpdf(theta, with_cell(row, model.response, y))

    limit = lax.stop_gradient(jnp.asarray(cell(row, model.response), float))
    logf, frozen = density(theta, row), density(*lax.stop_gradient((theta, row)))
    if isinstance(model.support, Finite):
        masses = jnp.exp(jax.vmap(logf)(jnp.asarray(model.support.values)))
        left = model.support.values <= limit
        below, above = (jnp.log(jnp.sum(jnp.where(part, masses, 0.0))) for part in (left, ~left))
    else:
        x, log_weights = held_constant(lambda: _points(model.support, frozen, limit))
        below, above = (_log_sum(logf, frozen, x, log_weights, part) for part in (x <= limit, x > limit))
    spoiler = held_constant(lambda: jnp.where(jnp.abs(jnp.exp(below) + jnp.exp(above) - 1) <= _TOLERANCE, 0.0, np.nan))
    return (below, above)[side] + spoiler


def tails_of(model: Model, logcdf: RowFunction | None, logsf: RowFunction | None) -> tuple[RowFunction, RowFunction]:
    """log P(Y ≤ y) and log P(Y > y) as functions of θ and a row: those given, the model's own, or numerical ones."""
    if logcdf is None and logsf is None:
        logcdf, logsf = getattr(model, "logcdf", None), getattr(model, "logsf", None)
    if (known := logcdf or logsf) is not None:
        complement = lambda theta, row: log1mexp(known(theta, row))
        return logcdf or complement, logsf or complement
    if not isinstance(model.support, Interval | Counts | Finite):
        raise ValueError(
            "Censoring and truncation need the model's tail areas. Pass `logcdf` or `logsf`, or give the model a "
            "fixed `support`: an interval, ap.counts or ap.finite(values)."
        )
    return functools.partial(_summed_tail, model, 0), functools.partial(_summed_tail, model, 1)
