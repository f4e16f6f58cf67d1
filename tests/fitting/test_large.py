"""Samples large enough for chunks, a subsample's head start and passes without a bread."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from jax.extend.core import jaxprs_in_params
from numpy.testing import assert_allclose

import asympt as ap
from asympt._compiling import batching

RNG = np.random.default_rng(0)
N = 36_000
X = np.column_stack([RNG.normal(3, 1, size=(N, 129)), np.arange(N) % 1000 < 3])
Y = 1.0 * (RNG.logistic(size=N) < (X[:, :129] - 3) @ RNG.normal(size=129) / 10)


def logit(theta, row):
    index = theta["a"] + row["x"] @ theta["b"]
    return row["y"] * index - jax.nn.softplus(index)


def fit_logit(x, y):
    return ap.fit(ap.Model(logit), {"x": x, "y": y}, {"a": 0.0, "b": np.zeros(x.shape[1])})


@pytest.mark.parametrize("width", [15, 130])
def test_logit_with_a_rare_dummy(width):
    fit, peer = fit_logit(X[:, -width:], Y), sm.Logit(Y, sm.add_constant(X[:, -width:])).fit(disp=0, cov_type="HC0")
    assert_allclose(fit.flat, peer.params, rtol=1e-8, atol=1e-11)
    assert_allclose(fit.with_cov("hc0").flat_se, peer.bse, rtol=1e-8)


@pytest.mark.parametrize("start", [0.0, 45.0])
def test_separation_is_not_settled(start):
    data, init = {"x": X[:, -15:], "y": np.maximum(Y, X[:, -1])}, {"a": 0.0, "b": np.r_[np.zeros(14), start]}
    with pytest.warns(ap.FitWarning):
        assert not ap.fit(ap.Model(logit), data, init).ok


def test_equations_with_a_bound_and_a_fixed_parameter():
    def psi(theta, row):
        residual = row["y"] - row["x"] @ theta["b"]
        return row["x"] * residual, residual**2 - theta["v"]

    x, problem = X[:, :15], ap.Equations(psi, constraints={"v": ap.positive})
    fit = ap.fit(problem, {"x": x, "y": Y}, {"b": np.zeros(15), "v": 1.0}, fixed={"b[0]": 0.0})
    peer = sm.OLS(Y, x[:, 1:]).fit(cov_type="HC0")
    assert_allclose(fit.flat[1:], np.r_[peer.params, peer.ssr / N], rtol=1e-9)
    assert_allclose(fit.se["b"][1:], peer.bse, rtol=1e-8)


def largest_array(jaxpr):
    own = [math.prod(v.aval.shape) for eqn in jaxpr.eqns for v in eqn.outvars]
    return max([0, *own, *(largest_array(j) for eqn in jaxpr.eqns for j in jaxprs_in_params(eqn.params))])


@pytest.mark.parametrize("cov", ["hc3", ap.HAC(), ap.Cluster("g")])
@pytest.mark.parametrize("index", [jnp.dot, lambda x, b: jnp.sum(jnp.sin(x * b))])
def test_no_array_outgrows_the_data(index, cov):
    data = {name: jax.ShapeDtypeStruct((10**6, *shape), float) for name, shape in {"x": [30], "y": [], "g": []}.items()}
    problem = ap.LeastSquares(lambda b, row: row["y"] - index(row["x"], b))
    traced = jax.make_jaxpr(lambda data: batching.attempt(lambda: ap.fit(problem, data, np.ones(30), cov=cov).se))(data)
    assert largest_array(traced.jaxpr) < 3 * 30 * 10**6
