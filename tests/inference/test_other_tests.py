"""Location tests, specification tests, bands and the table of fits."""

import jax
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import stats

import asympt as ap

RNG = np.random.default_rng(0)
NORMAL = ap.Model(lambda t, y: norm.logpdf(y, t["mu"], t["sigma"]), constraints={"sigma": ap.positive}, support=ap.real)
Y = 1e4 + 300 * RNG.standard_t(8, size=80)


@pytest.fixture(scope="module")
def fit():
    return ap.fit(NORMAL, Y, {"mu": 1e4, "sigma": 300.0})


@pytest.mark.parametrize("alternative", ["two-sided", "less"])
def test_location_tests_match_scipy(alternative):
    samples = RNG.normal(0.3, size=(6, 12))
    every = lambda y: [test(y, alternative=alternative) for test in (ap.t_test, ap.sign_test, ap.signed_rank_test)]
    t, sign, rank = jax.jit(jax.vmap(every))(samples)
    assert_allclose(t.pvalue, stats.ttest_1samp(samples, 0, 1, alternative=alternative).pvalue)
    assert_allclose(sign.pvalue, [stats.binomtest(sum(y > 0), 12, alternative=alternative).pvalue for y in samples])
    assert_allclose(rank.pvalue, stats.wilcoxon(samples, axis=1, alternative=alternative).pvalue)


def test_signed_ranks_with_ties_and_zeros():
    short, long = [1, 2, 2, 0, -2, 3, 5, -1, 5], RNG.integers(-4, 6, 90)
    assert_allclose(ap.signed_rank_test(short).pvalue, stats.wilcoxon(short, method=stats.PermutationMethod()).pvalue)
    assert_allclose(ap.signed_rank_test(long).pvalue, stats.wilcoxon(long, method="asymptotic").pvalue)
    with pytest.raises(ValueError, match="row 1"):
        ap.t_test([1.0, np.nan])


def test_white_on_a_normal_sample_is_jarque_bera(fit):
    result = ap.information_matrix_test(fit)
    assert_allclose([result.statistic, result.pvalue], stats.jarque_bera(Y), rtol=1e-6)
    z = stats.zscore(Y)
    rows = np.column_stack([z, z**2 - 1, z**3, z**4 - 3])
    explained = len(Y) - np.linalg.lstsq(rows, np.ones(len(Y)))[1][0]
    assert_allclose(ap.information_matrix_test(fit, variance="opg").statistic, explained, rtol=1e-6)


def test_band_has_sidaks_value_for_independent_estimates_and_the_pointwise_one_for_equal_ones():
    for cov, exact in [(np.eye(5), stats.norm.ppf((1 + 0.9**0.2) / 2)), (np.ones((5, 5)), stats.norm.ppf(0.95))]:
        band = ap.simultaneous_band(ap.Estimate(np.ones(5), cov=4 * cov), 0.9)
        assert_allclose(band.upper, 1 + 2 * exact, rtol=1e-3)


def test_table_of_fits_keeps_text_as_text(fit):
    table = ap.compare({"<b>&_": fit, "other": ap.Estimate({"mu": 2.0}, {"mu": 0.5})})
    assert table.grid[1] == ["mu", f"{Y.mean():.5g}", "2"] and table.grid[3][2] == ""
    assert ["AIC", f"{4 - 2 * stats.norm.logpdf(Y, Y.mean(), Y.std()).sum():.3f}", ""] in table.grid
    assert "<b>" not in table.to_html() and r"\&\_" in table.to_latex()
