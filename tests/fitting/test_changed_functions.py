"""Every call sees the user's function as it is then, and compiles only what has really changed."""

import argparse
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose

import asympt as ap
from asympt._compiling import cache, staging
from asympt._compiling.closure import close
from asympt._compiling.staging import staged
from asympt._fitting.first_order import as_optimiser
from asympt._inputs.data import as_table
from asympt._inputs.layout import ravel
from asympt._jaxprs import fresh
from asympt._jaxprs.digest import digest, is_staged
from asympt._jaxprs.interpreter import equations
from asympt._jaxprs.rules import RULE_PARAMS, has_fixed_rule
from asympt._montecarlo import engine
from asympt._solving import newton
from asympt._solving.prepare import prepare

Y = np.array([1.0, 2.0, 6.0])
SETTINGS = argparse.Namespace(shift=0.0)


def shifted(mu, y):
    return -0.5 * (y - mu - SETTINGS.shift) ** 2


def unshifted(mu, y):
    return -0.5 * (y - mu - 0.0) ** 2


def program_of(problem):
    return prepare(problem, ravel(0.0)[1], as_table(Y))


def forbid_compiling(monkeypatch):
    monkeypatch.setattr(staging, "_Executable", lambda *args: pytest.fail("traced again"))
    monkeypatch.setattr(engine, "_Stage", lambda *args: pytest.fail("compiled again"))


def test_a_setting_is_seen_and_an_earlier_fit_keeps_its_own(monkeypatch):
    first, twin = ap.fit(ap.Model(shifted, support=ap.real), Y, 0.0), ap.fit(ap.Model(unshifted), Y, 0.0)
    stored = pickle.dumps(first)
    monkeypatch.setattr(SETTINGS, "shift", 2.0)
    assert_allclose([first.params, ap.fit(ap.Model(shifted), Y, 0.0).params], [3, 1])
    with pytest.raises(ValueError, match="changed since the fit was made"):
        ap.bootstrap(first, reps=10, kind="parametric")
    # The twin shares its program with a function that has changed since.
    assert pickle.loads(pickle.dumps(twin)).inputs.task.objective.program == first.inputs.task.objective.program
    with pytest.warns(UserWarning, match="has changed since"):
        assert pickle.loads(stored).params == first.params


def add_shift(x, *_):
    return x + SETTINGS.shift


def step_with_shift(carry, x):
    return carry, x + SETTINGS.shift


def only_shift(*_):
    return SETTINGS.shift


KEPT_BY_JAX = {
    "jit": jax.jit(add_shift),
    "checkpoint": jax.checkpoint(add_shift),
    "scan": lambda x: jax.lax.scan(step_with_shift, 0.0, x[None])[1][0],
    "fori_loop": lambda x: x + jax.lax.fori_loop(0, 1, only_shift, 0.0),
    "cond": lambda x: x + jax.lax.cond(x > 0, only_shift, only_shift),
    "piecewise": lambda x: jnp.piecewise(x, [x > 0], [add_shift, add_shift]),
    "odeint": lambda x: odeint(only_shift, x, np.array([0.0, 1.0]))[1],
}


@pytest.mark.parametrize("name", KEPT_BY_JAX)
def test_a_setting_is_seen_in_a_function_whose_trace_jax_keeps(name, monkeypatch):
    f = KEPT_BY_JAX[name]
    problem = ap.Criterion(lambda t, y: f(y) * t)
    before = program_of(problem)[0]
    assert program_of(problem)[0] == before and close(f, 1.0).jaxpr is close(f, 1.0).jaxpr
    monkeypatch.setattr(SETTINGS, "shift", 2.0)
    assert_allclose([program_of(problem)[0].trace(np.ones(1), (), (1.0,)), close(f, 1.0)(1.0)], 3)


def test_a_study_sees_such_settings_and_compiles_only_for_them(monkeypatch):
    def study():
        generate = lambda key: KEPT_BY_JAX["scan"](jax.random.uniform(key))
        return ap.simulate(generate, {"shifted": KEPT_BY_JAX["jit"]}, reps=5).estimates["shifted"]

    first = study()
    monkeypatch.setattr(SETTINGS, "shift", 2.0)
    assert_allclose(study(), first + 4)
    forbid_compiling(monkeypatch)
    assert_allclose(study(), first + 4)


def test_only_foreign_bodies_are_traced_twice_and_what_that_leaves_is_dropped(monkeypatch):
    calls, kept = [], fresh.partial_eval.trace_to_jaxpr
    close(lambda x: calls.append(x) or jnp.where(x > 0, jax.nn.softplus(x), jax.scipy.stats.t.logpdf(x, 3.0)), 1.0)
    assert len(calls) == 1
    cleared = []
    stand_in = argparse.Namespace(cache_clear=lambda: cleared.append(kept.cache_clear))
    monkeypatch.setattr(fresh, "partial_eval", argparse.Namespace(trace_to_jaxpr=stand_in))
    for _ in range(fresh._CONTEXTS_KEPT):
        close(KEPT_BY_JAX["jit"], 1.0)
    assert len(cleared) == 1


def with_forward_rule(scale):
    f = jax.custom_jvp(lambda x: x)
    f.defjvps(lambda tangent, _, x: scale[0] * tangent)
    return f


def with_array_in_rule(scale):
    f = jax.custom_jvp(lambda x: x)
    f.defjvp(lambda x, tangent: (f(x[0]), jnp.sum(scale * tangent[0])))
    return f


def with_reverse_rule(scale):
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (f(x), None), lambda _, cotangent: (jnp.sum(cotangent * scale),))
    return f


def with_residual(scale):
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, scale[0]), lambda kept, cotangent: (kept * cotangent,))
    return f


def in_a_call(scale):
    return lambda x: jax.jit(lambda x: jnp.sum(x * scale))(x)


def in_a_loop(scale):
    return lambda x: jax.lax.fori_loop(0, 1, lambda _, x: jax.jit(lambda x: jnp.sum(x * scale))(x), x)


def as_scalar_view(scale):
    return lambda x: x * scale.reshape(())


@pytest.mark.parametrize(
    "make",
    [with_forward_rule, with_array_in_rule, with_reverse_rule, with_residual, in_a_call, in_a_loop, as_scalar_view],
)
def test_what_the_text_of_a_jaxpr_hides_is_seen_and_copied(make):
    scale = np.array([2.0])
    f = make(scale)
    problem = ap.Criterion(lambda t, y: y * f(t))
    before, closure = program_of(problem)[0], close(f, 1.0)
    assert program_of(problem)[0] == before and close(f, 1.0).jaxpr is closure.jaxpr
    scale[0] = 5.0
    slopes = [jax.grad(g)(1.0) for g in (closure, close(f, 1.0))]
    slopes += [jax.grad(p.trace)(np.ones(1), (), (1.0,))[0] for p in (before, program_of(problem)[0])]
    assert_allclose(slopes, [2, 5, 2, 5])


def test_a_rule_inside_a_rule_is_seen():
    scale = np.array([2.0])
    inner, outer = with_forward_rule(scale), jax.custom_jvp(lambda x: x)
    outer.defjvps(lambda tangent, _, x: inner(x) * tangent)
    before = close(outer, 1.0)
    scale[0] = 5.0
    assert [jax.grad(jax.grad(f))(1.0) for f in (before, close(outer, 1.0))] == [2, 5]


def test_a_rule_that_works_only_in_its_place_is_seen():
    scale = np.array([2.0])

    def rule(values, tangents):
        if not isinstance(tangents[1], jax.custom_derivatives.SymbolicZero):
            raise NotImplementedError
        return values[0], scale[0] * tangents[0]

    f = jax.custom_jvp(lambda x, other: x)
    f.defjvp(rule, symbolic_zeros=True)
    before = close(f, 1.0, 1.0)
    assert close(f, 1.0, 1.0).jaxpr is before.jaxpr and jax.grad(before)(1.0, 1.0) == 2
    scale[0] = 5.0
    assert jax.grad(close(f, 1.0, 1.0))(1.0, 1.0) == 5


def test_callbacks_are_told_apart():
    def traced(callback):
        return digest(jax.make_jaxpr(lambda x: jax.pure_callback(callback(), x, x))(1.0))

    fresh, factor = lambda: lambda x: 2 * x, lambda k: lambda: lambda x: k * x
    assert traced(fresh) == traced(fresh)
    assert traced(factor(2)) != traced(factor(3)) and traced(lambda: np.sin) != traced(lambda: np.cos)


def test_large_arrays_and_tracers_are_arguments_and_bounds_are_not():
    table = np.zeros(5000)
    problem = ap.Criterion(lambda t, y: -((y - t - jnp.mean(table)) ** 2))
    first, (kept,) = program_of(problem)
    table += 1
    second, (now,) = program_of(problem)
    assert first == second and (kept.max(), now.min()) == (0, 1)
    found = []
    for _ in range(2):
        jax.make_jaxpr(lambda c: found.append(program_of(ap.Criterion(lambda t, y: c * t * y))[0]))(1.0)
    assert found[0] == found[1]
    upper = np.array(1.0)
    bounded = ap.Model(unshifted, constraints=ap.interval(0.0, upper))
    before = program_of(bounded)[0]
    upper += 1
    assert (before.chart.upper, program_of(bounded)[0].chart.upper) == (1, 2)


def test_an_optimiser_is_known_by_its_step():
    rate = argparse.Namespace(value=0.1)
    scheduled = optax.sgd(lambda step: rate.value)
    before = as_optimiser(scheduled, 2)
    assert before == as_optimiser(optax.sgd(lambda step: 0.1), 2)
    rate.value = 0.2
    assert before != as_optimiser(scheduled, 2)


def test_a_repeated_study_or_bootstrap_neither_compiles_nor_traces_the_solver(monkeypatch):
    design = np.zeros(3)

    def study():
        estimators = {"fit": lambda y: ap.fit(ap.Model(unshifted), y + design, 0.0)}
        return ap.simulate(lambda key: jax.random.uniform(key, (3,)), estimators, reps=20).estimates["fit"]

    def spread(y):
        return ap.bootstrap(ap.fit(ap.Model(unshifted), y, 0.0), reps=20).se

    first, first_spread = study(), spread(Y)
    forbid_compiling(monkeypatch)
    monkeypatch.setattr(newton.batching, "share_of_batch", lambda flag: pytest.fail("traced again"))
    design += 4
    assert_allclose(study(), first + 4)
    assert_allclose(spread(2 * Y), 2 * first_spread)


def test_the_cache_is_bounded_shared_by_threads_and_cleared(monkeypatch):
    store, meeting = cache.Cache(3), threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: store.fetch("a", lambda: [meeting.wait(10)]), range(2))
    assert first is second
    store.fetch("b", list)
    store.fetch("a", list)
    store.fetch("c", list, cost=2)
    assert store.fetch("a", list) is first and store.fetch("b", lambda: "new") == "new"
    # The other tests still want what has been compiled.
    monkeypatch.setattr(cache, "CACHE", store)
    monkeypatch.setattr(jax, "clear_caches", lambda: None)
    ap.clear_caches()
    assert store.fetch("a", lambda: "new") == "new"


def test_jax_still_has_the_names_that_the_digest_relies_on():
    batched = jax.custom_batching.custom_vmap(lambda x: x)
    batched.def_vmap(lambda size, flags, x: (x, flags[0]))
    parts = with_forward_rule([1.0]), with_residual([1.0]), batched, jax.nn.softplus, staged(jnp.sin)
    eqns = list(equations(jax.make_jaxpr(lambda x: [f(x) for f in parts])(1.0)))
    ruled = [eqn for eqn in eqns if eqn.primitive.name in RULE_PARAMS]
    assert [has_fixed_rule(eqn) for eqn in ruled] == [False, False, False, True]
    for eqn in ruled:
        functions = {key for key, value in eqn.params.items() if callable(value) or hasattr(value, "call_wrapped")}
        assert functions == set(RULE_PARAMS[eqn.primitive.name])
    assert sum(map(is_staged, eqns)) == 1
