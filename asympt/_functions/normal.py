"""The normal law's tails on the log scale."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri
from jax.typing import ArrayLike

from .._compiling.elementary import polynomial
from .gamma_ratios import LOG_ROOT_TWO_PI
from .stable import above, floats, is_infinite, log1mexp, smooth

# A least-squares rational fit of φ(t)/Φ(−t) − t, exact to rounding for all t ≥ 0.
_EXCESS = np.array(
    [
        (0.7978845608028654, 1.0),
        (1.146950825109344, 1.892919260427858),
        (0.8324545940323266, 1.7687987561555125),
        (0.39369863463916577, 1.0643550876799728),
        (0.13295139105695583, 0.4553282612916682),
        (0.03331450822326926, 0.14496091044293635),
        (0.006260837429076487, 0.035025665486132215),
        (0.0008723354081226663, 0.006433001404375068),
        (8.662415201588449e-05, 0.000883506598891667),
        (5.585595383275106e-06, 8.698559483467061e-05),
        (1.8072140939869417e-07, 5.585595383275127e-06),
        (0.0, 1.8072140939869414e-07),
    ]
).T.tolist()


def _excess(t: Array) -> Array:
    """By how much φ(t)/Φ(−t) exceeds t ≥ 0."""
    t = jnp.where(above(t, 1e25), 1e25, t)
    return polynomial(_EXCESS[0], t) / polynomial(_EXCESS[1], t)


def _smaller_tail(x: Array) -> tuple[Array, Array, Array]:
    """log φ(x), φ(x)/Φ(−|x|) and Φ(−|x|). Written in |x|, they are computed once for both sides of a probit."""
    t = jnp.abs(x)
    log_density, hazard = -0.5 * t * t - LOG_ROOT_TWO_PI, t + _excess(t)
    return log_density, hazard, jnp.exp(log_density) / hazard


@jax.custom_jvp
def _hazard(x: Array) -> Array:
    """φ(x)/Φ(x), but 0 at ±∞."""
    _, hazard, tail = _smaller_tail(x)
    return jnp.where(is_infinite(x), 0.0, jnp.where(above(x, 0.0), hazard * tail / (1 - tail), hazard))


@jax.custom_jvp
def _hazard_plus_x(x: Array) -> Array:
    return jnp.where(above(x, 0.0) & ~is_infinite(x), x + _hazard(x), _excess(jnp.abs(x)))


_hazard.defjvps(lambda move, hazard, x: -hazard * _hazard_plus_x(x) * move)


@_hazard_plus_x.defjvp
def _hazard_plus_x_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), value, right = primals, _hazard_plus_x(*primals), above(*primals, 0.0)
    left_move = jax.jvp(lambda x: _excess(jnp.where(right, 0.0, -x)), primals, tangents)[1]
    return value, jnp.where(right, (1 - _hazard(x) * value) * tangents[0], left_move)


@jax.custom_jvp
def _log_ndtr(x: Array) -> Array:
    log_density, hazard, tail = _smaller_tail(x)
    return jnp.where(above(x, 0.0), jnp.log1p(-tail), log_density - jnp.log(hazard))


@_log_ndtr.defjvp
def _log_ndtr_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,) = primals
    return _log_ndtr(x), _hazard(x) * jnp.where(is_infinite(x), 0.0, tangents[0])


def log_ndtr(x: ArrayLike) -> Array:
    """log Φ(x), to full relative accuracy in both tails. At ±∞ its derivatives are 0.

    Args:
        x: Real numbers.

    Returns:
        An array shaped like `x`.

    Examples:
        >>> import asympt as ap
        >>> print(f"{ap.special.log_ndtr(0.0):.4f}")  # log ½
        -0.6931
    """
    (x,) = floats(x)
    return _log_ndtr(x)


@smooth
def log_ndtr_between(lower: ArrayLike, upper: ArrayLike) -> Array:
    """log(Φ(upper) − Φ(lower)). Either end may be infinite.

    Args:
        lower: The lower end.
        upper: The upper end, above `lower`.

    Returns:
        An array of the arguments' broadcast shape.

    Examples:
        >>> import asympt as ap
        >>> print(f"{ap.special.log_ndtr_between(-1.0, 1.0):.4f}")  # log 0.6827
        -0.3817
    """
    lower, upper = floats(lower, upper)
    right = above(lower, -upper)
    large, small = log_ndtr(jnp.where(right, -lower, upper)), log_ndtr(jnp.where(right, -upper, lower))
    return large + log1mexp(small - large)


@smooth
def ndtri_exp(log_p: ArrayLike) -> Array:
    """The x with log Φ(x) = `log_p`, also where the probability itself would underflow.

    Args:
        log_p: Log-probabilities.

    Returns:
        An array shaped like `log_p`.

    Examples:
        >>> import asympt as ap
        >>> print(f"{ap.special.ndtri_exp(ap.special.log_ndtr(-50.0)):.4f}")
        -50.0000
    """
    (log_p,) = floats(log_p)
    right, far = log_p > -math.log(2), (log_p < -600) & (log_p > -np.inf)
    near = jnp.where(far, -1.0, log_p)
    x = ndtri(jnp.where(right, -jnp.expm1(near), jnp.exp(near)))
    depth = -2 * (jnp.where(far, log_p, -600.0) + LOG_ROOT_TWO_PI)
    t = jnp.sqrt(depth - jnp.log(depth))
    # Newton's method on t²/2 + log hazard(t) = depth/2.
    for _ in range(2):
        hazard = t + _excess(t)
        t -= (0.5 * (t * t - depth) + jnp.log(hazard)) / hazard
    return jnp.where(far, -t, jnp.where(right, -x, x))
