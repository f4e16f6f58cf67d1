"""Local power, slopes and the envelope, against closed forms and seeded studies."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from local.densities import cauchy, cells, normal
from scipy import special, stats

import asympt as ap
from asympt import theory

logistic = ap.Model(
    lambda t, y: -jnp.logaddexp(0, y - t) - jnp.logaddexp(0, t - y),
    support=ap.real,
    sample=lambda key, t: t + jax.random.logistic(key),
)
weibull = ap.Model(
    lambda t, y: jnp.log(t["k"] / y) + t["k"] * jnp.log(y / t["s"]) - (y / t["s"]) ** t["k"],
    constraints={"k": ap.positive, "s": ap.positive},
    support=ap.positive,
)
WEIBULL = {"k": 2.0, "s": 3.0}


def positive(y):
    return y > 0


def itself(y):
    return y


def test_cauchy_power_and_sample_size():
    assert theory.local_power(cauchy, 0.0, 3.0) == pytest.approx(0.5641160, abs=1e-7)
    assert theory.local_power(cauchy, 0, 3, alternative="greater") == pytest.approx(0.6831290, abs=1e-7)
    assert theory.local_power(cauchy, 0, -3, alternative="less") == pytest.approx(0.6831290, abs=1e-7)
    assert theory.power_envelope(cauchy, 0.0, 3.0) == pytest.approx(0.6831290, abs=1e-7)
    assert theory.local_power(cauchy, 5.0, [0, -3, 1e9]) == pytest.approx([0.05, 0.5641160, 1], abs=1e-7)
    assert theory.sample_size(cauchy, 0.0, 0.2) == 393
    assert theory.sample_size(cauchy, 0.0, 0.2, alternative="greater") == 310


def test_nuisance_parameters_cost_information():
    k, s, c = 2.0, 3.0, 1 - np.euler_gamma
    information = np.array([[(c**2 + np.pi**2 / 6) / k**2, -c / s], [-c / s, k**2 / s**2]])
    power = lambda df, centrality: stats.ncx2.sf(stats.chi2.isf(0.01, df), df, centrality)
    h = np.array([3.0, -2.0])
    expected = power(2, h @ information @ h)
    assert theory.local_power(weibull, WEIBULL, {"k": 3, "s": -2}, alpha=0.01) == pytest.approx(expected, abs=1e-8)
    for null in ({"k": 2}, "k", lambda t: jnp.log(t["k"] / 2)):
        for shift in (h, {"k": 3.0}):
            found = theory.local_power(weibull, WEIBULL, shift, null=null, alpha=0.01)
            assert found == pytest.approx(power(1, 9 * np.pi**2 / 6 / k**2), abs=1e-8)


def test_a_study_confirms_power_with_a_nuisance():
    n, reps = 4000, 1500
    logs = np.log(3 * np.random.default_rng(0).weibull(2 + 4 / np.sqrt(n), (reps, n)))
    z = 2 * logs - np.log(np.mean(np.exp(2 * logs), 1, keepdims=True))
    score = np.mean(1 + z * (1 - np.exp(z)), 1) * np.sqrt(6 * n) / np.pi
    predicted = theory.local_power(weibull, WEIBULL, {"k": 4.0}, null="k")
    assert np.mean(np.abs(score) > 1.959964) == pytest.approx(predicted, abs=4 * np.sqrt(0.25 / reps))


def test_simplex_and_design():
    p, h = np.array([0.2, 0.3, 0.5]), np.array([1.0, -0.5, -0.5])
    assert theory.local_power(cells, p, h) == pytest.approx(stats.ncx2.sf(stats.chi2.isf(0.05, 2), 2, sum(h**2 / p)))
    with pytest.raises(ValueError, match="sum to 0"):
        theory.local_power(cells, p, np.ones(3))
    logit = ap.Model(
        lambda b, r: r["y"] * (b[0] + b[1] * r["x"]) - jnp.logaddexp(0, b[0] + b[1] * r["x"]),
        support=ap.finite([0, 1]),
        response="y",
    )
    found = theory.sample_size(logit, [0, 0], {"theta[1]": 0.5}, null={"theta[1]": 0}, covariates={"x": [0, 1]})
    assert found == np.ceil(7.848861 * 16 / 0.25)
    half, reps = found // 2, 4000
    a, b = np.random.default_rng(0).binomial(half, special.expit([-0.25, 0.25]), (reps, 2)).T / half
    score = (b - a) / np.sqrt((a + b) * (2 - a - b) / (2 * half))
    assert np.mean(np.abs(score) > 1.959964) == pytest.approx(0.8, abs=4 * np.sqrt(0.16 / reps))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: theory.local_power(weibull, WEIBULL, {"k": 1}, null={"k": 1}), "must satisfy"),
        (lambda: theory.local_power(weibull, WEIBULL, 1.0), "shaped like"),
        (lambda: theory.local_power(weibull, WEIBULL, {"kk": 1}), "Did you mean 'k'"),
        (lambda: theory.local_power(weibull, WEIBULL, {"k": 1}, alternative="less"), "one restriction"),
        (lambda: theory.local_power(cauchy, 0.0, np.nan), "finite"),
        (lambda: theory.local_power(cauchy, 0.0, 1.0, alpha=5), "alpha"),
        (lambda: theory.local_power(cauchy, 0.0, 1.0, null=lambda t: t**2), "no slope"),
        (lambda: theory.sample_size(cauchy, 0.0, -1.0, alternative="greater"), "wrong side"),
        (lambda: theory.sample_size(weibull, WEIBULL, {"s": 1}, null="k"), "within the null"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_sign_test():
    assert theory.slope(positive, normal, 0.0) == pytest.approx(2 * stats.norm.pdf(0), abs=1e-9)
    assert theory.pitman_efficiency(positive, itself, normal, 0.0) == pytest.approx(2 / np.pi, abs=1e-9)
    assert theory.slope(itself, normal, 1e6) == pytest.approx(1, abs=1e-7)


def test_third_lemma_tells_regular_from_shrunken():
    found = theory.third_lemma(positive, normal, 0.5, [1.0, 2.0])
    assert found.mean[:, 0] == pytest.approx(stats.norm.pdf(0.5) * np.array([1, 2]))
    assert found.regular is None
    shrunken = theory.third_lemma(positive, normal, 0.0, 2.0, target=lambda t: 0.5 + t)
    assert shrunken.regular is False
    assert shrunken.bias == pytest.approx([2 * stats.norm.pdf(0) - 2])
    estimator = theory.convolution_bound(normal, 0.0)
    assert theory.third_lemma(estimator, normal, 0.0, 2.0).regular
    with pytest.raises(ValueError, match="another law"):
        theory.third_lemma(estimator, normal, 1.0, 2.0)


def test_the_cauchy_score_test_is_only_locally_best():
    score = theory.power_gap(lambda y: y / (1 + y**2), cauchy, 0.0, [1.0, 3.0])
    assert score.laump
    assert not score.aump
    assert theory.power_gap(itself, normal, 0.0, [1.0, 3.0]).aump
    sign = theory.power_gap(positive, normal, 0.0, 2.0)
    assert not sign.amp.any()
    assert sign.gap == pytest.approx(np.diff(special.ndtr(np.array([np.sqrt(8 / np.pi), 2]) - 1.6448536)), abs=1e-7)


def test_studies_confirm_slopes_and_the_envelope_at_the_logistic():
    n = 400
    sign, mean = lambda y: jnp.mean(y > 0), jnp.mean
    found = theory.pitman_efficiency(sign, mean, logistic, 0.0, n=n, reps=4000)
    assert found == pytest.approx(np.pi**2 / 12, abs=4 * found.error)
    assert 0.005 < found.error < 0.03
    test = lambda y: jnp.sum(jnp.tanh(y / 2)) > 1.6448536 * np.sqrt(n / 3)
    gap = theory.power_gap(test, logistic, 0.0, [2.0, 4.0], n=n, reps=4000)
    assert np.all(np.abs(gap.gap) < 4 * gap.error)
    assert gap.aump
    assert "not proof" in repr(gap)
