"""Float64 samplers. Each takes a stream, a shape and valid parameters that broadcast to it."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtr, ndtri

from .._compiling.elementary import log, log1p, polynomial
from .rejection import Stream, normal_from, until_accepted, where_needed

Shape = tuple[int, ...]

# Counts with a smaller mean are drawn by inversion. They pass the last term with a probability below 1e-16.
_SMALL_MEAN = 10
_TERMS = 46
_TAIL_FROM = 2.0


def _gamma_proposal(u: Array, v: Array, w: Array, d: Array) -> Array:
    """Marsaglia and Tsang (2000), for the shape d + 1/3 ≥ 1."""
    x = normal_from(u, v)
    y = x / jnp.sqrt(9 * d)
    accepted = log(w) < x * x / 2 + d * (3 * (log1p(y) - y) - y * y * (3 + y))
    return jnp.where(accepted, d * (1 + y) ** 3, np.nan)


def gamma_parts(stream: Stream, shape: Shape, a: Array) -> tuple[Array, Array]:
    """g and l for which g·exp(l) is Gamma(a). For small a that product underflows, but ratios of it do not."""
    first, second = stream.split()
    small = a < 1
    g = until_accepted(first, shape, _gamma_proposal, 3, [jnp.where(small, a + 1, a) - 1 / 3])
    return g, where_needed(small, lambda: log(second.uniforms(shape)[0]) / a, jnp.zeros(shape))


def gamma(stream: Stream, shape: Shape, a: Array) -> Array:
    g, exponent = gamma_parts(stream, shape, a)
    return g * jnp.exp(exponent)


def beta(stream: Stream, shape: Shape, a: Array, b: Array) -> Array:
    both = jnp.stack(jnp.broadcast_arrays(a, b))
    (g, h), (k, m) = gamma_parts(stream, (2, *shape), both)
    return 1 / (1 + h / g * jnp.exp(m - k))


def student(stream: Stream, shape: Shape, df: Array) -> Array:
    first, second = stream.split()
    half = jnp.minimum(df, 1e40) / 2
    g, exponent = gamma_parts(first, shape, half)
    return normal_from(*second.uniforms(shape, 2)) * jnp.sqrt(half / g) * jnp.exp(-exponent / 2)


def _stirling_error(k: Array) -> Array:
    """log k! less its approximation (k + ½)·log(k + 1) − (k + 1) + ½·log 2π."""
    r = 1 / (k + 1)
    error = r * polynomial([1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188], r * r)
    for j in range(9):
        exact = math.lgamma(j + 1) - (j + 0.5) * math.log(j + 1) + j + 1 - math.log(2 * math.pi) / 2
        error = jnp.where(k == j, exact, error)
    return error


def _log_mass_factor(k: Array, mean: Array) -> Array:
    """log(P(k)·√(2π(k + 1))) for a Poisson law, in a form where nothing of the size of k·log k cancels."""
    gap = k + 1 - mean
    return gap - k * log1p(gap / mean) - _stirling_error(k)


def _invert_counts(stream: Stream, shape: Shape, mass: Array, start: Array, decline: Array | float) -> Array:
    """Inversion for a law with P(0) = `mass` and P(k + 1)/P(k) = (start − k·decline)/(k + 1)."""
    left, count = stream.uniforms(shape)[0], jnp.zeros(shape)
    for k in range(_TERMS):
        left = left - mass
        count = jnp.where(left > 0, k + 1.0, count)
        mass = mass * (start - k * decline) * (1 / (k + 1))
    # XLA stores a quotient, whereas it would repeat this chain wherever the counts are read.
    return count / jnp.where(left < 2, 1.0, 2.0)


def _poisson_proposal(u: Array, v: Array, rate: Array) -> Array:
    """Hörmann's transformed rejection, PTRS (1993)."""
    b = 0.931 + 2.53 * jnp.sqrt(rate)
    a, edge = 0.02483 * b - 0.059, jnp.minimum(u, 1 - u)
    k = jnp.floor((2 * a / edge + b) * (u - 0.5) + 0.43 + rate)
    # The published hat dips up to 0.6% below the law in places.
    height = 1.01 * v * (1.1239 + 1.1328 / (b - 3.4)) / (a / edge**2 + b)
    accepted = log(height * jnp.sqrt(2 * np.pi * (k + 1))) <= _log_mass_factor(k, rate)
    return jnp.where(accepted & (k >= 0), k, np.nan)


def poisson(stream: Stream, shape: Shape, rate: Array) -> Array:
    first, second = stream.split()
    small = rate < _SMALL_MEAN
    counts = where_needed(small, lambda: _invert_counts(first, shape, jnp.exp(-rate), rate, 0.0), jnp.zeros(shape))
    # The stand-in for a small rate is one at which few proposals are rejected.
    large = lambda: until_accepted(second, shape, _poisson_proposal, 2, [jnp.where(small, 1e6, rate)])
    return where_needed(~small, large, counts)


def _binomial_proposal(u: Array, v: Array, n: Array, p: Array, peak: Array) -> Array:
    """Hörmann's BTRS (1993), for p ≤ ½. `peak` is `_binomial_log_mass` at the mode."""
    spread = jnp.sqrt(n * p * (1 - p))
    b = 1.15 + 2.53 * spread
    a, edge = 0.0248 * b + 0.01 * p - 0.0873, jnp.minimum(u, 1 - u)
    k = jnp.floor((2 * a / edge + b) * (u - 0.5) + 0.5 + n * p)
    height = v * (2.83 + 5.1 / b) * spread / (a / edge**2 + b)
    return jnp.where((_binomial_log_mass(k, n, p, height) >= peak) & (k >= 0) & (k <= n), k, np.nan)


def _binomial_log_mass(k: Array, n: Array, p: Array, divisor: Array | float = 1.0) -> Array:
    """log(P(k)/divisor), up to a term that is free of k."""
    factors = _log_mass_factor(k, n * p) + _log_mass_factor(n - k, n * (1 - p))
    return factors - log(divisor * jnp.sqrt((k + 1) * (n - k + 1)))


def binomial(stream: Stream, shape: Shape, n: Array, p: Array) -> Array:
    first, second = stream.split()
    rare = jnp.minimum(p, 1 - p)
    small, odds = n * rare < _SMALL_MEAN, rare / (1 - rare)

    def by_rejection() -> Array:
        trials, chance = jnp.where(small, 1e6, n), jnp.where(small, 0.5, rare)
        peak = _binomial_log_mass(jnp.floor((trials + 1) * chance), trials, chance)
        return until_accepted(second, shape, _binomial_proposal, 2, [trials, chance, peak])

    by_inversion = lambda: _invert_counts(first, shape, jnp.exp(n * log1p(-rare)), n * odds, odds)
    counts = jnp.minimum(where_needed(~small, by_rejection, where_needed(small, by_inversion, jnp.zeros(shape))), n)
    return jnp.where(p > 0.5, n - counts, counts)


def _tail_proposal(u: Array, v: Array, lower: Array, upper: Array) -> Array:
    """A truncated Rayleigh proposal (Marsaglia, 1964), as an excess over `lower`, which keeps its digits."""
    e = -log1p(u * jnp.expm1((lower - upper) * (lower + upper) / 2)) / lower
    x = lower + 2 * e / (1 + jnp.sqrt(1 + 2 * e / lower))
    return jnp.where(v * x <= lower, x, np.nan)


def truncated_normal(stream: Stream, shape: Shape, lower: Array, upper: Array) -> Array:
    first, second = stream.split()
    # Mirrored so that most of the interval is positive; its upper tail areas are then accurate.
    mirrored = -lower > upper
    low, high = jnp.where(mirrored, -upper, lower), jnp.where(mirrored, -lower, upper)
    far = low > _TAIL_FROM

    def by_inversion() -> Array:
        u, beyond = first.uniforms(shape)[0], ndtr(-high)
        # Over a very short interval the density is flat, and the two areas agree in most of their digits.
        return jnp.where(high - low < 1e-8, low + u * (high - low), -ndtri(beyond + u * (ndtr(-low) - beyond)))

    bounds = [jnp.where(far, low, 1e3), jnp.where(far, high, np.inf)]
    x = where_needed(~far, by_inversion, jnp.zeros(shape))
    x = jnp.clip(where_needed(far, lambda: until_accepted(second, shape, _tail_proposal, 2, bounds), x), low, high)
    return jnp.where(mirrored, -x, x)
