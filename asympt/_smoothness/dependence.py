"""What can be proved, from a trace alone, about how each array in it depends on the parameters."""

import dataclasses
import enum
import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from .._jaxprs.smooth_operations import DIFFERENCES, LOOKUPS, PRODUCTS, REARRANGEMENTS, SUMS

# Stands among the numbers of switches for an operation that is neither known to be smooth nor understood.
OPAQUE = -1


class Degree(enum.IntEnum):
    """How an array depends on θ between its switches."""

    CONSTANT = 0
    LINEAR = 1
    CURVED = 2


class Sign(enum.IntEnum):
    ANY = 0
    NOT_NEGATIVE = 1
    POSITIVE = 2

    @staticmethod
    def of(positive: np.ndarray) -> "Sign":
        return Sign.POSITIVE if positive.all() else Sign.ANY


class Facts(NamedTuple):
    """True of every element of an array, for θ inside its domain.

    The array may stop being smooth at the `switches`, and stop being finite at the `walls`. It is continuous
    unless it `jumps`. `whole` says that it holds whole numbers, and `fixed` is its value if that is known.
    """

    degree: Degree = Degree.CONSTANT
    reads_data: bool = False
    sign: Sign = Sign.ANY
    switches: frozenset[int] = frozenset()
    walls: frozenset[int] = frozenset()
    jumps: bool = False
    whole: bool = False
    fixed: float | None = None

    @property
    def moves(self) -> bool:
        return bool(self.degree or self.switches or self.walls)

    @property
    def is_step(self) -> bool:
        """Whether θ moves it by jumps alone."""
        return not self.degree and bool(self.switches)

    @property
    def is_infinite(self) -> bool:
        return self.fixed is not None and not np.isfinite(self.fixed)

    def exposed(self) -> "Facts":
        """After an operation that can make an infinite value finite, a wall is a switch like any other."""
        return self._replace(
            switches=self.switches | self.walls, walls=frozenset(), jumps=self.jumps or bool(self.walls)
        )


def either(*cases: Facts) -> Facts:
    """What holds of an array whose elements are taken from any of `cases`."""
    return Facts(
        max(case.degree for case in cases),
        any(case.reads_data for case in cases),
        min(case.sign for case in cases),
        frozenset().union(*(case.switches for case in cases)),
        frozenset().union(*(case.walls for case in cases)),
        any(case.jumps for case in cases),
        all(case.whole for case in cases),
        cases[0].fixed if len({repr(case.fixed) for case in cases}) == 1 else None,
    )


def function_of(*operands: Facts) -> Facts:
    """What holds of any smooth function of `operands`."""
    joined = either(Facts(), *operands).exposed()
    return joined._replace(degree=Degree.CURVED if joined.degree else Degree.CONSTANT, fixed=None)


def of_constant(value: np.ndarray) -> Facts:
    if value.size != 1 or value.dtype.kind not in "fiub":
        return Facts(whole=value.dtype.kind in "iub")
    number = float(value.item())
    sign = Sign.POSITIVE if number > 0 else Sign.NOT_NEGATIVE if number == 0 else Sign.ANY
    return Facts(sign=sign, whole=number.is_integer(), fixed=number)


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """An array of a trace with its `facts`, and with other forms of it that show where it changes branch.

    - `blurred`: booleans or integers as floats, which pass through the values between as a switch is crossed.
    - `factor`: (x, s), where the array is x times something that θ cannot take to zero, and that has the sign s.
    - `root`: x, where the array is x².
    - `signed`: (x, s), where the array is |x| = x·s.
    - `positive`: for a stretch of θ itself, which elements are.
    """

    array: Array
    facts: Facts
    blurred: Array | None = None
    factor: "tuple[Value, Array] | None" = None
    root: "Value | None" = None
    signed: "tuple[Value, Array] | None" = None
    positive: np.ndarray | None = None

    @property
    def key(self) -> Hashable:
        """Equal for two values only if their arrays are."""
        return self if self.facts.fixed is None else (repr(self.facts.fixed), self.array.shape, self.array.dtype)

    @property
    def is_discrete(self) -> bool:
        return not jnp.issubdtype(self.array.dtype, jnp.inexact)

    @property
    def number(self) -> Array:
        if not self.is_discrete:
            return self.array
        return self.array.astype(float) if self.blurred is None else self.blurred

    @property
    def vanishing_part(self) -> "tuple[Value, Array | float]":
        return self.factor or (self, 1.0)


def after_smooth(eqn: JaxprEqn, operands: Sequence[Facts]) -> Facts:
    """The facts of the results of an operation that is known to be smooth."""
    name, joined = eqn.primitive.name, either(*operands)
    if name in REARRANGEMENTS:
        return joined
    if name in LOOKUPS:
        stored = (
            operands[:1] if name in ("gather", "dynamic_slice") else [operands[0], operands[1 + (name == "scatter")]]
        )
        return either(*stored)._replace(reads_data=joined.reads_data, fixed=None)
    joined = joined._replace(fixed=None)
    if name in SUMS:
        adds_two = name in ("add", "add_any") and joined.sign
        return joined._replace(sign=max(operand.sign for operand in operands) if adds_two else joined.sign)
    if name in DIFFERENCES:
        fixed = operands[0].fixed if name == "neg" else None
        return joined._replace(sign=Sign.ANY, fixed=None if fixed is None else -fixed)
    if name in PRODUCTS:
        degree = Degree(min(sum(operand.degree for operand in operands), Degree.CURVED))
        squared = name == "mul" and eqn.invars[0] is eqn.invars[1]
        return joined._replace(degree=degree, sign=max(joined.sign, Sign.NOT_NEGATIVE) if squared else joined.sign)
    if name == "div" and not operands[1].moves:
        return joined._replace(whole=False)
    result = function_of(*operands)
    if name in ("exp", "exp2", "logistic", "cosh"):
        return result._replace(sign=Sign.POSITIVE)
    if name == "square" or (name == "integer_pow" and eqn.params["y"] % 2 == 0):
        return result._replace(sign=max(joined.sign, Sign.NOT_NEGATIVE))
    keeps_sign = name in ("div", "integer_pow", "log1p", "expm1", "tanh", "cumprod", "reduce_prod")
    return result._replace(sign=joined.sign) if keeps_sign else result


def vanishing_factor(name: str, operands: Sequence[Value]) -> tuple[Value, Array] | None:
    """The `factor` of a product or a quotient, if θ can take only one of its operands to zero."""
    if name not in ("mul", "div", "neg") or any(operand.array.dtype != float for operand in operands):
        return None
    can_vanish = [operand.facts.moves and operand.facts.sign < Sign.POSITIVE for operand in operands]
    if name == "mul" and all(can_vanish):
        return None
    position = int(name == "mul" and can_vanish[1])
    part, sign = operands[position].vanishing_part
    signs = [jnp.sign(other.array) for i, other in enumerate(operands) if i != position]
    return part, functools.reduce(jnp.multiply, signs, jnp.negative(sign) if name == "neg" else jnp.asarray(sign))
