"""Recognises which library function an equation came from, by names that are private to JAX and equinox."""

import functools
from collections.abc import Sequence
from typing import TypeVar

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from .interpreter import Rule, opened

T = TypeVar("T")

# Frames of a traceback that lie between an operation and the library function that asked for it.
_NEARBY = 16
_PASSING_ON = ("/jax/_src/", "/equinox/_ad.py", "/equinox/_module/", "/contextlib.py")
_STEP_CONTROL = ("initial_step_size", "mean_error_ratio", "optimal_step_size")


def located(rule: Rule[T]) -> Rule[T]:
    """`rule`, with what it traces put down to the line that each equation came from, for messages that name it."""

    def in_place(eqn: JaxprEqn, operands: list[T]) -> Sequence[T]:
        with source_info_util.user_context(eqn.source_info.traceback):
            return rule(eqn, operands)

    return in_place


def _callers(eqn: JaxprEqn, count: int = _NEARBY) -> list[tuple[str, str]]:
    """The file and the function of the innermost frames in which the equation was traced."""
    traceback = eqn.source_info.traceback
    if traceback is None:
        return []
    frames = traceback.frames[:count]
    return [(frame.file_name.replace("\\", "/"), frame.function_name) for frame in frames]


def density_of(eqn: JaxprEqn) -> str | None:
    """The name of the law in `jax.scipy.stats` that the equation is a step of."""
    for file, _ in _callers(eqn):
        if "/jax/_src/scipy/stats/" in file:
            return file.rpartition("/")[2].removesuffix(".py")
    return None


def is_special_function(eqn: JaxprEqn, name: str) -> bool:
    """Whether the equation is a call of `jax.scipy.special.<name>`, a function with a derivative rule of its own."""
    if eqn.primitive.name != "custom_jvp_call":
        return False
    source = str(_mark(eqn)).replace("\\", "/")
    return source.startswith(f"{name} at ") and "/jax/_src/scipy/special.py" in source


def is_solver_loop(eqn: JaxprEqn) -> bool:
    """Whether the equation is a call with a derivative rule of `odeint`'s, or of diffrax's default adjoint.

    Their rules exist because JAX cannot run a `while_loop` backwards. The loop itself can be differentiated forwards.
    """
    if eqn.primitive.name not in ("custom_jvp_call", "custom_vjp_call"):
        return False
    source = str(_mark(eqn)).replace("\\", "/")
    if source.startswith("_odeint at ") and "/jax/experimental/ode.py" in source:
        return True
    return equinox_caller(eqn) == "checkpointed_while_loop"


def equinox_caller(eqn: JaxprEqn) -> str | None:
    """The function of equinox that asked for the equation, unless equinox only wraps a function of someone else's."""
    for file, name in _callers(eqn, 2 * _NEARBY):
        if not any(part in file for part in _PASSING_ON):
            return name if "/equinox/" in file else None
    return None


def chooses_step_size(eqn: JaxprEqn) -> bool:
    """Whether the equation is part of how `odeint` chooses its steps."""
    return any(file.endswith("/jax/experimental/ode.py") and name in _STEP_CONTROL for file, name in _callers(eqn))


def _mark(eqn: JaxprEqn) -> str | None:
    """The function that an equation calls, by its place in the source, or else its primitive."""
    key = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}.get(eqn.primitive.name)
    return eqn.primitive.name if key is None else opened(eqn.params[key]).debug_info.func_src_info


@functools.cache
def _marks(name: str) -> list[str | None]:
    """What one of JAX's special functions traces to."""
    function = getattr(jax.scipy.special, name)
    count = {"betaln": 2, "log_ndtr": 1}[name]
    return [_mark(eqn) for eqn in jax.make_jaxpr(function)(*[np.float64(1)] * count).jaxpr.eqns]


def length_of_call(eqns: Sequence[JaxprEqn], start: int, name: str) -> int:
    """How many equations from `start` on are a call of `jax.scipy.special.<name>`, or 0 if none begins there."""
    first = str(_mark(eqns[start]))
    # Tracing JAX's version takes time, so it waits for a hint. Before 0.12, `betaln` is inlined.
    if name not in first and (name, first) != ("betaln", "min"):
        return 0
    marks = _marks(name)
    return len(marks) if [_mark(eqn) for eqn in eqns[start : start + len(marks)]] == marks else 0
