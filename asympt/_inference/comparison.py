"""Two fits to the same rows, tested against each other; and many, set side by side."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._checks.coupling import Coupling, coupling
from .._compiling.staging import is_traced, staged
from .._covariance.base import Robust, Variance, influence
from .._covariance.cluster import BoundCluster
from .._covariance.independent import Heteroskedastic
from .._derivatives.sums import weigh
from .._fitting.estimate import WaldEstimate, status_of_derived
from .._fitting.method import Outcome
from .._fitting.numbers import finish
from .._fitting.result import Fit
from .._inputs.layout import not_found
from .._numerics.linalg import diagonal, unit_diagonal
from .._reporting.report import Report
from .._solving.objective import Objective
from .._solving.status import Status, estimate_is_valid, first_status
from .fitted import Fitted, as_fitted
from .references import chi2_tail, sided_tail
from .restriction import positions_of
from .result import Fault, Test, announced, check_alternative, make_test

_CORRECTIONS = ("none", "aic", "bic")


def _pair(first: Fit, second: Fit, what: str) -> tuple[Fitted, Fitted]:
    subjects = as_fitted(first, what), as_fitted(second, what)
    counts = first.inputs.term_count, second.inputs.term_count
    if counts[0] != counts[1]:
        raise ValueError(f"{what} needs fits to the same rows, but these have {counts[0]} and {counts[1]} terms.")
    weights = [fitted.task.objective.weights for fitted in subjects]
    if not is_traced(weights):
        a, b = (np.ones(counts[0]) if w is None else np.asarray(w)[: counts[0]] for w in weights)
        if not np.array_equal(a, b):
            raise ValueError(f"{what} needs fits with the same weights.")
    return subjects


def _dependence(subjects: Sequence[Fitted]) -> tuple[Robust, Objective]:
    """The covariance that allows the dependence that either fit does, and the rows that it is for."""
    dependent = [
        s for s in subjects if isinstance(s.covariance, Robust) and not isinstance(s.covariance, Heteroskedastic)
    ]
    fitted = (dependent or subjects)[0]
    covariance, objective = fitted.covariance if dependent else Heteroskedastic(0), fitted.task.objective
    assert isinstance(covariance, Robust)
    return covariance, objective


def _coupled(subjects: Sequence[Fitted]) -> Array:
    """Whether the terms of either fit cannot stand for the independent units."""
    covariance, _ = _dependence(subjects)
    found = [coupling(s.task.objective, s.solution.theta, _cut(covariance, s.task.objective)) for s in subjects]
    return jnp.any(jnp.stack(found) != Coupling.NONE.value)


def _cut(covariance: Robust, objective: Objective) -> Robust:
    """`covariance` for an objective that is padded to another length."""
    if not isinstance(covariance, BoundCluster):
        return covariance
    return jax.tree.map(lambda codes: jnp.resize(codes, (objective.length,)), covariance)  # type: ignore[no-any-return]


def _sum_variance(subjects: Sequence[Fitted], rows: Sequence[Array], centre: bool) -> tuple[Array, Variance]:
    """The sum of the differences of the two fits' `rows`, and its variance under the dependence that either allows."""
    covariance, objective = _dependence(subjects)
    # The fits may be padded to different lengths.
    a, b = (jnp.pad(r[: objective.length], ((0, max(objective.length - len(r), 0)), (0, 0))) for r in rows)
    total = jnp.sum(weigh(a - b, objective.weights), 0)
    return total, covariance.of_sum(a - b - (total / objective.mass)[None, :] if centre else a - b, objective)


@staged
def _hausman(subjects: tuple[Fitted, Fitted], positions: tuple[np.ndarray, np.ndarray]) -> Test:
    pairs = list(zip(subjects, positions, strict=True))
    rows = [influence(s.task, s.solution)[:, p] for s, p in pairs]
    found, objective = _sum_variance(subjects, rows, False)[1], subjects[0].task.objective
    gap = subjects[0].solution.theta[positions[0]] - subjects[1].solution.theta[positions[1]]
    # In units of the estimates' own variance, so that no result depends on how the parameters are measured.
    scaled, scale = unit_diagonal(jnp.add(*(s.cov[p][:, p] for s, p in pairs)))
    held = diagonal(scaled) == 0
    whitener = jnp.linalg.inv(jnp.linalg.cholesky(scaled + jnp.diag(held.astype(float)))) / scale[None, :]
    eigenvalues, vectors = jnp.linalg.eigh(whitener @ found.matrix @ whitener.T)
    # Directions in which the two agree to first order still differ by O(1/n), which must not count as a test.
    units = objective.count if found.df is None else found.df + 1
    kept = (eigenvalues > eigenvalues[-1] / jnp.sqrt(units)) & (eigenvalues > 1e-12)
    statistic, df = jnp.sum(jnp.where(kept, (whitener @ gap @ vectors) ** 2 / eigenvalues, 0.0)), jnp.sum(kept)
    statuses = [status_of_derived(s.code, s.se[p]) for s, p in pairs]
    # The test uses the rows' influences whatever the fits' own covariances are.
    covariance, _ = _dependence(subjects)
    lacking = [
        finish(s.method, s.task, Outcome(s.solution), _cut(covariance, s.task.objective)).without_variance[p]
        for s, p in pairs
    ]
    reason = first_status(
        *((status != Status.OK.value, status) for status in statuses),
        (jnp.any(jnp.concatenate(lacking)), Fault.NO_ERRORS),
        (df == 0, Fault.NO_VARIATION),
    )
    return make_test("Hausman test", statistic, df, chi2_tail(statistic, df, found.df), reason)


def hausman_test(first: Fit, second: Fit, names: Sequence[str] | str | None = None) -> Test:
    """Hausman's (1978) test that two estimators have the same limit: δᵀV⁺δ for their difference δ.

    V is the variance of the difference of their influences, with the clusters or lags of either fit, so neither
    need be efficient. Directions in which V is negligible are left out of `df`. The fits must be to the same rows,
    in the same order. `names` are the parameters to compare, by default all that they share.

    Args:
        first: A fit.
        second: Another, to the same rows.
        names: The parameters to compare.

    Returns:
        A `Test`.

    Examples:
        >>> import asympt as ap
        >>> data = {"a": [1.0, 2.0, 3.0, 6.0], "b": [2.0, 2.0, 5.0, 7.0]}
        >>> first = ap.fit(ap.Model(lambda mu, row: -0.5 * (row["a"] - mu) ** 2), data, 0.0)
        >>> second = ap.fit(ap.Model(lambda mu, row: -0.5 * (row["b"] - mu) ** 2), data, 0.0)
        >>> print(f"{ap.hausman_test(first, second).statistic:.2f}")
        8.00
    """
    subjects = _pair(first, second, "Hausman's test")
    if names is None:
        # Labels come first, because `beta[1]` need not multiply the same column in both.
        labelled = all(fit.labels != fit.layout.names for fit in (first, second))
        ours, theirs = (fit.labels if labelled else fit.layout.names for fit in (first, second))
        names = [name for name in ours if name in theirs]
    names = [names] if isinstance(names, str) else list(names)
    if not names:
        raise ValueError(f"There is no parameter to compare: the fits have {first.names} and {second.names}.")
    positions = positions_of(first, names, "names"), positions_of(second, names, "names")
    if len(positions[0]) != len(positions[1]):
        raise ValueError(f"{names} are {len(positions[0])} numbers in one fit and {len(positions[1])} in the other.")
    return announced(_hausman(subjects, positions))


def _contributions(fitted: Fitted) -> Array:
    """What each row adds to the log-likelihood. With case weights that includes its part in the others' terms."""
    objective, theta = fitted.task.objective, fitted.solution.theta
    if not objective.sees_weights:
        return objective.terms(theta)
    weights = jnp.ones(objective.length) if objective.weights is None else objective.weights
    return jax.grad(lambda w: dataclasses.replace(objective, weights=w).total(theta))(weights)


@staged
def _vuong(subjects: tuple[Fitted, Fitted], correction: str, alternative: str) -> Test:
    rows = [_contributions(s)[:, None] for s in subjects]
    total, found = _sum_variance(subjects, rows, True)
    objective, extra = subjects[0].task.objective, subjects[0].task.free_count - subjects[1].task.free_count
    # The corrections are those of `Fit.aic` and `Fit.bic`, which scale sampling weights to the effective n.
    n = objective.count
    if objective.sampling and objective.weights is not None:
        n = objective.mass**2 / jnp.sum(objective.weights**2)
    per_parameter: Any = {"none": 0.0, "aic": 1.0, "bic": jnp.log(n) / 2}[correction]
    sd, size = jnp.sqrt(found.matrix[0, 0]), jnp.sqrt(objective.gram(rows[0])[0, 0])
    statistic = (total[0] - extra * per_parameter * objective.mass / n) / sd
    reason = first_status(
        *((~estimate_is_valid(s.code), s.code) for s in subjects),
        (_coupled(subjects), Fault.NO_ERRORS),
        (sd < 1e-8 * size, Fault.NO_VARIATION),
    )
    return make_test("Vuong test", statistic, np.nan, sided_tail(statistic, found.df, alternative), reason, alternative)


def vuong_test(first: Fit, second: Fit, *, correction: str = "none", alternative: str = "two-sided") -> Test:
    """Vuong's (1989) test that two non-nested models are equally far from the truth: Σmᵢ/√Σ(mᵢ − m̄)².

    mᵢ is row i's log-density under `first` less that under `second`, so a positive statistic favours `first`. Both
    must be densities of the same response, with all constants. `correction` may be `"aic"` or `"bic"`. The normal
    reference does not hold for nested models, nor for overlapping ones that are both right.

    Args:
        first: A likelihood fit.
        second: Another, to the same rows.
        correction: `"none"`, `"aic"` or `"bic"`.
        alternative: `"two-sided"`, `"greater"` or `"less"`.

    Returns:
        A `Test`.

    Examples:
        >>> import asympt as ap
        >>> data = {"a": [1.0, 2.0, 3.0, 6.0], "b": [2.0, 2.0, 5.0, 7.0]}
        >>> first = ap.fit(ap.Model(lambda mu, row: -0.5 * (row["a"] - mu) ** 2), data, 0.0)
        >>> second = ap.fit(ap.Model(lambda c, row: -0.5 * (row["a"] - c * row["b"]) ** 2), data, 0.0)
        >>> bool(ap.vuong_test(first, second).statistic < 0)
        True
    """
    subjects = _pair(first, second, "Vuong's test")
    check_alternative(alternative)
    if correction not in _CORRECTIONS:
        raise ValueError(not_found(correction, _CORRECTIONS, "correction"))
    for fit in (first, second):
        if not fit.inputs.problem.is_likelihood:
            raise ValueError(f"Vuong's test compares log-likelihoods, not a {fit.inputs.problem.role}.")
    return announced(_vuong(subjects, correction, alternative))


def _facts(fit: WaldEstimate) -> dict[str, str]:
    facts = {"status": fit.status.name}
    if isinstance(fit, Fit):
        facts["n"] = f"{fit.n:,}"
        if fit.inputs.problem.is_likelihood and fit.ok:
            facts |= {"log-likelihood": f"{fit.loglik:.3f}", "AIC": f"{fit.aic:.3f}", "BIC": f"{fit.bic:.3f}"}
    return facts


def compare(fits: Mapping[str, WaldEstimate] | Sequence[WaldEstimate]) -> Report:
    """Estimates side by side, with their errors in brackets, as text that also has `to_html` and `to_latex`.

    Args:
        fits: A dict from headings to fits, bootstraps or other estimates, or a list of them.

    Returns:
        A `Report`.

    Examples:
        >>> import asympt as ap
        >>> "(0.5)" in str(ap.compare({"mine": ap.Estimate(1.0, se=0.5)}))
        True
    """
    if isinstance(fits, WaldEstimate) or not len(fits):
        raise ValueError("`compare` needs a dict or a list of one or more fits.")
    named = dict(fits) if isinstance(fits, Mapping) else {f"({i})": fit for i, fit in enumerate(fits, 1)}
    for heading, fit in named.items():
        if not isinstance(fit, WaldEstimate) or is_traced(fit.flat) or fit.flat.ndim != 1:
            raise TypeError(f"{heading!r} must be one concrete fit or estimate.")
    cells = [
        {
            label: (f"{x:.5g}", f"({se:.4g})")
            for label, x, se in zip(fit.labels, fit.flat.tolist(), fit.flat_se.tolist(), strict=True)
        }
        for fit in named.values()
    ]
    rows = [
        ["" if line else label, *(column.get(label, ("", ""))[line] for column in cells)]
        for label in dict.fromkeys(label for column in cells for label in column)
        for line in (0, 1)
    ]
    facts = [_facts(fit) for fit in named.values()]
    shown = [name for name in ("n", "log-likelihood", "AIC", "BIC") if any(name in column for column in facts)]
    if any(column["status"] != "OK" for column in facts):
        shown.append("status")
    rows += [[name, *(column.get(name, "") for column in facts)] for name in shown]
    notes = [
        f"{heading}: {fit.covariance.describe(float(fit.numbers.detail))}."
        for heading, fit in named.items()
        if isinstance(fit, Fit)
    ]
    return Report([], ["", *map(str, named)], rows, ["Standard errors are in brackets.", *notes])
