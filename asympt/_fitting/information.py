"""Scores and Fisher information at given parameters."""

from typing import Any

from jax import Array

from .._numerics.data import as_table
from .._numerics.layout import ravel
from .._numerics.staging import staged
from .._solving.objective import Objective
from .._solving.problems import Problem
from .setting import box_coordinates, make_objective

_scores = staged(Objective.scores)


@staged
def _mean_bread(objective: Objective, theta: Array) -> Array:
    return objective.passes()(theta).bread / objective.mass


def objective_at(problem: Problem, theta: Any, data: Any) -> tuple[Objective, Array]:
    flat, layout = ravel(theta, "theta")
    objective = make_objective(problem, layout, as_table(data))
    box_coordinates(objective.program, flat, "theta")
    return objective, flat


def scores(problem: Problem, theta: Any, data: Any) -> Array:
    """Each row's score ∂ log f/∂θ, (n, d); for equations or moments, their values."""
    table = as_table(data)
    rows = _scores(*objective_at(problem, theta, table))
    return rows if problem.whole_sample else rows[: table.n]


def observed_information(model: Problem, theta: Any, data: Any) -> Array:
    """Minus the mean Hessian of the log-density, (d, d): the information per observation."""
    return _mean_bread(*objective_at(model, theta, data))
