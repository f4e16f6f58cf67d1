"""The terms in which every change of branch is written, so that one rule can round it or measure it.

However it is spelt, a kink or a jump is a *switch*: some *gap* passes through zero, and a *side* goes from 0 to 1.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Var

from .dependence import OPAQUE, Facts, Sign, Value, either, vanishing_factor

# From a switch's number, its gap, its sharp side and what was given for it, to the side that is to be used.
SideRule = Callable[[int, Array, Array, Array], Array]


class Switch(NamedTuple):
    """`shape` is the gap's, after an axis for each of the `loops` around it.

    `root` is the result of the square root that makes the switch, if one does. The gap is `one_sided` if it is a
    length, and so is never negative.
    """

    shape: tuple[int, ...]
    reads_data: bool
    loops: int = 0
    root: Var | None = None
    one_sided: bool = False


class Crossing(NamedTuple):
    """Switch `number` lies at the zero of `part`. `share` is how far `part` counts as positive, unless it is `tied`."""

    number: int
    part: Value
    share: Array
    tied: Array


def blend(chosen: Array, side: Array, true: Array, false: Array) -> Array:
    """side·`true` + (1 − side)·`false`, but only the `chosen` one if the other is not finite."""
    jump = true - false
    return jnp.where(chosen, true, false) + (side - chosen) * jnp.where(jnp.isfinite(jump), jump, 0.0)


def is_zero(x: Array) -> Array:
    """x == 0, which is not to be taken for a special value of θ."""
    return lax.stop_gradient(x) == 0


def _sharp_side(gap: Array) -> Array:
    return (jnp.sign(gap) + 1) / 2


class Sides:
    """Makes the switches of one run of a trace. `given` has an entry for each that is wanted; the others stay sharp.

    Afterwards `switches` lists them all, `gaps` holds the gap and the sharp side of those that were wanted, and
    `cliffs` has the numbers of those that may make the function infinite.
    """

    def __init__(self, rule: SideRule, given: Mapping[int, Array]) -> None:
        self._rule, self.given = rule, dict(given)
        self.switches: list[Switch] = []
        self.gaps: dict[int, tuple[Array, Array]] = {}
        self.cliffs: set[int] = set()
        self.latest: Crossing | None = None
        self.differences: dict[tuple[object, object], Value] = {}
        self.comparisons: dict[Value, int] = {}
        self._forced: float | None = None

    @contextlib.contextmanager
    def forcing(self, share: float) -> Iterator[None]:
        """Makes no switches, and takes a crossing's `part` for positive if `share` is 1, or negative if it is 0."""
        self._forced = share
        try:
            yield
        finally:
            self._forced = None

    def side(
        self, x: Value, sharp: Array, facts: Facts, root: Var | None = None, one_sided: bool = False
    ) -> tuple[Array, Facts]:
        """The side of a new switch at the zero of x, and `facts` with that switch."""
        part, sign = x.vanishing_part
        if not part.facts.moves or part.facts.sign is Sign.POSITIVE:
            return sharp, facts
        if self._forced is not None:
            side = jnp.broadcast_to(0.5 + sign * (self._forced - 0.5), sharp.shape)
            return side, facts._replace(switches=facts.switches | {len(self.switches) - 1})
        number = len(self.switches)
        self.switches.append(Switch(x.array.shape, part.facts.reads_data, 0, root, one_sided))
        # Without its other factors, |y − μ|/σ and |(y − μ)/σ| have the same gap.
        gap, side = jnp.broadcast_to(part.array * lax.stop_gradient(sign), x.array.shape), sharp
        if number in self.given:
            self.gaps[number] = gap, sharp
            side = self._rule(number, gap, sharp, self.given[number])
        self.latest = Crossing(number, part, jnp.where(sign > 0, side, 1 - side), is_zero(gap))
        return side, facts._replace(switches=facts.switches | {number})

    def step(self, gap: Value, sharp: Array, facts: Facts) -> tuple[Array, Facts]:
        """As `side`, for a result that is the side itself. A gap that jumps can pass zero without being near it."""
        switches = facts.switches | facts.walls | ({OPAQUE} if gap.facts.jumps else set())
        facts = Facts(reads_data=facts.reads_data, switches=switches, jumps=True, whole=True)
        return (sharp, facts) if gap.facts.is_step else self.side(gap, sharp, facts)

    def difference(self, a: Value, b: Value) -> Value:
        """a − b, with one `vanishing_part` however often and whichever way round it is taken."""
        if b.facts.fixed == 0 and a.array.ndim >= b.array.ndim:
            return a
        if (a.key, b.key) not in self.differences:
            is_negation = a.facts.fixed == 0 and b.array.ndim >= a.array.ndim
            reverse = b if is_negation else self.differences.get((b.key, a.key))
            facts = either(a.facts, b.facts)._replace(sign=Sign.ANY, fixed=None)
            factor = None if reverse is None else vanishing_factor("neg", [reverse])
            self.differences[a.key, b.key] = Value(a.array - b.array, facts, factor=factor)
        return self.differences[a.key, b.key]

    def magnitude(self, x: Value, root: Var | None = None, one_sided: bool = False) -> Value:
        facts = x.facts._replace(sign=max(x.facts.sign, Sign.NOT_NEGATIVE), fixed=None)
        if x.facts.is_step or x.facts.sign is Sign.POSITIVE:
            return Value(jnp.abs(x.array), facts)
        side, facts = self.side(x, _sharp_side(x.array), facts, root, one_sided)
        return Value(x.array * (2 * side - 1), facts, signed=(x, 2 * side - 1))

    def sign(self, x: Value) -> Value:
        if x.facts.is_step and x.facts.whole:
            return Value(jnp.clip(x.array, -1.0, 1.0), x.facts)
        side, facts = self.step(x, _sharp_side(x.array), x.facts)
        return Value(2 * side - 1, facts)

    def ordered(self, a: Value, b: Value) -> tuple[Value, Value]:
        """The smaller and the larger of two arrays."""
        facts = either(a.facts, b.facts).exposed()._replace(fixed=None)
        if facts.is_step or a.facts.is_infinite or b.facts.is_infinite:
            low, high = jnp.minimum(a.array, b.array), jnp.maximum(a.array, b.array)
        else:
            gap = self.difference(a, b)
            side, facts = self.side(gap, _sharp_side(gap.array), facts)
            above = ~(a.array <= b.array)
            low, high = blend(above, side, b.array, a.array), blend(above, side, a.array, b.array)
        return Value(low, facts), Value(high, facts._replace(sign=max(a.facts.sign, b.facts.sign)))

    def select(self, which: Value, cases: Sequence[Value]) -> Value:
        array, crossed = lax.select_n(which.array, *(case.array for case in cases)), which.facts.switches
        facts = either(*(case.facts for case in cases))
        facts = facts._replace(reads_data=facts.reads_data or which.facts.reads_data)
        if len(cases) == 2 and cases[0].facts.is_infinite != cases[1].facts.is_infinite:
            return self._wall(which, cases, array, facts)
        if not facts.moves and not crossed:
            return Value(array, facts)
        number = cases[0].number
        for i, case in enumerate(cases[1:]):
            side = which.number if len(cases) == 2 else jnp.clip(which.number - i, 0.0, 1.0)
            chosen = which.array if which.array.dtype == bool else which.array > i
            number = blend(chosen, side, case.number, number) if crossed else jnp.where(chosen, case.number, number)
        facts = facts._replace(switches=facts.switches | crossed, jumps=facts.jumps or bool(crossed))
        return Value(array, facts, number) if cases[0].is_discrete else Value(number, facts)

    def _wall(self, which: Value, cases: Sequence[Value], array: Array, both: Facts) -> Value:
        """The choice between a value and a constant that is not finite."""
        finite_if_true = cases[0].facts.is_infinite
        finite, beyond = cases[finite_if_true].facts, cases[not finite_if_true].facts.fixed or 0.0
        facts = finite._replace(reads_data=both.reads_data, walls=both.walls | which.facts.switches, fixed=None)
        if which in self.comparisons:
            # A harmless argument that is chosen by the same comparison changes only beyond the wall.
            facts = facts._replace(switches=facts.switches - {self.comparisons[which]})
        self.cliffs |= which.facts.switches
        if which.blurred is None or np.isnan(beyond):
            return Value(array, facts)
        # The log of the share that is on the finite side is the barrier that keeps a solver there.
        allowed = which.number if finite_if_true else 1 - which.number
        return Value(array - np.sign(beyond) * jnp.log(jnp.where(jnp.isfinite(array), allowed, 1.0)), facts)
