"""Measures what breaks at each switch, by taking one of the user's own rows across it."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._derivatives.sums import weigh
from .._numerics.linalg import irregular
from .gaps import Gaps, Units, probe_direction, raw_gaps, switches_of, with_sides
from .objective import Objective
from .solution import Task

# The function is compared at 1 and 3 such steps on each side of the switch, as a share of the typical gap.
_STEP = 1e-9
# A change across the switch is a jump if it is this many times those beside it, and this share of a row's term.
_ABRUPT, _SMALLEST_JUMP = 30, 1e-5
# Sharp sides are moved inwards by this, so that a later `clip` at exactly their value has one slope.
_INWARDS = 1e-9
_NEWTON_STEPS = 6


class Breaks(NamedTuple):
    """For each pool of gaps: whether the score jumps there, the maximand does, or it stops being finite.

    A switch that could not be crossed is not `known`.
    """

    kink: Array
    jump: Array
    wall: Array
    known: Array


def _calls_unweighted(objective: Objective) -> Objective:
    return objective if objective.call_weights is None else dataclasses.replace(objective, weights=None)


def pull_of_sides(objective: Objective, theta: Array, sides: Array, units: Units) -> Array:
    """The slope in each side, (rows, gaps), of the unweighted maximand or of a sum of the equations."""
    objective = _calls_unweighted(objective)

    def total(sides: Array) -> Array:
        given = with_sides(objective, sides)
        totals = jnp.sum(weigh(given.terms(theta), given.weights), 0)
        return totals if objective.program.maximises else totals @ (units.per_score * irregular(len(totals)))

    return jax.grad(total)(sides)


def _jumps(values: Array) -> Array:
    far_left, left, right, far_right = values
    beside = jnp.abs(left - far_left) + jnp.abs(far_right - right)
    return jnp.abs(right - left) > _ABRUPT * beside + _SMALLEST_JUMP + 1e-12 * jnp.abs(left)


def measure_breaks(task: Task, theta: Array, gaps: Gaps, units: Units) -> Breaks:
    """The row that is taken across is the one whose score seems to jump most for its distance from the switch."""
    objective, program, switches = task.objective, task.objective.program, switches_of(task.objective)
    pools, direction = gaps.pools(objective), probe_direction(task, theta, units)
    pull = jnp.abs(pull_of_sides(objective, theta, gaps.sides + _INWARDS * (1 - 2 * gaps.sides), units))
    distance = jnp.abs(gaps.values) / pools.spread(gaps.scale) + 1e-100
    # At a kink of a maximand the pull itself is in proportion to the distance.
    promise = (jnp.nan_to_num(pull, nan=1.0) + 1e-30) / distance ** (2 if program.maximises else 1)
    best, rows, places = pools.largest(promise)
    mix = units.per_score * irregular(len(units.per_score))

    def cross(chosen: tuple[Array, Array, Array]) -> Breaks:
        row, place, step = chosen
        part = _calls_unweighted(objective.calls(row[None]))

        def newton(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            t, _, before = state
            gap, rate = jax.jvp(lambda at: raw_gaps(part, at)[0][0, place], (theta + t * direction,), (direction,))
            rate = jnp.where(rate == 0, before, rate)
            return t - gap / rate, gap, rate

        t, gap, rate = lax.fori_loop(0, _NEWTON_STEPS, newton, (jnp.zeros(()), jnp.zeros(()), gaps.rates[row, place]))

        def value_and_score(k: Array) -> tuple[Array, Array]:
            at = theta + (t + k * step / rate) * direction
            if not program.maximises:
                return jnp.zeros(()), part.total(at) @ mix
            value, slope = jax.jvp(part.total, (at,), (mix,))
            return value / units.term, slope

        values, scores = jax.vmap(value_and_score)(jnp.array([-3.0, -1.0, 1.0, 3.0]))
        finite, found = jnp.isfinite(values + scores), jnp.abs(gap) < step / 2
        wall = found & (jnp.isfinite(values[1]) != jnp.isfinite(values[2]))
        known = found & (jnp.all(finite) | wall)
        jump = known & ~wall & _jumps(values)
        return Breaks(known & ~wall & ~jump & _jumps(scores), jump, wall, known)

    chosen = rows, places, _STEP * gaps.scale + 100 * gaps.resolution
    found = lax.map(cross, chosen) if program.whole_sample and len(rows) > 1 else jax.vmap(cross)(chosen)
    # A line passes through the apex of a cone only if the length is that of a single number.
    unknown = ~found.known & (best > -np.inf) & ~switches.is_wall & ~(switches.one_sided & switches.per_row)
    # Taking a switch for a kink where there is none adds only a little noise to the bread.
    return found._replace(kink=found.kink | unknown, wall=found.wall | switches.is_wall)
