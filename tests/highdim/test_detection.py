import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from asympt import highdim


def sequence(key, theta):
    return theta + jax.random.normal(key, theta.shape)


def test_exact_tests_match_scipy():
    x = np.random.default_rng(0).normal(0.2, 1, 50)
    assert highdim.max_test(list(x)).pvalue == pytest.approx(1 - stats.norm.cdf(x.max()) ** 50)
    assert highdim.max_test(-x, two_sided=True).pvalue == pytest.approx(1 - stats.halfnorm.cdf(abs(x).max()) ** 50)
    assert highdim.chi2_test(x).pvalue == pytest.approx(stats.chi2.sf(x @ x, 50))
    with pytest.raises(ValueError, match="row 1"):
        highdim.higher_criticism([0.0, np.nan, 1.0])


def test_risk_of_the_max_test_is_its_closed_form():
    n, cut = 200, stats.norm.ppf(0.95 ** (1 / 200))
    means = [highdim.sparse_means(n, 0.7, r) for r in (1.0, 0.5)]
    rates = highdim.risk_of_test(highdim.max_test, sequence, np.zeros(n), means, reps=4000)
    assert rates.worst == 1 and rates.failed == 0
    assert abs(rates.risk - 0.05 - stats.norm.cdf(cut - means[1]).prod()) < 3.5 * rates.risk_mcse


@pytest.mark.parametrize("alpha", [0.01, 0.05])
def test_higher_criticism_holds_its_level(alpha):
    rates = highdim.risk_of_test(
        highdim.higher_criticism, sequence, np.zeros(200), [np.full(200, 9.0)], alpha=alpha, reps=10_000
    )
    assert abs(rates.type_one - alpha) < 3.5 * rates.type_one_mcse and rates.type_two[0] == 0


def test_chi2_wins_on_dense_signals_and_loses_on_sparse_ones():
    means = [highdim.sparse_means(200, 0.1, 0.05), highdim.sparse_means(200, 0.9, 1.5)]
    chi2, largest = (
        highdim.risk_of_test(test, sequence, np.zeros(200), means).type_two
        for test in (highdim.chi2_test, highdim.max_test)
    )
    assert chi2[0] + 0.2 < largest[0] and largest[1] + 0.2 < chi2[1]


def test_boundaries_and_rates():
    assert [highdim.detection_boundary(b) for b in (0.3, 0.6, 0.75, 0.96)] == pytest.approx([0, 0.1, 0.25, 0.64])
    assert highdim.detection_boundary(0.64, "max") == pytest.approx(0.16)
    assert highdim.detection_boundary(0.64, "chi2") == np.inf
    assert highdim.separation_rate(10**5, 1) == pytest.approx(0.01)
    assert highdim.separation_rate(10**10, 0.1) == pytest.approx(0.1)


def test_smooth_test_keeps_its_power_at_the_separation_rate():
    powers = []
    for n in (1_000, 100_000):
        rate = highdim.separation_rate(n, 1)
        # The fastest wave of this size that a fixed Lipschitz constant allows.
        f = 2 * rate * np.sqrt(2) * np.sin(np.arange(n) / n / rate)
        shift, bins = float(highdim.smooth_test(f, 1).statistic), np.ceil(n**0.4)
        powers.append(stats.ncx2.sf(stats.chi2.isf(0.05, bins), bins, shift))
        assert highdim.smooth_test(f, 1).pvalue == pytest.approx(stats.chi2.sf(shift, bins))
    assert 0.5 < powers[0] < 0.95 and abs(powers[1] - powers[0]) < 0.15


def test_failures_count_as_errors_and_statistics_are_refused():
    rates = highdim.risk_of_test(lambda x: jnp.where(x > 0, np.nan, 0.0), sequence, 0.0, [1.0])
    assert rates.type_two[0] == 1 and abs(rates.type_one - 0.5) < 3.5 * rates.type_one_mcse
    with pytest.raises(ValueError, match="not a statistic"):
        highdim.risk_of_test(lambda x: x, sequence, 0.0, [1.0])
