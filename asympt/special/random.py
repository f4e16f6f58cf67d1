"""Exact float64 samplers, called like those of `jax.random`.

Element i of a draw depends only on the key, on i and on that element's parameters: not on the batch, the
array's length or the release of JAX. A parameter outside its range gives NaN. Counts come as float64.
"""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from .._numerics.elementary import log, log1p, polynomial
from .._numerics.gamma_ratios import LOG_ROOT_TWO_PI, log_gamma_kernel, stirling_series
from .._numerics.incomplete import log_gammainc
from .._numerics.stable import exprel, within
from .._numerics.staging import staged
from ._normal import log_ndtr, ndtri_exp
from ._streams import first_accepted, gaussian, number, polar, streams, unit

__all__ = ["beta", "gamma", "negative_binomial", "normal", "poisson", "t", "truncated_normal", "uniform"]

Shape = int | Sequence[int] | None

# Below this rate counts come by inversion, and this many terms leave out less than 10⁻¹⁶ of their law.
_REJECTION_FROM, _INVERSION_TERMS = 10, 46
_STIRLING_ERRORS = [math.lgamma(m) - (m - 0.5) * math.log(m) + m - LOG_ROOT_TWO_PI for m in range(1, 10)]


def _compiled(sampler: Callable[..., Array]) -> Callable[..., Array]:
    """Compiles a sampler once for each shape, whatever the values of its parameters."""
    run, signature = staged(sampler), inspect.signature(sampler)

    @functools.wraps(sampler)
    def call(*args: Any, **kwargs: Any) -> Array:
        given = signature.bind(*args, **kwargs).arguments
        key, shape = given.pop("key"), given.pop("shape", None)
        arrays = {name: x if isinstance(x, jax.Array) else np.asarray(x, float) for name, x in given.items()}
        return run(key, **arrays, shape=None if shape is None else tuple(np.ravel(shape).tolist()))

    return call


@_compiled
def uniform(key: Array, shape: Shape = None) -> Array:
    """Uniform between 0 and 1, and never equal to either."""
    return unit(*streams(key, shape), 0)


@_compiled
def normal(key: Array, shape: Shape = None) -> Array:
    """Standard normal, by the transformation of Box and Muller (1958)."""
    return gaussian(*streams(key, shape), 0)


@_compiled
def t(key: Array, df: ArrayLike, shape: Shape = None) -> Array:
    """Student's t, as √(df·(U^(−2/df) − 1))·sin Θ. Bailey (1994), *Polar generation of random variates*."""
    seeds, df = streams(key, shape, df)
    square, sine = polar(seeds, 0)
    return jnp.where(df > 0, jnp.sqrt(square * exprel(square / df)) * sine, np.nan)


def _propose_gamma(seeds: Array, a: Array) -> Array:
    d = a - 1 / 3
    w = gaussian(seeds, 0) / (3 * jnp.sqrt(d))
    # The log of the acceptance probability is 3d times the series of log(1 + w) from its fourth term on.
    series = w**4 * polynomial([-1 / 4, 1 / 5, -1 / 6], w)
    rest = jnp.where(within(w, 1e-4), series, log1p(w) - w * polynomial([1, -1 / 2, 1 / 3], w))
    return jnp.where(unit(seeds, 2) < jnp.exp(3 * rest * d), d * (1 + w) ** 3, np.nan)


@jax.custom_jvp
def _as_gamma_quantile(x: Array, a: Array) -> Array:
    """x, moving with the shape as a fixed quantile does."""
    return x


@_as_gamma_quantile.defjvp
def _as_gamma_quantile_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    x, a = _as_gamma_quantile(*primals), primals[1]
    log_cdf, slope = jax.jvp(lambda a: log_gammainc(a, x), (a,), (jnp.ones_like(a),))
    return x, -x * slope * jnp.exp(log_cdf - log_gamma_kernel(a, x)) * tangents[1]


def _gamma_parts(seeds: Array, a: Array) -> tuple[Array, Array]:
    """A gamma draw as g·eˢ, because for a small shape the product underflows."""
    valid = (a > 0) & (a < np.inf)
    raised = jnp.where(valid, jnp.where(a < 1, a + 1, a), np.nan)
    g = _as_gamma_quantile(first_accepted(_propose_gamma, number(seeds, 0), raised), raised)
    return jnp.where(valid, g, np.nan), jnp.where(a < 1, log(unit(seeds, 1)) / a, 0.0)


def _gamma(seeds: Array, a: Array) -> Array:
    g, exponent = _gamma_parts(seeds, a)
    return g * jnp.exp(exponent)


@_compiled
def gamma(key: Array, a: ArrayLike, shape: Shape = None) -> Array:
    """Gamma with shape `a` and rate 1. Marsaglia and Tsang (2000), *A simple method for generating gamma variables*."""
    return _gamma(*streams(key, shape, a))


@_compiled
def beta(key: Array, a: ArrayLike, b: ArrayLike, shape: Shape = None) -> Array:
    """Beta(a, b), as G/(G + H) for independent gamma draws."""
    seeds, a, b = streams(key, shape, a, b)
    (g, first), (h, second) = _gamma_parts(number(seeds, 0), a), _gamma_parts(number(seeds, 1), b)
    return g / (g + h * jnp.exp(second - first))


def _propose_poisson(seeds: Array, rate: Array) -> Array:
    b = 0.931 + 2.53 * jnp.sqrt(rate)
    a = 0.02483 * b - 0.059
    u = unit(seeds, 0) - 0.5
    edge, whole = 0.5 - jnp.abs(u), jnp.floor(rate)
    # Counted from the rate's whole part, the offset stays exact where the count itself is rounded.
    offset = jnp.floor((2 * a / edge + b) * u + (rate - whole) + 0.43)
    hat = (1.1239 + 1.1328 / (b - 3.4)) / (a / (edge * edge) + b)
    # The probability of k, by Stirling's formula for Γ(m) with m = k + 1.
    m, excess = whole + offset + 1, offset + 1 - (rate - whole)
    share = excess / rate
    series = excess * share * polynomial([1 / 2, -1 / 6, 1 / 12, -1 / 20], share)
    exponent = jnp.where(within(share, 1e-4), series, m * log1p(share) - excess)
    error = stirling_series(1 / m)
    for small, value in enumerate(_STIRLING_ERRORS, 1):
        error = jnp.where(m == small, value, error)
    probability = jnp.exp(-exponent - error - LOG_ROOT_TWO_PI) * jnp.sqrt(m) / rate
    return jnp.where((m >= 1) & (unit(seeds, 1) * hat <= probability), whole + offset, np.nan)


def _poisson(seeds: Array, rate: Array) -> Array:
    rate = lax.stop_gradient(rate)
    valid, large = (rate >= 0) & (rate < np.inf), rate >= _REJECTION_FROM
    left, term, count = unit(seeds, 1) * jnp.exp(rate), jnp.ones_like(rate), jnp.zeros_like(rate)
    for k in range(1, _INVERSION_TERMS + 1):
        left, term = left - term, term * rate * (1 / k)
        count += left > 0
    accepted = first_accepted(_propose_poisson, number(seeds, 0), jnp.where(valid & large, rate, np.nan))
    return jnp.where(valid, jnp.where(large, accepted, count), np.nan)


@_compiled
def poisson(key: Array, rate: ArrayLike, shape: Shape = None) -> Array:
    """Poisson at any rate: by inversion below 10, and from there by transformed rejection.

    Hörmann (1993), *The transformed rejection method for generating Poisson random variables*.
    """
    return _poisson(*streams(key, shape, rate))


@_compiled
def negative_binomial(key: Array, mean: ArrayLike, alpha: ArrayLike, shape: Shape = None) -> Array:
    """Counts with that mean and the variance mean + alpha·mean², as a gamma mixture of Poisson laws."""
    seeds, mean, alpha = streams(key, shape, mean, alpha)
    frailty = jnp.where(alpha == 0, 1.0, alpha * _gamma(number(seeds, 0), 1 / alpha))
    return _poisson(number(seeds, 1), jnp.where(mean >= 0, mean * frailty, np.nan))


@_compiled
def truncated_normal(key: Array, lower: ArrayLike, upper: ArrayLike, shape: Shape = None) -> Array:
    """A standard normal given that it lies between the bounds, by inversion on the log scale."""
    seeds, lower, upper = streams(key, shape, lower, upper)
    right = lower > -upper
    near, far = log_ndtr(jnp.where(right, -lower, upper)), log_ndtr(jnp.where(right, -upper, lower))
    x = ndtri_exp(near + jnp.log1p(unit(seeds, 0) * jnp.expm1(far - near)))
    return jnp.where(lower < upper, jnp.clip(jnp.where(right, -x, x), lower, upper), np.nan)
