"""A coordinate in which a density's mass is near 0 and of unit scale, and power laws decay exponentially."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._compiling import batching
from .._compiling.precision import EPS

_DECADES = 100
_GRID = np.arange(-8.0, 9.0)
_MAX_ZOOMS = 48


class Axis(NamedTuple):
    """x − `centre` is ±`scale`·(e^|t| − 1), bent so that a finite end is approached as e^−|t|."""

    lower: Array
    upper: Array
    centre: Array
    scale: Array

    def point(self, t: Any) -> tuple[Array, Array]:
        """x at t, and dx/dt."""
        end, sign = jnp.where(t > 0, self.upper, self.lower), jnp.where(t > 0, 1.0, -1.0)
        room = jnp.abs(end - self.centre)
        reach = jnp.minimum(self.scale * jnp.expm1(jnp.abs(t)), 1e305)
        shrink = 1 / (1 + reach / room)
        x = jnp.where(reach > room, end - sign * room * shrink, self.centre + sign * reach * shrink)
        return x, (reach + self.scale) * shrink * shrink

    def position(self, x: Any) -> Array:
        """t at x: infinite at and beyond the ends, and 0 for NaN."""
        end, sign = jnp.where(x > self.centre, self.upper, self.lower), jnp.where(x > self.centre, 1.0, -1.0)
        stretch = jnp.where(jnp.isinf(end), 1.0, jnp.abs(end - self.centre) / jnp.maximum(sign * (end - x), 0.0))
        t = sign * jnp.log1p(jnp.abs(x - self.centre) * stretch / self.scale)
        return jnp.where(jnp.isnan(t), 0.0, t)

    def horizon(self) -> tuple[Array, Array]:
        """The least and greatest t at which floats still resolve x well, and there the distances from the
        ends, or for an infinite end from the centre."""
        ends = jnp.stack([self.lower, self.upper])
        room, size = jnp.abs(ends - self.centre), jnp.abs(ends)
        gap = jnp.maximum(jnp.clip(1e-5 * room, 2**8 * EPS * size, 2**18 * EPS * size), 10.0**-_DECADES * room)
        gap = jnp.where(jnp.isinf(ends), 10.0**_DECADES * self.scale, gap)
        reach = jnp.where(jnp.isinf(ends), gap, room * (room / gap - 1))
        return np.array([-1.0, 1.0]) * jnp.log1p(reach / self.scale), gap


class _Zoom(NamedTuple):
    best: Array
    spacing: Array
    width: Array
    done: Array
    zooms: Array


def locate(logf: Callable[[Array], Array], lower: Array, upper: Array, hints: Array) -> Axis:
    """The axis through a mode of `logf`, found by zooming in on the best point of a grid and the `hints`."""
    end = jnp.where(jnp.isfinite(lower), lower, jnp.where(jnp.isfinite(upper), upper, 0.0))
    step = jnp.where(jnp.isfinite(upper - lower), (upper - lower) / 2, jnp.maximum(1.0, 1e-3 * jnp.abs(end)))
    inwards = jnp.where(jnp.isfinite(lower), 1.0, jnp.where(jnp.isfinite(upper), -1.0, 0.0))
    rough = Axis(lower, upper, end + inwards * step, step)
    hinted = jnp.clip(rough.position(hints), -650.0, 650.0)

    def zoom(state: _Zoom) -> _Zoom:
        t = jnp.concatenate([state.best + state.spacing * _GRID, hinted])
        x, slope = rough.point(t)
        heights = jax.vmap(logf)(x) + jnp.log(slope)
        heights = jnp.where((x > lower) & (x < upper) & jnp.isfinite(heights), heights, -np.inf)
        grid, top = heights[: len(_GRID)], jnp.max(heights)
        best = jnp.where(top > grid[len(_GRID) // 2], t[jnp.argmax(heights)], state.best)
        inside = jnp.abs(best - state.best) < 7.5 * state.spacing
        done = inside & (jnp.sum(grid > top - 5) >= 3)
        width = state.spacing * jnp.maximum(jnp.sum(grid > top - 2), 2) / 4
        moved = _Zoom(best, jnp.where(inside, state.spacing / 7, state.spacing), width, done, state.zooms)
        return batching.choose(state.done, state, moved)._replace(zooms=state.zooms + 1)

    start = _Zoom(jnp.zeros(()), jnp.full((), 4.0, float), jnp.ones(()), jnp.array(False), jnp.array(0))
    found = lax.while_loop(lambda state: (state.zooms < _MAX_ZOOMS) & batching.any_in_batch(~state.done), zoom, start)
    centre, slope = rough.point(found.best)
    return Axis(lower, upper, centre, slope * jnp.where(found.done, jnp.minimum(found.width, 1.0), 1.0))
