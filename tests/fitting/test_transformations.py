"""`fit` and `one_step` under jit, vmap and grad, and what gets compiled when."""

import copy
import pickle

import cloudpickle
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import asympt as ap
from asympt._compiling import tuning

RNG = np.random.default_rng(0)
X = np.column_stack([np.ones(40), RNG.normal(size=(40, 2))])
LOGIT = ap.Model(lambda b, row: row["y"] * (row["x"] @ b) - jax.nn.softplus(row["x"] @ b))
EXPONENTIAL = ap.Model(lambda rate, y: jnp.log(rate) - rate * y, constraints=ap.positive)
CAUCHY = ap.Model(lambda mu, y: -jnp.log1p((y - mu) ** 2))


@pytest.mark.filterwarnings("ignore::asympt.FitWarning")
def test_batch_equals_loop_and_a_bad_lane_harms_no_other():
    ys = 1.0 * (RNG.random((5, 40)) < 0.5)
    ys[1], ys[3, 7] = X[:, 1] > 0, np.nan
    batch = jax.jit(jax.vmap(lambda y: ap.fit(LOGIT, {"x": X, "y": y}, np.zeros(3))))(ys)
    assert_array_equal(batch.status, [0, ap.Status.NO_MAXIMUM, 0, ap.Status.INVALID_DATA, 0])
    for lane in (0, 2, 4):
        single = ap.fit(LOGIT, {"x": X, "y": ys[lane]}, np.zeros(3))
        assert_allclose(batch.confint()[lane], single.confint(), rtol=1e-8)
        assert_allclose(batch.with_cov("hc1").se[lane], single.with_cov("hc1").se, rtol=1e-8)
    assert all(leaf.shape != (5, *X.shape) for leaf in jax.tree.leaves(batch))


def test_gradients_of_estimate_and_error():
    y = RNG.exponential(size=10)

    def numbers(y, scale):
        model = ap.Model(lambda rate, y: jnp.log(rate * scale) - rate * scale * y, constraints=ap.positive)
        fit = ap.fit(model, y, 1.0)
        return jnp.array([fit.params, fit.se, fit.loglik])

    def exact(y, scale):
        rate = 1 / (scale * y.mean())
        return jnp.array([rate, rate / np.sqrt(10), -10 * jnp.log(y.mean()) - 10])

    found, expected = (jax.jit(jax.jacrev(f, (0, 1)))(y, 2.0) for f in (numbers, exact))
    for a, b in zip(found, expected, strict=True):
        assert_allclose(a, b, rtol=1e-7, atol=1e-9)


def test_one_step_is_the_plain_step_on_the_natural_scale():
    y = RNG.exponential(size=30)
    step = lambda rate, y: 2 * rate - rate**2 * y.mean()
    fit = ap.one_step(EXPONENTIAL, y, 0.7, steps=2)
    assert_allclose([fit.params, fit.se], step(step(0.7, y), y) * np.array([1, 30**-0.5]), rtol=1e-12)
    slope = jax.jit(jax.grad(lambda y: ap.one_step(EXPONENTIAL, y, 1 / y.max()).params))(y)
    assert_allclose(slope, jax.grad(lambda y: step(1 / y.max(), y))(y), rtol=1e-10)


def test_one_step_failures():
    with pytest.warns(ap.FitWarning, match="outside"):
        assert not ap.one_step(EXPONENTIAL, [1.0, 2.0], 5.0).ok
    with pytest.warns(ap.FitWarning, match="not positive definite"):
        assert not ap.one_step(CAUCHY, [-3, 3], 0.1).ok


def test_a_refit_compiles_nothing(monkeypatch, as_shipped):
    ap.fit(ap.Model(lambda mu, y: -jnp.log(jnp.cosh(y - mu))), RNG.normal(size=100), 0.0)
    monkeypatch.setattr(tuning, "compile_tuned", lambda *args, **options: pytest.fail("compiled again"))
    for n in (100, 101, 130):
        assert ap.fit(ap.Model(lambda mu, y: -jnp.log(jnp.cosh(y - mu))), RNG.normal(size=n), 1).ok


def test_a_changed_global_or_array_is_seen():
    settings, shift = {"scale": 1.0}, np.zeros(1)
    problem = ap.Equations(lambda t, y: settings["scale"] * y + shift[0] - t)
    assert ap.fit(problem, [1, 3], 0).params == 2
    settings["scale"] = 2.0
    assert ap.fit(problem, [1, 3], 0).params == 4
    shift[0] = 1
    assert ap.fit(problem, [1, 3], 0).params == 5


def test_a_fit_keeps_its_own_copy_of_the_data():
    y = RNG.standard_cauchy(30)
    fit = ap.fit(CAUCHY, y, 0.0)
    before = fit.with_cov("opg").se
    y[:] = 0
    assert fit.with_cov("opg").se == before


def test_module_parameters_fixed_values_and_transform():
    class Line(eqx.Module):
        level: jax.Array
        slopes: jax.Array

        def __call__(self, x):
            return self.level + x @ self.slopes

    y = RNG.normal(size=40)
    problem = ap.LeastSquares(lambda line, row: row[1] - line(row[0]))
    fit = ap.fit(problem, (X[:, 1:], y), Line(jnp.zeros(()), jnp.zeros(2)), fixed={"slopes[1]": 0.5}, cov="classical")
    assert fit.names == ["level", "slopes[0]", "slopes[1]"]
    beta, rss, _, _ = np.linalg.lstsq(X[:, :2], y - 0.5 * X[:, 2])
    cov = rss / 38 * np.linalg.inv(X[:, :2].T @ X[:, :2])
    assert_allclose([fit.params.level, *fit.params.slopes], [*beta, 0.5])
    assert_allclose(fit.cov, np.pad(cov, (0, 1)), atol=1e-14)
    product = fit.transform(lambda line: line.level * line.slopes[0])
    assert_allclose(product.se, np.sqrt(beta[::-1] @ cov @ beta[::-1]))


def test_large_sample_in_chunks_and_permuted():
    rng = np.random.default_rng(1)
    x = np.column_stack([np.ones(70_001), rng.normal(size=(70_001, 2))])
    y = rng.random(70_001) < 1 / (1 + np.exp(-x.sum(1)))
    order = rng.permutation(70_001)
    fit, permuted = (ap.fit(LOGIT, {"x": x[i], "y": y[i]}, np.zeros(3), cov="hc0") for i in (slice(None), order))
    p = 1 / (1 + np.exp(-x @ np.asarray(fit.params)))
    inverse, scores = np.linalg.inv((x.T * p * (1 - p)) @ x), x * (y - p)[:, None]
    assert np.abs(scores.sum(0)).max() < 1e-8
    assert_allclose(fit.cov, inverse @ scores.T @ scores @ inverse, rtol=1e-8)
    assert_allclose(permuted.params, fit.params, rtol=1e-12)


def test_a_fit_survives_being_sent_to_another_process():
    y = 1.0 * (RNG.random(40) < 0.5)
    fit = ap.fit(LOGIT, {"x": X, "y": y}, np.zeros(3))
    expected = fit.with_cov("hc1").se
    y[:] = 0
    for sent in (pickle.loads(cloudpickle.dumps(fit)), copy.deepcopy(fit)):
        assert str(sent) == str(fit)
        assert_array_equal(sent.with_cov("hc1").se, expected)
