"""Upper tails of the laws that test statistics are referred to, with small relative error far out."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy import special

from .._functions.tails import two_sided_tail
from .._numerics.iterations import bisect

# Nodes of the trapezoid rule on a hyperbola, and its lean from the vertical. The error is about exp(−2π·lean/step).
_STEP, _LEAN = 0.1, np.pi / 8
_NODES = _STEP * np.arange(360)
_SUMMED_UP_TO = 40


def _summed_tail(x: Array, df: int) -> Array:
    """P(χ²_df ≥ x) as a finite sum of positive terms, which unlike the incomplete gamma function has no loop."""
    half, powers = jnp.where(x == 0, 1.0, jnp.minimum(x, 1e300) / 2), np.arange(df % 2 / 2, df / 2 - 0.5)
    terms = sum(jnp.exp(k * jnp.log(half) - half - math.lgamma(k + 1)) for k in powers.tolist())
    return jnp.minimum(terms + (special.erfc(jnp.sqrt(half)) if df % 2 else 0.0), 1.0)


def chi2_tail(x: Array, df: Array | int, denominator_df: Array | None = None) -> Array:
    """P(χ²_df ≥ x), or with `denominator_df` P(df·F ≥ x). With no degrees of freedom the law is a point at 0."""
    x = jnp.maximum(x, 0.0)
    half = jnp.maximum(jnp.asarray(df, float), 1.0) / 2
    if denominator_df is None and isinstance(df, int) and 0 < df <= _SUMMED_UP_TO:
        tail = _summed_tail(x, df)
    elif denominator_df is None:
        tail = special.gammaincc(half, jnp.minimum(x, 1e300) / 2)
    else:
        tail = special.betainc(denominator_df / 2, half, denominator_df / (denominator_df + x))
    return jnp.where(x == 0, 1.0, jnp.where(jnp.asarray(df) == 0, 0.0, tail))


def sided_tail(z: Array, df: Array | None, alternative: str) -> Array:
    """The p-value of a statistic that is Student's, or normal if `df` is None."""
    both = two_sided_tail(z, df)
    if alternative == "two-sided":
        return both
    return jnp.where(z > 0 if alternative == "greater" else z < 0, both / 2, 1 - both / 2)


def weighted_chi2_tail(x: Array, weights: Array, denominator_df: Array | None = None) -> Array:
    """P(Σ wⱼZⱼ² ≥ x·S) for independent standard normals, where S is 1 or else χ²_ν/ν with ν = `denominator_df`.

    It integrates M(t)/(2πit), for the moment generating function M of Σ wⱼZⱼ² − x·S, along a path through the
    saddle point, where nothing cancels. Rice (1980), *Distribution of quadratic forms in normal random variables*.
    """
    if len(weights) == 1:
        return chi2_tail(x / weights[0], 1, denominator_df)
    x, weights, nu = x / jnp.max(weights), jnp.maximum(weights / jnp.max(weights), 0.0), denominator_df
    given, x = x, jnp.clip(x, 1e-30, 1e100)
    # Left of the pole at 0 the integral is minus the lower tail, which is the smaller one below the mean.
    upper = x > jnp.sum(weights)
    leftmost = -(len(weights) / 2 + 1) / x if nu is None else -jnp.minimum(len(weights) + 2, nu) / (2 * x)

    def pull(t: Array) -> Array:
        return x if nu is None else x / (1 + 2 * t * x / nu)

    def falling(t: Array) -> Array:
        return jnp.sum(weights / (1 - 2 * weights * t)) - pull(t) - 1 / t <= 0

    saddle = bisect(falling, jnp.where(upper, 0.0, leftmost), jnp.where(upper, 0.5, 0.0), 30)
    curvature = 2 * jnp.sum((weights / (1 - 2 * weights * saddle)) ** 2) + 1 / saddle**2
    width = 1 / jnp.sqrt(curvature if nu is None else curvature + 2 * pull(saddle) ** 2 / nu)
    t = saddle + width * (np.sin(_LEAN) * (np.cosh(_NODES) - 1) + 1j * np.cos(_LEAN) * np.sinh(_NODES))
    dt = width * (np.sin(_LEAN) * np.sinh(_NODES) + 1j * np.cos(_LEAN) * np.cosh(_NODES))
    log_mgf = -0.5 * jnp.sum(jnp.log(1 - 2 * weights[:, None] * t[None, :]), 0)
    log_mgf -= t * x if nu is None else nu / 2 * jnp.log1p(2 * t * x / nu)
    heights = jnp.where(log_mgf.real < -750, 0.0, jnp.imag(jnp.exp(log_mgf) * dt / t))
    area = _STEP / np.pi * (jnp.sum(heights) - heights[0] / 2)
    return jnp.where(given <= 0, 1.0, jnp.where(given == np.inf, 0.0, jnp.clip(area + ~upper, 0.0, 1.0)))


def normal_points(count: int, size: int) -> np.ndarray:
    """`count` evenly spread standard normal vectors, the same on every call. `count` is a power of two."""
    from scipy.special import ndtri
    from scipy.stats import qmc

    return np.asarray(ndtri(qmc.Sobol(size, seed=0).random(count) + 2.0**-31))
