"""What an estimator tends to, and how it scatters around that."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._compiling.closure import Closure
from .._compiling.staging import staged
from .._covariance.missed_slopes import missed_slopes
from .._covariance.spread import Spread
from .._derivatives.parameter_function import as_transform
from .._functions.tails import critical_value
from .._inputs.aliases import DataLike, FlatParams, Row
from .._inputs.data import as_table
from .._inputs.domains import Counts, Finite
from .._inputs.layout import Layout, not_found, ravel
from .._laws.base import Law, Mixture
from .._laws.model_law import ModelLaw
from .._reporting.report import Report
from .._risk.grids import map_rows
from .._solving.goals import MAXIMUM, SQUARES
from .._solving.problems import Problem
from .._solving.status import Status, estimate_is_valid
from ._integrands import AtTheta, Contrast, Influence
from ._summaries import Summarised


class _LogRatio(AtTheta):
    """1 + log(law/model). The 1 keeps the tolerance above the rounding noise of a ratio that is exactly 1."""

    law: Law

    def __call__(self, row: Row) -> Array:
        return 1 + (self.law.logpdf(row) - self.terms.term(self.theta, row))


class _Squares(AtTheta):
    """JᵀJ and the mean square of a row's residuals."""

    def __call__(self, row: Row) -> tuple[Array, Array]:
        residuals = lambda theta: self.terms.program.output(theta, self.terms.inputs(row))
        jacobian = jax.jacfwd(residuals)(self.theta)
        return jacobian.T @ jacobian, jnp.mean(residuals(self.theta) ** 2)


# Slopes that JAX misses are differenced over the errors of a sample of this size.
_DIFFERENCED_AT = 1000


@staged
def _linearised(g: Closure, theta: FlatParams, cov: Any) -> tuple[Any, Any]:
    flat_g = lambda theta: jnp.asarray(ravel(g(theta))[0])
    slopes, cov = jax.jacfwd(flat_g)(theta), cov / _DIFFERENCED_AT
    missed = missed_slopes(flat_g, theta, Spread.of(cov, jnp.sqrt(jnp.diag(cov))))
    return g(theta), slopes if missed is None else slopes + missed


def on_rows(function: Influence, law: Law, x: Any) -> np.ndarray:
    """`function` at one row, or at each row of a data set. Columns that it does not read may be absent."""
    paths, treedef = jax.tree.flatten_with_path(law.row)
    source = as_table(x).tree if hasattr(x, "columns") else x
    columns = {}
    for position, dtype in function.terms.program.trace.reads:
        value = source
        for key in paths[position][0]:
            name = getattr(key, "key", getattr(key, "idx", None))
            if isinstance(value, dict) and name not in value:
                raise ValueError(not_found(name, value, "column"))
            value = getattr(value, key.name) if name is None else value[name]
        columns[position] = np.asarray(value.cells() if hasattr(value, "cells") else value, dtype)
    rows = [columns.get(i, np.zeros(shape.shape, shape.dtype)) for i, (_, shape) in enumerate(paths)]
    try:
        batch = np.broadcast_shapes(*(r.shape[: r.ndim - s.ndim] for r, (_, s) in zip(rows, paths, strict=True)))
        rows = [
            np.broadcast_to(r, batch + s.shape).reshape(-1, *s.shape) for r, (_, s) in zip(rows, paths, strict=True)
        ]
    except ValueError:
        raise ValueError(f"Give a row of the form {law.row}, or a data set of such rows.") from None
    return np.asarray(map_rows(function, jax.tree.unflatten(treedef, rows))).reshape(*batch, -1)


def _references(law: Law) -> set[tuple[Any, bool | None]]:
    """Which column each part of a law gives a density for, and whether that is one of probabilities."""
    if isinstance(law, Mixture):
        return set().union(*map(_references, law.laws))
    if not isinstance(law, ModelLaw):
        raise ValueError("The divergence needs a law with a density, and this one has point masses.")
    return {(law.model.response, None if law.density is None else law.density.kind in (Counts, Finite))}


@dataclass(frozen=True, eq=False, repr=False)
class Limit(Summarised):
    """θ̂ → `params`, and √n(θ̂ − `params`) → N(0, `cov`). Matrices are flat, and labelled by `names`.

    What does not hold is NaN.

    Attributes:
        params: The limit, shaped like the parameters.
        flat: The limit as a vector.
        cov: The covariance of the normal law.
        bread: −∂Eψ/∂θ, for the problem's own parameters.
        meat: Eψψᵀ, for the problem's own parameters.
        ok: Whether the limit exists.
        se_ok: Whether the normal law holds.
        status: Why not, as a `Status`.
        message: Why not, in words.
        error: The Monte Carlo errors of `flat`; 0 after quadrature.
        cov_error: The Monte Carlo errors of the variances; 0 after quadrature.
    """

    layout: Layout
    flat: np.ndarray
    cov: np.ndarray
    bread: np.ndarray
    meat: np.ndarray
    status: Status
    message: str
    error: np.ndarray
    cov_error: np.ndarray
    problem: Problem
    law: Any
    # None for dependent data, where one row has no influence of its own.
    influence_function: Influence | None
    inverse_bread: np.ndarray
    # The derivative of `flat` in the problem's own parameters.
    jacobian: np.ndarray

    @property
    def params(self) -> Any:
        return self.layout.unravel(self.flat)

    @property
    def names(self) -> list[str]:
        return list(self.layout.names)

    @property
    def ok(self) -> bool:
        return bool(estimate_is_valid(self.status))

    @property
    def se_ok(self) -> bool:
        return self.status == Status.OK

    @property
    def relative_error(self) -> float:
        """The largest Monte Carlo error of a variance, as a share of it."""
        variances = np.diag(self.cov)
        return float(np.max(self.cov_error / np.where(variances > 0, variances, np.inf)))

    def require_influence(self) -> Influence:
        if self.influence_function is None:
            raise ValueError("This needs independent rows, and the problem's terms depend on the whole sample.")
        return self.influence_function

    def influence(self, x: DataLike) -> np.ndarray:
        """The influence function A⁻¹ψ(x). Hampel (1974).

        Args:
            x: One row, or a data set.

        Returns:
            An array of shape (d,) at one row, and (n, d) on a data set.
        """
        return on_rows(self.require_influence(), self.law, x)

    def transform(self, g: Callable[[Any], Any]) -> "Limit":
        """The delta method: the limit of g(θ̂), with covariance G·cov·Gᵀ.

        Args:
            g: A JAX function of the parameters.

        Returns:
            Another `Limit`.
        """
        closure = as_transform(g, self.layout)
        value, jacobian = _linearised(closure, self.flat, self.cov)
        (flat, layout), jacobian = ravel(value, "g(theta)"), np.asarray(jacobian)
        status, message, function = self.status, self.message, self.influence_function
        if self.se_ok and not (np.isfinite(jacobian).all() and np.any(jacobian)):
            status, message = Status.NOT_REGULAR, "g has no slope at the limit, so the delta method does not apply."
            jacobian = jacobian * np.nan
        if function is not None:
            function = dataclasses.replace(function, matrix=jacobian @ function.matrix)
        cov = jacobian @ self.cov @ jacobian.T
        # Without their correlations, errors can only be bounded.
        spread = np.abs(jacobian)
        largest = (spread @ np.sqrt(np.diag(self.cov))) ** 2
        errors = {"error": spread @ self.error, "cov_error": self.relative_error * largest}
        moved = {"layout": layout, "flat": flat, "cov": cov, "jacobian": jacobian @ self.jacobian}
        return dataclasses.replace(self, **moved, **errors, status=status, message=message, influence_function=function)

    @property
    def value(self) -> float:
        """The expected criterion at the limit; NaN if it diverges."""
        function = self.require_influence()
        if not function.terms.program.maximises:
            raise ValueError(f"A {self.problem.role} has no criterion.")
        return float(self.law.expect(Contrast(function.terms, function.theta, function.theta, np.False_)).value)

    @property
    def kl(self) -> float:
        """The Kullback–Leibler divergence E log(law/model) at the limit, which makes it least. White (1982)."""
        function, support = self.require_influence(), getattr(self.problem, "support", None)
        if not self.problem.is_likelihood:
            raise ValueError(f"The divergence needs a log-density, not a {self.problem.role}.")
        responses, kinds = map(set, zip(*_references(self.law), strict=True))
        kinds |= {None if support is None or callable(support) else isinstance(support, Counts | Finite)}
        if getattr(self.problem, "response", None) not in (None, *responses) or len(responses) > 1:
            raise ValueError("The divergence needs a model and a law with the same `response`.")
        if len(kinds - {None}) > 1:
            raise ValueError("The divergence needs a model and a law that are both discrete or both continuous.")
        return max(float(self.law.expect(_LogRatio(function.terms, function.theta, self.law)).value) - 1, 0.0)

    @property
    def model_cov(self) -> np.ndarray:
        """What n times the naive covariance tends to: A⁻¹, or for least squares σ²(E JᵀJ)⁻¹."""
        if self.problem.goal == MAXIMUM:
            naive = self.inverse_bread
        elif self.problem.goal == SQUARES:
            function = self.require_influence()
            squares, variance = map(np.asarray, self.law.expect(_Squares(function.terms, function.theta)).value)
            free = np.ix_(*[np.diag(self.inverse_bread) != 0] * 2)
            naive = np.zeros_like(squares)
            naive[free] = variance * np.linalg.inv(squares[free])
        else:
            raise ValueError(f"A {self.problem.role} has no covariance but the sandwich, whose coverage is nominal.")
        return self.jacobian @ naive @ self.jacobian.T

    def coverage(self, level: float = 0.95) -> np.ndarray:
        """How often, for large n, the interval from `model_cov` covers `params`: 2Φ(z·√(naive/true)) − 1, (d,).

        Args:
            level: The interval's nominal level.

        Returns:
            The coverage for each parameter.
        """
        with np.errstate(invalid="ignore", divide="ignore"):
            widths = critical_value(level, None) * np.sqrt(np.diag(self.model_cov) / np.diag(self.cov) / 2)
        return np.array([math.erf(width) for width in widths])

    def summary(self) -> Report:
        columns = {"": self.names, "limit": self.flat, "variance": np.diag(self.cov)}
        if np.any(self.error):
            columns |= {"limit mcse": self.error, "variance mcse": self.cov_error}
        if self.problem.is_likelihood:
            columns |= {"naive variance": np.diag(self.model_cov), "naive 95% covers": self.coverage()}
        name = getattr(self.problem, "name", type(self.problem).__name__)
        title = [f"{name}: the limit of the estimate", *[self.message] * (not self.se_ok)]
        notes = ["Variances are those of sqrt(n) times the error."]
        return Report(title, list(columns), list(zip(*columns.values(), strict=True)), notes)
