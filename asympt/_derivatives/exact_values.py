"""Finds in a trace the values of θ that have a branch of their own, as 0 has in `where(xi == 0, z, log1p(xi·z)/xi)`.

Each is the zero of a *gap*, here `xi`. Such a branch gives the right value, but no derivative in the gap.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn
from jax.interpreters.partial_eval import dce_jaxpr

from .._jaxprs.bodies import bodies
from .._jaxprs.calls import plain_call, scan_operands
from .._jaxprs.interpreter import AnyJaxpr, bind, interpret
from .._jaxprs.markers import is_held_constant
from .tracing import Trace

# A comparison of |gap| with a number up to this size stands for a test of equality.
_TOLERANCE = 1e-2
# So does a comparison of the gap itself with a number up to this size, for a parameter that has only one sign.
_ONE_SIDED_TOLERANCE = 1e-4
_COMPARING = frozenset({"lt", "le", "gt", "ge", "max", "min"})
_KEEPING = frozenset({"convert_element_type", "broadcast_in_dim", "copy"})
_MULTIPLYING = _KEEPING | {"mul", "neg", "select_n", "square", "integer_pow", "abs", "reshape", "squeeze"}


class Gaps(NamedTuple):
    """`values(theta, captured, columns)` gives two vectors: the gaps that all rows share, and those of the rows."""

    values: Callable[[Array, Sequence[Any], Sequence[Any]], tuple[Array, Array]]
    by_row: bool


class _Value(NamedTuple):
    """`factors` numbers this value and those that it is a multiple of. It is the absolute value of `signed`."""

    array: Any
    moving: bool = False
    by_row: bool = False
    factors: frozenset[int] = frozenset()
    signed: "_Value | None" = None
    literal: float | None = None
    # For a condition, the values whose signs it tests.
    tested: tuple["_Value", ...] = ()
    # The state of a loop, and all that is made from it, is out of reach.
    known: bool = True


_UNKNOWN = _Value(None, moving=True, known=False)


class _Finder:
    """Unless `real`, it computes no arrays, and only says whether there are gaps."""

    def __init__(self, real: bool) -> None:
        self._real, self._numbers = real, itertools.count()
        self._found: list[_Value] = []
        self._tested: list[_Value] = []
        self._divisors: set[int] = set()

    def gaps(self, trace: Trace, args: Sequence[Any]) -> list[_Value]:
        shared = 1 + len(trace.constants) + trace.captured_count
        self._call(trace.jaxpr, [_Value(x, i == 0, i >= shared) for i, x in enumerate(args)])
        # Rows are compared for many reasons. Only one that guards a division has a limit to stand in for.
        # The same goes for tests of a sign, as in `where(alpha > 0, log1p(alpha·mu)/alpha, mu)`.
        found = [gap for gap in self._found if not gap.by_row or gap.factors & self._divisors]
        return found + [gap for gap in self._tested if gap.factors & self._divisors]

    def _call(self, jaxpr: AnyJaxpr, args: Sequence[_Value]) -> list[_Value]:
        def constant(value: Any, aval: Any) -> _Value:
            is_number = not isinstance(value, jax.core.Tracer) and not aval.shape and aval.dtype == np.float64
            return _Value(value, literal=float(value) if is_number else None)

        return interpret(jaxpr, args, self._step, constant)

    def _step(self, eqn: JaxprEqn, values: list[_Value]) -> list[_Value]:
        name, body = eqn.primitive.name, plain_call(eqn)
        if body is not None and not is_held_constant(eqn) and not str(eqn.params.get("name")).startswith("_smooth_"):
            return self._call(body, values)
        self._look_inside(eqn, values)
        if name == "div" or (name == "integer_pow" and eqn.params["y"] < 0):
            self._divisors |= values[-1].factors
        # A branch that is not finite marks the end of the parameter space, and is no limit.
        if name in ("select_n", "cond") and all(np.isfinite(value.literal or 0.0) for value in values[1:]):
            self._tested += values[0].tested
        if not all(value.known for value in values):
            return [_UNKNOWN] * len(eqn.outvars)
        if len(values) == 2 and getattr(eqn.invars[0].aval, "dtype", None) == np.float64:
            self._note_comparison(name, *values)
        arrays = bind(eqn, *(value.array for value in values)) if self._real else [None] * len(eqn.outvars)
        if name in _KEEPING and (values[0].literal is not None or not values[0].moving):
            return [values[0]._replace(array=arrays[0])]
        moving = name != "stop_gradient" and any(value.moving for value in values)
        inherited = [value.factors for value in values if name in _MULTIPLYING]
        factors = frozenset([next(self._numbers)]).union(*inherited) if moving else frozenset()
        tested = tuple(gap for value in values if name in ("and", "or", "not") for gap in value.tested)
        if name in ("lt", "le", "gt", "ge") and any(value.literal == 0 for value in values):
            tested = tuple(value for value in values if value.moving and not value.by_row)
        is_size = name in ("abs", "square") or (name == "integer_pow" and eqn.params["y"] == 2)
        by_row, signed = any(value.by_row for value in values), values[0] if is_size else None
        return [
            _Value(x, moving and getattr(var.aval, "dtype", None) == np.float64, by_row, factors, signed, tested=tested)
            for x, var in zip(arrays, eqn.outvars, strict=True)
        ]

    def _look_inside(self, eqn: JaxprEqn, values: list[_Value]) -> None:
        if eqn.primitive.name == "scan":
            constants = scan_operands(eqn, values)[0]
            values = [*constants, *[_UNKNOWN] * (len(values) - len(constants))]
        for body, behind in bodies(eqn, values, _UNKNOWN):
            self._call(body, behind)

    def _note_comparison(self, name: str, a: _Value, b: _Value) -> None:
        for value, other in ((a, b), (b, a)):
            if not value.moving or value is other:
                continue
            if name in ("eq", "ne") and np.isfinite(other.literal or 0.0):
                gap = jnp.subtract(*jnp.broadcast_arrays(value.array, other.array)) if self._real else None
                self._found.append(value._replace(array=gap, by_row=a.by_row or b.by_row))
                return
            if name not in _COMPARING:
                return
            if value.signed is not None and not other.by_row and abs(other.literal or 0.0) <= _TOLERANCE:
                self._found.append(value.signed)
            elif not value.by_row and 0 < abs(other.literal or 0.0) <= _ONE_SIDED_TOLERANCE and name[0] != "m":
                self._found.append(value)


def _search(trace: Trace) -> Gaps | None:
    avals = [var.aval for var in trace.jaxpr.invars]
    found = _Finder(real=False).gaps(trace, [None] * len(avals))
    if not found:
        return None

    def both(*args: Any) -> list[Array]:
        gaps = _Finder(real=True).gaps(trace, args)
        parts = [[jnp.ravel(gap.array) for gap in gaps if gap.by_row == by_row] for by_row in (False, True)]
        return [jnp.concatenate([jnp.zeros(0), *part]) for part in parts]

    with jax.core.eval_context():
        closed = jax.make_jaxpr(both)(*avals)
    jaxpr, constants = dce_jaxpr(closed.jaxpr, [True, True], instantiate=True)[0], trace.constants

    def values(theta: Array, captured: Sequence[Any], columns: Sequence[Any]) -> tuple[Array, Array]:
        shared, own = jax.core.eval_jaxpr(jaxpr, closed.consts, theta, *constants, *captured[:count], *columns)
        return shared, own

    count = trace.captured_count
    return Gaps(values, any(gap.by_row for gap in found))


_GAPS: weakref.WeakKeyDictionary[Trace, Gaps | None] = weakref.WeakKeyDictionary()


def special_gaps(trace: Trace) -> Gaps | None:
    """The gaps of a trace, if it has any. A function that is more than its jaxpr has none that can be found."""
    if trace not in _GAPS:
        _GAPS[trace] = _search(trace) if type(trace) is Trace else None
    return _GAPS[trace]
