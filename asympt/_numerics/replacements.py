"""Runs a user's jaxpr with JAX's special functions replaced by ones that have all their derivatives."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from .gamma_ratios import betaln
from .incomplete import log_betainc, log_gammainc, log_gammaincc
from .tuning import bind

# All arguments but the last are shapes. While those are free of θ, JAX's own function is faster and enough.
_LOG_OF_INCOMPLETE: dict[str, Callable[..., jax.Array]] = {
    "igamma": log_gammainc,
    "igammac": log_gammaincc,
    "regularized_incomplete_beta": log_betainc,
}
_BODIES = {"scan": ["jaxpr"], "while": ["body_jaxpr"], "cond": ["branches"]}


def _mark(eqn: Any) -> Any:
    return eqn.params["jaxpr"].jaxpr.debug_info.func_src_info if eqn.primitive.name == "jit" else eqn.primitive.name


@functools.cache
def _betaln_marks() -> list[Any]:
    """What JAX's `betaln` traces to. Before 0.12 its Hessian is wrong at a = b; since, it takes seconds to compile."""
    return [_mark(eqn) for eqn in jax.make_jaxpr(jax.scipy.special.betaln)(np.float64(1), np.float64(1)).jaxpr.eqns]


def _betaln_length(eqns: Sequence[Any], start: int) -> int:
    """How many equations from `start` make up a call of JAX's `betaln`, or 0."""
    first = eqns[start]
    if (first.primitive.name != "min" and first.params.get("name") != "_betaln") or not _is_float64(first):
        return 0
    marks = _betaln_marks()
    return len(marks) * ([_mark(eqn) for eqn in eqns[start : start + len(marks)]] == marks)


def _is_float64(eqn: Any) -> bool:
    # Arithmetic in float32 is left as it is, to be refused later.
    return all(var.aval.dtype == np.float64 for var in eqn.invars)


def _concerns(jaxpr: Any) -> bool:
    return any(
        eqn.primitive.name in _LOG_OF_INCOMPLETE or _betaln_length(jaxpr.eqns, i) or _encloses(eqn)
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
        eqn, length = jaxpr.eqns[position], _betaln_length(jaxpr.eqns, position)
        values, moves = ([read(var)[i] for var in eqn.invars] for i in range(2))
        results = [betaln(*values)] if length else _apply(eqn, values, moves)
        position += length or 1
        known |= {var: (x, any(moves)) for var, x in zip(jaxpr.eqns[position - 1].outvars, results, strict=True)}
    return [read(var)[0] for var in jaxpr.outvars]


def eval_with_replacements(jaxpr: Any, constants: Sequence[Any], theta: Any, *columns: Any) -> list[Any]:
    """`eval_jaxpr` for a function of θ and some columns."""
    if not _concerns(jaxpr):
        return jax.core.eval_jaxpr(jaxpr, constants, theta, *columns)
    return _run(jaxpr, constants, [theta, *columns], [True] + [False] * len(columns))
