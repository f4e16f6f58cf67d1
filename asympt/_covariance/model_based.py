"""Covariances that take the model at its word."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._derivatives.sums import weigh
from .._inputs.data import PaddedGroups, Table
from .._numerics.linalg import MAX_INFLATION, positive_inverse, sandwich, with_identity
from .._solving.goals import MAXIMUM, SQUARES
from .._solving.linearisation import invert_information
from .._solving.objective import Objective
from .._solving.problems import Problem
from .._solving.solution import Solution, Task
from .base import Covariance, Variance
from .frame import Frame


def _require_maximand(problem: Problem, name: str) -> None:
    if problem.goal != MAXIMUM:
        advice = "'classical' or 'sandwich'" if problem.goal == SQUARES else "'sandwich'"
        raise ValueError(f"cov={name!r} needs a log-likelihood, not a {problem.role}. Use {advice}.")


class Observed(Covariance):
    def bind(self, problem: Problem, table: Table, objective: Objective) -> Covariance:
        _require_maximand(problem, "observed")
        return self

    def estimate(self, task: Task, solution: Solution) -> Variance:
        return Variance((solution.inverse_bread + solution.inverse_bread.T) * (task.objective.dispersion / 2))

    def in_frame(self, task: Task, solution: Solution, frame: Frame, blind: Array) -> Array:
        return positive_inverse(frame.bread)[0] * task.objective.dispersion

    def describe(self, detail: float) -> str:
        return "observed information"


class OuterProduct(Covariance):
    def bind(self, problem: Problem, table: Table, objective: Objective) -> Covariance:
        _require_maximand(problem, "opg")
        return self

    def estimate(self, task: Task, solution: Solution) -> Variance:
        inverse, inflation = invert_information(task, solution.point, task.objective.meat(solution.theta))
        return Variance(jnp.where(inflation < MAX_INFLATION, inverse * task.objective.dispersion**2, np.nan))

    def groupings(self) -> tuple[None]:
        return (None,)

    def in_frame(self, task: Task, solution: Solution, frame: Frame, blind: Array) -> Array:
        meat = task.objective.meat(solution.theta, through=frame.axes.T)
        inverse, definite = positive_inverse(with_identity(meat + blind @ blind.T, frame.free))
        return jnp.where(definite, inverse * task.objective.dispersion**2, np.nan)

    def describe(self, detail: float) -> str:
        return "outer product of the scores"


class Classical(Covariance):
    def bind(self, problem: Problem, table: Table, objective: Objective) -> Covariance:
        if problem.goal != SQUARES:
            raise ValueError(f"cov='classical' needs ap.LeastSquares, not a {problem.role}.")
        if isinstance(table.tree, PaddedGroups) and objective.program.trace.shape not in ((), (1,)):
            raise ValueError(
                "cov='classical' counts the residuals, and cannot tell those of the groups' padding from the others. "
                "Fit the rows ungrouped, or use the sandwich."
            )
        return self

    def _along(self, task: Task, solution: Solution, moves: Array) -> Variance:
        """The covariance of z, where `moves`·z is a move in the box and the coordinates that are held have none."""
        objective, free = task.objective, task.movable
        root = None if objective.weights is None else jnp.sqrt(objective.weights)

        def residuals(z: Array) -> Array:
            return weigh(objective.outputs(task.chart.natural(solution.point + moves @ z)), root).ravel()

        jacobian = jnp.where(free[None, :], jax.jacfwd(residuals)(jnp.zeros(len(free))), 0.0)
        triangle = jnp.linalg.qr(jnp.concatenate([jacobian, jnp.diag((~free).astype(float))]), mode="r")
        half = jnp.where(free[:, None], jax.scipy.linalg.solve_triangular(triangle, jnp.eye(len(free))), 0.0)
        df = objective.count * (len(jacobian) // objective.length) - task.free_count
        return Variance(-2 * solution.value / df * half @ half.T, df)

    def estimate(self, task: Task, solution: Solution) -> Variance:
        found = self._along(task, solution, jnp.eye(task.chart.size))
        if task.chart.is_identity:
            return found
        return found._replace(matrix=sandwich(task.chart.jacobian(solution.point), found.matrix))

    def in_frame(self, task: Task, solution: Solution, frame: Frame, blind: Array) -> Array:
        return self._along(task, solution, frame.moves).matrix

    def describe(self, detail: float) -> str:
        return "classical, RSS/(n-k) times the inverse of J'J"
