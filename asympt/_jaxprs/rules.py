"""Custom derivative rules. A jaxpr holds them as Python functions, which JAX traces only when it differentiates."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import equinox
import jax
import jax.numpy as jnp
from jax.extend import linear_util
from jax.extend.core import ClosedJaxpr, JaxprEqn

from .interpreter import AnyJaxpr, bind, opened
from .origins import equinox_caller

# For each kind of call, the parameters that hold Python functions. The first says where the rule was written.
RULE_PARAMS = {
    "custom_jvp_call": ("jvp_jaxpr_fun",),
    "custom_vjp_call": ("bwd", "fwd_jaxpr_thunk", "out_trees"),
    "custom_vmap_call": ("rule",),
}

# Rules call other rules, often their own. They are followed this far, which covers the third derivatives of the theory.
RULE_DEPTH = 3
# How much of that depth each kind takes. A reverse rule is slow to trace, since it holds both passes.
RULE_STEPS = {"custom_jvp_call": 1, "custom_vjp_call": 2}

_PACKAGE, _JAX = os.path.dirname(os.path.dirname(__file__)), os.path.join(os.path.dirname(jax.__file__), "_src")
# Rules written here depend on nothing that the call's own body does not show, so they need not be traced.
_FIXED_SOURCES = (
    *(os.path.join(_PACKAGE, part) for part in ("_compiling", "_functions", "_integration", "_jaxprs", "_numerics")),
    *(os.path.join(_JAX, *part) for part in (["nn"], ["numpy"], ["scipy"], ["lax", "other.py"])),
    os.path.join(os.path.dirname(jax.__file__), "experimental", "ode.py"),
)
_EQUINOX = os.path.join(os.path.dirname(equinox.__file__), "")


def rule_source(eqn: JaxprEqn) -> str:
    """The rule's name, file and line. A batching rule does not say, so its function stands for it."""
    name = eqn.primitive.name
    holder = eqn.params["call"].jaxpr if name == "custom_vmap_call" else eqn.params[RULE_PARAMS[name][0]]
    return str(holder.debug_info.func_src_info)


def _is_wrapped_rule(eqn: JaxprEqn) -> bool:
    """Whether the rule was given to equinox's `filter_custom_jvp` or `filter_custom_vjp`, which hide its source."""
    return rule_source(eqn).startswith((f"fn_jvp_wrapper at {_EQUINOX}", f"fn_bwd_wrapped at {_EQUINOX}"))


def has_fixed_rule(eqn: JaxprEqn) -> bool:
    """Whether the rule is one of JAX's, equinox's or this package's that nothing in a user's program can change."""
    folders = _PACKAGE if eqn.primitive.name == "custom_vmap_call" else _FIXED_SOURCES
    place = rule_source(eqn).partition(" at ")[2]
    if place.startswith(_EQUINOX):
        return not _is_wrapped_rule(eqn) or equinox_caller(eqn) is not None
    return place.startswith(folders)


def _argument_count(eqn: JaxprEqn) -> int:
    return int(len(eqn.invars) - eqn.params["num_consts"])


def _is_float(value: Any) -> bool:
    return bool(jnp.issubdtype(value.dtype, jnp.inexact))


def _reverse(fn: Callable[..., list[Any]], avals: Sequence[Any], moving: Sequence[int]) -> AnyJaxpr:
    """The trace of `fn` and of its reverse derivative in the floats among the arguments at `moving`."""
    moving = [i for i in moving if _is_float(avals[i])]

    def pull(*args: Any) -> Any:
        def call(*moved: Any) -> list[Any]:
            given = dict(enumerate(args)) | dict(zip(moving, moved, strict=True))
            return [y for y in fn(*given.values()) if _is_float(jax.typeof(y))]

        results, back = jax.vjp(call, *(args[i] for i in moving))
        return results, back(results)

    return jax.make_jaxpr(pull)(*avals)


def _pullback(eqn: JaxprEqn) -> AnyJaxpr:
    avals = [var.aval for var in eqn.invars]
    return _reverse(functools.partial(bind, eqn), avals, range(eqn.params["num_consts"], len(avals)))


def traced_derivative(jaxpr: AnyJaxpr) -> AnyJaxpr | None:
    """The reverse derivative of a whole jaxpr in all its arguments, or else in the first, or else None."""
    body = opened(jaxpr)
    avals, first = [var.aval for var in (*body.constvars, *body.invars)], len(body.constvars)
    for moving in (range(first, len(avals)), [first]):
        with contextlib.suppress(Exception):
            return _reverse(lambda *args: jax.core.eval_jaxpr(body, args[:first], *args[first:]), avals, moving)
    return None


def traced_rule(eqn: JaxprEqn) -> AnyJaxpr:
    """What a custom derivative computes when all of its arguments move. Raises whatever the rule raises."""
    if eqn.primitive.name == "custom_vjp_call":
        return _pullback(eqn)
    jaxpr, constants, _ = eqn.params["jvp_jaxpr_fun"].call_wrapped(*[False] * _argument_count(eqn))
    return ClosedJaxpr(jaxpr, constants)


def with_rule_traced(eqn: JaxprEqn, keep: Callable[[AnyJaxpr], Any]) -> JaxprEqn:
    """`eqn` with its derivative rule traced now, and with `keep` applied to each jaxpr that this gives."""

    def in_place_of(key: str, function: Callable[..., Any]) -> dict[str, Any]:
        return {key: linear_util.wrap_init(function, debug_info=eqn.params[key].debug_info)}

    def forward(key: str, all_moving: bool) -> dict[str, Any]:
        original, usual = eqn.params[key], (all_moving,) * _argument_count(eqn)

        @functools.cache
        def kept(pattern: tuple[bool, ...]) -> tuple[Any, ...]:
            jaxpr, constants, *rest = original.call_wrapped(*pattern)
            closed = keep(ClosedJaxpr(jaxpr, constants))
            return closed.jaxpr, closed.consts, *rest

        def thunk(*pattern: bool) -> tuple[Any, ...]:
            # Only a rule that asks for symbolic zeros can tell which arguments move.
            pattern = pattern if eqn.params["symbolic_zeros"] else usual
            # JAX remembers the answer, and notes the structure of the results as it gives it.
            original.call_wrapped(*pattern)
            return kept(pattern)

        kept(usual)
        return in_place_of(key, thunk)

    if eqn.primitive.name == "custom_jvp_call":
        return eqn.replace(params=eqn.params | forward("jvp_jaxpr_fun", False))
    if eqn.params["symbolic_zeros"]:
        return eqn
    traces: dict[Any, Any] = {}

    def backward(*args: Any) -> Any:
        types = tuple((aval.shape, aval.dtype) for aval in map(jax.typeof, args))
        if types not in traces:
            closed, shapes = jax.make_jaxpr(lambda *a: eqn.params["bwd"].call_wrapped(*a), return_shape=True)(*args)
            traces[types] = keep(closed), jax.tree.structure(shapes)
        closed, structure = traces[types]
        return structure.unflatten(jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *args))

    traced = eqn.replace(params=eqn.params | forward("fwd_jaxpr_thunk", True) | in_place_of("bwd", backward))
    _pullback(traced)
    return traced
