"""The normal law's tails on the log scale."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtri
from jax.typing import ArrayLike

from .._numerics.elementary import polynomial
from .._numerics.gamma_ratios import LOG_ROOT_TWO_PI
from .._numerics.stable import above, floats, is_infinite, log1mexp

_FAR = 15.0
# Far to the left, Φ(−t)/φ(t) = (1 − S/t²)/t, where S is this series in 1/t².
_MILLS = [float((-1) ** k * math.prod(range(1, 2 * k + 2, 2))) for k in range(12)]


def _far(x: Array) -> tuple[Array, Array]:
    """t = −x, and by how much φ(x)/Φ(x) exceeds it."""
    t = jnp.where(above(-x, _FAR), -x, _FAR)
    r = 1 / t
    series = polynomial(_MILLS, r * r)
    return t, r * series / (1 - r * r * series)


def _near(x: Array) -> tuple[Array, Array]:
    """Φ(−|x|) and φ(x)/Φ(x)."""
    x = jnp.where(above(-x, _FAR), 0.0, x)
    tail = 0.5 * lax.erfc(jnp.where(above(x, 0.0), x, -x) * math.sqrt(0.5))
    return tail, jnp.exp(-0.5 * x * x - LOG_ROOT_TWO_PI) / jnp.where(above(x, 0.0), 1 - tail, tail)


@jax.custom_jvp
def _hazard(x: Array) -> Array:
    t, excess = _far(x)
    return jnp.where(above(-x, _FAR), t + excess, _near(x)[1])


@_hazard.defjvp
def _hazard_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), hazard = primals, _hazard(*primals)
    return hazard, -hazard * jnp.where(above(-x, _FAR), _far(x)[1], x + hazard) * tangents[0]


@jax.custom_jvp
def _log_ndtr(x: Array) -> Array:
    (t, excess), (tail, _) = _far(x), _near(x)
    left = jnp.log(jnp.where(above(-x, _FAR), 1 / (t + excess), tail))
    return jnp.where(
        above(x, 0.0), jnp.log1p(-tail), left - jnp.where(above(-x, _FAR), 0.5 * t * t + LOG_ROOT_TWO_PI, 0.0)
    )


@_log_ndtr.defjvp
def _log_ndtr_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return _log_ndtr(*primals), _hazard(*primals) * tangents[0]


def log_ndtr(x: ArrayLike) -> Array:
    """log Φ(x), to full relative accuracy in both tails. At ±∞ its derivatives are 0."""
    (x,) = floats(x)
    infinite = is_infinite(x)
    return jnp.where(infinite, jnp.where(above(x, 0.0), 0.0, -np.inf), _log_ndtr(jnp.where(infinite, 0.0, x)))


def log_ndtr_between(lower: ArrayLike, upper: ArrayLike) -> Array:
    """log(Φ(upper) − Φ(lower)). Either end may be infinite."""
    lower, upper = floats(lower, upper)
    right = above(lower, -upper)
    large, small = log_ndtr(jnp.where(right, -lower, upper)), log_ndtr(jnp.where(right, -upper, lower))
    return large + log1mexp(small - large)


def ndtri_exp(log_p: ArrayLike) -> Array:
    """The x with log Φ(x) = `log_p`, also where the probability itself would underflow."""
    (log_p,) = floats(log_p)
    right, far = log_p > -math.log(2), (log_p < -600) & (log_p > -np.inf)
    near = jnp.where(far, -1.0, log_p)
    x = ndtri(jnp.where(right, -jnp.expm1(near), jnp.exp(near)))
    depth = -2 * (jnp.where(far, log_p, -600.0) + LOG_ROOT_TWO_PI)
    t = jnp.sqrt(depth - jnp.log(depth))
    # Newton's method on t²/2 + log hazard(t) = depth/2.
    for _ in range(2):
        hazard = t + _far(-t)[1]
        t -= (0.5 * (t * t - depth) + jnp.log(hazard)) / hazard
    return jnp.where(far, -t, jnp.where(right, -x, x))
