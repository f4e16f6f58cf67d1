"""How much one bad row can move an estimate."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._compiling.staging import staged
from .._inputs.aliases import Row
from .._inputs.domains import Finite
from .._integration.measure import Measure
from .._laws.aliases import LawLike
from .._laws.base import Law, Mixture, Points
from .._laws.independent import Independent
from .._laws.model_law import ModelLaw
from ._geometry import whitener_of
from ._integrands import Influence
from ._limit_result import Limit
from ._sources import given_law

# A search goes out to about 10⁶ and 10¹² times the law's scale, or as near to a finite end.
_DEPTHS = np.array([14.0, 28.0])
# Points in the first grid along each coordinate, by the number of coordinates.
_GRID = {1: 2049, 2: 129, 3: 33, 4: 17}
_ZOOMS = 6


def _largest(values: Array) -> Array:
    return jnp.max(jnp.where(jnp.isnan(values), -np.inf, values))


def _search_line(measure: Measure, f: Callable[[Array], Array], depth: Array, count: int) -> Array:
    if isinstance(measure.support, Finite):
        return _largest(jax.vmap(f)(measure.atoms))
    axis, (lower, upper) = measure.axis(), measure.ends

    def zoom(t: Array, _: None) -> tuple[Array, Array]:
        x = jnp.clip(axis.point(t)[0], jnp.nextafter(lower, upper), jnp.nextafter(upper, lower))
        values = jax.vmap(f)(jnp.concatenate([jnp.floor(x) if measure.discrete else x, measure.atoms]))
        best = jnp.nanargmax(values[:count])
        return jnp.linspace(t[jnp.maximum(best - 1, 0)], t[jnp.minimum(best + 1, count - 1)], count), _largest(values)

    # The first grid is densest where the mass is.
    grid = np.sinh(np.linspace(-3, 3, count)) / np.sinh(3)
    return jnp.max(lax.scan(zoom, depth * grid, length=_ZOOMS if count > 33 else 3)[1])


def _coordinates(law: Law) -> int:
    if isinstance(law, Mixture | Independent):
        return (max if isinstance(law, Mixture) else sum)(map(_coordinates, law.laws))
    if not isinstance(law, ModelLaw):
        return 0
    if law.density is None:
        raise ValueError("The search for the worst row needs a `support`. Give `over`, a law that has one.")
    return (law.density.kind is not Finite) + (0 if law.covariates is None else _coordinates(law.covariates))


def _supremum(law: Law, f: Callable[[Any], Array], depth: Array, count: int) -> Array:
    """The largest f that a search of the law's support finds."""
    if isinstance(law, Points):
        return _largest(lax.map(f, law.data, batch_size=None if law.n > 64 else law.n))
    if isinstance(law, Mixture):
        return jnp.max(jnp.stack([_supremum(part, f, depth, count) for part in law.laws]))
    if isinstance(law, Independent):

        def rest(known: tuple[Any, ...]) -> Array:
            if len(known) == len(law.laws):
                return f(law.assemble(known))
            return _supremum(law.laws[len(known)], lambda value: rest((*known, value)), depth, count)

        return rest(())
    assert isinstance(law, ModelLaw)

    def given(covariates: Row) -> Array:
        assert law.density is not None
        measure = law.density.measure(law.theta, law.given(covariates))
        return _search_line(measure, lambda y: f(law.with_response(covariates, y)), depth, count)

    return given(None) if law.covariates is None else _supremum(law.covariates, given, depth, count)


@staged
def _suprema(law: Law, function: Influence, count: int) -> Array:
    return lax.map(lambda depth: _supremum(law, lambda row: jnp.linalg.norm(function(row)), depth, count), _DEPTHS)


def gross_error_sensitivity(result: Limit, *, standardised: bool = False, over: LawLike | None = None) -> float:
    """sup ‖IF(x)‖, for the influence function IF. Hampel (1974).

    Use `transform` for single parameters. x ranges over the support of the law; covariates that were given as a design
    stay at its rows. The supremum comes from a search, and is evidence, not proof.

    Args:
        result: A result of `limit` or `convolution_bound`.
        standardised: Whether the norm is that of the estimator's own covariance, √(IFᵀ·cov⁻¹·IF). Otherwise it is
            Euclidean.
        over: A law whose support is searched in place of the result's own.

    Returns:
        The supremum: infinite if IF is unbounded, and NaN if there is no IF.

    Examples:
        >>> import asympt as ap
        >>> from jax.scipy.stats import norm
        >>> normal = ap.Model(lambda mu, y: norm.logpdf(y, mu), support=ap.real)
        >>> ap.theory.gross_error_sensitivity(ap.theory.convolution_bound(normal, 0.0))  # The mean is not robust.
        inf
    """
    function, law = result.require_influence(), result.law if over is None else given_law(over)
    if not np.isfinite(function.matrix).all() or (standardised and not result.se_ok):
        return np.nan
    if standardised:
        function = dataclasses.replace(function, matrix=whitener_of(result.cov) @ function.matrix)
    coordinates = max(_coordinates(law), 1)
    if coordinates not in _GRID:
        raise ValueError(f"The search covers at most {max(_GRID)} continuous columns. Give `over` with a design.")
    near, far = np.asarray(_suprema(law, function, _GRID[coordinates]))
    return float(max(near, far)) if far <= near * (1.001 if coordinates == 1 else 1.2) else np.inf


def is_b_robust(result: Limit, *, over: LawLike | None = None) -> bool:
    """Whether the influence function is bounded, as far as `gross_error_sensitivity` can tell.

    Args:
        result: A result of `limit` or `convolution_bound`.
        over: A law whose support is searched in place of the result's own.

    Returns:
        True if the sensitivity is finite.

    Examples:
        >>> import asympt as ap
        >>> from jax.scipy.stats import norm
        >>> normal = ap.Model(lambda mu, y: norm.logpdf(y, mu), support=ap.real)
        >>> ap.theory.is_b_robust(ap.theory.convolution_bound(normal, 0.0))
        False
    """
    sensitivity = gross_error_sensitivity(result, over=over)
    if np.isnan(sensitivity):
        raise ValueError(f"The estimator has no influence function. {result.message}")
    return bool(np.isfinite(sensitivity))
