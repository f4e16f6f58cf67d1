"""What every form of the posterior starts from, and the frequentist fit that it is compared with."""

from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._compiling.partly_traced import PartlyTraced
from .._compiling.record import Record
from .._compiling.staging import is_eager, staged
from .._covariance.choice import CovChoice
from .._derivatives.parameter_function import of_parameters
from .._fitting.estimate import Estimate
from .._fitting.fit import fit
from .._fitting.inputs import FitInputs, read_inputs
from .._fitting.parameter_density import ParameterDensity
from .._fitting.result import Fit
from .._fitting.weights import Sampling, Weights
from .._inputs.aliases import DataLike, Params
from .._inputs.layout import Layout
from .._solving.problems import Problem
from .._solving.status import Status, first_status

Prior = Callable[[Any], Any] | None


def _flat(theta: Params) -> float:
    return 0.0


@staged
def _start_values(density: ParameterDensity) -> tuple[Array, Array]:
    theta = density.chart.natural(density.start)
    return density.terms(theta)[0], density.log(theta)


def prepare_posterior(
    model: Problem, data: DataLike, init: Params, prior: Prior, weights: Weights | None, fixed: Mapping[str, Any] | None
) -> tuple[FitInputs, ParameterDensity]:
    if isinstance(model, Problem) and not model.is_likelihood:
        raise TypeError(f"A posterior needs an ap.Model or ap.Joint, not a {model.role}.")
    if isinstance(weights, Sampling):
        raise ValueError("Sampling weights do not give a likelihood, and so no posterior.")
    inputs = read_inputs(model, data, init, weights, fixed)
    task = inputs.task
    free = tuple(range(task.chart.size) if task.free is None else np.flatnonzero(task.free).tolist())
    if not free:
        raise ValueError("`fixed` leaves no parameter to have a posterior.")
    log_prior = of_parameters(_flat if prior is None else prior, task.objective.program.layout, "prior")
    density = ParameterDensity(task.chart, free, task.start, log_prior, task.objective)
    if is_eager():
        of_prior, total = map(float, _start_values(density))
        if not np.isfinite(of_prior):
            raise ValueError(f"The log prior is {of_prior} at `init`. Start where the prior is positive and finite.")
        if not np.isfinite(total):
            raise ValueError(inputs.explain_bad_start())
    return inputs, density


@staged
def _recentred(flat: Array, code: Array, cov: Array, df: Array | None, other: Array, layout: Layout) -> Estimate:
    return Estimate(layout.unravel(flat), cov=cov, df=df, status=first_status((code != 0, code), (True, other)))


class FromLikelihood(Record):
    """A summary of a posterior that can go back to the likelihood behind it."""

    layout: eqx.AbstractVar[Layout]
    kept: eqx.AbstractVar[PartlyTraced[tuple[FitInputs, ParameterDensity]]]
    flat: eqx.AbstractVar[Array]
    code: eqx.AbstractVar[Array]

    @property
    def density(self) -> ParameterDensity:
        return self.kept.value[1]

    @property
    def labels(self) -> tuple[str, ...]:
        return self.kept.value[0].labels

    def normal_limit(self, cov: CovChoice = None) -> Fit:
        """The maximum-likelihood fit. By the Bernstein–von Mises theorem the posterior tends to N(`params`, `cov`).

        van der Vaart (1998), *Asymptotic Statistics*, chapter 10.
        """
        if self.flat.ndim > 1:
            return jax.vmap(lambda one: one.normal_limit(cov))(self)
        inputs, density = self.kept.value
        given = density.chart.natural(jnp.asarray(density.start))
        held = {
            p for c in range(density.chart.size) if c not in density.free for p in density.chart.natural_positions(c)
        }
        fixed = {self.layout.names[p]: given[p] for p in sorted(held)}
        start = self.layout.unravel(jnp.where(self.code == Status.OK.value, self.flat, given))
        return fit(inputs.problem, inputs.data, start, cov=cov, weights=inputs.weights, fixed=fixed or None)

    def sandwich(self, cov: CovChoice = "sandwich") -> Estimate:
        """The normal law at `params` with the MLE's robust covariance, whose intervals cover if the model is wrong.

        `cov` may also be an `ap.Cluster` or `ap.HAC`. Müller (2013), *Risk of Bayesian inference in
        misspecified models, and the sandwich covariance matrix*.
        """
        if self.flat.ndim > 1:
            return jax.vmap(lambda one: one.sandwich(cov))(self)
        robust = self.normal_limit(cov)
        return _recentred(self.flat, self.code, robust.cov, robust.df, robust.code, self.layout)
