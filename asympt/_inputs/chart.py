"""Coordinates in which a problem's constraints are a box."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._compiling.staging import is_traced
from .aliases import Constraints
from .domains import Domain, Interval, Shaped, real
from .layout import Layout, not_found, path_name


@dataclass(frozen=True)
class _Piece:
    domain: Shaped | None
    shape: tuple[int, ...]
    natural: slice
    box: slice


@dataclass(frozen=True, eq=False)
class Chart:
    """θ = natural(u) for `lower` ≤ u ≤ `upper`. Without shaped domains, u is θ itself."""

    lower: np.ndarray
    upper: np.ndarray
    pieces: tuple[_Piece, ...]

    @property
    def size(self) -> int:
        return len(self.lower)

    @property
    def is_identity(self) -> bool:
        return all(piece.domain is None for piece in self.pieces)

    @property
    def bounded(self) -> np.ndarray:
        return np.isfinite(self.lower) | np.isfinite(self.upper)

    def natural(self, u: Array) -> Array:
        if self.is_identity:
            return u
        parts = [u[p.box] if p.domain is None else p.domain.from_box(u[p.box], p.shape).ravel() for p in self.pieces]
        return jnp.concatenate(parts)

    def coordinates(self, theta: Array) -> Array:
        if self.is_identity:
            return theta
        values = [(p.domain, jnp.asarray(theta[p.natural]).reshape(p.shape)) for p in self.pieces]
        return jnp.concatenate([v.ravel() if domain is None else domain.to_box(v) for domain, v in values])

    def inside(self, u: Any) -> Any:
        """For each coordinate, whether it is finite and within its bounds."""
        return (u >= self.lower) & (u <= self.upper) & (abs(u) < np.inf)

    def nearest_bound(self, u: Array) -> Array:
        return jnp.where(u - self.lower < self.upper - u, self.lower, self.upper)

    def box_position(self, position: int) -> int | None:
        """The coordinate that is θ[position] itself, if there is one."""
        piece = next(p for p in self.pieces if position < p.natural.stop)
        return None if piece.domain is not None else piece.box.start + position - piece.natural.start

    def natural_positions(self, coordinate: int) -> range:
        """The elements of θ that a coordinate helps to set."""
        piece = next(p for p in self.pieces if coordinate < p.box.stop)
        first = piece.natural.start + coordinate - piece.box.start
        return range(first, first + 1) if piece.domain is None else range(piece.natural.start, piece.natural.stop)

    def jacobian(self, u: Array) -> Array:
        return jnp.eye(self.size) if self.is_identity else jax.jacfwd(self.natural)(u)

    def from_free(self, z: Array) -> Array:
        """The point of the open box at unconstrained z: a logistic between two bounds, exp beyond one."""
        if not self.bounded.any():
            return z
        origin, sign, width = self._ends()
        grown = jnp.exp(jnp.where(self.bounded, z, 0.0))
        if np.isfinite(width).any():
            grown = grown / (1 + grown / width)
        return jnp.where(self.bounded, origin + sign * grown, z)

    def to_free(self, u: Array) -> Array:
        if not self.bounded.any():
            return u
        origin, sign, width = self._ends()
        gap = sign * (u - origin)
        return jnp.where(self.bounded, jnp.log(gap / (1 - gap / width)), u)

    def free_slopes(self, u: Array) -> tuple[Array, Array]:
        """First and second derivatives of `from_free` where it equals u."""
        origin, sign, width = self._ends()
        share = sign * (u - origin) / width
        slope = (u - origin) * (1 - share)
        return jnp.where(self.bounded, slope, 1.0), jnp.where(self.bounded, slope * (1 - 2 * share), 0.0)

    def _ends(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        from_below = np.isfinite(self.lower)
        origin = np.where(from_below, self.lower, np.where(self.bounded, self.upper, 0.0))
        return origin, np.where(from_below, 1.0, -1.0), self.upper - self.lower


def _entries(constraints: Constraints, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Domain]]:
    """Each domain in the user's tree of constraints, with its path."""
    if isinstance(constraints, Domain):
        yield path, constraints
    elif isinstance(constraints, Mapping):
        for key, value in constraints.items():
            yield from _entries(value, (*path, key))
    elif hasattr(constraints, "_asdict") or dataclasses.is_dataclass(constraints):
        fields = constraints._asdict() if hasattr(constraints, "_asdict") else vars(constraints)
        yield from _entries({k: v for k, v in fields.items() if not isinstance(v, str | int) and not callable(v)}, path)
    elif isinstance(constraints, list | tuple):
        yield from _entries(dict(enumerate(constraints)), path)
    elif constraints is not None:
        raise TypeError(
            f"The constraint on {path_name(path, 'theta')} must be a domain such as ap.positive or "
            f"ap.interval(0, 1), not {constraints!r}."
        )


def make_chart(constraints: Constraints, layout: Layout) -> Chart:
    """Matches constraints to parameters by name; a name may be that of a subtree, an array or an element."""
    domains: list[Domain] = [real] * layout.size
    lower, upper = np.full(layout.size, -np.inf), np.full(layout.size, np.inf)
    for path, domain in _entries(constraints, ()):
        name = path_name(path, layout.root)
        prefixes = (name + ".", name + "[", name[:-1] + ",")
        chosen = [i for i, known in enumerate(layout.names) if not path or known == name or known.startswith(prefixes)]
        if not chosen:
            arrays = [path_name(p, layout.root) for p, _, _ in layout.blocks]
            raise ValueError(f"In `constraints`: {not_found(name, arrays, 'parameter')}")
        if not isinstance(domain, Interval | Shaped):
            raise TypeError(f"{name} cannot be constrained to a discrete set; that can only be a support.")
        if is_traced(domain):
            raise TypeError(f"The bounds on {name} are traced. They must be fixed numbers.")
        for i in chosen:
            domains[i] = domain
        if isinstance(domain, Interval):
            lower[chosen], upper[chosen] = np.ravel(domain.lower), np.ravel(domain.upper)

    pieces, corners, start = [], [], 0
    for path, shape, place in layout.blocks:
        shaped = next((d for d in domains[place] if isinstance(d, Shaped)), None)
        try:
            if shaped is not None and any(d is not shaped for d in domains[place]):
                raise ValueError("must apply to the whole array")
            corners.append((lower[place], upper[place]) if shaped is None else shaped.box(shape))
        except ValueError as error:
            raise ValueError(f"The constraint on {path_name(path, layout.root)} {error}.") from None
        pieces.append(_Piece(shaped, shape, place, slice(start, start + len(corners[-1][0]))))
        start = pieces[-1].box.stop
    return Chart(np.concatenate([c[0] for c in corners]), np.concatenate([c[1] for c in corners]), tuple(pieces))
