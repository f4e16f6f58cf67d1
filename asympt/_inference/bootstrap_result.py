"""The bootstrap's replicates, and the errors and intervals that they give."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtr, ndtri

from .._compiling.closure import Closure
from .._compiling.precision import EPS
from .._compiling.staging import is_traced, staged
from .._covariance.missed_slopes import missed_slopes
from .._covariance.spread import Spread, depends_on, root
from .._derivatives.parameter_function import as_transform
from .._fitting.estimate import WaldEstimate, concerning, slopes_of, status_of_derived, valid_parameters
from .._functions.tails import check_level
from .._inputs.layout import Layout, not_found, ravel
from .._reporting.report import Report
from .._solving.status import Status, estimate_is_valid, first_status

_METHODS = ("percentile", "basic", "bca", "studentised")
# Replicates that spread by less than this share of the terms that they are sums of differ only by rounding.
_ROUNDING = 100 * EPS


@staged
def _interval(result: "Bootstrap", level: Any, method: str | None) -> Array:
    draws, theta, tails = result.replicates, result.flat, jnp.stack([(1 - level) / 2, (1 + level) / 2])

    def quantiles(values: Array, shares: Array) -> Array:
        return jax.vmap(jnp.nanquantile, (1, 0))(values, jnp.broadcast_to(shares, (len(theta), 2)))

    if method == "studentised":
        ends = theta[:, None] - result.own_se[:, None] * quantiles(
            (draws - theta[None, :]) / result.replicate_se, tails[::-1]
        )
    elif method == "bca":
        below = (jnp.sum(draws < theta[None, :], 0) + jnp.sum(draws <= theta[None, :], 0)) / (2 * result.usable)
        bias, cubes = ndtri(below)[:, None], result.expected @ result.influences**3
        acceleration = (cubes / (6 * (result.expected @ result.influences**2) ** 1.5))[:, None]
        z = bias + ndtri(tails)[None, :]
        ends = quantiles(draws, ndtr(bias + z / jnp.maximum(1 - acceleration * z, 0.0)))
    else:
        ends = quantiles(draws, tails)
        # Replicates of an estimate at an end of the support all lie to one side of it, away from the truth.
        reflect = result.irregular if method is None else method == "basic"
        ends = jnp.where(reflect, 2 * theta[:, None] - ends[:, ::-1], ends)
    se = result.flat_se[:, None]
    return jnp.where(se == 0, theta[:, None], jnp.where(jnp.isnan(se), np.nan, ends))


def _deviations(theta: Array, replicates: Array) -> tuple[Array, Array]:
    """The replicates' bias, and a factor of their covariance. Failed rows are NaN, and batch axes may lead."""
    used = ~jnp.isnan(replicates[..., :1])
    count = jnp.sum(used, -2, keepdims=True)
    errors = jnp.where(used, replicates - theta[..., None, :], 0.0)
    bias = jnp.sum(errors, -2, keepdims=True) / count
    return bias[..., 0, :], jnp.swapaxes(jnp.where(used, errors - bias, 0.0) / jnp.sqrt(count - 1), -1, -2)


@staged
def summarise(theta: Array, replicates: Array | np.ndarray, status: Array, invalid: Array) -> dict[str, Any]:
    """The fields of a `Bootstrap` that follow from its replicates. The `invalid` parameters get no errors."""
    used = jnp.all(jnp.isfinite(replicates), 1)
    count, replicates = jnp.sum(used), jnp.where(used[:, None], replicates, np.nan)
    bias, factor = _deviations(theta, replicates)
    code = first_status(
        (~estimate_is_valid(status), status),
        ((2 * count < len(used)) | (count < 2), Status.FAILED),
        (status != Status.OK.value, status),
        (jnp.any(invalid), Status.BAD_VARIANCE),
    )
    se = jnp.where(valid_parameters(code, ~invalid), root(jnp.sum(factor**2, 1)), np.nan)
    return {"flat": theta, "replicates": replicates, "flat_se": se, "flat_bias": bias, "code": code, "usable": count}


@staged
def _transformed(result: "Bootstrap", g: Closure) -> "Bootstrap":
    def flat_g(theta: Array) -> Array:
        return jnp.asarray(ravel(g(theta), "g(theta)")[0])

    layout, replicates, none = ravel(g(result.flat), "g(theta)")[1], result.replicates, jnp.zeros(0)
    theta, values = flat_g(result.flat), jnp.where(jnp.isnan(replicates[:, :1]), np.nan, jax.vmap(flat_g)(replicates))
    slopes, missing = slopes_of(flat_g, result.flat), jnp.isnan(result.flat_se)
    if (missed := missed_slopes(flat_g, result.flat, result.spread)) is not None:
        slopes += jnp.nan_to_num(missed)
    size = jnp.abs(slopes) @ jnp.where(result.flat_se > 0, jnp.abs(result.flat) + result.flat_se, 0.0)
    invalid = depends_on(flat_g, result.flat, missing) | jnp.any((slopes != 0) & missing[None, :], 1)
    invalid |= jnp.linalg.norm(_deviations(theta, values)[1], axis=1) < _ROUNDING * size
    status = status_of_derived(result.code, jnp.where(invalid, np.nan, 0.0))
    return dataclasses.replace(
        result,
        layout=layout,
        shown_names=layout.names,
        influences=result.influences @ slopes.T,
        own_se=none,
        replicate_se=none,
        **summarise(theta, values, status, invalid),
    )


class Bootstrap(WaldEstimate):
    """`params` is the fit's estimate; `se`, `cov` and `bias` are those of the usable replicates.

    `replicates` is (reps, d), with NaN in the rows that `failed` counts. `ok` is false if the fit is not `ok` or
    most refits fail, and `se_ok` also if some error is NaN: that of a parameter on its bound, or of one whose noise
    the resamples cannot show.
    """

    layout: Layout = eqx.field(static=True)
    shown_names: tuple[str, ...] = eqx.field(static=True)
    kind: str = eqx.field(static=True)
    flat: Array
    flat_se: Array
    flat_bias: Array
    code: Array
    replicates: Array
    usable: Array
    irregular: Array
    # The errors that studentise the estimate and each replicate.
    own_se: Array
    replicate_se: Any
    # Each unit's influence on the estimate, and its mean multiplicity.
    influences: Array
    expected: Array
    df: None

    params = property(lambda self: self.layout.unravel(self.flat))
    se = property(lambda self: self.layout.unravel(self.flat_se))
    bias = property(lambda self: self.layout.unravel(self.flat_bias))
    ok = property(lambda self: estimate_is_valid(self.code))
    se_ok = property(lambda self: self.code == Status.OK.value)
    reps = property(lambda self: self.replicates.shape[-2])
    failed = property(lambda self: self.reps - self.usable)

    cov = property(lambda self: self.spread.matrix())

    @property
    def spread(self) -> Spread:
        return Spread(self.flat_se, _deviations(self.flat, self.replicates)[1])

    @property
    def message(self) -> str:
        if self.status != Status.BAD_VARIANCE:
            return super().message
        return (
            "The resamples cannot show the noise of some parameters, which rest on a single row or cluster, do not "
            "vary, or belong to terms that share their rows. A fit with the matching robust `cov` says which it is."
        ) + concerning(self.labels, np.flatnonzero(np.isnan(self.flat_se)))

    @property
    def labels(self) -> tuple[str, ...]:
        return self.shown_names

    def confint(self, level: float = 0.95, method: str | None = None) -> Array:
        """Intervals, (d, 2), by `method`: `"percentile"`, `"basic"`, `"bca"` or `"studentised"`.

        The default is the percentile interval, or the basic one for an estimate that is not regular. BCa (Efron,
        1987) takes its acceleration Σuᵢ³/(6(Σuᵢ²)^(3/2)) from the influences uᵢ of the rows, clusters or blocks.
        """
        check_level(level)
        method = None if method is None else method.lower().replace("ized", "ised")
        if method is not None and method not in _METHODS:
            raise ValueError(not_found(method, _METHODS, "method"))
        if self.flat.ndim > 1:
            return jax.vmap(lambda one: one.confint(level, method))(self)
        if method == "studentised" and not self.replicate_se.size:
            raise ValueError("A transform's replicates have no errors of their own. Use method='bca'.")
        return _interval(self, level if is_traced(level) else np.float64(level), method)

    def transform(self, g: Callable[[Any], Any]) -> "Bootstrap":  # type: ignore[override]
        """The bootstrap of g(θ̂), from g at each replicate."""
        if self.flat.ndim > 1:
            return jax.vmap(lambda one: one.transform(g))(self)
        return _transformed(self, as_transform(g, self.layout))

    def summary(self, level: float = 0.95, method: str | None = None) -> Report:
        """A table of estimates, biases, errors and intervals, as text that also shows as HTML."""
        columns, tail = self._columns(level), 50 * (1 - level)
        ends = np.asarray(self.confint(level, method)).T
        rows = zip(self.labels, columns["estimate"], np.asarray(self.flat_bias), columns["se"], *ends, strict=True)
        title = [f"Bootstrap ({self.kind}); {self.reps:,} replicates, {int(self.failed):,} failed"]
        notes = [f"Intervals: {method or ('basic' if self.irregular else 'percentile')}."]
        header = ["", "estimate", "bias", "se", f"{tail:g}%", f"{100 - tail:g}%"]
        return Report(title if self.se_ok else [*title, self.message], header, list(rows), notes)
