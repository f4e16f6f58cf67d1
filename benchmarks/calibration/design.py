"""What a design is, how it is run, and the pieces that designs share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from scipy import integrate, stats

import asympt as ap

from .rule import ALWAYS, LEVEL, TIGHT, Range, Replicates, Tolerance, Verdict, judge

Columns = dict[str, Array]
BETA = np.array([0.5, 1.0, -0.5])


@dataclass(frozen=True)
class Design:
    """One study, which gives a row of the table for each covariance.

    Attributes:
        title: the model, the data and the sample size.
        generate: draws a data set from a key.
        fit: fits a data set, from a start that does not know the truth.
        truth: the true or pseudo-true values, in the form of the parameters. Never computed by asympt.
        covs: names of covariances, or a dict from labels to covariances, in which None is the fit's own.
        tolerance: the allowance for the finite sample size.
        claims: by parameter, how often it should have an error, where that is not always.
        effort: the part of `--reps` that is run, for a design that is slow.
        conventions: the labels of covariances that are defined by another package's numbers, right or not.
    """

    title: str
    generate: Callable[[Array], Any]
    fit: Callable[[Any], ap.Fit]
    truth: Any
    covs: Sequence[str] | Mapping[str, Any] = ("sandwich",)
    tolerance: Tolerance = TIGHT
    claims: Mapping[str, Range] = field(default_factory=dict)
    effort: float = 1.0
    conventions: Sequence[str] = ()


class Row(NamedTuple):
    cov: str
    reps: int
    verdicts: dict[str, Verdict]

    @property
    def worst(self) -> str:
        return max(self.verdicts, key=lambda name: self.verdicts[name].used)

    @property
    def passed(self) -> bool:
        return self.verdicts[self.worst].passed


def _reported(fit: ap.Fit) -> Array:
    """The fields of `Replicates`, as (5, d). They are finite, because a study drops a replicate with a NaN."""
    estimate, se = ravel_pytree(fit.params)[0], ravel_pytree(fit.se)[0]
    claimed = fit.se_ok | ~jnp.isnan(se)
    lower, upper = jnp.reshape(fit.confint(LEVEL), (-1, 2)).T
    return jnp.nan_to_num(jnp.stack([claimed, estimate, se, lower, upper]))


def run(design: Design, reps: int, seed: int) -> list[Row]:
    """Fits each replicate once, and judges that fit under each covariance."""
    covs = design.covs if isinstance(design.covs, Mapping) else {name: name for name in design.covs}
    reps, names = max(round(reps * design.effort), 2), []

    def estimator(data: Any) -> Array:
        fit = design.fit(data)
        names[:] = fit.names
        return jnp.stack([_reported(fit if cov is None else fit.with_cov(cov)) for cov in covs.values()])

    study = ap.simulate(design.generate, {"fit": estimator}, reps=reps, seed=seed, progress=False)
    results = study.estimates["fit"].reshape(reps, len(covs), len(Replicates._fields), len(names))
    truths = dict(zip(names, np.asarray(ravel_pytree(design.truth)[0]), strict=True))

    def verdict(i: int, j: int, name: str) -> Verdict:
        claimed, *numbers = results[:, i, :, j].T
        claims = design.claims.get(name, ALWAYS)
        return judge(Replicates(claimed == 1, *numbers), truths[name], design.tolerance, claims, len(names))

    return [
        Row(label, reps, {name: verdict(i, j, name) for j, name in enumerate(names)}) for i, label in enumerate(covs)
    ]


def ready(model: Any, **options: Any) -> Callable[[Any], ap.Fit]:
    """The fit of a ready model from its own start."""
    return lambda data: ap.fit(model, data, model.start, **options)


def written(problem: Any, init: Any, **options: Any) -> Callable[[Any], ap.Fit]:
    return lambda data: ap.fit(problem, data, init, **options)


def with_intercept(*columns: Array) -> Array:
    return jnp.column_stack([jnp.ones(len(columns[0])), *columns])


def regression(n: int, respond: Callable[[Array, Array], Array], slopes: int = 2) -> Callable[[Array], Columns]:
    """Draws x, an intercept and standard normal covariates, and then y = respond(key, x)."""

    def generate(key: Array) -> Columns:
        first, second = jax.random.split(key)
        x = with_intercept(jax.random.normal(first, (n, slopes)))
        return {"x": x, "y": respond(second, x)}

    return generate


def noise(key: Array, x: Array) -> Array:
    return jax.random.normal(key, (len(x),))


def residual(beta: Array, row: Columns) -> Array:
    return row["y"] - row["x"] @ beta


def shared_within(key: Array, ids: np.ndarray) -> Array:
    """Standard normal values, with a correlation of ½ between those of one id."""
    first, second = jax.random.split(key)
    return (jax.random.normal(first, (ids.max() + 1,))[ids] + jax.random.normal(second, ids.shape)) / np.sqrt(2)


def clustered(ids: np.ndarray, respond: Callable[[Array, Array], Array]) -> Callable[[Array], Columns]:
    """Draws x and standard normal errors, correlated within clusters, and then y = respond(x @ BETA, errors)."""

    def generate(key: Array) -> Columns:
        first, second, errors = (shared_within(part, ids) for part in jax.random.split(key, 3))
        x = with_intercept(first, second)
        return {"x": x, "y": respond(x @ BETA, errors)}

    return generate


def normal_mean(function: Callable[[float], float]) -> float:
    """E function(Z) for a standard normal Z."""
    return integrate.quad(lambda z: function(z) * stats.norm.pdf(z), -9, 9)[0]
