"""Coordinates in which the bread is the identity, found from the objective itself.

With timestamps or powers of the year, a matrix in θ's own coordinates has no digits left for the directions that
the data determine best. Derivatives along these axes keep them, because each row is projected before the sum.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._numerics.linalg import with_identity
from .._solving.goals import MOMENTS
from .._solving.objective import Objective
from .._solving.solution import Solution, Task

# Each round takes out a condition number of up to 1/`_RESOLVED`, and the solver accepts none above 1e24.
_ROUNDS, _RESOLVED = 3, 1e-14
# The solver's inverse bread and the frame's agree to this share, unless the function has kinks.
_AGREEMENT = 1e-3


class Frame(NamedTuple):
    """θ̂ − θ ≈ `axes`·`from_scores`·Σψ. `moves` are the axes in the chart's box, and are zero where not `free`.

    `bread` is the identity but for rounding. The frame is `sound` if it reproduces the solver's inverse bread.
    """

    axes: Array
    from_scores: Array
    moves: Array
    bread: Array
    free: Array
    sound: Array


def bread_along(objective: Objective, point: Array, moves: Array, to_axes: Array) -> Array:
    """The bread for the coordinates z of `point` + `moves`·z, with its equations combined by `to_axes`.

    A maximand's equations are those of the box's coordinates.
    """
    chart = objective.program.chart

    def of_part(part: Objective) -> Array:
        def score(z: Array) -> Array:
            theta, pull_back = jax.vjp(chart.natural, point + moves @ z)
            return to_axes @ (pull_back(part.score(theta))[0] if part.program.maximises else part.score(theta))

        return -jax.jacfwd(score)(jnp.zeros(len(point)))

    return objective.in_chunks(of_part, len(point))


def _whitening(bread: Array, symmetric: bool) -> tuple[Array, Array]:
    """L and R for which L·`bread`·R is the identity, as far as its digits go."""
    if symmetric:
        rows = columns = 1 / jnp.sqrt(jnp.abs(jnp.diag(bread)))
    else:
        # Alternate scalings take out the units of both the equations and the parameters (Ruiz, 2001).
        def balance(_: int, scales: tuple[Array, Array]) -> tuple[Array, Array]:
            sizes = jnp.abs(bread) * jnp.outer(*scales)
            return scales[0] / jnp.sqrt(jnp.max(sizes, 1)), scales[1] / jnp.sqrt(jnp.max(sizes, 0))

        rows, columns = lax.fori_loop(0, 12, balance, (jnp.ones(len(bread)),) * 2)
    left, values, right = jnp.linalg.svd(jnp.nan_to_num(bread * jnp.outer(rows, columns), posinf=0.0, neginf=0.0))
    stretch = 1 / jnp.sqrt(jnp.maximum(values, _RESOLVED))
    # These are symmetric roots, so a coordinate that is held stays apart from the others.
    to_right = columns[:, None] * (right.T * stretch[None, :]) @ right
    if symmetric:
        return to_right.T, to_right
    return (right.T * stretch[None, :]) @ left.T * rows[None, :], to_right


def whitened_frame(task: Task, solution: Solution) -> Frame:
    objective, program = task.objective, task.objective.program
    free = task.movable & ~solution.at_bound
    jacobian, selection = task.chart.jacobian(solution.point), jnp.diag(free.astype(float))
    first = selection
    if program.goal == MOMENTS:
        first = (jacobian @ selection).T @ solution.inverse_bread
    still, point, first = lax.stop_gradient((objective, solution.point, first))

    def refine(_: int, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        moves, to_axes = pair
        left, right = _whitening(with_identity(bread_along(still, point, moves, to_axes), free), program.maximises)
        return moves @ right @ selection, selection @ left @ to_axes

    moves, to_axes = lax.fori_loop(0, _ROUNDS, refine, (selection, first))
    # This last solve is exact, and carries the derivative.
    bread = with_identity(bread_along(objective, solution.point, moves, to_axes), free)
    to_axes = jnp.linalg.solve(bread, to_axes)
    axes, from_scores = jacobian @ moves, task.goal.scores_along(to_axes, jacobian.T)
    size = jnp.outer(jnp.linalg.norm(axes, axis=1), jnp.linalg.norm(from_scores, axis=0))
    error = jnp.abs(axes @ from_scores - solution.inverse_bread)
    sound = jnp.all(jnp.where(size == 0, 0.0, error) <= _AGREEMENT * size) & jnp.all(size < np.inf)
    return Frame(axes, from_scores, moves, bread, free, sound)
