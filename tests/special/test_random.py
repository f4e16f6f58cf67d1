"""The samplers against SciPy's distribution functions. Each test of fit has the level 10⁻⁴."""

import jax
import numpy as np
import pytest
from scipy import stats

from asympt.special import random

N, LEVEL = 200_000, 1e-4
KEY = jax.random.key(1)


@pytest.mark.parametrize(
    ("name", "parameters", "law"),
    [
        ("uniform", (), stats.uniform()),
        ("normal", (), stats.norm()),
        *[("gamma", (a,), stats.gamma(a)) for a in (0.03, 0.9, 1, 3.7, 1e4)],
        ("gamma", (1e20,), stats.norm(1e20, 1e10)),
        *[("beta", shapes, stats.beta(*shapes)) for shapes in [(0.05, 0.7), (2, 5), (1e4, 0.5)]],
        *[("t", (df,), stats.t(df)) for df in (0.4, 1, 5, np.inf)],
        *[
            ("truncated_normal", ends, stats.truncnorm(*ends))
            for ends in [(9, np.inf), (-np.inf, -300), (-1, 2), (40, 40.01), (-np.inf, np.inf)]
        ],
        ("poisson", (1e24,), stats.norm(1e24, 1e12)),
    ],
)
def test_continuous_laws(name, parameters, law):
    draws = np.asarray(getattr(random, name)(KEY, *parameters, N))
    assert draws.dtype == np.float64
    assert stats.kstest(draws[: N // 4], law.cdf).pvalue > LEVEL
    # Equal cells, with finer ones in the tails, which the first test hardly sees.
    edges = np.r_[0, 1e-4, 1e-3, np.linspace(0.01, 0.99, 50), 0.999, 0.9999, 1]
    counts = np.bincount(np.searchsorted(law.ppf(edges[1:-1]), draws), minlength=len(edges) - 1)
    assert stats.chisquare(counts, N * np.diff(edges)).pvalue > LEVEL


@pytest.mark.parametrize(
    ("name", "parameters", "law"),
    [
        *[("poisson", (rate,), stats.poisson(rate)) for rate in (0.01, 3, 9.99, 10, 14.3, 500, 1e6, 1e8)],
        ("negative_binomial", (6, 0.5), stats.nbinom(2, 0.25)),
        ("negative_binomial", (90, 10), stats.nbinom(0.1, 1 / 901)),
        ("negative_binomial", (12, 0), stats.poisson(12)),
    ],
)
def test_counts(name, parameters, law):
    draws = np.asarray(getattr(random, name)(KEY, *parameters, N))
    assert np.all(draws == np.floor(draws))
    edges = np.unique(law.ppf(np.r_[1e-4, 1e-3, np.linspace(0.01, 0.99, 99), 0.999, 0.9999]))
    counts = np.bincount(np.searchsorted(edges, draws), minlength=len(edges) + 1)
    assert stats.chisquare(counts, N * np.diff(np.r_[0, law.cdf(edges), 1])).pvalue > LEVEL


def test_a_draw_depends_on_its_key_and_position_alone():
    keys = jax.random.split(KEY, 300)
    batch = jax.jit(jax.vmap(lambda key: random.negative_binomial(key, 30, 2, 7)))(keys)
    for i in (0, 299):
        np.testing.assert_array_equal(batch[i], random.negative_binomial(keys[i], 30, 2, N)[:7])


def test_neighbouring_keys_and_elements_are_independent():
    draws = np.asarray(jax.jit(jax.vmap(lambda seed: random.uniform(jax.random.key(seed), 2)))(np.arange(N)))
    for a, b in [draws.T, (draws[::2, 0], draws[1::2, 0]), (draws[::2, 1], draws[1::2, 0])]:
        assert stats.chisquare(np.histogram2d(a, b, 16, [[0, 1]] * 2)[0].ravel()).pvalue > LEVEL


def test_invalid_parameters_give_nan():
    for bad in (-1.0, np.nan):
        for draws in (
            random.gamma(KEY, bad, N),
            random.poisson(KEY, bad, N),
            random.t(KEY, bad, N),
            random.beta(KEY, 1, bad, N),
            random.negative_binomial(KEY, 1, bad, N),
            random.truncated_normal(KEY, 0, bad, N),
        ):
            assert np.isnan(draws).all()
    assert np.isnan(random.poisson(KEY, np.inf, N)).all()
    assert not np.any(np.asarray(random.poisson(KEY, 0, N)))
    with pytest.raises(ValueError, match="one key"):
        random.normal(jax.random.split(KEY))


def test_gamma_draws_carry_the_derivative_of_their_law():
    slope = jax.jit(jax.grad(lambda a: (random.gamma(KEY, a, 20_000) ** 2).mean()))
    # E X² = a(a + 1). One draw's derivative has a standard deviation below 7.
    for a in (0.5, 2.0):
        assert slope(a) == pytest.approx(2 * a + 1, abs=4 * 7 / np.sqrt(20_000))
