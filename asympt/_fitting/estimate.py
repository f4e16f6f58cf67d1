"""Estimates with Wald errors."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._compiling.closure import Closure
from .._compiling.record import Record
from .._compiling.staging import is_traced, staged
from .._derivatives.parameter_function import as_transform
from .._functions.tails import critical_value, two_sided_tail
from .._inputs.layout import Layout, ravel
from .._reporting.report import Report
from .._solving.status import Status, estimate_is_valid, first_status

if TYPE_CHECKING:
    import pandas as pd


class WaldEstimate(Record):
    """What a fit, a function of a fit and a user's own estimate have in common.

    After `vmap`, every array has the batch's axes in front.
    """

    layout: eqx.AbstractVar[Layout]
    flat: eqx.AbstractVar[Array]
    flat_se: eqx.AbstractVar[Array]
    cov: eqx.AbstractVar[Array]
    df: eqx.AbstractVar[Array | None]
    code: eqx.AbstractVar[Array]

    @property
    def params(self) -> Any:
        return self.layout.unravel(self.flat)

    @property
    def se(self) -> Any:
        return self.layout.unravel(self.flat_se)

    @property
    def ok(self) -> Array:
        return jnp.asarray(estimate_is_valid(self.code))

    @property
    def se_ok(self) -> Array:
        return self.code == Status.OK.value

    @property
    def names(self) -> list[str]:
        return list(self.layout.names)

    @property
    def labels(self) -> tuple[str, ...]:
        """The names as a summary shows them."""
        return self.layout.names

    @property
    def status(self) -> Any:
        """A `Status`, which has a `message`; an array of its values if traced or batched."""
        return self.code if is_traced(self.code) or self.code.ndim else Status(int(self.code))

    def confint(self, level: float = 0.95) -> Array:
        """Wald intervals, (d, 2): normal, or t where the covariance has degrees of freedom."""
        xp: Any = jnp if is_traced((self.flat, self.flat_se, self.df, level)) else np
        half = xp.asarray(critical_value(level, self.df))[..., None] * xp.asarray(self.flat_se)
        return jnp.asarray(xp.stack([xp.asarray(self.flat) - half, xp.asarray(self.flat) + half], -1))

    def transform(self, g: Callable[[Any], Any]) -> "Estimate":
        """The delta method: g(θ̂), with covariance G·cov·Gᵀ for the Jacobian G of g at θ̂."""
        return _delta_method(as_transform(g, self.layout), self.flat, self.cov, self.df, self.code)

    def _columns(self, level: float) -> dict[str, np.ndarray]:
        if is_traced(self.flat) or self.flat.ndim > 1:
            raise TypeError("A table needs one concrete fit; this one is traced or batched.")
        estimate, se = np.asarray(self.flat), np.asarray(self.flat_se)
        statistic = estimate / np.where(se > 0, se, np.nan)
        lower, upper = np.asarray(self.confint(level)).T
        pvalue = np.asarray(two_sided_tail(statistic, self.df))
        return {
            "estimate": estimate,
            "se": se,
            "statistic": statistic,
            "pvalue": pvalue,
            "lower": lower,
            "upper": upper,
        }

    def to_frame(self, level: float = 0.95) -> "pd.DataFrame":
        """A row for each parameter, with columns estimate, se, statistic, pvalue, lower and upper."""
        import pandas as pd

        return pd.DataFrame(self._columns(level), index=pd.Index(self.labels, name="parameter"))

    def _report(self, level: float, title: list[str], notes: list[str], **extra: Any) -> Report:
        columns, tail = self._columns(level), 50 * (1 - level)
        shown: dict[str, Any] = {"": self.labels, "estimate": columns["estimate"], "se": columns["se"], **extra}
        shown["z" if self.df is None else "t"] = [f"{value:.2f}" for value in columns["statistic"]]
        shown["p"] = [f"{value:.3g}" for value in columns["pvalue"]]
        shown |= {f"{tail:g}%": columns["lower"], f"{100 - tail:g}%": columns["upper"]}
        reference = "normal" if self.df is None else f"t({float(self.df):g})"
        notes = [*notes, f"Tests and intervals use se and the {reference} distribution."]
        return Report(title, list(shown), list(zip(*shown.values(), strict=True)), notes)

    def summary(self, level: float = 0.95) -> Report:
        """A table of estimates, errors and intervals, as text that also shows as HTML."""
        return self._report(level, [], [] if self.status == Status.OK else [self.status.message])

    def __repr__(self) -> str:
        if is_traced(self.flat) or np.ndim(self.flat) != 1:
            return f"{type(self).__name__}(names={self.names}, shape={np.shape(self.flat)})"
        return str(self.summary())

    def _repr_html_(self) -> str | None:
        return self.summary().to_html() if np.ndim(self.flat) == 1 else None


class Estimate(WaldEstimate):
    """An estimate from any method, in the form that `simulate` summarises with errors and coverage.

    `params` is a pytree of numbers. Give either `se`, shaped like it, or the flat covariance `cov`. With
    `df`, intervals use t. Pass `ok=False`, or a `status`, to report a failure.
    """

    layout: Layout = eqx.field(static=True)
    flat: Array
    flat_se: Array
    cov: Array
    df: Array | None
    code: Array

    def __init__(
        self, params: Any, se: Any = None, ok: Any = True, *, cov: Any = None, df: Any = None, status: Any = Status.OK
    ) -> None:
        flat, self.layout = ravel(params, "params")
        size = self.layout.size
        if se is not None and cov is not None:
            raise ValueError("Give `se` or `cov`, not both.")
        if cov is None:
            errors = jnp.full(size, np.nan) if se is None else jnp.asarray(ravel(se, "se")[0])
            if errors.shape != (size,):
                raise ValueError(f"`se` has {len(errors)} numbers, but `params` has {size}.")
            # Errors alone say nothing about correlations.
            cov = jnp.where(np.eye(size, dtype=bool), (errors * jnp.abs(errors))[:, None], np.nan)
        cov = jnp.atleast_2d(jnp.asarray(cov, float))
        if cov.shape != (size, size):
            raise ValueError(f"`cov` has shape {cov.shape}, but `params` has {size} numbers.")
        variances, status = jnp.diag(cov), jnp.asarray(status, jnp.int32)
        self.code = first_status(
            (~estimate_is_valid(status), status),
            (~(jnp.all(jnp.asarray(ok)) & jnp.all(jnp.isfinite(flat))), Status.FAILED),
            (status != Status.OK.value, status),
            (~jnp.all(jnp.isfinite(variances) & (variances >= 0)), Status.BAD_VARIANCE),
        )
        self.flat, self.df = jnp.asarray(flat), None if df is None else jnp.asarray(df, float)
        self.cov, self.flat_se = valid_errors(cov, self.code)


def valid_errors(cov: Array, status: Array) -> tuple[Array, Array]:
    """The covariance and standard errors, or NaN if the status says that they are not valid."""
    cov = jnp.where(status == Status.OK.value, cov, np.nan)
    variances = jnp.diag(cov)
    # The guard keeps the derivative of a fixed parameter's zero error from being NaN.
    return cov, jnp.where(variances == 0, 0.0, jnp.sqrt(jnp.where(variances == 0, 1.0, variances)))


@staged
def _delta_method(g: Closure, *estimate: Any) -> Estimate:
    def flat_g(theta: Array) -> tuple[Array, Any]:
        flat, layout = ravel(g(theta), "g(theta)")
        return jnp.asarray(flat), layout.unravel(jnp.asarray(flat))

    def of_one(theta: Array, cov: Array, df: Array | None, code: Array) -> Estimate:
        if theta.ndim > 1:
            return jax.vmap(of_one)(theta, cov, df, code)
        differentiate = jax.jacfwd if len(theta) <= 64 else jax.jacrev
        jacobian, value = differentiate(flat_g, has_aux=True)(theta)
        # Where g is flat at θ̂, the first-order variance is zero although the estimate varies.
        status = first_status((code != Status.OK.value, code), (jnp.all(jacobian == 0), Status.NOT_REGULAR))
        return Estimate(value, cov=jacobian @ cov @ jacobian.T, df=df, status=status)

    return of_one(*estimate)
