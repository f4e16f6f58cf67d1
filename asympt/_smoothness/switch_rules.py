"""JAX's operations that are not smooth, written in terms of sides. A rule gives None where it does not apply."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var

from .._jaxprs import smooth_operations as known
from .._jaxprs.interpreter import bind
from .dependence import Degree, Facts, Sign, Value, either, function_of
from .sides import Sides, is_zero

# A sort of m numbers has m(m − 1)/2 switches, and a table one for each knot. Longer ones are left opaque.
_LONGEST_SORT, _LONGEST_TABLE = 12, 64


def safe_root(x: Array) -> Array:
    """√x, with the derivative 0 at 0, where JAX's is infinite and would make that of √(e²) NaN."""
    return jnp.where(is_zero(x), 0.0, jnp.sqrt(jnp.where(is_zero(x), 1.0, x)))


def _root_of(sides: Sides, x: Value, result: Var | None) -> Value:
    """√x has a kink only where x comes down to zero and turns back, as a sum of squares can."""
    if x.root is not None:
        return sides.magnitude(x.root, result)
    facts = function_of(x.facts)._replace(sign=max(x.facts.sign, Sign.NOT_NEGATIVE))
    part = x.vanishing_part[0].facts
    if part.sign is Sign.POSITIVE or part.degree < Degree.CURVED:
        return Value(jnp.sqrt(x.array), facts)
    return sides.magnitude(Value(safe_root(x.array), facts), result, one_sided=True)


def _abs(sides: Sides, eqn: JaxprEqn, x: Value) -> Value | None:
    if jnp.iscomplexobj(x.array):
        return _root_of(sides, Value(x.array.real**2 + x.array.imag**2, function_of(x.facts)), None)
    return None if x.is_discrete else sides.magnitude(x)


def _sqrt(sides: Sides, eqn: JaxprEqn, x: Value) -> Value | None:
    return None if jnp.iscomplexobj(x.array) else _root_of(sides, x, eqn.outvars[0])


def _rsqrt(sides: Sides, eqn: JaxprEqn, x: Value) -> Value | None:
    if jnp.iscomplexobj(x.array):
        return None
    root = _root_of(sides, x, None)
    inverse = 1 / root.array if root.signed is None else root.signed[1] / root.signed[0].array
    return Value(inverse, function_of(root.facts)._replace(sign=root.facts.sign, jumps=root.signed is not None))


def _pow(sides: Sides, eqn: JaxprEqn, x: Value, y: Value) -> Value | None:
    exponent, facts = y.facts.fixed, function_of(x.facts, y.facts)._replace(sign=x.facts.sign)
    if exponent == 0.5 and x.array.dtype == float:
        return _root_of(sides, x, eqn.outvars[0])
    if exponent == 2 and x.array.dtype == float:
        return Value(x.array**2, facts._replace(sign=max(facts.sign, Sign.NOT_NEGATIVE)), root=x)
    # Only some exact fractions make a kink of an even power, and a parameter does not stay on one.
    may_be_root = not y.facts.moves and (exponent is None or abs(exponent) < 1)
    if (y.is_discrete and y.facts.moves) or (may_be_root and x.facts.sign is Sign.NOT_NEGATIVE and x.facts.degree):
        return None
    return Value(bind(eqn, x.array, y.array)[0], facts)


def _extreme(sides: Sides, eqn: JaxprEqn, a: Value, b: Value) -> Value:
    largest = eqn.primitive.name == "max"
    if a.is_discrete:
        join = jnp.maximum if largest else jnp.minimum
        return Value(join(a.array, b.array), either(a.facts, b.facts), join(a.number, b.number))
    return sides.ordered(a, b)[largest]


def _clamp(sides: Sides, eqn: JaxprEqn, low: Value, x: Value, high: Value) -> Value:
    if x.is_discrete:
        facts = either(low.facts, x.facts, high.facts)
        return Value(jnp.clip(x.array, low.array, high.array), facts, jnp.clip(x.number, low.number, high.number))
    return sides.ordered(sides.ordered(x, low)[1], high)[0]


def _reduce_extreme(sides: Sides, eqn: JaxprEqn, x: Value) -> Value | None:
    if x.is_discrete:
        return None
    axes = eqn.params["axes"]
    shape = [length for axis, length in enumerate(x.array.shape) if axis not in axes]
    left = Value(jnp.moveaxis(x.array, axes, range(len(axes))).reshape(-1, *shape), x.facts)
    while half := len(left.array) // 2:
        pairs = (Value(left.array[start : start + half], left.facts) for start in (0, half))
        winners = sides.ordered(*pairs)[eqn.primitive.name == "reduce_max"]
        left = Value(jnp.concatenate([winners.array, left.array[2 * half :]]), winners.facts)
    return Value(left.array[0], left.facts)


def _sort(sides: Sides, eqn: JaxprEqn, x: Value, *others: Value) -> Value | None:
    axis = eqn.params["dimension"]
    if others or x.is_discrete or x.array.shape[axis] > _LONGEST_SORT:
        return None
    items = [Value(item, x.facts) for item in jnp.moveaxis(x.array, axis, 0)]
    for last in range(len(items) - 1, 0, -1):
        for i in range(last):
            items[i], items[i + 1] = sides.ordered(items[i], items[i + 1])
    return Value(jnp.stack([item.array for item in items], axis), either(*(item.facts for item in items)))


def _sign(sides: Sides, eqn: JaxprEqn, x: Value) -> Value | None:
    return sides.sign(x) if x.array.dtype == float else None


def _round(sides: Sides, eqn: JaxprEqn, x: Value) -> Value:
    """Only the nearest of the jumps is a switch."""
    name, (rounded,) = eqn.primitive.name, bind(eqn, x.array)
    shift = 0.5 if name == "round" else 0.0
    edge = lax.stop_gradient(jnp.round(x.array - shift) + shift)
    below = edge - {"floor": 1.0, "ceil": 0.0, "round": 0.5}[name]
    side, facts = sides.step(Value(x.array - edge, x.facts._replace(sign=Sign.ANY)), rounded - below, x.facts)
    return Value(below + side, facts)


def _compare(sides: Sides, eqn: JaxprEqn, a: Value, b: Value) -> Value | None:
    name, facts, (truth,) = eqn.primitive.name, either(a.facts, b.facts), bind(eqn, a.array, b.array)
    never_changes = Value(truth, Facts(reads_data=facts.reads_data, whole=True))
    larger, smaller = (b, a) if name in ("lt", "le") else (a, b)
    if facts.is_step and facts.whole:
        # Between two whole numbers the truth changes in proportion.
        gap = larger.number - smaller.number
        equal, ramp = jnp.maximum(1 - jnp.abs(gap), 0.0), jnp.clip(gap + (name in ("le", "ge")), 0.0, 1.0)
        return Value(truth, facts._replace(fixed=None), {"eq": equal, "ne": 1 - equal}.get(name, ramp))
    if a.facts.is_infinite or b.facts.is_infinite:
        return None if facts.walls else never_changes
    if a is b or a.is_discrete:
        return None
    if name in ("eq", "ne"):
        # Smooth functions are equal only at single points, but a maximum always equals one of its arguments.
        of_magnitude = 0 in (a.facts.fixed, b.facts.fixed) and bool(a.signed or b.signed)
        return never_changes if not facts.switches or of_magnitude else None
    number = len(sides.switches)
    side, facts = sides.step(sides.difference(larger, smaller), truth.astype(float), facts)
    result = Value(truth, facts, side)
    if number in facts.switches:
        sides.comparisons[result] = number
    return result


def _logic(sides: Sides, eqn: JaxprEqn, *operands: Value) -> Value | None:
    if operands[0].array.dtype != bool:
        return None
    a, b, axes = operands[0].number, operands[-1].number, eqn.params.get("axes")
    formulas: dict[str, Callable[[], Array]] = {
        "not": lambda: 1 - a,
        "and": lambda: a * b,
        "or": lambda: a + b - a * b,
        "xor": lambda: a + b - 2 * a * b,
        "reduce_and": lambda: jnp.prod(a, axes),
        "reduce_or": lambda: 1 - jnp.prod(1 - a, axes),
    }
    (truth,) = bind(eqn, *(operand.array for operand in operands))
    facts = either(*(operand.facts for operand in operands))._replace(fixed=None)
    return Value(truth, facts, formulas[eqn.primitive.name]())


def _gaps_to_knots(x: Value, knots: Value) -> tuple[Value, Array]:
    """x less each knot, and whether it has reached that knot."""
    gaps = x.array.astype(float)[..., None] - knots.array.astype(float).reshape(*[1] * x.array.ndim, -1)
    return Value(gaps, either(x.facts, knots.facts)._replace(sign=Sign.ANY, fixed=None)), (gaps >= 0).astype(float)


def _interpolate(sides: Sides, eqn: JaxprEqn, x: Value, knots: Value, heights: Value) -> Value | None:
    """`jnp.interp`, as a sum of hinges."""
    if not 1 < len(knots.array) <= _LONGEST_TABLE:
        return None
    facts = function_of(x.facts, knots.facts, heights.facts)
    if not knots.facts.moves and not heights.facts.moves:
        facts = facts._replace(degree=x.facts.degree)
    gaps, reached = _gaps_to_knots(x, knots)
    beyond, facts = sides.side(gaps, reached, facts)
    widths, rises = jnp.diff(knots.array), jnp.diff(heights.array)
    slopes = jnp.where(widths > 0, rises / jnp.where(widths > 0, widths, 1.0), 0.0)
    # Two knots in one place make a jump.
    turns, jumps = jnp.diff(slopes, prepend=0.0, append=0.0), jnp.append(jnp.where(widths > 0, 0.0, rises), 0.0)
    return Value(heights.array[0] + (gaps.array * beyond) @ turns + beyond @ jumps, facts)


def _search(sides: Sides, eqn: JaxprEqn, edges: Value, x: Value) -> Value | None:
    """`jnp.searchsorted`, as a count of the edges that are passed."""
    if len(edges.array) > _LONGEST_TABLE or x.array.dtype != float:
        return None
    gaps, reached = _gaps_to_knots(x, edges)
    beyond, facts = sides.step(gaps, reached, gaps.facts)
    (count,) = bind(eqn, edges.array, x.array)
    return Value(count, facts, count + jnp.sum(beyond - reached, -1))


def _hypotenuse(sides: Sides, eqn: JaxprEqn, a: Value, b: Value) -> Value:
    facts = function_of(a.facts, b.facts)._replace(sign=max(a.facts.sign, b.facts.sign, Sign.NOT_NEGATIVE))
    return _root_of(sides, Value(a.number**2 + b.number**2, facts), None)


def rule_for(eqn: JaxprEqn) -> Callable[..., Value | None] | None:
    calls: list[tuple[Callable[[JaxprEqn], bool], Callable[..., Value | None]]] = [
        (known.is_interpolation, _interpolate),
        (known.is_search, _search),
        (known.is_hypotenuse, _hypotenuse),
    ]
    return next((rule for matches, rule in calls if matches(eqn)), RULES.get(eqn.primitive.name))


RULES: dict[str, Callable[..., Value | None]] = {
    "abs": _abs,
    "sqrt": _sqrt,
    "rsqrt": _rsqrt,
    "pow": _pow,
    "clamp": _clamp,
    "sort": _sort,
    "sign": _sign,
    **dict.fromkeys(["max", "min"], _extreme),
    **dict.fromkeys(["reduce_max", "reduce_min"], _reduce_extreme),
    **dict.fromkeys(["floor", "ceil", "round"], _round),
    **dict.fromkeys(["lt", "le", "gt", "ge", "eq", "ne"], _compare),
    **dict.fromkeys(["not", "and", "or", "xor", "reduce_and", "reduce_or"], _logic),
}
