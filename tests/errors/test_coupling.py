"""A `Joint` has robust errors only where its terms allow them."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import asympt as ap
from asympt._checks.coupling import Coupling, coupling
from asympt._compiling.staging import staged
from asympt._fitting.inputs import read_inputs

N = 120
RNG = np.random.default_rng(0)
DATA = {"x": RNG.normal(size=N), "event": 1.0 * (RNG.random(N) < 0.6), "set": np.arange(N) // 5}
# Its minimum is in the first quarter, where it looks like part of the past.
DATA["rolled"] = np.roll(DATA["x"], 28 - DATA["x"].argmin())
DATA["noise"] = RNG.normal(size=(N, 4)) / 2


def risk_sets(b, d, sets=1):
    at_risk = jnp.cumsum(jnp.exp(b * d["x"]).reshape(sets, -1), 1).ravel()
    return d["event"] * (b * d["x"] - jnp.log(at_risk))


def demeaned(b, d):
    x = d["x"] - d["x"].mean()
    return -0.5 * (x[1:] - b * x[:-1]) ** 2


def neighbours(b, d):
    return -((d["x"] - b * (jnp.roll(d["x"], 1) + jnp.roll(d["x"], -1))) ** 2)


@pytest.mark.parametrize(
    ("terms", "cov", "found"),
    [
        (risk_sets, ap.HAC(2), Coupling.SHARED_ROWS),
        (lambda b, d, weights: risk_sets(b, d), "sandwich", Coupling.SHARED_ROWS),
        (risk_sets, ap.Cluster("set"), Coupling.ACROSS_CLUSTERS),
        (lambda b, d: risk_sets(b, d, N // 5), ap.Cluster("set"), Coupling.NONE),
        (neighbours, "sandwich", Coupling.BOTH_SIDES),
        (lambda b, d: -((d["x"] - b) ** 2).reshape(3, -1).sum(1), "sandwich", Coupling.FEW_TERMS),
        (lambda b, d: -((d["x"][1:] - d["x"].mean() - b - 0.2 * d["x"][:-1]) ** 2), "hc1", Coupling.SAMPLE_STATISTIC),
        (lambda b, d: -((d["rolled"] - d["rolled"].min() - b) ** 2), "sandwich", Coupling.SAMPLE_STATISTIC),
        (lambda b, d: -((d["x"][:, None] + d["noise"] - b) ** 2).ravel(), "sandwich", Coupling.TERMS_OF_ONE_ROW),
        (lambda b, d: -((d["noise"] - 0.3 + b) ** 2).T.ravel(), "sandwich", Coupling.NONE),
    ],
)
def test_what_the_terms_allow(terms, cov, found):
    inputs = read_inputs(ap.Joint(terms), DATA, 0.3, None, None)
    assert staged(coupling)(inputs.task.objective, np.array([0.3]), inputs.covariance(cov)) == found


def test_a_series_about_its_own_mean_keeps_its_sandwich():
    fit, x = ap.fit(ap.Joint(demeaned), DATA, 0.0, cov="sandwich"), DATA["x"] - DATA["x"].mean()
    assert_allclose(fit.se, np.linalg.norm(x[:-1] * (x[1:] - fit.params * x[:-1])) / (x[:-1] @ x[:-1]))
    assert "given the past" in str(fit.summary())


@pytest.mark.filterwarnings("ignore::asympt.FitWarning")
def test_a_statistic_is_found_in_every_sample_despite_heavy_tails():
    def targeted(a, y):
        variance = jnp.mean(y**2) * (1 - a) + a * y[:-1] ** 2
        return -(jnp.log(variance) + y[1:] ** 2 / variance) / 2

    scaled = lambda b, d: -((d[:, 1] - b * d[:, 0] / jnp.median(d[:, 0])) ** 2)
    for seed in range(20):
        rng = np.random.default_rng(seed)
        x = np.exp(rng.normal(size=401))
        data = np.column_stack([x, x + 0.1 * rng.normal(size=401)])
        assert not ap.fit(ap.Joint(scaled), data, 1.0, cov="sandwich").se_ok
        y = rng.normal(size=1000)
        for t in range(1, 1000):
            y[t] *= np.sqrt(0.5 + 0.5 * y[t - 1] ** 2)
        assert not ap.fit(ap.Joint(targeted), y, 0.4, cov="sandwich").se_ok
