"""How far each row of the data is from each of the function's switches."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._derivatives.sums import weigh
from .._numerics.linalg import diagonal, irregular
from .._smoothness.switches import Switches
from .objective import Objective
from .solution import Task

# A gap below this share of the typical one is zero: the estimate interpolates that row.
_TOUCHING = 1e-7
# The rounding error of a gap, as a share of the terms that cancel in it.
_ROUNDING = 1e-14
# If θ can take a length to zero, the shortest of n is about 1/n of the typical one, and almost never this much more.
_SHORTEST_LENGTH = 20
# With this share of the rows on a switch, as at a median of 0, the others are too far off to measure a bread.
_HEAP = 0.2


def switches_of(objective: Objective) -> Switches:
    switches = objective.program.switches
    assert switches is not None
    return switches


def raw_gaps(objective: Objective, theta: Array) -> tuple[Array, Array]:
    """The gaps and their sharp sides, each (rows, gaps). A whole sample counts as one row."""
    return objective.map_calls(lambda inputs: switches_of(objective).gaps(theta, inputs))


def with_sides(objective: Objective, sides: Array) -> Objective:
    """The objective with its sides given, (rows, gaps), and no longer set by θ."""
    return dataclasses.replace(objective, program=objective.program.with_given_sides).with_input(sides)


@dataclasses.dataclass(frozen=True)
class Pools:
    """Sums and means within each pool of gaps, over those that are `counted`."""

    objective: Objective
    counted: Array

    @property
    def _of_gaps(self) -> np.ndarray:
        return switches_of(self.objective).pools

    @property
    def _is_one_each(self) -> bool:
        return len(self._of_gaps) == self._of_gaps.max() + 1

    @property
    def weights(self) -> Array | None:
        return self.objective.call_weights

    def spread(self, values: Array | np.ndarray) -> Array:
        """From a value for each pool to one for each gap, (1, gaps)."""
        return jnp.asarray(values if self._is_one_each else values[self._of_gaps])[None, :]

    def by_pool(self, sums: Array) -> Array:
        """From a first axis for the gaps to one for the pools."""
        return sums if self._is_one_each else jax.ops.segment_sum(sums, self._of_gaps, int(self._of_gaps.max()) + 1)

    def _sum(self, values: Array | float, weights: Array | None) -> Array:
        return self.by_pool(jnp.sum(weigh(jnp.where(self.counted, values, 0.0), weights), 0))

    def sum(self, values: Array | float) -> Array:
        return self._sum(values, self.weights)

    def mean(self, values: Array) -> Array:
        return self.sum(values) / (self.sum(1.0) + 1e-300)

    def any(self, flags: Array) -> Array:
        return self.sum(flags) > 0

    @property
    def count(self) -> Array:
        """The number of observations in each pool."""
        if self.objective.sampling and self.weights is not None:
            return self._sum(1.0, (self.weights != 0).astype(float))
        return self.sum(1.0)

    def largest(self, values: Array) -> tuple[Array, Array, Array]:
        """The largest value in each pool, or −∞ if it is empty; its row; and its place among the gaps."""
        present = self.counted if self.weights is None else self.counted & (self.weights != 0)[:, None]
        values = jnp.where(present, values, -np.inf)
        tops, places = jnp.max(values, 0), np.arange(values.shape[1])
        if self._is_one_each:
            return tops, jnp.argmax(values, 0), jnp.asarray(places)
        count = int(self._of_gaps.max()) + 1
        top = jax.ops.segment_max(tops, self._of_gaps, count)
        chosen = jax.ops.segment_max(jnp.where(tops == top[self._of_gaps], places, 0), self._of_gaps, count)
        return top, jnp.argmax(values, 0)[chosen], chosen


class Units(NamedTuple):
    """The typical size of one row's term, and the reciprocal of that of each of its scores."""

    term: Array
    per_score: Array


def measure_units(objective: Objective, theta: Array) -> Units:
    squares = diagonal(objective.meat(theta))
    squares = squares / (objective.mass if objective.meat_weights is None else jnp.sum(objective.meat_weights))
    per_score = jnp.where(squares > 0, lax.rsqrt(squares), 1.0)
    if objective.program.is_likelihood or not objective.program.maximises:
        return Units(jnp.ones(()), per_score)
    size = jnp.sum(weigh(jnp.abs(objective.terms(theta)), objective.weights)) / objective.mass
    return Units(jnp.where(size > 0, size, 1.0), per_score)


def probe_direction(task: Task, theta: Array, units: Units | None) -> Array:
    """A direction without pattern among the parameters that may move, in which each moves by its own scale."""
    scale = jnp.where(theta == 0, 1.0, jnp.abs(theta))
    if units is not None and task.goal.maximises:
        scale = units.term * units.per_score
    if task.free is not None:
        scale = jnp.where(jnp.abs(task.chart.jacobian(task.chart.coordinates(theta))) @ task.movable != 0, scale, 0.0)
    return scale * irregular(len(theta))


class Gaps(NamedTuple):
    """`values`, their sharp `sides` and their `rates` of change along a probe are (rows, gaps).

    Each pool has the rounding error of a gap, `resolution`, and the typical size of one, `scale`.
    """

    values: Array
    sides: Array
    rates: Array
    resolution: Array
    scale: Array

    def pools(self, objective: Objective) -> Pools:
        """Of the gaps that θ moves."""
        return Pools(objective, jnp.isfinite(self.values) & (self.rates != 0))

    def tolerance(self, pools: Pools) -> Array:
        return pools.spread(_TOUCHING * self.scale + self.resolution)

    def touching(self, pools: Pools) -> Array:
        return pools.counted & (jnp.abs(self.values) <= self.tolerance(pools))

    def heaped(self, pools: Pools) -> Array:
        """For each pool, whether a large share of the rows lie on the switch, and none of the others beside it."""
        relative = jnp.abs(self.values) / pools.spread(pools.mean(jnp.abs(self.values)))
        on = pools.mean(relative < _TOUCHING)
        beside = pools.mean((relative >= _TOUCHING) & (relative < 1e3 * _TOUCHING))
        return (on > _HEAP) & (beside == 0) & switches_of(pools.objective).per_row

    def near(self, pools: Pools) -> Array:
        """For each pool, whether rows lie on the switch or on both sides of it."""
        switches = switches_of(pools.objective)
        near = pools.any(self.values < 0) & pools.any(self.values > 0)
        if switches.one_sided.any():
            short = jnp.abs(self.values) < pools.spread(_SHORTEST_LENGTH * self.scale / pools.count)
            near |= switches.one_sided & pools.any(short)
        return (near & switches.per_row) | pools.any(self.touching(pools))


def measure_gaps(task: Task, theta: Array, units: Units | None = None) -> Gaps:
    """Gaps in θ alone, such as a penalty's, have no spread over the rows. Their scale comes from the `units`."""
    objective, switches = task.objective, switches_of(task.objective)
    if units is None and not switches.per_row.all():
        units = measure_units(objective, theta)

    def along(direction: Array) -> tuple[Array, Array, Array]:
        return jax.jvp(lambda theta: raw_gaps(objective, theta), (theta,), (direction,), has_aux=True)

    values, rates, sides = along(probe_direction(task, theta, units))
    # A length of exactly 0 has no slope, but θ moves it all the same.
    pools = Pools(objective, jnp.ones_like(values, bool))
    rates = jnp.where(pools.spread(switches.one_sided & ~switches.per_row) & (values == 0), 1.0, rates)
    pools = Pools(objective, jnp.isfinite(values) & (rates != 0))
    sizes = jnp.abs(rates if units is None and task.free is None else along(theta * irregular(len(theta)))[1])
    resolution = 2 * _ROUNDING * pools.mean(jnp.nan_to_num(sizes))
    # A geometric mean, which neither outliers nor a few interpolated rows move far.
    floor = 1e-4 * jnp.minimum(pools.mean(jnp.abs(values)), resolution / _ROUNDING) + resolution
    scale = jnp.exp(pools.mean(jnp.log(jnp.abs(values) + pools.spread(floor) + 1e-300)))
    if not switches.per_row.all():
        scale = jnp.where(switches.per_row, scale, pools.mean(jnp.abs(rates)))
    return Gaps(values, sides, rates, resolution, jnp.where(scale > 1e-200, scale, 1.0))
