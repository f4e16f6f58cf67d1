"""Tests, profile intervals and delta-method errors against R packages on public data."""

import jax.numpy as jnp
import pytest
from corpus import CASES, load
from numpy.testing import assert_allclose

import asympt as ap

TESTS = {"wald": ap.wald_test, "score": ap.score_test, "lr": ap.lr_test}
COVARIANCES = {"cluster": ap.Cluster("firm", correction="regression"), "hac": ap.HAC(7)}


def under(fit, entry):
    kind = entry.get("vcov", "observed")
    return fit if kind == "observed" else fit.with_cov(COVARIANCES.get(kind, kind))


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"huber_stackloss", "quantile_engel"}))
def test_r_case(name):
    (frame, expected), case = load(name), CASES[name]
    rtol, estimate = expected["rtol"], dict(zip(expected["names"], expected["estimate"], strict=True))
    # Starting at R's estimate keeps its labels for the mixture. Its GARCH estimate is a few digits short.
    fit = (ap.fit_at if name == "garch_dem2gbp" else ap.fit)(case.problem, frame, estimate, weights=case.weights)
    assert expected.keys() & {"tests", "profile_ci", "delta"}
    for entry in expected.get("tests", []):
        tested = under(fit, entry)
        result = TESTS[entry["type"]](tested, entry["restrict"])
        assert result.ok and result.df == entry["df"]
        assert_allclose(result.statistic, entry["statistic"], rtol=rtol["tests"], err_msg=str(entry))
        if tested.df is None:
            assert_allclose(result.pvalue, entry["p"], rtol=100 * rtol["tests"])
    for parameter, ends in expected.get("profile_ci", {}).items():
        assert_allclose(ap.profile_interval(fit, parameter), ends, rtol=rtol["profile_ci"], err_msg=parameter)
    for entry in expected.get("delta", []):
        formula = compile(entry["expr"], name, "eval")
        found = under(fit, entry).transform(lambda t, f=formula: eval(f, {"exp": jnp.exp, "log": jnp.log}, t))
        assert_allclose([found.params, found.se], [entry["estimate"], entry["se"]], rtol=rtol["delta"])
