"""Runs a trace with each change of branch made through `Sides`, and with the `Facts` of every array beside it.

Whatever is neither known to be smooth nor has a rule in terms of sides is marked `OPAQUE`.
"""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from .._derivatives.stuck import is_hold
from .._jaxprs import smooth_operations as known
from .._jaxprs.authors import has_users_rule
from .._jaxprs.calls import plain_call, scan_operands, scan_results
from .._jaxprs.elementwise import is_elementwise
from .._jaxprs.interpreter import AnyJaxpr, bind, interpret
from .._jaxprs.markers import is_held_constant
from .dependence import (
    OPAQUE,
    Degree,
    Facts,
    Sign,
    Value,
    after_smooth,
    either,
    function_of,
    of_constant,
    vanishing_factor,
)
from .sides import Crossing, Sides, blend, is_zero
from .switch_rules import RULES, rule_for

_CURVED = known.CURVES | RULES.keys() - {"not", "and", "or", "xor", "reduce_and", "reduce_or"}
_ON_WHOLE_NUMBERS = known.REARRANGEMENTS | {"add", "sub", "neg", "mul", "reduce_sum", "cumsum"}


def _constant(value: Any, aval: Any) -> Value:
    if not isinstance(aval.dtype, np.dtype) or isinstance(value, jax.core.Tracer):
        return Value(value, Facts())
    return Value(jnp.asarray(value, aval.dtype), of_constant(np.asarray(value)))


def _arrays(eqn: JaxprEqn, operands: Sequence[Value]) -> list[Array]:
    return bind(eqn, *(operand.array for operand in operands))


def _as_smooth(eqn: JaxprEqn, operands: Sequence[Value], facts: Facts) -> list[Value]:
    """The results of a smooth function. Its own booleans and integers only choose between forms of it."""
    choice = Facts(reads_data=facts.reads_data, whole=True)
    results = (Value(array, facts) for array in _arrays(eqn, operands))
    return [Value(result.array, choice) if result.is_discrete else result for result in results]


def _as_opaque(eqn: JaxprEqn, operands: Sequence[Value]) -> list[Value]:
    facts = function_of(*(operand.facts for operand in operands))
    facts = facts._replace(switches=facts.switches | {OPAQUE}, jumps=True)
    return [Value(array, facts) for array in _arrays(eqn, operands)]


def _convert(eqn: JaxprEqn, x: Value) -> Value:
    if x.array.dtype == eqn.params["new_dtype"]:
        return x
    result = Value(bind(eqn, x.array)[0], x.facts._replace(whole=x.facts.whole or x.is_discrete))
    if not result.is_discrete:
        return Value(x.number.astype(result.array.dtype), result.facts) if x.is_discrete else result
    if result.array.dtype != bool and result.facts.whole:
        return dataclasses.replace(result, blurred=x.number if x.facts.moves else None)
    return (
        _as_opaque(eqn, [x])[0]
        if x.facts.moves
        else Value(result.array, Facts(reads_data=x.facts.reads_data, whole=True))
    )


def _root(eqn: JaxprEqn, operands: Sequence[Value], shape: tuple[int, ...]) -> Value | None:
    """What the result is the square of, if that can be seen."""
    name, first = eqn.primitive.name, operands[0]
    is_own_product = name in ("mul", "dot_general") and first is operands[1]
    if name == "square" or eqn.params.get("y") == 2 or (is_own_product and (name == "mul" or first.array.size == 1)):
        root = first
    elif first.root and first.array.size == np.prod(shape) and name in ("reduce_sum", "squeeze"):
        root = first.root
    else:
        return None
    return root if root.array.shape == shape else Value(root.array.reshape(shape), root.facts)


def _over_magnitude(top: Value, signed: Value, sign: Array, facts: Facts) -> Value:
    """top/|e| as sign·top/e, because 1/sign would not pass from −1 to 1 as the switch is rounded."""
    quotient = jnp.where(is_zero(signed.array), 0.0, top.array / jnp.where(is_zero(signed.array), 1.0, signed.array))
    if top.vanishing_part[0] is signed.vanishing_part[0] and top.facts.degree == signed.facts.degree == Degree.LINEAR:
        quotient, facts = lax.stop_gradient(quotient), facts._replace(degree=Degree.CONSTANT)
    return Value(quotient * sign, facts._replace(jumps=True))


class _Pieces(NamedTuple):
    """A value's `ends` below and above a `crossing`. The switches `numbers` lie there, and reach it by `operands`."""

    crossing: Crossing
    numbers: frozenset[int]
    operands: list[Value]
    ends: list[Value]


class Branching:
    """One run of a trace. Afterwards `curved_in_sides` says that the result may not be linear in some side."""

    def __init__(self, sides: Sides) -> None:
        self.sides, self.curved_in_sides = sides, False
        # An expression that is written twice must be one value, for e·e and e/|e| to be recognised.
        self._seen: dict[Hashable, list[Value]] = {}
        self._split: dict[Value, _Pieces] = {}

    def run(self, jaxpr: AnyJaxpr, args: Sequence[Value]) -> list[Value]:
        return interpret(jaxpr, args, self._with_pieces, _constant)

    def _with_pieces(self, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        """The results, made linear in the side of the latest switch where they jump there.

        A product such as |e|·where(e < 0, a, b) is then a plain blend of its two pieces, as if it had one switch.
        """
        name, before = eqn.primitive.name, len(self.sides.switches)
        results = self._apply(eqn, operands)
        jumping = [operand.facts.jumps for operand in operands]
        curved = (name in _CURVED and any(jumping)) or (name in known.PRODUCTS and all(jumping))
        pieces = self._pieces(eqn, operands, results[0], len(self.sides.switches) - before) if results else None
        if pieces is not None:
            result, crossing = results[0], pieces.crossing
            is_product = len(pieces.operands) > 1 and name not in known.SUMS | known.DIFFERENCES
            if (curved or is_product) and any(x.facts.jumps for x in pieces.operands):
                low, high = (end.number for end in pieces.ends)
                number = jnp.where(crossing.tied, result.number, blend(crossing.share > 0.5, crossing.share, high, low))
                facts = result.facts._replace(switches=result.facts.switches - pieces.numbers | {crossing.number})
                results, curved = (
                    [Value(result.array, facts, number) if result.is_discrete else Value(number, facts)],
                    False,
                )
            self._split[results[0]] = pieces
        self.curved_in_sides |= curved
        return results

    def _pieces(self, eqn: JaxprEqn, operands: list[Value], result: Value, made: int) -> _Pieces | None:
        """The result on either side of the one switch that the equation has `made`, or else of its operands' latest."""
        split = [self._split[x].crossing for x in operands if x in self._split]
        # A log may turn a jump into a wall, whose barrier it then makes of the side.
        if eqn.primitive.name in ("jit", "custom_jvp_call", "log") or not is_elementwise(eqn):
            return None
        if made > 1 or not (made or split) or result.facts.walls or OPAQUE in result.facts.switches:
            return None
        crossing = self.sides.latest if made else max(split, key=lambda crossing: crossing.number)
        assert crossing is not None
        alike = [x for x in operands if not made and x in self._split and self._split[x].crossing.part is crossing.part]
        ends = []
        for end in (0, 1):
            with self.sides.forcing(end):
                ends += self._apply(eqn, [self._split[x].ends[end] if x in alike else x for x in operands])
        numbers = frozenset({crossing.number}).union(*(self._split[x].numbers for x in alike))
        return _Pieces(crossing, numbers, alike, ends)

    def _apply(self, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        name, body = eqn.primitive.name, plain_call(eqn)
        facts = function_of(*(operand.facts for operand in operands))
        if is_held_constant(eqn) or (name == "stop_gradient" and known.is_ours(eqn)):
            return _as_smooth(eqn, operands, Facts(reads_data=facts.reads_data))
        if name in known.SMOOTH:
            key = name, str(eqn.params), *(operand.key for operand in operands)
            if key not in self._seen:
                self._seen[key] = self._smooth(eqn, operands)
            return self._seen[key]
        if name == "select_n":
            return [self.sides.select(operands[0], operands[1:])]
        if name == "convert_element_type":
            return [_convert(eqn, *operands)]
        if not facts.moves:
            facts = facts._replace(sign=Sign.NOT_NEGATIVE) if name in ("abs", "sqrt") else facts
            return _as_smooth(eqn, operands, facts) if body is None else self.run(body, operands)
        if is_hold(eqn):
            return [dataclasses.replace(operands[1], array=_arrays(eqn, operands)[0])]
        if name == "custom_jvp_call" and has_users_rule(eqn):
            return self._with_users_rule(eqn, operands)
        if known.is_part_of_smooth_function(eqn):
            return _as_smooth(eqn, operands, facts)
        if (rule := rule_for(eqn)) is not None:
            result = rule(self.sides, eqn, *operands)
            return _as_opaque(eqn, operands) if result is None else [result]
        if body is not None:
            return self.run(body, operands)
        enclosing = {"custom_jvp_call": self._custom, "cond": self._cond, "scan": self._scan}
        return enclosing.get(name, _as_opaque)(eqn, operands)

    def _smooth(self, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        name, first = eqn.primitive.name, operands[0]
        facts, arrays = after_smooth(eqn, [operand.facts for operand in operands]), _arrays(eqn, operands)
        if any(operand.is_discrete and operand.facts.moves for operand in operands):
            if name not in _ON_WHOLE_NUMBERS or any(operand.array.dtype != first.array.dtype for operand in operands):
                return _as_opaque(eqn, operands)
            blurred = bind(eqn, *(operand.number for operand in operands))
            return [Value(array, facts, numbers) for array, numbers in zip(arrays, blurred, strict=True)]
        if len(arrays) > 1 or not facts.moves:
            return [Value(array, facts) for array in arrays]
        if name == "sub" and first.array.dtype == float:
            return [self.sides.difference(*operands)]
        if name == "slice" and first.positive is not None:
            (start,), (stop,), stride = (eqn.params[key] for key in ("start_indices", "limit_indices", "strides"))
            positive = first.positive[start : stop : stride and stride[0]]
            return [Value(arrays[0], facts._replace(sign=Sign.of(positive)), positive=positive)]
        if name == "div" and operands[1].signed is not None:
            return [_over_magnitude(first, *operands[1].signed, facts)]
        if name == "log" and first.facts.jumps:
            self.sides.cliffs |= first.facts.switches
        root = _root(eqn, operands, arrays[0].shape)
        return [Value(arrays[0], facts, factor=vanishing_factor(name, operands), root=root)]

    def _custom(self, eqn: JaxprEqn, operands: Sequence[Value]) -> list[Value]:
        """A function with a derivative rule of its own keeps it, unless it has switches that must be seen."""
        first = len(self.sides.switches)
        results = self.run(eqn.params["call_jaxpr"], operands)
        facts = either(*(result.facts for result in results))
        if OPAQUE in facts.switches:
            return _as_opaque(eqn, operands)
        if any(number >= first for number in facts.switches | facts.walls):
            return results
        return [Value(array, result.facts) for array, result in zip(_arrays(eqn, operands), results, strict=True)]

    def _with_users_rule(self, eqn: JaxprEqn, operands: Sequence[Value]) -> list[Value]:
        """Nothing shows that the rule is the derivative of the function."""
        return [
            dataclasses.replace(x, facts=x.facts._replace(switches=x.facts.switches | {OPAQUE}))
            for x in self._custom(eqn, operands)
        ]

    def _cond(self, eqn: JaxprEqn, operands: Sequence[Value]) -> list[Value]:
        which, *args = operands

        def guarded(x: Value, number: int) -> Value:
            """A branch that θ cannot lead into must not spoil the derivatives."""
            if which.facts.moves or x.is_discrete or not x.facts.moves:
                return x
            return Value(jnp.where(which.array == number, x.array, lax.stop_gradient(x.array)), x.facts)

        branches = enumerate(eqn.params["branches"])
        results = [self.run(branch, [guarded(x, number) for x in args]) for number, branch in branches]
        return [self.sides.select(which, cases) for cases in zip(*results, strict=True)]

    def _scan(self, eqn: JaxprEqn, operands: Sequence[Value]) -> list[Value]:
        sides, (constants, start, stacks) = self.sides, scan_operands(eqn, operands)
        first, length = len(sides.switches), eqn.params["length"]
        carried, stacked = [x.facts._replace(fixed=None) for x in start], list[Facts]()
        outside = sides.given, sides.gaps, sides.differences, self._seen
        # Copies, which have no pieces: those belong to the trace outside the loop.
        constants = [dataclasses.replace(x) for x in constants]

        def packed(x: Value, facts: Facts) -> tuple[Array, Array | None]:
            return x.array, x.number if x.is_discrete and facts.moves else None

        def step(carry: Any, item: Any) -> Any:
            nonlocal carried, stacked
            del sides.switches[first:]
            sides.given, sides.gaps, sides.differences, self._seen = item[1], {}, {}, {}
            facts = [*carried, *(x.facts for x in stacks)]
            args = [Value(array, f, blurred) for (array, blurred), f in zip([*carry, *item[0]], facts, strict=True)]
            moved, outputs = scan_results(eqn, self.run(eqn.params["jaxpr"], [*constants, *args]))
            carried = [either(facts, x.facts) for facts, x in zip(carried, moved, strict=True)]
            stacked = [x.facts for x in outputs]
            return list(map(packed, moved, carried)), ([packed(x, x.facts) for x in outputs], sides.gaps)

        items = [packed(x, x.facts) for x in stacks]
        one_item = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), items)
        # What is true of the carry is what stays true after any number of steps.
        before = None
        while before != carried:
            before = carried
            jax.eval_shape(lambda *args: step(*args), list(map(packed, start, carried)), (one_item, {}))
        given = {number: outside[0][number] for number in range(first, len(sides.switches)) if number in outside[0]}
        options = {"length": length, "reverse": eqn.params["reverse"]}
        end, (outputs, gaps) = lax.scan(step, list(map(packed, start, carried)), (items, given), **options)
        sides.given, sides.gaps, sides.differences, self._seen = outside
        sides.gaps |= gaps
        sides.switches[first:] = [
            s._replace(shape=(length, *s.shape), loops=s.loops + 1) for s in sides.switches[first:]
        ]
        results = zip([*end, *outputs], [*carried, *stacked], strict=True)
        return [Value(array, facts, blurred) for (array, blurred), facts in results]
