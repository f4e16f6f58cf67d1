"""Studies of models with recursions or matrices, written as a user would write them. Starts are at the truth."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import stats

import asympt as ap

from .workloads import Workload


def _durations(theta, data):
    """An autoregressive conditional duration model, with the terms computed inside the loop."""

    def step(mean, y):
        return theta[0] + theta[1] * y + theta[2] * mean, -jnp.log(mean) - y / mean

    return lax.scan(step, jnp.ones(()), data["y"])[1]


def _durations_data(key):
    step = lambda mean, e: (0.2 + (0.2 * e + 0.6) * mean, mean * e)
    return {"y": lax.scan(step, jnp.ones(()), jax.random.exponential(key, (1500,)))[1]}


def _garch(theta, data):
    """The variances come out of the loop, and the density is computed after it."""
    e = data["y"] - theta[0]
    step = lambda h, e: (theta[1] + theta[2] * e**2 + theta[3] * h, h)
    return stats.norm.logpdf(e, 0.0, jnp.sqrt(lax.scan(step, jnp.var(data["y"]), e)[1]))


def _garch_data(key):
    step = lambda h, z: (0.2 + (0.2 * z * z + 0.6) * h, jnp.sqrt(h) * z)
    return {"y": lax.scan(step, jnp.ones(()), jax.random.normal(key, (1500,)))[1]}


def _kalman(theta, data):
    """An autoregression that is seen with noise. The variances are on the log scale."""

    def step(state, y):
        mean, variance = state
        total, error = variance + jnp.exp(theta[2]), y - mean
        gain = variance / total
        following = theta[0] * (mean + gain * error), theta[0] ** 2 * variance * (1 - gain) + jnp.exp(theta[1])
        return following, -0.5 * (jnp.log(2 * jnp.pi * total) + error**2 / total)

    return lax.scan(step, (jnp.zeros(()), jnp.ones(())), data["y"])[1]


def _kalman_data(key):
    shocks, noise = jax.random.normal(key, (2, 800))
    return {"y": lax.scan(lambda x, shock: (0.8 * x + shock,) * 2, jnp.zeros(()), shocks)[1] + noise}


def _hidden_markov(theta, data):
    stay = jax.nn.sigmoid(theta[:2])
    moves = jnp.array([[stay[0], 1 - stay[0]], [1 - stay[1], stay[1]]])

    def step(belief, y):
        joint = belief * stats.norm.pdf(y, theta[2:4], jnp.exp(theta[4]))
        return joint / joint.sum() @ moves, jnp.log(joint.sum())

    return lax.scan(step, jnp.full(2, 0.5), data["y"])[1]


def _hidden_markov_data(key):
    first, second = jax.random.split(key)
    state = jnp.cumsum(jax.random.uniform(first, (600,)) > jax.nn.sigmoid(2.0)) % 2
    return {"y": 3.0 * state + jax.random.normal(second, (600,))}


_LOADINGS = np.array([1.0, 0.8, 1.2, 0.9])


def _factor(theta, row):
    covariance = jnp.outer(theta[:4], theta[:4]) + jnp.diag(jnp.exp(theta[4:]))
    return stats.multivariate_normal.logpdf(row["y"], jnp.zeros(4), covariance)


def _factor_data(key):
    z = jax.random.normal(key, (400, 5))
    return {"y": z[:, :1] * _LOADINGS + 0.7 * z[:, 1:]}


_TIMES = np.linspace(0.1, 6.0, 60)


def _concentration(theta, time):
    """Absorption and saturable elimination of a dose, by eight steps of Runge and Kutta's rule."""
    absorption, elimination, h = jnp.exp(theta[0]), jnp.exp(theta[1]), time / 8
    slope = lambda x: jnp.array([-absorption * x[0], absorption * x[0] - elimination * x[1] / (1 + x[1])])

    def step(_, x):
        k1 = slope(x)
        k2 = slope(x + h / 2 * k1)
        k3 = slope(x + h / 2 * k2)
        return x + h / 6 * (k1 + 2 * k2 + 2 * k3 + slope(x + h * k3))

    return lax.fori_loop(0, 8, step, jnp.array([3.0, 0.0]))[1]


def _ode(theta, row):
    return stats.norm.logpdf(row["y"], _concentration(theta, row["time"]), jnp.exp(theta[2]))


def _ode_data(key):
    curve = jax.vmap(_concentration, (None, 0))(np.array([0.0, -0.3]), _TIMES)
    return {"time": _TIMES, "y": curve + 0.1 * jax.random.normal(key, (60,))}


_DRAWS = np.random.default_rng(0).normal(size=32)


def _mixed_logit(theta, row):
    """Three choices by one person, whose taste for the second attribute is random."""
    utility = (theta[0] * row["x"][:, 0])[None, :] + jnp.outer(theta[1] + theta[2] * _DRAWS, row["x"][:, 1])
    return jax.nn.logsumexp(jax.nn.log_sigmoid(utility * (2 * row["y"] - 1)[None, :]).sum(1)) - np.log(32)


def _mixed_logit_data(key):
    keys = jax.random.split(key, 3)
    x, taste = jax.random.normal(keys[0], (400, 3, 2)), 1 + 1.5 * jax.random.choice(keys[1], _DRAWS, (400, 1))
    return {"x": x, "y": 1.0 * (0.5 * x[..., 0] + taste * x[..., 1] > jax.random.logistic(keys[2], (400, 3)))}


STRUCTURED = {
    "durations": Workload(_durations, _durations_data, np.array([0.2, 0.2, 0.6]), ap.Joint),
    "garch": Workload(_garch, _garch_data, np.array([0.0, 0.2, 0.2, 0.6]), ap.Joint),
    "kalman": Workload(_kalman, _kalman_data, np.array([0.8, 0.0, 0.0]), ap.Joint),
    "hidden-markov": Workload(_hidden_markov, _hidden_markov_data, np.array([2.0, 2.0, 0.0, 3.0, 0.0]), ap.Joint),
    "factor": Workload(_factor, _factor_data, np.r_[_LOADINGS, np.full(4, np.log(0.49))]),
    "ode": Workload(_ode, _ode_data, np.array([0.0, -0.3, np.log(0.1)])),
    "mixed-logit": Workload(_mixed_logit, _mixed_logit_data, np.array([0.5, 1.0, 1.5])),
}
