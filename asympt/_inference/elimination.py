"""Fits under a smooth restriction, by solving it for some coordinates and leaving the others to the solver."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._compiling.precision import EPS
from .._derivatives.tracing import Inputs
from .._inputs.chart import Chart, make_chart
from .._inputs.domains import Interval
from .._inputs.layout import ravel
from .._numerics.iterations import Progress, Trial, damped_steps
from .._numerics.linalg import diagonal, positive_inverse
from .._smoothness.switches import find_switches
from .._solving.solution import Solution, Task
from .._solving.solve import solve
from .restriction import Restriction

# The squared distance from the target, in standard errors: the aim, and what is enough if rounding stops there.
_MET, _NEARLY_MET = 1e-24, 1e-14
_MAX_TRIALS = 400


def stay_inside(chart: Chart, u: Array, trial: Array, may_touch: Array | bool = False) -> Array:
    """`trial`, with each coordinate going at most nine tenths of the way from `u` to its bound."""
    if not chart.bounded.any():
        return trial
    keep = jnp.where(may_touch, 0.0, 0.1)
    lowest = jnp.where(np.isfinite(chart.lower), chart.lower + keep * (u - chart.lower), -np.inf)
    highest = jnp.where(np.isfinite(chart.upper), chart.upper - keep * (chart.upper - u), np.inf)
    return jnp.clip(trial, lowest, highest)


def sole_coordinates(slopes: Array, metric: Array) -> Array:
    """For each restriction, a mask of the coordinate that it alone depends on, if there is just one."""
    sizes = jnp.abs(slopes) * jnp.sqrt(diagonal(metric))[None, :]
    used = sizes > 1e-9 * jnp.max(sizes, 1, keepdims=True)
    return used & (jnp.sum(used, 1, keepdims=True) == 1)


def shortest_moves(slopes: Array, metric: Array) -> Array:
    """Column j is the least move, for coordinates of variance `metric`, that raises only restriction j, by 1."""
    return metric @ slopes.T @ positive_inverse(slopes @ metric @ slopes.T)[0]


def _room(chart: Chart, u: Array, metric: Array) -> Array:
    """A factor that makes the coordinates near a bound reluctant to move."""
    if not chart.bounded.any():
        return jnp.ones(len(u))
    return jnp.clip(jnp.minimum(u - chart.lower, chart.upper - u) / jnp.sqrt(diagonal(metric) + 1e-300), 1e-3, 1.0)


class _Miss(NamedTuple):
    """A point, the precision of the restriction's values there, and their squared distance from the target."""

    u: Array
    precision: Array
    distance: Array


def meet(restriction: Restriction, target: Array, chart: Chart, u: Array, metric: Array) -> Array:
    """A point near `u` that satisfies the restriction, by damped Gauss-Newton steps; NaN if none is found."""

    def try_move(state: Progress[_Miss]) -> Trial[_Miss]:
        best, u = state.best, jnp.clip(state.best.u + state.move, chart.lower, chart.upper)
        slopes, gap = restriction.box_jacobian(chart, u), restriction(chart.natural(u)) - target
        room = _room(chart, u, metric)
        local = metric * jnp.outer(room, room)
        precision, _ = positive_inverse(slopes @ local @ slopes.T)
        new = _Miss(u, precision, gap @ precision @ gap)
        step = -local @ (gap @ precision @ slopes)
        ahead = stay_inside(chart, u, u + step, jnp.any(sole_coordinates(slopes, metric), 0))
        exact = jnp.all(jnp.abs(gap) <= 16 * EPS * (jnp.abs(slopes) @ jnp.abs(u) + jnp.abs(target)))
        closer = (state.trials == 0) | (gap @ best.precision @ gap < best.distance)
        stalled = ~closer & (best.distance < _NEARLY_MET) & (new.distance < _NEARLY_MET)
        met = exact | stalled | (new.distance < _MET)
        stuck = (~closer & jnp.all(u == best.u)) | jnp.any(jnp.isnan(u))
        return Trial(new, closer | met, ahead - u, met, stuck)

    end = damped_steps(try_move, _Miss(u, jnp.eye(len(target)), jnp.array(np.inf, float)), len(u), _MAX_TRIALS)
    return jnp.where(end.settled, end.best.u, np.nan)


def _pivots(slopes: Array, scale: Array) -> Array:
    """A mask of the coordinates that the restrictions determine best, by Gram-Schmidt with column pivoting."""
    columns = slopes * scale[None, :]

    def pick(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        columns, chosen = state
        best = jnp.argmax(jnp.where(chosen, -1.0, jnp.sum(columns**2, 0)))
        axis = columns[:, best] / jnp.linalg.norm(columns[:, best])
        return columns - jnp.outer(axis, axis @ columns), chosen.at[best].set(True)

    start = columns / jnp.linalg.norm(columns, axis=1, keepdims=True), jnp.zeros(len(scale), bool)
    return lax.fori_loop(0, len(slopes), pick, start)[1]


def solve_eliminated(task: Task, restriction: Restriction, target: Array, metric: Array) -> tuple[Solution, Array]:
    """Solves `task` subject to g(θ) = `target`, from a start that satisfies it.

    Of the solution, only the point, value and status are meaningful. The matrix has the moves of the
    eliminated coordinates that raise each restriction by 1.
    """
    objective, chart, program = task.objective, task.chart, task.objective.program
    scale = jnp.sqrt(diagonal(metric))
    pivots = _pivots(restriction.box_jacobian(chart, task.start), scale * _room(chart, task.start, metric))
    given = restriction, target, jnp.where(pivots, scale**2, 0.0)
    treedef: Any
    extra, treedef = jax.tree.flatten(given)

    def complete(v: Array, restriction: Restriction, target: Array, variances: Array) -> tuple[Array, Array]:
        found = meet(*lax.stop_gradient((restriction, target)), chart, *lax.stop_gradient((v, jnp.diag(variances))))
        moves = lax.stop_gradient(shortest_moves(restriction.box_jacobian(chart, found), jnp.diag(variances)))
        u = jnp.where(variances > 0, found, v)
        # These steps move nothing, but each makes one more order of derivatives that of the implicit function.
        for _ in range(2):
            value = restriction(chart.natural(u))
            u = u - moves @ (value - lax.stop_gradient(value))
        return u, moves

    def call(v: Array, inputs: Inputs, *extra: Array) -> Array:
        u, _ = complete(v, *treedef.unflatten(extra))
        return program.output(chart.natural(u), inputs).reshape(program.trace.shape)

    layout, extra = ravel(np.zeros(chart.size))[1], list(map(jnp.asarray, extra))
    trace = program.trace.composed(call, captured=list(map(jax.typeof, extra)), size=chart.size)
    reduced = dataclasses.replace(
        program,
        layout=layout,
        chart=make_chart(Interval(chart.lower, chart.upper), layout),
        trace=trace,
        formula=None,
        derivatives=None,
        switches=program.switches and find_switches(trace, chart.lower >= 0, program.whole_sample, None),
    )
    captured = (*objective.captured, *extra)
    objective = dataclasses.replace(objective, program=reduced, captured=captured)
    solution = solve(task._replace(objective=objective, free=task.movable & ~pivots))
    u, moves = complete(solution.point, *given)
    return solution._replace(point=u), moves
