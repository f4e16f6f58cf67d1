"""Censoring and truncation of any model with one response."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._compiling.staging import is_traced
from .._functions.stable import log1mexp, log_between
from .._inputs.aliases import ColumnName, Params, Row
from .._inputs.domains import Counts, Finite, Interval, WithAtoms, finite
from .._laws.model import Model
from ._areas import tails_of
from ._continuous import linear
from ._ready import ReadyModel, RowFunction, Rule, cell, one_of, with_cell

# A number, or the name of a column that holds one for each row.
Limit = Any


def _value(limit: Limit, row: Row) -> Any:
    return row[limit] if isinstance(limit, str) else limit


@dataclass(init=False, eq=False)
class _Base:
    """The model to be limited, read at the limits. A limit that is infinite becomes None."""

    model: Model
    lower: Limit
    upper: Limit

    def __init__(self, model: Model, lower: Limit, upper: Limit, logcdf: Any, logsf: Any) -> None:
        if not isinstance(model, Model) or isinstance(model.response, tuple):
            raise TypeError("Only an ap.Model with one response can be censored or truncated. Truncate it first.")
        self.model, self.y = model, model.response
        self.lower, self.upper = self._checked(lower, -np.inf), self._checked(upper, np.inf)
        if not self.by_row and not is_traced((lower, upper)) and not np.less(*self.ends(None)):
            raise ValueError(f"The limits must have lower < upper, but they are {lower} and {upper}.")
        self.logcdf, self.logsf = tails_of(model, logcdf, logsf)
        self.discrete = isinstance(model.support, Counts | Finite)

    def _checked(self, limit: Limit, default: float) -> Limit:
        if isinstance(limit, str):
            if self.y is None:
                raise ValueError(f"To read the column {limit!r}, the model needs a named response.")
            return limit
        if limit is not None and np.ndim(limit):
            raise TypeError("A limit is a number or a column name. Put an array of limits in the data.")
        if limit is None or is_traced(limit):
            return limit
        return None if limit == default else float(limit)

    @property
    def by_row(self) -> bool:
        return isinstance(self.lower, str) or isinstance(self.upper, str)

    def ends(self, row: Row) -> tuple[Any, ...]:
        return tuple(d if v is None else _value(v, row) for v, d in [(self.lower, -np.inf), (self.upper, np.inf)])

    def at(self, function: RowFunction, limit: Limit, theta: Params, row: Row) -> Array:
        return function(theta, with_cell(row, self.y, jnp.asarray(_value(limit, row), float)))

    def tails(self, limit: Limit, theta: Params, row: Row) -> tuple[Array, Array]:
        if isinstance(self.model.support, Counts) and isinstance(limit, float) and limit == 0:
            # Plain arithmetic, which keeps the commonest case for counts on the fast path.
            zero = self.at(self.model.logpdf, limit, theta, row)
            return zero, log1mexp(zero)
        return self.at(self.logcdf, limit, theta, row), self.at(self.logsf, limit, theta, row)

    def rule(self, limit: Limit, holds: Callable[[Any, Any], Any], wording: str) -> list[Rule]:
        if isinstance(limit, str):
            return [Rule((self.y, limit), holds, f"be {wording} column {limit!r}")]
        if limit is None:
            return []
        shown = "its limit" if is_traced(limit) else f"{limit:g}"
        return [Rule((self.y,), lambda y: holds(y, limit), f"be {wording} {shown}")]

    def support(self, *, atoms: bool) -> Any:
        """The model's support, cut to the limits. Counts stay counts, with no mass outside."""
        own = self.model.support
        if own is None or self.discrete:
            return own

        def cut(theta: Params, row: Row = None) -> Any:
            whole = (own(theta) if self.y is None else own(theta, row)) if callable(own) else own
            if not isinstance(whole, Interval):
                raise TypeError("Only a support that is an interval, or fixed and discrete, can be cut to limits.")
            lower, upper = self.ends(row)
            xp = jnp if is_traced((whole, lower, upper)) else np
            part = Interval(xp.maximum(whole.lower, lower), xp.minimum(whole.upper, upper))
            points = [_value(limit, row) for limit in (self.lower, self.upper) if limit is not None]
            return WithAtoms(part, finite(points)) if atoms else part

        return cut if callable(own) or self.by_row else cut(None)

    def draw(self, key: Array, theta: Params, row: Row) -> Array:
        if self.model.sample is not None:
            return self.model.sample(key, theta, *[row] * (self.y is not None))
        one_row = jax.tree.map(lambda value: jnp.asarray(value)[None], row)
        return self.model.simulate(key, theta, one_row)[self.y][0]

    def derive(self, change: str, logpdf: RowFunction, rules: list[Rule], **options: Any) -> ReadyModel:
        model = self.model
        inherited = {
            "constraints": model.constraints,
            "response": self.y,
            "intercept": getattr(model, "intercept", True),
        }
        rules = [*getattr(model, "rules", ()), *rules]
        name = f"{getattr(model, 'name', 'Model')}, {change}"
        return ReadyModel(name, logpdf, getattr(model, "start", None), rules, **inherited | options)


def _clipped(base: _Base) -> ReadyModel:
    def logpdf(theta: Params, row: Row) -> Array:
        y, (lower, upper) = cell(row, base.y), base.ends(row)
        value = base.model.logpdf(theta, row)
        if base.upper is not None:
            above = base.tails(base.upper, theta, row)[1]
            if base.discrete:
                above = jnp.logaddexp(above, base.at(base.model.logpdf, base.upper, theta, row))
            value = jnp.where(y == upper, above, value)
        return value if base.lower is None else jnp.where(y == lower, base.tails(base.lower, theta, row)[0], value)

    def sample(key: Array, theta: Params, row: Row = None) -> Array:
        return jnp.clip(base.draw(key, theta, row), *base.ends(row))

    rules = base.rule(base.lower, lambda y, limit: y >= limit, "at least")
    rules += base.rule(base.upper, lambda y, limit: y <= limit, "at most")
    return base.derive("censored", logpdf, rules, support=base.support(atoms=True), sample=base.model.sample and sample)


def _with_events(base: _Base, event: Any, rule: Any) -> ReadyModel:
    def logpdf(theta: Params, row: Row) -> Array:
        return jnp.where(row[event] == 1, base.model.logpdf(theta, row), base.logsf(theta, row))

    def sample(key: Array, theta: Params, row: Row) -> tuple[Array, Array]:
        if rule is None:
            raise ValueError("To simulate censored times, state how they are censored: pass `rule` to `censored`.")
        own, other = jax.random.split(key)
        time, limit = base.draw(own, theta, row), rule(other, row) if callable(rule) else _value(rule, row)
        return jnp.minimum(time, limit), (time <= limit).astype(float)

    return base.derive("censored", logpdf, [one_of(event, (0, 1))], response=(base.y, event), sample=sample)


def censored(
    model: Model,
    *,
    lower: Limit = None,
    upper: Limit = None,
    event: ColumnName | None = None,
    rule: float | str | Callable[[Array, Any], Any] | None = None,
    logcdf: RowFunction | None = None,
    logsf: RowFunction | None = None,
) -> ReadyModel:
    """`model` for a response that is not always seen. Give limits, or `event`.

    With `lower` or `upper`, a value beyond a limit is recorded as that limit, and such a row has the probability of the
    whole tail.

    With `event`, the name of a column that is 1 where the response was seen and 0 where it is only known to be larger,
    a row has the log-likelihood event·log f(y) + (1 − event)·log P(Y > y).

    Kalbfleisch and Prentice (2002), *The statistical analysis of failure time data*, chapter 3.

    Args:
        model: A model with one response.
        lower: The lower limit: a number or a column name.
        upper: The upper limit: a number or a column name.
        event: The column of events, in place of limits.
        rule: The censoring time, which is needed to simulate with `event`: a number, a column name, or
            `rule(key, row)`, which draws one.
        logcdf: `logcdf(theta, row)` gives log P(Y ≤ y) at the row's response.
        logsf: `logsf(theta, row)` gives log P(Y > y). Ready models have both functions. For others either will do, and
            without both the density is integrated over its support.

    Returns:
        A model with the same parameters.

    Examples:
        >>> import asympt as ap
        >>> model = ap.models.censored(ap.models.weibull("time"), event="died")
        >>> data = {"time": [1.0, 2.0, 3.0], "died": [1, 1, 0]}
        >>> fit = ap.fit(model, data, model.start, fixed={"shape": 1.0})
        >>> round(float(fit.params["scale"]), 3)  # total time over events
        3.0
    """
    base = _Base(model, lower, upper, logcdf, logsf)
    if (event is None) == (base.lower is None and base.upper is None) or (event is None and rule is not None):
        raise ValueError("`censored` needs either limits (`lower`, `upper`) or an `event` column with its `rule`.")
    if event is not None and base.y is None:
        raise ValueError(f"To read the column {event!r}, the model needs a named response.")
    return _clipped(base) if event is None else _with_events(base, event, rule)


def truncated(
    model: Model,
    *,
    lower: Limit = None,
    upper: Limit = None,
    logcdf: RowFunction | None = None,
    logsf: RowFunction | None = None,
) -> ReadyModel:
    """`model` given that lower < y ≤ upper, since other rows never reach the data: f(y)/P(lower < Y ≤ upper).

    For counts, `lower=0` leaves out the zeros; a continuous response may equal `lower`.

    Args:
        model: A model with one response.
        lower: The lower limit: a number or a column name, such as a time of entry.
        upper: The upper limit: a number or a column name.
        logcdf: `logcdf(theta, row)`, as for `censored`.
        logsf: `logsf(theta, row)`, as for `censored`.

    Returns:
        A model with the same parameters.

    Examples:
        >>> import asympt as ap
        >>> model = ap.models.truncated(ap.models.weibull(), lower=1.0)
        >>> fit = ap.fit(model, [2.0, 3.0, 4.0], model.start, fixed={"shape": 1.0})
        >>> round(float(fit.params["scale"]), 3)  # the mean excess over 1
        2.0
    """
    base = _Base(model, lower, upper, logcdf, logsf)
    if base.lower is None and base.upper is None:
        raise ValueError("`truncated` needs a finite `lower` or `upper` limit.")

    def log_mass(theta: Params, row: Row, lower: Limit = base.lower, upper: Limit = base.upper) -> Array:
        if lower is None or upper is None:
            return base.tails(upper, theta, row)[0] if lower is None else base.tails(lower, theta, row)[1]
        (cdf_lower, sf_lower), (cdf_upper, sf_upper) = (base.tails(limit, theta, row) for limit in (lower, upper))
        return log_between(cdf_lower, cdf_upper, sf_lower, sf_upper)

    def inside(row: Row) -> Array:
        return jnp.clip(cell(row, base.y), *base.ends(row))

    rules = base.rule(
        base.lower, *((lambda y, c: y > c, "above") if base.discrete else (lambda y, c: y >= c, "at least"))
    )
    return base.derive(
        "truncated",
        lambda theta, row: model.logpdf(theta, row) - log_mass(theta, row),
        rules + base.rule(base.upper, lambda y, limit: y <= limit, "at most"),
        logcdf=lambda theta, row: log_mass(theta, row, upper=inside(row)) - log_mass(theta, row),
        logsf=lambda theta, row: log_mass(theta, row, lower=inside(row)) - log_mass(theta, row),
        support=base.support(atoms=False),
    )


def tobit(y: ColumnName = "y", x: ColumnName = "x", *, lower: Limit = 0.0, upper: Limit = None) -> ReadyModel:
    """N(xᵀ`beta`, `sigma`²), recorded as the limit wherever it lies beyond one.

    Tobin (1958), *Estimation of relationships for limited dependent variables*.

    Args:
        y: The column of the response.
        x: The column of covariates, a vector in each row. It has an intercept only if you give it one.
        lower: The lower limit: a number, a column name, or None.
        upper: The upper limit, likewise.

    Returns:
        A model with the parameters `beta` and `sigma`.

    Examples:
        >>> import asympt as ap
        >>> model = ap.models.tobit(lower=0.0, upper=4.0)
        >>> data = {"y": [0.0, 1.0, 3.0, 4.0], "x": [1, 1, 1, 1]}
        >>> fit = ap.fit(model, data, model.start)
        >>> [round(float(b), 3) for b in fit.params["beta"]]
        [2.0]
    """
    return censored(linear(y, x), lower=lower, upper=upper)
