"""Any task as one function to maximise over the box, examined along chosen directions.

Taking derivatives along directions that nearly whiten the curvature, instead of transforming a finished
Hessian, keeps the digits that an ill-conditioned problem would otherwise lose.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._derivatives.sums import weigh
from .goals import MOMENTS, SQUARES
from .objective import Objective
from .solution import Task


class Expansion(NamedTuple):
    """The function at a point. Its rounding error is a small multiple of ε·`magnitude`.

    `gradient` is in the box's coordinates, and `curvature`, minus the Hessian, along the directions.
    """

    value: Array
    magnitude: Array
    gradient: Array
    curvature: Array


class MeritFunction(NamedTuple):
    """For equations the function is −½‖`whitener`·Σψ‖²."""

    task: Task
    whitener: Array | None

    def value(self, u: Array) -> Array:
        theta = self.task.chart.natural(u)
        total = self.task.objective.in_chunks(lambda part: part.total(theta))
        return total if self.whitener is None else -0.5 * jnp.sum((self.whitener @ total) ** 2)

    def equations(self, u: Array, directions: Array) -> tuple[Array, Array, Array]:
        """Σψ, its derivatives along the columns of `directions`, and each equation's sum of squares."""

        def of_part(part: Objective) -> tuple[Array, Array, Array]:
            terms, slope = jax.linearize(lambda u: part.terms(self.task.chart.natural(u)), u)
            slopes = jax.vmap(lambda v: jnp.sum(weigh(slope(v), part.weights), 0), 1, 1)(directions)
            return jnp.sum(weigh(terms, part.weights), 0), slopes, jnp.sum(weigh(terms**2, part.meat_weights), 0)

        return self.task.objective.in_chunks(of_part, len(u) ** 2)

    def _curvature_of_moments(self, u: Array, directions: Array, pull: Array) -> Array:
        """The second derivatives of `pull`·Σψ along `directions`: the curvature that Gauss and Newton leave out."""

        def of_part(part: Objective) -> Array:
            gradient = jax.grad(lambda u: pull @ part.total(self.task.chart.natural(u)))
            return jax.vmap(lambda v: jax.jvp(gradient, (u,), (v,))[1], 1)(directions) @ directions

        return self.task.objective.in_chunks(of_part, len(u) ** 2)

    def examine(self, u: Array, directions: Array, *, gauss_newton: bool, near_top: Array | None = None) -> Expansion:
        """With `gauss_newton`, sums of squares have that curvature, but moments their own where `near_top` holds."""
        objective, natural = self.task.objective, self.task.chart.natural
        if self.whitener is not None:
            total, slopes, spread = self.equations(u, jnp.concatenate([jnp.eye(len(u)), directions], 1))
            residual, slopes = self.whitener @ total, self.whitener @ slopes
            plain, along = slopes[:, : len(u)], slopes[:, len(u) :]
            size = jnp.linalg.norm(residual)
            noise = jnp.linalg.norm(jnp.abs(self.whitener) @ jnp.sqrt(spread * objective.count))
            curvature = along.T @ along
            if near_top is not None and objective.program.goal == MOMENTS and not objective.program.switches:
                pull = residual @ self.whitener
                curvature += jnp.where(near_top, self._curvature_of_moments(u, directions, pull), 0.0)
            return Expansion(-0.5 * size**2, size * (size + noise), -residual @ plain, curvature)

        def exact(part: Objective) -> Expansion:
            def total(u: Array) -> tuple[Array, tuple[Array, Array]]:
                terms = weigh(part.terms(natural(u)), part.weights)
                return jnp.sum(terms), (jnp.sum(terms), jnp.sum(jnp.abs(terms)))

            gradient, hessian_times, (value, magnitude) = jax.linearize(jax.grad(total, has_aux=True), u, has_aux=True)
            curvature = -jax.vmap(hessian_times, 1)(directions) @ directions
            return Expansion(value, magnitude, gradient, (curvature + curvature.T) / 2)

        def squares(part: Objective) -> Expansion:
            root = None if part.weights is None else jnp.sqrt(part.weights)
            residual, slope = jax.linearize(lambda u: weigh(part.outputs(natural(u)), root).ravel(), u)
            along, (gradient,) = jax.vmap(slope, 1)(directions), jax.linear_transpose(slope, u)(-residual)
            half = 0.5 * residual @ residual
            return Expansion(-half, half, gradient, along @ along.T)

        local = objective.in_chunks(squares if gauss_newton and objective.program.goal == SQUARES else exact, len(u))
        if objective.program.is_likelihood:
            return local._replace(magnitude=local.magnitude + objective.mass / objective.count)
        return local


def merit_at(task: Task, u: Array) -> MeritFunction:
    """The merit function, with a system of equations scaled so that near `u` none outweighs the others."""
    if task.goal.maximises or task.whitener is not None:
        return MeritFunction(task, task.whitener)
    _, slopes, spread = MeritFunction(task, None).equations(u, jnp.eye(len(u)))

    def reciprocal(x: Array, otherwise: Array | float) -> Array:
        return jnp.where((x > 0) & jnp.isfinite(x), 1 / x, otherwise)

    # An equation without data has no spread of its own: at its root, only rounding error.
    floor = 1e-6 * jnp.abs(slopes) @ jnp.abs(u) / jnp.sqrt(task.objective.count)
    by_spread = reciprocal(jnp.where(jnp.sqrt(spread) > floor, jnp.sqrt(spread), 0.0), 0.0)
    units = reciprocal(jnp.linalg.norm(by_spread[:, None] * slopes, axis=0), 0.0)
    scale = jnp.where(by_spread > 0, by_spread, reciprocal(jnp.linalg.norm(slopes * units[None, :], axis=1), 1.0))
    return MeritFunction(task, jnp.diag(jnp.where(task.movable, scale, 0.0)))
