"""Supplied estimates, many starts, optax optimisers, batches, and functions of a fit."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import statsmodels.api as sm
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import asympt as ap

LOGIT = ap.Model(lambda b, row: row["y"] * (row["x"] @ b) - jax.nn.softplus(row["x"] @ b))
CAUCHY = ap.Model(lambda mu, y: -jnp.log(np.pi * (1 + (y - mu) ** 2)))
RATIO = ap.Equations(lambda t, row: (row[0] - t[0], row[1] - t[1], t[1] / t[0] - t[2]))
PAIRS = ([1, 2, 3, 6], [2, 3, 7, 12])


def binary(n, d, seed=0):
    rng = np.random.default_rng(seed)
    x = np.column_stack([np.ones(n), rng.normal(size=(n, d - 1))])
    return {"x": x, "y": (x @ np.full(d, d**-0.5) > rng.logistic(size=n)).astype(float)}


def test_supplied_estimate_is_kept_and_judged():
    fit = ap.fit_at(RATIO, PAIRS, [3, 6, 2])
    assert_allclose(fit.se[2], 0.117851, rtol=1e-5)
    rounded = ap.fit_at(RATIO, PAIRS, [3.001, 6, 2])
    assert rounded.se_ok and rounded.params[0] == 3.001
    with pytest.warns(ap.FitWarning, match=r"no root .* 4\.24 standard errors"):
        wrong = ap.fit_at(RATIO, PAIRS, [3, 6, 2.5])
    assert not wrong.ok and wrong.params[2] == 2.5 and np.isnan(wrong.se).all()
    assert_allclose(ap.fit_at(RATIO, PAIRS, [4, 6, 2], tolerance=np.inf).se[0], np.sqrt(18) / 4, rtol=1e-12)


def test_starts_report_distinct_optima():
    y = np.array([-9.0, -8.5, 0.0, 8.0, 8.4, 8.8])
    fit = ap.multistart(CAUCHY, y, np.resize([-8.9, -8.6, 0.1, -0.1, 8.2, 8.5], 42))
    grid = np.linspace(-12, 12, 240_001)
    heights = -np.log(np.pi * (1 + (y[None, :] - grid[:, None]) ** 2)).sum(1)
    peaks = 1 + np.flatnonzero((heights[1:-1] > heights[2:]) & (heights[1:-1] > heights[:-2]))
    peaks, optima = peaks[np.argsort(-heights[peaks])], fit.optima()
    assert_allclose(optima[["value", "theta"]].T, [heights[peaks], grid[peaks]], atol=1e-4)
    assert list(optima["starts"]) == [14, 14, 14] and fit.params == optima["theta"][0]
    assert "Distinct optima: 3" in fit.summary()
    with pytest.raises(ValueError, match=r"inits\[1\]"):
        ap.multistart(CAUCHY, y, [0.0, {"mu": 0.0}])


def test_optimiser_on_many_parameters_is_ok_only_at_the_maximum():
    data = binary(1600, 305)
    fit, peer = ap.fit(LOGIT, data, np.zeros(305), solver=optax.adam(0.05)), sm.Logit(data["y"], data["x"])
    assert_allclose(peer.score(np.asarray(fit.params)), 0, atol=1e-9)
    assert_allclose(fit.se**2, np.diag(np.linalg.inv(-peer.hessian(np.asarray(fit.params)))), rtol=1e-7)
    # The gradient vanishes on separated data too.
    data["x"][:, 1] = data["y"] * (np.arange(1600) < 50)
    with pytest.warns(ap.FitWarning):
        assert not ap.fit(LOGIT, data, np.zeros(305), solver=optax.adam(0.05)).ok
    with pytest.raises(TypeError, match="optax optimiser"):
        ap.fit(LOGIT, data, np.zeros(305), solver="bfgs")


def test_everything_runs_in_a_study():
    estimators = {
        "starts": lambda y: ap.multistart(CAUCHY, y, [jnp.median(y), jnp.median(y) + 0.1]),
        "optax": lambda y: ap.fit(CAUCHY, y, 0.3, solver=optax.lbfgs()),
        "supplied": lambda y: ap.fit_at(CAUCHY, y, jnp.median(y), tolerance=0.3),
    }
    study = ap.simulate(lambda key: jax.random.cauchy(key, (101,)), estimators, reps=30)
    y, best = np.array([study.data(r) for r in range(30)]), study.estimates["starts"]
    scores = 2 * (y - best) / (1 + (y - best) ** 2)
    assert_allclose(scores.sum(1), 0, atol=1e-9)
    assert_allclose(study.estimates["optax"], best, atol=1e-9)
    errors = study.se["starts"][:, 0] ** 2 * np.linalg.norm(scores, axis=1)
    near = np.abs(np.median(y, 1) - best[:, 0]) < 0.3 * errors
    assert 0 < near.sum() < 30 and np.array_equal(study.ok["supplied"], near)


@pytest.mark.parametrize("solver", [None, optax.adam(0.1)])
def test_batches_give_the_full_fit_in_bounded_memory(solver):
    data = binary(60_000, 3)
    # Sorted by the response, every batch but one is separated on its own.
    data = {name: values[np.argsort(data["y"])] for name, values in data.items()}
    batches = lambda: ({name: values[i : i + 300] for name, values in data.items()} for i in range(0, 60_600, 300))
    options = {"cov": "hc1", "solver": solver, "sample": 300}
    fit, peer = ap.fit_batches(LOGIT, batches, np.zeros(3), **options), sm.Logit(data["y"], data["x"])
    peer = peer.fit(disp=0, cov_type="HC0", tol=1e-12)
    assert fit.n == 60_000 and fit.se_ok
    assert_allclose([*fit.params, fit.loglik], [*peer.params, peer.llf], rtol=1e-8)
    assert_allclose(fit.se, peer.bse * np.sqrt(60_000 / 59_997), rtol=1e-5)
    if solver is None:
        tracemalloc.start()
        ap.fit_batches(LOGIT, batches, np.zeros(3), **options)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < data["x"].nbytes / 2


def test_mistakes_with_batches():
    batches = [binary(100, 3, seed) for seed in range(3)]
    with pytest.raises(TypeError, match="only once"):
        ap.fit_batches(LOGIT, iter(batches), np.zeros(3))
    with pytest.raises(ValueError, match="`cov` must be"):
        ap.fit_batches(LOGIT, batches, np.zeros(3), cov="hc3")
    separated = [batch | {"y": batch["x"][:, 1] > 0} for batch in batches]
    with pytest.warns(ap.FitWarning):
        assert not ap.fit_batches(LOGIT, separated, np.zeros(3), cov="hc1", solver=optax.adam(0.1)).ok
    batches[2]["x"][5, 1] = np.nan
    with pytest.raises(ValueError, match=r"In batch 2: Column 'x' .* row 5"):
        ap.fit_batches(LOGIT, batches, np.zeros(3))


def test_repeated_transform_is_compiled_once_and_sees_new_values():
    fit, calls, power = ap.fit_at(RATIO, PAIRS, [3, 6, 2]), [], 2

    def g(theta):
        return theta[2] ** power

    first = fit.transform(g)
    listen = lambda event, *_, **__: calls.append(event)
    jax.monitoring.register_event_duration_secs_listener(listen)
    again = fit.transform(g)
    jax.monitoring.unregister_event_duration_listener(listen)
    assert all(event.endswith("jaxpr_trace_duration") for event in calls)
    assert_allclose([first.se, again.se], 4 * fit.se[2], rtol=1e-12)
    power = 3
    assert_allclose(fit.transform(g).se, 12 * fit.se[2], rtol=1e-12)
    assert_allclose(jax.jit(jax.grad(lambda c: fit.transform(lambda t: c * t[2]).se))(5.0), fit.se[2], rtol=1e-12)


def test_one_step_makes_the_moment_estimate_of_a_mixture_efficient():
    share, gap, n, reps = 0.3, 3.0, 2000, 400
    model = ap.Model(
        lambda t, y: jnp.log((1 - t["p"]) * norm.pdf(y) + t["p"] * norm.pdf(y, t["mu"])),
        constraints={"p": ap.interval(0, 1)},
    )

    def moments(y):
        mu = (jnp.mean(y**2) - 1) / jnp.mean(y)
        return {"mu": mu, "p": jnp.mean(y) / mu}

    def generate(key):
        first, second = jax.random.split(key)
        return jax.random.normal(first, (n,)) + gap * (jax.random.uniform(second, (n,)) < share)

    study = ap.simulate(generate, {"moments": moments, "step": lambda y: ap.one_step(model, y, moments)}, reps=reps)
    y = np.linspace(-9, 12, 4001)
    low, high = np.exp(-(y**2) / 2) / np.sqrt(2 * np.pi), np.exp(-((y - gap) ** 2) / 2) / np.sqrt(2 * np.pi)
    slopes = np.array([share * high * (y - gap), high - low])
    bound = np.sqrt(np.diag(np.linalg.inv(slopes / ((1 - share) * low + share * high) @ slopes.T * (y[1] - y[0]))) / n)
    assert study.ok["step"].all()
    assert_allclose(study.estimates["step"].std(0), bound, rtol=4 / np.sqrt(2 * reps))
    assert study.estimates["moments"][:, 0].std() > 1.2 * study.estimates["step"][:, 0].std()
