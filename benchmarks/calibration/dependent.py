"""Rows that depend on each other: clusters, time series and risk sets."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.stats import norm

import asympt as ap

from .design import BETA, Design, clustered, ready, residual, shared_within, with_intercept, written
from .rule import LOOSE

_CLUSTERS = np.repeat(np.arange(200), 5)
_UNEQUAL = np.repeat(np.arange(200), np.tile([1, 2, 4, 6, 12], 40))
_FIRMS, _YEARS = np.indices((50, 50)).reshape(2, -1)
# A series forgets its start in fewer steps than this.
_BURN_IN = 100


def _two_way(key):
    def draw(key):
        first, second = jax.random.split(key)
        return shared_within(first, _FIRMS) + shared_within(second, _YEARS)

    covariate, errors = map(draw, jax.random.split(key))
    x = with_intercept(covariate)
    return {"x": x, "y": x @ BETA[:2] + errors}


def _clustered_market(key):
    *instruments, shock, other = (shared_within(part, _CLUSTERS) for part in jax.random.split(key, 4))
    x = with_intercept(sum(instruments) + 0.6 * shock + 0.8 * other)
    return {"x": x, "z": with_intercept(*instruments), "y": x @ BETA[:2] + shock}


def _autoregression(key, n, first, second=0.0):
    def advance(past, shock):
        value = first * past[0] + second * past[1] + shock
        return (value, past[0]), value

    return lax.scan(advance, (0.0, 0.0), jax.random.normal(key, (_BURN_IN + n,)))[1][_BURN_IN:]


def _serial(key):
    covariate, errors = (_autoregression(part, 2000, 0.5) for part in jax.random.split(key))
    x = with_intercept(covariate)
    return {"x": x, "y": x @ BETA[:2] + errors}


_GARCH = {"mu": 0.1, "omega": 0.2, "alpha": 0.2, "beta": 0.6}


def _returns(key):
    def advance(variance, shock):
        change = jnp.sqrt(variance) * shock
        return _GARCH["omega"] + _GARCH["alpha"] * change**2 + _GARCH["beta"] * variance, _GARCH["mu"] + change

    shocks = ap.random.t(key, 10.0, (_BURN_IN + 4000,)) * np.sqrt(8 / 10)
    return lax.scan(advance, 1.0, shocks)[1][_BURN_IN:]


def _survival(ids):
    """Each time has proportional hazards given its own x. Times of one id are joined by a normal copula."""

    def generate(key):
        *parts, last = jax.random.split(key, 4)
        first, second, frailty = (shared_within(part, ids) for part in parts)
        x = jnp.column_stack([first, second])
        death, leaving = -norm.logcdf(frailty) * jnp.exp(-x @ BETA[1:]), 3 * jax.random.exponential(last, ids.shape)
        return {"x": x, "time": jnp.minimum(death, leaving), "event": death < leaving}

    return generate


DESIGNS = {
    "clusters": Design(
        "Least squares, 200 clusters of 1 to 12",
        clustered(_UNEQUAL, jnp.add),
        written(ap.LeastSquares(residual), np.zeros(3)),
        BETA,
        {"Cluster": ap.Cluster(_UNEQUAL), "Cluster, regression": ap.Cluster(_UNEQUAL, correction="regression")},
    ),
    "clusters-probit": Design(
        "Probit, 200 clusters of 5",
        clustered(_CLUSTERS, lambda index, errors: 1.0 * (index + errors > 0)),
        ready(ap.models.probit()),
        BETA,
        {"Cluster": ap.Cluster(_CLUSTERS)},
    ),
    "clusters-gmm": Design(
        "Two-step GMM, 200 clusters of 5",
        _clustered_market,
        ready(ap.models.iv(steps=2), cov=ap.Cluster(_CLUSTERS)),
        BETA[:2],
        {"Cluster": None},
    ),
    "two-way": Design(
        "Least squares, 50 firms in 50 years",
        _two_way,
        written(ap.LeastSquares(residual), np.zeros(2)),
        BETA[:2],
        {"Cluster, two-way": ap.Cluster(_FIRMS, _YEARS)},
    ),
    "hac": Design(
        "Least squares, AR(1) errors and covariate, n = 2,000",
        _serial,
        written(ap.LeastSquares(residual), np.zeros(2)),
        BETA[:2],
        {f"HAC, {kernel}": ap.HAC(kernel=kernel) for kernel in ["bartlett", "parzen", "quadratic_spectral"]},
        LOOSE,
    ),
    "ar": Design(
        "AR(2), n = 1,000",
        lambda key: 1 + _autoregression(key, 1000, 0.5, 0.2),
        ready(ap.models.ar(2)),
        {"const": 0.3, "phi": np.array([0.5, 0.2]), "sigma": 1.0},
        ["observed", "sandwich"],
    ),
    "garch": Design("Normal GARCH(1, 1) on t(10) shocks, n = 4,000", _returns, ready(ap.models.garch()), _GARCH),
    "cox": Design(
        "Cox regression, n = 500",
        _survival(np.arange(500)),
        ready(ap.models.cox()),
        BETA[1:],
        ["observed", "sandwich"],
    ),
    "cox-clusters": Design(
        "Cox regression, 200 clusters of 5",
        _survival(_CLUSTERS),
        ready(ap.models.cox()),
        BETA[1:],
        {"Cluster": ap.Cluster(_CLUSTERS)},
    ),
}
