"""Ratios of gamma functions, arranged so that the large terms cancel on paper."""

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from .._compiling.elementary import BERNOULLI, STIRLING_FROM, polynomial
from .stable import above, floats, log1prel, smooth, univariate, within

LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
_STIRLING = [b / ((2 * k + 2) * (2 * k + 1)) for k, b in enumerate(BERNOULLI)]


def _stirling(x: Array) -> Array:
    return (x - 0.5) * jnp.log(x) - x + LOG_ROOT_TWO_PI


@univariate
def stirling_series(r: Array) -> Array:
    return r * polynomial(_STIRLING, r * r)


@univariate
def stirling_error(r: Array) -> Array:
    """log Γ(x) − (x − ½)·log x + x − log √(2π) at x = 1/r, smooth down to r = 0."""
    small = above(r, 1 / STIRLING_FROM)
    x = 1 / jnp.where(small, r, 1.0)
    return jnp.where(small, lax.lgamma(x) - _stirling(x), stirling_series(r))


def _deviance(a: Array, x: Array) -> Array:
    """a·log(a/x) + x − a."""
    step = (x - a) / a
    near = within(step, 0.5)
    return x - a - a * jnp.where(near, jnp.log1p(jnp.where(near, step, 0.0)), jnp.log(x) - jnp.log(a))


@smooth
def log_gamma_kernel(a: Array, x: Array) -> Array:
    """log(xᵃ·e⁻ˣ/Γ(a))."""
    return 0.5 * jnp.log(a) - LOG_ROOT_TWO_PI - stirling_error(1 / a) - _deviance(a, x)


@smooth
def betaln(a: ArrayLike, b: ArrayLike) -> Array:
    """log |B(a, b)|, accurate however large or unequal positive a and b are.

    Args:
        a: The first shape.
        b: The second shape.

    Returns:
        An array of the arguments' broadcast shape.

    Examples:
        >>> import asympt as ap
        >>> print(f"{ap.special.betaln(2.0, 1.0):.4f}")  # log ½
        -0.6931
    """
    a, b = floats(a, b)
    first, second = lax.lgamma(a), lax.lgamma(b)
    direct = first + second - lax.lgamma(a + b)
    large = above(a + b, STIRLING_FROM) & above(a, 0.0) & above(b, 0.0)
    a, b = jnp.where(large, a, 1.0), jnp.where(large, b, 1.0)

    def error(x: Array, lgamma: Array) -> Array:
        return jnp.where(above(x, STIRLING_FROM), stirling_series(1 / x), lgamma - _stirling(x))

    errors = error(a, first) + error(b, second) - stirling_series(1 / (a + b))
    powers = (a - 0.5) * jnp.log1p(b / a) + (b - 0.5) * jnp.log1p(a / b)
    return jnp.where(large, errors + LOG_ROOT_TWO_PI - 0.5 * jnp.log(a + b) - powers, direct)


def log_rising_product(k: ArrayLike, step: ArrayLike) -> Array:
    """log Π (1 + j·step) over 0 ≤ j < k, that is log(stepᵏ·Γ(k + 1/step)/Γ(1/step)), for any real k ≥ 0.

    It is smooth at step = 0, where the negative binomial law becomes Poisson's.

    Args:
        k: The number of factors.
        step: The step from one factor to the next, from 0.

    Returns:
        An array of the arguments' broadcast shape.

    Examples:
        >>> import asympt as ap
        >>> print(f"{ap.special.log_rising_product(3.0, 1.0):.4f}")  # log(1·2·3)
        1.7918
    """
    k, step = floats(k, step)
    reach = k * step
    errors = stirling_error(step / (1 + reach)) - stirling_error(step)
    return errors + k * (log1prel(reach) - 1) + (k - 0.5) * jnp.log1p(reach)


def t_logpdf(t: ArrayLike, df: ArrayLike) -> Array:
    """The log-density of Student's t with finite `df`.

    Args:
        t: Real numbers.
        df: The degrees of freedom, which are positive.

    Returns:
        An array of the arguments' broadcast shape.

    Examples:
        >>> import asympt as ap
        >>> print(f"{ap.special.t_logpdf(0.0, 1.0):.4f}")  # −log π
        -1.1447
    """
    constant, t, df = floats(log_rising_product(0.5, 2 / jnp.asarray(df, float)) - LOG_ROOT_TWO_PI, t, df)
    return constant - 0.5 * (df + 1) * jnp.log1p(t * t / df)
