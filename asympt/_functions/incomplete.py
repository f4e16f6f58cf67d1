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

from .gamma_ratios import log_gamma_kernel, t_logpdf
from .stable import floats, log1mexp, smooth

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
def _log_scaled_beta_fraction(top: Array, bottom: Array, bx: Array, gap: Array, x: Array, smaller: Array) -> Array:
    """log of I_x(a, b) over xᵃyᵇ/B(a, b), for y = 1 − x and x below the mean.

    a is top/bottom and gap is ay − bx + 1, so either shape may be infinite. `smaller` bounds min(a, b).
    """

    def numerator(n: Array | float) -> Array:
        low, high = top + (n - 1) * bottom, top + (2 * n - 1) * bottom
        return low * (low * x + bottom * bx) * n * (bx - n * x) / (high * high)

    def step(n: Array, t: Array) -> Array:
        even = n * (bx - n * x) * bottom / (top + (2 * n - 1) * bottom)
        odd = (top + n * bottom) * (gap + n * (2 - x)) / (top + (2 * n + 1) * bottom)
        return n + even + odd + numerator(n + 1) / t

    return -jnp.log(top * gap / (top + bottom) + numerator(1.0) / _fraction(step, smaller))


def _log_beta_fraction(lower: Array, a: Any, b: Any, x: Array, y: Array) -> Array:
    """The log of the lower tail over the kernel, or where not `lower` of the upper tail."""
    a, b, x, y = (jnp.where(lower, *pair) for pair in [(a, b), (b, a), (x, y), (y, x)])
    smaller = lax.stop_gradient(jnp.minimum(a, b))
    return _log_scaled_beta_fraction(a, jnp.ones_like(a), b * x, a * y - b * x + 1, x, smaller)


@smooth
def negative_binomial_tails(k: Array, mean: Array, alpha: Array, log_pmf: Array) -> tuple[Array, Array]:
    """log P(Y < k) and log P(Y ≥ k), given log P(Y = k). The first is log I_p(1/α, k), smooth down to α = 0."""
    valid = (k <= MAX_SHAPE) & (alpha >= 0)
    k, p = jnp.where(valid, k, 1.0), 1 / (1 + alpha * mean)
    q, m = alpha * mean * p, mean * p
    lower = p * (k + 1) < q + m
    sides: list[Any] = [(1.0, k), (alpha, 1.0), (k * p, m), (m - k * p + 1, k * p - m + 1), (p, q)]
    fraction = _log_scaled_beta_fraction(*(jnp.where(lower, *pair) for pair in sides), lax.stop_gradient(k))
    return _both_tails(log_pmf + jnp.log(k) + fraction, lower, k, valid)


def _both_tails(far: Array, lower: Array, x: Array, valid: Array) -> tuple[Array, Array]:
    """The logs of the lower and upper tails, from that of the `far` one, for x from 0 to ∞."""
    rest = log1mexp(far)

    def tail(inside: Array, at_zero: float, at_end: float) -> Array:
        return jnp.where(valid, jnp.where(x == 0, at_zero, jnp.where(x == np.inf, at_end, inside)), np.nan)

    return tail(jnp.where(lower, far, rest), -np.inf, 0.0), tail(jnp.where(lower, rest, far), 0.0, -np.inf)


@smooth
def _gamma_tails(a: Array, x: Array) -> tuple[Array, Array]:
    valid = (a > 0) & (a <= MAX_SHAPE) & (x >= 0)
    a, inner = jnp.where(valid, a, 1.0), jnp.where(valid & (x > 0) & (x < np.inf), x, 1.0)
    far = log_gamma_kernel(a, inner) + _log_gamma_fraction(a, inner)
    return _both_tails(far, inner < a + 1, x, valid)


@smooth
def _beta_tails(a: Array, b: Array, x: Array) -> tuple[Array, Array]:
    y = 1 - x
    valid = (a > 0) & (b > 0) & (jnp.minimum(a, b) <= MAX_SHAPE) & (x >= 0) & (y >= 0)
    position = jnp.where(y == 0, np.inf, x)
    a, b = (jnp.where(valid, shape, 1.0) for shape in (a, b))
    x, y = (jnp.where(valid & (x > 0) & (y > 0), share, 0.5) for share in (x, y))
    lower = x * (b + 1) < y * (a + 1)
    total = a + b
    kernel = log_gamma_kernel(a, total * x) + log_gamma_kernel(b, total * y) - log_gamma_kernel(total, total)
    return _both_tails(kernel + _log_beta_fraction(lower, a, b, x, y), lower, position, valid)


def log_gammainc(a: ArrayLike, x: ArrayLike) -> Array:
    """log P(a, x), where P(a, x) = ∫₀ˣ tᵃ⁻¹e⁻ᵗ dt / Γ(a) is the gamma law's cdf.

    Args:
        a: The shape, which is positive.
        x: Numbers from 0.

    Returns:
        An array of the arguments' broadcast shape.

    Examples:
        >>> import asympt as ap
        >>> print(f"{ap.special.log_gammainc(1.0, 1.0):.4f}")  # log(1 − 1/e)
        -0.4587
    """
    return _gamma_tails(*floats(a, x))[0]


def log_gammaincc(a: ArrayLike, x: ArrayLike) -> Array:
    """log Q(a, x), where Q = 1 − P is the gamma law's upper tail.

    Args:
        a: The shape, which is positive.
        x: Numbers from 0.

    Returns:
        An array of the arguments' broadcast shape.

    Examples:
        >>> import asympt as ap
        >>> print(f"{ap.special.log_gammaincc(1.0, 1000.0):.4f}")  # Q(1, x) = e⁻ˣ
        -1000.0000
    """
    return _gamma_tails(*floats(a, x))[1]


def log_betainc(a: ArrayLike, b: ArrayLike, x: ArrayLike) -> Array:
    """log I_x(a, b), where I_x(a, b) = ∫₀ˣ tᵃ⁻¹(1 − t)ᵇ⁻¹ dt / B(a, b) is the beta law's cdf.

    Args:
        a: The first shape, which is positive.
        b: The second shape, which is positive.
        x: Numbers from 0 to 1.

    Returns:
        An array of the arguments' broadcast shape.

    Examples:
        >>> import asympt as ap
        >>> print(f"{ap.special.log_betainc(2.0, 1.0, 0.5):.4f}")  # log ¼
        -1.3863
    """
    return _beta_tails(*floats(a, b, x))[0]


def log_betaincc(a: ArrayLike, b: ArrayLike, x: ArrayLike) -> Array:
    """log(1 − I_x(a, b)), the beta law's upper tail.

    Args:
        a: The first shape, which is positive.
        b: The second shape, which is positive.
        x: Numbers from 0 to 1.

    Returns:
        An array of the arguments' broadcast shape.

    Examples:
        >>> import asympt as ap
        >>> print(f"{ap.special.log_betaincc(2.0, 1.0, 0.5):.4f}")  # log ¾
        -0.2877
    """
    return _beta_tails(*floats(a, b, x))[1]


@smooth
def _t_logcdf(t: Array, df: Array) -> Array:
    valid, infinite = (df > 0) & (df < np.inf), jnp.isinf(t)
    df, z = jnp.where(valid, df, 1.0), jnp.where(infinite, 0.0, t)
    x, y = df / (df + z * z), z * z / (df + z * z)
    central = y * (df / 2 + 1) < x * 1.5
    # Times |t|, this is the area from 0 to t if that is central, and otherwise the area beyond t.
    area = t_logpdf(z, df) + _log_beta_fraction(central, 0.5, df / 2, y, x) - math.log(2)
    beyond = jnp.where(central, -1.0, area + jnp.log(jnp.abs(jnp.where(central, 1.0, z))))
    middle = jnp.log(0.5 + jnp.where(central, z, 0.0) * jnp.exp(area))
    value = jnp.where(central, middle, jnp.where(z < 0, beyond, log1mexp(beyond)))
    return jnp.where(valid, jnp.where(infinite, jnp.where(t > 0, 0.0, -np.inf), value), np.nan)


def t_logcdf(t: ArrayLike, df: ArrayLike) -> Array:
    """The log-cdf of Student's t with finite `df`. Its upper tail is `t_logcdf(-t, df)`.

    Args:
        t: Real numbers.
        df: The degrees of freedom, which are positive.

    Returns:
        An array of the arguments' broadcast shape.

    Examples:
        >>> import asympt as ap
        >>> print(f"{ap.special.t_logcdf(-1.0, 1.0):.4f}")  # log ¼
        -1.3863
    """
    return _t_logcdf(*floats(t, df))
