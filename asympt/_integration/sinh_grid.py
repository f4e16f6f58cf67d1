"""A rule for integrals over all of Rᵈ, d ≤ 3, of a function whose bulk looks like the standard normal's.

It is the trapezoid rule in t, where z = 2·sinh t, which converges geometrically on smooth functions and reaches
far into heavy tails.
"""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._numerics.iterations import bisect

MAX_GRID_DIMENSION = 3
MAX_GRID_NODES = 1_000_000
_NODES = {1: 129, 2: 57, 3: 37}
_REACH = {1: 8.0, 2: 5.6, 3: 3.6}


class Grid(NamedTuple):
    """`nodes` equally spaced values of t from −`reach` to `reach` along each axis."""

    dimension: int
    nodes: int
    reach: float

    @property
    def size(self) -> int:
        return int(self.nodes**self.dimension)

    @property
    def step(self) -> float:
        return 2 * self.reach / (self.nodes - 1)

    def finer(self) -> "Grid":
        return Grid(self.dimension, 2 * self.nodes - 1, self.reach + 1.0)

    def points(self) -> tuple[Array, Array]:
        """The nodes z, (size, d), and the logs of their weights."""
        axis = jnp.linspace(-self.reach, self.reach, self.nodes)
        t = jnp.stack(jnp.meshgrid(*[axis] * self.dimension, indexing="ij"), -1).reshape(self.size, -1)
        return 2 * jnp.sinh(t), jnp.sum(jnp.log(2 * self.step * jnp.cosh(t)), 1)

    def shaped(self, values: Array) -> Array:
        return values.reshape((self.nodes,) * self.dimension + values.shape[1:])

    def error(self, masses: Array, possible: Array) -> Array:
        """How far each sum of `masses`, (size, k), may be off.

        It is the change from dropping every other node on an axis, plus all that lies in the outer half of the
        range of z or beside a node that is not `possible`.
        """
        within = jnp.all(jnp.abs(self.points()[0]) < math.sinh(self.reach), 1)
        masses, possible = self.shaped(masses), self.shaped(possible & within)
        axes, signs = tuple(range(self.dimension)), (-1.0) ** np.arange(self.nodes)
        inner = functools.reduce(jnp.logical_and, [jnp.roll(possible, k, a) for a in axes for k in (-1, 1)])
        rim = jnp.sum(jnp.where(inner[..., None], 0.0, jnp.abs(masses)), axes)
        changes = [jnp.abs(signs @ jnp.sum(masses, tuple(b for b in axes if b != a))) for a in axes]
        return rim + jnp.max(jnp.stack(changes), 0)

    def positive_part(self, masses: Array) -> Array:
        """∫ max(f, 0) from f's masses, with the Euler–Maclaurin term for each kink along the first axis."""
        f = self.shaped(masses)
        crosses = f[:-1] * f[1:] < 0
        rise = jnp.where(crosses, jnp.abs(f[1:] - f[:-1]), 1.0)
        s = jnp.abs(f[:-1]) / rise
        return jnp.sum(jnp.maximum(f, 0.0)) + jnp.sum(jnp.where(crosses, rise * (s * s - s + 1 / 6) / 2, 0.0))

    def cdf(self, masses: Array, z: Array) -> Array:
        """The distribution function at z of one axis's marginal `masses`."""
        place = jnp.clip((jnp.arcsinh(z / 2) + self.reach) / self.step, 0, self.nodes - 1)
        cell = jnp.minimum(jnp.floor(place), self.nodes - 2).astype(int)
        return jnp.clip(_hermite(_cumulative(masses), masses, cell, place - cell), 0.0, 1.0)

    def quantile(self, masses: Array, p: Array) -> Array:
        cumulative = _cumulative(masses)
        cell = jnp.clip(jnp.sum(lax.cummax(cumulative) < p) - 1, 0, self.nodes - 2)
        share = bisect(lambda s: _hermite(cumulative, masses, cell, s) < p, 0.0, 1.0, 32)
        return 2 * jnp.sinh((cell + share) * self.step - self.reach)


def _cumulative(masses: Array) -> Array:
    """The integral up to each node, by Euler–Maclaurin to eighth order."""
    padded, size = jnp.pad(masses, 3), len(masses)
    differences = [padded[3 + k : 3 + k + size] - padded[3 - k : 3 - k + size] for k in (1, 2, 3)]
    correction = (7843 * differences[0] - 1688 * differences[1] + 191 * differences[2]) / 120960
    return jnp.cumsum(masses) - masses / 2 - correction


def _hermite(values: Array, slopes: Array, cell: Array, s: Array) -> Array:
    rise = values[cell + 1] - values[cell]
    return values[cell] + s * rise + s * (1 - s) * ((1 - s) * (slopes[cell] - rise) - s * (slopes[cell + 1] - rise))


def make_grid(dimension: int, nodes: int | None = None) -> Grid:
    if dimension > MAX_GRID_DIMENSION:
        raise ValueError(f"Quadrature is limited to {MAX_GRID_DIMENSION} parameters, but there are {dimension}.")
    count = _NODES[dimension] if nodes is None else nodes | 1
    if count**dimension > MAX_GRID_NODES:
        raise ValueError(f"Quadrature is limited to {MAX_GRID_NODES:,} nodes, but this has {count**dimension:,}.")
    return Grid(dimension, count, _REACH[dimension] + math.log2(count / _NODES[dimension]))
