"""A p-value for any test from a parametric bootstrap under its null."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._compiling.staging import is_eager, staged
from .._fitting.result import Fit
from .._solving.status import FitWarning, Status, first_status
from .bootstrap import warn_of_failures
from .fitted import Fitted, as_fitted
from .path import path_from, restricted_fit
from .refitting import Functions, Refit, has_own_start, make_refit, require_simulation
from .replication import check_reps, replicate, stream_root
from .restriction import Restriction, as_restriction, select
from .result import Fault, Test, announce, make_test


class BootstrapTest(Test):
    """A `Test` with the statistic's `replicates`, the number that `failed`, and the p-value's Monte Carlo error."""

    replicates: Array
    failed: Array
    mcse: Array


@staged
def _null_estimate(fitted: Fitted, restriction: Restriction) -> tuple[Array, Array]:
    stop, reason = restricted_fit(path_from(fitted, restriction))
    # Parameters that the null leaves without effect do not change what is drawn.
    return fitted.task.chart.natural(stop.u), jnp.where(reason == Fault.UNIDENTIFIED.value, Status.OK.value, reason)


def _statistic(result: Any) -> Array:
    statistic = jnp.asarray(getattr(result, "statistic", result), float)
    if statistic.size != 1:
        raise ValueError(f"The test must return a test result or one number, not shape {statistic.shape}.")
    return statistic.reshape(())


def _simulated_statistic(key: Array, refit: Refit, functions: Functions) -> Array:
    fit, (test, arguments) = refit.on_simulated_data(key, functions), functions.test
    return jnp.where(fit.ok, _statistic(test(fit, *arguments)), np.nan)[None]


@staged
def _compare(observed: Array, replicates: Any, df: Any, reason: Array, name: str, alternative: str) -> BootstrapTest:
    sign, count = -1.0 if alternative == "less" else 1.0, jnp.sum(~jnp.isnan(replicates))
    # Discrete data give ties, which rounding must not break.
    slack = 1e-9 * jnp.abs(jnp.nan_to_num(observed, posinf=0.0, neginf=0.0)) + 1e-12 * jnp.nanmedian(
        jnp.abs(replicates)
    )
    pvalue = (1 + jnp.sum(sign * replicates >= sign * observed - slack)) / (1.0 + count)
    reason = first_status(
        (reason != Status.OK.value, reason),
        (jnp.isnan(observed), Fault.NO_STATISTIC),
        (2 * count < len(replicates), Fault.NO_REFITS),
    )
    test = make_test(name, observed, df, pvalue, reason, alternative)
    mcse = jnp.sqrt(test.pvalue * (1 - test.pvalue) / count)
    return BootstrapTest(**vars(test), replicates=replicates, failed=len(replicates) - count, mcse=mcse)


def bootstrap_test(
    test: Callable[..., Any], fit: Fit, null: Any = None, *, reps: int, seed: int = 0, key: Array | None = None
) -> BootstrapTest:
    """Refers `test(fit, null)` to its values on `reps` samples drawn from the fit under the null.

    `test` is `lr_test`, say, or any function that returns a test or a number that is large under the alternative.
    Without `null` the hypothesis is the model itself: samples are drawn at the estimate, and the call is
    `test(fit)`. The p-value is (1 + #{T* ≥ T})/(1 + K) over the K usable replicates (Davison and Hinkley, 1997).

    Args:
        test: A function of (fit, null), or without `null` of the fit.
        fit: The fit of a `Model` that can be simulated.
        null: As for `wald_test`.
        reps: The number of replicates.
        seed: The seed of their random numbers.
        key: A JAX key, in place of `seed`.

    Returns:
        A `BootstrapTest`.

    Examples:
        >>> import asympt as ap
        >>> mean = ap.Model(lambda mu, y: -0.5 * (y - mu) ** 2 - 0.9189385332046727, support=ap.real)
        >>> fit = ap.fit(mean, [1.0, 2.0, 3.0, 6.0], 0.0)
        >>> print(f"{ap.bootstrap_test(ap.wald_test, fit, dict(theta=0.0), reps=99).pvalue:.2f}")
        0.01
    """
    if not callable(test):
        raise TypeError("The first argument is the test itself, as in bootstrap_test(ap.lr_test, fit, null, reps=999).")
    fitted = as_fitted(fit, "A bootstrap test")
    require_simulation(fit)
    reps, root = check_reps(reps, 1), stream_root(seed, key)
    refit, functions = make_refit(fit, True, None)
    reason = jnp.where(fit.ok, Status.OK.value, fit.code)
    arguments: tuple[Any, ...] = ()
    if null is not None:
        theta, reason = _null_estimate(fitted, as_restriction(fit, fitted.task, null))
        announce(reason)
        if isinstance(null, Mapping):
            # Simulated data have no column names to label the parameters with.
            positions, values = select(fit, null, "null")
            null = {fit.layout.names[position]: value for position, value in zip(positions, values, strict=True)}
        refit, arguments = refit._replace(theta=theta), (null,)
        if not has_own_start(fit):
            refit = refit._replace(task=refit.task._replace(start=_start(refit)))
    with warnings.catch_warnings():
        # That the statistic has no known law is why it is bootstrapped.
        warnings.simplefilter("ignore", FitWarning)
        result = test(fit, *arguments)
    if is_eager() and np.asarray(reason) != Status.OK:
        replicates = np.full(reps, np.nan)
    else:
        functions = functions._replace(test=(test, arguments))
        replicates = replicate(_simulated_statistic, refit, functions, reps, root, refit.task.objective)[:, 0]
    name, alternative = getattr(result, "name", "Test"), getattr(result, "alternative", "two-sided")
    df = jnp.asarray(getattr(result, "df", np.nan), float)
    found = _compare(_statistic(result), replicates, df, reason, f"{name}, bootstrapped", alternative)
    if is_eager() and np.asarray(reason) == Status.OK:
        announce(found.reason)
        if found.ok:
            warn_of_failures(int(found.failed), reps)
    return found


@staged
def _start(refit: Refit) -> Array:
    """The point that the samples are drawn at, unless it is on a bound, which would leave the solver no room."""
    chart = refit.task.chart
    u = chart.coordinates(refit.theta)
    return jnp.where(jnp.all((u > chart.lower) & (u < chart.upper) | ~refit.task.movable), u, refit.task.start)
