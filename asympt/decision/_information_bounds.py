"""The van Trees inequality, and the local minimax bound that follows from it."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._compiling.closure import Closure, close
from .._compiling.staging import staged
from .._derivatives.mistakes import must_trace
from .._derivatives.parameter_function import of_parameters
from .._fitting.information import expected_information
from .._fitting.parameter_density import Nodes, ParameterDensity, bulk, sampled_nodes
from .._inputs.aliases import DataLike, FlatParams, Params
from .._inputs.arguments import whole_number
from .._inputs.chart import make_chart
from .._inputs.data import as_table
from .._inputs.layout import Layout, ravel
from .._integration.points import sobol_points, student_points
from .._integration.sinh_grid import MAX_GRID_DIMENSION, Grid, make_grid
from .._laws.aliases import Support
from .._laws.model import Model, require_model
from .._risk.grids import Target, map_rows

_LEGENDRE_NODES = {1: (96, 64), 2: (24, 16), 3: (14, 10)}
_SAMPLE = 4096
_CHUNK = 32
# For a model with `sample` alone, at each node.
_DRAWS = 2**15


class InformationBound(NamedTuple):
    """A lower bound on the error of every estimator.

    Attributes:
        value: The trace of `matrix`, which bounds the mean squared error.
        error: The error of the integrals in `value`.
        matrix: The bound on the mean of error·errorᵀ.
        information: E I(θ), per observation.
        prior_information: The information of the prior.
    """

    value: float
    error: float
    matrix: np.ndarray
    information: np.ndarray
    prior_information: np.ndarray


@dataclass(frozen=True, eq=False)
class CosinePrior:
    """A log-density on a box; see `cosine_prior`."""

    lower: np.ndarray
    upper: np.ndarray
    layout: Layout

    def __call__(self, theta: FlatParams) -> Array:
        width = self.upper - self.lower
        share = (ravel(theta, "theta")[0] - self.lower) / width
        inside = (share > 0) & (share < 1)
        logs = np.log(2 / width) + 2 * jnp.log(jnp.sin(np.pi * jnp.where(inside, share, 0.5)))
        return jnp.sum(jnp.where(inside, logs, -np.inf))


def cosine_prior(lower: Params, upper: Params) -> CosinePrior:
    """The prior (2/w)·cos²(π(θ − midpoint)/w) on each side, of width w, of the box from `lower` to `upper`.

    Of all priors on the box it has the least information, 4π²/w², and so gives the van Trees bound its best constant.

    Args:
        lower: The box's lower corner, shaped like the parameters.
        upper: Its upper corner.

    Returns:
        A log-density of the parameters.

    Examples:
        >>> import asympt as ap
        >>> round(float(ap.decision.cosine_prior(-1, 1)(0.5)), 4)  # log ½
        -0.6931
    """
    (low, layout), (high, other) = ravel(lower, "lower"), ravel(upper, "upper")
    if layout.names != other.names or not np.all(np.isfinite(high - low) & (low < high)):
        raise ValueError("`lower` and `upper` must be finite, shaped like the parameters, and have lower < upper.")
    return CosinePrior(low, high, layout)


class _Rule(NamedTuple):
    points: np.ndarray
    weights: np.ndarray
    prior_information: np.ndarray


def _cosine_rules(prior: CosinePrior) -> list[_Rule]:
    size, width = prior.layout.size, prior.upper - prior.lower

    def tensor(count: int) -> tuple[np.ndarray, np.ndarray]:
        x, w = np.polynomial.legendre.leggauss(count)
        index = np.indices([count] * size).reshape(size, -1).T
        return (x[index] + 1) / 2, np.prod((w * np.cos(np.pi * x / 2) ** 2)[index], 1)

    def sample(seed: int) -> tuple[np.ndarray, np.ndarray]:
        shares = np.linspace(0, 1, 8193)
        u = np.interp(sobol_points(size, _SAMPLE // 4, seed), shares - np.sin(2 * np.pi * shares) / (2 * np.pi), shares)
        return u, np.full(len(u), 1 / len(u))

    rules = map(tensor, _LEGENDRE_NODES[size]) if size <= MAX_GRID_DIMENSION else map(sample, (0, 1))
    return [_Rule(prior.lower + width * u, w, np.diag((2 * np.pi / width) ** 2)) for u, w in rules]


@staged
def _prior_nodes(density: ParameterDensity, centre: Array, spread: Array, rule: Any) -> tuple[Nodes, Array]:
    if isinstance(rule, Grid):
        nodes = density.nodes(centre, jnp.linalg.cholesky(spread), *rule.points())
    else:
        nodes = sampled_nodes(density, centre, spread, *rule)
    return nodes, jax.vmap(jax.grad(density.log))(nodes.theta)


def _checked_rule(nodes: Nodes, scores: Any, tolerance: float) -> _Rule:
    kept = np.asarray(nodes.weights) > 1e-200
    theta, weights, scores = (np.asarray(values)[kept] for values in (nodes.theta, nodes.weights, scores))
    scaled = np.sqrt(weights)[:, None] * scores
    information = scaled.T @ scaled
    # The proof integrates by parts, which holds just if E score = 0 and E (θ − c)·score = −1.
    by_parts = weights @ ((theta - theta[weights.argmax()]) * scores) if kept.any() else np.nan
    centred = np.abs(weights @ scores) <= tolerance * np.sqrt(np.diag(information))
    if not np.all(centred & (np.abs(by_parts + 1) <= tolerance)):
        raise ValueError(
            "The van Trees bound needs a proper, continuous prior that falls to 0 at the edge of its `support`, and "
            "this one does not, or `support` is wider than the set on which it is positive."
        )
    if np.any(np.sum(scaled[weights < 1e-24] ** 2, 0) > 1e-3 * np.diag(information)):
        raise ValueError("The prior's information is infinite, or nearly so: it must fall faster at its edges.")
    return _Rule(theta[weights > 1e-20], weights[weights > 1e-20], information)


def _general_rules(prior: Callable[[Any], Any], start: Any, layout: Layout, support: Support) -> list[_Rule]:
    chart, size = make_chart(support, layout), layout.size
    if not chart.is_identity:
        raise ValueError("The prior's `support` must be made of intervals. Write the model in free parameters.")
    density = ParameterDensity(chart, tuple(range(size)), start, of_parameters(prior, layout, "prior"))
    if not (chart.inside(start).all() and np.isfinite(density.log(start))):
        raise ValueError("`init` must lie within the prior's `support`, where its log-density is finite.")
    centre, spread, _ = bulk(density)
    if size > MAX_GRID_DIMENSION:
        rules: Any = [student_points(size, _SAMPLE, seed) for seed in (0, 1)]
    else:
        grid = make_grid(size, 1025 if size == 1 else None)
        rules = [grid._replace(reach=grid.reach - shorter) for shorter in (0.0, 0.37)]
    tolerance = 0.01 if size <= MAX_GRID_DIMENSION else 0.1
    return [_checked_rule(*_prior_nodes(density, centre, spread, rule), tolerance) for rule in rules]


def _averages(integrand: Closure, rule: _Rule, explain: Callable[[np.ndarray], Any]) -> list[np.ndarray]:
    totals: Any = [0.0] * 3
    for first in range(0, len(rule.weights), _CHUNK):
        points, weights = rule.points[first : first + _CHUNK], rule.weights[first : first + _CHUNK]
        parts = [np.asarray(p)[: len(points)] for p in map_rows(integrand, np.resize(points, (_CHUNK, len(points.T))))]
        usable = functools.reduce(np.logical_and, [np.isfinite(part).all((1, 2)) for part in parts])
        if weights[~usable].sum() > 1e-11:
            theta = points[np.argmax(np.where(usable, 0.0, weights))]
            explain(theta)
            raise ValueError(
                f"The information or the derivative of `target` is not finite at {theta}, within the prior."
            )
        totals = [total + np.tensordot(weights[usable], p[usable], 1) for total, p in zip(totals, parts, strict=True)]
    return list(totals)


def van_trees(
    model: Model,
    prior: Callable[[Any], Any],
    init: Params = None,
    *,
    n: int | None = None,
    target: Target = None,
    support: Support = None,
    data: DataLike = None,
) -> InformationBound:
    """A lower bound on the mean squared error, averaged over `prior`, of every estimator of θ or of g(θ) = `target`(θ):

        E (error·errorᵀ) ≥ G·(n·E I(θ) + J)⁻¹·Gᵀ,    G = E ∂g/∂θ,    J = E ∇log π·∇log πᵀ.

    Gill and Levit (1995), *Applications of the van Trees inequality*.

    Args:
        model: A model with a `support` or a `sample`.
        prior: A `cosine_prior`, or any log-density that vanishes at the edge of `support`.
        init: A point inside `support`. A `cosine_prior` needs none.
        n: The sample size. The default is the number of rows of `data`, or 1.
        target: The function of θ that is estimated under squared error. The default is θ itself.
        support: The prior's support, made of intervals. The default is the model's constraints.
        data: A regression's covariates.

    Returns:
        A result with the bound as `matrix`, its trace `value`, and the `error` of that.

    Examples:
        >>> import asympt as ap
        >>> from jax.scipy.stats import norm
        >>> normal = ap.Model(lambda mu, y: norm.logpdf(y, mu), support=ap.real)
        >>> round(ap.decision.van_trees(normal, ap.decision.cosine_prior(-1, 1), n=10).value, 4)  # 1/(10 + π²)
        0.0503
    """
    require_model(model)
    n = whole_number((1 if data is None else as_table(data).n) if n is None else n, "n")
    if isinstance(prior, CosinePrior):
        layout, rules = prior.layout, _cosine_rules(prior)
        domain = make_chart(model.constraints, layout)
        if not (domain.is_identity and domain.inside(prior.lower).all() and domain.inside(prior.upper).all()):
            raise ValueError("The prior's box must lie within the model's constraints, which must be intervals.")
    elif init is None:
        raise TypeError("A prior other than a cosine_prior needs `init`, a point at which it is positive.")
    else:
        start, layout = ravel(init)
        rules = _general_rules(prior, start, layout, model.constraints if support is None else support)

    def information(theta: FlatParams) -> Any:
        return expected_information(model, layout.unravel(theta), data, with_error=True, draws=_DRAWS)

    @must_trace("target")
    def integrand(theta: Array) -> tuple[Array, ...]:
        aim = lambda t: t if target is None else jnp.asarray(ravel(target(layout.unravel(t)), "target")[0])
        return *information(theta), jax.jacfwd(aim)(theta)

    closure = close(integrand, rules[0].points[0])
    bounds = []
    for rule in rules:
        mean, noise, slope = _averages(closure, rule, information)
        reach = np.linalg.solve(n * mean + rule.prior_information, slope.T)
        bounds.append((slope @ reach, mean, n * np.sum(np.abs(reach @ reach.T) * noise)))
    (matrix, mean, noise), (other, *_) = bounds
    value = float(np.trace(matrix))
    error = float(abs(value - np.trace(other)) + noise)
    return InformationBound(value, error, matrix, mean, rules[0].prior_information)


def local_minimax_bound(
    model: Model, theta0: Params, n: int, radius: Params, *, target: Target = None, data: DataLike = None
) -> InformationBound:
    """A lower bound on every estimator's largest mean squared error within `radius`/√n of `theta0`, in each element.

    It is `van_trees` under the cosine prior on that box. As n and then the radius grow, n times it tends to the local
    asymptotic minimax bound tr(G·I(θ₀)⁻¹·Gᵀ).

    Args:
        model: A model with a `support` or a `sample`.
        theta0: The parameters θ₀.
        n: The sample size.
        radius: One number, or one for each parameter, shaped like `theta0`.
        target: The function of θ that is estimated under squared error. The default is θ itself.
        data: A regression's covariates.

    Returns:
        A result like that of `van_trees`.

    Examples:
        >>> import asympt as ap
        >>> from jax.scipy.stats import norm
        >>> normal = ap.Model(lambda mu, y: norm.logpdf(y, mu), support=ap.real)
        >>> round(400 * ap.decision.local_minimax_bound(normal, 0.0, 400, 10).value, 2)  # 1/(1 + π²/10²)
        0.91
    """
    (centre, layout), reach = ravel(theta0, "theta0"), ravel(radius, "radius")[0] / math.sqrt(whole_number(n, "n"))
    if len(reach) not in (1, layout.size) or not np.all(reach > 0):
        raise ValueError("`radius` must be positive, and either one number or shaped like `theta0`.")
    prior = cosine_prior(layout.unravel(centre - reach), layout.unravel(centre + reach))
    return van_trees(model, prior, n=n, target=target, data=data)
