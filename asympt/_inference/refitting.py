"""All that is needed to repeat a fit on a resample, or on data drawn from the model."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._compiling.partly_traced import PartlyTraced
from .._covariance.base import Covariance
from .._covariance.cluster import BoundCluster
from .._fitting.gmm import Gmm
from .._fitting.inputs import FitInputs, is_start_function
from .._fitting.method import Method
from .._fitting.numbers import run
from .._fitting.one_step import Steps
from .._fitting.result import Fit
from .._fitting.weights import Frequency
from .._inputs.aliases import DataLike
from .._inputs.arguments import whole_number
from .._inputs.data import Column, as_table
from .._inputs.layout import ravel
from .._laws.fisher import Fisher
from .._laws.model import Model
from .._solving.solution import REFIT_TOLERANCE, Task


class Functions(NamedTuple):
    """The user's code that a refit calls: the model if it is simulated, a start function if it is redone, a test."""

    model: Any
    init: Callable[[Any], Any] | None
    test: Any = None


class Refit(NamedTuple):
    """`task` has no padding and starts where a refit should. `data` is kept only if `Functions` needs it."""

    task: Task
    method: Method
    covariance: Covariance
    theta: Array
    data: DataLike

    def restarted(self, task: Task, data: DataLike, functions: Functions) -> Task:
        if functions.init is None:
            return task
        start = task.chart.coordinates(jnp.asarray(ravel(functions.init(as_table(data).arrays()))[0]))
        return task._replace(start=jnp.where(task.movable, start, task.start))

    def on_simulated_data(self, key: Array, functions: Functions) -> Fit:
        """The fit to a sample drawn at `theta`, with the same covariates."""
        model, objective = functions.model, self.task.objective
        layout = objective.program.layout
        drawn = model.simulate(
            key, layout.unravel(self.theta), objective.length if model.response is None else self.data
        )
        if as_table(drawn).treedef != as_table(self.data).treedef:
            raise ValueError("The model draws data of another structure than it was fitted to. Give it a `response`.")
        columns = tuple(
            column.reshape(old.shape)
            for column, old in zip(objective.program.read(as_table(drawn)), objective.columns, strict=True)
        )
        task = self.restarted(
            self.task._replace(objective=dataclasses.replace(objective, columns=columns)), drawn, functions
        )
        numbers = run(self.method, task, self.covariance)
        return Fit(
            layout, numbers, PartlyTraced((FitInputs(model, drawn, None, None, task), self.method, self.covariance))
        )


def require_simulation(fit: Fit) -> None:
    problem = fit.inputs.problem
    if not isinstance(problem, Model) or (problem.support is None and problem.sample is None):
        raise ValueError(
            "A parametric bootstrap draws from the fit, which needs an ap.Model with `support` or `sample`."
        )
    if isinstance(fit.inputs.weights, Frequency):
        raise ValueError("A parametric bootstrap draws each observation, so repeat the rows in place of ap.Frequency.")


def has_own_start(fit: Fit) -> bool:
    """A k-step estimator depends on its start, which is therefore part of what is repeated."""
    return isinstance(fit.method.search if isinstance(fit.method, Gmm) else fit.method, Steps)


def _cells(column: Column) -> Any:
    try:
        return column.cells()
    except (TypeError, ValueError):
        # The fit has checked every column that it reads.
        return np.zeros(column.shape)


def make_refit(fit: Fit, simulated: bool, steps: int | None) -> tuple[Refit, Functions]:
    inputs, method, solution = fit.inputs, fit.method.estimator, fit.solution
    task, objective, n = inputs.task, inputs.task.objective, inputs.table.n
    if not objective.program.whole_sample:
        weights = None if inputs.weights is None or objective.weights is None else objective.weights[:n]
        objective = dataclasses.replace(objective, columns=tuple(c[:n] for c in objective.columns), weights=weights)

    def unpadded(part: Any) -> Any:
        if isinstance(part, Fisher):
            return dataclasses.replace(part, given=tuple(column[:n] for column in part.given))  # type: ignore[call-arg]
        return jax.tree.map(lambda codes: codes[: objective.length], part) if isinstance(part, BoundCluster) else part

    own_start = has_own_start(fit)
    if steps is not None:
        if own_start:
            raise ValueError("A one-step fit is repeated as it is, so `steps` does not apply to it.")
        method = Steps(whole_number(steps, "steps"))
    start = task.start if own_start else jnp.where(solution.at_bound, task.start, solution.point)
    init = inputs.init if own_start and is_start_function(inputs.init) else None
    data = jax.tree.map(_cells, inputs.table.tree) if simulated or init is not None else None
    method, covariance = jax.tree.map(
        unpadded, (method, fit.covariance), is_leaf=lambda x: isinstance(x, BoundCluster | Fisher)
    )
    refit = Refit(
        task._replace(objective=objective, start=start, tolerance=REFIT_TOLERANCE), method, covariance, fit.flat, data
    )
    refit = jax.tree.map(lambda x: lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x, refit)
    return refit, Functions(inputs.problem if simulated else None, init)
