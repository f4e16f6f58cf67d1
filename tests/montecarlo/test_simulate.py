"""Grids, truth, the kinds of result, and the errors of `simulate`."""

import time
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import asympt as ap
from asympt._montecarlo import engine, progress


def normal(key, n=8, mu=0.0):
    return mu + jax.random.normal(key, (n,))


def mean(y):
    return ap.Estimate(y.mean(), y.std(ddof=1) / np.sqrt(len(y)), df=len(y) - 1)


def z_test(y, n=8):
    z = y.mean() * np.sqrt(n)
    return SimpleNamespace(statistic=z, pvalue=jax.scipy.special.erfc(abs(z) / np.sqrt(2)))


def moments(y):
    return {"mu": y.mean(), "powers": jnp.stack([jnp.mean(y**2), jnp.mean(y**3)])}


ESTIMATORS = {"mean": mean, "z": z_test, "moments": moments, "first": lambda y: y[0]}


def run(**options):
    return ap.simulate(normal, ESTIMATORS, **{"reps": 300, "grid": {"n": [8], "mu": [0.0, 0.5]}} | options)


@pytest.fixture
def compilations(monkeypatch):
    stages, build = [], engine._Stage.__init__
    monkeypatch.setattr(engine._Stage, "__init__", lambda *a, **k: (stages.append(a), build(*a, **k))[1])
    return stages


def test_exact_coverage_size_and_power():
    table = run(reps=20_000, truth=lambda mu: mu, level=0.95).summary().set_index(["mu", "estimator", "parameter"])
    for mu in (0.0, 0.5):
        row, test = table.loc[mu, "mean", "theta"], table.loc[mu, "z", "statistic"]
        for measure, exact in {"bias": 0, "emp_se": 8**-0.5, "model_se": 8**-0.5, "coverage": 0.95}.items():
            assert abs(row[measure] - exact) < 4 * row[f"{measure}_mcse"]
        power = stats.ncx2.sf(stats.chi2.isf(0.05, 1), 1, 8 * mu**2)
        assert abs(test.rejection - power) < 4 * test.rejection_mcse
    assert (table.failed == 0).all()


def test_new_floats_seeds_and_lengths_compile_nothing(compilations):
    run()
    compilations.clear()
    run(grid={"n": [8], "mu": [1, 2.5, -3]}, seed=5, reps=70_000)
    assert not compilations


def test_a_changed_captured_value_is_not_served_from_the_cache():
    shift = np.zeros(1)
    call = lambda: ap.simulate(lambda key: jax.random.uniform(key, (1,)), {"x": lambda y: y + shift}, reps=5)
    before = call().estimates["x"]
    shift += 1
    np.testing.assert_allclose(call().estimates["x"], before + 1)


def test_data_depend_only_on_seed_cell_and_number():
    first = run().cell(mu=0).estimates["first"]
    more = run(reps=40_000, grid=[{"mu": 7.5, "n": 8}, {"n": 8, "mu": 0}])
    np.testing.assert_array_equal(more.cell(mu=0.0).estimates["first"][:300], first)
    assert len(np.unique(more.cell(mu=0).estimates["first"])) == 40_000
    assert not np.isin(run(seed=1).cell(mu=0).estimates["first"], first).any()
    assert abs(np.corrcoef(*(more.cell(mu=mu).estimates["first"][:, 0] for mu in (0, 7.5)))[0, 1]) < 4 / 200
    for r in (0, 257, 39_999):
        assert more.data(r, mu=7.5)[0] == more.cell(mu=7.5).estimates["first"][r, 0]


def test_views_of_a_cell():
    study = run(grid=pd.DataFrame({"n": [8, 8], "mu": [0.0, 0.5]}))
    cell = study.cell(mu=0.5)
    assert cell.estimates["moments"].shape == cell.se["moments"].shape == (300, 3)
    assert cell.ok["mean"].shape == (300,) and cell.se_ok["mean"].all() and not cell.se_ok["first"].any()
    assert cell.names["moments"] == ["mu", "powers[0]", "powers[1]"] and cell.cells == [{"n": 8, "mu": 0.5}]
    np.testing.assert_allclose(cell.upper["mean"] - cell.lower["mean"], 2 * stats.t.isf(0.025, 7) * cell.se["mean"])
    for use, message in [
        (lambda: study.estimates, "2 cells"),
        (lambda: study.cell(mu=3), "No cell has mu=3"),
        (lambda: study.cell(mue=0), "Did you mean 'mu'"),
        (lambda: cell.data(300), "0 to 299"),
        (lambda: study.summary(["biass"]), "Did you mean 'bias'"),
    ]:
        with pytest.raises(ValueError, match=message):
            use()


def test_keys_and_cell_values_arrive_by_signature():
    def generate(key, law, *, mean):
        return law(key, (2,)) + mean

    def estimator(y, key, mean, k, unrelated=3.0):
        return {"own": jax.random.uniform(key, (2,))[0], "seen": y[0], "sum": mean + k + unrelated}

    grid = {"law": {"flat": jax.random.uniform}, "mean": [0.0], "k": [1, 2]}
    study = ap.simulate(generate, {"e": estimator}, reps=2000, grid=grid, traced=["k"], static=["mean"])
    own, seen, total = study.cell(law="flat", k=2).estimates["e"].T
    assert (total == 5).all() and abs(np.corrcoef(own, seen)[0, 1]) < 4 / np.sqrt(2000)
    table = study.summary()
    assert (table["mean"] == 0).all() and table["mean_"].iloc[-1] == 5


@pytest.mark.parametrize(
    ("truth", "expected"),
    [
        (2.0, {"mean": [2], "first": [2]}),
        ({"powers": [1, 2]}, {"moments": [None, 1, 2]}),
        ({"powers": 4, "powers[1]": 5, "mu": lambda mu: mu}, {"moments": [0.5, 4, 5]}),
        (
            {"mean": 1, "first": lambda n: n, "moments": {"mu": 3}},
            {"mean": [1], "first": [8], "moments": [3, None, None]},
        ),
        ({"theta": 1, "first": 2}, {"mean": [1], "first": [2]}),
        (lambda estimator, mu: mu if estimator == "mean" else None, {"mean": [0.5]}),
    ],
)
def test_truth_is_matched_by_name(truth, expected):
    for name, values in run(truth=truth).cell(mu=0.5).truth.items():
        np.testing.assert_array_equal(values, np.array(expected.get(name, [None] * len(values)), float))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"truth": {"mue": 0}}, ValueError, "no parameter 'mue'. Did you mean 'mu'"),
        ({"truth": {"powers": [1, 2, 3]}}, ValueError, r"powers\[2\]"),
        ({"truth": {"mean": {"mu": 0}}}, ValueError, "`truth` for 'mean'"),
        ({"truth": lambda sigma: 0}, TypeError, "needs the argument 'sigma'"),
        ({"grid": {"n": 8}}, TypeError, "list of values"),
        ({"grid": {"n": []}}, ValueError, "0 cells"),
        ({"grid": {"n": [8, 8]}}, ValueError, "n=8 twice"),
        ({"grid": [{"n": 8}, {"mu": 1.0}]}, ValueError, "same factors"),
        ({"grid": {"n": [8], "mu": [0.0], "N": [0.5]}}, ValueError, "factor 'N'"),
        ({"grid": dict.fromkeys("abcdefghij", range(10))}, ValueError, "10,000,000,000 cells"),
        ({"grid": {"n": [8.5]}}, TypeError, "give sizes as ints"),
        ({"reps": 0}, ValueError, "between 1"),
        ({"reps": 2.5}, TypeError, "whole number"),
        ({"seed": 0.5}, TypeError, "`seed`"),
        ({"level": 95}, ValueError, "`level`"),
        ({"keep": "some"}, ValueError, "`keep`"),
        ({"executor": 4}, TypeError, "Executor"),
        ({"mcse": {"coverage": 0.01}}, ValueError, "no estimator has"),
        ({"mcse": {"median_bias": 0.01}, "keep": "summary"}, ValueError, "keep='summary'"),
        ({"losses": {"bias": abs}}, ValueError, "already a column"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        run(**options)


def test_mistakes_in_functions_are_named():
    with pytest.raises(TypeError, match=r"Estimator 'np' cannot be compiled.*ap\.External"):
        ap.simulate(normal, {"np": np.median}, reps=5)
    with pytest.raises(TypeError, match="one fit or test"):
        ap.simulate(normal, {"both": lambda y: {"mean": mean(y), "first": y[0]}}, reps=5)
    with pytest.raises(TypeError, match="not a model"):
        ap.simulate(normal, {"normal": ap.models.normal()}, reps=5)
    with pytest.raises(ValueError, match="does not use its key"):
        ap.simulate(lambda key: np.random.default_rng(0).normal(size=5), {"mean": jnp.mean}, reps=5)
    with pytest.raises(TypeError, match="generator needs the argument 'n'"):
        ap.simulate(lambda key, n: normal(key, n), {"mean": jnp.mean}, reps=5)
    with pytest.raises(TypeError, match="first argument receives the random key"):
        ap.simulate(lambda n: jnp.zeros(n), {"mean": jnp.mean}, grid={"n": [5]}, reps=5)
    with pytest.raises(TypeError, match="where=y > 0"):
        ap.simulate(normal, {"positive": lambda y: y[y > 0].mean()}, reps=5)
    rng = np.random.default_rng(0)
    for half_ported in [
        lambda key: normal(key) + rng.normal(size=8),
        lambda key: normal(key) + rng.normal(),
        lambda key: normal(key, mu=rng.normal(size=8))[0] * jnp.ones(2),
        lambda key: (normal(key), rng.normal(size=8)),
    ]:
        with pytest.raises(ValueError, match="different data for the same key"):
            ap.simulate(half_ported, {"first": lambda data: data[0]}, reps=5)
    with pytest.raises(TypeError, match="must be a dict"):
        ap.simulate(normal, jnp.mean, reps=5)


def test_results_that_cannot_fit_are_refused_at_once():
    run()
    began = time.process_time()
    with pytest.raises(ValueError, match="keep='summary'"):
        run(reps=4e9, grid={"n": [8], "mu": np.arange(100.0)})
    assert time.process_time() - began < 2


def test_failed_fits_are_counted_and_harm_no_others():
    model = ap.Model(lambda theta, y: y * theta - jnp.log1p(jnp.exp(theta)))
    generate = lambda key: jax.random.bernoulli(key, 0.1, (5,))
    study = ap.simulate(generate, {"mle": lambda y: ap.fit(model, y, 0.0), "count": jnp.sum}, reps=2000)
    count, ok = study.estimates["count"][:, 0], study.ok["mle"]
    np.testing.assert_array_equal(ok, (count > 0) & (count < 5))
    np.testing.assert_allclose(study.estimates["mle"][ok, 0], np.log(count[ok] / (5 - count[ok])), atol=1e-7)
    assert abs(1 - ok.mean() - 0.9**5) < 4 * np.sqrt(0.25 / 2000) and np.isnan(study.estimates["mle"][~ok]).all()
    assert study.failures()[["cause", "count"]].values.tolist() == [["NO_MAXIMUM", (~ok).sum()]]
    assert study.summary().failed.tolist() == [(~ok).sum(), 0] and f"NO_MAXIMUM {(~ok).sum():,}" in repr(study)


def test_data_that_are_not_finite_fail_for_every_estimator():
    def generate(key):
        u = jax.random.uniform(key)
        return {"u": u, "y": jnp.select([u < 0.1, u < 0.2, u < 0.3], [np.nan, np.inf, np.finfo(float).max], 0.0)}

    study = ap.simulate(generate, {"u": lambda data: data["u"]}, reps=1000)
    assert np.nanmin(study.estimates["u"]) >= 0.3 and set(study.failures().cause) == {"INVALID_DATA"}
    assert abs(study.ok["u"].mean() - 0.7) < 4 * np.sqrt(0.21 / 1000)


def test_jax_poisson_is_refused_where_it_is_wrong():
    generate = jax.jit(lambda key, rate: jax.random.poisson(key, rate, (2,)))
    call = lambda rates: ap.simulate(generate, {"sum": jnp.sum}, reps=50, grid={"rate": rates})
    assert call([100.0, -1.0]).summary().failed.tolist() == [0, 50]
    with pytest.raises(ValueError, match=r"rate=1000000.*ap\.random\.poisson"):
        call([1e6])
    looped = lambda key: jax.lax.map(lambda k: jax.random.poisson(k, 1e8), jax.random.split(key))
    with pytest.warns(UserWarning, match="inside a loop"), pytest.raises(ValueError, match="`truth`"):
        ap.simulate(looped, {"sum": jnp.sum}, reps=1, truth={"stop before compiling": 0})


def test_a_fixed_design_stays_shared():
    design, seen = np.arange(300_000.0).reshape(3, -1), []

    def estimator(data):
        seen.append(data["x"])
        return data["y"] + data["x"][1, 0]

    study = ap.simulate(lambda key: {"x": design, "y": jax.random.uniform(key), "tag": "a"}, {"e": estimator}, reps=9)
    assert seen[0] is design and study.data(3)["x"] is design and study.data(3)["tag"] == "a"


def test_a_generator_may_return_named_columns():
    def generate(key):
        return ap.Data({"age": jax.random.uniform(key, (4,)), "y": np.arange(4.0)}, x=[1, "age"])

    study = ap.simulate(generate, {"x": lambda data: data.columns["x"].read()[0]}, reps=9)
    np.testing.assert_array_equal(study.data(5).columns["x"].read()[0], study.estimates["x"][5])


def test_functions_of_one_name_are_not_confused():
    def constant(value):
        def law(key):
            return value + 0 * jax.random.uniform(key)

        return law

    grid = [{"law": constant(1.0), "mu": 0.5}, {"law": constant(2.0), "mu": 0.25}]
    study = ap.simulate(lambda key, law, mu: law(key) + mu, {"y": lambda y: y}, reps=2, grid=grid)
    assert study.summary()["mean"].tolist() == [1.5, 2.25]


def test_display_keeps_text_as_text():
    study = ap.simulate(lambda key, s: jax.random.uniform(key), {"<b>": lambda y: y}, grid={"s": ["<i>"]}, reps=400)
    row = study.summary().iloc[0]
    assert f"{row['mean']:.3f} ({row.mean_mcse:.3f})" in repr(study)
    assert "&lt;b&gt;" in study._repr_html_() and "<i>" not in study._repr_html_()


def test_progress_appears_only_on_long_runs(capsys, monkeypatch):
    run()
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "_PATIENCE", 0.0)
    run()
    assert "reps/s" in capsys.readouterr().err
    run(progress=False)
    assert capsys.readouterr().err == ""


def test_random_numbers_from_numpy_are_refused_wherever_they_would_be_frozen():
    rng, cache = np.random.default_rng(0), {}

    def normal(key):
        return jax.random.normal(key, (5,))

    for estimator in (
        lambda y: y[rng.integers(0, 5, 20)].mean(),
        lambda y: jax.lax.map(lambda v: v + rng.normal(), y),
    ):
        with pytest.raises(ValueError, match="Estimator 'e' gives different results for the same data and key"):
            ap.simulate(normal, {"e": estimator}, reps=2)
    with pytest.raises(ValueError, match="`sample` gives different draws for the same key"):
        ap.Model(lambda m, y: -((y - m) ** 2), sample=lambda key, m: m + rng.normal()).simulate(
            jax.random.key(0), 0.0, 3
        )
    study = ap.simulate(normal, {"e": lambda y: y[0] + cache.setdefault("drawn once", rng.normal())}, reps=2)
    assert np.isclose(study.estimates["e"][1], study.data(1)[0] + cache["drawn once"])
