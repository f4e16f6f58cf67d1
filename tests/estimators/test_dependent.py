"""Whole-sample likelihoods against R's survival and fGarch, and statsmodels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from corpus import fitted, in_order, load
from numpy.testing import assert_allclose

import asympt as ap
from asympt.models import ar, cox, garch


def rossi(ties, **options):
    frame, expected = load("cox_rossi")
    model = cox("week", "arrest", ties=ties)
    return ap.fit(model, ap.Data(frame, x=expected["names"]), model.start, **options), frame, expected


def test_breslow_has_lin_and_weis_errors():
    fit, _, expected = rossi("breslow", weights=ap.Frequency(np.ones(432)))
    assert_allclose(fit.params["beta"], expected["estimate"], rtol=1e-9)
    assert_allclose(fit.loglik, expected["loglik"], rtol=1e-11)
    assert_allclose(fit.se["beta"], expected["se"]["observed"], rtol=1e-9)
    assert_allclose(fit.with_cov("sandwich").se["beta"], expected["se"]["lin_wei"], rtol=1e-9)
    assert fit.labels == tuple(f"beta[{name}]" for name in expected["names"])


def test_frequency_weights_repeat_cases():
    from statsmodels.duration.hazard_regression import PHReg

    counts = np.arange(432) % 3
    fit, frame, expected = rossi("breslow", weights=ap.Frequency(counts))
    frame = frame.loc[frame.index.repeat(counts)]
    peer = PHReg(frame["week"], frame[expected["names"]], frame["arrest"], ties="breslow").fit()
    assert_allclose([fit.params["beta"], fit.se["beta"]], [peer.params, peer.bse], rtol=1e-7)
    with pytest.raises(ValueError, match="ties='breslow'"):
        rossi("efron", weights=ap.Frequency(counts))


def test_a_case_without_weight_may_leave_a_risk_set_empty():
    def terms(beta, data, weights):
        return beta * data["x"] - jnp.log(
            (data["t"][None, :] >= data["t"][:, None]) @ (weights * jnp.exp(beta * data["x"]))
        )

    fit = ap.fit(ap.Joint(terms), {"t": [1, 2, 3, 4], "x": [0, 1, 0, 5]}, 0.0, weights=ap.Frequency([1, 1, 1, 0]))
    # The likelihood is r/((r + 2)(r + 1)), for r = exp(beta).
    assert_allclose(fit.params, np.log(2) / 2, rtol=1e-10)


def test_efron():
    fit, frame, expected = rossi("efron")
    wanted = expected["variants"]["efron"]
    assert_allclose(fit.params["beta"], wanted["estimate"], rtol=1e-8)
    assert_allclose(fit.se["beta"], wanted["se"]["observed"], rtol=1e-8)
    assert_allclose(fit.loglik, wanted["loglik"], rtol=1e-11)

    # Score residuals by their definition, one risk set at a time.
    x, time, dead = frame[expected["names"]].to_numpy(float), frame["week"].to_numpy(), frame["arrest"].to_numpy() > 0
    risk, residuals = np.exp(x @ wanted["estimate"]), np.zeros_like(x)
    for t in np.unique(time[dead]):
        tied = dead & (time == t)
        for k in range(tied.sum()):
            share = risk * ((time >= t) - tied * k / tied.sum())
            residuals += (tied / tied.sum() - share / share.sum())[:, None] * (x - share @ x / share.sum())
    assert_allclose(fit.solution.sandwich, fit.cov @ residuals.T @ residuals @ fit.cov, rtol=1e-7)


def test_cox_needs_memory_linear_in_the_rows():
    n = 200_000
    data = {"time": np.ones(n), "event": np.ones(n), "x": np.ones((n, 2))}
    jaxpr = jax.make_jaxpr(cox().function)({"beta": np.zeros(2)}, data, np.ones(n))
    assert max(var.aval.size for eqn in jaxpr.eqns for var in eqn.outvars) <= 2 * n


def test_cox_refuses_other_event_codes():
    with pytest.raises(ValueError, match=r"'event' must be 1 .* rows 0 and 2"):
        ap.fit(cox(), {"time": [1, 2, 3], "event": [2, 1, 2], "x": [0, 1, 0]}, cox().start)


def test_shared_terms_without_case_weights_give_no_sandwich():
    fit = fitted("cox_rossi")
    assert "sandwich se" not in fit.summary()
    with pytest.warns(ap.FitWarning, match=r"terms\(theta, data, weights\)"):
        robust = fit.with_cov("sandwich")
    assert robust.ok and not robust.se_ok


def test_garch():
    frame, expected = load("garch_dem2gbp")
    model = garch(response="y")
    fit = ap.fit(model, frame, model.start, cov="sandwich")
    assert_allclose(in_order(fit.params, expected), expected["estimate_refined"], rtol=1e-8)
    assert_allclose(in_order(fit.se, expected), expected["se"]["hc0"], rtol=1e-5)
    assert_allclose(fit.loglik, expected["loglik"], rtol=1e-11)
    level = fit.transform(lambda t: t["omega"] / (1 - t["alpha"] - t["beta"]))
    assert_allclose([level.params, level.se], [expected["delta"][0][k] for k in ("estimate", "se")], rtol=1e-5)


def test_garch_of_higher_order_follows_its_recursion():
    y = np.random.default_rng(0).normal(size=12)
    theta = {"mu": 0.1, "omega": 0.2, "alpha": np.array([0.1, 0.3]), "beta": np.array([0.4, 0.05])}
    squares, variances = ([np.mean((y - 0.1) ** 2)] * 2 for _ in range(2))
    for value in y:
        variances.append(0.2 + theta["alpha"] @ squares[:-3:-1] + theta["beta"] @ variances[:-3:-1])
        squares.append((value - 0.1) ** 2)
    expected = -0.5 * (np.log(2 * np.pi * np.array(variances)) + np.divide(squares, variances))[2:]
    assert_allclose(jax.jit(garch(2, 2).function)(theta, y), expected, rtol=1e-12)


def test_autoregression():
    from statsmodels.tsa.ar_model import AutoReg

    y, model = load("hac_frozenjuice")[0]["chg"], ar(3)
    fit, peer = ap.fit(model, y, model.start), AutoReg(y.to_numpy(), 3).fit()
    assert_allclose([fit.flat[:4], fit.flat_se[:4]], [peer.params, peer.bse], rtol=1e-9)
    assert_allclose([fit.params["sigma"] ** 2, fit.loglik], [peer.sigma2, peer.llf], rtol=1e-10)
    assert_allclose(model.start(y.to_numpy())["phi"], peer.params[1:], rtol=1e-9)


def test_lin_wei_intervals_cover_when_the_hazards_are_not_proportional():
    def generate(key):
        x, noise = jax.random.normal(key, (2, 300))
        return {"x": x, "time": jnp.exp(-(x**2) + 0.3 * noise), "event": jnp.ones(300)}

    model, reps = cox(ties="breslow"), 1000
    study = ap.simulate(generate, {"cox": lambda data: ap.fit(model, data, model.start, cov="sandwich")}, reps=reps)
    # By symmetry the limit is 0. The model's own errors are half as large as they should be.
    rejected = np.abs(study.estimates["cox"] / study.se["cox"]) > 1.96
    assert study.ok["cox"].all() and abs(rejected.mean() - 0.05) < 4 * np.sqrt(0.05 * 0.95 / reps)
