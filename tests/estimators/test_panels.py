"""Grouped rows and random effects, against closed forms, SciPy's quadrature and statsmodels' mixed models."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.integrate
import scipy.stats
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import asympt as ap


def panel(sd=1.0):
    rng = np.random.default_rng(0)
    ids = rng.permutation(np.repeat(np.arange(60), 1 + np.arange(60) % 6))
    age = rng.normal(size=len(ids))
    y = 1 + 0.5 * age + sd * rng.normal(size=60)[ids] + rng.normal(size=len(ids))
    return pd.DataFrame({"id": [f"p{i}" for i in ids], "site": ids // 6, "age": age, "y": y})


def random_intercept(theta, row):
    def given(b):
        terms = norm.logpdf(row["y"], row["x"] @ theta["beta"] + b, theta["sigma"])
        return jnp.sum(jnp.where(row["mask"], terms, 0))

    return ap.integrate(given, theta["tau"])


def test_linear_mixed_model_on_an_unbalanced_panel():
    import statsmodels.api as sm

    frame = panel()
    model = ap.Model(random_intercept, constraints={"sigma": ap.positive, "tau": ap.positive})
    data = ap.Grouped(ap.Data(frame, x=[1, "age"]), by="id")
    fit = ap.fit(model, data, {"beta": [0, 0], "sigma": 1, "tau": 1})
    peer = sm.MixedLM(frame["y"], sm.add_constant(frame["age"]), frame["id"]).fit(reml=False, gtol=1e-7)
    assert fit.n == 60 and fit.labels[:2] == ("beta[const]", "beta[age]")
    assert_allclose(fit.loglik, peer.llf, rtol=1e-10)
    assert_allclose([fit.params["beta"], fit.se["beta"]], [peer.fe_params, peer.bse_fe], rtol=1e-5)
    assert_allclose([fit.params["sigma"] ** 2, fit.params["tau"] ** 2], [peer.scale, peer.cov_re.iloc[0, 0]], rtol=1e-5)


def binary(nodes):
    def logpdf(theta, row):
        def given(b):
            return jnp.sum(row["mask"] * jax.nn.log_sigmoid((2 * row["y"] - 1) * (theta["mu"] + b)))

        return ap.integrate(given, theta["tau"], nodes=nodes)

    return ap.Model(logpdf, constraints={"tau": ap.positive})


def test_too_few_nodes_are_a_verdict():
    frame = panel(2.0).assign(y=lambda f: f["y"] > 1)
    with pytest.warns(ap.FitWarning, match="more nodes"):
        fit = ap.fit(binary(7), ap.Grouped(frame, "id"), {"mu": 0, "tau": 1})
    assert fit.status == ap.Status.INACCURATE and not fit.ok


@pytest.mark.parametrize("count", [0, 3, 2000])
def test_integral_finds_a_distant_narrow_peak(count):
    def given(b, xp=jnp):
        return count * (b - np.log(count + 1)) - xp.exp(b) + count

    integrand = lambda b: np.exp(given(b, np)) * scipy.stats.norm.pdf(b, scale=1.5)
    expected = scipy.integrate.quad(integrand, -15, 12, points=np.log(count + 1) + np.array([-0.2, 0, 0.2]), epsabs=0)
    assert_allclose(poisson_integral(count), np.log(expected[0]), atol=1e-6)


@jax.jit
def poisson_integral(count):
    return ap.integrate(lambda b: count * (b - jnp.log(count + 1)) - jnp.exp(b) + count, 1.5)


def test_correlated_effects_and_their_derivatives():
    root, y = np.array([[1.0, 0.0], [0.6, 2.0]]), np.array([3.0, -4.0])
    ours = lambda root: ap.integrate(lambda b: jnp.sum(norm.logpdf(y, b)), root)
    exact = lambda root: jax.scipy.stats.multivariate_normal.logpdf(y, np.zeros(2), root @ root.T + np.eye(2))
    found, expected = jax.jit(lambda root: [jax.value_and_grad(fn)(root) for fn in (ours, exact)])(root)
    assert_allclose(found[0], expected[0], rtol=1e-12)
    assert_allclose(found[1], expected[1], rtol=1e-10)


def test_a_concrete_integral_that_is_not_accurate_raises():
    with pytest.raises(ValueError, match="not accurate with 31 nodes"):
        ap.integrate(lambda b: jnp.where(b > 0.4, 0.0, -3.0))


POOLED = ap.Criterion(lambda mu, row: -0.5 * jnp.sum(jnp.where(row["mask"], (row["y"] - mu) ** 2, 0)))


@pytest.mark.parametrize("by", ["id", "site"])
def test_groups_are_the_units_and_clusters_may_nest_them(by):
    frame = panel()
    fit = ap.fit(POOLED, ap.Grouped(frame, "id"), 0.0, cov=ap.Cluster(by, correction="none"))
    sums = (frame["y"] - frame["y"].mean()).groupby(frame[by]).sum()
    assert_allclose([fit.params, fit.se], [frame["y"].mean(), np.linalg.norm(sums) / len(frame)], rtol=1e-10)


def test_traced_ids_in_a_study():
    def generate(key):
        first, second = jax.random.split(key)
        return {"id": 7 * jax.random.randint(first, (30,), 0, 5), "y": jax.random.normal(second, (30,))}

    study = ap.simulate(generate, {"m": lambda d: ap.fit(POOLED, ap.Grouped(d, "id", shape=(5, 9)), 0.0)}, reps=40)
    assert 0 < study.ok["m"].sum() < 40
    for r in range(40):
        frame = pd.DataFrame(jax.tree.map(np.asarray, study.data(r)))
        groups = (frame["y"] - frame["y"].mean()).groupby(frame["id"])
        assert study.ok["m"][r] == (groups.ngroups == 5 and groups.size().max() <= 9)
        assert not study.ok["m"][r] or np.isclose(study.se["m"][r, 0], np.linalg.norm(groups.sum()) / 30)


def test_mistakes_with_groups():
    frame = panel()
    with pytest.raises(ValueError, match=r"does not read row\['mask'\]"):
        ap.fit(ap.Criterion(lambda mu, row: -jnp.sum((row["y"] - mu) ** 2)), ap.Grouped(frame, "id"), 0.0)
    with pytest.raises(ValueError, match="'age' varies in groups"):
        ap.fit(POOLED, ap.Grouped(frame, "id"), 0.0, cov=ap.Cluster("age"))
    with pytest.raises(ValueError, match=r"'y' has NaN .* in row 17\b"):
        ap.fit(POOLED, ap.Grouped(frame.assign(y=frame["y"].mask(frame.index == 17)), "id"), 0.0)
    with pytest.raises(ValueError, match="too unbalanced"):
        ap.Grouped({"id": np.maximum(np.arange(-100_000, 100_000), 0)}, "id")
