"""The bias of order 1/n of the maximum-likelihood estimate, and its correction."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._compiling.closure import Closure, close
from .._compiling.staging import is_eager, staged
from .._derivatives.mistakes import must_trace
from .._fitting.estimate import Estimate
from .._fitting.method import Newton
from .._fitting.result import Fit
from .._inputs.aliases import Params, Row
from .._inputs.arguments import number_between
from .._inputs.layout import ravel
from .._laws.aliases import Covariates
from .._laws.base import Law, Request
from .._laws.density import require_unit_mass
from .._laws.model import Model
from .._numerics.linalg import MAX_INFLATION, diagonal, positive_inverse
from .._risk.grids import Target
from .._solving.prepare import require_unchanged
from .._solving.status import Status, estimate_is_valid, first_status
from ._efficiency import own_law
from ._integrands import AtTheta, Terms


class _Information(AtTheta):
    """The score and its square in the coordinates of the box, where no constraint ties the parameters."""

    def score(self, u: Array, row: Row) -> Array:
        chart = self.terms.program.chart
        return self.terms.score(chart.natural(u), row) @ chart.jacobian(u)

    def __call__(self, row: Row) -> Array:
        score = self.score(self.terms.program.chart.coordinates(self.theta), row)
        return jnp.concatenate([score[None], jnp.outer(score, score)])


class _Skew(_Information):
    """−½·(s·(sᵀVs) + s·tr(V·∂s)) for the score s, whose mean Bartlett's identities make Cox and Snell's sum.

    After it comes tr(V·∂s), whose mean is minus the number of parameters unless the score jumps.
    """

    cov: Array

    def __call__(self, row: Row) -> Array:
        u = self.terms.program.chart.coordinates(self.theta)
        score, hessian = self.score(u, row), jax.jacfwd(self.score)(u, row)
        curvature = jnp.sum(self.cov * hessian)
        return jnp.append(-0.5 * score * (score @ self.cov @ score + curvature), curvature)


@staged
def _bias(law: Law, terms: Terms, theta: Array, g: Closure) -> tuple[Array, Array]:
    """n times the bias of g(θ̂), NaN if it does not exist; and the law's mass."""
    chart, first = terms.program.chart, law.integral(Request(_Information(terms, theta), 1e-10))
    mean, information = first.value[: chart.size], first.value[chart.size :].reshape(chart.size, -1)
    cov, definite = positive_inverse(information)
    second = law.integral(Request(_Skew(terms, theta, cov), 1e-10))
    regular = jnp.all(jnp.abs(mean) <= 1e-5 * jnp.sqrt(diagonal(information)) + 6 * first.error[: chart.size])
    regular &= definite & (jnp.max(diagonal(cov) * diagonal(information)) < MAX_INFLATION)
    regular &= jnp.abs(second.value[-1] + chart.size) <= 1e-5 + 6 * second.error[-1]
    exists = regular & jnp.all(law.accurate(first)) & jnp.all(law.accurate(second))
    u, flat_g = chart.coordinates(theta), lambda u: ravel(g(chart.natural(u)))[0]
    bias = jax.jacfwd(flat_g)(u) @ cov @ second.value[:-1] + 0.5 * jnp.tensordot(jax.hessian(flat_g)(u), cov, 2)
    return jnp.where(exists, bias, np.nan), first.mass


def _first_order(model: Model, theta: Params, target: Target, covariates: Covariates) -> tuple[Array, Closure]:
    law, terms = own_law(model, theta, covariates)
    layout = law.program.layout
    if law.density is None:
        raise ValueError("The bias of order 1/n needs quadrature, so the model must have a `support`.")
    function = lambda flat: layout.unravel(flat) if target is None else target(layout.unravel(flat))
    with must_trace("target"):
        closure = close(function, law.theta)
    bias, mass = _bias(law, terms, law.theta, closure)
    if is_eager():
        require_unit_mass(mass)
        if not np.isfinite(bias).all():
            raise ValueError(
                "The bias of order 1/n needs a smooth log-density with a finite, regular information. This one has "
                "kinks or edges in θ, or its information is singular or infinite at these parameters."
            )
    return bias, closure


def mle_bias(
    model: Model, theta: Params, target: Target = None, *, n: float = 1, covariates: Covariates = None
) -> Params:
    """The bias of the MLE of θ or of `target`(θ) from `n` rows, up to terms in 1/n², in the same shape.

    For θ itself it is I⁻¹·(E[∂s·I⁻¹s] + ½·E[∂²s]:I⁻¹)/n, with the score s and the information I. Cox and Snell (1968),
    *A general definition of residuals*.

    Args:
        model: A smooth model with a `support`.
        theta: The true parameters.
        target: The function of θ that is estimated. The default is θ itself.
        n: The sample size.
        covariates: A regression's covariates, as in `Model.at`.

    Returns:
        The bias, shaped like θ or like the value of `target`.

    Examples:
        >>> import asympt as ap
        >>> from jax.scipy.stats import norm
        >>> normal = ap.Model(lambda mu, y: norm.logpdf(y, mu), support=ap.real)
        >>> round(float(ap.theory.mle_bias(normal, 1.0, lambda mu: mu**2, n=10)), 6)
        0.1
    """
    n = number_between(n, "n", 0, np.inf)
    bias, closure = _first_order(model, theta, target, covariates)
    return ravel(jax.tree.map(lambda shape: np.zeros(shape.shape), closure.shapes))[1].unravel(bias / n)


def bias_corrected(fit: Fit, target: Target = None) -> Estimate:
    """The MLE or its `target`, less the estimated bias of order 1/n, with the fit's covariance. It runs in a study.

    Args:
        fit: The result of `ap.fit` on a `Model`, without `weights` or `fixed`.
        target: The function of θ that is estimated. The default is θ itself.

    Returns:
        An `Estimate`.

    Examples:
        >>> import asympt as ap
        >>> from jax.scipy.stats import norm
        >>> normal = ap.Model(lambda mu, y: norm.logpdf(y, mu), support=ap.real)
        >>> fit = ap.fit(normal, [1.0, 2.0, 3.0, 6.0], 0.0)
        >>> round(float(ap.theory.bias_corrected(fit, lambda mu: mu**2).params), 6)  # 3² − 1/4
        8.75
    """
    inputs = fit.inputs
    if not isinstance(inputs.problem, Model) or not isinstance(fit.method, Newton):
        raise ValueError("The correction is for the result of `ap.fit` on an ap.Model.")
    if inputs.weights is not None or inputs.task.free is not None:
        raise ValueError("The correction is for fits without `weights` or `fixed`.")
    plain = fit if target is None else fit.transform(target)
    if is_eager() and not fit.se_ok:
        raise ValueError(f"The correction needs a regular fit. {fit.message}")
    require_unchanged(inputs.task.objective.program, inputs.task.objective.captured, "A correction of its bias")
    covariates = None if inputs.problem.response is None else inputs.table
    flat = plain.flat - _first_order(inputs.problem, fit.params, target, covariates)[0] / fit.numbers.n
    chart = inputs.task.chart
    outside = ~jnp.all(chart.inside(chart.coordinates(flat))) if target is None else False
    status = first_status(
        (~estimate_is_valid(plain.code), plain.code),
        ((plain.code != Status.OK.value) | ~jnp.all(jnp.isfinite(flat)), Status.FAILED),
        (outside, Status.OUTSIDE_DOMAIN),
    )
    return Estimate(plain.layout.unravel(flat), cov=plain.cov, df=plain.df, status=status)
