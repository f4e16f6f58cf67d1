"""Sets that serve as constraints on parameters and as supports of distributions."""

import math
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .._compiling.record import Record
from .._compiling.staging import is_traced

# A start that is typed in with six decimals still counts as summing to one.
_SUM_TOLERANCE = 1e-6
# A matrix that was computed, as by an inverse, is symmetric only up to its rounding.
_SYMMETRY_TOLERANCE = 1e-8


class Domain(Record):
    """A set of values. As a support, `interval | finite(atoms)` has a density and also point masses."""

    def __or__(self, other: "Domain") -> "Domain":
        parts = [p for d in (self, other) for p in ((d.interval, d.atoms) if isinstance(d, WithAtoms) else (d,))]
        points = [part.values for part in parts if isinstance(part, Finite)]
        rest: list[Any] = [part for part in parts if not isinstance(part, Finite)]
        if len(rest) > 1 or (rest and not isinstance(rest[0], Interval)):
            raise TypeError(
                "A union joins one interval with finite sets, as in ap.positive | ap.finite([0]). For several "
                "intervals, give one that covers them, and a log-density of -inf between them."
            )
        atoms = finite(jnp.concatenate(points) if is_traced(points) else np.unique(np.concatenate(points)))
        return WithAtoms(rest[0], atoms) if rest else atoms


class Interval(Domain):
    lower: Any
    upper: Any

    def __repr__(self) -> str:
        return f"interval({self.lower}, {self.upper})"


class Counts(Domain):
    """The whole numbers 0, 1, 2, …"""


class Finite(Domain):
    values: Any


class WithAtoms(Domain):
    """At an atom the log-density is a log-probability."""

    interval: Interval
    atoms: Finite


class Shaped(Domain):
    """A constraint on a whole vector or matrix, as the image of a box that reaches its boundary."""

    def box(self, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper corners, flat. Raises if a parameter of this shape cannot lie in the domain."""
        raise NotImplementedError

    def from_box(self, u: Array, shape: tuple[int, ...]) -> Array:
        raise NotImplementedError

    def to_box(self, value: Array) -> Array:
        """Coordinates of `value`; they are outside the box, or NaN, if it is outside the domain."""
        raise NotImplementedError


def _require_vector(shape: tuple[int, ...], least: int) -> None:
    if not shape or shape[-1] < least:
        raise ValueError(f"needs a vector of at least {least} numbers, not shape {shape}")


class Simplex(Shaped):
    """Non-negative numbers that sum to one along the last axis. The coordinates break a stick."""

    def box(self, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        _require_vector(shape, 2)
        size = math.prod(shape[:-1]) * (shape[-1] - 1)
        return np.zeros(size), np.ones(size)

    def from_box(self, u: Array, shape: tuple[int, ...]) -> Array:
        u, one = u.reshape(*shape[:-1], -1), jnp.ones((*shape[:-1], 1))
        return jnp.concatenate([u, one], -1) * jnp.concatenate([one, jnp.cumprod(1 - u, -1)], -1)

    def to_box(self, value: Array) -> Array:
        left = jnp.flip(jnp.cumsum(jnp.flip(value, -1), -1), -1)[..., :-1]
        u = jnp.where(left == 0, 0.5, value[..., :-1] / jnp.where(left == 0, 1.0, left))
        valid = (jnp.abs(left[..., :1] - 1) < _SUM_TOLERANCE) & jnp.all(value >= 0, -1, keepdims=True)
        return jnp.where(valid, u, np.nan).ravel()


class Ordered(Shaped):
    """Numbers that increase along the last axis. The coordinates are the first and the gaps."""

    def box(self, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        _require_vector(shape, 1)
        lower = np.zeros(shape)
        lower[..., 0] = -np.inf
        return lower.ravel(), np.full(lower.size, np.inf)

    def from_box(self, u: Array, shape: tuple[int, ...]) -> Array:
        return jnp.cumsum(u.reshape(shape), -1)

    def to_box(self, value: Array) -> Array:
        return jnp.diff(value, prepend=0.0).ravel()


class PositiveDefinite(Shaped):
    """A symmetric positive definite matrix. The coordinates are those of L·D·Lᵀ."""

    def box(self, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        if len(shape) != 2 or shape[0] != shape[1]:
            raise ValueError(f"needs a square matrix, not shape {shape}")
        rows, columns = np.tril_indices(shape[0])
        return np.where(rows == columns, 0.0, -np.inf), np.full(rows.size, np.inf)

    def from_box(self, u: Array, shape: tuple[int, ...]) -> Array:
        packed = jnp.zeros(shape).at[np.tril_indices(shape[0])].set(u)
        unit = jnp.tril(packed, -1) + jnp.eye(shape[0])
        return (unit * jnp.diag(packed)[None, :]) @ unit.T

    def to_box(self, value: Array) -> Array:
        root = jnp.linalg.cholesky(value)
        diagonal = jnp.diag(root)
        packed = jnp.tril(root / diagonal[None, :], -1) + jnp.diag(diagonal**2)
        symmetric = jnp.all(jnp.abs(value - value.T) <= _SYMMETRY_TOLERANCE * jnp.outer(diagonal, diagonal))
        return jnp.where(symmetric, packed[np.tril_indices(len(value))], np.nan)


def interval(lo: ArrayLike, hi: ArrayLike) -> Interval:
    """The numbers from `lo` to `hi`, with both ends.

    Args:
        lo: The lower end. It may be −∞, and in a constraint an array with a bound for each element.
        hi: The upper end, likewise.

    Returns:
        A domain, for a problem's `constraints` or a model's `support`.

    Examples:
        >>> ap.interval(0, 1)
        interval(0, 1)
    """
    if not is_traced((lo, hi)) and not np.all(np.asarray(lo) < np.asarray(hi)):
        raise ValueError(f"An interval needs lo < hi, but lo = {lo} and hi = {hi}.")
    return Interval(lo, hi)


def finite(values: ArrayLike | Iterable[float]) -> Finite:
    """A support that consists of the given numbers.

    Args:
        values: Distinct, finite numbers.

    Returns:
        A domain for a model's `support`. Joined to an interval with `|`, it gives that interval point masses.

    Examples:
        >>> ap.finite(range(3)).values.tolist()
        [0.0, 1.0, 2.0]
        >>> hurdle = ap.positive | ap.finite([0])
    """
    if is_traced(values):
        return Finite(jnp.asarray(values, float))
    points = np.asarray(values if hasattr(values, "shape") else list(values), float)  # type: ignore[arg-type]
    if points.ndim != 1 or not points.size or len(np.unique(points)) < points.size or not np.isfinite(points).all():
        raise ValueError(f"A finite support needs a list of distinct, finite numbers, not {values}.")
    return Finite(points)


real = Interval(-math.inf, math.inf)
"""All real numbers, which is the domain of a parameter that has no constraint."""
positive = Interval(0.0, math.inf)
"""The numbers from 0 on, as in `constraints={"sigma": ap.positive}`."""
counts = Counts()
"""The support 0, 1, 2, …"""
simplex = Simplex()
"""The constraint that an array is not negative and sums to one along its last axis."""
ordered = Ordered()
"""The constraint that an array does not decrease along its last axis."""
positive_definite = PositiveDefinite()
"""The constraint that a square matrix is symmetric and positive definite."""
