"""Values and the first three derivatives of the special functions, against mpmath."""

import itertools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
import scipy.special
import scipy.stats

from asympt import special


def _quickly_compiled(fn):
    return jax.jit(fn, compiler_options={"xla_backend_optimization_level": 0})


def _t_logpdf(t, df):
    return -mp.log(mp.beta(df / 2, 0.5) * mp.sqrt(df)) - (df + 1) / 2 * mp.log1p(t * t / df)


def _t_logcdf(t, df):
    if abs(t) < 2:
        return mp.log(0.5 + t * mp.exp(_t_logpdf(0, df)) * mp.hyp2f1(0.5, (df + 1) / 2, 1.5, -t * t / df))
    tail = mp.betainc(df / 2, 0.5, 0, df / (df + t * t), regularized=True) / 2
    return mp.log(tail) if t < 0 else mp.log1p(-tail)


def _log_ndtr(x):
    return mp.log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-x))


GAMMA_POINTS = [(2, 3), (2, 2.999), (1, 2), (0.01, 1.02), (0.3, 1e-9), (3.5, 60), (40, 7), (300, 301.5), (300, 299)]
BETA_POINTS = [(3, 3, 0.5), (1, 1, 0.2), (0.05, 2, 0.4), (2, 5, 1e-8), (40.5, 0.5, 0.96), (90, 60, 0.61)]
CASES = {
    "exprel": (lambda x: mp.hyp1f1(1, 2, x), [0, 1e-9, 0.199, 0.201, -0.21, 30, -800]),
    "log1prel": (lambda x: mp.hyp2f1(1, 1, 2, -x), [0, 1e-9, 0.0299, 0.0301, -0.031, -0.999, 1e9]),
    "softplus": (lambda x: mp.log1p(mp.exp(x)), [0, 1e-3, -40, 40, 800]),
    "log1mexp": (lambda x: mp.log1p(-mp.exp(x)), [-1e-12, -0.69, -0.7, -50]),
    "log_ndtr": (_log_ndtr, [0, -3, -14.9, -15.1, -1e4, 6, 30]),
    "boxcox": (lambda x, k: mp.log(x) * mp.hyp1f1(1, 2, k * mp.log(x)), [(3, 0), (1, 0), (0.01, 1e-9), (50, -2)]),
    "inv_boxcox": (lambda y, k: mp.exp(y * mp.hyp2f1(1, 1, 2, -k * y)), [(2, 0), (0, 0.5), (3, -0.2)]),
    "betaln": (lambda a, b: mp.log(mp.beta(a, b)), [(3, 3), (1, 1), (5, 5), (10, 0.01), (1e9, 2), (1e7, 3e7)]),
    "log_rising_product": (
        lambda k, s: mp.loggamma(k + 1 / s) - mp.loggamma(1 / s) + k * mp.log(s),
        [(3, 1), (40, 0.1), (7, 1e-9), (1e5, 0.01), (0.5, 30)],
    ),
    "t_logpdf": (_t_logpdf, [(0, 1), (2, 4), (-1e6, 0.5), (1.5, 1e8)]),
    "log_ndtr_between": (lambda a, b: mp.log(mp.ncdf(-a) - mp.ncdf(-b)), [(-1, 1), (40, 41), (-3, -2.9)]),
    "log_gammainc": (lambda a, x: mp.log(mp.gammainc(a, 0, x, regularized=True)), GAMMA_POINTS),
    "log_gammaincc": (lambda a, x: mp.log(mp.gammainc(a, x, regularized=True)), [*GAMMA_POINTS, (2.5, 1e5)]),
    "log_betainc": (lambda a, b, x: mp.log(mp.betainc(a, b, 0, x, regularized=True)), BETA_POINTS),
    "t_logcdf": (_t_logcdf, [(0, 4), (1e-9, 1), (-1.4, 4), (-1.5, 4), (3, 0.7), (-1e8, 5), (30, 9), (-1.8, 500)]),
}


def _along(fn, point, direction):
    """The value and three derivatives along a line, the last in reverse mode."""
    line = lambda s: fn(*(point + s * direction))
    first = lambda s: jax.jvp(line, (s,), (1.0,))
    second = lambda s: jax.jvp(first, (s,), (1.0,))

    def top(s):
        (value, slope), (_, bend) = second(s)
        return bend, (value, slope, bend)

    third, lower = jax.grad(top, has_aux=True)(0.0)
    return jnp.stack([*lower, third])


@pytest.mark.parametrize("name", CASES)
def test_values_and_three_derivatives(name):
    exact, points = CASES[name]
    points = np.array(points, float).reshape(len(points), -1)
    width = points.shape[1]
    # Each argument alone, and all together for the mixed derivatives.
    directions = np.unique(np.vstack([np.eye(width), 1 / np.arange(1, width + 1)]), axis=0)
    pairs = np.array(list(itertools.product(points, directions)))
    found = _quickly_compiled(jax.vmap(lambda pair: _along(getattr(special, name), *pair)))(pairs)
    for (point, direction), ours in zip(pairs, np.asarray(found), strict=True):
        with mp.workdps(120):
            step = mp.mpf(10) ** -25
            f = [exact(*(mp.mpf(p) + k * step * d for p, d in zip(point, direction, strict=True))) for k in range(4)]
            expected = [float(np.diff(f, order)[0] / step**order) for order in range(4)]
        for order, rtol in enumerate([1e-12, 1e-11, 1e-9, 1e-7]):
            # A derivative that vanishes is held to the size of those before it.
            floor = 1e-13 * min(1.0, max(np.abs(expected[: order + 1]))) + 1e-40
            floor += 1e-15 * (name in ("betaln", "log_rising_product"))  # Differences of terms of size 1.
            assert ours[order] == pytest.approx(expected[order], rel=rtol, abs=floor), (point, direction, order)


def test_published_values():
    slope = jax.grad(special.log_gammaincc)
    assert _quickly_compiled(jax.value_and_grad(slope))(2.0, 3) == pytest.approx((0.991349, -0.584534), abs=1e-6)
    assert _quickly_compiled(jax.hessian(special.betaln))(3.0, 3) == pytest.approx(0.2136, abs=1e-4)


def test_incomplete_functions_over_wide_ranges():
    rng = np.random.default_rng(0)
    a, b = 10 ** rng.uniform(-2, 5, (2, 400))
    q = rng.uniform(0.001, 0.999, 400)
    x = scipy.stats.gamma.ppf(q, a)
    np.testing.assert_allclose(np.exp(special.log_gammainc(a, x)), scipy.special.gammainc(a, x), rtol=1e-11)
    np.testing.assert_allclose(np.exp(special.log_gammaincc(a, x)), scipy.special.gammaincc(a, x), rtol=1e-11)
    x = scipy.stats.beta.ppf(q, a, b).clip(1e-300)
    np.testing.assert_allclose(np.exp(special.log_betainc(a, b, x)), scipy.special.betainc(a, b, x), rtol=1e-10)
    np.testing.assert_allclose(np.exp(special.log_betaincc(a, b, x)), scipy.special.betaincc(a, b, x), rtol=1e-10)
    t = 3 * rng.normal(size=400)
    np.testing.assert_allclose(special.t_logcdf(t, 10 * a), scipy.stats.t.logcdf(t, 10 * a), rtol=1e-11)


def test_ends_and_invalid_arguments():
    a, x = np.resize([2, 2, -1, 2, 1e13, 1e10], 400), np.resize([0, np.inf, 1, -1, 1, 1e10], 400)
    expected = [-np.inf, 0, np.nan, np.nan, np.nan, np.log(scipy.special.gammainc(1e10, 1e10))]
    np.testing.assert_allclose(special.log_gammainc(a, x)[:6], expected, rtol=1e-10)
    ends = special.log_betainc(2, 3, np.resize([0, 1, 1.5], 400))[:3]
    np.testing.assert_array_equal(ends, [-np.inf, 0, np.nan])
    np.testing.assert_array_equal(special.t_logcdf(np.resize([-np.inf, np.inf, np.nan], 400), 3)[:3], ends)


def test_zero_times_log_zero_and_infinite_bounds_have_finite_derivatives():
    def terms(theta):
        p, mu, sigma = theta
        mass = special.log_ndtr_between(*special.standardize(np.array([1.0, np.inf]), mu, sigma))
        return special.xlogy(0, p) + special.xlog1py(0, p - 1) + special.xlogy(2, 1 + p) + mass

    plain = lambda theta: 2 * jnp.log1p(theta[0]) + jnp.log(jax.scipy.special.ndtr((theta[1] - 1) / theta[2]))
    ours, expected = _quickly_compiled(lambda t: [(f(t), jax.hessian(f)(t)) for f in (terms, plain)])(
        np.array([0, 0.3, 2])
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-13), ours, expected)
    assert jax.grad(special.xlogy)(0.0, 5) == pytest.approx(np.log(5))


def test_ndtri_exp_inverts_both_tails():
    x = np.array([-1e8, -1e3, -35, -34, -1, 0.5, 8, 30])
    np.testing.assert_allclose(jax.jit(special.ndtri_exp)(scipy.special.log_ndtr(x)), x, rtol=1e-14)
