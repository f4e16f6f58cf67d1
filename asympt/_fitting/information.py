"""Scores and Fisher information at given parameters."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._checks.audit import misreads_data, refuse_misread_data
from .._compiling.staging import is_eager, staged
from .._inputs.aliases import DataLike, Params
from .._inputs.data import as_table
from .._inputs.layout import ravel
from .._inputs.padding import pad_rows, padded_length
from .._laws.density import flat_parameters, require_unit_mass
from .._laws.fisher import Fisher, make_fisher
from .._laws.model import Model
from .._solving.objective import Objective
from .._solving.problems import Problem
from .._solving.solution import Task
from .._solving.solve import sums_at
from .inputs import box_coordinates, make_objective


def _unless_misread(objective: Objective, theta: Array, values: Array) -> Array:
    """Under a trace, where nothing can be raised, a stray index or padding that matters gives NaN."""
    u = objective.program.chart.coordinates(theta)
    return jnp.where(misreads_data(objective, u, u), np.nan, values)


@staged
def _scores(objective: Objective, theta: Array) -> Array:
    return _unless_misread(objective, theta, objective.scores(theta))


@staged
def _mean_bread(objective: Objective, theta: Array) -> Array:
    bread = sums_at(Task(objective, objective.program.chart.coordinates(theta)), theta).bread
    return _unless_misread(objective, theta, bread / objective.mass)


def objective_at(problem: Problem, theta: Params, data: DataLike) -> tuple[Objective, Array]:
    flat, layout = ravel(theta, "theta")
    table = as_table(data)
    objective = make_objective(problem, layout, table)
    box_coordinates(objective.program, flat, "theta")
    refuse_misread_data(objective, flat, table.n)
    return objective, flat


def scores(problem: Problem, theta: Params, data: DataLike) -> Array:
    """Each row's score ∂ log f/∂θ, (n, d); for equations or moments, their values.

    Args:
        problem: a model, criterion, or set of equations or moments.
        theta: the parameters, shaped as for `init`.
        data: the rows.

    Returns:
        An array with a row for each term.

    Examples:
        >>> import asympt as ap
        >>> ap.scores(ap.Model(lambda mu, y: -0.5 * (y - mu) ** 2), 1.0, [0.0, 3.0]).tolist()
        [[-1.0], [2.0]]
    """
    table = as_table(data)
    rows = _scores(*objective_at(problem, theta, table))
    return rows if problem.whole_sample else rows[: table.n]


def observed_information(model: Problem, theta: Params, data: DataLike) -> Array:
    """Minus the mean Hessian of the log-density, (d, d): the information per observation.

    Args:
        model: a model, or any other problem, whose mean bread is then given.
        theta: the parameters, shaped as for `init`.
        data: the rows.

    Returns:
        A matrix in the order of the flattened parameters.

    Examples:
        >>> import asympt as ap
        >>> ap.observed_information(ap.Model(lambda mu, y: -2 * (y - mu) ** 2), 1.0, [0.0, 3.0]).tolist()
        [[4.0]]
    """
    return _mean_bread(*objective_at(model, theta, data))


@staged
def _mean_information(fisher: Fisher, theta: Array, weights: Array) -> tuple[Array, Array, Array, Array, Array]:
    chart, found, count = fisher.program.chart, fisher.summed(theta, weights), jnp.sum(weights)
    irregular, failed = found.irregular(chart.jacobian(chart.coordinates(theta)), count), found.failed
    matrix = jnp.where(failed | jnp.any(irregular), np.nan, found.matrix / count)
    return matrix, jnp.sqrt(jnp.abs(found.variance)) / count, found.mass, failed, irregular


def expected_information(
    model: Model, theta: Params, data: DataLike = None, *, with_error: bool = False, draws: int = 2**20, seed: int = 0
) -> Any:
    """Fisher's information per observation, E[score·scoreᵀ] under `theta`, (d, d).

    For a regression it is the mean over the covariates in `data`, whose response column may be absent. With a
    `support` it comes from quadrature or summation. With only `sample` it comes from about `draws` draws under
    `seed`, and `with_error` returns also the (d, d) Monte Carlo standard errors, which are 0 for quadrature.

    It raises if the density does not integrate to 1, the integral diverges, or the score's mean is not 0, as
    for Uniform(0, θ). Under a JAX transformation the result is then NaN.

    Args:
        model: a model with a `support` or a `sample`.
        theta: the parameters, shaped as for `init`.
        data: the covariates of a regression.
        with_error: whether to return the Monte Carlo standard errors too.
        draws: about how many draws to use, if the model has no `support`.
        seed: the seed of those draws.

    Returns:
        The matrix, or with `with_error` the matrix and its errors.

    Examples:
        >>> import asympt as ap
        >>> information = ap.expected_information(ap.models.normal(), {"mu": 0.0, "sigma": 1.0})
        >>> [round(float(x), 6) for x in information.diagonal()]
        [1.0, 2.0]
    """
    if not isinstance(model, Model):
        raise TypeError(f"The expected information needs an ap.Model, not {type(model).__name__}.")
    if not isinstance(draws, int | np.integer) or not 2 <= draws <= 2**27:
        raise ValueError(f"`draws` must be a whole number from 2 to 2**27, not {draws!r}.")
    flat, layout = flat_parameters(model, theta)
    table = None if data is None else as_table(data)
    fisher = make_fisher(model, layout, table, int(draws), seed)
    if (misread := fisher.require_indices_inside(flat)) is not False:
        flat = jnp.where(misread, np.nan, flat)
    n = table.n if table is not None and fisher.given else 1
    length = padded_length(n) if is_eager() and fisher.given else n
    weights = pad_rows(np.ones(n), length, 0.0) if is_eager() else jnp.ones(n)
    matrix, error, mass, failed, irregular = _mean_information(fisher.padded(length), flat, weights)
    if is_eager():
        require_unit_mass(np.asarray(mass)[:n] if fisher.given else np.asarray(mass)[0])
        if failed:
            raise ValueError(
                "The expected information is infinite at this `theta`, or the score is not finite, or too rough to "
                "integrate, where the model has mass."
            )
        if np.any(irregular):
            name = layout.names[fisher.program.chart.natural_positions(int(np.argmax(irregular)))[0]]
            raise ValueError(
                f"The score of {name} does not have mean 0, so the model has no Fisher information here. Either an "
                "edge of the density moves with it, as in Uniform(0, θ), or `sample` disagrees with the log-density."
            )
    return (matrix, error) if with_error else matrix
