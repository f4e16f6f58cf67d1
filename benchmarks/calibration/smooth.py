"""Smooth problems on independent rows: right and wrong models, moments, weights, bounds and random effects."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from scipy import optimize, special

import asympt as ap

from .design import BETA, Design, noise, normal_mean, ready, regression, residual, with_intercept, written
from .rule import HALF, LOOSE

_LEAST_SQUARES = written(ap.LeastSquares(residual), np.zeros(3))


def _bernoulli(key, index):
    return 1.0 * (jax.random.logistic(key, index.shape) < index)


def _probit_nearest_to_logit(intercept, slope):
    """The root of the probit's expected score, for a standard normal covariate."""

    def score(beta, x):
        index = beta[0] + beta[1] * x
        chance = special.expit(intercept + slope * x)
        hazard = lambda t: np.exp(-t * t / 2 - special.log_ndtr(t)) / np.sqrt(2 * np.pi)
        return chance * hazard(index) - (1 - chance) * hazard(-index)

    expected = lambda beta: [normal_mean(lambda x: score(beta, x)), normal_mean(lambda x: x * score(beta, x))]
    return optimize.fsolve(expected, [0.0, 0.5])


def _gamma_nearest_to_lognormal(sigma):
    """It has the same mean and the same mean logarithm."""
    shape = optimize.brentq(lambda k: np.log(k) - special.digamma(k) - sigma**2 / 2, 0.1, 100)
    return {"shape": shape, "rate": shape / np.exp(sigma**2 / 2)}


def _poisson_nearest_to_curve(a, b, c):
    """The log-linear mean m with the same E m and E x·m as exp(a + bx + cx²), for a standard normal x."""
    slope = b / (1 - 2 * c)
    return np.array([a + b * slope / 2 - np.log(1 - 2 * c) / 2 - slope**2 / 2, slope])


def _overdispersed(key, x):
    mean = jnp.exp(1 + 0.4 * x[:, 1] - 0.15 * x[:, 1] ** 2)
    return ap.random.negative_binomial(key, 3.0, 3 / (3 + mean))


def _market(spread):
    """One endogenous covariate and three instruments. `spread` gives the error's scale from the first of those."""

    def generate(key):
        *instruments, shock, other = jax.random.normal(key, (5, 1000))
        x = with_intercept(0.6 * sum(instruments) + 0.6 * shock + 0.8 * other)
        return {"x": x, "z": with_intercept(*instruments), "y": x @ BETA[:2] + spread(instruments[0]) * shock}

    return generate


def _uneven(covariate):
    return jnp.sqrt(0.5 + 0.5 * covariate**2)


def _observational(key):
    first, second = jax.random.split(key)
    confounder, errors = jax.random.normal(first, (2, 1000))
    treated = _bernoulli(second, 0.5 * confounder)
    return {"x": with_intercept(confounder), "a": treated, "y": 1 + 2 * treated + confounder + errors}


def _survey(key):
    """A row's chance of being sampled rises with its error. The rows that are left out have the weight 0."""
    first, second = jax.random.split(key)
    population = regression(2000, lambda key, x: x @ BETA + noise(key, x))(first)
    chance = 0.2 + 0.6 * jax.nn.sigmoid(2 * residual(BETA, population))
    return population | {"w": jax.random.bernoulli(second, chance) / chance}


def _idle_covariate(key):
    first, second, errors = jax.random.normal(key, (3, 500))
    return {"x": with_intercept(first), "idle": 0.8 * first + 0.6 * second, "y": 0.5 + first + errors}


_NONNEGATIVE_SLOPE = ap.Model(
    lambda theta, row: norm.logpdf(residual(theta["beta"], row), theta["slope"] * row["idle"], theta["sigma"]),
    constraints={"slope": ap.positive, "sigma": ap.positive},
)


def _panel(key):
    first, second, third = jax.random.split(key, 3)
    x = jax.random.normal(first, (200, 6))
    return {"x": x, "y": _bernoulli(second, 0.5 + x + 1.2 * jax.random.normal(third, (200, 1)))}


def _random_intercept(theta, group):
    index = theta["a"] + theta["b"] * group["x"]
    given = lambda effect: jnp.sum(jax.nn.log_sigmoid((2 * group["y"] - 1) * (index + effect)))
    return ap.integrate(given, theta["tau"])


DESIGNS = {
    "linear": Design(
        "Least squares, n = 500",
        regression(500, lambda key, x: x @ BETA + noise(key, x)),
        _LEAST_SQUARES,
        BETA,
        ["classical", "sandwich", "hc1"],
    ),
    "logistic": Design(
        "Logistic regression, n = 1,000",
        regression(1000, lambda key, x: _bernoulli(key, x @ BETA)),
        ready(ap.models.logistic()),
        BETA,
        ["observed", "expected", "opg", "sandwich", "hc2", "hc3"],
    ),
    "gamma": Design(
        "Gamma law, n = 1,000",
        lambda key: ap.random.gamma(key, 3.0, (1000,)) / 2,
        ready(ap.models.gamma()),
        {"shape": 3.0, "rate": 2.0},
        ["observed", "expected", "opg"],
    ),
    "tobit": Design(
        "Tobit, n = 1,000",
        regression(1000, lambda key, x: jnp.maximum(x @ BETA + noise(key, x), 0)),
        ready(ap.models.tobit()),
        {"beta": BETA, "sigma": 1.0},
        ["observed", "sandwich"],
    ),
    "heteroskedastic": Design(
        "Least squares, unequal variances, n = 1,000",
        regression(1000, lambda key, x: x @ BETA + _uneven(x[:, 1]) * noise(key, x)),
        _LEAST_SQUARES,
        BETA,
        ["sandwich", "hc1", "hc2", "hc3"],
    ),
    "wrong-mean": Design(
        "Poisson regression, wrong mean and variance, n = 1,000",
        regression(1000, _overdispersed, slopes=1),
        ready(ap.models.poisson()),
        _poisson_nearest_to_curve(1, 0.4, -0.15),
        ["sandwich", "hc3"],
    ),
    "wrong-link": Design(
        "Probit on logistic data, n = 1,000",
        regression(1000, lambda key, x: _bernoulli(key, x @ BETA[:2]), slopes=1),
        ready(ap.models.probit()),
        _probit_nearest_to_logit(*BETA[:2]),
    ),
    "wrong-law": Design(
        "Gamma law on lognormal data, n = 2,000",
        lambda key: jnp.exp(0.5 * jax.random.normal(key, (2000,))),
        ready(ap.models.gamma()),
        _gamma_nearest_to_lognormal(0.5),
    ),
    "2sls": Design(
        "Two-stage least squares, n = 1,000",
        _market(jnp.ones_like),
        ready(ap.models.iv()),
        BETA[:2],
        ["classical", "sandwich"],
    ),
    "gmm": Design(
        "Two-step GMM, unequal variances, n = 1,000",
        _market(_uneven),
        ready(ap.models.iv(steps=2)),
        BETA[:2],
        {"efficient": None},
    ),
    "gmm-continuous": Design(
        "Continuously updated GMM, n = 1,000",
        _market(_uneven),
        ready(ap.models.iv(steps="continuous")),
        BETA[:2],
        {"efficient": None},
    ),
    "ipw": Design(
        "Inverse probability weighting, n = 1,000",
        _observational,
        ready(ap.models.ipw()),
        {"propensity": np.array([0.0, 0.5]), "mu0": 1.0, "mu1": 3.0, "ate": 2.0},
    ),
    "survey": Design(
        "Normal regression, informative sampling weights, n ≈ 1,000",
        _survey,
        ready(ap.models.linear(), weights=ap.Sampling("w")),
        {"beta": BETA, "sigma": 1.0},
        ["sandwich", "hc3"],
    ),
    "bound-slope": Design(
        "Normal regression, a slope on its bound, n = 500",
        _idle_covariate,
        written(_NONNEGATIVE_SLOPE, {"beta": np.zeros(2), "slope": 0.5, "sigma": 2.0}),
        {"beta": BETA[:2], "slope": 0.0, "sigma": 1.0},
        ["observed", "sandwich"],
        claims={"slope": HALF},
    ),
    "bound-dispersion": Design(
        "Negative binomial on Poisson data, n = 1,000",
        regression(1000, lambda key, x: ap.random.poisson(key, jnp.exp(1 + 0.3 * x[:, 1])), slopes=1),
        ready(ap.models.negative_binomial()),
        {"alpha": 0.0, "beta": np.array([1.0, 0.3])},
        ["observed"],
        LOOSE,
        claims={"alpha": HALF},
    ),
    "random-effects": Design(
        "Logistic random intercept, 200 groups of 6",
        _panel,
        written(ap.Model(_random_intercept, constraints={"tau": ap.positive}), {"a": 0.0, "b": 0.0, "tau": 1.0}),
        {"a": 0.5, "b": 1.0, "tau": 1.2},
        ["observed", "sandwich"],
        effort=0.5,
    ),
}
