"""Estimators that match a model to the sample: in chosen moments, or in the distribution function."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from .._compiling.closure import close
from .._inputs.aliases import Constraints, DataLike, Params, Row
from .._inputs.domains import Interval
from .._integration.panels import NODES
from .._integration.quadrature import Integrand, carried, nodes
from .._solving.problems import Moments, Problem
from .density import takes_more_than
from .model import Model


def _require_support(model: Any, what: str) -> None:
    if not isinstance(model, Model):
        raise TypeError(f"{what} needs an ap.Model, not {model!r}.")
    if not model.is_integrable:
        raise ValueError(f"{what} integrates the density, so the model needs the `support` of a single response.")


def _integral(compute: Callable[[], Array]) -> Array:
    """`compute()`. A kink of a density is none of its integral, which the name tells the proof of smoothness."""

    def _smooth_integral() -> Array:
        return compute()

    result: Array = jax.jit(_smooth_integral)()
    return result


def _covariates(model: Model, functions: Callable[..., Any], theta: Params, row: Row) -> Any:
    """The row as a design of one row. Columns that nothing reads are zeros, so that they need not be numbers."""

    def all_that_reads(theta: Params, row: Row) -> Any:
        support = model.support(theta, row) if callable(model.support) and takes_more_than(model.support, 1) else ()
        return model.logpdf(theta, row), functions(row), jax.tree.leaves(support)

    leaves, treedef = jax.tree.flatten(row)
    used = close(all_that_reads, theta, row).used[-len(leaves) :]
    kept = [leaf if read else np.zeros(leaf.shape, leaf.dtype) for leaf, read in zip(leaves, used, strict=True)]
    return jax.tree.unflatten(treedef, [leaf[None] for leaf in kept])


def _moment_gaps(model: Model, functions: Callable[..., Any], theta: Params, row: Row) -> Array:
    if model.response is None and len(jax.tree.leaves(row)) > 1:
        raise ValueError("the data have several columns, so the model needs a `response`")
    law = model.at(theta, None if model.response is None else _covariates(model, functions, theta, row))

    def flat(row: Row) -> Array:
        return ravel_pytree(functions(row))[0].astype(float)

    return flat(row) - _integral(lambda: law.expect(flat).value)


def _each(functions: tuple[Callable[..., Any], ...], row: Row) -> list[Any]:
    return [function(row) for function in functions]


def method_of_moments(model: Model, functions: Any, **options: Any) -> Moments:
    """The moments f(row) − E_θ f, with the expectation found by integrating the model's density.

    With a `response`, the expectation is given the row's other columns. Where it does not exist the moments are NaN.

    Args:
        model: a `Model` with a `support`.
        functions: a function of the row that gives one or more numbers, or a list of such functions. With more
            numbers than parameters this is GMM.
        **options: those of `Moments`.

    Returns:
        A problem for `ap.fit`.

    Examples:
        >>> import jax.numpy as jnp, asympt as ap
        >>> model = ap.Model(lambda rate, y: jnp.log(rate) - rate * y, constraints=ap.positive, support=ap.positive)
        >>> problem = ap.method_of_moments(model, lambda y: y**2)
    """
    _require_support(model, "The method of moments")
    several = tuple(functions) if isinstance(functions, list | tuple) else (functions,)
    if not several or not all(map(callable, several)):
        raise TypeError(f"`functions` must be a function of the row, or a list of them, not {functions!r}.")
    g = functools.partial(_moment_gaps, model, functools.partial(_each, several))
    return Moments(g, constraints=model.constraints, **options)


def _distribution_function(model: Model, theta: Params, y: Array) -> Array:
    """F_θ at the sorted points `y`, from one quadrature whose panels end at them."""
    law = model.at(theta)
    if law.density is None or law.density.kind is not Interval:
        raise ValueError("the Cramér–von Mises distance needs a continuous law: an interval without atoms")
    still = lax.stop_gradient(law.density).measure(lax.stop_gradient(law.theta))
    x, weights, integral = nodes(still._replace(knots=jnp.append(still.knots, y)), Integrand(lambda _: jnp.ones(1)))
    # A panel's outer nodes lie on its ends, so it is placed among the points as a whole. The tails' nodes follow.
    panel = np.minimum(np.arange(len(x)), len(x) // NODES * NODES) // NODES
    middles = jax.ops.segment_sum(weights * x, panel, panel[-1] + 1) / jax.ops.segment_sum(
        weights, panel, panel[-1] + 1
    )
    middles = jnp.where(panel < panel[-1], jnp.nan_to_num(middles)[panel], x)
    moving = law.density.measure(law.theta)._replace(knots=y)
    _, weights = carried(moving, x + 1e-10 * (middles - x), weights)
    masses = jax.ops.segment_sum(weights, jnp.searchsorted(y, middles), len(y) + 1)
    if len(still.knots):
        # The nodes stay put when a kink moves. What that leaves out of the derivatives is missing from the total.
        kink = still.knots[jnp.argmax(jnp.isfinite(still.knots))]
        masses = masses.at[jnp.searchsorted(y, kink)].add(lax.stop_gradient(jnp.sum(masses)) - jnp.sum(masses))
    return jnp.where(integral.normalised & integral.accurate[0], jnp.cumsum(masses)[:-1], np.nan)


def _squared_gaps(source: Any, theta: Params, data: DataLike, weights: Array) -> Array:
    if getattr(data, "ndim", None) != 1:
        raise ValueError("the data must be one column of numbers")
    ordered, order = lax.sort((data, jnp.arange(len(data))), num_keys=1)
    below, through = (jnp.searchsorted(ordered, data, side) for side in ("left", "right"))
    shares = jnp.append(0.0, jnp.cumsum(weights[order])) / jnp.sum(weights)
    if isinstance(source, Model):
        fitted = _integral(lambda: _distribution_function(source, theta, ordered))[below]
    else:
        fitted = jax.vmap(lambda y: jnp.reshape(source(theta, y), ()))(data)
    return -((fitted - (shares[below] + shares[through]) / 2) ** 2)


class MinimumDistance(Problem):
    """θ̂ minimises the Cramér–von Mises distance n·∫(Fₙ − F_θ)² dF_θ = 1/(12n) + Σ (F_θ(y₍ᵢ₎) − (i − ½)/n)².

    The data are one column. The sandwich allows for each row's effect on the others' ranks, and `loglik` is minus the
    sum above. Boos (1981), *Minimum distance estimators for location and goodness of fit*.

    Args:
        model: a continuous `Model` with a `support`, or a distribution function `cdf(theta, y)`, which is quicker.
        constraints: as for `Model`; by default the model's own.

    Examples:
        >>> import jax, asympt as ap
        >>> problem = ap.MinimumDistance(lambda mu, y: jax.nn.sigmoid(y - mu))
        >>> round(float(ap.fit(problem, [1.0, 2.0, 3.0], 1.5).params), 4)
        2.0
    """

    role: ClassVar[str] = "distance"
    whole_sample: ClassVar[bool] = True

    def __init__(self, model: Any, *, constraints: Constraints = None) -> None:
        if not callable(model):
            _require_support(model, "Minimum distance")
            if model.response is not None:
                raise ValueError("Minimum distance needs a model of one number, without a `response`.")
            constraints = model.constraints if constraints is None else constraints
        self.function, self.constraints = functools.partial(_squared_gaps, model), constraints
