"""Elementary functions whose obvious formulas lose digits, or derivatives, at the points where fits start.

A branch that is not taken is fed a harmless argument, because reverse mode multiplies its NaN by zero.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .._numerics.elementary import polynomial

# Long enough, within their radii, for the third derivatives too.
_EXPREL = [1 / math.factorial(k + 1) for k in range(13)]
_LOG1PREL = [(-1) ** k / (k + 1) for k in range(12)]


def floats(*values: Any) -> list[Array]:
    """The values as float64 arrays of one shape."""
    return jnp.broadcast_arrays(*(jnp.asarray(value, float) for value in values))


def within(x: Array, radius: float) -> Array:
    return (x > -radius) & (x < radius)


def exprel(x: ArrayLike) -> Array:
    """(eˣ − 1)/x, which is 1 at 0."""
    (x,) = floats(x)
    near = within(x, 0.2)
    away = jnp.where(near, 1.0, x)
    return jnp.where(near, polynomial(_EXPREL, jnp.where(near, x, 0.0)), (jnp.exp(away) - 1) / away)


def log1prel(x: ArrayLike) -> Array:
    """log(1 + x)/x, which is 1 at 0. The GEV and Pareto laws at shape ξ need z·log1prel(ξz)."""
    (x,) = floats(x)
    near = within(x, 0.03)
    away = jnp.where(near, 1.0, x)
    return jnp.where(near, polynomial(_LOG1PREL, jnp.where(near, x, 0.0)), jnp.log1p(away) / away)


def boxcox(x: ArrayLike, power: ArrayLike) -> Array:
    """(x^λ − 1)/λ for x ≥ 0, and log x at λ = `power` = 0. Box and Cox (1964)."""
    x, power = floats(x, power)
    logarithm = jnp.log(jnp.where(x == 0, 1.0, x))
    at_zero = jnp.where(power > 0, -1 / jnp.where(power > 0, power, 1.0), -np.inf)
    return jnp.where(x == 0, at_zero, logarithm * exprel(power * logarithm))


def inv_boxcox(y: ArrayLike, power: ArrayLike) -> Array:
    """(1 + λy)^(1/λ), the inverse of `boxcox`."""
    y, power = floats(y, power)
    return jnp.exp(y * log1prel(power * y))


def xlogy(x: ArrayLike, y: ArrayLike) -> Array:
    """x·log y. At x = y = 0 it is 0, and so are its derivatives."""
    x, y = floats(x, y)
    return x * jnp.log(jnp.where((x == 0) & (y == 0), 1.0, y))


def xlog1py(x: ArrayLike, y: ArrayLike) -> Array:
    """x·log(1 + y). At x = 0, y = −1 it is 0, and so are its derivatives."""
    x, y = floats(x, y)
    return x * jnp.log1p(jnp.where((x == 0) & (y == -1), 0.0, y))


def softplus(x: ArrayLike) -> Array:
    """log(1 + eˣ)."""
    (x,) = floats(x)
    return jnp.where(x > 0, x, 0.0) + jnp.log1p(jnp.exp(jnp.where(x > 0, -x, x)))


def log_sigmoid(x: ArrayLike) -> Array:
    """−log(1 + e⁻ˣ), the log-cdf of the logistic law."""
    return -softplus(-jnp.asarray(x, float))


def log1mexp(x: ArrayLike) -> Array:
    """log(1 − eˣ) for x ≤ 0: the log-probability of the complement."""
    (x,) = floats(x)
    near = x > -math.log(2)
    return jnp.where(near, jnp.log(-jnp.expm1(jnp.where(near, x, -1.0))), jnp.log1p(-jnp.exp(jnp.where(near, -1.0, x))))


def standardize(bound: ArrayLike, location: ArrayLike, scale: ArrayLike) -> Array:
    """(bound − location)/scale for a positive scale. An infinite bound stays so, with derivatives 0."""
    bound, location, scale = floats(bound, location, scale)
    infinite = jnp.isinf(bound)
    return jnp.where(infinite, bound, (jnp.where(infinite, 0.0, bound) - location) / scale)


def log_between(cdf_lower: Array, cdf_upper: Array, sf_lower: Array, sf_upper: Array) -> Array:
    """log P(lower < Y ≤ upper) from the logs of both tails at both ends, using the pair that does not cancel."""
    left = cdf_upper < sf_lower
    large, small = jnp.where(left, cdf_upper, sf_lower), jnp.where(left, cdf_lower, sf_upper)
    return large + log1mexp(small - large)
