"""Results of R packages on public data, and NIST's certified values."""

import jax.numpy as jnp
import numpy as np
import pytest
from corpus import CASES, fitted, in_order, load, load_nist
from numpy.testing import assert_allclose

import asympt as ap

COVARIANCES = {
    **{name: name for name in ("observed", "opg", "hc0", "hc1", "hc3")},
    "ols": "classical",
    "opg_frequency": "opg",
    "hc0_frequency": "hc0",
    "cluster": ap.Cluster("firm", correction="regression"),
    "twoway": ap.Cluster("firm", "year", correction="regression"),
    "twoway_hc0": ap.Cluster("firm", "year", correction="none"),
    "hac": ap.HAC(7),
}


@pytest.mark.parametrize("name", CASES)
def test_r_case_from_a_naive_start(name):
    fit, (_, expected) = fitted(name), load(name)
    assert fit.ok and fit.se_ok
    key = "estimate_refined" if "estimate_refined" in expected else "estimate"
    assert_allclose(in_order(fit.params, expected), expected[key], rtol=max(expected["rtol"][key], 1e-8))
    if total := expected.get("loglik", expected.get("objective")):
        assert_allclose(fit.loglik, total, rtol=1e-10)
    covariances = COVARIANCES | {"cluster_hc0": ap.Cluster(expected.get("cluster", [None])[0], correction="none")}
    for kind in expected["se"].keys() & covariances.keys():
        # R's errors are at its own estimate, which can be a few digits short of the refined one.
        rtol = max(expected["rtol"]["se"][kind], expected["rtol"]["estimate"], 1e-8)
        errors = in_order(fit.with_cov(covariances[kind]).se, expected)
        assert_allclose(errors, expected["se"][kind], rtol=rtol, err_msg=kind)


def test_sampling_weights():
    frame, expected = load("poisson_insurance")
    init = dict.fromkeys(expected["names"], 0.0)
    fit = ap.fit(CASES["poisson_insurance"].problem, frame, init, weights=ap.Sampling("w"))
    assert_allclose(in_order(fit.se, expected), expected["se"]["hc0_sampling"], rtol=1e-8)


def _cubic_ratio(b, x):
    return (b[0] + b[1] * x + b[2] * x**2 + b[3] * x**3) / (1 + b[4] * x + b[5] * x**2 + b[6] * x**3)


def _enso(b, x):
    waves = [(b[1], b[2], 12), (b[4], b[5], b[3]), (b[7], b[8], b[6])]
    return b[0] + sum(c * jnp.cos(2 * np.pi * x / p) + s * jnp.sin(2 * np.pi * x / p) for c, s, p in waves)


def _saturation(b, x):
    return b[0] * (1 - jnp.exp(-b[1] * x))


def _chwirut(b, x):
    return jnp.exp(-b[0] * x) / (b[1] + b[2] * x)


NIST = {
    "BoxBOD": _saturation,
    "Chwirut1": _chwirut,
    "Chwirut2": _chwirut,
    "ENSO": _enso,
    "Hahn1": _cubic_ratio,
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH17": lambda b, x: b[0] + b[1] * jnp.exp(-x * b[3]) + b[2] * jnp.exp(-x * b[4]),
    "Misra1a": _saturation,
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Rat42": lambda b, x: b[0] / (1 + jnp.exp(b[1] - b[2] * x)),
    "Roszman1": lambda b, x: b[0] - b[1] * x - jnp.arctan(b[2] / (x - b[3])) / np.pi,
    "Thurber": _cubic_ratio,
}


@pytest.mark.parametrize("name", NIST)
def test_nist_nonlinear(name):
    table, data = load_nist(f"nist/{name}.dat")
    curve = NIST[name]
    problem = ap.LeastSquares(lambda b, row: row[0] - curve(b, row[1]))
    for start in table[:, :2].T:
        fit = ap.fit(problem, data, start, cov="classical")
        assert_allclose(fit.params, table[:, 2], rtol=1e-7)
        assert_allclose(fit.se, table[:, 3], rtol=1e-6)


def test_nist_longley():
    table, data = load_nist("nist_linear/Longley.dat")
    fit = ap.fit(ap.LeastSquares(lambda b, row: row[0] - b[0] - row[1:] @ b[1:]), data, np.zeros(7), cov="classical")
    assert_allclose(fit.params, table[:, 0], rtol=1e-9)
    assert_allclose(fit.se, table[:, 1], rtol=1e-9)
