"""Finds the operation in a trace that first turns finite numbers into NaN or infinity, in a value or a derivative."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from .._jaxprs.calls import plain_call
from .._jaxprs.elementwise import MOVES
from .._jaxprs.interpreter import AnyJaxpr, bind, interpret
from .._numerics.linalg import irregular

_GROWING = ("exp", "expm1", "exp2", "sinh", "cosh")
_CAUSES = {
    "log": "the log of a number that is not positive",
    "log1p": "log1p of a number that is not above -1",
    "sqrt": "the square root of a negative number",
    "rsqrt": "a division by the square root of a number that is not positive",
    "div": "a division by zero",
    "integer_pow": "a division by zero, or a power that overflows",
    "pow": "a power of a negative number or of zero, or one that overflows",
    **{name: f"an overflow of {name}" for name in _GROWING},
    "gather": "an index past the end of its array, as when codes count from 1 and not from 0",
    "lgamma": "the gamma function at zero or a negative whole number",
    "cholesky": "a matrix that is not positive definite",
    "select_n": "a value outside the function's range, or an observation outside the support",
}
_CAUSES_IN_DERIVATIVES = {"sqrt": "the square root of zero", "pow": "a power of zero"}
_ARITHMETIC = MOVES | {"add", "sub", "neg", "mul", "div", "sqrt", "pow", "square", "integer_pow", "stop_gradient"}
_ARITHMETIC |= {"dot_general", "reduce_sum", "convert_element_type"}
# For operations that choose among values, the position of the operand that decides.
_CHOOSER = {"select_n": 0, "gather": 1}
_PASSES_ON = (MOVES | {"convert_element_type"}) - {"select_n"}


class Fault(NamedTuple):
    """An operation in `words`. If it is `moving`, it depends on θ.

    `operands` are the moving ones that it failed on, if they are plain arithmetic in θ: such a one that is the same at
    two θ is the same at all.
    """

    words: str
    moving: bool
    operands: list[np.ndarray]
    overflows: bool = False


class _Value(NamedTuple):
    """An array and, if they are followed, its first two derivatives along one direction.

    It is `plain` if θ reaches it by arithmetic alone, with no branch, and no function that could underflow.
    """

    array: Any
    moving: bool = False
    derivatives: tuple[Any, ...] = ()
    fault: Fault | None = None
    plain: bool = True


def _is_float(x: Any) -> bool:
    return getattr(x, "dtype", None) in (np.float64, np.complex128)


def _with_derivatives(eqn: JaxprEqn, values: list[_Value]) -> list[tuple[Any, ...]]:
    """Each result of the equation, followed by its derivatives if an operand has some."""
    moving = [i for i, value in enumerate(values) if value.derivatives]

    def apply(*changed: Any) -> list[Any]:
        given = dict(zip(moving, changed, strict=True))
        return bind(eqn, *(given.get(i, value.array) for i, value in enumerate(values)))

    if not moving or not any(_is_float(var.aval) for var in eqn.outvars):
        return [(x,) for x in bind(eqn, *(value.array for value in values))]
    arrays, first, second = zip(*((values[i].array, *values[i].derivatives) for i in moving), strict=True)
    (results, slopes), (_, curvatures) = jax.jvp(functools.partial(jax.jvp, apply), (arrays, first), (first, second))
    return [found if _is_float(found[0]) else found[:1] for found in zip(results, slopes, curvatures, strict=True)]


def _run(jaxpr: AnyJaxpr, args: Sequence[_Value], line: str) -> list[_Value]:
    def rule(eqn: JaxprEqn, values: list[_Value]) -> list[_Value]:
        name, here = eqn.primitive.name, line or source_info_util.summarize(eqn.source_info)
        if (body := plain_call(eqn)) is not None:
            # A library's own lines are cached from whichever caller came first.
            return _run(body, values, here)
        blamed = values
        if name == "select_n":
            blamed = [values[1 + int(case)] for case in np.unique(values[0].array)]
        inherited = next((value.fault for value in blamed if value.fault), None)
        moving = any(value.moving for value in values)
        plain = all(value.plain for value in values) and (name in _ARITHMETIC or not moving)
        if inherited and name == "select_n" and values[0].moving:
            inherited = inherited._replace(moving=True, operands=[])

        def result(array: Any, *derivatives: Any) -> _Value:
            bad = ~np.isfinite(np.array([array, *derivatives])) if _is_float(array) else np.zeros(1, bool)
            if inherited or not bad.any():
                return _Value(array, moving, derivatives, inherited if bad.any() else None, plain)
            if name in _PASSES_ON and any(_is_float(v.array) and not np.isfinite(v.array).all() for v in values):
                # A constant such as -inf is no fault until it is chosen, or computed with.
                return _Value(array, moving, derivatives, None, plain)
            called = eqn.params["name"] if name == "custom_jvp_call" else name
            words = (_CAUSES if bad[0].any() else _CAUSES_IN_DERIVATIVES).get(name, f"`{called}`")
            words += f", at {here}" if here else ""
            if name in _CHOOSER:
                # A condition may hold for many θ and still not for all.
                return _Value(array, moving, derivatives, Fault(words, values[_CHOOSER[name]].moving, []), plain)
            operands = [np.asarray(value.array) for value in values if value.moving and value.plain]
            failed = [x[bad.any(0)] if x.shape == bad.shape[1:] else x for x in operands]
            return _Value(array, moving, derivatives, Fault(words, moving, failed, name in _GROWING), plain)

        return [result(*found) for found in _with_derivatives(eqn, values)]

    return interpret(jaxpr, args, rule, lambda value, aval: _Value(value))


def find_fault(jaxpr: AnyJaxpr, args: Sequence[Any], *, derivatives: bool = False) -> Fault | None:
    """What made the first result of `jaxpr`, a function of θ and more, not finite. It runs one operation at a time."""
    theta, *others = args
    moves = (irregular(len(theta)), np.zeros(len(theta))) if derivatives else ()
    return _run(jaxpr, [_Value(theta, True, moves), *map(_Value, others)], "")[0].fault


def first_fault(jaxpr: AnyJaxpr, args: Sequence[Any]) -> str | None:
    """`find_fault` in words."""
    fault = find_fault(jaxpr, args)
    return None if fault is None else fault.words
