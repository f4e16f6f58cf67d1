"""Full estimation."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from .._compiling.staging import is_traced
from .._covariance.choice import CovChoice
from .._inputs.aliases import DataLike, Params
from .._inputs.data import as_table
from .._inputs.layout import ravel
from .._solving.problems import Moments, Problem
from .first_order import FirstOrder, as_optimiser
from .gmm import make_gmm
from .inputs import FitInputs, box_coordinates, read_inputs
from .method import Method, Newton
from .result import Fit, make_fit
from .starts import MultiStart
from .weights import Weights


def method_for(inputs: FitInputs, search: Method) -> Method:
    """The problem's estimator, with `search` doing each optimisation that it needs."""
    return make_gmm(inputs, search) if isinstance(inputs.problem, Moments) else search


def fit(
    problem: Problem,
    data: DataLike,
    init: Params,
    *,
    cov: CovChoice = None,
    weights: Weights | None = None,
    fixed: Mapping[str, Any] | None = None,
    solver: Any = None,
) -> Fit:
    """Estimates the parameters of `problem` from `data`, starting at `init`.

    It works under `jit`, `vmap` and `grad`. Invalid input raises; a failure to estimate is reported in the
    result's `ok`, `se_ok` and `status`, and outside those transformations also by a `FitWarning`.

    Args:
        problem: A `Model`, `Criterion`, `LeastSquares`, `Equations`, `Moments` or `Joint`.
        data: An array, a data frame, or a pytree of arrays with a row for each observation.
        init: A pytree of numbers on their natural scale, or a function of the data that gives one.
        cov: `"observed"`, `"expected"`, `"opg"`, `"sandwich"`, `"hc1"`, `"hc2"`, `"hc3"`, `"classical"`, a `Cluster`
            or a `HAC`. The default is the problem's own.
        weights: A `Frequency` or a `Sampling`.
        fixed: Values at which to hold named parameters.
        solver: An optax optimiser, which then does the work up to the last Newton steps.

    Returns:
        A `Fit`.

    Examples:
        >>> import asympt as ap
        >>> mean = ap.Model(lambda mu, y: -0.5 * (y - mu) ** 2)
        >>> fit = ap.fit(mean, [1.0, 2.0, 3.0, 6.0], 0.0)
        >>> print(f"{fit.params:.2f} {fit.se:.2f}")
        3.00 0.50
    """
    inputs = read_inputs(problem, data, init, weights, fixed)
    search = Newton() if solver is None else FirstOrder(as_optimiser(solver, inputs.task.chart.size))
    return make_fit(method_for(inputs, search), inputs, cov)


def multistart(
    problem: Problem,
    data: DataLike,
    inits: Any,
    *,
    cov: CovChoice = None,
    weights: Weights | None = None,
    fixed: Mapping[str, Any] | None = None,
) -> Fit:
    """Fits from every start in `inits` in one batch, and returns the best valid fit.

    Args:
        problem: A `Model`, `Criterion`, `LeastSquares`, `Equations`, `Moments` or `Joint`.
        data: An array, a data frame, or a pytree of arrays with a row for each observation.
        inits: A list of starts, an array with one in each row, or a function of the data that gives either.
        cov: As for `fit`.
        weights: A `Frequency` or a `Sampling`.
        fixed: Values at which to hold named parameters.

    Returns:
        A `Fit`, whose `optima()` lists all that were found. Among roots of equations it has the earliest start's.

    Examples:
        >>> import asympt as ap
        >>> import jax.numpy as jnp
        >>> cauchy = ap.Model(lambda mu, y: -jnp.log1p((y - mu) ** 2))
        >>> print(f"{ap.multistart(cauchy, [-9.0, 9.0, 9.0], [-8.0, 8.0]).params:.0f}")
        9
    """
    table = as_table(data)
    inits = table.given_to(inits) if callable(inits) else inits
    if not (isinstance(inits, list | tuple | range) or getattr(inits, "shape", ()) != ()) or not len(inits):
        raise TypeError(f"`inits` must be a list of starts, or an array with one in each row, not {inits!r}.")
    inits = list(inits if is_traced(inits) or not hasattr(inits, "ndim") else np.asarray(inits))
    inputs = read_inputs(problem, table, inits[0], weights, fixed)
    program, starts = inputs.task.objective.program, []
    for i, init in enumerate(inits):
        theta, layout = ravel(init, f"inits[{i}]")
        if layout != program.layout:
            raise ValueError(
                f"`inits[{i}]` has the parameters {layout.names}, unlike `inits[0]`: {program.layout.names}."
            )
        starts.append(box_coordinates(program, theta, f"inits[{i}]"))
    search = MultiStart((jnp if is_traced(starts) else np).stack(starts))
    return make_fit(method_for(inputs, search), inputs, cov)
