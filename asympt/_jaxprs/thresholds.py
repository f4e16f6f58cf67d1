"""Finds where a function compares or rounds a number that it has computed from the data alone, as in floor(t/7).

Data lie exactly on such thresholds, and then the last digit of the computation decides.
"""

import enum
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from .bodies import inner_bodies
from .elementwise import MOVES
from .interpreter import AnyJaxpr, interpret, opened

_DECISIONS = frozenset({"lt", "le", "gt", "ge", "eq", "ne", "floor", "ceil", "round", "rem", "sign", "sort"})
# Every implementation gives these the same digits.
_EXACT = MOVES | _DECISIONS | {"add", "sub", "neg", "abs", "max", "min", "convert_element_type", "stop_gradient"}


class _Kind(enum.IntEnum):
    EXACT = 0
    ROUNDED = 1
    MOVING = 2


def _has_literal(eqn: JaxprEqn, value: float) -> bool:
    return any(isinstance(var, Literal) and np.all(np.abs(var.val) == value) for var in eqn.invars)


def compares_rounded_data(jaxpr: AnyJaxpr) -> bool:
    """For a function whose first argument is θ."""
    found = []

    def run(jaxpr: AnyJaxpr, args: Sequence[_Kind]) -> list[_Kind]:
        return interpret(jaxpr, args, rule, lambda value, aval: _Kind.EXACT)

    def rule(eqn: JaxprEqn, operands: list[_Kind]) -> list[_Kind]:
        name, kind = eqn.primitive.name, max(operands, default=_Kind.EXACT)
        results: list[Any] = [var.aval for var in eqn.outvars]
        to_whole = name == "convert_element_type" and results[0].dtype.kind != "f"
        if kind == _Kind.ROUNDED and (name in _DECISIONS or to_whole) and not _has_literal(eqn, np.inf):
            found.append(eqn)
        inner = [run(*pair) for pair in inner_bodies(eqn, operands, kind)]
        if len(inner) == 1 and name not in ("scan", "while"):
            return inner[0]
        exact = name in _EXACT or (name in ("mul", "div") and _has_literal(eqn, 1))
        return [kind if exact or aval.dtype != np.float64 else max(kind, _Kind.ROUNDED) for aval in results]

    run(jaxpr, [_Kind.MOVING] + [_Kind.EXACT] * (len(opened(jaxpr).invars) - 1))
    return bool(found)
