"""Quantile functions as tables, built once from a log-density, in which a draw is a look-up and a polynomial.

Derflinger, Hörmann and Leydold (2010), *Random variate generation by numerical inversion when only the
density is known*, interpolate the inverse piecewise. Here the tolerance also shrinks with a cell's mass, so
that tails keep their relative accuracy.
"""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._compiling.record import Record
from .axis import Axis
from .measure import FEW_COUNTS, MASS_TOLERANCE, Measure, has_hidden_peak, search_urgency, tails
from .panels import NODES, Panels, refine, whole_numbers
from .quadrature import ACCURATE

_INTERPOLATED = np.array([0, 2, 4, 6, 9, 11, 13, 15])
_TERMS = len(_INTERPOLATED)


class Resolution(NamedTuple):
    """A cell of mass m may misplace `tolerance`·m^`power` of probability; one below `negligible`, all of it."""

    tolerance: float
    power: float
    negligible: float
    splits: int


FINE = Resolution(3e-9, 0.75, 1e-18, 470)
# For a table that belongs to one row of a regression.
COARSE = Resolution(1e-8, 0.5, 1e-12, 105)


def _take(table: Array, index: Array) -> Array:
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _cell_of(starts: Array, u: Array) -> Array:
    """The last cell that starts at or before `u`, by a search without branches."""
    if len(starts) <= 8:
        return jnp.sum(starts[1:] <= u, dtype=jnp.int32)
    index, length, bits = jnp.int32(0), len(starts), lax.bitcast_convert_type(u, jnp.int64)
    while length > 1:
        half = length // 2
        # Positive floats are ordered as their bits. A comparison would compile to an unpredictable jump.
        beyond = (bits - lax.bitcast_convert_type(_take(starts, index + half), jnp.int64)) >> 63
        index, length = index + (half & ~beyond.astype(jnp.int32)), length - half
    return index


def _starts(masses: Array) -> tuple[Array, Array]:
    cumulative = jnp.cumsum(masses)
    return jnp.concatenate([jnp.zeros(1), cumulative[:-1]]) / cumulative[-1], cumulative[-1]


class PointTable(NamedTuple):
    """The quantile function of a law on finitely many `values`, or if those are None on 0, 1, 2, …"""

    starts: Array
    mass: Array
    values: Array | None

    def quantile(self, u: Array) -> Array:
        """For one `u`; NaN if the mass is not 1."""
        index = _cell_of(self.starts, u)
        value = index if self.values is None else self.values[index]
        return jnp.where(jnp.abs(self.mass - 1) <= MASS_TOLERANCE, value, np.nan)


def atom_table(measure: Measure) -> PointTable:
    return PointTable(*_starts(jnp.exp(measure.log_density(measure.atoms))), measure.atoms)


def few_counts_table(measure: Measure) -> PointTable:
    return PointTable(*_starts(jnp.exp(measure.log_density(jnp.arange(float(FEW_COUNTS))))), None)


def _polynomial(coefficients: Array, v: Array) -> Array:
    total = coefficients[_TERMS - 1]
    for k in range(_TERMS - 2, -1, -1):
        total = total * v + coefficients[k]
    return total


def _interpolate(v: Array, values: Array) -> Array:
    """Coefficients, constant first, by the algorithm of Björck and Pereyra."""
    index = np.arange(_TERMS)
    for k in range(1, _TERMS):
        values = jnp.where(index >= k, (values - jnp.roll(values, 1)) / (v - jnp.roll(v, k)), values)
    for k in range(_TERMS - 2, -1, -1):
        values = jnp.where((index >= k) & (index < _TERMS - 1), values - v[k] * jnp.roll(values, -1), values)
    return values


class QuantileTable(Record):
    """Each row of `cells` has its start, 1/mass, origin and width, and then the polynomial that gives the
    share of the width from the share of the mass.

    An atom has width 0 and its value as origin. A narrow cell of counts has its cumulative shares instead of
    a polynomial. `error` bounds the misplaced probability.
    """

    axis: Axis
    starts: Array
    cells: Array
    mass: Array
    error: Array
    discrete: bool = eqx.field(static=True)

    @property
    def usable(self) -> Array:
        return (jnp.abs(self.mass - 1) <= MASS_TOLERANCE) & (self.error <= ACCURATE)

    def quantile(self, u: Array) -> Array:
        """For one `u`; NaN if the table is not usable."""
        # XLA stores the result of a division, which keeps the look-ups out of the loops that it can vectorise.
        one = jnp.where(self.usable, 1.0, np.nan)
        u = u / one
        cell = _take(self.cells, _cell_of(self.starts, u))
        v, origin, width = jnp.clip((u - cell[0]) * cell[1], 0.0, 1.0), cell[2], cell[3]
        moved = width * jnp.clip(_polynomial(cell[4:], v), 0.0, 1.0)
        if self.discrete:
            steps = jnp.where(width <= NODES, jnp.sum(cell[4:] <= v), jnp.floor(moved))
            x = origin + jnp.minimum(steps, width - 1)
        else:
            # Mass that lies nearer to an end than floats resolve goes to the last float inside.
            lower, upper = self.axis.lower, self.axis.upper
            inside = jnp.maximum(jnp.nextafter(lower, upper), lower + 1e-307), jnp.nextafter(upper - 1e-307, lower)
            x = jnp.where(width == 0, origin, jnp.clip(self.axis.point((origin + moved) / one)[0], *inside))
        return x / one


class _Cell(NamedTuple):
    mass: Array
    error: Array
    urgency: Array
    peaked: Array
    row: Array


def quantile_table(measure: Measure, resolution: Resolution = FINE) -> QuantileTable:
    """The table of a law on an interval, with or without atoms, or on the counts."""
    axis, smooth, atoms = measure.axis(), measure.between_atoms(), measure.atoms
    edges, atom_masses = measure.edges(axis), jnp.exp(measure.log_density(atoms))
    if not measure.discrete:
        horizon, beyond = edges[np.array([0, -1])], tails(measure, axis)
        further = jnp.maximum(jnp.log(beyond.mass / resolution.negligible), 0.0) / beyond.rate
        edges = jnp.concatenate([horizon[:1] - further[0], edges, horizon[1:] + further[1]])

    def assess(a: Array, b: Array) -> _Cell:
        rule = measure.rule(axis, a, b)
        log_density = smooth.log_density(rule.x)
        density, (origin, width) = jnp.exp(log_density) * rule.slope, (a, b - a)
        if measure.discrete:
            origin, width = whole_numbers(axis, a, b)
        else:
            side = (a >= 0).astype(int)
            depth = jnp.abs(a + width * rule.place - horizon[side])
            extended = (b <= horizon[0]) | (a >= horizon[1])
            density = jnp.where(extended, width * beyond.height[side] * jnp.exp(-beyond.rate[side] * depth), density)
            rule = rule._replace(rounding=jnp.where(extended, 0.0, rule.rounding))
        cumulative = rule.partial @ density
        mass = jnp.maximum(cumulative[-1], 0.0)
        shares = jnp.where(np.arange(NODES) == 0, 0.0, cumulative / mass)
        coefficients = _interpolate(shares[_INTERPOLATED], jnp.asarray(rule.place)[_INTERPOLATED])
        miss = jnp.max(jnp.abs(_polynomial(coefficients, shares) - rule.place))
        coefficients = jnp.where(miss < 0.01, coefficients, np.arange(_TERMS) == 1)
        error = jnp.where(miss < 0.01, miss * jnp.max(density), mass) + rule.error(density[:, None])[0][0]
        if measure.discrete:
            coefficients = jnp.where(width <= NODES, cumulative / mass, jnp.pad(coefficients, (0, NODES - _TERMS)))
            error = jnp.where(width <= NODES, 0.0, error)
        excess = error / (resolution.tolerance * mass**resolution.power)
        worth = (excess > 1) & (mass > resolution.negligible) & (error > 4 * rule.rounding * mass)
        row = jnp.concatenate([jnp.stack([origin, width]), coefficients])
        return _Cell(mass, error, jnp.where(worth, error / mass**0.5, 0.0), has_hidden_peak(log_density), row)

    def urgency(panels: Panels[_Cell]) -> Array:
        found = panels.found
        searching = search_urgency(panels, panels.total(found.mass) + jnp.sum(atom_masses), found.peaked)
        return jnp.where(panels.total(found.urgency) > 0, found.urgency, searching)

    panels = refine(assess, edges, urgency, resolution.splits)
    found = panels.found
    masses = jnp.concatenate([atom_masses, jnp.where(panels.alive, found.mass, 0.0)])
    rows = jnp.concatenate([jnp.zeros((len(atoms), found.row.shape[1])).at[:, 0].set(atoms), found.row])
    places = jnp.concatenate([jnp.clip(axis.position(atoms), -1e300, 1e300), panels.a])
    order = jnp.argsort(jnp.where(masses > 0, places, np.inf))[: len(masses) - resolution.splits]
    masses = masses[order]
    starts, mass = _starts(masses)
    starts = jnp.where(masses > 0, starts, np.inf)
    cells = jnp.concatenate([jnp.stack([starts, mass / masses], 1), rows[order]], 1)
    return QuantileTable(axis, starts, cells, mass, panels.total(found.error), measure.discrete)
