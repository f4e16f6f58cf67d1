"""Intervals that cover all the parameters at once."""

from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._compiling.record import Record
from .._compiling.staging import is_eager, is_traced, staged
from .._covariance.spread import among
from .._fitting.estimate import WaldEstimate
from .._functions.tails import check_level, critical_value
from .._numerics.iterations import bisect
from .._numerics.linalg import diagonal, unit_diagonal
from .bootstrap_result import Bootstrap
from .fitted import over_batches
from .references import chi2_tail, normal_points

_POINTS, _BINS = 2**14, 256
_MAX_SIZE = 2000


class Band(Record):
    """The estimate ± `critical` standard errors. `lower` and `upper` are shaped like its `params`."""

    lower: Any
    upper: Any
    critical: Array


@staged
def _normal_critical(cov: Array, df: Array | None, level: Any) -> Array:
    """The quantile of max|Zⱼ|. Z is a length, whose law is known, times a direction, which is averaged over."""
    valid = ~jnp.isnan(diagonal(cov))
    cov, size = lax.stop_gradient(among(valid, cov, 0.0)), len(cov)
    eigenvalues, vectors = jnp.linalg.eigh(unit_diagonal(cov)[0])
    directions = normal_points(_POINTS, size)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    # The first coordinates of the points are the most even, so they go to the longest axes.
    reach = jnp.max(jnp.abs(directions @ (vectors * jnp.sqrt(jnp.maximum(eigenvalues, 0.0))[None, :]).T[::-1]), 1)
    # The tail is smooth in the reach, so sharing each point between two nodes of a grid loses little.
    place = reach / jnp.max(reach) * _BINS
    low = jnp.minimum(jnp.floor(place), _BINS - 1).astype(int)
    shares = jnp.zeros(_BINS + 1).at[low].add(1 + low - place).at[low + 1].add(place - low)[1:] / _POINTS
    nodes = jnp.max(reach) * np.arange(1, _BINS + 1) / _BINS

    def is_short(critical: Array) -> Array:
        return shares @ chi2_tail((critical / nodes) ** 2, size, df) > 1 - level

    # It lies between the pointwise value and Bonferroni's.
    critical = bisect(is_short, critical_value(level, df), critical_value(1 - (1 - level) / size, df), 16)
    return jnp.where(jnp.any(valid) & jnp.all(jnp.isfinite(cov)), critical, np.nan)


@staged
def _bootstrap_critical(replicates: Array, theta: Array, se: Array, level: Any) -> Array:
    errors = jnp.abs(replicates - theta[None, :]) / jnp.where(se == 0, 1.0, se)[None, :]
    return jnp.nanquantile(jnp.nanmax(errors, 1), level)


@over_batches
def simultaneous_band(estimate: WaldEstimate, level: float = 0.95) -> Band:
    """The sup-t band θ̂ⱼ ± c·seⱼ, where c is the `level` quantile of max|θ̂ⱼ − θⱼ|/seⱼ.

    `estimate` is a fit, a transform such as a curve on a grid, or a bootstrap, whose replicates then give c.
    Montiel Olea and Plagborg-Møller (2019), *Simultaneous confidence bands*.

    Args:
        estimate: What the band is for. Its numbers without a valid error are left out, and get NaN.
        level: The confidence level.

    Returns:
        A `Band`.

    Examples:
        >>> import asympt as ap
        >>> band = ap.simultaneous_band(ap.Estimate([0.0, 0.0], cov=[[1.0, 0.0], [0.0, 1.0]]))
        >>> print(f"{band.critical:.2f}")
        2.24
    """
    check_level(level)
    theta, se, share = estimate.flat, estimate.flat_se, level if is_traced(level) else np.float64(level)
    if isinstance(estimate, Bootstrap):
        critical = _bootstrap_critical(estimate.replicates, theta, se, share)
    elif len(theta) > _MAX_SIZE:
        raise ValueError(
            f"A band is limited to {_MAX_SIZE:,} numbers, but there are {len(theta):,}. Use a coarser grid."
        )
    elif is_eager() and not estimate.spread.has_correlations and np.sum(~np.isnan(se)) > 1:
        raise ValueError("A band needs the correlations too. Give the estimate a `cov`, not only `se`.")
    else:
        critical = _normal_critical(estimate.cov, estimate.df, share)
    xp: ModuleType = np if is_eager() else jnp
    half = xp.asarray(critical) * xp.asarray(se)
    lower, upper = (estimate.layout.unravel(xp.asarray(theta) + sign * half) for sign in (-1, 1))
    return Band(lower, upper, critical)
