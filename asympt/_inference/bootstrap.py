"""The bootstrap of any fit."""

from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._checks.audit import audited
from .._checks.coupling import needs_check
from .._compiling.staging import is_eager, is_traced, staged
from .._covariance.base import Robust, influence
from .._covariance.cluster import BoundCluster
from .._covariance.hac import HAC
from .._covariance.independent import Heteroskedastic
from .._covariance.validity import on_boundary
from .._fitting.result import Fit
from .._inputs.arguments import whole_number
from .._inputs.layout import not_found
from .._numerics.linalg import diagonal
from .._reporting.caller import warn_caller
from .._solving.solution import Solution, Task
from .._solving.status import FitWarning, Status, estimate_is_valid
from .bootstrap_result import Bootstrap, summarise
from .fitted import require_fit
from .refitting import Functions, Refit, make_refit, require_simulation
from .replication import check_reps, replicate, stream_root
from .units import Blocks, OfResample, RepeatedRows, SingleRows, Units, make_clusters

_KINDS = ("pairs", "cluster", "block", "multiplier", "parametric")
_NOTABLE_FAILURES = 0.05


class _Plan(NamedTuple):
    """`matches` says that the fit's covariance is one over the same units, which a resample must then count anew."""

    refit: Refit
    units: Units
    multiplier: bool
    matches: bool


def _errors(units: Units, multiplicities: Array, task: Task, solution: Solution) -> Array:
    """Standard errors that treat the units as independent."""
    if isinstance(units, SingleRows | RepeatedRows) and not task.objective.sampling:
        return jnp.sqrt(diagonal(solution.sandwich))
    return jnp.sqrt(diagonal(OfResample(units, multiplicities).estimate(task, solution).matrix))


def _row(solution: Solution, se: Array) -> Array:
    theta = jnp.where(estimate_is_valid(solution.status), solution.theta, np.nan)
    regular = (solution.status == Status.OK.value) | ((solution.status == Status.BOUNDARY.value) & (se > 0))
    return jnp.concatenate([theta, jnp.where(regular, se, np.nan)])


def _weighted_replicate(key: Array, plan: _Plan, functions: Functions) -> Array:
    refit, units = plan.refit, plan.units
    multiplicities = units.multipliers(key) if plan.multiplier else units.resample(key)
    task = refit.task._replace(objective=units.reweight(refit.task.objective, multiplicities))
    if functions.init is not None:
        # The start function takes rows, not weights. For whole counts these are exactly the resample's rows.
        running = jnp.cumsum(units.spread(multiplicities))
        rows = jnp.searchsorted(running * (len(running) / running[-1]), np.arange(len(running)) + 0.5)
        task = refit.restarted(task, jax.tree.map(lambda column: column[rows], refit.data), functions)
    solution = refit.method.solve(task, OfResample(units, multiplicities) if plan.matches else refit.covariance)
    solution = audited(task, solution)
    return _row(solution, _errors(units, multiplicities, task, solution))


def _parametric_replicate(key: Array, plan: _Plan, functions: Functions) -> Array:
    fit = plan.refit.on_simulated_data(key, functions)
    return _row(fit.solution, fit.flat_se)


@staged
def _at_estimate(units: Units, task: Task, solution: Solution) -> tuple[Array, Array]:
    return _errors(units, units.expected, task, solution), units.totals(influence(task, solution))


def _own_units(fit: Fit) -> str:
    if fit.covariance.units is None:
        raise ValueError(
            f"{type(fit.covariance).__name__} does not say what is independent under it, so no bootstrap follows from "
            "it. Choose the units with `kind`, or use fit.with_cov."
        )
    return fit.covariance.units


def _without_spread(fit: Fit, unit: str) -> Array:
    """The parameters whose noise no resampling of these units can show, as no sandwich over them does."""
    if fit.covariance.units == unit and isinstance(fit.covariance, Robust):
        return fit.numbers.without_variance
    return fit.numbers_under(HAC(np.float64(0)) if unit == "block" else Heteroskedastic(0)).without_variance


_on_boundary = staged(lambda task, solution: on_boundary(task.chart, solution))


def _block_length(fit: Fit, length: Any, n: int) -> Any:
    """By default the HAC bandwidth, with which the two variances agree to first order."""
    if length is None:
        lags = (fit if isinstance(fit.covariance, HAC) else fit.with_cov(HAC())).numbers.detail
        xp: ModuleType = jnp if is_traced(lags) else np
        return xp.clip(xp.nan_to_num(xp.asarray(lags).round()).astype(int) + 1, 1, max(n // 2, 1))
    if not is_traced(length) and 2 * whole_number(length, "block_length") > n:
        raise ValueError(f"`block_length` is {length}, but {n} rows allow two blocks of at most {n // 2}.")
    return (jnp if is_traced(length) else np).asarray(length).astype(int)


def _make_units(fit: Fit, refit: Refit, kind: str, block_length: Any) -> Units:
    objective, covariance = refit.task.objective, refit.covariance
    n, weights = objective.length, objective.weights
    if kind == "block":
        if weights is not None and not objective.sampling:
            raise ValueError("Blocks need the order of the observations, which frequency weights do not give.")
        length = _block_length(fit, block_length, n)
        return Blocks(np.ones(n) / length, weights, length)
    if block_length is not None:
        raise ValueError("`block_length` is for kind='block', or for kind='multiplier' on a HAC fit.")
    if kind == "cluster":
        if not isinstance(covariance, BoundCluster):
            raise ValueError("A cluster bootstrap takes its clusters from the fit. Use fit.with_cov(ap.Cluster(ids)).")
        if covariance.ways > 1:
            raise ValueError(
                "No resampling of clusters reproduces a multiway covariance: drawing each way on its own counts the "
                "rows' own noise several times. Cluster one way with fit.with_cov, or use the fit's errors."
            )
        return make_clusters(covariance.codes[0], weights)
    if weights is None:
        return SingleRows(np.ones(n), None)
    return make_clusters(np.arange(n), weights) if objective.sampling else RepeatedRows(weights, None)


def bootstrap(
    fit: Fit,
    *,
    reps: int,
    seed: int = 0,
    key: Array | None = None,
    kind: str | None = None,
    steps: int | None = None,
    block_length: int | None = None,
) -> Bootstrap:
    """Refits `reps` resamples, each from the estimate (Efron, 1979). Failed refits are counted and left out.

    `kind` is `"pairs"` (rows), `"cluster"`, `"block"` (circular, of `block_length` rows), `"parametric"` (data
    drawn from the fitted model) or `"multiplier"` (exponential weights on the rows, clusters or blocks). By
    default it follows the fit's covariance. With `steps`, a refit is that many Newton steps (Andrews, 2002).
    Inside a study, pass the replicate's `key` in place of a `seed`.

    Args:
        fit: The fit to repeat.
        reps: The number of replicates.
        seed: The seed of their random numbers.
        key: A JAX key, in place of `seed`.
        kind: What is drawn.
        steps: The number of Newton steps in a refit, or None to solve it fully.
        block_length: The rows in a block, by default the HAC lags plus one.

    Returns:
        A `Bootstrap`.

    Examples:
        >>> import asympt as ap
        >>> mean = ap.Model(lambda mu, y: -0.5 * (y - mu) ** 2)
        >>> fit = ap.fit(mean, [1.0, 2.0, 3.0, 6.0], 0.0)
        >>> print(f"{ap.bootstrap(fit, reps=4000).se:.1f}")
        0.9
    """
    require_fit(fit, "A bootstrap")
    size, natural = fit.layout.size, _own_units(fit) if kind in (None, "multiplier") else fit.covariance.units
    kind = str(natural) if kind is None else kind
    if kind not in _KINDS:
        raise ValueError(not_found(kind, _KINDS, "kind of bootstrap"))
    reps, root, objective = check_reps(reps, 2 * size), stream_root(seed, key), fit.inputs.task.objective
    parametric = kind == "parametric"
    if parametric:
        require_simulation(fit)
    if kind == "pairs" and needs_check(objective):
        raise ValueError(
            "The rows of an ap.Joint problem depend on each other, so they cannot be resampled. Use "
            "kind='multiplier' or kind='block', which keep the data and reweight the terms."
        )
    refit, functions = make_refit(fit, parametric, steps)
    unit = str(natural) if kind == "multiplier" else "pairs" if parametric else kind
    units = _make_units(fit, refit, unit, block_length)
    independent = isinstance(fit.covariance, Heteroskedastic) and objective.sampling
    plan = _Plan(refit, units, kind == "multiplier", unit == natural and (unit != "pairs" or independent))

    if is_eager() and not np.asarray(fit.ok):
        rows = np.full((reps, 2 * size), np.nan)
    else:
        run = _parametric_replicate if parametric else _weighted_replicate
        rows = replicate(run, plan, functions, reps, root, refit.task.objective)
    own_se, influences = _at_estimate(units, refit.task, fit.solution)
    xp: ModuleType = np if is_eager() else jnp
    status = xp.asarray(fit.solution.status)
    # Resampling rows is inconsistent for an estimate that is not regular, and every kind is for one on its bound.
    irregular = status == Status.NOT_REGULAR.value
    status = xp.where((irregular & parametric) | (status == Status.TIES.value), np.int32(Status.OK), status)
    invalid = xp.asarray(_on_boundary(refit.task, fit.solution))
    if not parametric:
        invalid = invalid | xp.asarray(_without_spread(fit, unit))
    result = Bootstrap(
        layout=fit.layout,
        shown_names=fit.labels,
        kind=kind,
        df=None,
        irregular=irregular,
        own_se=fit.flat_se if parametric else own_se,
        replicate_se=rows[:, size:],
        influences=influences,
        expected=units.expected,
        **summarise(fit.flat, rows[:, :size], status, invalid),
    )
    if is_eager() and np.asarray(fit.ok):
        warn_of_failures(reps - int(np.asarray(result.usable)), reps)
        if np.asarray(fit.se_ok) and invalid.any():
            warn_caller(result.message, FitWarning)
    return result


def warn_of_failures(failed: int, reps: int) -> None:
    if failed > _NOTABLE_FAILURES * reps:
        warn_caller(
            f"{failed:,} of {reps:,} refits failed, and leaving them out understates the spread. If resamples lack "
            "rare rows that the fit needs, use kind='multiplier', which keeps every row.",
            FitWarning,
        )
