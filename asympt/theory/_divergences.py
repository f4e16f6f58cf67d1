"""Distances between laws.

Each integral is split where the densities cross, and each half is taken under the law that is the larger there. So
no likelihood ratio exceeds 1, and nothing cancels when the laws are close.
"""

import warnings
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._inputs.aliases import Row
from .._inputs.domains import Finite
from .._laws.base import Law, Mixture, RowFunction
from .._laws.model_law import ModelLaw
from .._risk.number import Number
from .._solving.status import FitWarning

_SPREAD = np.array([-30.0, -6.0, -2.0, 0.0, 2.0, 6.0, 30.0])
# A log-ratio below this counts as that of disjoint supports, when contiguity is judged.
_LOST = -20.0


class Half(NamedTuple):
    """Means under one law, of functions of r = min(other density/own density, 1)."""

    hellinger: Any
    variation: Any
    own_kl: Any
    other_kl: Any
    outside: Any
    lost: Any


# Added to the integrands, so that the rounding noise of equal laws does not pass for a failed integral.
_FLOOR = Half(1e-16, 1e-8, 1e-16, 1e-16, 1e-8, 1e-8)


def _parts(law: Law) -> list[tuple[ModelLaw, Any]]:
    parts: Any = zip(law.laws, law.weights, strict=True) if isinstance(law, Mixture) else [(law, 1.0)]
    return list(parts)


def _covariates_of(law: ModelLaw, row: Row) -> tuple[Any, ...]:
    assert law.density is not None
    return tuple(jax.tree.leaves(row)[position] for position in law.density.positions)


def _log_mass_and_density(law: Law, row: Row) -> Array:
    """The law's log-probability of the row itself, and its log-density there."""
    logs = []
    for part, weight in _parts(law):
        value, at_atom = part.logpdf(row) + jnp.log(weight), jnp.asarray(False)
        if part.density is not None:
            measure = part.density.measure(jnp.asarray(part.theta), _covariates_of(part, row))
            at_atom = jnp.any(jnp.ravel(jax.tree.leaves(row)[part.density.response])[0] == measure.atoms)
            at_atom |= measure.discrete
        logs.append(jnp.where(jnp.stack([at_atom, ~at_atom]) & ~jnp.isnan(value), value, -np.inf))
    return logs[0] if len(logs) == 1 else jax.nn.logsumexp(jnp.stack(logs), 0)


class AgainstOther(RowFunction):
    """An integrand under the law `own` that involves the law `other`."""

    own: Law
    other: Law

    def log_ratio(self, row: Row) -> Array:
        own, other = _log_mass_and_density(self.own, row), _log_mass_and_density(self.other, row)
        return jnp.where(own[0] > -np.inf, other[0] - own[0], other[1] - own[1])

    def knots(self, row: Row, position: int) -> Array:
        found = [jnp.zeros(0)]
        for part, _ in _parts(self.other):
            if part.density is not None and part.density.response == position and part.density.kind is not Finite:
                measure = part.density.measure(jnp.asarray(part.theta), _covariates_of(part, row))
                # Unless it is told, quadrature steps over a law that is much narrower than its own.
                axis = measure.axis()
                found += [measure.knots, jnp.stack(measure.ends), axis.centre + axis.scale * _SPREAD]
        knots = jnp.concatenate(found)
        return jnp.where(jnp.isfinite(knots), knots, 0.0)


class _Halves(AgainstOther):
    def __call__(self, row: Row) -> Array:
        log = jnp.minimum(self.log_ratio(row), 0.0)
        outside, short = jnp.isneginf(log), -jnp.expm1(log)
        finite = jnp.where(outside, 0.0, log)
        own_kl, other_kl = jnp.expm1(finite) - finite, short + finite * jnp.exp(finite)
        means = Half(jnp.expm1(log / 2) ** 2 / 2, short, own_kl, other_kl, outside, log < _LOST)
        return jnp.stack(means) + np.array(_FLOOR)


def half_under(own: Law, other: Law) -> tuple[Half, Half]:
    """The means and their errors."""
    found = own.expect(_Halves(own, other))
    return Half(*np.maximum(found.value - np.array(_FLOOR) * float(found.mass), 0.0)), Half(*np.asarray(found.error))


def _require_comparable(p: Any, q: Any) -> None:
    if not isinstance(p, Law) or not isinstance(q, Law):
        raise TypeError("A divergence compares two laws, such as model.at(theta).")
    laws: Any = (p + q).laws
    if not all(isinstance(law, ModelLaw) for law in laws):
        raise ValueError("A divergence needs laws with densities, not data sets or point masses.")
    first = laws[0]
    for law in laws[1:]:
        if law.model.response != first.model.response or not eqx.tree_equal(law.covariates, first.covariates):
            raise ValueError("A divergence of regressions needs the same `response` and the same covariates.")


def _reported(value: float, error: float) -> Number:
    if np.isnan(value):
        warnings.warn("The distance could not be integrated accurately.", FitWarning, stacklevel=3)
    return Number(value, error)


def hellinger(p: Law, q: Law) -> Number:
    """The Hellinger distance H between two laws, from 0 to 1: H² = ½∫(√p − √q)². For n rows, 1 − H² is raised to n.

    Args:
        p: A law with a density, such as `model.at(theta)` or a mixture of those.
        q: Another such law. Regressions must share their covariates.

    Returns:
        The distance, as a float with an attribute `error`.

    Examples:
        >>> import asympt as ap
        >>> from jax.scipy.stats import norm
        >>> normal = ap.Model(lambda mu, y: norm.logpdf(y, mu), support=ap.real)
        >>> round(ap.theory.hellinger(normal.at(0.0), normal.at(2.0)) ** 2, 4)  # 1 − exp(−1/2)
        0.3935
    """
    _require_comparable(p, q)
    (a, a_error), (b, b_error) = half_under(p, q), half_under(q, p)
    square, error = np.minimum(a.hellinger + b.hellinger, 1.0), a_error.hellinger + b_error.hellinger
    return _reported(np.sqrt(square), np.sqrt(square + error) - np.sqrt(square))


def total_variation(p: Law, q: Law) -> Number:
    """The total variation distance between two laws, from 0 to 1: sup |P(A) − Q(A)| = ½∫|p − q|.

    Args:
        p: A law with a density, such as `model.at(theta)` or a mixture of those.
        q: Another such law. Regressions must share their covariates.

    Returns:
        The distance, as a float with an attribute `error`.

    Examples:
        >>> import asympt as ap
        >>> from jax.scipy.stats import norm
        >>> normal = ap.Model(lambda mu, y: norm.logpdf(y, mu), support=ap.real)
        >>> round(ap.theory.total_variation(normal.at(0.0), normal.at(2.0)), 4)  # 2Φ(1) − 1
        0.6827
    """
    _require_comparable(p, q)
    half, error = half_under(p, q)
    return _reported(np.minimum(half.variation, 1.0), error.variation)


def kl_divergence(p: Law, q: Law) -> Number:
    """The Kullback–Leibler divergence ∫p·log(p/q).

    It is infinite if p has mass where q has none, and also, with a warning, if the integral does not converge.

    Args:
        p: A law with a density, such as `model.at(theta)` or a mixture of those.
        q: Another such law. Regressions must share their covariates.

    Returns:
        The divergence, as a float with an attribute `error`.

    Examples:
        >>> import asympt as ap
        >>> from jax.scipy.stats import norm
        >>> normal = ap.Model(lambda mu, y: norm.logpdf(y, mu), support=ap.real)
        >>> round(ap.theory.kl_divergence(normal.at(0.0), normal.at(2.0)), 6)
        2.0
    """
    _require_comparable(p, q)
    (a, a_error), (b, b_error) = half_under(p, q), half_under(q, p)
    if a.outside > 1e-15 or np.isnan(a.outside):
        return Number(np.inf)
    if np.isnan(a.own_kl):
        warnings.warn("The integral does not converge, so the divergence appears infinite.", FitWarning, stacklevel=2)
        return Number(np.inf, np.inf)
    return _reported(a.own_kl + b.other_kl, a_error.own_kl + b_error.other_kl)
