"""What the plots of a study draw."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from scipy import stats

import asympt as ap

Figure = pytest.importorskip("matplotlib.figure").Figure
NAME = r"_mean $\nonsense$"


@pytest.fixture(scope="module")
def study():
    estimators = {
        NAME: lambda y: ap.Estimate(y[0], 1.0, ok=y[1] < 9),
        "z": lambda y: SimpleNamespace(statistic=y[0], pvalue=jax.scipy.special.erfc(abs(y[0]) / np.sqrt(2))),
    }
    generate = lambda key, mu: mu + jax.random.normal(key, (2,))
    return ap.simulate(generate, estimators, reps=20_000, grid={"mu": [1.0, 0.0, 7.0]}, truth=lambda mu: mu)


@pytest.fixture
def ax():
    ax = Figure(figsize=(3, 2)).subplots()
    yield ax
    ax.figure.draw_without_rendering()


def test_sampling_distribution(study, ax):
    assert ap.plot.sampling_distribution(study.cell(mu=7), limit=1.0, ax=ax) is ax
    heights, edges, _ = ax.patches[0].get_data()
    np.testing.assert_allclose(heights, np.diff(stats.norm.cdf(edges, 7)) / np.diff(edges), atol=0.06)
    x, y = ax.lines[0].get_data()
    np.testing.assert_allclose(y, stats.norm.pdf(x, 7))
    assert f"({study.cell(mu=7).summary().failed[0]} failed)" in ax.get_legend().get_texts()[0].get_text()


@pytest.mark.parametrize(("estimator", "tolerance"), [(NAME, 0.1), ("z", 0.015)])
def test_qq(study, ax, estimator, tolerance):
    x, y = ap.plot.qq(study.cell(mu=0), estimator, ax=ax).lines[-1].get_data()
    np.testing.assert_allclose(y[abs(x) < 2], x[abs(x) < 2], atol=tolerance)


def test_zip(study, ax):
    covers, misses = ap.plot.coverage_zip(study.cell(mu=1), ax=ax).collections
    coverage = 100 * study.cell(mu=1).summary().coverage[0]
    assert max(s[0, 1] for s in covers.get_segments()) < coverage < min(s[0, 1] for s in misses.get_segments())


def test_measures_and_power_across_the_grid(study, ax):
    x, y = ap.plot.power_curve(study, ax=ax).lines[0].get_data()
    np.testing.assert_allclose(y, stats.norm.sf(1.96 - x) + stats.norm.cdf(-1.96 - x), atol=0.012)
    ax.clear()
    table = study.summary().query("estimator != 'z'").sort_values("mu")
    np.testing.assert_array_equal(ap.plot.across_grid(study, "rmse", ax=ax).lines[0].get_ydata(), table.rmse)
    assert ax.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(
        max(table.rmse + 1.96 * table.rmse_mcse)
    )


def test_errors(study):
    for call, message in [
        (lambda: ap.plot.qq(study), "3 cells"),
        (lambda: ap.plot.qq(study.cell(mu=0), "w"), "no estimator 'w'"),
        (lambda: ap.plot.coverage_zip(study.cell(mu=0), "z"), "with intervals"),
        (lambda: ap.plot.across_grid(study, x="n"), "no factor 'n'"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
