"""Inputs on which a solver is tempted to report a wrong answer as a success."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import asympt as ap

LOGIT = ap.Model(lambda b, row: row["y"] * (row["x"] @ b) - jax.nn.softplus(row["x"] @ b))
NAIVE_LOGIT = ap.Model(lambda b, row: row["y"] * (row["x"] @ b) - jnp.log(1 + jnp.exp(row["x"] @ b)))
MEAN = ap.Criterion(lambda mu, y: -0.5 * (y - mu) ** 2)
MIXTURE = ap.Model(
    lambda t, y: jax.nn.logsumexp(jnp.log(jnp.array([t["p"], 1 - t["p"]])) + norm.logpdf(y, t["mu"], t["sd"])),
    constraints={"p": ap.interval(0, 1), "sd": ap.positive},
)


def design(*columns):
    return np.column_stack([np.ones(len(columns[0])), *columns])


def failing(status, match, *args, **kwargs):
    with pytest.warns(ap.FitWarning, match=match):
        fit = ap.fit(*args, **kwargs)
    assert fit.status == status
    missing = np.isnan(fit.flat_se)
    assert not fit.se_ok and (missing.any() if status == ap.Status.BOUNDARY else missing.all())
    assert np.isnan(fit.cov[missing]).all() and np.isnan(fit.confint()[missing]).all()
    return fit


@pytest.mark.parametrize("constraints", [None, ap.positive])
def test_rate_in_large_units(constraints):
    model = ap.Model(lambda rate, y: jnp.log(rate) - rate * y, constraints=constraints)
    fit = ap.fit(model, 1e6 * np.array([1, 2, 3, 6]), 1)
    assert_allclose([fit.params, fit.se], [1e-6 / 3, 1e-6 / 6], rtol=1e-9)


def test_mean_far_from_zero():
    fit = ap.fit(MEAN, 1e8 + np.array([1, 2, 3, 6]), 0)
    assert fit.params == 100000003
    assert_allclose(fit.se, 0.9354143, rtol=1e-7)


@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_a_criterion_has_no_scale_of_its_own(unit):
    y = np.random.default_rng(0).standard_cauchy(50)
    problem = ap.Criterion(lambda mu, row: -row[1] * jnp.log(jnp.cosh(row[0] - mu)))
    fits = [ap.fit(problem, np.column_stack([y, np.full(50, u)]), 2.0) for u in (1.0, unit)]
    assert_allclose([fits[1].params, fits[1].se], [fits[0].params, fits[0].se], rtol=1e-8)


@pytest.mark.parametrize("model", [LOGIT, NAIVE_LOGIT])
@pytest.mark.parametrize("slope", [0.0, 36.0, 80.0])
def test_separated_logit_names_the_slope(model, slope):
    data = {"x": design([0, 0, 0, 0, 1, 1]), "y": [0, 1, 0, 1, 1, 1]}
    with pytest.warns(ap.FitWarning, match=None if slope else r"concerns theta\[1\]\.$"):
        fit = ap.fit(model, data, [0.0, slope])
    assert not fit.ok
    assert slope or fit.status == ap.Status.NO_MAXIMUM


@pytest.mark.filterwarnings("ignore::asympt.FitWarning")
@pytest.mark.parametrize("model", [LOGIT, NAIVE_LOGIT])
def test_ok_exactly_when_a_logit_is_not_separated(model):
    rng = np.random.default_rng(1)
    for _ in range(150):
        x = np.round(rng.normal(size=7), rng.integers(3)) * 10.0 ** rng.integers(-3, 4) + rng.integers(2) * 5
        y = rng.random(7) < 0.4
        overlap = 0 < y.sum() < 7 and x[y].min() < x[~y].max() and x[~y].min() < x[y].max()
        assert ap.fit(model, {"x": design(x), "y": y}, np.zeros(2)).ok == overlap, (x, y)


def test_cauchy_leaves_a_minimum():
    fit = ap.fit(ap.Model(lambda mu, y: -jnp.log1p((y - mu) ** 2)), [-3, 3], 0)
    assert_allclose(abs(fit.params), np.sqrt(8), rtol=1e-12)


@pytest.mark.parametrize("flat", [False, True])
def test_mixture_leaves_the_saddle_of_equal_components(flat):
    rng = np.random.default_rng(2)
    y = np.r_[rng.normal(-2, 1, 120), rng.normal(2, 1, 80)]
    if flat:
        # Symmetric, and with a far pair that makes the kurtosis 3, so the Hessian shows no way out.
        from scipy.optimize import brentq
        from scipy.stats import kurtosis

        far = brentq(lambda a: kurtosis(np.r_[y, -y, a, -a]), 3, 30)
        y = np.r_[y, -y, far, -far]
    fit = ap.fit(MIXTURE, y, {"p": 0.5, "mu": np.full(2, y.mean()), "sd": np.full(2, y.std())})
    assert fit.ok and fit.loglik > norm.logpdf(y, y.mean(), y.std()).sum() + 1


@pytest.mark.parametrize("means", [(0, 0), (0, 1), (50, 80), (60, 61)])
def test_mixture_from_starts_in_the_wrong_units(means):
    rng = np.random.default_rng(2)
    y = np.r_[rng.normal(55, 6, 100), rng.normal(80, 6, 170)]
    best = ap.fit(MIXTURE, y, {"p": 0.4, "mu": [55, 80], "sd": [6, 6]})
    fit = ap.fit(MIXTURE, y, {"p": 0.5, "mu": list(means), "sd": [1, 1]})
    assert_allclose(fit.loglik, best.loglik, rtol=1e-12)


def test_collapsing_component_is_not_ok():
    y = np.r_[np.random.default_rng(3).normal(size=30), 8.0]
    failing(ap.Status.NO_MAXIMUM, r"sd\[1\]", MIXTURE, y, {"p": 0.9, "mu": [0.0, 8.0], "sd": [1.0, 0.1]})


@pytest.mark.parametrize("start", [0.0, 1.0, 1e6])
def test_boundary(start):
    model = ap.Model(lambda mu, y: norm.logpdf(y, mu), constraints=ap.positive)
    fit = failing(ap.Status.BOUNDARY, "boundary", model, [-1, -0.5, 0, -0.5], start)
    assert fit.ok and fit.params == 0
    inside = ap.fit(model, [1, 0.5, 0, 0.5], start)
    assert_allclose([inside.params, inside.se], [0.5, 0.5], rtol=1e-9)


def test_variance_component_on_the_boundary_leaves_the_rest_exact():
    model = ap.Model(lambda t, y: norm.logpdf(y, t["mu"], jnp.sqrt(4 + t["sd"] ** 2)), constraints={"sd": ap.positive})
    fit = failing(ap.Status.BOUNDARY, r"concerns sd\.", model, [1, 2, 3, 4.5], {"mu": 0, "sd": 1})
    assert_allclose([fit.params["mu"], fit.params["sd"]], [2.625, 0], rtol=1e-9)
    assert_allclose([fit.se["mu"], fit.se["sd"]], [1, np.nan])


def test_no_root():
    failing(ap.Status.NO_ROOT, "No root", ap.Equations(lambda t, v: (v - t) ** 2 + 1), [1, 2, 3, 6], 0.0)


def test_redundant_equations():
    problem = ap.Equations(lambda t, v: (v - t["a"] - t["b"], v - t["a"] - t["b"]))
    failing(ap.Status.NOT_IDENTIFIED, r"concerns a, b\.", problem, [1, 2, 3, 6], {"a": 0, "b": 0})


def test_duplicated_column_names_the_direction():
    rng = np.random.default_rng(4)
    x, z = rng.normal(size=(2, 80))
    data = {"x": design(x, z, 3 * x), "y": rng.random(80) < 0.5}
    failing(ap.Status.NOT_IDENTIFIED, r"concerns theta\[1\], theta\[3\]\.", LOGIT, data, np.zeros(4))


def test_curved_ridge_and_unused_parameter():
    y = np.random.default_rng(5).normal(3, 1, 40)
    model = ap.Model(lambda t, y: norm.logpdf(y, t[0] * t[1], jnp.exp(t[2])))
    failing(ap.Status.NOT_IDENTIFIED, r"concerns theta\[0\], theta\[1\]\.", model, y, [1.0, 2.0, 0.0])
    failing(ap.Status.NOT_IDENTIFIED, r"theta\[3\]", model, y, [1.0, 2.0, 0.0, 0.0], fixed={"theta[0]": 1})


def test_ill_conditioned_polynomial_keeps_its_digits():
    import mpmath

    rng = np.random.default_rng(6)
    x = np.vander(np.linspace(1990, 2020, 40), 4, increasing=True)
    y = rng.normal(size=40)
    fit = ap.fit(ap.LeastSquares(lambda b, row: row[1] - row[0] @ b), (x, y), np.zeros(4))
    with mpmath.workdps(60):
        design_, response = mpmath.matrix(x.tolist()), mpmath.matrix(y.tolist())
        hat = (design_.T * design_) ** -1 * design_.T
        beta = hat * response
        residual = response - design_ * beta
        se = [mpmath.sqrt(sum((hat[j, i] * residual[i]) ** 2 for i in range(40))) for j in range(4)]
    assert_allclose(fit.params, np.array(list(beta), float), rtol=1e-6)
    assert_allclose(fit.se, np.array(se, float), rtol=1e-6)


def test_exact_fit():
    x = design(np.arange(6.0))
    fit = ap.fit(ap.LeastSquares(lambda b, row: row[1] - row[0] @ b), (x, x @ [0.0, 0.3]), np.ones(2))
    assert fit.ok
    assert_allclose(fit.params, [0, 0.3], atol=1e-14)


def test_the_branch_not_taken_cannot_spoil_derivatives():
    def hurdle(t, y):
        return jnp.where(y > 0, jnp.log(t["p"]) + norm.logpdf(jnp.log(y), t["mu"]) - jnp.log(y), jnp.log1p(-t["p"]))

    fit = ap.fit(ap.Model(hurdle, constraints={"p": ap.interval(0, 1)}), [0, 0, 1, np.e**2], {"mu": 0, "p": 0.3})
    assert_allclose([fit.params["mu"], fit.se["mu"], fit.params["p"]], [1, np.sqrt(0.5), 0.5], rtol=1e-9)


def test_simplex():
    model = ap.Model(lambda p, k: jnp.log(p[k]), constraints=ap.simplex)
    fit = ap.fit(model, [0, 1, 2], np.full(3, 1 / 3), weights=ap.Frequency([2, 3, 5]))
    assert_allclose(fit.params, [0.2, 0.3, 0.5], rtol=1e-10)
    assert_allclose(fit.se, [0.126491, 0.144914, 0.158114], rtol=1e-5)
    empty = failing(ap.Status.BOUNDARY, "boundary", model, [0, 2, 2, 2], np.full(3, 1 / 3))
    assert_allclose(empty.se, np.sqrt([3 / 64, np.nan, 3 / 64]))
    assert_allclose(empty.params, [0.25, 0, 0.75], atol=1e-10)


def test_positive_definite_matrix():
    y = np.random.default_rng(7).multivariate_normal([1, 2], [[2, 1], [1, 3]], 100)
    model = ap.Model(
        lambda t, y: jax.scipy.stats.multivariate_normal.logpdf(y, t["mu"], t["S"]),
        constraints={"S": ap.positive_definite},
    )
    fit, cov = ap.fit(model, y, {"mu": np.zeros(2), "S": np.eye(2)}), np.cov(y.T, bias=True)
    assert_allclose(fit.params["S"], cov, rtol=1e-9)
    assert_allclose(fit.se["S"] ** 2, (cov**2 + np.outer(np.diag(cov), np.diag(cov))) / 100, rtol=1e-7)


def test_ordered_cuts_from_zeros():
    def logpdf(cuts, k):
        return jnp.log(jnp.diff(jax.nn.sigmoid(cuts), prepend=0.0, append=1.0)[k])

    fit = ap.fit(ap.Model(logpdf, constraints=ap.ordered), np.repeat([0, 1, 2], [2, 3, 5]), np.zeros(2))
    assert_allclose(fit.params, [np.log(0.25), 0], atol=1e-10)
    assert_allclose(fit.se, 1 / np.sqrt([1.6, 2.5]), rtol=1e-8)


def test_stacked_ratio():
    problem = ap.Equations(lambda t, row: (row[0] - t[0], row[1] - t[1], t[1] / t[0] - t[2]))
    fit = ap.fit(problem, ([1, 2, 3, 6], [2, 3, 7, 12]), np.ones(3))
    assert_allclose([fit.params[2], fit.se[2]], [2, 0.117851], rtol=1e-5)


def test_a_start_that_nearly_overflows():
    rng = np.random.default_rng(8)
    data = {"x": design(rng.normal(2000, 5, 100)), "y": rng.poisson(3, 100)}
    model = ap.Model(lambda b, row: row["y"] * (row["x"] @ b) - jnp.exp(row["x"] @ b))
    near, far = (ap.fit(model, data, np.full(2, start)) for start in (0.0, 0.1))
    assert_allclose([far.params, far.se], [near.params, near.se], rtol=1e-7)


@pytest.mark.filterwarnings("ignore::asympt.FitWarning")
def test_bounded_least_squares_equals_scipy():
    from scipy.optimize import lsq_linear

    problem = ap.LeastSquares(lambda b, row: row[1] - row[0] @ b, constraints=ap.interval(0, 2))
    rng = np.random.default_rng(9)
    for _ in range(150):
        x = (rng.normal(size=(30, 4)) + 2 * rng.normal(size=(30, 1))) * 10.0 ** rng.integers(-1, 2, 4)
        y = x @ rng.normal(1, 1.5, 4) + rng.normal(size=30)
        fit = ap.fit(problem, (x, y), rng.choice([0, 0.3, 1, 2], 4))
        exact = lsq_linear(x, y, (0, 2), method="bvls", tol=1e-14)
        assert fit.status == (ap.Status.BOUNDARY if exact.active_mask.any() else ap.Status.OK)
        assert_allclose(fit.params, exact.x, atol=1e-7)


@pytest.mark.parametrize("start", [0.0, 45.0])
def test_separation_where_the_score_rounds_to_zero_before_the_curvature(start):
    model = ap.Model(lambda b, row: row["y"] * (b[0] + b[1] * row["x"]) - ap.special.softplus(b[0] + b[1] * row["x"]))
    with pytest.warns(ap.FitWarning):
        assert not ap.fit(model, {"x": [0, 0, 0, 1, 1], "y": [0, 1, 0, 1, 1]}, [0.0, start]).ok
