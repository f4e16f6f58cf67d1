"""The operations that mean one thing for booleans, and another for the integers 0 and 1."""

from .indices import type_of
from .interpreter import AnyJaxpr, equations

_ARITHMETIC = frozenset({"add", "sub", "dot_general", "scatter-add", "reduce_sum"})
# What JAX makes of those for booleans.
_AS_LOGIC = frozenset({"or", "ne", "dot_general", "scatter-add", "scatter-max", "reduce_or"})


def _count(jaxpr: AnyJaxpr, names: frozenset[str], kinds: str) -> int:
    """How many of these operations have a first operand of one of NumPy's `kinds`."""
    return sum(eqn.primitive.name in names and type_of(eqn.invars[0]).dtype.kind in kinds for eqn in equations(jaxpr))


def may_add_booleans(jaxpr: AnyJaxpr) -> bool:
    return _count(jaxpr, _AS_LOGIC, "b") > 0


def arithmetic_steps(jaxpr: AnyJaxpr) -> int:
    return _count(jaxpr, _ARITHMETIC, "iuf")


def inverts_integers(jaxpr: AnyJaxpr) -> bool:
    return _count(jaxpr, frozenset({"not"}), "i") > 0
