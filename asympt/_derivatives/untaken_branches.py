"""Keeps the branch of a `where` that is not taken out of reverse-mode derivatives.

Reverse mode sends that branch a 0, and multiplies it by the branch's slopes. If one is NaN or infinite, so is the
product. Here it is set to 0 again where it leaves the branch.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal
from jax.interpreters.partial_eval import dce_jaxpr

from .._jaxprs.bodies import bodies, with_bodies
from .._jaxprs.calls import plain_call
from .._jaxprs.elementwise import is_elementwise
from .._jaxprs.interpreter import AnyJaxpr, bind, equations, interpret
from .._jaxprs.markers import is_held_constant
from .stuck import is_hold
from .tracing import Trace

# Operations whose value or slope need not be finite at finite operands.
_RISKY = frozenset(
    {"log", "log1p", "sqrt", "rsqrt", "cbrt", "div", "pow", "exp", "exp2", "expm1", "sinh", "cosh", "tan", "asin"}
    | {"acos", "acosh", "atanh", "atan2", "erf_inv", "lgamma", "digamma", "polygamma", "igamma", "igammac", "cholesky"}
    | {"regularized_incomplete_beta", "custom_jvp_call", "jit", "scan", "while", "cond"}
)


class _Facts(NamedTuple):
    """What is known of a value from the trace alone.

    It is `risky` if it or a slope on the way to it may not be finite, and `risky_by_row` if that can differ between
    rows. A `wall` is a constant that is not finite.
    """

    moving: bool = False
    by_row: bool = False
    risky: bool = False
    risky_by_row: bool = False
    wall: bool = False


_CARRIED = _Facts(moving=True, by_row=True)


def _flattened(jaxpr: AnyJaxpr, args: Sequence[Any]) -> list[Any]:
    """Runs `jaxpr` with its calls opened, except those that look after their own branches."""

    def rule(eqn: JaxprEqn, args: list[Any]) -> list[Any]:
        closed = is_held_constant(eqn) or (str(eqn.params.get("name")).startswith("_smooth_") and not is_hold(eqn))
        body = None if closed else plain_call(eqn)
        return bind(eqn, *args) if body is None else _flattened(body, args)

    return interpret(jaxpr, args, rule)


def _facts_of_operands(jaxpr: AnyJaxpr, inputs: Sequence[_Facts]) -> dict[int, tuple[list[_Facts], _Facts]]:
    """By the id of each equation, the facts of its operands and of its results."""
    found = {}

    def constant(value: Any, aval: Any) -> _Facts:
        finite = getattr(aval, "dtype", None) != np.float64 or (
            not isinstance(value, jax.core.Tracer) and bool(np.isfinite(np.asarray(value)).all())
        )
        return _Facts(risky=not finite, wall=not finite and not aval.shape)

    def rule(eqn: JaxprEqn, operands: list[_Facts]) -> list[_Facts]:
        name, joined = eqn.primitive.name, _Facts(*map(any, zip(_Facts(), *operands, strict=True)))
        own = name in _RISKY or (name == "integer_pow" and eqn.params["y"] < 0)
        if name in ("mul", "add", "sub", "select_n"):
            # An infinite constant that meets the data is infinite in some rows only.
            own = any(operand.risky and not operand.moving for operand in operands)
        result = _Facts(
            joined.moving and name != "stop_gradient",
            joined.by_row,
            joined.risky or own,
            joined.risky_by_row or (own and joined.by_row),
            joined.wall and name in ("convert_element_type", "broadcast_in_dim"),
        )
        found[id(eqn)] = operands, result
        is_float = [jnp.issubdtype(getattr(var.aval, "dtype", bool), jnp.inexact) for var in eqn.outvars]
        return [result if flag else _Facts(by_row=joined.by_row) for flag in is_float]

    interpret(jaxpr, inputs, rule, constant)
    return found


class _Taken(NamedTuple):
    """Where a value reaches the result: a scalar, or an array of the value's shape."""

    mask: Any
    by_row: bool


def _either(uses: Sequence[_Taken]) -> _Taken:
    if all(use is uses[0] for use in uses):
        return uses[0]
    return _Taken(functools.reduce(jnp.logical_or, [use.mask for use in uses]), any(use.by_row for use in uses))


def _guards(
    jaxpr: Any, facts: dict[int, tuple[list[_Facts], _Facts]], args: Sequence[Any]
) -> dict[int, dict[int, Any]]:
    """By the id of an equation and the position of an operand, the mask outside which the operand is held still."""
    values: dict[int, list[Any]] = {}

    def record(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        values[id(eqn)] = operands
        return bind(eqn, *operands)

    # A condition may be computed after its branch, so all are computed beforehand. The compiler merges the copies.
    interpret(jaxpr, args, record)
    uses: dict[Any, list[_Taken | None]] = {var: [None] for var in jaxpr.jaxpr.outvars if not isinstance(var, Literal)}
    taken_of: dict[Any, _Taken | None] = {}
    edges = []
    for eqn in reversed(jaxpr.jaxpr.eqns):
        operands, result = facts[id(eqn)]
        later = [use for var in eqn.outvars for use in uses.get(var, [])]
        if (
            not result.moving
            or not later
            or (not jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.inexact) and len(eqn.outvars) == 1)
        ):
            continue
        shape, elementwise = eqn.outvars[0].aval.shape, is_elementwise(eqn) or _is_special_function(eqn)
        taken = None
        if None not in later and (elementwise or not any(jnp.ndim(use.mask) for use in later)):  # type: ignore[union-attr]
            taken = _either(later)  # type: ignore[arg-type]
            taken = taken if (result.risky_by_row if taken.by_row else result.risky) else None
        taken_of.update(dict.fromkeys(eqn.outvars, taken))
        branching = eqn.primitive.name == "select_n" and not any(operand.wall for operand in operands)
        for position, (var, operand) in enumerate(zip(eqn.invars, operands, strict=True)):
            if not operand.moving:
                continue
            use = taken
            if branching:
                chosen = values[id(eqn)][0] == position - 1
                use = _Taken(
                    chosen if taken is None else chosen & taken.mask, operands[0].by_row or bool(taken and taken.by_row)
                )
            passes = use is not None and (not jnp.ndim(use.mask) or var.aval.shape == shape)
            uses.setdefault(var, []).append(use if passes else None)
            # A select already gives 0 to the branch that it does not take.
            if taken is not None:
                edges.append((eqn, position, var, use, taken))
    guards: dict[int, dict[int, Any]] = {}
    for eqn, position, var, use, taken in edges:
        if taken_of.get(var) is not use:
            guards.setdefault(id(eqn), {})[position] = taken.mask
    return guards


def _is_special_function(eqn: JaxprEqn) -> bool:
    shapes = {getattr(var.aval, "shape", ()) for var in [*eqn.invars, *eqn.outvars]}
    return str(eqn.params.get("name")).startswith("_smooth_") and len(shapes) == 1


def _has_branches(jaxpr: AnyJaxpr) -> bool:
    return any(eqn.primitive.name == "select_n" for eqn in equations(jaxpr))


def _run(made: list[Any], jaxpr: AnyJaxpr, inputs: Sequence[_Facts], args: Sequence[Any]) -> list[Any]:
    """Runs `jaxpr` with guards, and notes them in `made`. The values are unchanged."""
    flat = jax.make_jaxpr(lambda *args: _flattened(jaxpr, args))(*args)
    facts = _facts_of_operands(flat, inputs)
    guards = _guards(flat, facts, args)
    made += guards

    def rule(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        for position, mask in guards.get(id(eqn), {}).items():
            x = operands[position]
            mask, x = jnp.broadcast_arrays(mask, x) if jnp.ndim(mask) else (mask, x)
            operands[position] = lax.select(mask, x, lax.stop_gradient(x))
        behind, result = facts[id(eqn)]
        if result.moving and any(_has_branches(body) for body, _ in bodies(eqn, behind, _CARRIED)):
            eqn = with_bodies(eqn, behind, _CARRIED, functools.partial(_run, made))
        return bind(eqn, *operands)

    return interpret(flat, args, rule)


def _guarded_jaxpr(trace: Trace) -> tuple[Any, Sequence[Any]] | None:
    if type(trace) is not Trace or not _has_branches(trace.jaxpr):
        return None
    # Where values are held for being stuck, a closed-over array may hold an infinite limit.
    shared = _Facts(risky=any(map(is_hold, equations(trace.jaxpr))))
    inputs = [_Facts(moving=True), *[shared] * (len(trace.constants) + trace.captured_count)]
    inputs += [_Facts(by_row=True)] * len(trace.reads)
    made: list[Any] = []
    with jax.core.eval_context():
        closed = jax.make_jaxpr(lambda *args: _run(made, trace.jaxpr, inputs, args))(
            *(v.aval for v in trace.jaxpr.invars)
        )
    return (dce_jaxpr(closed.jaxpr, [True], instantiate=True)[0], closed.consts) if made else None


_GUARDED: weakref.WeakKeyDictionary[Trace, tuple[Any, Sequence[Any]] | None] = weakref.WeakKeyDictionary()


def guarded(trace: Trace) -> Callable[[Any, Sequence[Any], Sequence[Any]], Array]:
    """The function that `trace` is, with guards on its branches. It is `trace` itself if they need none."""
    if trace not in _GUARDED:
        _GUARDED[trace] = _guarded_jaxpr(trace)
    if (found := _GUARDED[trace]) is None:
        return trace
    return lambda theta, captured, columns: jax.core.eval_jaxpr(*found, theta, *trace.constants, *captured, *columns)[0]
