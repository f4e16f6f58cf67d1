"""The short program: damped Newton, which settles regular problems and passes on all the others.

It accepts a point only where the step has vanished and the curvature is definite, well conditioned and
the same as at the point before. Separated data, ridges, boundaries and kinks fail one of those.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._compiling import batching
from .._compiling.precision import EPS
from .._numerics.linalg import diagonal, irregular, matmul, sandwich
from .linearisation import carried, linearise, to_natural, value_of, without_scores
from .objective import Passes
from .solution import FULL_TOLERANCE, Solution, Task, interior_solution
from .status import Status

_MAX_PASSES = 40
_CAUTIOUS_PASSES = 10
# A subsample has at least this many rows, and repays its compilation from this many rows times parameters.
_SUBSAMPLE, _LARGE = 4096, 2**19
# From this many parameters on, the bread costs several times as much as the score.
_MANY_PARAMETERS = 12
_MAX_INFLATION = 1e7


class _Plan(NamedTuple):
    """With a `tolerance` the iteration stops as soon as the step is within it, and proves nothing about the point.

    `inverse` is the inverse bread of some earlier point. With `secant` it is updated from the scores, and no bread
    is computed. `smoothed` marks a kinked problem that has been rounded, and whose whole gain may be tiny.
    """

    tolerance: Array | float | None = None
    inverse: Array | None = None
    secant: bool = False
    smoothed: bool = False


class _Point(NamedTuple):
    z: Array
    value: Array
    score: Array
    inverse: Array
    step: Array
    # A rough standard error of each coordinate, and the squared length of the step in such errors.
    unit: Array
    distance: Array
    sound: Array


class _State(NamedTuple):
    best: _Point
    move: Array
    passes: Array
    settled: Array
    running: Array


def _secant_inverse(before: _Point, move: Array, score: Array) -> Array:
    """Broyden's update: the nearest bread, in standard errors, that explains what `move` did to the score."""
    predicted = before.inverse @ (before.score - score)
    direction = jnp.where(move == 0, 0.0, move / before.unit**2)
    change = jnp.outer(move - predicted, direction @ before.inverse) / (direction @ predicted)
    return before.inverse + jnp.where(direction @ predicted > 0.1 * direction @ move, change, 0.0)


def _third_order_term(before: _Point, now: _Point, move: Array, maximises: bool) -> Array:
    """Chebyshev's correction to the step, with third derivatives from how the bread changed over the last `move`.

    They are known only along that move, which is where most of the next step tends to lie. It saves a pass in six.
    """
    change = matmul(before.inverse, now.score) - now.step
    if maximises:
        along = jnp.sum(now.score * move) / jnp.sum((before.score - now.score) * move)
        small = jnp.abs(jnp.sum(change * now.score)) < jnp.sum(now.step * now.score)
    else:
        along = jnp.sum(now.step * move / now.unit**2) / jnp.sum((move / now.unit) ** 2)
        small = jnp.sum((change / now.unit) ** 2) < now.distance
    return jnp.where(small & (jnp.abs(along) < 1) & before.sound & now.sound, -0.5 * along * change, 0.0)


def _residual_term(before: _Point, now: _Point, move: Array) -> Array:
    """Anderson's correction to a Gauss–Newton step, which converges badly if the moments stay far from zero."""
    change, scaled = (before.step - now.step) / now.unit, move / now.unit
    share = jnp.sum(now.step / now.unit * change) / jnp.sum(change**2)
    convex = jnp.sum(change * scaled) > 0.05 * jnp.sum(scaled**2)
    return jnp.where(convex & (jnp.abs(share) < 3), share * (move - change * now.unit), 0.0)


def _iterate(task: Task, passes: Passes, active: Array, plan: _Plan) -> _State:
    objective, chart, program = task.objective, task.chart, task.objective.program
    count, tolerance = objective.count, plan.tolerance
    largest_scale = objective.mass / count if program.is_likelihood else np.inf
    near: Any = tolerance if plan.smoothed else 1.0
    # A criterion's distances have no known scale, and Gauss–Newton's last step does not square the error.
    quadratic = program.is_likelihood or program.form == "equations"
    enough = task.tolerance if quadratic and plan.inverse is None else FULL_TOLERANCE
    stragglers = batching.straggler_share()

    def advance(state: _State) -> _State:
        best, first = state.best, state.passes == 0
        z = best.z + state.move
        u = task.in_box(z)
        sums = (passes.without_bread if plan.secant else passes)(chart.natural(u))
        score, inverse, inflation = linearise(task, u, sums, free_scale=True)
        if plan.secant:
            inverse, inflation = _secant_inverse(best, state.move, score), jnp.ones(())
        step, value = matmul(inverse, score), value_of(task, sums)
        if sums.spread is None and len(z) > 1 and not (plan.smoothed or plan.secant):
            # Far from a maximum the cross terms mislead, and can throw a mixture into a spurious one.
            early = jnp.isinf(inflation) & (state.passes < _CAUTIOUS_PASSES)
            own = jnp.abs(diagonal(carried(task, u, sums, free_scale=True)[1]))
            step = jnp.where(early, jnp.where(score == 0, 0.0, 0.7 * score / own), step)
        # A bread that was not found one step ago, but on part of the rows, need only be of the same size.
        drift = 0.02 if plan.inverse is None else jnp.where(first, 0.5, 0.02)
        if sums.spread is None:
            scale = jnp.minimum(jnp.abs(value) / count, largest_scale) + 1e-300
            unit = jnp.sqrt(scale * diagonal(inverse))
            distance = jnp.abs(jnp.sum(step * score)) / scale
            steady = jnp.all(jnp.abs(diagonal(inverse - best.inverse)) <= drift * diagonal(inverse))
            # Near the top, rounding in the value can hide a gain that the gradient still shows.
            better = (value > best.value) | ((best.distance < 1e-2 * near) & (distance < 1e-4 * near))
            if tolerance is not None:
                better |= (jnp.sum(score * state.move) >= 0) & (value >= best.value - 8 * EPS * jnp.abs(value))
        else:
            unit = jnp.sqrt(matmul(inverse**2, sums.spread)) + 1e-6 * jnp.abs(z) + 1e-150
            distance = jnp.sum((step / unit) ** 2)
            steady = jnp.all(matmul((inverse - best.inverse) ** 2, sums.spread) <= (drift * unit) ** 2)
            # Deuflhard's test, which does not depend on how the equations are scaled.
            better = jnp.sum((matmul(best.inverse, score) / best.unit) ** 2) < best.distance
            if task.whitener is not None and not plan.smoothed:
                better = (value > best.value) | (distance < jnp.minimum(best.distance, 1e-4))
        better |= best.distance < 1e-8 * near
        trial = _Point(z, value, score, inverse, step, unit, distance, inflation < _MAX_INFLATION)
        accepted = state.running & jnp.isfinite(value + distance) & (first | better)
        if plan.smoothed or plan.secant:
            move = step
        elif task.whitener is None:
            move = step + _third_order_term(best, trial, state.move, program.maximises)
        else:
            move = step + _residual_term(best, trial, state.move)
        best = batching.choose(accepted, trial, best)

        steady &= ~first | (plan.inverse is not None)
        vanished = (distance < enough) | jnp.all(jnp.abs(step) <= 2 * EPS * jnp.abs(z))
        settled = accepted & vanished & steady & trial.sound
        # A zero gradient proves nothing until the curvature has been seen from a second point.
        unproven = (vanished | (distance < 1e-12)) & ~steady
        if tolerance is not None:
            settled, unproven = accepted & ((distance < tolerance) | (plan.secant & vanished)), jnp.array(False)
        move += jnp.where(unproven, (1e-5 * unit + 1e-13 * jnp.abs(z)) * irregular(len(z)), 0.0)
        if chart.bounded.any():
            move = move / jnp.maximum(1.0, jnp.max(jnp.where(chart.bounded, jnp.abs(move), 0.0)) / 2.5)
        move = jnp.where(accepted, move, 0.25 * state.move)
        hopeless = jnp.where(accepted, (distance < 1e-8 * near) & ~trial.sound, first)
        running = state.running & ~settled & ~hopeless
        return _State(best, move, state.passes + 1, state.settled | settled, running)

    z = chart.to_free(task.start)
    if task.free is not None:
        z = jnp.where(task.free, z, 0.0)
    zeros, no = jnp.zeros_like(z), jnp.array(False)
    score = jnp.zeros(len(z) if program.maximises else program.equation_count)
    inverse = jnp.zeros((len(z), len(score))) if plan.inverse is None else plan.inverse
    blank = _Point(z, jnp.array(-np.inf, float), score, inverse, zeros, zeros, jnp.array(np.inf, float), no)
    return lax.while_loop(
        lambda state: (state.passes < _MAX_PASSES) & (batching.share_of_batch(state.running) > stragglers),
        advance,
        _State(blank, zeros, jnp.array(0), no, active),
    )


def _landing(task: Task, end: _State) -> Array:
    return task.in_box(end.best.z + jnp.where(end.settled, end.best.step, 0.0))


def approach(task: Task, tolerance: Array, active: Array) -> Array:
    """A point near the solution of a smoothed problem, or else the best that was found."""
    return _landing(task, _iterate(task, task.objective.passes(), active, _Plan(tolerance, smoothed=True)))


def _head_start(task: Task, passes: Passes, active: Array) -> tuple[Task, Array | None]:
    """For a large sample, the task started nearer its solution, by way of a small part of the rows.

    With many parameters that part's inverse bread then steers passes over all rows that compute only the score,
    and is returned.
    """
    objective, size = task.objective, task.chart.size
    stride = min(objective.length // max(_SUBSAMPLE, 40 * size), 31) | 1
    if objective.program.whole_sample or stride < 5 or objective.length * size < _LARGE:
        return task, None
    columns, weights = jax.tree.map(lambda rows: rows[::stride], (objective.columns, objective.weights))
    part = task._replace(objective=dataclasses.replace(objective, columns=columns, weights=weights))
    rough = _iterate(part, part.objective.passes(), active, _Plan(0.3 * size))
    usable = rough.settled & rough.best.sound
    task = task._replace(start=jnp.where(usable, _landing(task, rough), task.start))
    if size < _MANY_PARAMETERS or task.whitener is not None:
        return task, None
    inverse = jnp.where(usable, rough.best.inverse * part.objective.mass / objective.mass, np.nan)
    close = _iterate(task, passes, active & usable, _Plan(100 * FULL_TOLERANCE, inverse, secant=True))
    return task._replace(start=jnp.where(usable, _landing(task, close), task.start)), inverse


def newton(task: Task, active: Array) -> tuple[Solution, Array]:
    """The best point found, and whether it is settled as a regular solution."""
    objective, chart, program = task.objective, task.chart, task.objective.program
    passes = objective.passes()
    nearer, seen = _head_start(task, passes, active)
    end = _iterate(nearer, passes, active, _Plan(inverse=seen))
    best, settled = end.best, end.settled
    u = _landing(task, end)
    inverse, step = best.inverse, best.step
    if chart.bounded.any():
        slope, _ = chart.free_slopes(u)
        inverse, step = inverse * slope[:, None], step * slope
        inverse = inverse * slope[None, :] if program.maximises else inverse
    inverse = to_natural(task, u, inverse)
    theta = chart.natural(u)
    variance = sandwich(inverse, passes.meat(theta))
    if program.maximises and (seen is not None or not program.is_likelihood):
        # The step is also measured against the sandwich: a criterion has no scale of its own, and the rough
        # comparison of breads could miss separated data, whose scores do not cancel.
        step = step if chart.is_identity else chart.jacobian(u) @ step
        settled &= jnp.all(step**2 <= 1e-12 * diagonal(variance) + (4 * EPS * theta) ** 2)
    if program.form == "maximand":
        settled &= ~jnp.any(without_scores(theta, variance, inverse))
    return interior_solution(task, u, best.value, inverse, variance, jnp.int32(Status.OK)), settled
