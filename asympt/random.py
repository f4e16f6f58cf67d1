"""Samplers that are exact in float64 and fast in a study.

They are called like those of `jax.random`: a key, the parameters, then a shape, which by default is that of the
parameters. Results are float64, counts included. An invalid parameter raises, or if it is traced gives NaN, which a
study counts as a failed replicate. A draw does not depend on the batch that it is part of.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from ._compiling.no_derivative import refusing_derivatives
from ._compiling.precision import require_float64
from ._compiling.staging import is_traced, staged
from ._functions import variates
from ._functions.rejection import Stream
from ._inputs.arguments import whole_number

__all__ = ["beta", "binomial", "chisquare", "gamma", "negative_binomial", "poisson", "t", "truncated_normal"]

_Size = int | Sequence[int] | None
# Above this, float64 no longer holds every whole number that a draw could be.
_LARGEST_COUNT = 1e15
# Each has a 32-bit counter, and a beta has two.
_MOST_DRAWS = 2**30


class _Law(NamedTuple):
    """`stand_ins` are valid parameters, drawn from in place of invalid ones."""

    sample: Callable[..., Array]
    is_valid: Callable[..., Any]
    requirement: str
    stand_ins: tuple[float, ...]


_not_differentiable = refusing_derivatives("Draws of ap.random have no derivative with respect to their parameters.")


@functools.cache
def _program(law: _Law) -> Callable[..., Array]:
    @staged
    def draw(key: Array, shape: tuple[int, ...], *parameters: Array) -> Array:
        parameters = tuple(map(_not_differentiable, parameters))
        valid = law.is_valid(*parameters)
        safe = (jnp.where(valid, value, other) for value, other in zip(parameters, law.stand_ins, strict=True))
        return jnp.where(valid, law.sample(Stream.of(key), shape, *safe), np.nan)

    return draw


def _draw(law: _Law, key: Array, shape: _Size, *given: Any) -> Array:
    require_float64()
    parameters = [(jnp if is_traced(value) else np).asarray(value, dtype=float) for value in given]
    common = np.broadcast_shapes(*(value.shape for value in parameters))
    lengths: Any = common if shape is None else shape if np.ndim(shape) else [shape]
    shape = tuple(whole_number(length, "shape", 0) for length in lengths)
    if len(common) > len(shape) or any(a not in (1, b) for a, b in zip(common[::-1], shape[::-1], strict=False)):
        raise ValueError(f"Parameters of shape {common} do not broadcast to the shape {shape}.")
    if math.prod(shape) > _MOST_DRAWS:
        raise ValueError(f"At most {_MOST_DRAWS:,} values can be drawn at once, not {shape}.")
    if not is_traced(parameters):
        with np.errstate(invalid="ignore"):
            invalid = ~np.asarray(law.is_valid(*parameters))
        if invalid.any():
            found = " and ".join(f"{np.broadcast_to(value, common)[invalid][0]:g}" for value in parameters)
            raise ValueError(f"{law.requirement}, not {found}.")
    leading = [value.reshape((1,) * (len(shape) - value.ndim) + value.shape) for value in parameters]
    return _program(law)(key, shape, *leading)


def _positive(x: Any) -> Any:
    return (x > 0) & (x < np.inf)


def _negative_binomial(stream: Stream, shape: tuple[int, ...], n: Array, p: Array) -> Array:
    first, second = stream.split()
    rate = variates.gamma(first, shape, n) * ((1 - p) / p)
    return jnp.where(rate <= _LARGEST_COUNT, variates.poisson(second, shape, jnp.minimum(rate, _LARGEST_COUNT)), np.nan)


_GAMMA = _Law(variates.gamma, _positive, "The shape `a` must be positive and finite", (1,))
_CHISQUARE = _Law(
    lambda stream, shape, df: 2 * variates.gamma(stream, shape, df / 2),
    _positive,
    "`df` must be positive and finite",
    (2,),
)
_BETA = _Law(variates.beta, lambda a, b: _positive(a) & _positive(b), "`a` and `b` must be positive and finite", (1, 1))
_T = _Law(variates.student, lambda df: df > 0, "`df` must be positive", (2,))
_POISSON = _Law(variates.poisson, lambda x: (x >= 0) & (x <= _LARGEST_COUNT), "`rate` must be from 0 to 1e15", (1,))
_BINOMIAL = _Law(
    variates.binomial,
    lambda n, p: (n >= 0) & (n <= _LARGEST_COUNT) & (n == n.round()) & (p >= 0) & (p <= 1),
    "`n` must be a whole number from 0 to 1e15 and `p` a probability",
    (1, 0.5),
)
_NEGATIVE_BINOMIAL = _Law(
    _negative_binomial, lambda n, p: _positive(n) & (p > 0) & (p <= 1), "`n` must be positive and `p` in (0, 1]", (1, 1)
)
_TRUNCATED_NORMAL = _Law(variates.truncated_normal, lambda a, b: a < b, "`lower` must be below `upper`", (0, 1))


def gamma(key: Array, a: ArrayLike, shape: _Size = None) -> Array:
    """Gamma with shape `a` and scale 1, by Marsaglia and Tsang (2000), ACM Trans. Math. Software 26, 363–372.

    Args:
        key: A JAX random key.
        a: The law's shape, which is positive.
        shape: The shape of the result, by default that of the parameters.

    Returns:
        An array of draws.

    Examples:
        >>> import jax, asympt as ap
        >>> print(f"{ap.random.gamma(jax.random.key(0), 3.0, 100_000).mean():.1f}")
        3.0
    """
    return _draw(_GAMMA, key, shape, a)


def chisquare(key: Array, df: ArrayLike, shape: _Size = None) -> Array:
    """χ², which is 2·Gamma(df/2).

    Args:
        key: A JAX random key.
        df: The degrees of freedom, which are positive.
        shape: The shape of the result, by default that of the parameters.

    Returns:
        An array of draws.

    Examples:
        >>> import jax, asympt as ap
        >>> print(f"{ap.random.chisquare(jax.random.key(0), 3.0, 100_000).mean():.1f}")
        3.0
    """
    return _draw(_CHISQUARE, key, shape, df)


def beta(key: Array, a: ArrayLike, b: ArrayLike, shape: _Size = None) -> Array:
    """Beta, as G/(G + H) for G ~ Gamma(a) and H ~ Gamma(b).

    Args:
        key: A JAX random key.
        a: The first shape, which is positive.
        b: The second shape, which is positive.
        shape: The shape of the result, by default that of the parameters.

    Returns:
        An array of draws.

    Examples:
        >>> import jax, asympt as ap
        >>> print(f"{ap.random.beta(jax.random.key(0), 1.0, 3.0, 100_000).mean():.2f}")
        0.25
    """
    return _draw(_BETA, key, shape, a, b)


def t(key: Array, df: ArrayLike, shape: _Size = None) -> Array:
    """Student's t, as Z/√(χ²/df). An infinite `df` gives the normal.

    Args:
        key: A JAX random key.
        df: The degrees of freedom, which are positive.
        shape: The shape of the result, by default that of the parameters.

    Returns:
        An array of draws.

    Examples:
        >>> import jax, asympt as ap
        >>> print(f"{ap.random.t(jax.random.key(0), 12.0, 100_000).var():.1f}")  # 12/(12 − 2)
        1.2
    """
    return _draw(_T, key, shape, df)


def poisson(key: Array, rate: ArrayLike, shape: _Size = None) -> Array:
    """Poisson: by inversion below a rate of 10, then by Hörmann (1993), Insurance Math. Econom. 12, 39–45.

    Args:
        key: A JAX random key.
        rate: The mean, from 0 to 10¹⁵.
        shape: The shape of the result, by default that of the parameters.

    Returns:
        An array of counts, in float64.

    Examples:
        >>> import jax, asympt as ap
        >>> print(f"{ap.random.poisson(jax.random.key(0), 3.0, 100_000).mean():.1f}")
        3.0
    """
    return _draw(_POISSON, key, shape, rate)


def binomial(key: Array, n: ArrayLike, p: ArrayLike, shape: _Size = None) -> Array:
    """Binomial: by inversion below a mean of 10, then by Hörmann (1993), J. Stat. Comput. Simul. 46, 101–110.

    Args:
        key: A JAX random key.
        n: The number of trials, from 0 to 10¹⁵.
        p: The probability of success.
        shape: The shape of the result, by default that of the parameters.

    Returns:
        An array of counts, in float64.

    Examples:
        >>> import jax, asympt as ap
        >>> print(f"{ap.random.binomial(jax.random.key(0), 10, 0.3, 100_000).mean():.1f}")
        3.0
    """
    return _draw(_BINOMIAL, key, shape, n, p)


def negative_binomial(key: Array, n: ArrayLike, p: ArrayLike, shape: _Size = None) -> Array:
    """Failures before the `n`-th success, as in NumPy: Poisson with a gamma rate. For a mean μ, p = n/(n + μ).

    Args:
        key: A JAX random key.
        n: The number of successes, which is positive and need not be whole.
        p: The probability of success, in (0, 1].
        shape: The shape of the result, by default that of the parameters.

    Returns:
        An array of counts, in float64.

    Examples:
        >>> import jax, asympt as ap
        >>> print(f"{ap.random.negative_binomial(jax.random.key(0), 3, 0.5, 100_000).mean():.1f}")
        3.0
    """
    return _draw(_NEGATIVE_BINOMIAL, key, shape, n, p)


def truncated_normal(key: Array, lower: ArrayLike, upper: ArrayLike, shape: _Size = None) -> Array:
    """A standard normal given that it lies between the bounds, which may be infinite or far out in a tail.

    Args:
        key: A JAX random key.
        lower: The lower bound.
        upper: The upper bound, above `lower`.
        shape: The shape of the result, by default that of the parameters.

    Returns:
        An array of draws.

    Examples:
        >>> import jax, asympt as ap
        >>> print(f"{ap.random.truncated_normal(jax.random.key(0), 0.0, float('inf'), 100_000).mean():.1f}")  # √(2/π)
        0.8
    """
    return _draw(_TRUNCATED_NORMAL, key, shape, lower, upper)
