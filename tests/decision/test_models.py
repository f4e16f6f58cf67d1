import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats as jstats
from scipy import integrate, special, stats

import asympt as ap
from asympt import decision

COIN = ap.Model(
    lambda p, y: jnp.log(jnp.where(y == 1, p, 1 - p)), constraints=ap.interval(0, 1), support=ap.finite([0, 1])
)
POISSON = ap.Model(lambda rate, y: jstats.poisson.logpmf(y, rate), constraints=ap.positive, support=ap.counts)
NORMAL = ap.Model(lambda mean, y: jstats.norm.logpdf(y, mean), support=ap.real)
SPHERICAL = ap.Model(
    lambda mean, y: jstats.norm.logpdf(y, mean).sum(),
    sample=lambda key, mean: mean + jax.random.normal(key, mean.shape),
)
GRID = np.linspace(0, 1, 11)


def shrunk(y):
    return (y.sum() + 2.5) / 30


def test_a_simulated_risk_that_is_infinite_is_not_given_as_a_number():
    model = ap.Model(lambda mu, y: jstats.cauchy.logpdf(y, mu), sample=lambda key, mu: mu + jax.random.cauchy(key))
    with pytest.warns(ap.FitWarning, match="may be infinite"):
        found = decision.risk(model, jnp.mean, [0.0], lambda mu, a: jnp.abs(a - mu), n=3)
    assert np.isnan(found.risk).all()
    # The mean is Cauchy too, and E|X|^p = 1/cos(πp/2) for p < 1.
    finite = decision.risk(model, jnp.mean, [0.0], lambda mu, a: jnp.abs(a - mu) ** 0.4, n=3)
    assert abs(finite.risk[0] - 1 / np.cos(0.2 * np.pi)) < 4 * finite.error[0]


def test_exact_risks_and_dominance():
    found = decision.dominance(COIN, jnp.mean, shrunk, GRID, n=25)
    assert (found.verdict, found.first.method) == ("neither", "exact")
    np.testing.assert_allclose(found.first.risk, GRID * (1 - GRID) / 25, atol=1e-14)
    np.testing.assert_allclose(found.second.risk, 1 / 144)
    counts = decision.dominance(POISSON, lambda y: y[0], jnp.mean, [0.5, 3.0], n=2)
    assert (counts.verdict, counts.first.method) == ("second", "exact")
    np.testing.assert_allclose(counts.difference.risk, [0.25, 1.5])


def test_a_rule_that_depends_on_order_is_simulated():
    found = decision.risk(COIN, lambda y: y[:5].mean(), [0.3, 0.5], n=25)
    assert found.method == "simulation" and np.all(np.abs(found.risk - [0.042, 0.05]) < 3.5 * found.error)
    with pytest.raises(ValueError, match="limited to 300,000"):
        decision.risk(COIN, lambda y: y[:5].mean(), [0.3], n=25, method="exact")


def test_a_failing_rule_has_no_risk():
    with pytest.warns(ap.FitWarning, match="fails on some samples"):
        found = decision.risk(COIN, lambda y: y[0] / y.sum(), [0.5, 1.0], lambda p, a: abs(a - p) > 0.9, n=2)
    assert np.isnan(found.risk[0]) and found.risk[1] == 0


def test_hodges_by_quadrature():
    found = decision.risk(NORMAL, lambda x: jnp.where(jnp.abs(x) > 10**0.5, x, 0.0), [0.0, 1.0, 3.0, 10.0])
    assert found.method == "quadrature"
    np.testing.assert_allclose(found.risk, [0.01856614, 1.08357126, 5.57954377, 1.0], atol=2e-8)


def test_james_stein_dominates():
    grid = [np.zeros(5), np.ones(5), np.full(5, 3.0)]
    found = decision.dominance(SPHERICAL, lambda x: x * (1 - 3 / jnp.sum(x * x)), lambda x: x, grid)
    assert found.verdict == "first" and abs(found.first.risk[0] - 2) < 3.5 * found.first.error[0]


def test_binomial_minimax_and_its_least_favourable_prior():
    grid = np.linspace(0, 1, 201)
    coin = decision.experiment(COIN, grid, n=25)
    found = coin.minimax()
    assert (found.lower, found.risk) == pytest.approx((1 / 144, 1 / 144), rel=1e-9)
    np.testing.assert_allclose(found.rule, (coin.outcomes.sum(1) + 2.5) / 30, atol=1e-6)
    # The data see a prior only through its first 26 moments.
    moments = [stats.beta(2.5, 2.5).moment(k) for k in range(1, 27)]
    np.testing.assert_allclose(found.prior @ grid[:, None] ** np.arange(1, 27), moments, rtol=1e-5)
    assert found.rule[coin.locate(np.arange(25) % 5 == 1)] == pytest.approx(7.5 / 30)
    assert coin.bayes_rule(lambda p: jstats.beta.logpdf(p, 2.5, 2.5)).risk == pytest.approx(1 / 144, rel=1e-4)


def test_bounded_normal_mean():
    bounded = decision.experiment(NORMAL, np.linspace(-1, 1, 21))
    found = bounded.minimax()
    assert (found.lower, found.risk) == pytest.approx((0.4495995, 0.4495995), abs=1e-7)
    np.testing.assert_allclose(found.prior[[0, -1]], 0.5, atol=1e-6)
    np.testing.assert_allclose(found.rule, np.tanh(bounded.outcomes[:, 0]), atol=1e-5)
    sign = bounded.minimax(lambda mean, a: a * mean < -0.45, [-1, 1])
    assert sign.risk == pytest.approx(stats.norm.cdf(-0.5), abs=2e-4)


def test_a_support_that_moves():
    uniform = ap.Model(lambda top, y: -jnp.log(top) + 0 * y, support=lambda top: ap.interval(0, top))
    np.testing.assert_allclose(decision.experiment(uniform, [1.0, 2.0, 4.0]).probs[2], [0.25, 0.25, 0.5])


def test_bayes_estimator_and_its_average_risk():
    grid = np.linspace(-6, 6, 49)
    estimator = decision.bayes_estimator(NORMAL, grid, jstats.norm.logpdf)
    assert estimator([1.0, 2.0, 3.0]) == pytest.approx(1.5)
    average = decision.risk(NORMAL, estimator, grid, n=3, reps=4000).average(jstats.norm.logpdf)
    assert abs(average - 0.25) < 3.5 * average.error
    median = decision.bayes_estimator(COIN, np.linspace(0, 1, 401), lambda p: 0.0, lambda p, a: abs(p - a))
    assert median([1, 1, 1]) == pytest.approx(0.5**0.25, abs=1 / 400)


def test_a_design():
    model = ap.Model(
        lambda b, row: jax.nn.log_sigmoid((2 * row["y"] - 1) * b * row["x"]), support=ap.finite([0, 1]), response="y"
    )
    x, grid = np.array([1.0, 2.0, -1.0, 1.0]), np.array([-1.0, 0.5])
    found = decision.risk(model, lambda d: d["x"] @ d["y"], grid, lambda b, a: a, covariates={"x": x})
    assert found.method == "exact"
    np.testing.assert_allclose(found.risk, special.expit(np.outer(grid, x)) @ x)
    finite = decision.experiment(model, grid, covariates={"x": x})
    statistic = finite.outcomes["y"] @ x
    assert sorted(statistic) == list(range(-1, 5))
    np.testing.assert_allclose(finite.probs @ statistic, found.risk)


def test_the_local_experiment_approaches_its_gaussian_limit():
    small, large = (decision.local_distance(COIN, 0.5, [-0.5, 0.0, 0.5], n, bins=48) for n in (4, 36))
    assert small > 3 * large > 0
    # Between two points the best test's errors differ by at most the distance, and so the total variations by twice it.
    pair = decision.local_distance(COIN, 0.5, [-0.5, 0.5], 4, bins=48)
    exact = stats.binom(4, 0.25).cdf(1) - stats.binom(4, 0.75).cdf(1)
    assert abs(exact - (2 * stats.norm.cdf(1) - 1)) / 2 < pair + pair.error < small + small.error + 1e-3


def test_gaussian_minimax():
    assert decision.gaussian_minimax(lambda e: abs(e) > 3, 4.0) == pytest.approx(2 * stats.norm.sf(1.5))
    found = decision.gaussian_minimax(jnp.linalg.norm, np.eye(3))
    assert abs(found - stats.chi(3).mean()) < 4 * found.error < 1e-3
    with pytest.raises(ValueError, match="bowl-shaped"):
        decision.gaussian_minimax(lambda e: jnp.sin(e) ** 2)


def test_van_trees_for_a_normal_mean():
    assert decision.van_trees(NORMAL, decision.cosine_prior(-1, 1), n=100).value == pytest.approx(1 / (100 + np.pi**2))
    assert decision.local_minimax_bound(NORMAL, 3.0, 400, 5.0).value == pytest.approx(1 / (400 + 16 * np.pi**2))
    # A normal prior attains the bound.
    assert decision.van_trees(NORMAL, lambda t: -(t**2) / 8, 1.0, n=3).value == pytest.approx(1 / 3.25)


def test_van_trees_for_a_function_and_priors_that_do_not_qualify():
    def beta(a):
        return lambda p: (a[0] - 1) * jnp.log(p) + (a[1] - 1) * jnp.log1p(-p)

    found = decision.van_trees(COIN, beta((3, 4)), 0.5, n=10, target=jnp.square)
    assert found.value == pytest.approx((6 / 7) ** 2 / (10 * 5 + 6 * 5 * 1.5), rel=1e-6)
    with pytest.raises(ValueError, match="falls to 0"):
        decision.van_trees(COIN, beta((1, 3)), 0.5)
    with pytest.raises(ValueError, match="information is infinite"):
        decision.van_trees(COIN, beta((3, 2)), 0.5)


def test_van_trees_in_two_dimensions():
    model = ap.Model(
        lambda t, y: jstats.norm.logpdf(y, t["m"], t["s"]), constraints={"s": ap.positive}, support=ap.real
    )
    found = decision.van_trees(model, decision.cosine_prior({"m": 0, "s": 1}, {"m": 2, "s": 2}), n=20)
    precision = integrate.quad(lambda s: 2 * np.sin(np.pi * s) ** 2 / s**2, 1, 2)[0]
    expected = 1 / np.array([20 * precision + np.pi**2, 40 * precision + 4 * np.pi**2])
    np.testing.assert_allclose(found.matrix, np.diag(expected), atol=1e-11)


def test_entropy_bound_influence_and_submodels():
    law = ap.Model(lambda a, x: jnp.log(a) + (a - 1) * jnp.log(x), support=ap.interval(0, 1)).at(2.0)
    found = decision.efficiency_bound(lambda integral: integral(lambda x, f: -f * jnp.log(f)), law)
    assert (found.value, found.bound) == pytest.approx((0.5 - np.log(2), 0.25))
    np.testing.assert_allclose(found.influence([0.2, 0.9]), -np.log([0.2, 0.9]) - 0.5)
    assert found.along(lambda x: x) == pytest.approx(2 / 9)


def test_a_functional_of_several_integrals():
    def mixed(integral):
        mean = integral(lambda x, f: x * f)
        return integral(lambda x, f: (x - mean) ** 3 * f + f * f) + mean**2 / 2

    found, x, roughness = decision.efficiency_bound(mixed, NORMAL.at(1.0)), np.array([-1.0, 0.5]), 0.5 / np.pi**0.5
    expected = x**3 - 3 * x + 2 * (stats.norm.pdf(x) - roughness) + x
    np.testing.assert_allclose(found.influence(x + 1), expected)
    assert found.bound == pytest.approx(7 + 4 * (1 / (2 * np.pi * 3**0.5) - roughness**2))


def test_refusals():
    with pytest.raises(ValueError, match="outside its domain"):
        decision.risk(COIN, jnp.mean, [0.5, 1.5])
    with pytest.raises(ValueError, match="one observation of a continuous"):
        decision.experiment(NORMAL, GRID, n=5)
    with pytest.raises(ValueError, match="limit"):
        decision.experiment(COIN, GRID, n=10**9)
