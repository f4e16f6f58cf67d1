"""Likelihoods for dependent data: autoregression, GARCH and Cox's proportional hazards."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.stats import norm

from .._compiling import batching
from .._compiling.staging import is_traced, staged
from .._functions.stable import smooth
from .._inputs.aliases import Constraints, DataLike, Params
from .._inputs.arguments import whole_number
from .._inputs.data import Table, list_rows
from .._inputs.domains import positive
from .._solving.problems import Joint
from .._solving.whole_sample import ABSENT

# If the linear predictor spans more than this, the cube of a risk set's sum could underflow beside the largest. The
# sums are then rescaled row by row, which is slower.
_WIDE_RANGE = 100.0


def _series(data: DataLike, response: str | None) -> Array:
    series = data if response is None else data[response]
    if getattr(series, "ndim", None) != 1:
        raise ValueError("The data must be one series, or `response` must name its column.")
    return jnp.asarray(series)


def _coefficients(theta: Params, name: str, count: int) -> Array:
    values = jnp.ravel(theta[name])
    if len(values) != count:
        raise ValueError(f"the model has {count} coefficients {name!r}, but `init` has {len(values)}")
    return values


class TimeSeries(Joint):
    """`start(data)` gives a start, and may itself be passed as `init`."""

    name: str = eqx.field(static=True)
    start: Callable[[Any], Any] = eqx.field(static=True)
    response: str | None = eqx.field(static=True)
    lags: int = eqx.field(static=True)

    def __init__(
        self,
        name: str,
        terms: Callable[..., Any],
        start: Callable[..., Any],
        constraints: Constraints,
        response: str | None,
        lags: int,
    ) -> None:
        self.function, self.constraints = terms, constraints
        self.name, self.start, self.response, self.lags = name, start, response, lags

    def check_data(self, table: Table) -> None:
        if self.response is not None:
            table.column(self.response).cells()
        if table.n <= self.lags + 1:
            raise ValueError(f"The series has {table.n} values, too few for {self.lags} lags.")

    def check_frequencies(self) -> None:
        raise ValueError("Frequency weights repeat rows, which has no meaning in a time series.")


def _ar_terms(order: int, response: str | None, theta: Params, data: DataLike) -> Array:
    y = _series(data, response)
    phi = _coefficients(theta, "phi", order)
    mean = theta["const"] + sum(phi[k] * y[order - 1 - k : -1 - k] for k in range(order))
    return norm.logpdf(y[order:], mean, theta["sigma"])


@staged
def _ar_start(order: int, y: Array) -> dict[str, Array]:
    """Least squares, which is the estimate itself."""
    lags = jnp.stack([y[order - 1 - k : -1 - k] for k in range(order)], 1)
    centred, target = lags - jnp.mean(lags, 0, keepdims=True), y[order:] - jnp.mean(y[order:])
    phi = jnp.nan_to_num(jnp.linalg.solve(centred.T @ centred, target @ centred), posinf=0.0, neginf=0.0)
    sigma = jnp.std(target - centred @ phi)
    return {"const": jnp.mean(y[order:] - lags @ phi), "phi": phi, "sigma": jnp.where(sigma > 0, sigma, 1.0)}


def ar(order: int = 1, *, response: str | None = None) -> TimeSeries:
    """The autoregression yₜ = const + Σₖ phi[k−1]·yₜ₋ₖ + sigma·εₜ, with standard normal ε.

    The likelihood is conditional on the first `order` values, so it has that many terms fewer than the series, and does
    not assume stationarity.

    Args:
        order: The number of lags.
        response: The column that holds the series. By default the data are the series.

    Returns:
        A `Joint` with the parameters `const`, `phi` and `sigma`.

    Examples:
        >>> import asympt as ap
        >>> model = ap.models.ar(1)
        >>> fit = ap.fit(model, [0.0, 0.0, 2.0, 2.0, 2.0, 0.0], model.start)
        >>> [round(float(b), 3) for b in fit.params["phi"]]  # (4/3 − 1)/2
        [0.167]
    """
    order = whole_number(order, "order")
    start = lambda data: _ar_start(order, _series(data, response))
    terms = functools.partial(_ar_terms, order, response)
    return TimeSeries(f"AR({order})", terms, start, {"sigma": positive}, response, order)


def _garch_terms(p: int, q: int, response: str | None, theta: Params, data: DataLike) -> Array:
    squares = (_series(data, response) - theta["mu"]) ** 2
    before, n = jnp.mean(squares), len(squares)
    alpha, padded = _coefficients(theta, "alpha", p), jnp.concatenate([jnp.full(p, before), squares])
    variances = theta["omega"] + sum(alpha[k] * padded[p - 1 - k :][:n] for k in range(p))
    if q:
        beta = list(_coefficients(theta, "beta", q))

        def advance(past: tuple[Array, ...], news: Array) -> tuple[tuple[Array, ...], Array]:
            variance = news + sum(b * h for b, h in zip(beta, past, strict=True))
            return (variance, *past[:-1]), variance

        variances = lax.scan(advance, (before,) * q, variances)[1]
    return -0.5 * (jnp.log(2 * np.pi * variances) + squares / variances)


@staged
def _garch_start(p: int, q: int, y: Array) -> dict[str, Array]:
    spread = lambda total, count: jnp.full(count if count > 1 else (), total / count, float)
    start = {"mu": jnp.mean(y), "omega": (0.1 if q else 0.9) * jnp.var(y), "alpha": spread(0.1, p)}
    return start | {"beta": spread(0.8, q)} if q else start


def garch(p: int = 1, q: int = 1, *, response: str | None = None) -> TimeSeries:
    """Normal yₜ with mean mu and variance hₜ = omega + Σₖ alpha[k−1]·(yₜ₋ₖ − mu)² + Σₖ beta[k−1]·hₜ₋ₖ.

    Squares and variances before the sample are the mean of (yₜ − mu)². With cov="sandwich" the errors also hold for
    noise that is not normal. Bollerslev (1986), *Generalized autoregressive conditional heteroskedasticity*.

    Args:
        p: The number of coefficients `alpha`. A single one is a scalar.
        q: The number of coefficients `beta`, which may be 0. A single one is a scalar.
        response: The column that holds the series. By default the data are the series.

    Returns:
        A `Joint` with the parameters `mu`, `omega`, `alpha`, and `beta` unless `q` is 0.

    Examples:
        >>> import numpy as np, asympt as ap
        >>> sorted(ap.models.garch(1, 1).start(np.array([0.1, -0.4, 0.3, 0.2])))
        ['alpha', 'beta', 'mu', 'omega']
    """
    p, q = whole_number(p, "p"), whole_number(q, "q", 0)
    constraints = dict.fromkeys(["omega", "alpha", "beta"][: 3 if q else 2], positive)
    start = lambda data: _garch_start(p, q, _series(data, response))
    terms = functools.partial(_garch_terms, p, q, response)
    return TimeSeries(f"GARCH({p}, {q})", terms, start, constraints, response, max(p, q))


def _run_ends(keys: list[Array]) -> tuple[Array, Array]:
    """For each position, the first and last of the run of equal `keys` that it lies in."""
    n = len(keys[0])
    breaks, rows = functools.reduce(jnp.logical_or, [key[1:] != key[:-1] for key in keys]), jnp.arange(n)
    first = lax.cummax(jnp.where(jnp.append(True, breaks), rows, 0))
    return first, lax.cummin(jnp.where(jnp.append(breaks, True), rows, n), reverse=True)


@smooth
def _running_sums(index: Array, weights: Array) -> tuple[Array, Array]:
    """The running sums of weights·exp(index), as s and m with sum = s·exp(m). No s underflows."""
    still = lax.stop_gradient(index)
    wide = batching.any_in_batch(jnp.max(still) - still[0] > _WIDE_RANGE)
    shift = lax.cond(wide, lax.cummax, lambda x: jnp.full_like(x, jnp.max(x)), still)

    def rescaling(terms: Array) -> Array:
        step = lambda total, row: (row[0] * total + row[1],) * 2
        return lax.scan(step, jnp.zeros(()), (jnp.exp(-jnp.diff(shift, prepend=shift[:1])), terms))[1]

    return lax.cond(wide, rescaling, jnp.cumsum, weights * jnp.exp(index - shift)), shift


def _cox_terms(columns: tuple[str, str, str], ties: str, theta: Params, data: DataLike, weights: Array) -> Array:
    time, event, x = (data[name] for name in columns)
    index = x @ theta["beta"] if x.ndim > 1 else x * jnp.reshape(theta["beta"], ())
    # The likelihood ignores a shift, and this one keeps the Hessian's digits.
    index = index - jnp.mean(index)

    # Latest first, and at each time the events last, so that every risk set is a leading run of rows.
    counted = (event != 0) & (weights > 2 * ABSENT * jnp.max(weights))
    _, dead, order = lax.sort((-time, counted, jnp.arange(len(time))), num_keys=2)
    first, last = _run_ends([time[order], dead])
    running, shift = _running_sums(index[order], weights[order])
    at_risk = running[last]
    if ties == "efron":
        count = last - first + 1
        survivors = jnp.append(0.0, running)[first] * jnp.exp(jnp.append(shift[0], shift)[first] - shift[last])
        left = (last - jnp.arange(len(time)) + 1) / count
        logs = jnp.log(jnp.where(dead, survivors * (1 - left) + at_risk * left, 1.0))
        logs = jax.ops.segment_sum(logs, first, len(time), indices_are_sorted=True)[first] / count
    else:
        logs = jnp.log(jnp.where(dead, at_risk, 1.0))
    logs = logs + shift[last]
    place = jnp.zeros_like(order).at[order].set(jnp.arange(len(time)), unique_indices=True)
    return jnp.where(event * (event - 1) == 0, 0.0, np.nan) + jnp.where(counted, index - logs[place], 0.0)


class Cox(Joint):
    """`start(data)` gives a start, and may itself be passed as `init`."""

    columns: tuple[str, str, str] = eqx.field(static=True)
    ties: str = eqx.field(static=True)

    name: ClassVar[str] = "Cox regression"
    intercept: ClassVar[bool] = False

    def __init__(self, columns: tuple[str, str, str], ties: str) -> None:
        self.function, self.constraints = functools.partial(_cox_terms, columns, ties), None
        self.columns, self.ties = columns, ties

    @property
    def start(self) -> Callable[[Any], Any]:
        return lambda data: {"beta": np.zeros(data[self.columns[2]].shape[1:])}

    def check_data(self, table: Table) -> None:
        _, event, _ = (table.column(name).cells() for name in self.columns)
        if is_traced(event):
            return
        if np.any(odd := (event != 0) & (event != 1)):
            raise ValueError(
                f"Column {self.columns[1]!r} must be 1 for an event or 0 if censored, but is not in {list_rows(odd)}."
            )
        if not np.any(event):
            raise ValueError(f"Column {self.columns[1]!r} has no events.")

    def check_frequencies(self) -> None:
        if self.ties == "efron":
            raise ValueError(
                "Efron's correction counts tied rows, so a weight cannot stand for repeated ones. Use ties='breslow', "
                "or repeat the rows."
            )

    def notes(self, fit: Any) -> list[str]:
        return [f"Partial likelihood, with {self.ties.title()}'s handling of ties. The sandwich is Lin and Wei's."]


def cox(time: str = "time", event: str = "event", x: str = "x", *, ties: Literal["efron", "breslow"] = "efron") -> Cox:
    """Proportional hazards h₀(t)·exp(x·beta), by Cox's partial likelihood.

    An event contributes xᵢ·beta − log Σ exp(xⱼ·beta), over the rows j whose `time` is at least its own. Sandwich and
    cluster errors are Lin and Wei's. A pass takes time n·log n and memory linear in n. Cox (1972), *Regression models
    and life-tables*; Efron (1977), *The efficiency of Cox's likelihood function for censored data*.

    Args:
        time: The column of times.
        event: The column that is 1 for an event, and 0 for a censored time.
        x: The column of covariates, without an intercept.
        ties: Whose handling of tied times to use.

    Returns:
        A `Joint` with the parameter `beta`.

    Examples:
        >>> import asympt as ap
        >>> model = ap.models.cox()
        >>> data = {"time": [1.0, 2.0, 3.0], "event": [1, 1, 1], "x": [[0.0], [1.0], [0.0]]}
        >>> fit = ap.fit(model, data, model.start)
        >>> [round(float(b), 3) for b in fit.params["beta"]]  # log √2
        [0.347]
    """
    if ties not in ("efron", "breslow"):
        raise ValueError(f"`ties` must be 'efron' or 'breslow', not {ties!r}.")
    return Cox((time, event, x), ties)
