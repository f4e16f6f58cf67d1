"""Problems with kinks, jumps or walls: follows the optimum of a smoothed version as the smoothing vanishes."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._compiling import batching
from .._derivatives.switches import Break
from .._numerics.linalg import MAX_INFLATION, diagonal
from .kernel_bread import Gaps, crossed, kink_bread, mean_over_rows, measure_gaps
from .linearisation import linearise, to_natural, value_of
from .merit import MeritFunction, merit_at
from .newton import approach
from .solution import Solution, Task
from .status import Status, estimate_is_valid, first_status
from .trust_region import climb, plain_frame

_SHRINK = 0.1
_STAGES = 10
_RIPPLES = 4

# From a smoothed task, its width as a share of the mean gap, and whether to run, to that task's solution.
Stage = Callable[[Task, Array, Array], Array]


def _kinds(task: Task, kind: Break, per_row: bool = True) -> np.ndarray:
    return np.array([s.kind is kind and s.per_row == per_row for s in task.objective.program.switches])


def _smoothed(task: Task, start: Array, widths: Array) -> Task:
    objective = task.objective
    rounded = dataclasses.replace(
        objective, program=objective.program.rounded.program, captured=(*objective.captured, widths)
    )
    return task._replace(objective=rounded, start=start)


class _Path(NamedTuple):
    u: Array
    previous: Array
    widths: Array


def _follow(task: Task, stage: Stage, first_width: float, active: Array) -> tuple[Array, Task]:
    """The limit of the path, and the last smoothed task, whose start is its solution."""
    objective, chart, walls = task.objective, task.chart, _kinds(task, Break.WALL)
    # More moments than parameters cannot all cross zero at once, so finer smoothing would only add local optima.
    finest = 1 / objective.count if objective.program.form == "moments" else 0.0

    def ahead(path: _Path, share: Array | float) -> Array:
        # Near its end the path is a straight line in the width.
        guess = path.u + share * (path.u - path.previous)
        usable = jnp.all(chart.inside(guess))
        if walls.any():
            usable &= jnp.isfinite(objective.total(chart.natural(guess)))
        return jnp.where(usable, guess, path.u)

    def advance(k: Array, path: _Path) -> _Path:
        relative = jnp.maximum(first_width * _SHRINK ** jnp.maximum(k - 1, 0), finest)
        gaps = measure_gaps(objective, chart.natural(path.u))
        # The first two stages learn the gaps' scale, which at the start may be far too large.
        scale = jnp.where(k < 2, jnp.maximum(gaps.scale, 1e9 * gaps.resolution), path.widths[1])
        widths = jnp.where(walls, relative, relative * scale)
        start = ahead(path, jnp.where((k > 3) & (relative > finest), _SHRINK, 0.0))
        # An outlier adds to the value but not to what a stage can gain.
        share = jnp.min(scale / jnp.maximum(mean_over_rows(objective, jnp.abs(gaps.values)), scale))
        return _Path(
            stage(_smoothed(task, start, widths), relative * share, active), path.u, jnp.stack([widths, scale])
        )

    start = jnp.asarray(task.start)
    path = lax.fori_loop(0, _STAGES, advance, _Path(start, start, jnp.ones((2, len(walls)))))
    limit = ahead(path, (1 - 1e-4 * walls.any()) * _SHRINK / (1 - _SHRINK))
    if objective.program.form == "moments":
        limit = _across_ripples(task, limit)
        return limit, _smoothed(task, limit, path.widths[0])
    return limit, _smoothed(task, path.u, path.widths[0])


def _across_ripples(task: Task, u: Array) -> Array:
    """Moves on from a local optimum of moments that jump, along steps by the kernel bread, while that gains."""
    objective, chart, merit = task.objective, task.chart, MeritFunction(task, task.whitener)
    theta = chart.natural(u)
    sums = objective.passes()(theta)
    sums = sums._replace(bread=sums.bread + kink_bread(objective, theta, measure_gaps(objective, theta)))
    inverse = linearise(task, u, sums, free_scale=False).inverse

    def advance(_: Array, u: Array) -> Array:
        step = jnp.nan_to_num(inverse @ objective.score(chart.natural(u)))
        points = u[None, :] + np.linspace(0, 1.25, 6)[:, None] * step[None, :]
        values = lax.map(merit.value, points)
        return points[
            jnp.argmax(jnp.where(jax.vmap(chart.inside)(points).all(1) & ~jnp.isnan(values), values, -np.inf))
        ]

    return lax.fori_loop(0, _RIPPLES, advance, u)


def _assess(task: Task, u: Array, last: Task | None) -> tuple[Solution, Gaps]:
    """The solution at `u` with the kinks' share of the bread. `last` supplies the score if `u` is on a kink."""
    objective, chart = task.objective, task.chart
    theta = chart.natural(u)
    sums, gaps = objective.passes()(theta), measure_gaps(objective, theta)
    value = value_of(task, sums)
    score = sums.score if last is None else last.objective.score(chart.natural(last.start))
    sums = sums._replace(score=score, bread=sums.bread + kink_bread(objective, theta, gaps))
    gap = jnp.abs(u - chart.nearest_bound(u))
    at_bound = (
        task.movable & (gap <= 1e-8 * jnp.abs(u - task.start)) if chart.bounded.any() else jnp.zeros(len(u), bool)
    )
    score, inverse, inflation = linearise(task._replace(free=task.movable & ~at_bound), u, sums, free_scale=False)
    step, inverse = chart.jacobian(u) @ (inverse @ score), to_natural(task, u, inverse)
    variance = objective.meat(theta, through=inverse)

    # One row's jump moves the estimate by about 1/√n of an error, and the score must be well within that.
    # Even the global optimum of surplus moments that jump is some n^(−1/4) errors from where the step vanishes.
    surplus = objective.program.form == "moments"
    slack = jnp.clip(50 / jnp.sqrt(objective.count), 0.1, 1.0) if surplus else 1e-3 / objective.count
    stationary = jnp.all(step**2 <= slack * diagonal(variance) + (1e-12 * theta) ** 2)
    on_gap = crossed(objective, gaps)
    irregular = jnp.any(on_gap & (_kinds(task, Break.JUMP) | _kinds(task, Break.KINK, per_row=False)))
    status = first_status(
        (~jnp.isfinite(value), Status.NOT_CONVERGED),
        (~(inflation < MAX_INFLATION), Status.NOT_IDENTIFIED),
        (~stationary, Status.NOT_CONVERGED),
        (jnp.any(at_bound), Status.BOUNDARY),
        (irregular, Status.NOT_REGULAR),
    )
    u = jnp.where(at_bound, chart.nearest_bound(u), u)
    return Solution(chart.natural(u), u, value, inverse, variance, status, at_bound, at_bound.astype(float)), gaps


def follow_quickly(task: Task, active: Array) -> tuple[Solution, Array]:
    """The short program for a problem that is piecewise linear, where plain Newton has nothing to work with."""

    def stage(smoothed: Task, relative: Array, active: Array) -> Array:
        maximises = smoothed.objective.program.maximises
        return approach(smoothed, 1e-2 * relative if maximises else 1e-4 / task.objective.count, active)

    solution, _ = _assess(task, *_follow(task, stage, 0.3, active))
    return solution, solution.status == Status.OK.value


def with_breaks(task: Task, smooth: Solution) -> Solution:
    """A solution that was found between the breaks, with the bread and the verdict that they call for."""
    if not (_kinds(task, Break.KINK) | _kinds(task, Break.JUMP)).any():
        return smooth
    solution, gaps = _assess(task, smooth.point, None)
    return batching.choose(
        (smooth.status == Status.OK.value) & jnp.any(crossed(task.objective, gaps)), solution, smooth
    )


def _off_walls(task: Task, u: Array) -> Array:
    """A point near `u` that touches no wall, for a barrier to start from: back towards the start, or downhill."""
    objective, chart = task.objective, task.chart
    slope = jnp.where(task.movable, objective.score(chart.natural(u)) @ chart.jacobian(u), 0.0)
    downhill = -jnp.sign(slope) * jnp.where(u == 0, 1.0, jnp.abs(u))
    aside = jnp.where(task.movable & (slope == 0), 0.3 * jnp.min(jnp.where(slope != 0, jnp.abs(downhill), np.inf)), 0.0)
    moves = [0 * u, 0.1 * (task.start - u), *(t * (downhill + k * aside) for t in (0.1, 1e-4) for k in (-1, 1))]

    def clear(point: Array) -> Array:
        theta = chart.natural(point)
        touched = mean_over_rows(objective, measure_gaps(objective, theta).touching) > 0
        return jnp.isfinite(objective.total(theta)) & ~jnp.any(touched & _kinds(task, Break.WALL))

    points = u[None, :] + jnp.stack(moves)
    return points[jnp.argmax(lax.map(clear, points) & jnp.all(lax.map(chart.inside, points), 1))]


def follow_thoroughly(task: Task, smooth: Solution | None, active: Array) -> Solution:
    """The long program. `smooth` is where the search that ignores breaks ended, if there was one."""
    objective, chart = task.objective, task.chart

    def stage(smoothed: Task, relative: Array, active: Array) -> Array:
        merit = merit_at(smoothed, smoothed.start)
        return climb(merit, smoothed.start, plain_frame(task.movable), jnp.minimum(1.0, 30 * relative), active).u

    start, wanted = task.start, active
    if smooth is not None:
        gaps = measure_gaps(objective, smooth.theta)
        wanted &= (smooth.status != Status.OK.value) & jnp.any(crossed(objective, gaps))
        start = _off_walls(task, smooth.point) if _kinds(task, Break.WALL).any() else smooth.point
    u, last = _follow(task._replace(start=start), stage, 0.03, wanted)
    solution, gaps = _assess(task, u, last)

    # On a wall or on a kink in θ itself the score does not vanish, and the smoothed problem has to testify.
    stuck = jnp.any(jnp.any(gaps.touching, 0) & (_kinds(task, Break.WALL) | _kinds(task, Break.KINK, per_row=False)))
    if objective.program.maximises:
        sums = last.objective.passes()(chart.natural(last.start))
        score, inverse, inflation = linearise(task, last.start, sums, free_scale=False)
        scale = 1.0 if objective.program.is_likelihood else jnp.abs(solution.value) / objective.count
        settled = jnp.abs(solution.value - objective.total(chart.natural(last.start))) < 1e-5 * scale
        peak = settled & (inflation < 1e15) & (score @ inverse @ score < 1e-6 * scale)
        status = jnp.where(peak, Status.NOT_REGULAR.value, Status.NOT_CONVERGED.value).astype(jnp.int32)
        solution = solution._replace(status=jnp.where(stuck, status, solution.status))
    if smooth is None:
        began = jnp.isfinite(jnp.sum(objective.total(chart.natural(task.start))))
        return solution._replace(status=first_status((~began, Status.INVALID_START), (True, solution.status)))
    smooth = with_breaks(task, smooth)
    return batching.choose(
        wanted & (estimate_is_valid(solution.status) | estimate_is_valid(smooth.status)), solution, smooth
    )
