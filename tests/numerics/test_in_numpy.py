"""A call that runs in NumPy gives what the compiled one does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import asympt as ap
from asympt._compiling import staging, tuning
from asympt._compiling.in_numpy import budget_for, run_in_numpy
from asympt._jaxprs.interpreter import equations
from asympt._jaxprs.numpy_rules import NUMPY_RULES

RNG = np.random.default_rng(0)
ODD = np.array([0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e300, -1e300, np.inf, -np.inf, np.nan])
CUBE, WHOLE = RNG.normal(size=(2, 3, 4)), np.array([7, -7, 0, 3, -8, 1])
UNARY = "abs sign square sqrt rsqrt floor ceil exp expm1 log log1p tanh sinh cosh asinh logistic neg is_finite"
BINARY = "add sub mul div rem pow max min lt le gt ge eq ne"


def everything(odd, cube, whole):
    a, b = jnp.broadcast_arrays(odd[:, None], odd[None, :])
    flags, divisors = cube > 0, jnp.where(whole[::-1] == 0, 2, whole[::-1])

    def halve(state):
        return state[0] / 2, state[1] + 1

    return [
        [getattr(lax, name)(odd) for name in UNARY.split()],
        [getattr(lax, name)(a, b) for name in BINARY.split()],
        [f(cube) for f in (lax.sin, lax.cos, lax.tan, lax.stop_gradient, lax.optimization_barrier, jnp.copy)],
        [odd**3, odd**-2, lax.clamp(-1.0, odd, 2.0), jax.grad(lambda x: jnp.sum(x * x + x))(cube)],
        [
            lax.div(whole, divisors),
            lax.rem(whole, divisors),
            whole**2,
            ~whole,
            flags & flags[::-1],
            flags | flags[::-1],
        ],
        [flags ^ flags[::-1], odd.astype(int), odd.astype(np.int32), odd.astype(bool), whole.astype(float)],
        [f(x, 1) for f in (jnp.sum, jnp.prod, jnp.max, jnp.min, jnp.argmax, jnp.argmin) for x in (cube, a - b)],
        [jnp.all(flags, (0, 2)), jnp.any(flags, 1), jnp.sum(cube[:, :0], 1), jnp.max(cube[:0], initial=-1.0)],
        [f(cube, 2, back) for f in (lax.cumsum, lax.cumprod, lax.cummax, lax.cummin) for back in (False, True)],
        [jnp.einsum("bij,bkj->kbi", cube, cube), cube[0, 0] @ cube[1, 1], jnp.outer(whole, whole)],
        [lax.pad(cube, 9.0, [(1, 0, 0), (-1, 2, 1), (2, -3, 2)]), lax.broadcasted_iota(int, (2, 3), 1)],
        [lax.dynamic_slice(cube, (whole[0], whole[2], whole[5]), (1, 2, 2)), cube[::-1, 1:, ::2].T.ravel()],
        [lax.dynamic_update_slice(cube, -cube[:1, :2, :2], (whole[3], whole[5], whole[0]))],
        [jnp.concatenate([cube, cube], 1), jnp.stack([cube, -cube], 2), jnp.split(cube, [1], 2), jnp.unstack(cube)],
        jnp.tile(cube, (2, 1, 3)),
        [lax.select_n(jnp.abs(whole) % 3, whole, 2 * whole, 3 * whole), lax.switch(whole[0], [jnp.sin, jnp.cos], cube)],
        lax.scan(lambda total, x: (total + x, total * x), cube[0, 0], cube[1], reverse=True),
        jax.vmap(lambda x: lax.while_loop(lambda state: state[0].sum() > 1, halve, (x, 0)))(9 * cube[0] ** 2),
        [jnp.linalg.inv(cube[0, :, :3]), jnp.sort(cube), jax.nn.softplus(cube), cube[whole % 2]],
    ]


def test_every_rule_agrees_with_xla_on_awkward_values():
    closed = jax.make_jaxpr(everything)(ODD, CUBE, WHOLE)
    untried = set(NUMPY_RULES) - {eqn.primitive.name for eqn in equations(closed)}
    assert untried <= {"stack", "unstack", "copy"}
    found = run_in_numpy(closed.jaxpr, [*closed.consts, ODD, CUBE, WHOLE], budget_for(closed))
    for ours, theirs in zip(found, jax.tree.leaves(jax.jit(everything)(ODD, CUBE, WHOLE)), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if ours.dtype == float:
            assert_allclose(ours, theirs, rtol=1e-13, atol=1e-15)
        else:
            assert_array_equal(ours, theirs)


@pytest.fixture
def compiled(monkeypatch, as_shipped):
    """A list with an entry for each compilation."""
    calls, original = [], tuning.compile_tuned
    monkeypatch.setattr(tuning, "compile_tuned", lambda *a, **options: calls.append(1) or original(*a, **options))
    return calls


def test_an_analysis_compiles_only_its_fit_until_it_is_repeated(compiled):
    x = np.column_stack([np.ones(90), RNG.normal(size=90)])
    data = {"x": x, "y": RNG.poisson(np.exp(x @ [0.3, 0.4]))}
    fit = ap.fit(ap.Model(lambda b, row: row["y"] * (row["x"] @ b) - 1.01 * jnp.exp(row["x"] @ b)), data, [0.0, 0.0])

    def analysis():
        tests = [test(fit, {fit.names[1]: 0.2}).statistic for test in (ap.lr_test, ap.score_test)]
        return np.hstack([*tests, np.ravel(ap.profile_interval(fit, fit.names[0])), fit.with_cov("hc3").flat_se])

    for _ in range(staging.NUMPY_CALLS):
        first = analysis()
    assert len(compiled) == 1
    assert_allclose(analysis(), first, rtol=1e-11)
    assert len(compiled) > 1


def test_long_loops_large_arrays_and_random_draws_are_compiled_at_once(compiled):
    count_down = lambda n: lax.while_loop(lambda i: i > 0, lambda i: i - 1, n)
    assert staging.staged(count_down)(np.int64(10**7)) == 0
    assert staging.staged(lambda x: jnp.outer(x, x).sum())(np.ones(4000)) == 4000**2
    assert 0 < staging.staged(jax.random.uniform)(jax.random.key(0)) < 1
    assert len(compiled) == 3


def test_a_threshold_on_rounded_data_is_met_in_the_same_way_by_a_fit_and_its_tests(as_shipped):
    """XLA divides by a constant through its reciprocal, and 49·(1/49) is less than 1."""
    data = {"t": np.repeat([1.0, 49.0, 60.0], 10), "y": RNG.normal(size=30)}
    model = ap.Model(lambda b, row: -0.5 * (row["y"] - b * jnp.floor(row["t"] / 49)) ** 2)
    fit = ap.fit(model, data, 0.0)
    assert_allclose(ap.lr_test(fit, {"theta": 1.0}).statistic, ((fit.params - 1) / fit.se) ** 2)


def test_a_result_does_not_change_with_its_argument():
    x = np.zeros(3)
    found = staging.staged(lambda x: x[::-1].reshape(3, 1))(x)
    x[:] = 1
    assert not found.any()
