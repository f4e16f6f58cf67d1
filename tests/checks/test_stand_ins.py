"""Our faster versions of JAX's functions, which large arrays get, must not show in a result."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

from asympt._compiling import elementary, staging, tuning
from asympt._compiling.rewriting import for_device
from asympt._jaxprs.interpreter import equations

staged = functools.partial(staging.staged, compile_at_once=True)

ROUND = np.concatenate([np.arange(1.0, 2001), 10.0 ** np.arange(-20, 23), 2.0 ** np.arange(-30, 60)])


def test_comparisons_at_exact_points_are_those_of_jax(monkeypatch):
    # The suite's level 0 fuses no multiplications with additions, which changes the last digit of JAX's own lgamma.
    monkeypatch.setattr(tuning, "QUICK_OPTIMISATION_LEVEL", 1)

    def seen(y, logs):
        looped = lax.scan(lambda total, _: (total + jnp.sum(jnp.log(y) == logs), None), 0, length=2)[0]
        counts = jnp.floor(jnp.log10(y)), jnp.log(y) / jnp.log(2.0) >= 3, jnp.floor(jnp.exp(lax.lgamma(y % 15 + 1)))
        return looped, *(jnp.sum(count) for count in counts), jnp.sum(2.0 ** (y // 1 % 9)), jnp.log1p(y)

    for ours, theirs in zip(*(run(seen)(ROUND, jnp.log(ROUND)) for run in (staged, jax.jit)), strict=True):
        assert_array_equal(ours, theirs)


def test_sums_and_draws_keep_the_fast_versions():
    """This fails if JAX changes how it makes a uniform draw."""

    def study(key, y):
        return jnp.sum(jax.nn.softplus(y) + lax.lgamma(y)), jnp.log(jax.random.exponential(key, y.shape)) > y

    cpu = jax.devices("cpu")[0]
    names = {e.primitive.name for e in equations(for_device(jax.make_jaxpr(study)(jax.random.key(0), ROUND), cpu))}
    assert {"asympt_log", "asympt_log1p", "asympt_lgamma"} <= names and not names & {"log", "log1p", "lgamma"}


def test_many_inverses_are_taken_one_at_a_time():
    """Sharing them out among threads can wait for ever inside a study."""
    rewritten = for_device(jax.make_jaxpr(jnp.linalg.inv)(np.ones((2000, 4, 4))), jax.devices("cpu")[0])
    assert not {e.primitive.name for e in equations(rewritten)} & {"lu", "triangular_solve"}


@pytest.mark.parametrize("name", ["log", "log1p", "tan", "erf", "erf_inv", "lgamma", "digamma"])
def test_special_values(name):
    special = np.array([0.0, -0.0, 5e-324, -5e-324, 1e-300, 1, -1, 2, 1e308, np.inf, -np.inf, np.nan])
    both = jax.jit(lambda x: (getattr(elementary, name)(x), getattr(lax, name)(x)))
    # One rare value sends a whole array to JAX's own function, so each goes alone.
    ours, theirs = np.array([both(x) for x in special]).T
    # XLA's arithmetic takes a subnormal number for 0.
    assert_allclose(ours, theirs, rtol=1e-14, atol=5e-324)
    assert_array_equal(np.signbit(ours[theirs == 0]), np.signbit(theirs[theirs == 0]))


@pytest.mark.parametrize("odd", [0.5, -0.0, 5e-324])
def test_sort_keeps_zeros_in_their_order(odd):
    rows = np.random.default_rng(0).choice([0.0, odd, -1.0, np.inf, np.nan], (200, 6))
    assert_array_equal(*(np.asarray(run(jnp.sort)(rows)).view(np.int64) for run in (staged, jax.jit)))
