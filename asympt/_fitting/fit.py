"""Full estimation."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from .._compiling.staging import is_traced
from .._inputs.data import as_table
from .._inputs.layout import ravel
from .._solving.problems import Moments, Problem
from .first_order import FirstOrder, as_optimiser
from .gmm import make_gmm
from .inputs import FitInputs, box_coordinates, read_inputs
from .method import Method, Newton
from .result import Fit, make_fit
from .starts import MultiStart


def method_for(inputs: FitInputs, search: Method) -> Method:
    """The problem's estimator, with `search` doing each optimisation that it needs."""
    return make_gmm(inputs, search) if isinstance(inputs.problem, Moments) else search


def fit(
    problem: Problem,
    data: Any,
    init: Any,
    *,
    cov: Any = None,
    weights: Any = None,
    fixed: Mapping[str, Any] | None = None,
    solver: Any = None,
) -> Fit:
    """Estimates the parameters of `problem` from `data`, starting at `init`.

    `init` is a pytree of numbers on their natural scale, or a function of the data that gives one. `cov` is
    `"observed"`, `"expected"`, `"opg"`, `"sandwich"`, `"hc1"`, `"hc2"`, `"hc3"`, `"classical"`, a `Cluster` or
    a `HAC`. `weights` is a `Frequency` or a `Sampling`. `fixed` holds named parameters at given values.
    `solver` is an optax optimiser, which then does the work up to the last Newton steps.

    It works under `jit`, `vmap` and `grad`. Invalid input raises; a failure to estimate is reported in the
    result's `ok`, `se_ok` and `status`, and outside those transformations also by a `FitWarning`.
    """
    inputs = read_inputs(problem, data, init, weights, fixed)
    search = Newton() if solver is None else FirstOrder(as_optimiser(solver))
    return make_fit(method_for(inputs, search), inputs, cov)


def multistart(
    problem: Problem,
    data: Any,
    inits: Any,
    *,
    cov: Any = None,
    weights: Any = None,
    fixed: Mapping[str, Any] | None = None,
) -> Fit:
    """Fits from every start in `inits` in one batch, and returns the best valid fit.

    `inits` is a list of starts, an array with one in each row, or a function of the data that gives either.
    Among roots of equations, that of the earliest start is returned. `optima()` of the result lists all that
    were found. The other arguments are those of `fit`.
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
