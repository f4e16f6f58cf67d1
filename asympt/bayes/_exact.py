"""The posterior itself, rather than an approximation to its shape."""

import warnings
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._compiling.partly_traced import PartlyTraced
from .._compiling.staging import is_eager, is_traced
from .._fitting.parameter_density import ParameterDensity, bulk
from .._fitting.weights import Frequency
from .._inputs.aliases import DataLike, Params
from .._inputs.arguments import whole_number
from .._inputs.data import list_rows
from .._inputs.layout import Layout, not_found, path_keys, path_name
from .._integration.points import student_points
from .._integration.sinh_grid import MAX_GRID_DIMENSION, MAX_GRID_NODES, Grid, make_grid
from .._solving.problems import Problem
from .._solving.status import FitWarning, Status
from ._integration import Integral, by_importance, by_quadrature, from_draws
from ._result import Posterior
from ._setup import Prior, prepare_posterior

# Evaluations of one row's log-density: what is spent unasked, and what is refused.
AFFORDABLE_WORK = 2 * 10**9
_MAX_WORK = 10**11
_TARGET_ERROR = 1e-4
_DRAWS = 8192


def _work(density: ParameterDensity, grid: Grid) -> int:
    return grid.size * grid.dimension * density.cost


def _choose_grid(density: ParameterDensity, method: str | None, nodes: int | None) -> Grid | None:
    if method not in (None, "quadrature", "importance"):
        raise ValueError(not_found(method, ["quadrature", "importance"], "method"))
    size, plain = len(density.free), density.chart.is_identity
    if method == "importance" or (method is None and not (plain and size <= MAX_GRID_DIMENSION)):
        return None
    if not plain:
        raise ValueError("Quadrature covers constraints that are intervals. Use method='importance'.")
    grid = make_grid(size, nodes)
    if method is None and nodes is None and size > 1 and _work(density, grid) > AFFORDABLE_WORK:
        return None
    if _work(density, grid) > _MAX_WORK:
        raise ValueError(f"Quadrature is limited to {_MAX_WORK:,} nodes × rows; this has {_work(density, grid):,}.")
    return grid


def _refined(density: ParameterDensity, grid: Grid, refine: bool) -> tuple[Integral, Grid]:
    centre, spread, peak = bulk(density)
    while True:
        integral, finer = by_quadrature(density, centre, spread, peak, grid), grid.finer()
        final = not refine or np.asarray(integral.code) == Status.NO_MAXIMUM
        if final or np.all(np.asarray(integral.errors) < _TARGET_ERROR):
            return integral, grid
        # Every size is a compilation, and in one dimension nodes are cheap.
        finer = finer.finer().finer() if grid.dimension == 1 else finer
        if finer.size > MAX_GRID_NODES // (8 if grid.dimension == 1 else 1) or _work(density, finer) > AFFORDABLE_WORK:
            return integral, grid
        grid = finer


def _flat_draws(draws: Any, layout: Layout, start: Any, held: np.ndarray) -> Any:
    """(count, d) from arrays that have the parameters' names and one or more leading axes."""
    draws = draws.get_samples() if hasattr(draws, "get_samples") else getattr(draws, "position", draws)
    draws = {name: draws[name] for name in draws.columns} if hasattr(draws, "columns") else draws
    leaves = jax.tree.flatten_with_path(draws, is_leaf=lambda x: isinstance(x, list) and np.isscalar(x[0]))[0]
    named = {path_name(path_keys(path), layout.root): leaf for path, leaf in leaves}
    if len(named) == len(layout.blocks) == 1:
        named = {path_name(layout.blocks[0][0], layout.root): leaves[0][1]}
    xp: ModuleType = jnp if is_traced((draws, start)) else np
    parts = []
    for path, shape, place in layout.blocks:
        name = path_name(path, layout.root)
        if name not in named and not held[place].all():
            raise ValueError(f"In `draws`: {not_found(name, named, 'array of draws of')}")
        values = xp.asarray(named[name], float) if name in named else xp.reshape(start[place], (1, *shape))
        if values.ndim <= len(shape) or values.shape[values.ndim - len(shape) :] != shape:
            raise ValueError(f"The draws of {name} must have shape (draws, *{shape}), not {values.shape}.")
        parts.append(values.reshape(-1, place.stop - place.start))
    counts = [len(part) for part, (*_, place) in zip(parts, layout.blocks, strict=True) if not held[place].all()]
    if min(counts) != max(counts) or counts[0] < 2:
        raise ValueError(f"Every parameter needs the same number of draws, at least 2, not {counts}.")
    return xp.concatenate([xp.broadcast_to(part, (counts[0], part.shape[1])) for part in parts], 1)


def posterior(
    model: Problem,
    data: DataLike,
    init: Params,
    prior: Prior = None,
    *,
    method: str | None = None,
    nodes: int | None = None,
    draws: Any = None,
    seed: int = 0,
    weights: Frequency | None = None,
    fixed: Mapping[str, Any] | None = None,
) -> Posterior:
    """The posterior π(θ | data) ∝ exp(`prior`(θ))·Π f(rowᵢ; θ).

    Args:
        model: An `ap.Model` or an `ap.Joint`.
        data: The rows, as for `ap.fit`.
        init: Where the search for the peak starts, as for `ap.fit`.
        prior: A log-density of the parameters, which may be improper. None is flat.
        method: `"quadrature"`, the default up to three parameters, or `"importance"`.
        nodes: The number on each axis of a quadrature, which outside `jit` is otherwise raised until the result
            settles; or the sample size of importance sampling.
        draws: A sample from BlackJAX, NumPyro or elsewhere, to use in place of a `method`.
        seed: The seed of importance sampling.
        weights: A `Frequency`.
        fixed: Values at which to hold named parameters.

    Returns:
        A `Posterior`.

    Examples:
        >>> import asympt as ap
        >>> normal = ap.Model(lambda mu, y: -0.5 * (y - mu) ** 2)
        >>> found = ap.bayes.posterior(normal, [1.0, 2.0, 9.0], 0.0, lambda mu: -0.5 * mu**2)
        >>> print(f"{found.params:.2f} {found.se:.2f}")
        3.00 0.50
    """
    inputs, density = prepare_posterior(model, data, init, prior, weights, fixed)
    layout, eager = inputs.task.objective.program.layout, is_eager()
    nodes = None if nodes is None else whole_number(nodes, "nodes", 17)
    if draws is not None and method is not None:
        raise ValueError("Give `draws` or a `method`, not both.")
    grid = None if draws is not None else _choose_grid(density, method, nodes)
    if grid is not None:
        (integral, grid), method = _refined(density, grid, eager and nodes is None), "quadrature"
    else:
        count = _DRAWS if nodes is None else whole_number(nodes, "nodes", 256)
        rule = student_points(len(density.free), count, whole_number(seed, "seed", 0))
        if draws is None:
            integral, method = by_importance(density, *bulk(density), *rule), "importance"
        else:
            moving = [p for c in density.free for p in density.chart.natural_positions(c)]
            held = ~np.isin(np.arange(layout.size), moving)
            theta = _flat_draws(draws, layout, density.chart.natural(density.start), held)
            (integral, impossible), method = from_draws(density, theta, *rule), "draws"
            if eager and np.any(impossible):
                raise ValueError(
                    f"The posterior is zero or undefined at `draws` in {list_rows(np.asarray(impossible))}. Draws "
                    "must be on the parameters' natural scale."
                )
    result = Posterior(layout, PartlyTraced((inputs, density)), integral, method, grid)  # type: ignore[arg-type, call-arg]
    if eager and result.status != Status.OK:
        warnings.warn(result.message, FitWarning, 2)
    return result
