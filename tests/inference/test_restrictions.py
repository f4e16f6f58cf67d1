"""The three tests and their intervals, against closed forms and statsmodels."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats

import asympt as ap

TESTS = ap.wald_test, ap.score_test, ap.lr_test
RNG = np.random.default_rng(0)
X = np.column_stack([np.ones(60), RNG.normal(size=(60, 2))])
Y = X @ [1.0, 0.3, 0.0] + RNG.normal(size=60) * np.exp(X[:, 1] / 2)
DATA = {"x": X, "y": Y, "g": np.arange(60) // 5}
SLOPES = {"theta[1]": 0.0, "theta[2]": 0.0}
residual = lambda beta, row: row["y"] - row["x"] @ beta
MEANS = ap.Model(lambda mu, y: -0.5 * jnp.sum((y - mu) ** 2))


@pytest.fixture(scope="module")
def ols():
    return ap.fit(ap.LeastSquares(residual), DATA, np.zeros(3))


def means_fit(mean, model=MEANS):
    return ap.fit(model, np.array(mean) + np.linspace(-1, 1, 10)[:, None], np.ones(len(mean)))


def robust_score(groups):
    """Wooldridge's form: the null's residuals times the part of the other columns that it does not explain."""
    rows = (Y - Y.mean())[:, None] * (X[:, 1:] - X[:, 1:].mean(0))
    sums = np.array([rows[groups == g].sum(0) for g in np.unique(groups)])
    return sums.sum(0) @ np.linalg.solve(sums.T @ sums, sums.sum(0))


def test_classical_least_squares_gives_f_and_n_r_squared(ols):
    fit, theirs = ols.with_cov("classical"), sm.OLS(Y, X).fit()
    for test in (ap.wald_test, ap.lr_test):
        result = test(fit, SLOPES)
        assert_allclose([result.statistic, result.pvalue], [2 * theirs.fvalue, theirs.f_pvalue], rtol=1e-9)
    assert_allclose(ap.score_test(fit, SLOPES).statistic, 60 * theirs.rsquared, rtol=1e-9)
    one_sided = ap.wald_test(fit, {"theta[1]": 0}, alternative="less")
    assert_allclose([one_sided.statistic, one_sided.pvalue], [theirs.tvalues[1], stats.t.cdf(theirs.tvalues[1], 57)])


def test_robust_versions_follow_the_clusters(ols):
    fit = ols.with_cov(ap.Cluster("g"))
    assert_allclose(ap.score_test(fit, SLOPES).statistic, robust_score(DATA["g"]) * 11 / 12, rtol=1e-9)
    # The criterion is quadratic, so its adjusted profile is the Wald interval.
    assert_allclose(ap.profile_interval(fit, "theta[1]", 0.9), fit.confint(0.9)[1], rtol=1e-8)
    with pytest.raises(ValueError, match="too few clusters"):
        ap.wald_test(ols.with_cov(ap.Cluster(np.arange(60) % 2)), SLOPES)


def test_equations_have_a_score_test_but_no_ratio():
    fit = ap.fit(ap.Equations(lambda beta, row: row["x"] * residual(beta, row)), DATA, np.zeros(3))
    assert_allclose(ap.score_test(fit, SLOPES).statistic, robust_score(np.arange(60)), rtol=1e-8)
    for refused in (lambda: ap.lr_test(fit, SLOPES), lambda: ap.profile_interval(fit, "theta[1]")):
        with pytest.raises(ValueError, match="estimating equations have none"):
            refused()


def test_gmm_distance_is_the_quadratic_form_of_linear_moments():
    z = np.column_stack([X, X[:, 1] ** 2])
    fit = ap.fit(ap.Moments(lambda beta, row: row["z"] * residual(beta, row)), DATA | {"z": z}, np.zeros(3))
    slope, gap = np.asarray(fit.inputs.task.whitener) @ z.T @ X, np.asarray(fit.params)[1:]
    exact = gap @ np.linalg.solve(np.linalg.inv(slope.T @ slope)[1:, 1:], gap)
    result = ap.lr_test(fit, SLOPES)
    assert_allclose([result.statistic, result.pvalue], [exact, stats.chi2.sf(exact, 2)], rtol=1e-8)


def test_a_curved_null_is_at_its_euclidean_distance():
    for mean in [[0.1, 0.05], [-30.0, 2.0], *RNG.normal(size=(8, 2))]:
        result = ap.lr_test(means_fit(mean), lambda mu: mu @ mu - 4, alternative="greater")
        z = np.sqrt(10) * (np.linalg.norm(mean) - 2)
        assert_allclose([result.statistic, result.pvalue], [z, stats.norm.sf(z)], rtol=1e-7)


def test_a_restricted_fit_refuses_a_derivative():
    fit = means_fit([1.0, 2.0])
    with pytest.raises(TypeError, match="cannot be differentiated"):
        jax.grad(lambda value: ap.lr_test(fit, {"theta[0]": value}).statistic)(0.0)


def test_p_values_are_accurate_far_into_the_tail():
    result = ap.wald_test(means_fit([8.0, 8.0]), {"theta": 0})
    assert_allclose(result.pvalue, np.exp(-640), rtol=1e-9)


def test_profile_of_a_ratio_is_fiellers_interval():
    limit, ratio = stats.chi2.ppf(0.95, 1) / 10, lambda mu: mu[0] / mu[1]
    for a, b in [(1.0, 2.0), (-3.0, 0.7)]:
        exact = np.sort(np.roots([b * b - limit, -2 * a * b, a * a - limit]))
        assert_allclose(ap.profile_interval(means_fit([a, b]), ratio), exact, rtol=1e-7)


def test_a_profile_that_levels_off_is_open_ended():
    fit = ap.fit(ap.Model(lambda theta, y: -0.5 * (y - jnp.tanh(theta)) ** 2), np.linspace(0, 1, 10), 0.0)
    assert_allclose(ap.profile_interval(fit, "theta"), [np.arctanh(0.5 - stats.norm.ppf(0.975) / 10**0.5), np.inf])


def test_curve_and_contour_of_a_quadratic_and_their_plots():
    import matplotlib.figure

    fit = means_fit([1.0, 2.0])
    curve, contour = ap.profile_curve(fit, "theta[0]", [0.0, 1.0, 4.0]), ap.profile_contour(fit, "theta", 0.9, points=8)
    assert_allclose(curve.deviance, [10, 0, 90], atol=1e-9)
    assert_allclose(curve.params, [[0, 2], [1, 2], [4, 2]], atol=1e-9)
    assert_allclose(10 * np.sum((contour.points - np.array([1, 2])) ** 2, 1), stats.chi2.ppf(0.9, 2))
    left, right = matplotlib.figure.Figure().subplots(1, 2)
    assert_allclose(ap.plot.profile(curve, ax=left).lines[1].get_ydata(), stats.chi2.ppf(0.95, 1))
    assert_allclose(ap.plot.contours(contour, ax=right).lines[0].get_xydata()[:-1], contour.points)


def test_score_interval_of_a_proportion_is_wilsons():
    model = ap.Model(
        lambda p, y: y * jnp.log(p) + (1 - y) * jnp.log1p(-p), constraints=ap.interval(0, 1), support=ap.finite([0, 1])
    )
    for successes in (1, 7):
        fit = ap.fit(model, np.arange(20) < successes, 0.5, cov="expected")
        assert_allclose(ap.score_interval(fit, "theta"), stats.binomtest(successes, 20).proportion_ci(method="wilson"))


def test_a_null_on_the_boundary_uses_the_mixture():
    model = ap.Model(MEANS.logpdf, constraints={"theta[0]": ap.positive})
    inside = means_fit([0.5, 0.4], model)
    with pytest.warns(ap.FitWarning, match="boundary"):
        pinned = means_fit([-0.5, 0.4], model)
    for fit, statistic in [(inside, 4.1), (pinned, 1.6)]:
        exact = (stats.chi2.sf(statistic, 1) + stats.chi2.sf(statistic, 2)) / 2
        for test in TESTS if fit is pinned else TESTS[2:]:
            result = test(fit, {"theta": 0})
            assert_allclose([result.statistic, result.pvalue], [statistic, exact], rtol=1e-8)
    assert not ap.wald_test(pinned, {"theta[0]": 1}).ok
    with pytest.raises(ValueError, match="outside its domain"):
        ap.lr_test(inside, {"theta[0]": -1})


def test_an_end_of_the_support_has_its_exact_law():
    with pytest.warns(ap.FitWarning, match="not regular"):
        fit = ap.fit(ap.Model(lambda end, y: jnp.where(y <= end, -jnp.log(end), -jnp.inf)), [1, 2, 3, 0.5, 2.5], 5.0)
    assert_allclose([ap.lr_test(fit, {"theta": end}).pvalue for end in (4, 2)], [0.75**5, 0], rtol=1e-7)
    assert_allclose(ap.profile_interval(fit, "theta"), [3, 3 * 20**0.2], rtol=1e-7)
    assert np.isnan(ap.wald_test(fit, {"theta": 4}).pvalue)


def test_a_fit_that_is_not_ok_gives_no_p_value():
    failed = eqx.tree_at(lambda fit: fit.numbers.code, means_fit([1.0, 2.0]), jnp.int32(ap.Status.NO_MAXIMUM))
    result = ap.lr_test(failed, lambda mu: mu @ mu - 4, alternative="greater")
    assert not result.ok and np.isnan(result.pvalue) and result.code == ap.Status.NO_MAXIMUM
    assert np.isnan(ap.wald_test(failed, {"theta": 0}).pvalue)


@pytest.mark.parametrize(
    ("test", "null", "options", "message"),
    [
        (ap.wald_test, lambda mu: (mu[0] - mu[1], 2 * mu[0] - 2 * mu[1]), {}, "redundant or contradictory"),
        (ap.wald_test, lambda mu: (mu[0], mu[1], mu[0] - 1), {}, "redundant or contradictory"),
        (ap.score_test, lambda mu: mu @ mu + 4, {}, "No parameters"),
        (ap.lr_test, {"theta[2]": 0}, {}, "no parameter"),
        (ap.lr_test, {}, {}, "restricts nothing"),
        (ap.score_test, {"theta[0]": np.nan}, {}, "not a finite number"),
        (ap.score_test, {"theta": 0}, {"alternative": "less"}, "single restriction"),
    ],
)
def test_bad_nulls_are_refused(test, null, options, message):
    with pytest.raises(ValueError, match=message):
        test(means_fit([1.0, 2.0]), null, **options)
