"""Points from which the fallback solver starts again, when a search has ended at no clear maximum."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._compiling import batching
from . import thresholds as limits
from .merit import Expansion, MeritFunction

# Shares of the parameters' sizes, largest first and in both directions.
_JOLTS = np.outer(0.3 * 0.2 ** np.arange(6), [1, -1]).reshape(-1, 1)
# A location finds its value in the first round, a scale then in the second, and the third lets them agree.
_ROUNDS = 3


def jolted(merit: MeritFunction, u: Array, direction: Array, floor: Array) -> Array:
    """The farthest of some moves along ±`direction` that keeps the value above `floor`, or else `u`."""
    chart = merit.task.chart
    direction = jnp.where(merit.task.movable, direction, 0.0)
    sizes = jnp.where(jnp.abs(u) < 1e-8, 1.001, jnp.maximum(jnp.abs(u), 1e-3))
    moves = _JOLTS * (direction / jnp.max(jnp.abs(direction) / sizes))[None, :]
    points = jnp.where(jax.vmap(chart.inside)(u[None, :] + moves), u[None, :] + moves, u[None, :] - moves)
    usable = (lax.map(merit.value, points) > floor) & jnp.all(jax.vmap(chart.inside)(points), 1)
    return jnp.where(jnp.any(usable), points[jnp.argmax(usable)], u)


def _values_with(merit: MeritFunction, u: Array, options: Array, wanted: Array) -> Array:
    """For each `wanted` i and j, the value with coordinate i alone set to `options[i, j]`. Elsewhere −∞."""

    def advance(state: tuple[Array, Array]) -> tuple[Array, Array]:
        waiting, values = state
        i, j = jnp.unravel_index(jnp.argmax(waiting), waiting.shape)
        value = merit.value(u.at[i].set(options[i, j]))
        value = jnp.where(waiting[i, j] & jnp.isfinite(value), value, values[i, j])
        return waiting.at[i, j].set(False), values.at[i, j].set(value)

    blank = jnp.full(options.shape, -np.inf, float)
    return lax.while_loop(lambda state: batching.any_in_batch(jnp.any(state[0])), advance, (wanted, blank))[1]


def revived(merit: MeritFunction, u: Array, local: Expansion, curvatures: Array, free: Array) -> Array:
    """`u` with new values for the parameters that have lost all effect, as an emptied mixture component's have.

    Whatever switched them off, such as a weight of 0, goes back to its start. Then each takes about the value of
    whichever other parameter suits it best. `curvatures` is the diagonal of the Hessian, and `free` is off the bounds.
    """
    task, start = merit.task, jnp.asarray(merit.task.start)
    flat = curvatures * (u**2 + (u - start) ** 2 + 1) < limits.IDLE * local.magnitude
    emptied = jnp.abs(u - task.chart.nearest_bound(u)) < limits.EMPTIED * jnp.abs(u - start)
    spent = task.movable & (flat | emptied | ~free)
    donors = task.movable & ~spent
    spent &= jnp.any(flat & free) & (jnp.sum(spent) * jnp.sum(donors) <= limits.MAX_REVIVAL_VALUES)
    restarted = _values_with(merit, u, start[:, None], spent[:, None])[:, 0]
    switch = spent & (jnp.abs(restarted - local.value) > limits.SAME_VALUE * local.magnitude)
    idle = spent & ~switch

    offsets = limits.COPY_OFFSET * jnp.sqrt(task.objective.count / curvatures)[None, :]
    offsets = jnp.where(start[:, None] < u[None, :], -offsets, offsets)
    inside = jax.vmap(task.chart.inside, 1, 1)
    options = jnp.where(inside(u[None, :] + offsets), u[None, :] + offsets, u[None, :] - offsets)
    usable = idle[:, None] & donors[None, :] & inside(options)

    def choose(_: int, point: Array) -> Array:
        # All choose at once, so that their order does not matter.
        values = _values_with(merit, point, options, usable)
        best = jnp.take_along_axis(options, jnp.argmax(values, 1)[:, None], 1)[:, 0]
        return jnp.where(jnp.max(values, 1) > -np.inf, best, point)

    return jnp.where(jnp.any(usable), lax.fori_loop(0, _ROUNDS, choose, jnp.where(switch, start, u)), u)


def out_of_noise(merit: MeritFunction, u: Array, local: Expansion, active: Array) -> Array:
    """`u`, backed away from bounds beside which the function is only rounding error.

    So it is where a law tends to a simpler one as terms grow and cancel, like the beta-binomial as its correlation goes
    to 0. Each such coordinate is put as near to its bound as the function, which has levelled off, can be computed.
    """
    chart = merit.task.chart
    bound = jnp.where(chart.bounded, chart.nearest_bound(u), 0.0)
    way = merit.task.start - bound
    near = active & chart.bounded & merit.task.movable & (jnp.abs(u - bound) < limits.BOUND_SHARE * jnp.abs(way))

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        waiting, level, before, levelled, point = state
        i, gap = jnp.argmax(waiting), way * 0.1**level
        # Level 0 is the bound itself. A function that can be computed there needs no more.
        places = bound[i] + jnp.where(level == 0, 0.0, gap[i]) * (1 + limits.NOISE_STEP * np.arange(4))
        values = lax.map(lambda place: merit.value(u.at[i].set(place)), places)
        sound = (level == 0) & (jnp.abs(values[0] - local.value) <= limits.SAME_VALUE * local.magnitude)
        size = jnp.maximum(local.magnitude, jnp.abs(values[0]))
        noisy = (level > 0) & ~(jnp.abs(jnp.diff(values, 3)[0]) <= limits.SAME_VALUE * size)
        point = point.at[i].set(jnp.where(waiting[i] & noisy & levelled, bound[i] + 10 * gap[i], point[i]))
        done = sound | noisy | (jnp.abs(gap[i]) < jnp.abs(u - bound)[i]) | (level == limits.NOISE_LEVELS)
        levelled = (level > 1) & (jnp.abs(values[0] - before) <= limits.LEVELLED * size)
        return waiting.at[i].set(waiting[i] & ~done), jnp.where(done, 0, level + 1), values[0], levelled, point

    first: tuple[Array, ...] = near, jnp.array(0), jnp.zeros(()), jnp.array(False), u
    return lax.while_loop(lambda state: batching.any_in_batch(jnp.any(state[0])), advance, first)[-1]
