"""Finds where a statistic that is 0 at the estimate first reaches a threshold along a path."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._compiling import batching
from .._solving.status import Status, estimate_is_valid, first_status
from .path import MAX_SOLVER_FAILURES, Path, Stop
from .result import Fault

_MAX_VISITS = 250


class Reading(NamedTuple):
    """A statistic's root as a share of its threshold, its derivative in t if that is known, and any `Fault`."""

    height: Array
    slope: Array | None = None
    fault: Array | int = Status.OK.value


class _State(NamedTuple):
    last: Stop
    last_height: Array
    # The farthest position known to be below the threshold, and the nearest known to be above it.
    below: Array
    above: Array
    t: Array
    # The longest step past `below` worth trying, which shrinks when fits fail.
    reach: Array
    failures: Array
    tries: Array
    done: Array
    reason: Array


def crossing(path: Path, read: Callable[[Stop], Reading], *, may_jump: bool) -> tuple[Array, Array]:
    """The position at which the height is 1, and a `Status` or `Fault`. The search begins at position 1.

    If the height stays below 1, it is the position at which the parameter's or the function's domain ends, or ∞.
    The root of a deviance is nearly linear, so Newton's or the secant method needs few restricted fits.
    """
    limit = path.limit()

    def advance(state: _State) -> _State:
        t, last = state.t, state.last
        stop = path.visit(last, t)
        height, slope, fault = read(stop)
        # Where other parameters lose their effect or run off, the value is still the supremum.
        valued = (stop.status == Status.NOT_IDENTIFIED.value) | (stop.status == Status.NO_MAXIMUM.value)
        good = (estimate_is_valid(stop.status) | valued) & ~jnp.isnan(height)
        miss, rise = jnp.abs(height - 1), height - state.last_height
        below = jnp.where(good & (height < 1), t, state.below)
        above = jnp.where(good & (height >= 1), t, state.above)

        gaining = miss < 0.5 * jnp.abs(state.last_height - 1)
        secant = rise / (t - last.t)
        guess = t + (1 - height) / (secant if slope is None else slope)
        bracketed = good & (guess > below) & (guess < above)
        onward = jnp.where(bracketed, jnp.minimum(guess, 4 * t), 4 * t)
        halfway = jnp.where(above > 100 * below, jnp.maximum(jnp.sqrt(below * above), above / 10), (below + above) / 2)
        inward = jnp.where(bracketed & (gaining | (state.above == np.inf)), guess, halfway)
        reach = jnp.where(good, jnp.maximum(state.reach, 2 * (t - state.below)), (t - below) / 3)
        following = jnp.minimum(jnp.minimum(jnp.where(above < np.inf, inward, onward), below + reach), limit)

        # The last step is taken without a fit, which leaves an error of about the square of this.
        found = good & (miss < jnp.where(gaining & (slope is not None), 1e-5, 1e-10))
        jumped = above - below < 1e-11 * below
        levelled = (t > 1e3) & (t > 2 * last.t) & (1 - height > 1e3 * rise)
        endless = good & (above == np.inf) & (limit == np.inf) & (levelled | (t > 1e15))
        walled = ~good & (reach < 1e-12 * jnp.maximum(below, 1.0))
        failures = state.failures + (stop.started & ~good)
        lost = (failures >= MAX_SOLVER_FAILURES) | (state.tries >= _MAX_VISITS)
        # A function need not be finite on its bound, only up to it.
        bounded = (below >= limit) | ((walled | lost) & (limit - below < 1e-4 * limit) & (limit < np.inf))
        done = found | jumped | endless | walled | bounded
        answer = jnp.select([found, bounded, endless], [jnp.where(bracketed, guess, t), limit, np.inf], below)
        reason = first_status(
            (good & (fault != Status.OK.value), fault),
            (jumped & (miss > 1e-4) & (not may_jump), Fault.NO_CROSSING),
            (~bounded & ((walled & stop.started) | (lost & ~done)), Fault.NO_CROSSING),
        )
        usable = good & estimate_is_valid(stop.status)
        return _State(
            batching.choose(usable, stop, last),
            jnp.where(usable, height, state.last_height),
            below,
            above,
            jnp.where(done, answer, following),
            reach,
            failures,
            state.tries + 1,
            done | (reason != Status.OK.value),
            reason,
        )

    zero, none, far = jnp.zeros(()), jnp.array(0), jnp.array(np.inf, float)
    idle = (path.status != Status.OK.value) | (limit <= 0)
    start = _State(path.origin(), zero, zero, far, jnp.minimum(1.0, limit), far, none, none, idle, path.status)
    end = batching.iterate(lambda state: ~state.done, advance, start)
    return jnp.where(end.reason == Status.OK.value, end.t, np.nan), end.reason
