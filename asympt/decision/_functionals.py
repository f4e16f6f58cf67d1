"""The efficiency bound of a smooth functional of a density."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._compiling.closure import Closure, close
from .._compiling.staging import is_traced
from .._derivatives.mistakes import must_trace
from .._inputs.aliases import Row
from .._inputs.data import as_table
from .._laws.base import Law, RowFunction
from .._risk.grids import map_rows


class _Term(RowFunction):
    """h(x, f(x))/f(x), whose mean is ∫h."""

    law: Law
    h: Closure

    def __call__(self, row: Row) -> Array:
        f = jnp.exp(self.law.logpdf(row))
        return self.h(row, f) / f


class _Influence(RowFunction):
    """Σ slopes[k]·∂hₖ/∂f − mean."""

    law: Law
    terms: tuple[Closure, ...]
    slopes: Array
    mean: Any

    def __call__(self, row: Row) -> Array:
        f = jnp.exp(self.law.logpdf(row))
        parts = [jax.jvp(lambda f, h=h: h(row, f) + 0.0 * f, (f,), (jnp.ones(()),))[1] for h in self.terms]
        return self.slopes @ jnp.stack(parts) - self.mean


class _Products(RowFunction):
    """The second moments of (1, influence, score)."""

    influence: _Influence
    score: Closure | None = None

    def __call__(self, row: Row) -> Array:
        scores = [] if self.score is None else [jnp.ravel(leaf) for leaf in jax.tree.leaves(self.score(row))]
        vector = jnp.concatenate([jnp.ones(1), self.influence(row)[None], *scores])
        return jnp.outer(vector, vector)


@dataclass(frozen=True, eq=False)
class EfficiencyBound:
    """How well a functional of a density can be estimated.

    Attributes:
        value: The functional's value.
        bound: The least asymptotic variance of √n times an estimator's error.
        error: The error of the integral in `bound`.
    """

    value: float
    bound: float
    error: float
    _influence: _Influence

    def __repr__(self) -> str:
        return f"EfficiencyBound(value={self.value:.9g}, bound={self.bound:.9g}, error={self.error:.1g})"

    def influence(self, x: Any) -> Array:
        """The efficient influence function, which has mean 0 and variance `bound`, at one point or at each row."""
        single = np.ndim(x) == 0 and not isinstance(x, dict)
        rows = as_table(jnp.reshape(jnp.asarray(x), 1) if single else x).arrays()
        values = map_rows(self._influence, rows)
        return values[0] if single else values

    def along(self, score: Callable[[Any], Any]) -> float:
        """The bound Cov(φ, s)ᵀ·Var(s)⁻¹·Cov(φ, s) within the submodel that has the score s = `score(x)`.

        For the path f + t·g the score is g/f. It may be a vector. The result reaches `bound` at s = φ.
        """
        law = self._influence.law
        with must_trace("score"):
            closure = close(score, law.row)
        found = law.expect(_Products(self._influence, closure))
        if not np.all(found.ok):
            raise ValueError("The score has no finite variance under the law.")
        moments = np.asarray(found.value)
        cov = moments[1:, 1:] - np.outer(moments[0, 1:], moments[0, 1:])
        scale = np.sqrt(np.maximum(np.diag(moments)[2:], np.finfo(float).tiny))
        information, slope = cov[1:, 1:] / np.outer(scale, scale), cov[0, 1:] / scale
        if np.diag(information).max() < 1e-12:
            raise ValueError("The score is constant, so the submodel does not move.")
        return float(slope @ np.linalg.pinv(information, 1e-10, hermitian=True) @ slope)


def efficiency_bound(functional: Callable[[Callable[..., Array]], Any], law: Law) -> EfficiencyBound:
    """The efficient influence function φ of a functional of the density f of `law`, and its variance.

    `functional(integral)` computes a number from integrals, where `integral(h)` is ∫h(x, f(x))dx over the
    support, or a sum if that is discrete. The entropy is `lambda integral: integral(lambda x, f: -f * log(f))`.
    φ is the derivative of the functional in f(x), less its mean, and no regular estimator has an asymptotic
    variance below Var φ(X). van der Vaart (1998), *Asymptotic Statistics*, chapter 25.

    Args:
        functional: A function of `integral` that returns one number.
        law: A law with a density and no covariates, such as `model.at(theta)`.

    Returns:
        A result with the functional's `value`, the variance `bound` and its `error`. Its `influence(x)` is φ, and
        `along(score)` the bound within a submodel.

    Examples:
        >>> import asympt as ap
        >>> from jax.scipy.stats import norm
        >>> normal = ap.Model(lambda mu, y: norm.logpdf(y, mu), support=ap.real)
        >>> mean = lambda integral: integral(lambda x, f: x * f)
        >>> round(ap.decision.efficiency_bound(mean, normal.at(0.0)).bound, 6)
        1.0
    """
    if not isinstance(law, Law):
        raise TypeError(f"`law` must be a law such as model.at(theta), not {type(law).__name__}.")
    if getattr(law, "covariates", None) is not None:
        raise ValueError("A regression gives only a conditional density. The law must have no covariates.")
    terms: list[Closure] = []
    values: list[Array] = []

    @must_trace("integrand")
    def closed(h: Callable[..., Any]) -> Closure:
        closure = close(h, law.row, 1.0)
        if getattr(closure.shapes, "shape", None) != ():
            raise ValueError("An integrand h(x, f) must return one number. Take one integral for each.")
        return closure

    def record(h: Callable[..., Any]) -> Array:
        terms.append(closed(h))
        found = law.expect(_Term(law, terms[-1]))
        if not found.ok:
            raise ValueError(f"Integral number {len(terms)} of the functional does not converge.")
        values.append(found.value)
        return found.value

    value = functional(record)
    if not terms or np.ndim(value):
        raise ValueError("The functional must return one number, computed from at least one `integral(h)`.")

    def nudged(nudges: Array) -> Array:
        known = iter(zip(values, nudges, strict=True))

        def integral(h: Callable[..., Any]) -> Array:
            (before, nudge), closure = next(known), closed(h)
            # An integrand that uses earlier integrals moves with them.
            return nudge + (law.expect(_Term(law, closure)).value if is_traced(closure) else before)

        return jnp.asarray(functional(integral), float)

    raw = _Influence(law, tuple(terms), jax.grad(nudged)(jnp.zeros(len(terms))), np.zeros(()))
    mean = law.expect(_Products(raw)).value[0, 1]
    influence = _Influence(law, raw.terms, raw.slopes, np.asarray(mean))
    found = law.expect(_Products(influence))
    variance, error = float(found.value[1, 1]), float(found.error[1, 1])
    # A constant influence function leaves only rounding noise, which no quadrature can settle.
    if float(found.size[1, 1]) <= 1e-24 * float(mean) ** 2:
        variance = 0.0
    if np.isnan(variance):
        raise ValueError("The influence function has no finite variance, so no estimator converges at the rate √n.")
    return EfficiencyBound(float(value), variance, error, influence)
