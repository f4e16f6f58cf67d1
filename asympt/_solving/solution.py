"""What the solver is asked, and what it answers."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._inputs.chart import Chart
from .goals import Goal
from .objective import Objective

# For a bread of ten digits, and for one of six, which is enough for a resample or a point on a profile.
FULL_TOLERANCE, REFIT_TOLERANCE = 1e-17, 1e-10


class Task(NamedTuple):
    """Solve `objective` from `start`, a point of the chart's box, moving only the coordinates in `free`.

    With a `whitener` R the equations are moments, and the solution minimises ‖R·Σψ‖². `tolerance` is on the
    squared length of Newton's last step in standard errors. That step is still taken, so the estimate's error is about
    its square, and only the bread is from the point before.
    """

    objective: Objective
    start: Array
    free: Array | None = None
    whitener: Array | None = None
    tolerance: Array | float = FULL_TOLERANCE

    @property
    def chart(self) -> Chart:
        return self.objective.program.chart

    @property
    def goal(self) -> Goal:
        return self.objective.program.goal

    @property
    def movable(self) -> Array:
        return jnp.ones(self.chart.size, bool) if self.free is None else jnp.asarray(self.free)

    def in_box(self, z: Array) -> Array:
        """The point at unconstrained coordinates z, with those that are held left at the start."""
        u = self.chart.from_free(z)
        return u if self.free is None else jnp.where(self.free, u, self.start)

    @property
    def free_count(self) -> Array | int:
        return self.chart.size if self.free is None else jnp.sum(self.free, -1)


class Solution(NamedTuple):
    """An estimate `theta`, at the coordinates `point`, with its first-order behaviour.

    θ̂ − θ ≈ `inverse_bread`·Σψ(θ), and `sandwich` is the HC0 variance of that. `value` is the maximand, or
    for equations −½ of their weighted sum of squares. `at_bound` marks coordinates, and `involved` is large
    for the coordinates that a status is about.
    """

    theta: Array
    point: Array
    value: Array
    inverse_bread: Array
    sandwich: Array
    status: Array
    at_bound: Array
    involved: Array


def interior_solution(
    task: Task, point: Array, value: Array, inverse_bread: Array, sandwich: Array, status: Array
) -> Solution:
    nothing = np.zeros(task.chart.size)
    theta = task.chart.natural(point)
    return Solution(theta, point, value, inverse_bread, sandwich, status, jnp.array(nothing > 0), jnp.array(nothing))
