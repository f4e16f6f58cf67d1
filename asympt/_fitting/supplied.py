"""Inference at an estimate that was found elsewhere."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._compiling import batching
from .._compiling.precision import EPS
from .._compiling.staging import is_traced
from .._covariance.base import Covariance, Variance
from .._covariance.choice import CovChoice
from .._inputs.aliases import DataLike, Params
from .._numerics.linalg import diagonal
from .._solving.problems import Problem
from .._solving.solution import Solution, Task
from .._solving.status import Status, estimate_is_valid, first_status
from .fit import method_for
from .inputs import read_inputs
from .method import Method, Newton, Outcome, solution_at
from .result import Fit, make_fit
from .weights import Weights


class Supplied(Method):
    """Keeps the start as the estimate, and lets `judge` say whether it is one. Its details are their distance."""

    judge: Method
    tolerance: Array

    def run(self, task: Task, covariance: Covariance) -> Outcome:
        outcome = lax.stop_gradient(self.judge.run(task, covariance))
        root, task = outcome.solution, outcome.solved(task)
        both = jax.vmap(lambda u: solution_at(task, u))(jnp.stack([jnp.asarray(task.start), root.point]))
        here, plain = (jax.tree.map(lambda x, i=i: x[i], both) for i in (0, 1))

        variances = diagonal(root.sandwich)
        unit = jnp.sqrt(jnp.where(jnp.isfinite(variances), jnp.abs(variances), 0.0))
        distance = jnp.max(jnp.abs(here.theta - root.theta) / (unit + 1e4 * EPS * jnp.abs(root.theta) + 1e-300))
        # A flat top, as a median's is, has more optima than the one that the solver chose.
        as_good = here.value >= plain.value - 16 * EPS * jnp.abs(plain.value)
        far = ~(distance <= self.tolerance) & ~(as_good & (distance < 1))
        # At a kink, or when the problem is ill-conditioned, only the solver's own bread may be right.
        smooth = jnp.all(jnp.abs(diagonal(plain.sandwich) - variances) <= 1e-6 * variances)
        status = first_status(
            (~estimate_is_valid(root.status), root.status),
            (far, Status.NO_ROOT),
            (root.status != Status.OK.value, root.status),
            (smooth, here.status),
        )
        inverse, variance = batching.choose(
            smooth, (here.inverse_bread, here.sandwich), (root.inverse_bread, root.sandwich)
        )
        solution = root._replace(
            theta=here.theta,
            point=here.point,
            value=here.value,
            inverse_bread=inverse,
            sandwich=variance,
            status=status,
        )
        return Outcome(solution, outcome.whitener, jnp.where(estimate_is_valid(root.status), distance, np.nan))

    def solve(self, task: Task, covariance: Covariance) -> Solution:
        """Other rows have another estimate, so resampling solves for it."""
        return self.judge.solve(task, covariance)

    @property
    def estimator(self) -> Method:
        return self.judge

    @property
    def reaches_root(self) -> bool:
        return False

    @property
    def efficient(self) -> bool:
        return self.judge.efficient

    def variance(self, task: Task, solution: Solution, covariance: Covariance) -> Variance:
        return self.judge.variance(task, solution, covariance)

    def reported_with(self, before: Covariance, after: Covariance) -> Method:
        return dataclasses.replace(self, judge=self.judge.reported_with(before, after))

    def describe(self) -> str:
        return "at a supplied estimate"

    def notes(self, fit: Any) -> list[str]:
        return self.judge.notes(fit)

    def explain(self, fit: Any) -> str | None:
        distance = float(fit.numbers.outcome.details)
        if fit.status != Status.NO_ROOT or np.isnan(distance):
            return None
        return (
            f"The supplied estimate is no root or maximum: the one found from it is {distance:.3g} standard errors "
            "away. Check that it is for this model and these data, and give it with more digits. Use ap.fit or "
            "ap.one_step to move it, or a larger `tolerance` to accept it."
        )


def fit_at(
    problem: Problem,
    data: DataLike,
    theta: Params,
    *,
    cov: CovChoice = None,
    weights: Weights | None = None,
    fixed: Mapping[str, Any] | None = None,
    tolerance: float = 0.05,
) -> Fit:
    """The `Fit` of an estimate `theta` that was found elsewhere. Its `params` are `theta`, unchanged.

    The errors are evaluated at `theta`. They hold only at a root, so the result is not `ok`, and warns, if
    the solver would move `theta` by more than `tolerance` standard errors.

    Args:
        problem: A `Model`, `Criterion`, `LeastSquares`, `Equations`, `Moments` or `Joint`.
        data: An array, a data frame, or a pytree of arrays with a row for each observation.
        theta: The estimate, as a pytree of numbers.
        cov: As for `fit`.
        weights: A `Frequency` or a `Sampling`.
        fixed: Values at which to hold named parameters.
        tolerance: How far `theta` may be from a root, in standard errors.

    Returns:
        A `Fit` at `theta`.

    Examples:
        >>> import asympt as ap
        >>> mean = ap.Model(lambda mu, y: -0.5 * (y - mu) ** 2)
        >>> print(f"{ap.fit_at(mean, [1.0, 2.0, 3.0, 6.0], 3.0).se:.2f}")
        0.50
    """
    if not is_traced(tolerance) and not tolerance > 0:
        raise ValueError(f"`tolerance` must be a positive number of standard errors, not {tolerance!r}.")
    inputs = read_inputs(problem, data, theta, weights, fixed)
    limit: Any = tolerance if is_traced(tolerance) else np.float64(tolerance)
    return make_fit(Supplied(method_for(inputs, Newton()), limit), inputs, cov)
