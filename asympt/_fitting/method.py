"""Ways to get from a task to an estimate."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._compiling.record import Record
from .._covariance.base import Covariance, Variance
from .._covariance.weighting import efficient_whitener
from .._numerics.linalg import MAX_INFLATION
from .._solving.goals import MOMENTS
from .._solving.linearisation import linearise, to_natural, value_of
from .._solving.solution import Solution, Task, interior_solution
from .._solving.solve import solve, sums_at
from .._solving.status import Status


class Outcome(NamedTuple):
    """A solution; for moments, the whitener that it is optimal for; and numbers for the method's own reports."""

    solution: Solution
    whitener: Array | None = None
    details: Array | None = None

    def solved(self, task: Task) -> Task:
        """The task that was solved in the end."""
        return task if self.whitener is None else task._replace(whitener=self.whitener)


class Method(Record):
    """A way to get from a task to an estimate. Resampling runs it again on other rows."""

    def solve(self, task: Task, covariance: Covariance) -> Solution:
        raise NotImplementedError

    def run(self, task: Task, covariance: Covariance) -> Outcome:
        """`solve`, with what a fit keeps besides. Moments that have no weights get those of the start."""
        if task.goal == MOMENTS and task.whitener is None:
            theta = task.chart.natural(jnp.asarray(task.start))
            task = task._replace(whitener=efficient_whitener(task.objective, theta, covariance, True)[0])
        return Outcome(self.solve(task, covariance), task.whitener)

    @property
    def estimator(self) -> "Method":
        """The method that defines the estimate, if this one only wraps it."""
        return self

    @property
    def reaches_root(self) -> bool:
        """Whether the scores sum to zero at the estimate, to rounding."""
        return True

    @property
    def efficient(self) -> bool:
        """For moments, whether the weights are the inverse of their covariance as the fit reports it."""
        return False

    def blank_details(self, task: Task) -> Array | None:
        """An array shaped like the `details` of `run`, to start a loop with."""
        return None

    def variance(self, task: Task, solution: Solution, covariance: Covariance) -> Variance:
        return covariance.estimate(task, solution)

    def reported_with(self, before: Covariance, after: Covariance) -> "Method":
        """The method that gives under `after` the estimate that this one gave under `before`."""
        return self

    def describe(self) -> str:
        raise NotImplementedError

    def notes(self, fit: Any) -> list[str]:
        """Further lines for the foot of a summary."""
        return []

    def explain(self, fit: Any) -> str | None:
        """A better account of the fit's status than the status's own, if there is one."""
        return None


class Newton(Method):
    def solve(self, task: Task, covariance: Covariance) -> Solution:
        return solve(task)

    def describe(self) -> str:
        return "solved by Newton's method"


def solution_at(task: Task, u: Array) -> Solution:
    """The value, bread and sandwich at `u`, with no claim that it is a root. INDEFINITE if the bread is unusable."""
    theta = task.chart.natural(u)
    sums = sums_at(task, theta)
    _, inverse, inflation = linearise(task, u, sums, free_scale=False)
    inverse = to_natural(task, u, inverse)
    status = jnp.where(inflation < MAX_INFLATION, Status.OK.value, Status.INDEFINITE.value).astype(jnp.int32)
    variance = task.objective.meat(theta, through=inverse)
    return interior_solution(task, u, value_of(task, sums), inverse, variance, status)


def blank_solution(task: Task) -> Solution:
    """A solution at the start that says nothing, to begin a loop with."""
    program = task.objective.program
    size = program.layout.size
    inverse, variance = jnp.zeros((size, program.equation_count)), jnp.zeros((size, size))
    blank = interior_solution(task, jnp.asarray(task.start), jnp.zeros(()), inverse, variance, jnp.int32(Status.OK))
    return jax.tree.map(jnp.asarray, blank)
