"""The covariance that inverts the expected information."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._inputs.data import Table
from .._laws.fisher import Fisher, make_fisher
from .._numerics.linalg import MAX_INFLATION, diagonal
from .._solving.linearisation import invert_information
from .._solving.objective import Objective
from .._solving.problems import Problem
from .._solving.solution import Solution, Task
from .._solving.status import Status, first_status
from .base import Covariance, Variance

_DRAWS = 2**17


class Expected(Covariance):
    fisher: Fisher | None = None

    def bind(self, problem: Problem, table: Table, objective: Objective) -> "Expected":
        return Expected(make_fisher(problem, objective.program.layout, table, _DRAWS).padded(objective.length))

    def total(self, task: Task, u: Array) -> tuple[Array, Array, Array]:
        """The information of all the rows at `u`, its relative Monte Carlo error, and whether it exists."""
        assert self.fisher is not None
        objective, chart = task.objective, task.chart
        found = self.fisher.summed(
            chart.natural(u), jnp.ones(objective.length) if objective.weights is None else objective.weights
        )
        irregular = task.movable & found.irregular(chart.jacobian(u), objective.mass)
        error = jnp.sqrt(jnp.abs(diagonal(found.variance))) / diagonal(found.matrix)
        return found.matrix, jnp.nanmax(error), ~found.failed & ~jnp.any(irregular)

    def estimate(self, task: Task, solution: Solution) -> Variance:
        information, error, known = self.total(task, solution.point)
        inverse, inflation = invert_information(task, solution.point, information)
        status = first_status((~known, Status.NO_EXPECTATION))
        matrix = inverse * task.objective.dispersion
        return Variance(jnp.where(inflation < MAX_INFLATION, matrix, np.nan), None, status, error)

    def describe(self, detail: float) -> str:
        if detail > 0:
            return f"expected information, by Monte Carlo with a relative error of {detail:.2g}"
        return "expected information"
