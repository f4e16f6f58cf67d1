"""The solver's entry point, and the derivative of its answer."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._compiling import batching
from .._compiling.staging import is_traced, stored
from .._numerics.linalg import with_identity
from .linearisation import linearise, to_natural, value_of
from .merit import merit_at
from .newton import newton
from .nonsmooth import follow_quickly, follow_thoroughly, with_breaks
from .objective import Passes, Sums
from .roughness import roughness_of, with_missed_share
from .search import search
from .solution import Solution, Task
from .special_values import nudged
from .status import Status, first_status
from .verdict import judge


def input_status(task: Task) -> Array:
    return first_status(
        (~task.objective.is_valid(), Status.INVALID_DATA),
        (~jnp.all(task.chart.inside(task.start)), Status.INVALID_START),
    )


def solve(task: Task) -> Solution:
    """Solves `task`, and says in the status what was found. It never raises on account of the values."""
    fixed_task = lax.stop_gradient(task)
    if is_traced(task.objective.columns):
        columns = stored(fixed_task.objective.columns)
        fixed_task = fixed_task._replace(objective=dataclasses.replace(fixed_task.objective, columns=columns))
    invalid = input_status(fixed_task)
    usable = invalid == int(Status.OK)
    program = task.objective.program
    if program.lacks_curvature:
        quick, settled = follow_quickly(fixed_task, usable)
    else:
        quick, settled = newton(fixed_task, usable)
        if program.switches:
            quick, settled = with_breaks(fixed_task, quick, settled)
    quick = batching.choose(usable, quick, failed(quick, invalid))
    settled |= ~usable

    def thorough() -> Solution:
        if program.lacks_curvature:
            return follow_thoroughly(fixed_task, None, ~settled)
        merit = merit_at(fixed_task, fixed_task.start)
        smooth = judge(merit, search(merit, quick.point, ~settled))
        return follow_thoroughly(fixed_task, smooth, ~settled) if program.switches else smooth

    return with_implicit_derivative(batching.escalate(settled, quick, thorough), task)


def sums_at(task: Task, theta: Array, passes: Passes | None = None) -> Sums:
    """A pass at any θ, with a bread that includes the kinks' share and is right at special values of θ.

    A caller that makes several gives the objective's `passes`, so that the rows are prepared once.
    """
    plain = (passes or task.objective.passes())(nudged(task.objective.program, theta))
    return with_missed_share(task, theta, plain)[0] if task.objective.program.switches else plain


def failed(solution: Solution, status: Array) -> Solution:
    blank = jax.tree.map(lambda x: jnp.full_like(x, np.nan) if x.dtype == float else x, solution)
    return blank._replace(status=status, involved=jnp.zeros_like(solution.involved))


@jax.custom_jvp
def with_implicit_derivative(solution: Solution, task: Task) -> Solution:
    """`solution`, moving with the task's data and captured values as the implicit function theorem says."""
    return solution


def _stationarity(u: Array, task: Task) -> Array:
    def score(u: Array) -> Array:
        return task.objective.score(task.chart.natural(u))

    if task.whitener is None:
        return task.goal.scores_along(score(u), task.chart.jacobian(u))
    return (task.whitener @ score(u)) @ (task.whitener @ jax.jacfwd(score)(u))


@with_implicit_derivative.defjvp
def _implicit_rule(primals: tuple[Solution, Task], tangents: tuple[Solution, Task]) -> tuple[Solution, Solution]:
    solution, task = with_implicit_derivative(*primals), primals[1]
    u, task_move = solution.point, tangents[1]
    free = task.movable & ~solution.at_bound
    held_move = jnp.where(task.movable, 0.0, task_move.start)
    _, push = jax.jvp(_stationarity, (u, task), (held_move, task_move))
    slope = with_identity(jax.jacfwd(_stationarity)(u, task), free)
    move = held_move - jnp.linalg.inv(slope) @ jnp.where(free, push, 0.0)

    def restate(u: Array, task: Task) -> dict[str, Array]:
        objective, theta = task.objective, task.chart.natural(u)
        value = objective.total(theta) if objective.program.maximises else None
        sums = Sums(objective.score(theta), -jax.jacfwd(objective.score)(theta), value, None)
        inverse = to_natural(task, u, linearise(task._replace(free=free), u, sums, free_scale=False).inverse)
        variance = objective.meat(theta, through=inverse)
        return {"theta": theta, "value": value_of(task, sums), "inverse_bread": inverse, "sandwich": variance}

    _, moves = jax.jvp(restate, (u, task), (move, task_move))
    moves["point"] = move
    if task.objective.program.switches is not None:
        # The derivatives above see neither the rows that hold the estimate on a kink nor the kinks' share of the bread.
        factor = jnp.where(roughness_of(*lax.stop_gradient((task, solution.theta))).is_broken, np.nan, 1.0)
        moves |= {name: factor * moves[name] for name in ("theta", "point", "inverse_bread", "sandwich")}
    return solution, tangents[0]._replace(**moves)
