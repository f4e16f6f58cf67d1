"""Turns a pass over the rows into Newton's linear problem, in the coordinates that the constraints leave free."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._numerics.linalg import diagonal
from .objective import Sums
from .solution import Task


class Linearisation(NamedTuple):
    """Newton's step is `inverse`·`score`. `inflation` is 1 for orthogonal parameters and ∞ on a ridge."""

    score: Array
    inverse: Array
    inflation: Array


def carried(task: Task, u: Array, sums: Sums, *, free_scale: bool) -> tuple[Array, Array]:
    """Score and bread in the box, or with `free_scale` in the chart's unconstrained coordinates."""
    chart, maximises = task.chart, task.goal.maximises
    score, bread = sums.score, sums.bread
    if not chart.is_identity:
        jacobian = chart.jacobian(u)
        bread = bread @ jacobian
        if maximises:
            bread = jacobian.T @ bread - jax.hessian(lambda u: score @ chart.natural(u))(u)
            score = score @ jacobian
    if free_scale and chart.bounded.any():
        slope, curvature = chart.free_slopes(u)
        bread = bread * slope[None, :]
        if maximises:
            score, bread = score * slope, bread * slope[:, None] - np.eye(len(u)) * (score * curvature)[None, :]
    return score, bread


def linearise(task: Task, u: Array, sums: Sums, *, free_scale: bool) -> Linearisation:
    """The `carried` score, and the inverse of its bread among the coordinates that may move."""
    free = task.free
    score, bread = carried(task, u, sums, free_scale=free_scale)
    inverse, inflation = task.goal.invert(bread, free, task.whitener)
    if free is not None:
        inverse = jnp.where(free[:, None], inverse, 0.0)
        score = score if task.whitener is not None else jnp.where(free, score, 0.0)
    return Linearisation(score, inverse, inflation)


def to_natural(task: Task, u: Array, inverse: Array) -> Array:
    """An inverse bread of the box's coordinates as that of θ."""
    if task.chart.is_identity:
        return inverse
    jacobian = task.chart.jacobian(u)
    return task.goal.scores_along(jacobian @ inverse, jacobian.T)


def invert_information(task: Task, u: Array, information: Array) -> tuple[Array, Array]:
    """The inverse of an information matrix of θ within the constraints, and its inflation."""
    sums = Sums(jnp.zeros(len(information)), information, None, None)
    _, inverse, inflation = linearise(task, u, sums, free_scale=False)
    return to_natural(task, u, inverse), inflation


def without_scores(point: Array, variance: Array, inverse: Array) -> Array:
    """The coordinates whose sandwich variance is nothing beside their inverse curvature.

    So it is for separated data once the rows' scores have rounded to zero, which their curvature need not do. An
    exact fit has no scores either, but its curvature pins it down.
    """
    moving = diagonal(inverse) > 0
    ratio = jnp.where(moving, diagonal(variance) / jnp.where(moving, diagonal(inverse), 1.0), 0.0)
    return (ratio <= 1e-10 * jnp.max(ratio)) & (diagonal(inverse) > 1e6 * point**2) & (jnp.abs(point) > 1e-9)


def value_of(task: Task, sums: Sums) -> Array:
    if sums.value is not None:
        return sums.value
    return -0.5 * jnp.sum((sums.score if task.whitener is None else task.whitener @ sums.score) ** 2)
