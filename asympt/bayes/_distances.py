"""How close a posterior is to its normal limit, or to another posterior, and how that changes with n."""

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._compiling.staging import staged
from .._fitting.estimate import WaldEstimate
from .._fitting.parameter_density import Nodes, ParameterDensity
from .._fitting.weights import Frequency
from .._inputs.aliases import DataLike, Params
from .._inputs.arguments import number_between, whole_number
from .._inputs.data import as_table
from .._integration.sinh_grid import Grid, make_grid
from .._numerics.chunks import map_points
from .._solving.problems import Problem
from .._solving.status import estimate_is_valid
from ._exact import AFFORDABLE_WORK, posterior
from ._integration import Integral, grid_nodes
from ._result import Posterior, flat_like
from ._setup import Prior

if TYPE_CHECKING:
    import pandas as pd

# |p − q| has kinks, so it needs more nodes than a moment does.
_NODES = {1: 2049, 2: 225, 3: 73}


def _dense_grid(own: Posterior) -> Grid | None:
    if own.grid is None:
        return None
    dense = make_grid(own.grid.dimension, max(own.grid.nodes, _NODES[own.grid.dimension]))
    return dense._replace(reach=own.grid.reach) if dense.size * own.density.cost <= AFFORDABLE_WORK else own.grid


def _excess(density: ParameterDensity, integral: Integral, grid: Grid | None, log_other: Any) -> Array:
    """∫ max(p − q, 0), which is the total variation, over the nodes of p."""
    nodes: Nodes = integral.nodes if grid is None else grid_nodes(density, integral.centre, integral.spread, grid)
    log_ratio = jnp.minimum(log_other(nodes.theta) - nodes.log_density, 600.0)
    masses = jnp.where(nodes.weights > 0, -nodes.weights * jnp.expm1(log_ratio), 0.0)
    total = jnp.sum(jnp.maximum(masses, 0.0)) if grid is None else grid.positive_part(masses)
    return jnp.where(estimate_is_valid(integral.code), jnp.clip(total, 0.0, 1.0), np.nan)


@staged
def _from_normal(density: ParameterDensity, integral: Integral, grid: Grid | None, mean: Array, cov: Array) -> Array:
    places = density.positions
    root = jnp.linalg.cholesky(cov[np.ix_(places, places)])

    def log_normal(theta: Array) -> Array:
        z = jax.scipy.linalg.solve_triangular(root, (theta - mean[None, :])[:, places].T, lower=True)
        return -jnp.sum(z * z + math.log(2 * math.pi), 0) / 2 - jnp.sum(jnp.log(jnp.diag(root)))

    return _excess(density, integral, grid, log_normal)


@staged
def _between(
    first: tuple[ParameterDensity, Integral, Grid | None], second: tuple[ParameterDensity, Integral, Grid | None]
) -> Array:
    def over(own: Any, other: Any) -> Array:
        density, integral, _ = other

        def log_other(theta: Array) -> Array:
            inside = jnp.all(density.chart.inside(density.chart.coordinates(theta)))
            return jnp.where(inside, density.log(theta), -np.inf) - integral.log_evidence

        return _excess(own[0], own[1], own[2], lambda theta: map_points(log_other, theta, density.cost))

    # The nodes of the wider posterior could step over the narrower one.
    widths = [jnp.nan_to_num(jnp.sum(jnp.log(p[1].se[p[0].positions])), nan=np.inf) for p in (first, second)]
    return lax.cond(widths[0] <= widths[1], lambda: over(first, second), lambda: over(second, first))


def total_variation(first: Posterior, second: Posterior | WaldEstimate | None = None) -> Array:
    """sup over sets A of |P(A) − Q(A)|, which is ½∫|p − q|, for a posterior P.

    Args:
        first: The posterior P.
        second: Q: another posterior, or the normal law of a fit, a `laplace` result or an `ap.Estimate`. By default it
            is the Bernstein–von Mises limit, `first.normal_limit()`.

    Returns:
        The distance, from 0 to 1.

    Examples:
        >>> import asympt as ap
        >>> normal = ap.Model(lambda mu, y: -0.5 * (y - mu) ** 2)
        >>> found = ap.bayes.posterior(normal, [1.0, 2.0, 9.0], 0.0, lambda mu: -0.5 * mu**2)
        >>> print(f"{ap.bayes.total_variation(found, ap.Estimate(4.0, cov=[[0.25]])):.3f}")  # 2Φ(1) − 1
        0.683
    """
    if not isinstance(first, Posterior):
        raise TypeError(f"The first argument must be the result of ap.bayes.posterior, not {type(first).__name__}.")
    second = first.normal_limit() if second is None else second
    if not isinstance(second, Posterior | WaldEstimate):
        raise TypeError(f"The second argument must be a posterior, a fit or an ap.Estimate, not {second!r}.")
    if first.flat.ndim > 1:
        return jax.vmap(total_variation, (0, 0 if second.flat.ndim > 1 else None))(first, second)
    if first.names != second.names:
        raise ValueError(f"The two laws have different parameters: {first.names[:9]} and {second.names[:9]}.")
    own = first.density, first.integral, _dense_grid(first)
    if isinstance(second, WaldEstimate):
        return _from_normal(*own, second.flat, second.cov)
    if not np.array_equal(first.density.positions, second.density.positions):
        raise ValueError("The two posteriors differ in which parameters are fixed or tied.")
    return _between(own, (second.density, second.integral, _dense_grid(second)))


def _first_rows(model: Problem, data: DataLike, n: int) -> tuple[Any, Frequency | None]:
    """Weights let every n share one compilation, but the terms of an `ap.Joint` would still see the later rows."""
    table = as_table(data)
    if getattr(model, "whole_sample", False):
        return jax.tree.map(lambda column: column[:n], table.arrays()), None
    return data, Frequency(np.arange(table.n) < n)


def concentration(
    model: Problem,
    data: DataLike,
    init: Params,
    prior: Prior = None,
    *,
    sizes: Iterable[int],
    truth: Params = None,
    radius: float | None = None,
    method: str | None = None,
    nodes: int | None = None,
    fixed: Mapping[str, Any] | None = None,
) -> "pd.DataFrame":
    """The posterior from the first n rows, for each n in `sizes`.

    Args:
        model: An `ap.Model` or an `ap.Joint`.
        data: The rows, as for `ap.fit`.
        init: Where the search for the peak starts, as for `ap.fit`.
        prior: A log-density of the parameters, which may be improper. None is flat.
        sizes: The sample sizes.
        truth: The true parameters, given together with `radius`.
        radius: The distance from `truth` beyond which `outside` counts.
        method: As for `posterior`.
        nodes: As for `posterior`.
        fixed: Values at which to hold named parameters.

    Returns:
        A data frame with a row for each n and parameter. `scaled_sd`, √n·sd, settles. `scaled_gap`, √n·(mean − MLE),
        and `total_variation` from the normal limit tend to 0. So does `outside`, the posterior probability of being
        more than `radius` from `truth`, if those are given.

    Examples:
        >>> import asympt as ap
        >>> normal = ap.Model(lambda mu, y: -0.5 * (y - mu) ** 2)
        >>> table = ap.bayes.concentration(normal, [1.0, 2.0, 9.0], 0.0, lambda mu: -0.5 * mu**2, sizes=[1, 3])
        >>> table["mean"].round(4).tolist()
        [0.5, 3.0]
    """
    import pandas as pd

    rows, sizes = as_table(data).n, [whole_number(n, "sizes") for n in sizes]
    if not sizes or max(sizes) > rows:
        raise ValueError(f"`sizes` must list sample sizes of at most the {rows:,} rows of the data, not {sizes}.")
    if (truth is None) != (radius is None):
        raise ValueError("Give both `truth` and `radius`, or neither.")
    frames = []
    for n in sizes:
        first, weights = _first_rows(model, data, n)
        found = posterior(model, first, init, prior, method=method, nodes=nodes, weights=weights, fixed=fixed)
        limit = found.normal_limit()
        mean, sd, mle = (np.asarray(v) for v in (found.flat, found.flat_se, limit.flat))
        columns = {"n": n, "parameter": found.labels, "mean": mean, "sd": sd, "mle": np.where(limit.ok, mle, np.nan)}
        columns |= {"scaled_sd": n**0.5 * sd, "scaled_gap": n**0.5 * (mean - columns["mle"])}
        columns["total_variation"] = float(total_variation(found, limit))
        if truth is not None:
            centre, reach = flat_like(truth, found.layout, "truth"), number_between(radius, "radius", 0, math.inf)
            below, above = (np.asarray(found.cdf(found.layout.unravel(centre + r))) for r in (-reach, reach))
            columns["outside"] = np.maximum(1 - above + below, 0.0)
        frames.append(pd.DataFrame(columns))
    return pd.concat(frames, ignore_index=True)
