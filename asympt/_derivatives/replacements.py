"""Runs a user's jaxpr with each part that lacks a derivative, or has a wrong one, replaced.

Afterwards the function can be differentiated in either mode and to any order, wherever it is smooth.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, jaxpr_as_fun, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from .._functions.gamma_ratios import betaln
from .._functions.incomplete import log_betainc, log_gammainc, log_gammaincc
from .._functions.normal import log_ndtr
from .._functions.stable import above, smooth, within
from .._inputs.aliases import FlatParams
from .._jaxprs import origins
from .._jaxprs.authors import rule_calls_outside
from .._jaxprs.bodies import bodies, with_bodies
from .._jaxprs.calls import plain_call
from .._jaxprs.interpreter import AnyJaxpr, bind, interpret, opened
from .._jaxprs.markers import is_held_constant
from .modes import WAYS, Function, Way, has_second_derivatives, with_forward_mode, with_reverse_mode
from .stuck import holding_stuck_values

# All arguments but the last are shapes. While those are free of θ, JAX's own function is faster and enough.
_LOG_OF_INCOMPLETE: dict[str, Callable[..., Array]] = {
    "igamma": log_gammainc,
    "igammac": log_gammaincc,
    "regularized_incomplete_beta": log_betainc,
}
# JAX's `betaln` has a wrong Hessian at a = b before 0.12, and since then takes seconds to compile. Its `log_ndtr` is
# several times slower than ours.
_WHOLE_CALLS: dict[str, Callable[..., Array]] = {"betaln": betaln, "log_ndtr": log_ndtr}
# Probabilities whose sum is further than this from 1 were not meant to add up, whatever rounding they went through.
_TOTAL_TOLERANCE = 1e-6


@smooth
def _nan_below(x: Array, limit: Array | float) -> Array:
    """0, or NaN for an x below `limit`, to be added to a function that has no meaning there."""
    return jnp.where(above(jnp.asarray(limit), x), np.nan, 0.0)


def _nan_outside(x: Array, lowest: float, highest: float) -> Array:
    x = x + _nan_below(x, lowest)
    return x if highest == np.inf else x + _nan_below(-x, -highest)


@smooth
def _nan_off_simplex(p: Array) -> Array:
    return jnp.where(within(jnp.sum(p, -1, keepdims=True) - 1, _TOTAL_TOLERANCE), 0.0, np.nan)


def _count_times_log(log: Callable[[Array], Array], pole: float, count: Array, y: Array) -> Array:
    """count·log(y). JAX's is 0 at a count of 0 even for a negative probability, and has no derivative at y = 0."""
    count, logs, spoiler = jnp.broadcast_arrays(count, log(y), _nan_below(y, pole))
    return jnp.where(count == 0, spoiler, count * logs)


def _replacement(eqn: JaxprEqn, moving: Sequence[bool]) -> Callable[..., Array] | None:
    """Our version of one operation, given which of its operands move with θ."""
    name = eqn.primitive.name
    if not _is_float64(eqn):
        return None
    if name in _LOG_OF_INCOMPLETE and any(moving[:-1]):
        return lambda *args: jnp.exp(_LOG_OF_INCOMPLETE[name](*args))
    if name == "lgamma" and origins.density_of(eqn):
        # JAX's densities take a negative shape, between whose poles they have maxima.
        return lambda x: lax.lgamma(x) + _nan_below(x, 0.0)
    if list(moving) != [False, True]:
        return None
    if origins.is_special_function(eqn, "xlog1py"):
        return lambda x, y: _count_times_log(jnp.log1p, -1.0, x, y)
    if not origins.is_special_function(eqn, "xlogy"):
        return None
    xlogy = lambda x, y: _count_times_log(jnp.log, 0.0, x, y)
    if origins.density_of(eqn) == "multinomial":
        return lambda x, p: jnp.add(*jnp.broadcast_arrays(xlogy(x, p), _nan_off_simplex(p)))
    return xlogy


def _is_float64(eqn: JaxprEqn) -> bool:
    # Arithmetic in float32 is left as it is, to be refused later.
    return all(getattr(var.aval, "dtype", None) == np.float64 for var in eqn.invars)


def _whole_calls(jaxpr: AnyJaxpr) -> dict[int, tuple[Callable[..., Array], JaxprEqn]]:
    """By the id of the last equation of each call in `_WHOLE_CALLS`, our function and the call's first equation."""
    eqns = opened(jaxpr).eqns
    return {
        id(eqns[start + length - 1]): (ours, first)
        for start, first in enumerate(eqns)
        for name, ours in _WHOLE_CALLS.items()
        if _is_float64(first) and (length := origins.length_of_call(eqns, start, name))
    }


def _may_change(eqn: JaxprEqn) -> bool:
    """Whether the equation or one inside it is of a kind that is replaced."""
    if eqn.primitive.name in ("custom_vjp_call", "while") or rule_calls_outside(eqn):
        return True
    if eqn.primitive.name in ("custom_jvp_call", "lgamma", *_LOG_OF_INCOMPLETE):
        patterns = [[True] * len(eqn.invars), [False, True][-len(eqn.invars) :]]
        return any(_replacement(eqn, moving) for moving in patterns)
    if is_held_constant(eqn) or str(eqn.params.get("name")).startswith("_smooth_"):
        return False
    return any(map(_needs_rewriting, jaxprs_in_params(eqn.params)))


def _needs_rewriting(jaxpr: AnyJaxpr) -> bool:
    return bool(_whole_calls(jaxpr) or origins.unchecked_ranges(jaxpr)) or any(map(_may_change, opened(jaxpr).eqns))


class _Value(NamedTuple):
    array: Any
    moving: bool


class _Rewriter:
    """`has_loop` says afterwards whether θ passed through a `while_loop`, which has no reverse mode."""

    def __init__(self, way: Way | None = None) -> None:
        self._way, self._in_solver, self.has_loop = way, False, False

    def run(self, jaxpr: AnyJaxpr, moving: Sequence[bool], args: Sequence[Any]) -> list[Any]:
        return [value.array for value in self._call(jaxpr, list(map(_Value, args, moving)), locate=True)]

    def _call(self, jaxpr: AnyJaxpr, args: Sequence[_Value], locate: bool = False) -> list[_Value]:
        calls, ranges, operands = _whole_calls(jaxpr), origins.unchecked_ranges(jaxpr), {}

        def rule(eqn: JaxprEqn, values: list[_Value]) -> list[_Value]:
            if id(eqn) in ranges and values[0].moving:
                values = [_Value(_nan_outside(values[0].array, *ranges[id(eqn)]), True), *values[1:]]
            operands[id(eqn)] = values
            if id(eqn) not in calls:
                return self._step(eqn, values)
            # The call's earlier equations have no other use, and are dropped with the rest of the dead code.
            ours, first = calls[id(eqn)]
            given = operands[id(first)]
            return [_Value(ours(*(value.array for value in given)), any(value.moving for value in given))]

        return interpret(
            jaxpr, args, origins.located(rule) if locate else rule, lambda value, aval: _Value(value, False)
        )

    def _step(self, eqn: JaxprEqn, values: list[_Value]) -> list[_Value]:
        name, args, moving = eqn.primitive.name, [v.array for v in values], [v.moving for v in values]
        enters = self._in_solver or _may_change(eqn)
        if any(moving) and self._in_solver and origins.chooses_step_size(eqn):
            return [_Value(x, False) for x in bind(eqn, *lax.stop_gradient(args))]
        if enters and (body := plain_call(eqn)) is not None:
            return self._call(body, values)
        if enters and bodies(eqn, moving, True):
            self.has_loop |= name == "while" and any(moving)
            results = bind(with_bodies(eqn, moving, any(moving), self.run), *args)
        elif not any(moving) or name == "stop_gradient":
            return [_Value(x, False) for x in bind(eqn, *args)]
        elif origins.is_solver_loop(eqn):
            outside, self._in_solver = self._in_solver, True
            results = self.run(eqn.params["call_jaxpr"], moving, args)
            self._in_solver = outside
        elif name == "custom_vjp_call":
            results = self._reverse_only(eqn, args, moving)
        elif rule_calls_outside(eqn):
            results = _with_way(eqn, WAYS[-1])(*args)
        elif (ours := _replacement(eqn, moving)) is not None:
            results = [ours(*args)]
        else:
            results = bind(eqn, *args)
        return [_Value(x, any(moving) and jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)) for x in results]

    def _reverse_only(self, eqn: JaxprEqn, args: list[Any], moving: list[bool]) -> list[Any]:
        wrap = functools.partial(_with_way, eqn)
        if self._way is not None:
            return wrap(self._way)(*args)
        usable = (way for way in WAYS[:-1] if has_second_derivatives(wrap(way), args, moving))
        return wrap(next(usable, WAYS[-1]))(*args)


def _with_way(eqn: JaxprEqn, way: Way) -> Function:
    return with_forward_mode(functools.partial(bind, eqn), way, functools.partial(_rerun, way))


def _rerun(way: Way, fn: Function, args: Sequence[Array]) -> list[Array]:
    moving = [jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact) for x in args]
    return _Rewriter(way).run(jax.make_jaxpr(fn)(*args), moving, args)


def eval_with_replacements(jaxpr: Any, constants: Sequence[Any], theta: FlatParams, *columns: Any) -> list[Any]:
    """`eval_jaxpr` for a function of θ and some columns of finite numbers. It closes over no arrays of its own."""
    count, args, rewriter = len(constants), (theta, *constants, *columns), _Rewriter()

    def replaced(theta: Array, *others: Any) -> list[Array]:
        moving = [False] * count + [True] + [False] * len(columns)
        return rewriter.run(jaxpr, moving, [*others[:count], theta, *others[count:]])

    if _needs_rewriting(jaxpr):
        closed = jax.make_jaxpr(replaced)(*args)
        changed = holding_stuck_values(closed, 0, 1 + count) or jaxpr_as_fun(closed)
    elif (holding := holding_stuck_values(jaxpr, count, 1 + count)) is not None:
        changed = lambda theta, *others: holding(*others[:count], theta, *others[count:])
    else:
        return jax.core.eval_jaxpr(jaxpr, constants, theta, *columns)
    final = jax.make_jaxpr(changed)(*args)
    # A call with a derivative rule would seem to read every column that it is given.
    body, used = dce_jaxpr(final.jaxpr, [True] * len(final.out_avals), [True] + [False] * (len(args) - 1))
    run = lambda *args: jax.core.eval_jaxpr(body, final.consts, *args)
    # Arrays from inside a call that was opened need a call to carry them.
    run = jax.jit(run) if final.consts else run
    return (with_reverse_mode(run) if rewriter.has_loop else run)(*itertools.compress(args, used))
