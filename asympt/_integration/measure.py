"""A law on the line, given by its log-density and support: what quadrature and inversion both start from."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._compiling.precision import EPS
from .._inputs.domains import Counts, Domain, Finite, WithAtoms
from .axis import Axis, locate
from .panels import LARGEST_COUNT, NODES, Panels, Rule, continuous_rule, discrete_rule

MASS_TOLERANCE = 1e-6
# Counts are first tried as if they stopped here.
FEW_COUNTS = 256

_NOTHING = np.zeros(0)
_EDGES = np.array([0.7, 1.4, 2.1, 3.0, 6.0, 12.0, 30.0, np.inf])


class Measure(NamedTuple):
    """`logf` maps one number to its log-density; where that is not finite, there is no mass.

    `hints` are places where mass may lie. `knots` are places of possible kinks, jumps or modes.
    """

    logf: Callable[[Array], Array]
    support: Domain
    hints: Any = _NOTHING
    knots: Any = _NOTHING

    @property
    def discrete(self) -> bool:
        return isinstance(self.support, Counts)

    @property
    def atoms(self) -> Array:
        support = self.support.atoms if isinstance(self.support, WithAtoms) else self.support
        return jnp.asarray(support.values if isinstance(support, Finite) else _NOTHING, float)

    @property
    def ends(self) -> tuple[Array, Array]:
        support: Any = self.support.interval if isinstance(self.support, WithAtoms) else self.support
        lower, upper = (0.0, np.inf) if self.discrete else (support.lower, support.upper)
        return jnp.asarray(lower, float).reshape(()), jnp.asarray(upper, float).reshape(())

    def contains(self, x: Array) -> Array:
        at_atom = jnp.any(x == self.atoms)
        if isinstance(self.support, Finite):
            return at_atom
        lower, upper = self.ends
        return at_atom | ((x >= lower) & (x <= upper) & ((x == jnp.floor(x)) | (not self.discrete)))

    def log_density(self, x: Array) -> Array:
        """`logf` on a vector of points, with −∞ for whatever is not finite."""
        values = jax.vmap(self.logf)(x)
        return jnp.where(jnp.isfinite(values), values, -np.inf)

    def between_atoms(self) -> "Measure":
        """The measure with `logf` cleared at the atoms, where it is no density."""
        if not isinstance(self.support, WithAtoms):
            return self
        return self._replace(logf=lambda x: jnp.where(jnp.any(x == self.atoms), -np.inf, self.logf(x)))

    def axis(self) -> Axis:
        logf, knots = self.between_atoms().logf, jnp.asarray(self.knots)
        if self.discrete:
            hints = jnp.concatenate([self.hints, knots]) + 0.5
            return locate(lambda x: jnp.where(x < LARGEST_COUNT, logf(jnp.floor(x)), -np.inf), *self.ends, hints)
        # A knot may be the very edge of the mass, so the search looks to either side.
        return locate(logf, *self.ends, jnp.concatenate([self.hints, knots * (1 - 1e-12), knots * (1 + 1e-12)]))

    def edges(self, axis: Axis) -> Array:
        """The first panels, out to the axis's horizon."""
        least, greatest = axis.horizon()[0]
        knots = [self.knots, self.atoms]
        if self.discrete:
            greatest, knots = axis.position(LARGEST_COUNT), [self.knots, np.array([NODES + 0.5])]
        edges = jnp.concatenate([-_EDGES, np.zeros(1), _EDGES, axis.position(jnp.concatenate(knots))])
        return jnp.clip(jnp.sort(edges), least, greatest)

    def rule(self, axis: Axis, a: Array, b: Array) -> Rule:
        return (discrete_rule if self.discrete else continuous_rule)(axis, a, b)


class Tails(NamedTuple):
    """What lies beyond the two horizons, as a power law: in τ, the further change in log distance, the
    density is `height`·exp(−`rate`·τ). It was read at the points `x`, (2, 4), which lie at `depth` τ."""

    x: Array
    depth: Array
    height: Array
    rate: Array

    @property
    def mass(self) -> Array:
        return self.height / self.rate

    def weights(self, count: int) -> Array:
        """Weights on the first `count` points that are exact for polynomials in τ. They may be negative."""
        columns = []
        for j in range(count):
            # The coefficients of a Lagrange polynomial in rate·τ, whose k-th moment is k!.
            z = self.depth * self.rate[:, None]
            coefficients: list[Any] = [jnp.ones(2)]
            for i in set(range(count)) - {j}:
                pairs: Any = zip([0.0, *coefficients], [*coefficients, 0.0], strict=True)
                coefficients = [(raised - z[:, i] * kept) / (z[:, j] - z[:, i]) for raised, kept in pairs]
            columns.append(self.mass * sum(c * (1, 1, 2, 6)[k] for k, c in enumerate(coefficients)))
        return jnp.where(self.height[:, None] > 0, jnp.stack(columns + [jnp.zeros(2)] * (4 - count), 1), 0.0)


def tails(measure: Measure, axis: Axis) -> Tails:
    ends, gap = jnp.stack([axis.lower, axis.upper])[:, None], axis.horizon()[1][:, None]
    outwards, infinite = np.array([[-1.0], [1.0]]), jnp.isinf(ends)
    origin, growth = jnp.where(infinite, axis.centre, ends), jnp.where(infinite, 1.0, -1.0)
    step = jnp.where(infinite, 3.0, jnp.minimum(3.0, jnp.log(gap / (EPS * jnp.abs(ends))) / 4))
    x = origin + outwards * growth * gap * jnp.exp(growth * step * np.arange(4.0)[None, :])
    # Distances are taken again from the rounded points, where the density is really read.
    distance = jnp.abs(x - origin)
    depth = growth * jnp.log(distance / gap)
    heights = measure.log_density(x.ravel()).reshape(2, 4) + jnp.log(distance)
    rate = jnp.minimum((heights[:, 0] - heights[:, 3]) / (depth[:, 3] - depth[:, 0]), 1e3)
    present = heights[:, 0] > -700
    rate = jnp.where(present, jnp.maximum(rate, 1e-12), 1.0)
    return Tails(x, depth, jnp.where(present, jnp.exp(heights[:, 0] + rate * depth[:, 0]), 0.0), rate)


def has_hidden_peak(log_density: Array) -> Array:
    """Whether a node stands far above a neighbour and below neither, so that the true peak may be much higher."""
    left, middle, right = log_density[:-2], log_density[1:-1], log_density[2:]
    return jnp.any(middle > jnp.maximum(jnp.maximum(left, right), jnp.minimum(left, right) + 3))


def search_urgency(panels: Panels[Any], mass: Array, peaked: Array) -> Array:
    """Where to look when the panels are accurate and yet mass is missing: at hidden peaks, then everywhere."""
    width = (panels.b - panels.a) / (1 + jnp.abs(panels.a + panels.b) / 8) ** 2
    return jnp.where(mass < 1 - MASS_TOLERANCE / 100, jnp.where(peaked & (width > 1e-12), 1e3, 0.0) + width, 0.0)
