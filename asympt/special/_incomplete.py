"""Incomplete gamma and beta functions on the log scale, differentiable to any order in every argument.

The tail that lies away from the mode is a closed-form kernel over a continued fraction; the other is its
complement. The fractions are those of DLMF §8.9 and §8.17(v), contracted so that no terms cancel.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from ._elementary import floats, log1mexp
from ._gamma import log_gamma_kernel, t_logpdf

# The fractions need about 20·shape^⅓ terms, so larger shapes give NaN instead of a long wait.
MAX_SHAPE = 1e12


def _by_forward_mode(fn: Callable[..., Any]) -> Callable[..., Any]:
    """An element-wise `fn` with a loop of unknown length, made differentiable in reverse mode as well."""
    wrapped = jax.custom_jvp(fn)

    @functools.partial(wrapped.defjvp, symbolic_zeros=True)
    def _(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Any, Any]:
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

        def with_slopes(*args: Array) -> tuple[Any, Any]:
            def shifted(shift: Array) -> tuple[Any, Any]:
                value = fn(*(x + shift[moving.index(i)] if i in moving else x for i, x in enumerate(args)))
                return value, value

            return jax.jacfwd(shifted, has_aux=True)(jnp.zeros(len(moving)))[::-1]

        def move(slopes: Array) -> Array:
            extra = tuple(range(primals[0].ndim, slopes.ndim - 1))
            return sum(slopes[..., j] * jnp.expand_dims(tangents[i], extra) for j, i in enumerate(moving))  # type: ignore

        value, slopes = _by_forward_mode(with_slopes)(*primals)
        return value, jax.tree.map(move, slopes)

    return wrapped


def _fraction(step: Callable[[Array, Array], Array], shape: Array) -> Array:
    """Runs t ← step(n, t) for n down to 1.

    The depth follows from the shape. A test of convergence would stop too soon at a whole-numbered shape,
    where the fraction ends but its derivative does not.
    """
    depth = jnp.floor(130 + 20 * jnp.cbrt(jnp.max(lax.stop_gradient(shape), initial=0.0)))
    return lax.while_loop(lambda s: s[0] > 0, lambda s: (s[0] - 1, step(*s)), (depth, jnp.full_like(shape, depth)))[1]


@_by_forward_mode
def _log_gamma_fraction(a: Array, x: Array) -> Array:
    """The log of the far tail over the kernel."""
    lower = x < a + 1

    def step(n: Array, t: Array) -> Array:
        return jnp.where(lower, a - x + n, x - a + 2 * n - 1) + n * jnp.where(lower, x, a - n) / t

    t = _fraction(step, a)
    return jnp.where(lower, jnp.log1p(x / t) - jnp.log(a), -jnp.log(t))


@_by_forward_mode
def _log_beta_fraction(a: Array, b: Array, x: Array, y: Array) -> Array:
    """log of I_x(a, b) over xᵃyᵇ/B(a, b), for y = 1 − x and x below the mean."""
    gap = a * y - b * x + 1

    def numerator(n: Array | float) -> Array:
        return (a + n - 1) * (a + b + n - 1) * n * (b - n) * (x / (a + 2 * n - 1)) ** 2

    def step(n: Array, t: Array) -> Array:
        own = n + n * (b - n) * x / (a + 2 * n - 1) + (a + n) * (gap + n * (1 + y)) / (a + 2 * n + 1)
        return own + numerator(n + 1) / t

    first = a * (a + b) * (b - 1) * (x / (a + 1)) ** 2
    return -jnp.log(a * gap / (a + 1) + first / _fraction(step, jnp.minimum(a, b)))


def _both_tails(far: Array, lower: Array, x: Array, valid: Array) -> tuple[Array, Array]:
    """The logs of the lower and upper tails, from that of the `far` one, for x from 0 to ∞."""
    rest = log1mexp(far)

    def tail(inside: Array, at_zero: float, at_end: float) -> Array:
        return jnp.where(valid, jnp.where(x == 0, at_zero, jnp.where(x == np.inf, at_end, inside)), np.nan)

    return tail(jnp.where(lower, far, rest), -np.inf, 0.0), tail(jnp.where(lower, rest, far), 0.0, -np.inf)


@jax.jit
def gamma_tails(a: Array, x: Array) -> tuple[Array, Array]:
    valid = (a > 0) & (a <= MAX_SHAPE) & (x >= 0)
    a, inner = jnp.where(valid, a, 1.0), jnp.where(valid & (x > 0) & (x < np.inf), x, 1.0)
    far = log_gamma_kernel(a, inner) + _log_gamma_fraction(a, inner)
    return _both_tails(far, inner < a + 1, x, valid)


@jax.jit
def beta_tails(a: Array, b: Array, x: Array, y: Array) -> tuple[Array, Array]:
    """y is 1 − x, given apart because it may be known more accurately."""
    valid = (a > 0) & (b > 0) & (jnp.minimum(a, b) <= MAX_SHAPE) & (x >= 0) & (y >= 0)
    position = jnp.where(y == 0, np.inf, x)
    a, b = (jnp.where(valid, shape, 1.0) for shape in (a, b))
    x, y = (jnp.where(valid & (x > 0) & (y > 0), share, 0.5) for share in (x, y))
    lower = x * (b + 1) < y * (a + 1)
    total = a + b
    kernel = log_gamma_kernel(a, total * x) + log_gamma_kernel(b, total * y) - log_gamma_kernel(total, total)
    swapped = (jnp.where(lower, *pair) for pair in [(a, b), (b, a), (x, y), (y, x)])
    return _both_tails(kernel + _log_beta_fraction(*swapped), lower, position, valid)


def log_gammainc(a: ArrayLike, x: ArrayLike) -> Array:
    """log P(a, x), where P(a, x) = ∫₀ˣ tᵃ⁻¹e⁻ᵗ dt / Γ(a) is the gamma law's cdf."""
    return gamma_tails(*floats(a, x))[0]


def log_gammaincc(a: ArrayLike, x: ArrayLike) -> Array:
    """log Q(a, x), where Q = 1 − P is the gamma law's upper tail."""
    return gamma_tails(*floats(a, x))[1]


def log_betainc(a: ArrayLike, b: ArrayLike, x: ArrayLike) -> Array:
    """log I_x(a, b), where I_x(a, b) = ∫₀ˣ tᵃ⁻¹(1 − t)ᵇ⁻¹ dt / B(a, b) is the beta law's cdf."""
    a, b, x = floats(a, b, x)
    return beta_tails(a, b, x, 1 - x)[0]


def log_betaincc(a: ArrayLike, b: ArrayLike, x: ArrayLike) -> Array:
    """log(1 − I_x(a, b)), the beta law's upper tail."""
    a, b, x = floats(a, b, x)
    return beta_tails(a, b, x, 1 - x)[1]


@jax.jit
def _t_logcdf(t: Array, df: Array) -> Array:
    valid, infinite = (df > 0) & (df < np.inf), jnp.isinf(t)
    df, z = jnp.where(valid, df, 1.0), jnp.where(infinite, 0.0, t)
    x, y = df / (df + z * z), z * z / (df + z * z)
    central = y * (df / 2 + 1) < x * 1.5
    swapped = (jnp.where(central, *pair) for pair in [(0.5, df / 2), (df / 2, 0.5), (y, x), (x, y)])
    # Times |t|, this is the area from 0 to t if that is central, and otherwise the area beyond t.
    area = t_logpdf(z, df) + _log_beta_fraction(*swapped) - math.log(2)
    beyond = jnp.where(central, -1.0, area + jnp.log(jnp.abs(jnp.where(central, 1.0, z))))
    middle = jnp.log(0.5 + jnp.where(central, z, 0.0) * jnp.exp(area))
    value = jnp.where(central, middle, jnp.where(z < 0, beyond, log1mexp(beyond)))
    return jnp.where(valid, jnp.where(infinite, jnp.where(t > 0, 0.0, -np.inf), value), np.nan)


def t_logcdf(t: ArrayLike, df: ArrayLike) -> Array:
    """The log-cdf of Student's t with finite `df`. Its upper tail is `t_logcdf(-t, df)`."""
    return _t_logcdf(*floats(t, df))
