"""The Wald, score and likelihood-ratio tests."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._compiling import batching
from .._compiling.staging import staged
from .._covariance.spread import Spread, depends_on
from .._fitting.estimate import WaldEstimate, status_of_derived
from .._fitting.result import Fit
from .._numerics.linalg import MAX_INFLATION, diagonal, positive_inverse, sandwich, unit_diagonal
from .._solving.solution import Task
from .._solving.status import Status, first_status
from .cones import mixture_tail, project
from .elimination import meet, sole_coordinates
from .fitted import (
    Fitted,
    as_fitted,
    edge_count,
    local_at,
    local_at_estimate,
    over_batches,
    refuse_derivatives,
    spread_of,
)
from .path import Path, independent, path_from, restricted_fit
from .references import chi2_tail, sided_tail, weighted_chi2_tail
from .restriction import Restriction, as_restriction
from .result import Fault, Test, announced, check_alternative, make_test

# A test keeps about eight digits up to this inflation of the restrictions' variances.
_PRECISE = 1e8
# A restriction that differs from a combination of the others by less than this share is one, but for rounding.
_DISTINCT = 1e-12


def _boundary(path: Path, u: Array) -> tuple[Array, Array]:
    """The side of each restriction, as in `cones`, and the coordinates that the null at `u` puts on a bound."""
    restriction, chart = path.restriction, path.task.chart
    if not restriction.most_on_bounds:
        return jnp.zeros(restriction.count), jnp.zeros(chart.size, bool)
    slopes, near = restriction.box_jacobian(chart, u), 1e-9 * jnp.sqrt(diagonal(path.metric))
    inward = (u - chart.lower <= near).astype(float) - (chart.upper - u <= near)
    sides = jnp.where(sole_coordinates(slopes, path.metric), jnp.sign(slopes) * inward[None, :], 0.0)
    return jnp.sum(sides, 1), jnp.any(sides != 0, 0)


def _from_root(name: str, root: Array, scale: Any, df: Any, side: Array, reason: Array, alternative: str) -> Test:
    """A one-sided test. On a boundary the root has an atom at 0, which counts as at least as extreme."""
    pvalue = jnp.where((root == 0) & (side != 0), 1.0, sided_tail(root / scale, df, alternative))
    return make_test(name, root / scale, 1, pvalue, reason, alternative)


def _quadratic_test(
    name: str, gap: Array, variance: Array, df: Any, sides: Array, most: int, reason: Array, alternative: str
) -> Test:
    """The test that `gap`, which is normal with `variance`, has mean zero."""
    inverse, definite = positive_inverse(variance)
    sound = definite & (jnp.max(diagonal(variance) * diagonal(inverse)) < MAX_INFLATION)
    reason = first_status((reason != Status.OK.value, reason), (~sound, Fault.SINGULAR))
    gap = project(gap, variance, sides) if most else gap
    if alternative != "two-sided":
        return _from_root(name, gap[0], jnp.sqrt(variance[0, 0]), df, sides[0], reason, alternative)
    statistic = gap @ inverse @ gap
    return make_test(name, statistic, len(gap), mixture_tail(statistic, variance, sides, most, df), reason)


def _too_few_clusters(df: Array | None, robust: bool, count: int) -> tuple[Any, Fault]:
    return robust and df is not None and df < count, Fault.TOO_FEW_CLUSTERS


def _distinct(slopes: Array, spread: Spread) -> Array:
    """Whether no restriction is a combination of the others, or of fixed parameters alone."""
    scaled = slopes * jnp.nan_to_num(spread.se)[None, :]
    if spread.axes is None or len(slopes) == 1:
        return independent(scaled)
    triangle = jnp.linalg.qr(scaled.T, mode="r")
    return jnp.all(jnp.abs(diagonal(triangle)) > _DISTINCT * jnp.linalg.norm(scaled, axis=1))


@staged
def _plain_wald(
    theta: Array,
    spread: Spread,
    df: Array | None,
    code: Array,
    robust: bool,
    restriction: Restriction,
    alternative: str,
) -> tuple[Test, Array]:
    """The test, and whether `spread` had the digits for it."""
    slopes, count = restriction.jacobian(theta), restriction.count
    tested, precise = spread_of(restriction, theta, spread)
    gap, variance = restriction(theta) - restriction.target, tested.matrix()
    if spread.axes is not None and count > 1:
        # Orthonormal combinations of the restrictions keep the digits that the factor has.
        assert tested.axes is not None
        basis, triangle = jnp.linalg.qr(tested.axes.T)
        if len(triangle) == count:
            gap = jax.scipy.linalg.solve_triangular(triangle, gap, trans="T")
            variance = jnp.eye(count)
            if spread.core is not None:
                # A combination whose variance cancels has none.
                core = Spread.of(spread.core, jnp.sqrt(jnp.abs(diagonal(spread.core))))
                variance = core.through(basis.T)[0].matrix()
            distinct = jnp.abs(diagonal(triangle)) > _DISTINCT * jnp.linalg.norm(tested.axes, axis=1)
            variance = jnp.where(jnp.all(distinct), variance, jnp.nan)
    elif count > 1:
        inverse, definite = positive_inverse(variance)
        inflation = jnp.where(definite, jnp.max(diagonal(variance) * diagonal(inverse)), jnp.inf)
        precise &= jnp.any(jnp.isnan(tested.se)) | (inflation < _PRECISE)
    # An error that the estimate lacks has been reported by it. One that only the restriction lacks has not.
    status = status_of_derived(code, tested.se)
    reason = first_status(
        ((code != Status.OK.value) & (status != Status.OK.value), status),
        (restriction.missed is not None and jnp.any(jnp.isnan(restriction.missed)), Fault.MISSED_SLOPE),
        (~_distinct(slopes, spread), Fault.DEPENDENT),
        _too_few_clusters(df, robust, count),
        (status != Status.OK.value, Fault.SINGULAR),
    )
    return _quadratic_test("Wald test", gap, variance, df, jnp.zeros(count), 0, reason, alternative), precise


@staged
def _boundary_wald(fitted: Fitted, restriction: Restriction, alternative: str, plain: Test) -> Test:
    """The test of a null that may be on a boundary. If it is not, that is the `plain` test."""
    path, solution = path_from(fitted, restriction), fitted.solution
    if restriction.coordinates is None:
        null = meet(restriction, path.end, path.task.chart, solution.point, path.metric)
    else:
        null = solution.point.at[restriction.coordinates].set(path.end)
    sides, pinned = _boundary(path, null)
    local = local_at_estimate(fitted, restriction, path.metric)

    # Another parameter on its bound is taken to be known, unless the restriction depends on it.
    def moves(u: Array) -> Array:
        return restriction(path.task.chart.natural(u))

    others = solution.at_bound & ~pinned
    involved = jnp.any(depends_on(moves, solution.point, others))
    reason = first_status(
        (path.status != Status.OK.value, path.status),
        (involved, Status.BOUNDARY),
        (local.status != Status.OK.value, local.status),
        _too_few_clusters(fitted.df, fitted.covariance.robust, restriction.count),
    )
    # Taking the step that the bound prevented gives a normal estimate again, whatever the covariance.
    gap, most = path.centre - path.end + local.shift, restriction.most_on_bounds
    test = _quadratic_test("Wald test", gap, local.variance, fitted.df, sides, most, reason, alternative)
    special = jnp.any(pinned) | (plain.reason == Status.BOUNDARY.value) | (~plain.ok & ~test.ok)
    return batching.choose(special, test, plain)


@staged
def _score(fitted: Fitted, restriction: Restriction, alternative: str) -> Test:
    refuse_derivatives(fitted, restriction)
    path = path_from(fitted, restriction)
    stop, reason = restricted_fit(path)
    local = local_at(fitted, restriction, stop.u, stop.at_bound, path.metric)
    reason = first_status(
        (fitted.code == Status.NOT_REGULAR.value, fitted.code),
        (reason != Status.OK.value, reason),
        _too_few_clusters(fitted.df, fitted.covariance.robust, restriction.count),
        (fitted.lacks_variance(restriction), Fault.NO_ERRORS),
        (~stop.started, stop.status),
        (True, local.status),
    )
    sides, most = _boundary(path, stop.u)[0], restriction.most_on_bounds
    return _quadratic_test("Score test", local.shift, local.variance, None, sides, most, reason, alternative)


def _ratio_weights(variance: Array, model_variance: Array) -> Array:
    """The eigenvalues of model_variance⁻¹·variance, in increasing order."""
    if len(variance) == 1:
        return variance[0] / model_variance[0]
    model, scale = unit_diagonal(model_variance)
    return jnp.linalg.eigvalsh(sandwich(jnp.linalg.inv(jnp.linalg.cholesky(model)) / scale[None, :], variance))


@staged
def _likelihood_ratio(fitted: Fitted, restriction: Restriction, alternative: str) -> Test:
    refuse_derivatives(fitted, restriction)
    fitted = fitted.at_optimum()
    path, count, most = path_from(fitted, restriction), restriction.count, restriction.most_on_bounds
    stop, reason = restricted_fit(path)
    robust, df, sides = fitted.adjusted, fitted.df, _boundary(path, stop.u)[0]
    # Only robust tests, and mixtures for several bounds, depend on the covariance.
    local = local_at_estimate(fitted, restriction, path.metric, robust or most > 1)
    weights = _ratio_weights(local.variance, local.model_variance) if robust else jnp.ones(1)
    dispersion = fitted.dispersion
    # An estimate on the null's boundary gives exactly 0, which is an atom of the law.
    at_null = jnp.all(path.centre == path.end)
    statistic = jnp.where(at_null, 0.0, jnp.maximum(2 * (path.value - stop.value), 0.0) / dispersion)
    edges = edge_count(fitted, restriction)
    unknown = jnp.isnan(edges) | (robust and count > 1 and jnp.any(sides != 0))
    reason = first_status(
        ((reason != Status.OK.value) & (reason != Fault.UNIDENTIFIED.value), reason),
        _too_few_clusters(df, fitted.covariance.robust, count),
        (robust and fitted.lacks_variance(restriction), Fault.NO_ERRORS),
        (path.overtaken(stop, dispersion * weights[-1]), Fault.NOT_MAXIMUM),
        (reason != Status.OK.value, reason),
        (unknown | ((edges > 0) & (alternative != "two-sided")), Fault.UNKNOWN_LAW),
        (~(weights[0] > 1e-12 * weights[-1]) & ~at_null, Fault.SINGULAR),
    )
    name, weights = "Likelihood-ratio test", jnp.where(at_null, 1.0, weights)
    if alternative != "two-sided":
        root = jnp.sign(path.centre - path.end)[0] * jnp.sqrt(statistic)
        return _from_root(name, root, jnp.sqrt(weights[0]), df, sides[0], reason, alternative)
    if robust and count > 1:
        return make_test(name, statistic, count, weighted_chi2_tail(statistic, weights, df), reason)
    pvalue = mixture_tail(statistic / weights[0], local.variance, sides, most, df)
    if fitted.maybe_irregular:
        pvalue = jnp.where(edges > 0, chi2_tail(statistic, count + edges), pvalue)
    return make_test(name, statistic, count + jnp.nan_to_num(edges), pvalue, reason)


def _checked(fit: WaldEstimate, task: Task | None, null: Any, alternative: str) -> Restriction:
    restriction = as_restriction(fit, task, null)
    check_alternative(alternative, restriction.count)
    return restriction


@over_batches
def wald_test(fit: WaldEstimate, null: Any, *, alternative: str = "two-sided") -> Test:
    """Wald's (1943) test: W = gᵀ(G·V·Gᵀ)⁻¹g, for g and its Jacobian G at θ̂ and the fit's covariance V.

    W is referred to χ²_q for q restrictions, or to q·F(q, ν) if the covariance has ν degrees of freedom; to a
    mixture of those if the null is on a boundary. A one-sided test's statistic is the signed root. There is no
    p-value for a restriction that has no variance, or that depends on a parameter without a valid error.

    Args:
        fit: A fit, a transform, a bootstrap or an `Estimate`.
        null: A dict of names and values, or a function g(theta) that is zero under the null.
        alternative: `"two-sided"`, or for one restriction `"greater"` or `"less"`.

    Returns:
        A `Test`.

    Examples:
        >>> import asympt as ap
        >>> mean = ap.Model(lambda mu, y: -0.5 * (y - mu) ** 2)
        >>> fit = ap.fit(mean, [1.0, 2.0, 3.0, 6.0], 0.0)
        >>> test = ap.wald_test(fit, {"theta": 2.0})
        >>> print(f"{test.statistic:.2f} {test.pvalue:.4f}")
        4.00 0.0455
    """
    fitted = as_fitted(fit, "A Wald test") if isinstance(fit, Fit) else None
    restriction = _checked(fit, None if fitted is None else fitted.task, null, alternative)
    robust = fitted is not None and fitted.covariance.robust
    test = fit.from_spread(
        lambda spread: _plain_wald(fit.flat, spread, fit.df, fit.code, robust, restriction, alternative)
    )
    if fitted is not None and restriction.most_on_bounds:
        test = _boundary_wald(fitted, restriction, alternative, test)
    return announced(test)


@over_batches
def score_test(fit: Fit, null: Any, *, alternative: str = "two-sided") -> Test:
    """Rao's (1948) score test: sᵀI⁻¹s, for the summed score s and the information I at the restricted fit.

    I is of the kind that the fit's covariance inverts. For a robust covariance V = A⁻¹BA⁻ᵀ it is the generalised
    test (Boos, 1992), rᵀ(G·V·Gᵀ)⁻¹r with r = G·A⁻¹s, all at the restricted fit; this also serves where the
    observed information is not positive definite. The reference is χ²_q, or on a boundary a mixture.

    Args:
        fit: The unrestricted fit.
        null: A dict of names and values, or a function g(theta) that is zero under the null.
        alternative: `"two-sided"`, or for one restriction `"greater"` or `"less"`.

    Returns:
        A `Test`.

    Examples:
        >>> import asympt as ap
        >>> mean = ap.Model(lambda mu, y: -0.5 * (y - mu) ** 2)
        >>> fit = ap.fit(mean, [1.0, 2.0, 3.0, 6.0], 0.0)
        >>> test = ap.score_test(fit, {"theta": 2.0})
        >>> print(f"{test.statistic:.2f} {test.pvalue:.4f}")
        4.00 0.0455
    """
    fitted = as_fitted(fit, "A score test")
    return announced(_score(fitted, _checked(fit, fitted.task, null, alternative), alternative))


@over_batches
def lr_test(fit: Fit, null: Any, *, alternative: str = "two-sided") -> Test:
    """The likelihood-ratio test (Wilks, 1938): twice the drop of the criterion from the fit to the restricted fit.

    It is referred to χ²_q, or on a boundary to a mixture. For a robust covariance V the reference is Σ λⱼχ²₁,
    where λ are the eigenvalues of (G·A⁻¹·Gᵀ)⁻¹·G·V·Gᵀ (Kent, 1982). Classical least squares gives q·F, and GMM
    the rise in J at the final weights.

    Args:
        fit: The unrestricted fit.
        null: A dict of names and values, or a function g(theta) that is zero under the null.
        alternative: `"two-sided"`, or for one restriction `"greater"` or `"less"`.

    Returns:
        A `Test`.

    Examples:
        >>> import asympt as ap
        >>> mean = ap.Model(lambda mu, y: -0.5 * (y - mu) ** 2)
        >>> fit = ap.fit(mean, [1.0, 2.0, 3.0, 6.0], 0.0)
        >>> test = ap.lr_test(fit, {"theta": 2.0})
        >>> print(f"{test.statistic:.2f} {test.pvalue:.4f}")
        4.00 0.0455
    """
    fitted = as_fitted(fit, "A likelihood-ratio test")
    fitted.require_criterion("A likelihood-ratio test", "ap.score_test or ap.wald_test")
    return announced(_likelihood_ratio(fitted, _checked(fit, fitted.task, null, alternative), alternative))
