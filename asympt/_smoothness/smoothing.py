"""A function with its kinks rounded and its walls cushioned, by amounts that can be taken to zero.

The rounded |s| is the one that a logarithmic barrier gives, so that following the optimum as the width
shrinks is an interior-point method (Koenker and Park, 1996).
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from .._derivatives.tracing import Inputs, Trace
from .sides import is_zero
from .switches import Switches

# A gap of exactly 0 is moved by this share of the width, because the formulas below divide by it.
_OFF_ZERO = 1e-9
# A jump is rounded off centre. A median would otherwise land on its row, where rounding would choose the row's score.
_OFF_CENTRE = 0.1


def _rounded_sign(t: Array) -> Array:
    return t / (1 + jnp.sqrt(t * t + 1))


@jax.custom_jvp
def _mean_rounded_sign(t: Array) -> Array:
    """The mean of `_rounded_sign` from 0 to t. So t times it, which is the rounded |t|, has that for its slope."""
    sign = _rounded_sign(t)
    return sign - jnp.log1p(0.5 * t * sign) * (1 / t)


@_mean_rounded_sign.defjvp
def _mean_rounded_sign_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (t,), mean = primals, _mean_rounded_sign(*primals)
    return mean, (_rounded_sign(t) - mean) * (1 / t) * tangents[0]


def smoothed_trace(switches: Switches, term: Callable[[Array], Array] | None, maximises: bool) -> Trace:
    """The function of one more captured array, which has a width for each gap.

    A positive width rounds a kink, a negative one is minus the weight of a barrier, and 0 leaves the switch sharp.
    `term`, if given, is applied to the result.
    """
    rounded = _mean_rounded_sign if maximises else _rounded_sign

    def side(number: int, gap: Array, sharp: Array, width: Array) -> Array:
        result = sharp
        if number not in switches.walls:
            shift = _OFF_ZERO if maximises else jnp.where(is_zero(gap), 0.0, _OFF_CENTRE)
            soft = 0.5 + 0.5 * rounded(gap * (1 / jnp.where(width > 0, width, 1.0)) + shift)
            # A gap that the data hold at 0, as a mask does, must keep its side however small the width.
            soft = soft + jnp.where(is_zero(gap), sharp - 0.5, 0.0)
            result = jnp.where((width > 0) & jnp.isfinite(gap), soft, sharp)
        if number in switches.cliffs and maximises:
            pushes = (width < 0) & jnp.isfinite(gap) & ~is_zero(gap)
            # The function takes the log of the side that it is on, which is then the barrier.
            share = jnp.exp(-width * jnp.log(jnp.abs(jnp.where(pushes, gap, 1.0))))
            result = jnp.where(width < 0, sharp * share + (1 - sharp) * (1 - share), result)
        return result

    def smoothed(theta: Array, inputs: Inputs, widths: Array) -> Array:
        result = switches.run(theta, inputs, side, widths)[0]
        if not switches.cliffs <= switches.walls:
            sharp = switches.trace(theta, *inputs)
            result = jnp.where(jnp.isfinite(sharp), result, sharp)
        return result if term is None else term(result)

    return switches.trace.composed(smoothed, captured=[switches.one_for_each_gap])


def trace_with_given_sides(switches: Switches, whole_sample: bool) -> Trace:
    """The function of its sides too: one more column, or for a whole sample one more captured array."""

    def with_sides(theta: Array, inputs: Inputs, sides: Array) -> Array:
        return switches.run(theta, inputs, lambda number, gap, sharp, given: given, sides)[0]

    sides = [switches.one_for_each_gap]
    return switches.trace.composed(with_sides, *((sides, []) if whole_sample else ([], sides)))
