import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats as jstats
from matplotlib.figure import Figure
from scipy import integrate, special, stats

import asympt as ap
from asympt import bayes
from asympt.plot import posterior as plot_posterior

COIN = ap.Model(lambda p, y: y * jnp.log(p) + (1 - y) * jnp.log1p(-p), constraints=ap.interval(0, 1))
NORMAL = ap.Model(lambda t, y: jstats.norm.logpdf(y, t["mu"], t["sigma"]), constraints={"sigma": ap.positive})
LINEAR = ap.Model(lambda beta, row: jstats.norm.logpdf(row["y"], row["x"] @ beta))
START = {"mu": 0.0, "sigma": 1.0}
SAMPLE = np.random.default_rng(0).normal(3, 2, 12)


def tosses(heads, n):
    return np.arange(n) < heads


def jeffreys(p):
    return jstats.beta.logpdf(p, 0.5, 0.5)


def reference_prior(theta):
    return -jnp.log(theta["sigma"])


def test_known_values_for_a_coin():
    found, exact = bayes.posterior(COIN, tosses(30, 100), 0.5), stats.beta(31, 71)
    assert found.log_evidence == pytest.approx(-63.2572162, abs=1e-7)
    assert (found.params, found.se) == pytest.approx((exact.mean(), exact.std()), rel=1e-9)
    np.testing.assert_allclose(found.confint(0.9)[0], exact.interval(0.9), atol=2e-6)
    assert [found.cdf(p)[0] for p in (-1.0, 0.25, 2.0)] == pytest.approx([0, exact.cdf(0.25), 1], abs=2e-5)
    assert found.expect(jnp.log) == pytest.approx(special.digamma(31) - special.digamma(102))
    assert bayes.total_variation(found) == pytest.approx(0.0242712, abs=1e-7)
    assert bayes.total_variation(found, ap.Estimate(0.3, cov=0.0021)) == pytest.approx(0.0242712, abs=1e-7)
    assert "quadrature" in found.summary()


def test_concentration():
    table = bayes.concentration(COIN, np.tile(tosses(3, 10), 100), 0.5, sizes=[100, 1000], truth=0.3, radius=0.05)
    np.testing.assert_allclose(table["total_variation"], [0.0242712, 0.0074215], atol=1e-7)
    np.testing.assert_allclose(table["scaled_gap"], [10 * 0.4 / 102, 1000**0.5 * 0.4 / 1002], rtol=1e-6)
    exact = stats.beta([31, 301], [71, 701])
    np.testing.assert_allclose(table["outside"], exact.cdf(0.25) + exact.sf(0.35), atol=3e-5)


def test_concentration_of_a_series():
    ar1, y = ap.Joint(lambda t, y: -0.5 * (y[1:] - t * y[:-1]) ** 2), np.random.default_rng(0).normal(size=50)
    table, lags = bayes.concentration(ar1, y, 0.0, sizes=[20]), y[:19]
    np.testing.assert_allclose(table[["mean", "sd"]], [[y[1:20] @ lags / (lags @ lags), (lags @ lags) ** -0.5]])


def test_two_priors_and_a_posterior_without_a_mode():
    flat, other = (bayes.posterior(COIN, tosses(0, 20), 0.5, prior) for prior in (None, jeffreys))
    assert other.log_evidence == pytest.approx(special.betaln(0.5, 20.5) - np.log(np.pi), abs=1e-7)
    p, q = stats.beta(1, 21), stats.beta(0.5, 20.5)
    x = np.geomspace(1e-3, 0.5, 200_001)
    assert bayes.total_variation(flat, other) == pytest.approx(np.max(q.cdf(x) - p.cdf(x)), abs=1e-6)


def test_laplace_beside_bic():
    found = bayes.laplace(COIN, tosses(30, 100), 0.5, jeffreys)
    p = 29.5 / 99
    variance = p * (1 - p) / 99
    height = 29.5 * np.log(p) + 69.5 * np.log1p(-p) - np.log(np.pi)
    assert (found.params, found.cov[0, 0]) == pytest.approx((p, variance))
    assert found.log_evidence == pytest.approx(height + np.log(2 * np.pi * variance) / 2)
    assert found.bic == pytest.approx(np.log(100) - 60 * np.log(0.3) - 140 * np.log(0.7))
    assert found.sandwich().cov[0, 0] == pytest.approx(0.0021) and "BIC" in found.summary()


@pytest.mark.parametrize("unit", [1.0, 1e7])
def test_improper_prior_gives_students_t_in_any_units(unit):
    y = SAMPLE * unit
    found = bayes.posterior(NORMAL, y, {"mu": 0.0, "sigma": unit}, reference_prior)
    scale = np.sqrt(11 * y.var(ddof=1) / stats.chi2(11).isf([0.025, 0.975]))
    np.testing.assert_allclose(found.confint(), [stats.t(11, y.mean(), stats.sem(y)).interval(0.95), scale], rtol=1e-4)
    assert found.se["mu"] == pytest.approx(stats.sem(y) * (11 / 9) ** 0.5, rel=1e-5)


def test_fixed_parameter():
    found = bayes.posterior(NORMAL, SAMPLE, START, fixed={"sigma": 2.0})
    exact = stats.norm(SAMPLE.mean(), 2 / 12**0.5)
    np.testing.assert_allclose(found.confint(), [exact.interval(0.95), (2, 2)], rtol=1e-5)
    assert found.se["sigma"] == 0 and bayes.total_variation(found) < 1e-8


def test_missing_moments_and_improper_posteriors_are_reported():
    with pytest.warns(ap.FitWarning, match="too heavy"):
        found = bayes.posterior(NORMAL, SAMPLE[:3], START, reference_prior)
    assert found.ok and not found.se_ok and np.isnan(found.se["mu"])
    expected = stats.t(2, SAMPLE[:3].mean(), stats.sem(SAMPLE[:3])).interval(0.95)
    np.testing.assert_allclose(found.confint()[0], expected, rtol=1e-3)
    with pytest.warns(ap.FitWarning, match="improper"):
        found = bayes.posterior(COIN, tosses(5, 5), 0.5, lambda p: -jnp.log(p) - jnp.log1p(-p))
    assert not found.ok and np.isnan(found.confint()).all() and np.isnan(found.log_evidence)


@pytest.mark.parametrize(
    ("logpdf", "y"),
    [(lambda t, y: -jnp.log1p((y - t) ** 2), [-8.0, 9.0, 9.5, -8.4]), (lambda t, y: -jnp.abs(y - t), [0.0, 1, 3, 7])],
    ids=["two modes", "kinks"],
)
def test_awkward_shapes(logpdf, y):
    found, x = bayes.posterior(ap.Model(logpdf), y, 2.0), np.linspace(-400, 400, 400_001)
    height = np.exp(np.sum(logpdf(x[:, None], np.array(y)[None, :]), 1))
    mass = integrate.trapezoid(height, x)
    assert (found.log_evidence, found.params) == pytest.approx((np.log(mass), x @ height / height.sum()), abs=1e-4)


def regression(d):
    rng = np.random.default_rng(d)
    x = rng.normal(size=(40, d)) + 1
    y = x.sum(1) + rng.normal(size=40)
    cov = np.linalg.inv(x.T @ x + np.eye(d))
    evidence = stats.multivariate_normal(cov=np.eye(40) + x @ x.T).logpdf(y)
    return {"x": x, "y": y}, cov @ x.T @ y, cov, evidence


@pytest.mark.parametrize(("d", "method", "tolerance"), [(3, "quadrature", 5e-4), (8, "importance", 0.1)])
def test_conjugate_regression(d, method, tolerance):
    data, mean, cov, evidence = regression(d)
    found, sd = bayes.posterior(LINEAR, data, np.zeros(d), jstats.norm.logpdf), np.sqrt(np.diag(cov))
    assert found.method == method and found.log_evidence == pytest.approx(evidence, abs=tolerance / 10)
    standardised = (found.confint() - mean[:, None]) / sd[:, None]
    np.testing.assert_allclose(standardised, [[-1.959964, 1.959964]] * d, atol=tolerance)
    # Two normals with one covariance are 2Φ(Δ/2) − 1 apart.
    shifted = ap.Estimate(mean + np.linalg.cholesky(cov)[:, 0], cov=cov)
    assert bayes.total_variation(found, shifted) == pytest.approx(2 * stats.norm.cdf(0.5) - 1, abs=min(tolerance, 0.02))


def test_simplex_gives_dirichlet():
    model = ap.Model(lambda p, y: jnp.log(p[y]), constraints=ap.simplex)
    y, alpha = np.repeat([0, 1, 2], [2, 3, 5]), np.array([3, 4, 6])
    found = bayes.posterior(model, y, np.ones(3) / 3, lambda p: np.log(2))
    np.testing.assert_allclose(found.confint(), np.transpose(stats.beta(alpha, 13 - alpha).interval(0.95)), atol=4e-3)
    assert found.log_evidence == pytest.approx(np.log(2) + special.gammaln(alpha).sum() - special.gammaln(13), abs=2e-3)


def test_importance_sampling_reports_tails_that_it_cannot_cover():
    data, *_ = regression(8)
    data["x"][:, 4:] = 0
    with pytest.warns(ap.FitWarning, match="Pareto k"):
        found = bayes.posterior(LINEAR, data, np.zeros(8), lambda beta: -0.6 * jnp.log1p(beta**2))
    assert not found.ok and found.pareto_k > 0.7


def test_draws_in_the_forms_that_samplers_give():
    mcmc = types.SimpleNamespace(get_samples=lambda: {"p": np.random.default_rng(0).beta(31, 71, 4000)})
    found = bayes.posterior(COIN, tosses(30, 100), 0.5, draws=mcmc)
    assert found.params == pytest.approx(mcmc.get_samples()["p"].mean())
    assert found.log_evidence == pytest.approx(-63.2572162, abs=1e-3)
    assert bayes.total_variation(found) == pytest.approx(0.0242712, abs=0.005)
    chains = np.reshape(mcmc.get_samples()["p"], (2, -1))
    again = bayes.posterior(COIN, tosses(30, 100), 0.5, draws=types.SimpleNamespace(position=chains))
    np.testing.assert_allclose(again.confint()[0], np.quantile(chains, [0.025, 0.975], method="hazen"))
    with pytest.raises(ValueError, match="natural scale"):
        bayes.posterior(COIN, tosses(30, 100), 0.5, draws=special.logit(chains))


@pytest.mark.parametrize("fault", ["another posterior", "too narrow", "a chain apart", "far away"])
def test_draws_that_have_not_converged_are_not_ok(fault):
    rng = np.random.default_rng(0)
    draws = {
        "another posterior": rng.beta(35, 67, 4000),
        "too narrow": rng.beta(124, 284, 4000),
        "a chain apart": np.sort(rng.beta(31, 71, 4000)),
        "far away": rng.beta(9e6, 1e6, 4000),
    }
    with pytest.warns(ap.FitWarning, match="not converged"):
        found = bayes.posterior(COIN, tosses(30, 100), 0.5, draws=draws[fault])
    assert not found.ok and np.isnan(found.params)


def test_credible_intervals_cover_if_the_model_is_right_or_with_the_sandwich():
    model = ap.Model(lambda rate, y: jnp.log(rate) - rate * y, constraints=ap.positive)

    def generate(key):
        e = jax.random.exponential(key, (2, 200))
        return {"right": 2 * e[0], "wrong": e.sum(0)}

    def credible(y):
        return bayes.posterior(model, y, 1.0, lambda rate: -jnp.log(rate))

    estimators = {
        "right": lambda data: credible(data["right"]),
        "wrong": lambda data: credible(data["wrong"]),
        "sandwich": lambda data: credible(data["wrong"]).sandwich(),
    }
    table = ap.simulate(generate, estimators, truth=0.5, reps=3000).summary().set_index("estimator")
    expected = np.array([0.95, 0.994425, 0.95])
    assert not table["failed"].any()
    assert np.all(np.abs(table["coverage"] - expected) < 3.5 * np.sqrt(expected * (1 - expected) / 3000))


def test_refusals():
    with pytest.raises(ValueError, match="limited to 3 parameters"):
        bayes.posterior(LINEAR, regression(8)[0], np.zeros(8), jstats.norm.logpdf, method="quadrature")
    with pytest.raises(ValueError, match="limited to 1,000,000 nodes"):
        bayes.posterior(NORMAL, SAMPLE, START, reference_prior, nodes=5000)
    with pytest.raises(ValueError, match="log prior is -inf at `init`"):
        bayes.posterior(NORMAL, SAMPLE, START, lambda t: jstats.uniform.logpdf(t["mu"], 1, 2))
    with pytest.raises(TypeError, match="not a criterion"):
        bayes.laplace(ap.Criterion(lambda t, y: -((y - t) ** 2)), SAMPLE, 0.0)


def test_the_plot_shows_the_marginal_density():
    ax = plot_posterior(bayes.posterior(COIN, tosses(30, 100), 0.5), ax=Figure().subplots())
    for line, law in zip(ax.lines, [stats.beta(31, 71), stats.norm(0.3, 0.0021**0.5)], strict=True):
        np.testing.assert_allclose(line.get_ydata(), law.pdf(line.get_xdata()), atol=0.01)
