"""Runs a user's jaxpr with JAX's special functions replaced by ones that have all their derivatives."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from .._functions.gamma_ratios import betaln
from .._functions.incomplete import log_betainc, log_gammainc, log_gammaincc
from .._functions.normal import log_ndtr
from .._jaxprs.interpreter import bind

# All arguments but the last are shapes. While those are free of θ, JAX's own function is faster and enough.
_LOG_OF_INCOMPLETE: dict[str, Callable[..., jax.Array]] = {
    "igamma": log_gammainc,
    "igammac": log_gammaincc,
    "regularized_incomplete_beta": log_betainc,
}
# JAX's `betaln` has a wrong Hessian at a = b before 0.12, and since then takes seconds to compile. Its `log_ndtr` is
# several times slower than ours.
_WHOLE_CALLS: dict[str, Callable[..., jax.Array]] = {"betaln": betaln, "log_ndtr": log_ndtr}
_BODIES = {"scan": ["jaxpr"], "while": ["body_jaxpr"], "cond": ["branches"]}


def _mark(eqn: Any) -> Any:
    """The function that an equation calls, by its place in the source, or else its primitive."""
    called = eqn.params.get({"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}.get(eqn.primitive.name))
    return eqn.primitive.name if called is None else called.jaxpr.debug_info.func_src_info


@functools.cache
def _marks(name: str) -> list[Any]:
    """What one of JAX's functions traces to."""
    arguments = [np.float64(1)] * len(inspect.signature(_WHOLE_CALLS[name]).parameters)
    return [_mark(eqn) for eqn in jax.make_jaxpr(getattr(jax.scipy.special, name))(*arguments).jaxpr.eqns]


def _call_at(eqns: Sequence[Any], start: int) -> tuple[Callable[..., jax.Array], int] | None:
    """Our version of the JAX function whose call begins at `start`, and how many equations that call has."""
    first = eqns[start]
    for name, ours in _WHOLE_CALLS.items():
        # Tracing JAX's version takes time, so it waits for a hint. Before 0.12, `betaln` is inlined.
        if (name in _mark(first) or (name, _mark(first)) == ("betaln", "min")) and _is_float64(first):
            marks = _marks(name)
            if [_mark(eqn) for eqn in eqns[start : start + len(marks)]] == marks:
                return ours, len(marks)
    return None


def _is_float64(eqn: Any) -> bool:
    # Arithmetic in float32 is left as it is, to be refused later.
    return all(var.aval.dtype == np.float64 for var in eqn.invars)


def _concerns(jaxpr: Any) -> bool:
    return any(
        eqn.primitive.name in _LOG_OF_INCOMPLETE or _call_at(jaxpr.eqns, i) or _encloses(eqn)
        for i, eqn in enumerate(jaxpr.eqns)
    )


def _encloses(eqn: Any) -> bool:
    return any(map(_concerns, jaxprs_in_params(eqn.params)))


def _rewritten(body: Any, moving: bool) -> Any:
    if isinstance(body, tuple):
        return tuple(_rewritten(branch, moving) for branch in body)
    return jax.make_jaxpr(lambda *args: _run(body.jaxpr, body.consts, args, [moving] * len(args)))(*body.in_avals)


def _apply(eqn: Any, args: list[Any], moving: list[bool]) -> list[Any]:
    name = eqn.primitive.name
    if name in _LOG_OF_INCOMPLETE and any(moving[:-1]) and _is_float64(eqn):
        return [jnp.exp(_LOG_OF_INCOMPLETE[name](*args))]
    if name == "jit" and _encloses(eqn):
        return _run(eqn.params["jaxpr"].jaxpr, eqn.params["jaxpr"].consts, args, moving)
    if name in _BODIES and _encloses(eqn):
        eqn = eqn.replace(params=eqn.params | {key: _rewritten(eqn.params[key], any(moving)) for key in _BODIES[name]})
    return bind(eqn, *args)


def _run(jaxpr: Any, constants: Sequence[Any], args: Sequence[Any], moving: Sequence[bool]) -> list[Any]:
    known = {var: (value, False) for var, value in zip(jaxpr.constvars, constants, strict=True)}
    known |= dict(zip(jaxpr.invars, zip(args, moving, strict=True), strict=True))

    def read(var: Any) -> tuple[Any, bool]:
        return (var.val, False) if isinstance(var, Literal) else known[var]

    position = 0
    while position < len(jaxpr.eqns):
        eqn, (ours, length) = jaxpr.eqns[position], _call_at(jaxpr.eqns, position) or (None, 1)
        values, moves = ([read(var)[i] for var in eqn.invars] for i in range(2))
        results = [ours(*values)] if ours else _apply(eqn, values, moves)
        position += length
        known |= {var: (x, any(moves)) for var, x in zip(jaxpr.eqns[position - 1].outvars, results, strict=True)}
    return [read(var)[0] for var in jaxpr.outvars]


def eval_with_replacements(jaxpr: Any, constants: Sequence[Any], theta: Any, *columns: Any) -> list[Any]:
    """`eval_jaxpr` for a function of θ and some columns."""
    if not _concerns(jaxpr):
        return jax.core.eval_jaxpr(jaxpr, constants, theta, *columns)
    return _run(jaxpr, constants, [theta, *columns], [True] + [False] * len(columns))
