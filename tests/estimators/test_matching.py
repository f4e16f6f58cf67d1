"""Moments by integration, exponential families and minimum distance, against closed forms and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.special
import scipy.stats
from jax.scipy.special import gammaln
from jax.scipy.stats import gamma, norm
from numpy.testing import assert_allclose

import asympt as ap

Y = np.random.default_rng(0).gamma(3.0, 0.5, 200)


def test_gamma_by_its_first_two_moments():
    model = ap.Model(
        lambda t, y: gamma.logpdf(y, t["shape"], scale=1 / t["rate"]), constraints=ap.positive, support=ap.positive
    )
    fit = ap.fit(ap.method_of_moments(model, [lambda y: y, lambda y: y**2]), Y, {"shape": 2, "rate": 1.5})
    mean, variance = Y.mean(), Y.var()
    influence = 2 * mean / variance * (Y - mean) - (mean / variance) ** 2 * ((Y - mean) ** 2 - variance)
    assert_allclose(fit.flat, [mean / variance, mean**2 / variance], rtol=1e-8)
    assert_allclose(fit.se["shape"], np.linalg.norm(influence) / len(Y), rtol=1e-8)


def test_moments_of_a_regression_are_given_the_covariates():
    x, y = np.arange(12.0) / 6 - 1, np.array([0, 0, 1, 0, 0, 1, 0, 1, 1, 0, 1, 1])
    logpdf = lambda b, row: row["y"] * b * row["x"] - jax.nn.softplus(b * row["x"])
    problem = ap.method_of_moments(ap.Model(logpdf, support=ap.finite([0, 1]), response="y"), lambda r: r["x"] * r["y"])
    fit = ap.fit(problem, {"x": x, "y": y, "name": list("abcdefghijkl")}, 0.0)
    assert_allclose(fit.params, scipy.optimize.brentq(lambda b: x @ (y - scipy.special.expit(b * x)), 0, 5), rtol=1e-9)


def test_exponential_family():
    # The gamma law, in θ = (shape − 1, −rate).
    family = ap.ExponentialFamily(
        lambda y: (jnp.log(y), y),
        lambda t: gammaln(t[0] + 1) - (t[0] + 1) * jnp.log(-t[1]),
        constraints=[ap.interval(-1, np.inf), ap.interval(-np.inf, 0)],
    )
    assert_allclose(family.mean([2, -2]), [scipy.special.digamma(3) - np.log(2), 1.5], rtol=1e-12)
    assert_allclose(family.covariance([2, -2]), [[0.3949340668, 0.5], [0.5, 0.75]], rtol=1e-9)
    fit, (shape, _, scale) = ap.fit(family, Y, [0, -1]), scipy.stats.gamma.fit(Y, floc=0)
    assert_allclose(fit.params, [shape - 1, -1 / scale], rtol=1e-9)
    assert_allclose(family.mean(fit.params), [np.log(Y).mean(), Y.mean()], rtol=1e-10)
    assert_allclose(ap.scores(family.matching(), fit.params, Y).sum(0), 0, atol=1e-9)
    with pytest.raises(ValueError, match="2 numbers for 3 natural parameters"):
        ap.fit(family, Y, [0, -1, 0])


def test_minimum_distance_from_a_density():
    y = np.round(Y[:40], 1)
    model = ap.Model(lambda mu, y: norm.logpdf(y, mu, 0.8), support=ap.real)
    fit = ap.fit(ap.MinimumDistance(model), y, 1.4)

    def best(y):
        ranks = (np.arange(len(y)) + 0.5) / len(y)
        law = scipy.stats.norm(scale=0.8)
        return scipy.optimize.brentq(lambda mu: (law.cdf(np.sort(y) - mu) - ranks) @ law.pdf(np.sort(y) - mu), 0.5, 2.5)

    assert_allclose(fit.params, best(y), rtol=1e-9)
    # Adding a copy of a row to a large sample shows its influence.
    large = np.repeat(y, 2000)
    influence = np.array([best(np.append(large, value)) - best(large) for value in y[:2]]) * len(large)
    assert_allclose(fit.influence()[:2, 0], influence, rtol=1e-3)


def test_minimum_distance_has_its_known_efficiency_in_a_study():
    problem, n, reps = ap.MinimumDistance(lambda mu, y: norm.cdf(y - mu)), 200, 1000
    study = ap.simulate(lambda key: jax.random.normal(key, (n,)), {"cvm": lambda y: ap.fit(problem, y, 0.0)}, reps=reps)
    # The influence is proportional to Φ(√2·y) − ½, and its variance is 3·arcsin(2/3)/2.
    expected = np.sqrt(1.5 * np.arcsin(2 / 3) / n)
    assert_allclose(study.estimates["cvm"].std(), expected, rtol=4 / np.sqrt(2 * reps))
    assert_allclose(np.sqrt(np.mean(study.se["cvm"] ** 2)), expected, rtol=0.02)
