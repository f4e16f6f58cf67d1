"""However a model is written, it takes the expected path, and that path equals plain autodiff."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special, stats
from numpy.testing import assert_allclose

import asympt as ap
from asympt._compiling.staging import staged
from asympt._fitting.inputs import read_inputs

RNG = np.random.default_rng(0)
DATA = {
    "x": RNG.normal(size=(30, 4)),
    "z": RNG.normal(size=30),
    "y": RNG.exponential(size=30),
    "k": RNG.integers(3, size=30),
}
THETA = RNG.uniform(0.2, 0.8, 9)


def _poisson(eta, row):
    return row["y"] * eta - jnp.exp(eta)


def _looped(t, row):
    return jax.lax.fori_loop(0, 3, lambda i, total: jnp.sin(total + t[i] * row["y"]), 0.0)


FORMS = {
    "linear predictor: 4 coefficients": [
        lambda t, r: _poisson(jnp.dot(t[:4], r["x"]), r),
        lambda t, r: r["y"] * (r["x"] * t[:4]).sum() - jnp.exp(t[:4] @ r["x"]),
        lambda t, r: _poisson(t[8] + jnp.einsum("i,i", r["x"][1:], t[:3]) + jnp.log(r["y"]), r),
        lambda t, r: _poisson(jnp.array([1.0, r["z"], r["z"] ** 2, r["x"][2]]) @ t[::2][:4], r),
        lambda t, r: _poisson(t[:3][r["k"]] + t[3] * r["z"], r),
    ],
    "linear predictor: 4 and 2 coefficients, and 1 other parameter": [
        lambda t, r: stats.t.logpdf(r["y"], 1 + t[8], r["x"] @ t[:4], jnp.exp(t[4] + t[5] * r["z"])),
    ],
    "linear predictor: 4 and 4 coefficients": [
        lambda t, r: jax.nn.log_softmax(jnp.append(r["x"] @ t[:8].reshape(4, 2), 0.0))[r["k"]],
        lambda t, r: jnp.sin(r["x"] @ t[:4]) * jnp.cos(r["x"][::-1] @ t[:4]),
    ],
    "linear predictor: 4 coefficients, and 1 other parameter": [
        lambda t, r: stats.norm.logcdf(r["x"] @ t[:4]) - jnp.cosh(t[0]),
        lambda t, r: stats.norm.logpdf(r["z"], t[4], r["y"] / jnp.exp(r["x"] @ t[:4])),
        lambda t, r: stats.gamma.logpdf(r["y"], t[4], scale=jnp.exp(r["x"] @ t[:4])),
    ],
    "row-wise": [
        lambda t, r: special.logsumexp(jnp.log(t[:2]) + stats.norm.logpdf(r["z"], t[2:4], t[4:6])),
        lambda t, r: r["y"] ** t[0] / jnp.sqrt(jnp.cumprod(t[1:4])).sum() + jnp.tanh(t.at[0].set(r["z"])[:2]).prod(),
    ],
    "structured": [_looped],
    "general: the parameters pass through `sort`": [lambda t, r: jnp.sort(t[:3] * r["z"]) @ r["x"][:3] ** 2 * t[0]],
}


@staged
def _sums(objective, theta):
    return objective.passes()(theta), objective.meat(theta), objective.scores(theta)


@pytest.mark.parametrize(("path", "logpdf"), [(path, form) for path, forms in FORMS.items() for form in forms])
def test_path_equals_autodiff(path, logpdf):
    objective = read_inputs(ap.Model(logpdf), DATA, THETA, None, None).task.objective
    assert objective.program.path.startswith(path)
    sums, meat, scores = _sums(objective, THETA)
    terms = lambda theta: jax.vmap(logpdf, (None, 0))(theta, DATA)
    value, rows, hessian = jax.jit(lambda t: (terms(t).sum(), jax.jacfwd(terms)(t), jax.hessian(terms)(t).sum(0)))(
        THETA
    )
    found, expected = (
        (sums.value, sums.score, -sums.bread, meat, scores[:30]),
        (value, rows.sum(0), hessian, rows.T @ rows, rows),
    )
    for a, b in zip(found, expected, strict=True):
        assert_allclose(a, b, rtol=1e-9, atol=1e-11)


def test_observed_information_is_per_observation():
    model = ap.Model(lambda t, y: stats.norm.logpdf(y, t["mu"], t["sigma"]))
    theta = {"mu": DATA["z"].mean(), "sigma": DATA["z"].std()}
    assert_allclose(ap.observed_information(model, theta, DATA["z"]), np.diag([1, 2]) / DATA["z"].var(), atol=1e-12)


def test_scores_of_a_smooth_function_with_ties_on_the_general_path():
    softplus = lambda index: jnp.maximum(index, 0) + jnp.log1p(jnp.exp(-jnp.abs(index)))
    scores = ap.scores(ap.Joint(lambda b, data: softplus(data["x"] @ b)), np.zeros(4), DATA)
    assert_allclose(scores, DATA["x"] / 2, rtol=1e-12)
