"""Finds the means in a trace, which JAX writes as a sum divided by a fixed number."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from .calls import plain_call
from .indices import type_of
from .interpreter import AnyJaxpr, interpret, rewrite


class _Facts(NamedTuple):
    is_marked: bool
    # For a sum, how many terms it has.
    terms: int = 0


def with_means_miscounted(jaxpr: Jaxpr, marked: int, length: int) -> Jaxpr:
    """`jaxpr` with each mean of `length` values that depend on argument number `marked` divided by `length` + 1."""
    means: set[Var] = set()

    def walk(body: AnyJaxpr, args: Sequence[_Facts]) -> list[_Facts]:
        return interpret(body, args, rule, lambda *_: _Facts(False))

    def rule(eqn: JaxprEqn, args: list[_Facts]) -> list[_Facts]:
        name, is_marked = eqn.primitive.name, any(arg.is_marked for arg in args)
        if (body := plain_call(eqn)) is not None:
            return walk(body, args)
        if name == "reduce_sum":
            return [_Facts(is_marked, type_of(eqn.invars[0]).size // max(type_of(eqn.outvars[0]).size, 1))]
        if name in ("broadcast_in_dim", "reshape", "convert_element_type"):
            return args[:1]
        if name == "div" and args[0] == (True, length) and np.all(getattr(eqn.invars[1], "val", 0) == length):
            means.add(eqn.outvars[0])
        return [_Facts(is_marked)] * len(eqn.outvars)

    def miscounted(eqn: JaxprEqn) -> JaxprEqn:
        if not means.intersection(eqn.outvars):
            return eqn
        total, count = eqn.invars
        return eqn.replace(invars=[total, Literal(np.asarray(length + 1, type_of(count).dtype), count.aval)])

    walk(jaxpr, [_Facts(position == marked) for position in range(len(jaxpr.invars))])
    return rewrite(jaxpr, miscounted)
