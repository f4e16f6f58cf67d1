"""Measures against their definitions, and their Monte Carlo errors against repeated studies."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import asympt as ap
from asympt._montecarlo.tally import merge, moments


def skewed(key, shift):
    return shift + jax.random.exponential(key, (6,))


def mean(y, shift):
    se = jnp.where(y[1] - shift > 2.5, np.nan, y.std(ddof=1) / np.sqrt(6))
    return ap.Estimate(y.mean(), se, ok=y[0] - shift < 3)


def half(y):
    return ap.Estimate(y[:3].mean(), 3**-0.5)


LOSSES = {"absolute": lambda estimates, truth: np.abs(estimates - truth)}


def run(shift=0.0, **options):
    options = {"reps": 5000, "truth": lambda shift: shift + 0.9, "grid": {"shift": [shift]}} | options
    return ap.simulate(skewed, {"mean": mean, "half": half}, **options)


def test_measures_follow_their_definitions():
    study = run(losses=LOSSES)
    ok, se_ok = study.ok["mean"], study.se_ok["mean"]
    x = study.estimates["mean"][ok, 0]
    se, lower, upper = (field["mean"][se_ok, 0] for field in (study.se, study.lower, study.upper))
    sd, squares, model = x.std(ddof=1), (x - 0.9) ** 2, np.sqrt(np.mean(se**2))
    share = lambda hits: (hits.mean(), np.sqrt(hits.mean() * (1 - hits.mean()) / len(hits)))
    expected = {
        "bias": (x.mean() - 0.9, stats.sem(x)),
        "emp_se": (sd, sd * np.sqrt((stats.kurtosis(x, fisher=False) - 1) / (4 * len(x)))),
        "mse": (squares.mean(), stats.sem(squares)),
        "rmse": (np.sqrt(squares.mean()), stats.sem(squares) / (2 * np.sqrt(squares.mean()))),
        "model_se": (model, np.sqrt(np.var(se**2, ddof=1) / (4 * len(se) * model**2))),
        "coverage": share((lower <= 0.9) & (upper >= 0.9)),
        "be_coverage": share((lower <= x.mean()) & (upper >= x.mean())),
        "power": share(lower > 0),
        "width": (np.mean(upper - lower), stats.sem(upper - lower)),
        "absolute": (np.mean(abs(x - 0.9)), stats.sem(abs(x - 0.9))),
        "se_error": (100 * (model / sd - 1),),
        "median_bias": (np.median(x) - 0.9,),
        "median_abs_error": (np.median(abs(x - 0.9)),),
        "median_se": (np.median(se),),
        "iqr_se": (stats.iqr(x, scale="normal"),),
    }
    row = study.summary("all").iloc[0]
    for name, values in expected.items():
        np.testing.assert_allclose([row[name], row[f"{name}_mcse"]][: len(values)], values, rtol=1e-10, err_msg=name)
    assert 0 < row.failed == np.sum(~ok) and 0 < row.se_failed == np.sum(ok & ~se_ok)
    assert study.failures().lost.tolist() == ["errors", "estimate"]
    later = run().summary(losses={"total": lambda e, t: np.abs(e - t).sum(axis=1)})
    assert later.total[0] == pytest.approx(row.absolute)


def test_paired_comparison():
    study = run()
    both = study.ok["mean"] & study.ok["half"]
    b, a = (study.estimates[name][both, 0] - 0.9 for name in ("mean", "half"))
    row, ratio = study.compare("half").iloc[0], a.var() / b.var()
    assert row.failed == np.sum(~both) and row.precision_gain == pytest.approx(100 * (ratio - 1))
    unshared = 1 - np.corrcoef(a, b)[0, 1] ** 2
    assert row.precision_gain_mcse == pytest.approx(200 * ratio * np.sqrt(unshared / (len(a) - 1)))
    assert row.mse_diff / row.mse_diff_mcse == pytest.approx(stats.ttest_rel(b**2, a**2).statistic)


def test_monte_carlo_errors_match_the_spread_of_repeated_studies():
    count = 150
    study = run(reps=1500, grid={"shift": np.arange(count) * 1e-9})
    tables = study.summary("all").query("estimator == 'mean'"), study.compare("half")
    names = ("emp_se", "rmse", "model_se", "median_bias", "iqr_se", "median_abs_error"), ("mse_ratio", "coverage_diff")
    for table, measures in zip(tables, names, strict=True):
        for name in measures:
            assert abs(np.log(table[name].std() / table[f"{name}_mcse"].mean())) < 4 / np.sqrt(2 * count), name


@pytest.mark.parametrize("seed", range(5))
def test_merging_any_split_gives_the_moments_of_the_whole(seed):
    rng = np.random.default_rng(seed)
    noise = rng.standard_t(3, 500)
    values, total = 1e8 + noise, None
    for part in np.split(values, np.sort([0, *rng.integers(0, 500, 6)])):
        total = merge(total, moments(part[None], order=4))
    exact = [500 * stats.moment(values - 1e8, k) for k in (2, 3, 4)]
    np.testing.assert_allclose(total[0], [500, values.mean(), *exact], rtol=1e-6)


@pytest.mark.parametrize("shift", [0.0, 1e8])
def test_summaries_alone_give_the_same_measures(shift):
    kept, merged = (run(shift, reps=100_000, keep=keep, losses=LOSSES) for keep in ("all", "summary"))
    table = merged.summary("all").select_dtypes("number")
    np.testing.assert_allclose(table, kept.summary("all")[table.columns], rtol=1e-6, atol=1e-15)
    with pytest.raises(ValueError, match="keep='summary'"):
        _ = merged.estimates


def test_memory_is_flat_in_summary_mode():
    def peak(reps):
        tracemalloc.start()
        try:
            run(reps=reps, keep="summary")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    run(keep="summary")
    # Keeping the extra replicates would take 144 MB.
    assert peak(2_000_000) < peak(200_000) + 20e6


@pytest.mark.parametrize("keep", ["all", "summary"])
def test_running_until_a_monte_carlo_error_is_reached(keep):
    study = run(reps=10**9, mcse={"bias": 0.004, "coverage": 0.01}, keep=keep)
    table, needed = study.summary(), 1 / 3 / 0.004**2
    assert table.bias_mcse.max() <= 0.004 and 0.9 * needed < study.reps < 1.4 * needed
    np.testing.assert_allclose(table.bias, run(reps=study.reps).summary().bias, rtol=1e-10)
    with pytest.warns(UserWarning, match="not reached"):
        assert run(reps=2000, mcse={"bias": 0.004}, keep=keep).reps == 2000


def test_one_replicate_and_no_usable_replicate():
    assert np.isnan(run(reps=1).summary("all").emp_se).all()
    study = run(np.nan, truth=0.0, reps=20)
    assert (study.summary("all").failed == 20).all() and np.isnan(study.summary("all").bias).all()
    assert np.isnan(study.compare("half").mse_ratio).all() and "INVALID_DATA 20" in repr(study)
