"""What a covariance is to the rest of the package."""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._compiling.record import Record
from .._inputs.data import Table
from .._numerics.linalg import diagonal
from .._solving.objective import Objective
from .._solving.problems import Problem
from .._solving.solution import Solution, Task
from .._solving.status import Status, first_status


class Variance(NamedTuple):
    """`df` is that of the t reference, or None for the normal. `detail` is a number for `describe`."""

    matrix: Array
    df: Array | None = None
    status: Array | int = Status.OK.value
    detail: Array | float = np.nan

    def checked(self) -> "Variance":
        usable = jnp.all(jnp.isfinite(self.matrix)) & jnp.all(diagonal(self.matrix) >= 0)
        status = first_status((self.status != Status.OK.value, self.status), (~usable, Status.BAD_VARIANCE))
        return self._replace(status=status, detail=jnp.asarray(self.detail, float))


class Covariance(Record):
    """A way to estimate the variance of θ̂. It is `robust` if it does not trust the model's variance."""

    robust: ClassVar[bool] = False

    def bind(self, problem: Problem, table: Table, objective: Objective) -> "Covariance":
        """Checks that it suits the problem, and reads what it needs from the data."""
        return self

    def estimate(self, task: Task, solution: Solution) -> Variance:
        raise NotImplementedError

    def describe(self, detail: float) -> str:
        """The conventions, in words, for a summary."""
        raise NotImplementedError


class Robust(Covariance):
    """A sandwich: the variance of the sum of the rows' influences, under some kind of dependence."""

    robust: ClassVar[bool] = True

    def of_sum(self, rows: Array, objective: Objective) -> Variance:
        """The variance of Σ wᵢ·rows[i], for unweighted `rows` of mean zero, such as scores or moments."""
        raise NotImplementedError

    def estimate(self, task: Task, solution: Solution) -> Variance:
        return self.of_sum(influence(task, solution), task.objective)


def influence(task: Task, solution: Solution) -> Array:
    """A⁻¹ψᵢ for each row, unweighted: θ̂ − θ is about their weighted sum."""
    return task.objective.scores(solution.theta) @ solution.inverse_bread.T
