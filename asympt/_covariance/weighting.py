"""The covariance of moment conditions, and the weights that it gives them."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._compiling.record import Record
from .._derivatives.sums import weigh
from .._numerics.linalg import MAX_INFLATION, diagonal, sandwich, unit_diagonal
from .._solving.objective import Objective
from .._solving.program import Program
from .._solving.solution import Solution, Task
from .base import Covariance, Robust, Variance
from .hac import HAC


class Centred(Objective):
    """Moments whose rows are taken about their means wherever a variance is made of them."""

    @classmethod
    def of(cls, objective: Objective) -> "Centred":
        return cls(**{field.name: getattr(objective, field.name) for field in dataclasses.fields(Objective)})

    def scores(self, theta: Array) -> Array:
        rows = super().scores(theta)
        return rows - jnp.sum(weigh(rows, self.weights), 0)[None, :] / self.mass

    def meat(self, theta: Array, through: Array | None = None) -> Array:
        return self.gram(self.scores(theta) if through is None else self.scores(theta) @ through.T)


class Parts(Record):
    """Gives each row's residual and instruments. It reads the same columns as their product does."""

    program: Program = eqx.field(static=True)
    captured: tuple[Array, ...]

    def squares(self, objective: Objective, theta: Array) -> tuple[Array, Array]:
        """The residuals' weighted mean square, and the instruments."""
        rows = dataclasses.replace(objective, program=self.program, captured=self.captured).outputs(theta)
        return jnp.sum(weigh(rows[:, 0] ** 2, objective.weights)) / objective.mass, rows[:, 1:]


class Homoskedastic(Covariance):
    """For instruments z times a residual of constant variance: the moments' covariance is σ²·Σzzᵀ."""

    parts: Parts

    def of_moments(self, objective: Objective, theta: Array) -> Array:
        mean_square, instruments = self.parts.squares(objective, theta)
        return mean_square * objective.gram(instruments)

    def estimate(self, task: Task, solution: Solution) -> Variance:
        n = task.objective.count
        matrix = sandwich(solution.inverse_bread, self.of_moments(task.objective, solution.theta))
        return Variance(matrix * n / (n - task.free_count), n - task.free_count)

    def describe(self, detail: float) -> str:
        return "classical, with the residual variance RSS/(n-k)"


def inverse_root(matrix: Array) -> tuple[Array, Array]:
    """R with RᵀR = `matrix`⁻¹, and whether the matrix is clearly positive definite. If not, R is the identity."""
    scaled, scale = unit_diagonal(matrix)
    identity = jnp.eye(len(matrix))
    root = jax.scipy.linalg.solve_triangular(jnp.linalg.cholesky(scaled), identity, lower=True)
    regular = jnp.max(jnp.sum(root**2, 0)) < MAX_INFLATION
    return jnp.where(regular, root / scale[None, :], identity), regular


def _rows(objective: Objective, theta: Array, centred: bool) -> Array:
    return (Centred.of(objective) if centred else objective).scores(theta)


def efficient_whitener(
    objective: Objective, theta: Array, covariance: Covariance, centred: bool
) -> tuple[Array, Array]:
    """R that gives R·Σg(θ) unit variance under `covariance`, and whether there is one."""
    if isinstance(covariance, Homoskedastic):
        return inverse_root(covariance.of_moments(objective, theta))
    assert isinstance(covariance, Robust)
    matrix = covariance.of_sum(_rows(objective, theta, centred), objective).matrix
    # Of a moment that does not vary, or whose clusters all have one mean, centring leaves only rounding error.
    varies = diagonal(matrix) > 1e-24 * jnp.sum(weigh(objective.scores(theta) ** 2, objective.meat_weights), 0)
    return inverse_root(jnp.where(jnp.all(varies), matrix, np.nan))


def automatic_lags(objective: Objective, theta: Array, covariance: Covariance, centred: bool) -> Array | None:
    """The lags that `covariance` would choose for the moments at θ, if it is one that chooses."""
    if isinstance(covariance, HAC) and covariance.lags is None:
        return jnp.asarray(covariance.of_sum(_rows(objective, theta, centred), objective).detail)
    return None


def with_lags(covariance: Covariance, lags: Array | None) -> Covariance:
    if lags is None or not isinstance(covariance, HAC):
        return covariance
    return HAC(lags, covariance.kernel, adjust=covariance.adjust)
