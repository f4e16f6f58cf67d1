"""Intervals, curves and regions from restricted fits."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._compiling.record import Record
from .._compiling.staging import is_traced, staged
from .._covariance.spread import Spread
from .._fitting.result import Fit
from .._functions.tails import check_level, critical_value
from .._numerics.linalg import positive_inverse, sandwich
from .._solving.status import Status, first_status
from .crossing import Reading, crossing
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
from .path import Path, Stop, path_from, restricted_fit
from .replication import map_in_blocks
from .restriction import Restriction, as_quantities
from .result import Fault, announce

_MAX_POINTS = 10_000


class _Profile(NamedTuple):
    """A path, with the `variance` of g(θ̂), which sets its first step, and what turns a drop into a χ² variable."""

    path: Path
    variance: Array
    dispersion: Callable[[Array], Array]
    edges: Array


def _profile(fitted: Fitted, restriction: Restriction) -> _Profile:
    refuse_derivatives(fitted, restriction)
    path, robust = path_from(fitted, restriction), fitted.adjusted
    local = local_at_estimate(fitted, restriction, path.metric, robust)
    precision, definite = positive_inverse(local.variance)
    edges = edge_count(fitted, restriction)
    status = first_status(
        (path.status != Status.OK.value, path.status),
        (jnp.isnan(edges), Fault.UNKNOWN_LAW),
        (robust and fitted.lacks_variance(restriction), Fault.NO_ERRORS),
        (robust and ~(definite & jnp.isfinite(jnp.sum(local.model_variance))), Fault.SINGULAR),
    )

    def dispersion(direction: Array) -> Array:
        if robust:
            # Chandler and Bate's (2007) vertical adjustment: along each ray, the curvature becomes the sandwich's.
            curvature = positive_inverse(local.model_variance)[0]
            return (direction @ curvature @ direction) / (direction @ precision @ direction)
        return fitted.dispersion

    rough = sandwich(restriction.box_jacobian(path.task.chart, path.task.start), path.metric)
    return _Profile(path._replace(status=status), jnp.where(definite, local.variance, rough), dispersion, edges)


def _reach(profile: _Profile, direction: Array, read: Callable[[Path, Stop], Reading], may_jump: bool) -> Any:
    """The value of g at which `read` reaches 1 along `direction`, and the `Status` or `Fault`."""
    path = profile.path._replace(end=profile.path.centre + direction)
    t, reason = crossing(path, lambda stop: read(path, stop), may_jump=may_jump)
    point, coordinates, chart = (
        path.centre + t * (path.end - path.centre),
        path.restriction.coordinates,
        path.task.chart,
    )
    if coordinates is not None:
        point = jnp.clip(point, jnp.asarray(chart.lower)[coordinates], jnp.asarray(chart.upper)[coordinates])
    return jnp.where((direction == 0) & (t == np.inf), path.centre, point), reason


def _deviance_reach(fitted: Fitted, profile: _Profile, directions: Array, critical: Array) -> Any:
    def read(path: Path, stop: Stop) -> Reading:
        dispersion = profile.dispersion(path.end - path.centre)
        threshold = dispersion * critical**2 / 2
        height = jnp.sqrt(jnp.maximum(path.value - stop.value, 0.0) / threshold)
        fault = first_status((path.overtaken(stop, dispersion), Fault.NOT_MAXIMUM))
        return Reading(height, -path.slope(stop) / (2 * height * threshold), fault)

    return map_in_blocks(lambda d: _reach(profile, critical * d, read, False), directions, fitted.task.objective)


def _cutoff(level: Any, df: Array | None) -> Any:
    """`level` and its critical value. They are one array, because each argument costs a transfer."""
    values = [level, critical_value(level, df)]
    return (jnp if is_traced(values) else np).array(values, float)


def _critical_root(cutoff: Array, edges: Array) -> Array:
    level, critical = cutoff
    return jnp.where(edges > 0, jnp.sqrt(-2 * jnp.log1p(-level)), critical)


@staged
def _profile_interval(fitted: Fitted, restriction: Restriction, cutoff: Array) -> Any:
    fitted = fitted.at_optimum()
    profile = _profile(fitted, restriction)
    directions = np.array([[-1.0], [1.0]]) * jnp.sqrt(profile.variance)
    ends, reasons = _deviance_reach(fitted, profile, directions, _critical_root(cutoff, profile.edges))
    return (ends[0, 0], ends[1, 0]), reasons


def _number(value: Any) -> Any:
    return value if is_traced(value) else np.float64(value)


def _criterion_subject(fit: Fit) -> Fitted:
    fitted = as_fitted(fit, "A profile")
    fitted.require_criterion("A profile", "ap.score_interval")
    return fitted


@over_batches
def profile_interval(fit: Fit, of: Any, level: float = 0.95) -> tuple[Array, Array]:
    """The values that `lr_test` does not reject: those around θ̂ where 2(ℓ(θ̂) − ℓ_profile) is below its critical value.

    `of` is a parameter's name, or a function of theta that gives one number. An end that the profile never
    reaches is the bound of the domain, or infinite; one that cannot be found is NaN. With a robust covariance the
    critical value is scaled as in the test. Venzon and Moolgavkar (1988), *A method for computing
    profile-likelihood-based confidence intervals*.

    Args:
        fit: The unrestricted fit.
        of: A parameter's name, or a function of theta that gives one number.
        level: The confidence level.

    Returns:
        The lower and the upper end.

    Examples:
        >>> import asympt as ap
        >>> mean = ap.Model(lambda mu, y: -0.5 * (y - mu) ** 2)
        >>> fit = ap.fit(mean, [1.0, 2.0, 3.0, 6.0], 0.0)
        >>> print("{:.2f} {:.2f}".format(*ap.profile_interval(fit, "theta")))
        2.02 3.98
    """
    fitted = _criterion_subject(fit)
    restriction = as_quantities(fit, fitted.task, of, 1)
    ends, reasons = _profile_interval(fitted, restriction, _cutoff(level, fitted.df))
    announce(reasons)
    return ends  # type: ignore[no-any-return]


@staged
def _score_interval(fitted: Fitted, restriction: Restriction, critical: Any) -> Any:
    fitted = fitted.at_optimum()
    profile = _profile(dataclasses.replace(fitted, maybe_irregular=False), restriction)

    def read(path: Path, stop: Stop) -> Reading:
        local = local_at(fitted, restriction, stop.u, stop.at_bound, path.metric)
        return Reading(jnp.abs(local.shift[0]) / jnp.sqrt(local.variance[0, 0]) / critical)

    # A score statistic can fall again far from the estimate, so the first step is a short one.
    directions = np.array([[-0.7], [0.7]]) * critical * jnp.sqrt(profile.variance)
    ends, reasons = map_in_blocks(lambda d: _reach(profile, d, read, True), directions, fitted.task.objective)
    return (ends[0, 0], ends[1, 0]), reasons


@over_batches
def score_interval(fit: Fit, of: Any, level: float = 0.95) -> tuple[Array, Array]:
    """The values around θ̂ that `score_test` does not reject. It needs no criterion, so it serves equations too.

    For a proportion with `cov="expected"` this is Wilson's (1927) interval. `of` is as for `profile_interval`.

    Args:
        fit: The unrestricted fit.
        of: A parameter's name, or a function of theta that gives one number.
        level: The confidence level.

    Returns:
        The lower and the upper end.

    Examples:
        >>> import asympt as ap
        >>> mean = ap.Model(lambda mu, y: -0.5 * (y - mu) ** 2)
        >>> fit = ap.fit(mean, [1.0, 2.0, 3.0, 6.0], 0.0)
        >>> print("{:.2f} {:.2f}".format(*ap.score_interval(fit, "theta")))
        2.02 3.98
    """
    fitted, critical = as_fitted(fit, "A score interval"), critical_value(level, None)
    ends, reasons = _score_interval(fitted, as_quantities(fit, fitted.task, of, 1), _number(critical))
    announce(reasons)
    return ends  # type: ignore[no-any-return]


class ProfileCurve(Record):
    """At each of `values`: the `deviance`, scaled as in `lr_test`, and the restricted `params`; NaN where not `ok`.

    The profile interval at `level` is where the deviance is below `threshold`.
    """

    values: Array
    deviance: Array
    params: Any
    ok: Array
    estimate: Array
    threshold: Array
    name: str = eqx.field(static=True)
    level: float = eqx.field(static=True)


@staged
def _curve(fitted: Fitted, restriction: Restriction, values: Array, cutoff: Array) -> Any:
    fitted = fitted.at_optimum()
    profile = _profile(fitted, restriction)

    def at(value: Array) -> tuple[Array, Array, Array]:
        stop, reason = restricted_fit(profile.path._replace(end=value[None]))
        ok = (reason == Status.OK.value) | (reason == Fault.UNIDENTIFIED.value)
        deviance = 2 * (profile.path.value - stop.value) / profile.dispersion(jnp.ones(1))
        theta = jnp.where(ok & stop.started, fitted.task.chart.natural(stop.u), np.nan)
        return jnp.where(ok, deviance, np.nan), theta, ok

    deviance, theta, ok = map_in_blocks(at, values, fitted.task.objective)
    root, params = _critical_root(cutoff, profile.edges), fitted.task.objective.program.layout.unravel(theta)
    along = {"values": values, "deviance": deviance, "params": params, "ok": ok}
    return {**along, "estimate": profile.path.centre[0], "threshold": root**2}, profile.path.status


def _check_points(points: int, least: int) -> None:
    if not isinstance(points, int | np.integer) or not least <= points <= _MAX_POINTS:
        raise ValueError(f"The number of points must be from {least} to {_MAX_POINTS:,}, not {points!r}.")


@over_batches
def profile_curve(fit: Fit, of: Any, values: Any = None, *, points: int = 41, level: float = 0.95) -> ProfileCurve:
    """The profile deviance 2(ℓ(θ̂) − ℓ_profile) of a parameter or function at `values`.

    By default these are `points` values that span the profile interval at `level` and a margin.

    Args:
        fit: The unrestricted fit.
        of: A parameter's name, or a function of theta that gives one number.
        values: Where to evaluate the profile.
        points: How many values to take if none are given.
        level: The confidence level of the threshold.

    Returns:
        A `ProfileCurve`.

    Examples:
        >>> import asympt as ap
        >>> mean = ap.Model(lambda mu, y: -0.5 * (y - mu) ** 2)
        >>> fit = ap.fit(mean, [1.0, 2.0, 3.0, 6.0], 0.0)
        >>> print(ap.profile_curve(fit, "theta", [1.0, 2.0]).deviance.round(2))
        [16.  4.]
    """
    fitted = _criterion_subject(fit)
    restriction = as_quantities(fit, fitted.task, of, 1)
    cutoff = _cutoff(level, fitted.df)
    if values is None:
        _check_points(points, 2)
        ends, _ = _profile_interval(fitted, restriction, _cutoff(1 - (1 - level) / 5, fitted.df))
        values = _span(fit.flat, fit.spread, restriction, ends, int(points))
    else:
        values = (jnp if is_traced(values) else np).asarray(values, float)
        if values.ndim != 1 or (not is_traced(values) and not np.isfinite(values).all()):
            raise ValueError("`values` must be a vector of finite numbers.")
        _check_points(len(values), 1)
    numbers, reason = _curve(fitted, restriction, values, cutoff)
    announce(reason)
    return ProfileCurve(**numbers, name=of if isinstance(of, str) else "g(theta)", level=level)


@staged
def _span(theta: Array, spread: Spread, restriction: Restriction, interval: tuple[Array, Array], points: int) -> Array:
    """Evenly spaced values across `interval`. An open end is replaced by one well past the other's distance."""
    ends = jnp.stack(interval)
    centre, se = restriction(theta)[0], spread_of(restriction, theta, spread)[0].se[0]
    far = 4 * jnp.fmax(jnp.max(jnp.where(jnp.isfinite(ends), jnp.abs(ends - centre), 0.0)), 2 * se)
    ends = jnp.where(jnp.isfinite(ends), ends, centre + np.array([-1.0, 1.0]) * far)
    return jnp.linspace(ends[0], ends[1], points)


class ProfileContour(Record):
    """`points`, (k, 2), go once around the joint confidence region at `level`. They are infinite where it is open."""

    points: Array
    estimate: Array
    names: tuple[str, str] = eqx.field(static=True)
    level: float = eqx.field(static=True)


@staged
def _contour(fitted: Fitted, restriction: Restriction, level: Any, points: int) -> Any:
    fitted = dataclasses.replace(fitted.at_optimum(), maybe_irregular=False)
    profile, angles, df = _profile(fitted, restriction), 2 * np.pi * np.arange(points) / points, fitted.df
    directions = np.column_stack([np.cos(angles), np.sin(angles)]) @ jnp.linalg.cholesky(profile.variance).T
    threshold = -2 * jnp.log1p(-level)
    threshold = threshold if df is None else df * jnp.expm1(threshold / df)
    return *_deviance_reach(fitted, profile, directions, jnp.sqrt(threshold)), profile.path.centre


@over_batches
def profile_contour(fit: Fit, of: Any, level: float = 0.95, *, points: int = 64) -> ProfileContour:
    """The edge of the joint profile-likelihood region of two quantities: two names, or a function that gives two.

    The deviance there is the `level` quantile of χ²₂, or of 2·F(2, ν). The edge is traced along `points` rays from
    the estimate, so of a region that is not star-shaped it shows the part that the estimate can see.

    Args:
        fit: The unrestricted fit.
        of: Two names, or a function of theta that gives two numbers.
        level: The confidence level.
        points: The number of rays.

    Returns:
        A `ProfileContour`.

    Examples:
        >>> import asympt as ap
        >>> means = ap.Model(lambda mu, y: -0.5 * ((y - mu) ** 2).sum())
        >>> fit = ap.fit(means, [[0.0, 1.0], [2.0, 3.0]], [0.0, 0.0])
        >>> ap.profile_contour(fit, "theta", points=8).points.shape
        (8, 2)
    """
    check_level(level)
    _check_points(points, 3)
    fitted = _criterion_subject(fit)
    restriction = as_quantities(fit, fitted.task, of, 2)
    edge, reasons, estimate = _contour(fitted, restriction, _number(level), int(points))
    announce(reasons)
    named = restriction.positions is not None
    first, second = [fit.labels[p] for p in restriction.positions] if named else ["g(theta)[0]", "g(theta)[1]"]
    return ProfileContour(edge, estimate, (first, second), level)
