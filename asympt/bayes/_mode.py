"""The posterior mode, and Laplace's approximation around it."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._compiling.partly_traced import PartlyTraced
from .._compiling.staging import is_eager, staged
from .._fitting.estimate import WaldEstimate, valid_errors
from .._fitting.inputs import FitInputs
from .._fitting.parameter_density import ParameterDensity, mode
from .._fitting.weights import Frequency
from .._inputs.aliases import DataLike, Params
from .._inputs.layout import Layout
from .._numerics.linalg import sandwich
from .._reporting.report import Report
from .._solving.problems import Problem
from .._solving.status import FitWarning, Status
from ._setup import FromLikelihood, Prior, prepare_posterior


class Laplace(FromLikelihood, WaldEstimate):
    """The normal law at the posterior mode.

    Attributes:
        params: The mode.
        cov: The inverse curvature there.
        log_evidence: Laplace's approximation to log ∫likelihood·prior.
    """

    layout: Layout = eqx.field(static=True)
    kept: PartlyTraced[tuple[FitInputs, ParameterDensity]]
    flat: Array
    flat_se: Array
    cov: Array
    code: Array
    log_evidence: Array

    df = property(lambda self: None)

    @property
    def bic(self) -> Array:
        """−2·loglik + k·log n at the MLE. −½ of it is the log evidence, up to terms that stay bounded."""
        return self.normal_limit().bic

    def summary(self, level: float = 0.95) -> Report:
        self._columns(level)
        with warnings.catch_warnings(action="ignore", category=FitWarning):
            bic = float(self.bic)
        title = [f"Posterior mode; Laplace log evidence = {float(self.log_evidence):.8g}; -BIC/2 = {-bic / 2:.8g}"]
        verdict = [] if self.se_ok else [f"{self.status.name}: {self.status.message}"]
        return self._report(level, [*title, *verdict], ["se: curvature of the log posterior."])


@staged
def _approximate(density: ParameterDensity) -> tuple[Array, ...]:
    peak, chart, free = mode(density), density.chart, np.array(density.free)
    theta = chart.natural(peak.point)
    cov, se = valid_errors(sandwich(chart.jacobian(peak.point), peak.inverse_bread), peak.status)
    volume = len(free) * math.log(2 * math.pi) + jnp.linalg.slogdet(peak.inverse_bread[np.ix_(free, free)])[1]
    evidence = peak.value + density.log_stretch(peak.point) + volume / 2
    return theta, se, cov, peak.status, jnp.where(peak.status == Status.OK.value, evidence, np.nan)


def laplace(
    model: Problem,
    data: DataLike,
    init: Params,
    prior: Prior = None,
    *,
    weights: Frequency | None = None,
    fixed: Mapping[str, Any] | None = None,
) -> Laplace:
    """The mode θ̃ of likelihood times prior, on the natural scale, and the normal law that matches it there.

    With H minus the Hessian of their log product h, the covariance is H⁻¹ and the log evidence h(θ̃) + (d/2)·log 2π −
    ½·log det H. Tierney and Kadane (1986), *Accurate approximations for posterior moments and marginal densities*.

    Args:
        model: An `ap.Model` or an `ap.Joint`.
        data: The rows, as for `ap.fit`.
        init: Where the search for the peak starts, as for `ap.fit`.
        prior: A log-density of the parameters, which may be improper. None is flat.
        weights: A `Frequency`.
        fixed: Values at which to hold named parameters.

    Returns:
        A `Laplace`.

    Examples:
        >>> import asympt as ap
        >>> normal = ap.Model(lambda mu, y: -0.5 * (y - mu) ** 2)
        >>> found = ap.bayes.laplace(normal, [1.0, 2.0, 9.0], 0.0, lambda mu: -0.5 * mu**2)
        >>> print(f"{found.params:.2f} {found.se:.2f}")
        3.00 0.50
    """
    inputs, density = prepare_posterior(model, data, init, prior, weights, fixed)
    layout = inputs.task.objective.program.layout
    result = Laplace(layout, PartlyTraced((inputs, density)), *_approximate(density))  # type: ignore[arg-type]
    if is_eager() and result.status != Status.OK:
        warnings.warn(f"Posterior mode: {result.status.message} ap.bayes.posterior needs no mode.", FitWarning, 2)
    return result
