"""Maxima that rounding, a curved valley or the names of the parameters could hide, and starts that are not finite."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats
from numpy.testing import assert_allclose

import asympt as ap
from asympt._compiling.staging import staged
from asympt._fitting.inputs import read_inputs
from asympt._solving.newton import newton

pytestmark = pytest.mark.filterwarnings("ignore::asympt.FitWarning")


def test_a_definite_maximum_is_regular_however_its_valley_curves():
    """The rows choose the shape, so that one compilation serves all."""

    def criterion(t, r):
        across = t[1] - r["curve"] * t[0] ** 2
        return r["a"] * t[0] - r["square"] * t[0] ** 2 / 2 - r["fourth"] * t[0] ** 4 + r["b"] * across - across**2 / 2

    def fit(curve, square, fourth, noise=1.0):
        shape = {"curve": curve, "square": square, "fourth": fourth}
        data = {"a": noise * np.array([1, -1, 1, -1]), "b": [1, 1, -1, -1]} | {k: [v] * 4 for k, v in shape.items()}
        return ap.fit(ap.Criterion(criterion), data, [0.01, 0.3])

    valley = fit(curve=1000.0, square=1.0, fourth=0.0)
    assert valley.se_ok
    assert_allclose([valley.params, valley.se], [[0, 0], [0.5, 0.5]], atol=1e-6)
    assert fit(curve=0.0, square=0.0, fourth=1.0).status == ap.Status.NOT_REGULAR
    assert not fit(curve=0.0, square=0.0, fourth=1.0, noise=0.0).se_ok
    assert not fit(curve=1.0, square=0.0, fourth=0.0).se_ok


def test_the_fast_solver_settles_counts_of_a_billion():
    model, solve = ap.models.negative_binomial(), staged(lambda task: newton(task, jnp.array(True)))
    solved = lambda y: solve(read_inputs(model, {"x": np.ones((60, 1)), "y": y}, model.start, None, None).task)
    for seed in range(6):
        rng = np.random.default_rng(seed)
        y = rng.poisson(1e9 * rng.gamma(5, 0.2, 60))
        solution, settled = solved(y)
        # Beside such a spread Poisson's noise is nothing, and the law is a gamma.
        shape = scipy.stats.gamma.fit(y / 1e9, floc=0)[0]
        shape_variance = 1 / (60 * (scipy.special.polygamma(1, shape) - 1 / shape))
        assert settled
        assert_allclose(solution.theta, [1 / shape, np.log(y.mean())], rtol=1e-4)
        assert_allclose(np.diag(solution.inverse_bread), [shape_variance / shape**4, 1 / (60 * shape)], rtol=1e-3)
        # Counts that vary less than Poisson's are on the boundary, which rounding must not make look like a maximum.
        y = rng.poisson(1e9, 60)
        assert y.var() > y.mean() or not solved(y)[1]


def test_a_bound_beside_which_the_function_is_rounding_error():
    """The beta-binomial tends to the binomial as its correlation goes to 0."""

    def logpmf(t, k):
        size, log_gamma = (1 - t["rho"]) / t["rho"], jax.scipy.special.gammaln
        a, b = t["mu"] * size, (1 - t["mu"]) * size
        return (
            log_gamma(k + a)
            + log_gamma(10 - k + b)
            - log_gamma(10 + size)
            - log_gamma(a)
            - log_gamma(b)
            + log_gamma(size)
        )

    for seed in range(8):
        k = np.random.default_rng(seed).binomial(10, 0.3, 60)
        fit, p = ap.fit(ap.Model(logpmf, constraints=ap.interval(0, 1)), k, {"mu": 0.5, "rho": 0.1}), k.mean() / 10
        if k.var() > 10 * p * (1 - p):
            assert fit.se_ok
            continue
        assert fit.status == ap.Status.BOUNDARY and fit.params["rho"] == 0
        assert_allclose([fit.params["mu"], fit.loglik], [p, np.sum(k * np.log(p) + (10 - k) * np.log1p(-p))], rtol=1e-5)


@pytest.mark.parametrize("ties", ["breslow", "efron"])
def test_cox_terms_when_the_predictor_spans_thousands(ties):
    time, x = np.array([1.0, 2, 2, 3, 4]), np.array([3.0, 2, 1.999, 1, 0])
    data = {"time": time, "event": np.ones(5), "x": x[:, None]}
    shares = scipy.special.softmax(1000 * x[1:3])
    # Only the two tied rows share a risk set with a rival, and each sees them in the same proportions.
    information = 5 * ap.observed_information(ap.models.cox(ties=ties), {"beta": [1000.0]}, data)
    assert_allclose(information, 2 * shares.prod() * 1e-6, rtol=1e-6)


@pytest.mark.parametrize(
    ("logpdf", "expected"),
    [
        (lambda t, y: t * jnp.log(y), r"is not finite in row 1\..*log of a number.*hard_maxima.*will not help"),
        (lambda t, y: jnp.log(t * y), r"is not finite in row 1\..*will not help"),
        (lambda t, y: jnp.log(y + 0.5 - t), r"is not finite at `init`, in row 1\..*log of a number"),
        (lambda t, y: jnp.log(jax.lax.erfc(20 * (2 * t - y))), r"is not finite at `init`, in row 1\."),
        (lambda t, y: jnp.sqrt(y + 1 - t), r"derivatives are not at `init`, in row 1\..*square root of zero"),
        (lambda t, y: jnp.arccos(1 - y * t / 9), r"derivatives are not in row 1\..*`acos`.*will not help"),
    ],
)
def test_what_is_not_finite_is_named(logpdf, expected):
    assert re.search(expected, read_inputs(ap.Model(logpdf), [1.0, 0, 2], 1.0, None, None).explain_bad_start())
