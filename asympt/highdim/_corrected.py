"""Estimates, intervals and likelihood-ratio tests of a logistic fit, corrected for p/n."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaincc

from .._compiling.staging import is_eager, is_traced, staged
from .._fitting.estimate import Estimate, WaldEstimate
from .._fitting.fit import fit as refit
from .._fitting.result import Fit
from .._inputs.layout import Layout
from .._reporting.report import Report
from .._solving.objective import Objective
from .._solving.prepare import require_unchanged
from .._solving.status import Status, first_status
from ._logistic import LogisticLimit, limit_from_logits, logistic_limit


class ScaledTest(NamedTuple):
    """A likelihood-ratio test that is corrected for p/n.

    Attributes:
        statistic: Twice the log-likelihood ratio over κσ²/λ.
        df: The degrees of freedom of the χ² law to which it is referred.
        pvalue: The p-value.
        ok: Whether both fits are valid.
    """

    statistic: Array
    df: int
    pvalue: Array
    ok: Array


class _Design(NamedTuple):
    """What the correction needs of the data. `constant` is the value of the intercept's column, and 0 elsewhere."""

    is_logistic: Array
    constant: Array
    means: Array
    kappa: Array
    centre: Array
    spread: Array


@staged
def _read_design(objective: Objective, theta: Array, inverse_bread: Array, y: Array) -> _Design:
    n = len(y)
    # A row's score is ±x·(1 − its likelihood). Near 0 that factor is far from rounding error, and at 0 itself
    # many ways to write the likelihood have a wrong derivative.
    near_zero = 0.01 * theta
    signed = objective.scores(near_zero)[:n] / -jnp.expm1(objective.terms(near_zero)[:n, None])
    margins = signed @ theta
    is_logistic = jnp.all(jnp.abs(objective.terms(theta)[:n] - jax.nn.log_sigmoid(margins)) < 1e-7)
    sign = jnp.where(y == y.max(), 1.0, -1.0)
    x = signed * sign[:, None]
    means = x.mean(0)
    constant = jnp.where(jnp.all(jnp.abs(x - means[None, :]) <= 1e-9 * jnp.abs(means)[None, :], 0), means, 0.0)
    missed, reach = jax.nn.sigmoid(-margins), jnp.sum((x @ inverse_bread) * x, 1)
    left_out = sign * (margins - reach * missed / (1 - reach * missed * (1 - missed)))
    has_intercept = jnp.any(constant != 0)
    centre = jnp.where(has_intercept, left_out.mean(), 0.0)
    spread = jnp.sqrt(jnp.mean((left_out - centre) ** 2))
    return _Design(is_logistic, constant, means, (len(theta) - has_intercept.astype(float)) / n, centre, spread)


def _estimated_limit(*numbers: Any) -> np.ndarray:
    # A callback that runs a JAX operation can deadlock, so the arguments leave JAX first.
    kappa, centre, spread = (np.asarray(number).item() for number in numbers)
    usable = np.isfinite([centre, spread]).all() and 0 < kappa < 0.5
    limit = limit_from_logits(kappa, centre, spread) if usable else None
    return np.full(len(LogisticLimit._fields), np.nan) if limit is None else np.array(limit)


@staged
def _rescale(theta: Array, cov: Array, code: Array, design: _Design, values: Array) -> Estimate:
    limit, is_intercept = LogisticLimit(*values), design.constant != 0
    # The logit at the covariates' mean has a limit of its own, which the intercept absorbs.
    gap = limit.intercept - design.means @ theta / limit.alpha
    estimate = theta / limit.alpha + jnp.where(is_intercept, gap / jnp.where(is_intercept, design.constant, 1.0), 0.0)
    status = first_status((code != Status.OK.value, code), (~design.is_logistic, Status.INVALID_DATA))
    return Estimate(estimate, cov=cov * limit.lr_scale / limit.alpha**2, status=status)


class CorrectedFit(WaldEstimate):
    """A logistic fit with the inflation taken out.

    Attributes:
        params: The corrected coefficients.
        se: Their standard errors.
        cov: Their covariance.
        limit: The constants, as a `LogisticLimit`. `limit.gamma` is the signal.
        fit: The fit before correction.
    """

    layout: Layout = eqx.field(static=True)
    estimate: Estimate
    limit: LogisticLimit
    fit: Fit

    flat = property(lambda self: self.estimate.flat)
    flat_se = property(lambda self: self.estimate.flat_se)
    cov = property(lambda self: self.estimate.cov)
    df = property(lambda self: None)
    code = property(lambda self: self.estimate.code)

    @property
    def labels(self) -> tuple[str, ...]:
        return self.fit.labels

    def lr_test(self, null: Mapping[str, Any]) -> ScaledTest:
        """The likelihood-ratio test that a few slopes are zero.

        Args:
            null: A dict that sets named slopes to 0, such as `{"beta[3]": 0}`.

        Returns:
            A result with `statistic`, `df`, `pvalue` and `ok`.
        """
        if not isinstance(null, Mapping) or not null:
            raise TypeError(f"`null` must be a dict that sets named coefficients to 0, not {null!r}.")
        positions, values = self.layout.select(null, "null", self.labels)
        if is_traced(values) or np.any(values != 0):
            raise ValueError("The corrected likelihood-ratio test holds only for coefficients that are 0 under `null`.")
        inputs = self.fit.inputs
        require_unchanged(inputs.task.objective.program, inputs.task.objective.captured, "The test")
        restricted = refit(inputs.problem, inputs.data, self.fit.params, fixed=null)
        ok = self.se_ok & restricted.ok
        return ScaledTest(*_refer(self.fit.loglik, restricted.loglik, self.limit.lr_scale, len(positions), ok), ok)

    def summary(self, level: float = 0.95) -> Report:
        self._columns(level)
        limit = LogisticLimit(*map(float, self.limit))
        title = [
            f"Logistic regression corrected for p/n = {limit.kappa:.3g}; signal strength gamma = {limit.gamma:.4g}",
            f"alpha = {limit.alpha:.4g}; sigma = {limit.sigma:.4g}; lambda = {limit.lam:.4g}",
        ]
        notes = [
            f"estimate: the MLE over alpha. se: the classical one times {limit.lr_scale**0.5 / limit.alpha:.4g}.",
            "It assumes a true logistic model and independent rows of about Gaussian covariates.",
        ]
        verdict = [] if self.se_ok else [f"{self.status.name}: {self.status.message}"]
        return self._report(level, [*title, *verdict], notes, MLE=np.asarray(self.fit.flat))


@staged
def _refer(full: Array, restricted: Array, scale: Array, df: int, ok: Array) -> tuple[Array, Any, Array]:
    statistic = jnp.where(ok, jnp.maximum(2 * (full - restricted), 0.0) / scale, np.nan)
    return statistic, df, gammaincc(df / 2, statistic / 2)


def _response(fit: Fit) -> Any:
    inputs = fit.inputs
    table, named = inputs.table, getattr(inputs.problem, "response", None)
    read = [table.columns[position] for position, _ in inputs.task.objective.program.trace.reads]
    columns = [c for c in read if len(c.shape) == 1] if named is None else [table.column(named)]
    if len(columns) != 1:
        raise ValueError("It is unclear which column is the outcome. Name it, as in ap.Model(logpdf, response='y').")
    return columns[0].read()


def corrected_logistic(fit: Fit, *, gamma: float | None = None) -> CorrectedFit:
    """Corrects a fit of any log-density that is a logistic regression, for p/n not small.

    Slopes are divided by α, and the inverse observed information is multiplied by κσ²/(λα²). The signal strength γ is
    the one under which the leave-one-out logits would vary as they do: Yadlowsky, Yun, McLean and D'Amour (2021),
    *SLOE: a faster method for statistical inference in high-dimensional logistic regression*.

    Args:
        fit: The result of `ap.fit`, without weights, fixed parameters or a robust covariance.
        gamma: The signal strength, if it is known and there is no intercept.

    Returns:
        A `CorrectedFit`.

    Examples:
        >>> import numpy as np, asympt as ap
        >>> rng = np.random.default_rng(0)
        >>> data = {"x": rng.normal(size=(100, 10)), "y": rng.random(100) < 0.5}
        >>> fit = ap.fit(ap.models.logistic(), data, {"beta": np.zeros(10)})
        >>> bool(ap.highdim.corrected_logistic(fit).limit.alpha > 1)
        True
    """
    if not isinstance(fit, Fit):
        raise TypeError(f"`fit` must be the result of ap.fit, not {type(fit).__name__}.")
    if fit.flat.ndim > 1:
        return jax.vmap(lambda one: corrected_logistic(one, gamma=gamma))(fit)
    inputs = fit.inputs
    if not inputs.problem.is_likelihood or inputs.problem.whole_sample:
        raise ValueError(f"The correction needs a logistic ap.Model, not a {inputs.problem.role}.")
    if inputs.weights is not None or inputs.task.free is not None or fit.covariance.robust:
        raise ValueError("The correction does not cover weights, fixed parameters or robust covariances.")
    inverse = fit.solution.inverse_bread
    design = _read_design(inputs.task.objective, fit.flat, inverse, _response(fit))
    eager = is_eager()
    if eager and fit.se_ok and not design.is_logistic:
        raise ValueError(
            "The log-density is not that of a logistic regression: a 0/1 outcome whose logit is linear in the "
            "parameters, with no offset or penalty."
        )
    if gamma is not None:
        if eager and np.any(design.constant != 0):
            raise ValueError("With an intercept the limit depends on its true value too. Leave `gamma` out.")
        known = np.array(logistic_limit(fit.layout.size / inputs.table.n, gamma))
        values: Any = known if eager else jnp.where(jnp.any(design.constant != 0), np.nan, known)
    elif eager:
        values = _estimated_limit(*design[-3:])
        if fit.se_ok and np.isnan(values).any():
            raise ValueError(
                f"The correction cannot be computed at p/n = {float(design.kappa):.3g}. It needs at least one slope, "
                "p/n below 1/2, and data that are not on the verge of separation."
            )
    else:
        shape = jax.ShapeDtypeStruct((len(LogisticLimit._fields),), float)
        values = jax.pure_callback(_estimated_limit, shape, *design[-3:], vmap_method="sequential")
    estimate = _rescale(fit.flat, inverse, fit.code, design, values)
    return CorrectedFit(fit.layout, estimate, LogisticLimit(*values), fit)  # type: ignore[arg-type, call-arg]
