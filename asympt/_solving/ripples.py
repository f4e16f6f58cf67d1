"""Functions whose many small jumps no smoothed path leads through: surplus moments, and opaque operations.

Their criterion is a smooth one with ripples on it. Steps with the measured bread find the smooth one's optimum, and a
fixed pattern of points around that finds a good ripple. No point is sought on a jump, so rounding decides nothing.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._numerics.linalg import diagonal, unit_diagonal
from .gaps import switches_of
from .goals import MOMENTS
from .linearisation import linearise
from .merit import merit_at
from .objective import Objective
from .roughness import Roughness, no_roughness, only_if, solution_from, sums_between_switches
from .solution import Task

# The bread is measured this many times, with some steps after each but the last.
_ROUNDS, _STEPS = 3, 4
# Patterns of so many points, each about the best so far, with radii as shares of the distance that is allowed.
_POINTS, _RADII = 48, np.array([0.6, 0.4, 0.2, 0.1, 0.05])
# The longest Newton step that an estimate among ripples may leave, squared and in standard errors.
MAX_SLACK = 0.1


def has_ripples(objective: Objective) -> bool:
    """Where a maximand is curved in its sides, rounding a switch can raise a bump that would hold a path."""
    program, switches = objective.program, switches_of(objective)
    return program.goal == MOMENTS or switches.opaque or (program.maximises and switches.curved_in_sides)


def ripple_slack(objective: Objective) -> Array:
    """The squared length, in standard errors, of a Newton step that the ripples alone can call for.

    Even the global optimum of surplus moments that jump is some n^(−1/4) errors from where the step vanishes.
    """
    if objective.program.goal == MOMENTS:
        return jnp.clip(50 / jnp.sqrt(objective.count), 0.1, 1.0)
    return jnp.clip(4 * objective.program.chart.size / objective.count, 1e-3, MAX_SLACK)


def _descend(task: Task, u: Array, found: Roughness, last: Array) -> Array:
    objective, chart, merit = task.objective, task.chart, merit_at(task, u)
    plain = sums_between_switches(task, chart.natural(u))
    sums = plain._replace(bread=plain.bread + found.bread)

    def step_from(u: Array) -> Array:
        here = sums._replace(score=objective.score(chart.natural(u)))
        score, inverse, _ = linearise(task, u, here, free_scale=False)
        return jnp.nan_to_num(inverse @ score)

    def best(points: Array, allowed: Array) -> Array:
        values = lax.map(merit.value, points)
        allowed &= jax.vmap(chart.inside)(points).all(1) & ~jnp.isnan(values)
        return points[jnp.argmax(jnp.where(allowed, values, -np.inf))]

    def along_step(_: Array, u: Array) -> Array:
        lengths = np.array([0.0, 0.1, 0.25, 0.5, 0.75, 1.0, 1.5, 4.0])
        return best(u[None, :] + lengths[:, None] * step_from(u)[None, :], jnp.ones(len(lengths), bool))

    if objective.program.goal == MOMENTS:
        # A line search would stop at the first ripple.
        centre = lax.fori_loop(0, _STEPS, lambda i, u: u + step_from(u) / jnp.maximum(i, 1), u)
        centre = jnp.where(jnp.all(chart.inside(centre)), centre, u)
    else:
        centre = lax.fori_loop(0, _STEPS, along_step, u)
        if not switches_of(objective).opaque:
            return centre

    def among_ripples() -> Array:
        back = jnp.linalg.pinv(chart.jacobian(u), rtol=1e-15)
        variance = back @ solution_from(task, u, sums)[0].sandwich @ back.T
        limit, (scaled, scale) = ripple_slack(objective) * diagonal(variance), unit_diagonal(variance)
        axes = jnp.where(limit[:, None] > 0, scale[:, None] * jnp.linalg.cholesky(scaled + 1e-10 * np.eye(len(u))), 0.0)
        patterns = np.random.default_rng(0).normal(size=(len(_RADII), _POINTS, len(u))) * _RADII[:, None, None]
        patterns[:, 0] = 0.0

        def around(u: Array, pattern: Array) -> tuple[Array, None]:
            points = u[None, :] + jnp.sqrt(ripple_slack(objective)) * pattern @ axes.T
            # Well within the limit, because the bread is measured again at the point that is chosen.
            return best(points, jnp.all(lax.map(step_from, points) ** 2 <= 0.6 * limit[None, :], 1)), None

        return lax.scan(around, centre, patterns)[0]

    return only_if(last, among_ripples, centre)


def across_ripples(task: Task, u: Array, measure: Callable[[Array], Roughness]) -> tuple[Array, Roughness]:
    """The point that is reached from `u`, and its roughness. Where nothing is kinked, that is `u` itself."""

    def advance(state: tuple[Array, Roughness], k: Array) -> tuple[tuple[Array, Roughness], None]:
        u, found = state
        rippled = found.kinked & (has_ripples(task.objective) | found.beyond_kernel)
        u = only_if(rippled, lambda: _descend(task, u, found, k == _ROUNDS - 1), u)
        again = (k == 0) | rippled
        return (u, only_if(again, lambda: measure(u), found)), None

    return lax.scan(advance, (u, no_roughness(task)), jnp.arange(_ROUNDS))[0]
