"""The substitutions and compiler options change no function by more than rounding."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special as sp
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import asympt as ap
from asympt._compiling import staging, tuning

staged = functools.partial(staging.staged, compile_at_once=True)

RNG = np.random.default_rng(0)
SIZE = 2**14
UNIT = np.r_[RNG.uniform(-1, 1, SIZE), 1 - np.logspace(-16, -1, 200), np.logspace(-200, -1, 200), 0, 1, -1, 2, np.nan]
POSITIVE = np.r_[np.exp(RNG.uniform(-8, 8, SIZE)), np.logspace(-100, 100, 200), 1, 2, np.nan]
ANY = np.r_[POSITIVE, 1 + UNIT * 1e-3, 0, -1, -2.5, np.inf, -np.inf]


@pytest.mark.parametrize(
    ("ours", "exact", "x", "atol"),
    [
        (lax.log, np.log, ANY, 0),
        (lax.log1p, np.log1p, np.r_[ANY, UNIT], 0),
        (lax.erf, sp.erf, np.r_[ANY, UNIT], 0),
        (lax.erf_inv, sp.erfinv, UNIT, 0),
        (lax.tan, np.tan, np.r_[UNIT * np.pi / 2, UNIT * 1e4], 0),
        (lax.tan, np.tan, UNIT * 1e12, 0),
        (lax.lgamma, sp.gammaln, np.r_[POSITIVE, 0, np.inf], 2e-14),
        (lax.lgamma, sp.gammaln, np.r_[POSITIVE, -2.5], 2e-14),
        (lax.digamma, sp.digamma, POSITIVE, 5e-15),
        (lambda x: lax.polygamma(1.0, x), lambda x: sp.polygamma(1, x), POSITIVE, 0),
        (lambda x: lax.polygamma(2.0, x), lambda x: sp.polygamma(2, x), POSITIVE[:SIZE], 0),
        (lax.atan, np.arctan, UNIT * 5, 0),
        (lambda x: lax.atan2(x, 1.0 - x), lambda x: np.arctan2(x, 1 - x), UNIT * 5, 0),
    ],
)
def test_function(ours, exact, x, atol):
    # The substitutes are used only on the way into a sum.
    summed = staged(lambda x: jnp.sum(jnp.stack([ours(x), jnp.zeros_like(x)]), 0))
    with np.errstate(all="ignore"):
        assert_allclose(summed(x), exact(x), rtol=1e-14, atol=atol)


def test_untouched_functions_survive_wide_vectors():
    names = ["sin", "cos", "arcsin", "arccos", "sinh", "cosh", "tanh", "arcsinh", "exp", "expm1", "exp2", "cbrt"]
    x = UNIT[:SIZE]
    found = staged(lambda x: [getattr(jnp, name)(x) for name in names])(x)
    assert_allclose(found, [getattr(np, name)(x) for name in names], rtol=1e-13)


def test_power():
    special = [0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, np.inf, np.nan]
    x, y = (
        np.r_[rest, grid.ravel()]
        for rest, grid in zip((POSITIVE[:SIZE], 3 * UNIT[:SIZE]), np.meshgrid(special, special), strict=True)
    )
    keep = ~((x < 0) & np.isinf(y))
    with np.errstate(all="ignore"):
        assert_allclose(staged(lax.pow)(x[keep], y[keep]), (x**y)[keep], rtol=3e-14)


@pytest.mark.parametrize("n", [2, 37, 64])
def test_sort(n):
    x = RNG.choice(np.r_[RNG.normal(size=50), np.inf, -np.inf, np.nan, -np.nan, 0], (600, n))
    assert_array_equal(staged(jnp.sort)(x), np.sort(x))


def test_factorisations_on_every_core_at_once_finish():
    study = ap.simulate(
        lambda key: jax.random.normal(key, (24, 24)), {"det": lambda a: jnp.linalg.slogdet(a)[1]}, reps=8000
    )
    expected = np.sum(np.log(2) + sp.digamma(np.arange(1, 25) / 2)) / 2
    assert abs(study.estimates["det"].mean() - expected) < 4 * study.estimates["det"].std() / np.sqrt(8000)


def test_a_slow_compilation_says_so(monkeypatch, caplog):
    monkeypatch.setattr(tuning, "_PATIENCE", 0.0)
    staged(lambda x: jnp.cumsum(jnp.sin(x)))(np.ones(7))
    assert "is compiling" in caplog.text
