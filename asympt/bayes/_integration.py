"""The three ways to a posterior's nodes: quadrature, importance sampling, and draws made elsewhere."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._compiling.staging import staged
from .._fitting.parameter_density import Nodes, ParameterDensity, moments, sampled_nodes
from .._integration.points import MAX_PARETO_SHAPE, pareto_shape, tail_length
from .._integration.sinh_grid import Grid
from .._numerics.chunks import map_points
from .._solving.status import Status, first_status
from ._convergence import have_converged

# On the gap to a rule with half the nodes. For a smooth posterior the error itself is about its square.
_USABLE_ERROR = 1e-2
MIN_EFFECTIVE_DRAWS = 100


class Integral(NamedTuple):
    """A posterior as weighted nodes. `centre` and `spread` place the rule; `marginals` are a grid's masses.

    `errors` are those of the mass, of the mean in units of the nodes' spread, and relative ones of the variance.
    """

    nodes: Nodes
    centre: Array
    spread: Array
    marginals: Any
    errors: Array
    pareto_k: Array
    ess: Array
    mean: Array
    se: Array
    cov: Array
    log_evidence: Array
    code: Array


def _saturated_mass(density: ParameterDensity, nodes: Nodes) -> Array:
    """The weight of nodes so near a bound, or so large, that what lies beyond them is lost to rounding."""
    chart, u = density.chart, jax.vmap(density.box)(nodes.z)
    lost = jnp.abs(u) > 1e130
    for bound in (chart.lower[None, :], chart.upper[None, :]):
        lost |= jnp.abs(u - bound) < np.maximum(1e-12 * np.abs(np.nan_to_num(bound, posinf=0, neginf=0)), 1e-130)
    return nodes.weights @ jnp.any(lost[:, np.array(density.free)], 1).astype(float)


def _finish(density: ParameterDensity, nodes: Nodes, usable: Array, peak: Any = 0) -> tuple[Array, ...]:
    """Moments, evidence and status, given whether the mass, the mean and the variance can be trusted.

    `peak` is the solver's status. It sees a posterior that runs off to infinity even where overflow cuts that short.
    """
    assert density.likelihood is not None
    escapes = (peak == Status.NO_MAXIMUM.value) | (_saturated_mass(density, nodes) > _USABLE_ERROR / 10)
    code = first_status(
        (~density.likelihood.is_valid(), Status.INVALID_DATA),
        (~jnp.all(density.chart.inside(density.start)), Status.INVALID_START),
        (escapes, Status.NO_MAXIMUM),
        (~usable[0], Status.INACCURATE),
        (~(usable[1] & usable[2]), Status.BAD_VARIANCE),
    )
    # Measured from a node, a fixed parameter keeps its exact value and a variance of exactly 0.
    origin = nodes.theta[jnp.argmax(nodes.weights)]
    shift, cov = moments(nodes.theta - origin[None, :], nodes.weights)
    proper, cov = code < Status.INVALID_DATA.value, jnp.where(code == Status.OK.value, cov, np.nan)
    mean = jnp.where(proper & usable[1], origin + shift, np.nan)
    return mean, jnp.sqrt(jnp.diag(cov)), cov, jnp.where(proper, nodes.log_mass, np.nan), code


def grid_nodes(density: ParameterDensity, centre: Array, spread: Array, grid: Grid, first: Any = 0) -> Nodes:
    """Nodes whose coordinate `first` depends on the grid's first axis alone."""
    order = (jnp.arange(grid.dimension) + first) % grid.dimension
    root = jnp.linalg.cholesky(spread[order][:, order])[jnp.argsort(order)]
    return density.nodes(centre, root, *grid.points())


@staged
def by_quadrature(density: ParameterDensity, centre: Array, spread: Array, peak: Array, grid: Grid) -> Integral:
    def along(first: Array) -> tuple[Nodes, Array, Array]:
        nodes = grid_nodes(density, centre, spread, grid, first)
        values = nodes.theta[:, density.positions]
        deviations = values - values[jnp.argmax(nodes.weights)][None, :]
        absolute = nodes.weights[:, None] * jnp.abs(deviations)
        squares = absolute * jnp.abs(deviations)
        parts = [nodes.weights[:, None], nodes.weights[:, None] * deviations / absolute.sum(0)[None, :]]
        errors = grid.error(jnp.hstack([*parts, squares / squares.sum(0)[None, :]]), nodes.log_density > -np.inf)
        errors = jnp.stack([part.max() for part in jnp.split(errors, [1, 1 + grid.dimension])])
        return nodes, nodes.weights.reshape(grid.nodes, -1).sum(1), errors

    # One grid for each parameter makes each marginal as accurate as the integral itself.
    every, marginals, errors = jax.lax.map(along, jnp.arange(grid.dimension))
    nodes, errors, blank = jax.tree.map(lambda x: x[0], every), errors.max(0), jnp.array(np.nan)
    results = _finish(density, nodes, errors < np.array([1, 3, 3]) * _USABLE_ERROR, peak)
    return Integral(nodes, centre, spread, marginals, errors, blank, blank, *results)


def _diagnose(nodes: Nodes) -> tuple[Array, Array, Array]:
    tail = jax.lax.top_k(nodes.weights, tail_length(len(nodes.weights)))[0]
    shape, ess = pareto_shape(tail), 1 / jnp.sum(nodes.weights**2)
    return shape, ess, (shape < MAX_PARETO_SHAPE) & (ess >= MIN_EFFECTIVE_DRAWS)


@staged
def by_importance(
    density: ParameterDensity, centre: Array, spread: Array, peak: Array, points: Any, logs: Any
) -> Integral:
    nodes = sampled_nodes(density, centre, spread, points, logs)
    shape, ess, reliable = _diagnose(nodes)
    results = _finish(density, nodes, jnp.full(3, reliable & (peak != Status.NOT_IDENTIFIED.value)), peak)
    return Integral(nodes, centre, spread, None, jnp.full(3, ess**-0.5), shape, ess, *results)


@staged
def from_draws(density: ParameterDensity, theta: Array, points: Any, logs: Any) -> tuple[Integral, Array]:
    """Equal weights on `theta`, with the evidence from importance sampling. Also says which draws are impossible."""
    u = jax.vmap(density.chart.coordinates)(theta)
    z, weights = jax.vmap(density.unconstrained)(u), jnp.full(len(theta), 1 / len(theta))
    log_density, finite = map_points(density.log, theta, density.cost), jnp.all(jnp.isfinite(z), 1)
    centre, spread = moments(jnp.where(finite[:, None], z, 0.0), finite / jnp.sum(finite))
    sampled = sampled_nodes(density, centre, spread, points, logs)
    shape, ess, reliable = _diagnose(sampled)
    log_mass = jnp.where(reliable, sampled.log_mass, np.nan)
    nodes = Nodes(z, theta, log_density - log_mass, weights, log_mass)
    impossible = ~jnp.all(jax.vmap(density.chart.inside)(u), 1) | (log_density == -np.inf)
    converged = have_converged(density, jnp.where(finite[:, None], z, centre[None, :]), sampled, reliable)
    results = _finish(density, nodes, jnp.full(3, ~jnp.any(impossible) & converged))
    return Integral(nodes, centre, spread, None, jnp.full(3, np.nan), shape, ess, *results), impossible
