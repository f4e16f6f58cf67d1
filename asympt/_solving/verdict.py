"""Decides what the end of a search is. A zero gradient is not enough: the function itself is probed."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._compiling.precision import EPS
from .._numerics.linalg import diagonal, irregular
from . import thresholds as limits
from .goals import MAXIMUM, MOMENTS, ROOT, SQUARES
from .linearisation import without_scores
from .merit import MeritFunction
from .search import SearchResult, pulled_off_bound
from .solution import Solution
from .status import Status, first_status


def _is_definite(merit: MeritFunction, u: Array, axes: Array, moving: Array, lengths: Array) -> Array:
    """Whether over one of the `lengths` the gradient changes as a curvature of 1 along the `moving` axes says.

    On a ridge, towards an infinite maximum and where the curvature vanishes, it changes within a few Newton steps.
    """
    moves = jnp.outer(lengths, jnp.where(moving, irregular(len(u)), 0.0))
    points = u[None, :] + jnp.concatenate([moves, -moves]) @ axes.T
    slopes = jnp.where(jax.vmap(merit.task.chart.inside)(points), lax.map(jax.grad(merit.value), points), np.nan)
    ahead, behind = jnp.split(jnp.where(jnp.any(axes != 0, 1)[None, :], slopes, 0.0) @ axes, 2)
    predicted = jnp.abs((behind - ahead) / 2 - moves) <= limits.DEFINITE_ERROR * jnp.abs(moves)
    return jnp.any(jnp.all(predicted | ~moving[None, :], 1))


def judge(merit: MeritFunction, result: SearchResult) -> Solution:
    """The solution at the end of a search, with its status. The function is taken to be smooth."""
    task, frame, u = merit.task, result.frame, result.u
    objective, chart, program = task.objective, task.chart, task.objective.program
    at_bound = task.movable & ~frame.free
    local = result.local
    if program.goal == SQUARES:
        local = merit.examine(u, frame.directions, gauss_newton=False)
    # The held coordinates get an eigenvalue of their own, or their axes would mix with the others.
    eigenvalues, vectors = jnp.linalg.eigh(frame.completed(local.curvature, stiffness=1e3))
    # Along each of these the curvature is 1, so they are the model's standard errors.
    axes = frame.directions @ vectors / jnp.sqrt(jnp.maximum(jnp.abs(eigenvalues), 1e-100))[None, :]
    inflation = jnp.sum((axes * frame.scale[:, None]) ** 2, 1)
    step = axes @ (local.gradient @ axes)
    share = jnp.sum(jnp.where(frame.free[:, None], frame.basis @ vectors, 0.0) ** 2 * frame.scale[:, None] ** 2, 0)
    held = share < 1e-6 / len(u)

    jacobian = chart.jacobian(u)
    if merit.whitener is None:
        scores_to_axes = (jacobian @ axes).T
    else:
        total, slopes, spread = merit.equations(u, axes)
        along = merit.whitener @ slopes
        scores_to_axes = -along.T @ merit.whitener
        if program.goal == MOMENTS:
            # The axes whiten the criterion's whole curvature, but the bread has only the moments' slopes.
            scores_to_axes = jnp.linalg.solve(along.T @ along + jnp.diag(held.astype(float)), scores_to_axes)
    meat = objective.meat(chart.natural(u), through=scores_to_axes)
    variance = axes @ meat @ axes.T

    # Rows' scores must cancel. On separated data they all have one sign, however small they become.
    resolution = 64 * EPS * jnp.sqrt(inflation * jnp.sum((frame.scale * u) ** 2)) / frame.scale
    errors = jnp.sqrt(diagonal(variance))

    dispersion = objective.mass / objective.count if program.is_likelihood else jnp.max(diagonal(meat))
    reach = jnp.sqrt(dispersion + jnp.sum((limits.LEAST_REACH * frame.scale * u) ** 2) + 1e-200)
    moves = reach * np.outer(limits.PROBES, [1, -1])[..., None, None] * axes.T[None, None]
    onwards = np.array([[3.0], [10.0]]) * jnp.where(frame.free, result.drift, 0.0)[None, :]
    points = jnp.concatenate([moves.reshape(-1, len(u)), onwards]) + u[None, :]
    drops = local.value - lax.map(merit.value, points)
    # A probe that leaves the domain is a drop, but no sign of a quadratic.
    drops = jnp.where(jnp.all(lax.map(chart.inside, points), 1) & ~jnp.isnan(drops), drops, np.inf)
    noise = limits.REAL_DROP * local.magnitude
    rising = jnp.any(result.drift != 0) & jnp.all(drops[-2:] <= noise)
    drops = drops[:-2].reshape(2, 2, -1)
    ratio = drops / (0.5 * (reach * np.array(limits.PROBES)) ** 2)[:, None, None]
    fits = (ratio > 1 / limits.QUADRATIC_FACTOR) & (ratio < limits.QUADRATIC_FACTOR)
    # Beside a bound or a cliff only one side can be probed.
    quadratic = jnp.any(jnp.all(fits | jnp.isinf(ratio), 1) & jnp.any(fits, 1), 0)
    silent = without_scores(u, variance, axes @ axes.T) & frame.free & (program.goal == MAXIMUM)
    newton_step = jnp.linalg.norm(jnp.where(held, 0.0, local.gradient @ axes))
    shortest = limits.STATIONARY_STEP * reach + 1e3 * EPS * jnp.linalg.norm(frame.scale * u)
    lengths = jnp.maximum(jnp.stack([shortest, limits.DEFINITE_REACH * reach]), limits.DEFINITE_STEPS * newton_step)
    definite = _is_definite(merit, u, axes, ~held, lengths) & ~jnp.any(silent)
    allowed = jnp.where(definite, limits.NOISY_STEP, limits.STATIONARY_STEP)
    stationary = jnp.all(jnp.abs(step) <= allowed * errors + resolution) & ~pulled_off_bound(merit, result)
    regular = (jnp.all(quadratic | held) | definite) & (eigenvalues[0] > 0)
    peaked = jnp.all(jnp.all(drops > noise, (0, 1)) | held)

    gap = jnp.abs(u - chart.nearest_bound(u))
    collapsing = frame.free & (gap * result.steepest < 1e3 * jnp.sqrt(local.magnitude))
    collapsing &= gap < limits.COLLAPSE_SHARE * jnp.abs(task.start - u)
    collapsing &= local.gradient * (chart.nearest_bound(u) - u) > limits.COLLAPSE_GAIN * dispersion
    worst = jnp.max(inflation)
    singular = (worst > limits.SINGULAR_INFLATION) | ((worst > limits.SUSPECT_INFLATION) & ~regular)
    solved = regular & stationary & ~singular
    unsolved = Status.NO_MAXIMUM if program.maximises else Status.NO_ROOT
    no_root = jnp.array(False)
    if program.goal == ROOT:
        rounding = 1e3 * EPS * jnp.abs(merit.equations(u, jnp.diag(u))[1]).sum(1)
        no_root = jnp.any(task.movable & (jnp.abs(total) > limits.ROOT_ERRORS * jnp.sqrt(spread) + rounding))
    status = first_status(
        (~jnp.isfinite(result.local.value), Status.INVALID_START),
        (no_root, Status.NO_ROOT),
        (solved & jnp.any(at_bound), Status.BOUNDARY),
        (solved, Status.OK),
        (rising | jnp.any(collapsing), unsolved),
        (singular, Status.NOT_IDENTIFIED),
        (stationary & peaked & jnp.any(silent), unsolved),
        (stationary & peaked, Status.NOT_REGULAR),
        (True, Status.NOT_CONVERGED),
    )
    involvement = {
        Status.BOUNDARY: at_bound.astype(float),
        Status.NOT_IDENTIFIED: jnp.sqrt(inflation),
        unsolved: jnp.where(
            jnp.any(collapsing), collapsing, jnp.where(rising, jnp.abs(result.drift) * result.steepest, silent)
        ),
    }
    involved = jnp.select([status == key for key in involvement], list(involvement.values()), 0.0)

    # A coordinate may have been held short of its bound, where the function cannot be computed.
    rest_of_way = jnp.sum(jnp.where(at_bound, local.gradient * (chart.nearest_bound(u) - u), 0.0))
    u = jnp.where(at_bound, chart.nearest_bound(u), u + jnp.where(solved, step, 0.0))
    inverse_bread = jacobian @ axes @ scores_to_axes
    value = local.value + rest_of_way if task.whitener is not None or program.maximises else -0.5 * total @ total
    return Solution(
        chart.natural(u), u, value, inverse_bread, jacobian @ variance @ jacobian.T, status, at_bound, involved
    )
