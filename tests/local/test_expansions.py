"""Divergences, quadratic-mean differentiability, contiguity, LAN and reweighting."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import asympt as ap
from asympt import theory

gaussian = ap.Model(
    lambda t, y: -0.5 * ((y - t[0]) / t[1]) ** 2 - jnp.log(t[1]) - 0.5 * np.log(2 * np.pi), support=ap.real
)
laplace = ap.Model(
    lambda t, y: -jnp.abs(y - t) - np.log(2), support=ap.real, sample=lambda key, t: t + jax.random.laplace(key)
)
uniform = ap.Model(
    lambda t, y: jnp.where(y <= t, -jnp.log(t), -jnp.inf),
    constraints=ap.positive,
    support=lambda t: ap.interval(0, t),
    sample=lambda key, t: t * jax.random.uniform(key),
)
coin = ap.Model(
    lambda p, y: jnp.log(jnp.where(y == 1, p, 1 - p)), constraints=ap.interval(0, 1), support=ap.finite([0, 1])
)


@pytest.mark.parametrize(
    ("a", "s", "b", "t"), [(0, 1, 1, 1), (0, 1, 3, 0.2), (5, 1, 5 + 1e-6, 1), (0, 1, 0.3, 1e-5), (0, 1, 80, 1)]
)
def test_divergences_of_normal_laws(a, s, b, t):
    p, q = gaussian.at([a, s]), gaussian.at([b, t])
    square = -np.expm1(np.log(2 * s * t / (s**2 + t**2)) / 2 - (a - b) ** 2 / (4 * (s**2 + t**2)))
    assert theory.hellinger(p, q) == pytest.approx(np.sqrt(square), rel=1e-7)
    kl = np.log(t / s) + (s**2 - t**2 + (a - b) ** 2) / (2 * t**2)
    assert theory.kl_divergence(p, q) == pytest.approx(kl, rel=1e-7, abs=0)
    crossings = np.roots([1 / t**2 - 1 / s**2, 2 * (a - b) / s**2, 2 * np.log(t / s) - (a - b) ** 2 / s**2]) + b
    variation = abs(np.diff(stats.norm.cdf(crossings, a, s) - stats.norm.cdf(crossings, b, t), prepend=0)[-1])
    assert theory.total_variation(p, q) == pytest.approx(variation, rel=1e-7)
    assert theory.hellinger(p, p) < 1e-12


def test_supports_and_atoms_count():
    narrow, wide = uniform.at(1.0), uniform.at(4.0)
    assert theory.kl_divergence(narrow, wide) == pytest.approx(np.log(4))
    assert theory.kl_divergence(wide, narrow) == np.inf
    assert theory.hellinger(narrow, wide) == pytest.approx(np.sqrt(0.5))
    assert theory.total_variation(coin.at(0.2), 0.5 * coin.at(0.9) + 0.5 * uniform.at(2.0)) == pytest.approx(0.75)
    with pytest.raises(TypeError, match="two laws"):
        theory.hellinger(uniform, wide)


@pytest.mark.parametrize(
    ("model", "theta", "rate"), [(laplace, 1.0, 3), (uniform, 2.0, 1), (uniform, 1e-7, 1), (coin, 0.001, 4)]
)
def test_quadratic_mean_remainders(model, theta, rate):
    found = theory.qmd(model, theta)
    assert found.rate == pytest.approx(rate, abs=0.03)
    assert found.holds == (rate > 2)
    assert "not proof" in repr(found)


def test_contiguity_of_a_moving_edge():
    found = theory.contiguity(uniform, 2.0, 1.0, rate=1)
    assert (found.contiguous, found.reverse) == (False, True)
    assert found.mean_ratio[-1] == pytest.approx(np.exp(-0.5), rel=1e-5)
    assert not theory.contiguity(uniform, 2.0, -1.0).contiguous
    with pytest.warns(ap.FitWarning, match="says little"):
        study = theory.reweight(jnp.max, uniform, 2.0, [1.0, -1.0], n=500, rate=1, reps=2000)
    assert study.mean_ratio == pytest.approx([found.mean_ratio[-1], 1], abs=4 * np.sqrt(0.65 / 2000))


def test_contiguity_of_a_regular_model():
    found = theory.contiguity(gaussian, [0, 1], [2, 0])
    assert found.mutual
    assert found.affinity == pytest.approx(np.exp(-0.5), rel=1e-6)
    assert not theory.contiguity(gaussian, [0, 1], [2, 0], rate=0.45).contiguous


def test_a_kink_slows_the_remainder_but_keeps_the_limit():
    reps = 2000
    found = theory.lan(laplace, 0.0, 1.5, n=[50, 800], reps=reps)
    assert found.precision.item() == pytest.approx(1)
    assert found.rate == pytest.approx(0.25, abs=0.07)
    logs = found.expansions[800].log_ratio
    assert logs.mean() == pytest.approx(-1.125, abs=4 * 1.5 / np.sqrt(reps))
    assert logs.var() == pytest.approx(2.25, rel=4 * np.sqrt(2 / reps))
    assert "limit" in repr(found)


def test_autoregression():
    ar1 = ap.Joint(lambda t, y: -0.5 * (y - t * jnp.concatenate([jnp.zeros(1), y[:-1]])) ** 2)

    def draw(key, n):
        return jax.lax.scan(lambda last, e: (0.6 * last + e,) * 2, 0.0, jax.random.normal(key, (n,)))[1]

    found = theory.lan(ar1, 0.6, 1.0, n=2000, draw=draw, reps=1000)
    assert found.precision.item() == pytest.approx(1 / (1 - 0.36), abs=4 * found.precision_error.item())
    assert found.precision_error.item() < 0.01
    y = np.random.default_rng(0).normal(size=49)
    one = theory.lan_expansion(ar1, 0.6, 1.0, y)
    assert one.central.item() == pytest.approx((y[1:] - 0.6 * y[:-1]) @ y[:-1] / 7)
    assert one.log_ratio == pytest.approx(one.central.item() - y[:-1] @ y[:-1] / 98)
    with pytest.raises(ValueError, match="draw"):
        theory.lan(ar1, 0.6, 1.0)


def test_a_study_confirms_lan_for_changing_volatility():
    """In ARCH(1) at θ = 0 a term's score is x²(y² − 1)/2 for the last value x, so the precision is 3/2."""
    arch = ap.Joint(lambda t, y: jax.scipy.stats.norm.logpdf(y[1:], 0, jnp.sqrt(1 + t * y[:-1] ** 2)))
    found = theory.lan(arch, 0.0, 0.5, n=4000, draw=lambda key, n: jax.random.normal(key, (n,)), reps=1000)
    assert found.precision.item() == pytest.approx(1.5, abs=4 * found.precision_error.item())
    logs = found.expansions[4000].log_ratio
    assert logs.mean() == pytest.approx(-found.variance / 2, abs=4 * logs.std() / np.sqrt(1000))
    assert logs.var() == pytest.approx(found.variance, rel=4 * np.sqrt(2 / 1000))


def test_autoregression_by_integration():
    step = ap.Model(lambda t, r: jax.scipy.stats.norm.logpdf(r["y"], t * r["lag"]), support=ap.real, response="y")
    stationary = {"lag": gaussian.at([0, 1 / np.sqrt(1 - 0.36)])}
    assert ap.theory.convolution_bound(step, 0.6, covariates=stationary).meat.item() == pytest.approx(1.5625, abs=1e-8)


def test_reweighting_confirms_the_third_lemma():
    n, h = 400, np.array([0.0, 0.5, 1.0])
    study = theory.reweight(jnp.mean, laplace, 0.0, h, n=n, reps=4000)
    predicted = theory.third_lemma(lambda y: y, laplace, 0.0, h)
    means, errors = study.expect(np.sqrt(n) * study.estimates)
    assert predicted.regular
    assert np.all(np.abs(means - predicted.mean) < 4 * errors)
    variance, error = study.expect((np.sqrt(n) * study.estimates - predicted.mean[2]) ** 2)
    assert variance[2] == pytest.approx(predicted.cov[0], abs=4 * error[2, 0])
    assert study.ess / 4000 == pytest.approx(np.exp(-(h**2)), rel=0.2)
