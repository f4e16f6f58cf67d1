"""Log-densities, tails and samplers of the ready models against SciPy, without fitting."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import asympt as ap
from asympt import models

quickly_compiled = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
X, BETA, ETA = np.array([1.0, 2.0]), np.array([0.5, 0.25]), 1.0
PLACED = {"mu": 3.0, "sigma": 2.0}
CUTS, UTILITIES = np.array([-1.0, 0.5, 2.0]), np.array([[0.5, -1.0], [0.25, 0.1]])


def _table(values, probabilities):
    return stats.rv_discrete(values=(values, probabilities))


class _Mixture(stats.rv_continuous):
    def _pdf(self, y):
        return 0.3 * stats.norm.pdf(y, -2, 0.5) + 0.7 * stats.norm.pdf(y, 1, 2)

    def _cdf(self, y):
        return 0.3 * stats.norm.cdf(y, -2, 0.5) + 0.7 * stats.norm.cdf(y, 1, 2)


LAWS = {
    "normal": (models.normal("y"), PLACED, stats.norm(3, 2)),
    "laplace": (models.laplace("y"), PLACED, stats.laplace(3, 2)),
    "cauchy": (models.cauchy(x="x"), {"beta": BETA, "sigma": 2.0}, stats.cauchy(ETA, 2)),
    "t": (models.student_t("y"), PLACED | {"df": 2.5}, stats.t(2.5, 3, 2)),
    "gamma": (models.gamma("y"), {"shape": 0.7, "rate": 1e-6}, stats.gamma(0.7, scale=1e6)),
    "beta": (models.beta("y"), {"a": 0.8, "b": 4.0}, stats.beta(0.8, 4)),
    "weibull": (models.weibull("y"), {"shape": 1.7, "scale": 30.0}, stats.weibull_min(1.7, scale=30)),
    "gev": (models.gev("y"), PLACED | {"xi": 0.3}, stats.genextreme(-0.3, 3, 2)),
    "gumbel": (models.gev("y"), PLACED | {"xi": 0.0}, stats.gumbel_r(3, 2)),
    "mixture": (
        models.normal_mixture(2, "y"),
        {"weights": np.array([0.3, 0.7]), "mu": np.array([-2.0, 1]), "sigma": np.array([0.5, 2])},
        _Mixture(),
    ),
    "logistic": (models.logistic(), {"beta": BETA}, stats.bernoulli(special.expit(ETA))),
    "probit": (models.probit(offset="o"), {"beta": BETA}, stats.bernoulli(special.ndtr(ETA - 0.5))),
    "poisson": (models.poisson(), {"beta": BETA}, stats.poisson(np.e)),
    "negbin": (models.negative_binomial(), {"beta": BETA, "alpha": 0.5}, stats.nbinom(2, 2 / (2 + np.e))),
    "negbin at 0": (models.negative_binomial(), {"beta": BETA, "alpha": 0.0}, stats.poisson(np.e)),
    "ordinal": (
        models.ordinal([1, 2, 3, 5], link="probit"),
        {"beta": BETA, "cuts": CUTS},
        _table([1, 2, 3, 5], np.diff(np.r_[0, special.ndtr(CUTS - ETA), 1])),
    ),
    "multinomial": (
        models.multinomial(3),
        {"beta": UTILITIES},
        _table([0, 1, 2], special.softmax([0, *X @ UTILITIES])),
    ),
    "truncated": (models.truncated(models.normal("y"), lower=23, upper=25), PLACED, stats.truncnorm(10, 11, 3, 2)),
}


def _row(y):
    return {"y": y, "x": X, "o": -0.5}


@pytest.mark.parametrize("name", LAWS)
def test_density_tails_and_sampler(name):
    model, theta, law = LAWS[name]
    y, n = law.ppf(np.array([1e-4, 0.1, 0.3, 0.5, 0.9, 0.9999])), 20_000
    functions = [model.logpdf, *([model.logcdf, model.logsf] if model.logcdf else [])]
    found = quickly_compiled(jax.vmap(lambda y: [f(theta, _row(y)) for f in functions]))(y)
    discrete = hasattr(law, "pmf")
    for ours, expected in zip(found, [law.logpmf if discrete else law.logpdf, law.logcdf, law.logsf], strict=False):
        np.testing.assert_allclose(ours, expected(y), rtol=1e-10)
    if model.sample is not None:
        draw = lambda seed: model.sample(jax.random.key(seed), theta, _row(0.0))
        draws = np.asarray(quickly_compiled(jax.vmap(draw))(np.arange(n)))
        below = law.cdf(y).clip(max=1)
        assert np.all(np.abs((draws[:, None] <= y).mean(0) - below) <= 4.5 * np.sqrt(below * (1 - below) / n) + 1e-12)


def test_censored_counts_sum_to_one():
    model = models.censored(models.truncated(models.poisson(), lower=0), upper=4)
    found = quickly_compiled(jax.vmap(lambda y: model.logpdf({"beta": BETA}, _row(y))))(np.arange(6.0))
    law = stats.poisson(np.e)
    np.testing.assert_allclose(np.exp(found), np.r_[0, law.pmf([1, 2, 3]), law.sf(3), 0] / law.sf(0), rtol=1e-12)


@pytest.mark.parametrize(
    ("logpdf", "support", "law", "limits"),
    [
        (
            lambda s, y: jax.scipy.stats.norm.logpdf(y, 1e6, s),
            ap.real,
            lambda s: stats.norm(1e6, s),
            [1e6 + 1, 1e6 + 60],
        ),
        (lambda s, y: jax.scipy.stats.gamma.logpdf(y, s / 5), ap.positive, lambda s: stats.gamma(s / 5), [1e-5, 40]),
        (lambda s, y: jax.scipy.stats.poisson.logpmf(y, s), ap.counts, stats.poisson, [1, 30]),
    ],
)
def test_any_model_has_tails_by_integration(logpdf, support, law, limits):
    plain = ap.Model(lambda s, row: logpdf(s, row["y"]), support=support, response="y")
    term = jax.value_and_grad(models.censored(plain, event="seen").logpdf)
    value, slope = quickly_compiled(jax.vmap(lambda y: term(3.0, {"y": y, "seen": 0})))(np.array(limits, float))
    np.testing.assert_allclose(value, law(3).logsf(limits), rtol=1e-8)
    np.testing.assert_allclose(slope, (law(3.00001).logsf(limits) - law(2.99999).logsf(limits)) / 2e-5, rtol=1e-6)


def test_a_density_without_its_constant_has_no_tails():
    model = models.truncated(ap.Model(lambda p, y: jnp.log(p) + 0 * y, support=ap.finite([1, 2, 3])), lower=1)
    assert model.logpdf(1 / 3, 2.0) == pytest.approx(np.log(0.5))
    assert np.isnan(model.logpdf(0.5, 2.0))
    with pytest.raises(ValueError, match="`logcdf` or `logsf`"):
        models.censored(ap.Model(lambda theta, y: -y), upper=1)


def test_censoring_rules_simulate():
    n, key, theta = 20_000, jax.random.key(0), {"shape": 1.0, "scale": 1.0}
    rule = lambda key, row: 3 * jax.random.exponential(key)
    data = models.censored(models.weibull("t"), event="seen", rule=rule).simulate(key, theta, {"id": np.arange(n)})
    # The first of two exponential times, of rates 1 and ⅓.
    assert np.mean(np.asarray(data["seen"])) == pytest.approx(0.75, abs=4 * np.sqrt(0.75 * 0.25 / n))
    assert stats.kstest(np.asarray(data["t"]), stats.expon(scale=0.75).cdf).pvalue > 1e-4
    with pytest.raises((ValueError, TypeError), match="pass `rule`"):
        models.censored(models.weibull("t"), event="seen").simulate(key, theta, {"id": np.arange(n)})


def test_tobit_has_an_atom():
    n, model, theta = 20_000, models.tobit(), {"beta": np.zeros(1), "sigma": 1.0}
    y = np.asarray(model.simulate(jax.random.key(0), theta, {"x": np.ones((n, 1))})["y"])
    assert np.mean(y == 0) == pytest.approx(0.5, abs=4 * 0.5 / np.sqrt(n))
    # Amemiya (1973), at a standardised limit of 0.
    phi = stats.norm.pdf(0)
    information = ap.expected_information(model, theta, {"x": np.ones((1, 1))})
    np.testing.assert_allclose(information, [[0.5 + 2 * phi**2, phi], [phi, 1]], rtol=1e-8)
