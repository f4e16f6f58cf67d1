"""Covariances that take the model at its word."""

import jax
import jax.numpy as jnp
import numpy as np

from .._derivatives.sums import weigh
from .._inputs.data import Table
from .._numerics.linalg import MAX_INFLATION
from .._solving.linearisation import invert_information
from .._solving.objective import Objective
from .._solving.problems import Problem
from .._solving.solution import Solution, Task
from .base import Covariance, Variance


def _require_maximand(problem: Problem, name: str) -> None:
    if problem.form != "maximand":
        advice = "'classical' or 'sandwich'" if problem.form == "residual" else "'sandwich'"
        raise ValueError(f"cov={name!r} needs a log-likelihood, not a {problem.role}. Use {advice}.")


class Observed(Covariance):
    def bind(self, problem: Problem, table: Table, objective: Objective) -> Covariance:
        _require_maximand(problem, "observed")
        return self

    def estimate(self, task: Task, solution: Solution) -> Variance:
        return Variance((solution.inverse_bread + solution.inverse_bread.T) / 2)

    def describe(self, detail: float) -> str:
        return "observed information"


class OuterProduct(Covariance):
    def bind(self, problem: Problem, table: Table, objective: Objective) -> Covariance:
        _require_maximand(problem, "opg")
        return self

    def estimate(self, task: Task, solution: Solution) -> Variance:
        inverse, inflation = invert_information(task, solution.point, task.objective.meat(solution.theta))
        return Variance(jnp.where(inflation < MAX_INFLATION, inverse, np.nan))

    def describe(self, detail: float) -> str:
        return "outer product of the scores"


class Classical(Covariance):
    def bind(self, problem: Problem, table: Table, objective: Objective) -> Covariance:
        if problem.form != "residual":
            raise ValueError(f"cov='classical' needs ap.LeastSquares, not a {problem.role}.")
        return self

    def estimate(self, task: Task, solution: Solution) -> Variance:
        objective, free = task.objective, task.movable
        root = None if objective.weights is None else jnp.sqrt(objective.weights)

        def residuals(u: jax.Array) -> jax.Array:
            return weigh(objective.outputs(task.chart.natural(u)), root).ravel()

        jacobian = jnp.where(free[None, :], jax.jacfwd(residuals)(solution.point), 0.0)
        triangle = jnp.linalg.qr(jnp.concatenate([jacobian, jnp.diag((~free).astype(float))]), mode="r")
        half = jnp.where(free[:, None], jax.scipy.linalg.solve_triangular(triangle, jnp.eye(len(free))), 0.0)
        half = task.chart.jacobian(solution.point) @ half
        df = objective.count * (len(jacobian) // objective.length) - task.free_count
        return Variance(-2 * solution.value / df * half @ half.T, df)

    def describe(self, detail: float) -> str:
        return "classical, RSS/(n-k) times the inverse of J'J"
