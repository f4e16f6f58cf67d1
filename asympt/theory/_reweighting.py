"""Likelihood ratios as weights that carry a study to local alternatives."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from .._fitting.information import objective_at
from .._inputs.aliases import DataLike, Params, Shift
from .._inputs.arguments import number_between, whole_number
from .._inputs.chart import make_chart
from .._inputs.layout import ravel
from .._laws.aliases import Covariates
from .._laws.model import Model
from .._laws.model_law import drawn_at
from .._montecarlo.simulate import simulate
from .._montecarlo.study import Study
from .._solving.problems import Problem
from .._solving.status import FitWarning
from ._lan import IMPOSSIBLE, Draw, log_ratios_at, sample_source, study_rows
from ._local import alternatives, sampling_law, shifts

# Fewer effective replicates than this say little.
_FEW = 100


@dataclass(frozen=True, eq=False)
class Reweighted:
    """A study under θ₀, with weights that carry it to each alternative.

    Attributes:
        study: The study, whose estimator is called "estimate".
        h: The shifts, as rows.
        points: The flat parameters of each alternative.
        weights: (shifts, reps). Each row sums to 1.
        ess: The effective number of replicates, 1/Σw², for each shift.
        mean_ratio: The mean likelihood ratio for each shift. Well below 1, it shows that the study misses part of the
            alternative.
    """

    study: Study
    h: np.ndarray
    points: np.ndarray
    weights: np.ndarray
    ess: np.ndarray
    mean_ratio: np.ndarray

    @property
    def estimates(self) -> np.ndarray:
        return self.study.estimates["estimate"]

    def expect(self, values: ArrayLike | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Means under each alternative. Replicates with NaN, as a failed estimate has, are left out.

        Args:
            values: An array with a row for each replicate, by default the estimates.

        Returns:
            The means and their Monte Carlo errors, each with a row for each shift.
        """
        values = np.asarray(self.estimates if values is None else values, float)
        if values.shape[:1] != self.weights.shape[1:]:
            raise ValueError(f"`values` must have a row for each of {self.weights.shape[1]:,} replicates.")
        columns = values.reshape(len(values), -1)
        usable = ~np.isnan(columns).any(1)
        columns, weights = columns[usable], self.weights[:, usable] / self.weights[:, usable].sum(1, keepdims=True)
        means = weights @ columns
        errors = np.sqrt([w**2 @ (columns - mean) ** 2 for w, mean in zip(weights, means, strict=True)])
        return means.reshape(-1, *values.shape[1:]), errors.reshape(-1, *values.shape[1:])


def reweight(
    estimator: Callable[..., Any],
    model: Problem,
    theta0: Params,
    h: Shift,
    *,
    n: int,
    rate: float = 0.5,
    covariates: Covariates = None,
    draw: Draw | None = None,
    reps: int = 10_000,
    seed: int = 0,
) -> Reweighted:
    """One study of `estimator` under θ₀, which likelihood ratios turn into a study under each θ₀ + h/n^`rate`.

    This is the third lemma at a finite n: E_Q T = E_P[T·dQ/dP]. The effective sample size falls as exp(−hᵀIh), and a
    warning says when too little is left.

    Args:
        estimator: A function of a data set, as in `ap.simulate`.
        model: An `ap.Model` or an `ap.Joint`.
        theta0: The parameters θ₀.
        h: A shift, shaped like θ₀ or as a dict of some names; or a list of shifts.
        n: The sample size.
        rate: The power of n at which the shift shrinks.
        covariates: A regression's covariates, as in `Model.at`.
        draw: `draw(key, n)`, which draws a sample under θ₀. By default the model draws it.
        reps: The number of simulated samples.
        seed: The seed of the simulation.

    Returns:
        A `Reweighted`.

    Examples:
        >>> import asympt as ap
        >>> from jax.scipy.stats import norm
        >>> normal = ap.Model(lambda mu, y: norm.logpdf(y, mu), support=ap.real)
        >>> means, errors = ap.theory.reweight(lambda y: y.mean(), normal, 0.0, 1.0, n=4).expect()
        >>> means.round(1).tolist()
        [[0.5]]
    """
    source, n = sample_source(model, theta0, covariates, draw), whole_number(n, "n")
    flat, layout = ravel(theta0, "theta0")
    steps, rate = shifts(layout, h)[0], number_between(rate, "rate", 0, np.inf)
    points = alternatives(make_chart(model.constraints, layout), flat, steps, n, rate)
    law = sampling_law(model, theta0, covariates) if draw is None and isinstance(model, Model) else None

    def log_ratios(data: DataLike) -> Array:
        if law is None:
            return jnp.maximum(log_ratios_at(*objective_at(model, theta0, data), jnp.asarray(points)), IMPOSSIBLE)
        # The law, unlike the bare log-density, knows a support that moves with θ.
        logs = jax.vmap(lambda theta: jax.vmap(drawn_at(law, theta).logpdf)(data))(np.vstack([flat, points]))
        return jnp.maximum(jnp.sum(jnp.where(jnp.isnan(logs[1:]), -np.inf, logs[1:]) - logs[:1], 1), IMPOSSIBLE)

    study = simulate(
        lambda key: source(key, n, flat), {"estimate": estimator, "log ratio": log_ratios}, reps=reps, seed=seed
    )
    logs = study_rows(study, "log ratio").T
    with np.errstate(invalid="ignore", over="ignore"):
        weights, mean_ratio = np.exp(logs - logs.max(1, keepdims=True)), np.exp(logs).mean(1)
    weights /= weights.sum(1, keepdims=True)
    ess = np.nan_to_num(1 / np.sum(weights**2, 1))
    spread = np.sqrt(np.maximum(1 / np.maximum(ess, 1) - 1 / study.reps, 0))
    doubtful = (ess < min(_FEW, study.reps / 2)) | (1 - mean_ratio > 5 * spread + 1e-3)
    if doubtful.any():
        i = int(doubtful.argmax())
        warnings.warn(
            f"The study says little about h = {steps[i].tolist()}: {ess[i]:.0f} effective replicates, and a mean "
            f"likelihood ratio of {mean_ratio[i]:.3g} rather than 1. Simulate there instead.",
            FitWarning,
            stacklevel=2,
        )
    return Reweighted(study, steps, points, weights, ess, mean_ratio)
