"""The long program: climbs, whitens and climbs again, and where that finds no clear summit, tries once more."""

import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._compiling import batching
from .._numerics.linalg import diagonal, irregular
from .merit import Expansion, MeritFunction
from .trust_region import Climb, Frame, climb, distance_to_bound, plain_frame

_ATTEMPTS = 3


class SearchResult(NamedTuple):
    """The end of a search, with a frame that whitens the curvature there as far as it can be."""

    u: Array
    local: Expansion
    frame: Frame
    drift: Array
    steepest: Array


def _whitened(end: Climb, free: Array) -> Frame:
    """The frame for a second climb, from a first one along the plain coordinates."""
    own = jnp.sqrt(jnp.abs(diagonal(end.local.curvature)))
    scale = jnp.where(own > 1e-9 * end.steepest, own, end.steepest)
    scaled = end.local.curvature / scale[:, None] / scale[None, :]
    eigenvalues, vectors = jnp.linalg.eigh(jnp.where(free[:, None] & free[None, :], scaled, np.eye(len(free))))
    root = jnp.sqrt(jnp.maximum(jnp.abs(eigenvalues), 1e-15))
    basis, inverse = vectors / scale[:, None] / root[None, :], root[:, None] * vectors.T * scale[None, :]
    return Frame(basis, inverse, free, scale, jnp.array(True))


def _reached_bounds(merit: MeritFunction, end: Climb) -> Array:
    chart, u, local = merit.task.chart, end.u, end.local
    if not chart.bounded.any():
        return jnp.zeros(len(u), bool)
    gap = jnp.abs(u - chart.nearest_bound(u))
    change = jnp.abs(local.gradient) * gap + jnp.abs(diagonal(local.curvature)) * gap**2
    pushed = distance_to_bound(merit, u, local.gradient) <= gap
    curved = diagonal(local.curvature) * 1e-12 * local.magnitude >= local.gradient**2
    # A parameter with no effect is not on a bound merely because reaching one would cost nothing.
    near = gap <= 1e-4 * jnp.maximum(end.roamed, jnp.abs(merit.task.start - chart.nearest_bound(u)))
    near |= gap * jnp.maximum(end.steepest / jnp.sqrt(local.magnitude), 1.0) <= 1e-10
    return merit.task.movable & (change <= 1e-10 * local.magnitude) & (pushed | curved) & near


def pulled_off_bound(merit: MeritFunction, result: SearchResult) -> Array:
    """Whether a coordinate that is held on its bound would gain by leaving it."""
    chart, local = merit.task.chart, result.local
    inwards = jnp.where(chart.nearest_bound(result.u) == chart.lower, local.gradient, -local.gradient)
    held = merit.task.movable & ~result.frame.free
    return jnp.any(held & (inwards / result.frame.scale > 1e-4 * jnp.sqrt(local.magnitude)))


def _jolted(merit: MeritFunction, u: Array, direction: Array, floor: Array) -> Array:
    """The farthest of some moves along ±`direction` that keeps the value above `floor`, or else `u`."""
    chart = merit.task.chart
    direction = jnp.where(merit.task.movable, direction, 0.0)
    direction = direction / jnp.max(jnp.abs(direction) / jnp.maximum(jnp.abs(u), 1e-3 + (jnp.abs(u) < 1e-8)))
    moves = np.outer(0.3 * 0.2 ** np.arange(6), [1, -1]).reshape(-1, 1) * direction[None, :]
    points = jnp.where(jax.vmap(chart.inside)(u[None, :] + moves), u[None, :] + moves, u[None, :] - moves)
    usable = (lax.map(merit.value, points) > floor) & jnp.all(jax.vmap(chart.inside)(points), 1)
    return jnp.where(jnp.any(usable), points[jnp.argmax(usable)], u)


def _revived(merit: MeritFunction, best: SearchResult) -> Array:
    """The summit with parameters that have lost all effect, as an emptied mixture component's have, moved
    beside their namesakes that have not, and with those on a bound put back where they started."""
    task = merit.task
    names = task.objective.program.layout.names
    stems = [re.sub(r"\d+", "", names[task.chart.natural_positions(c)[0]]) for c in range(task.chart.size)]
    family = np.unique(stems, return_inverse=True)[1]
    own = jnp.abs(diagonal(best.frame.inverse.T @ best.local.curvature @ best.frame.inverse))
    idle = best.frame.free & (own * (best.u**2 + (best.u - task.start) ** 2 + 1) < 1e-12 * best.local.magnitude)
    donors = (family[:, None] == family[None, :]) & (best.frame.free & ~idle)[None, :]
    donor = jnp.argmax(donors, 1)
    # An exact copy would be a saddle, so it is set off by part of what one row can tell apart.
    copied = best.u[donor] + 0.5 * irregular(len(donor)) * jnp.sqrt(task.objective.count / own[donor])
    usable = idle & jnp.any(donors, 1) & task.chart.inside(copied)
    emptied = ~best.frame.free | (
        jnp.abs(best.u - task.chart.nearest_bound(best.u)) < 1e-6 * jnp.abs(best.u - task.start)
    )
    return jnp.where(usable, copied, jnp.where(emptied & jnp.any(usable), task.start, best.u))


class _State(NamedTuple):
    best: SearchResult
    last: SearchResult
    climbs: Array
    running: Array


def search(merit: MeritFunction, fallback: Array, active: Array) -> SearchResult:
    """Searches from the task's start. `fallback` is where the short program ended."""
    task, size = merit.task, merit.task.chart.size

    def next_start(state: _State) -> Array:
        best, attempt = state.best, state.climbs // 2
        curvature = jnp.nan_to_num(best.frame.completed(best.local.curvature))
        eigenvalues, vectors = jnp.linalg.eigh(curvature)
        # Directions that whitening had to stretch most are those in which a saddle can be flat.
        flattest = best.frame.basis @ (vectors @ (irregular(size) / jnp.sqrt(jnp.maximum(eigenvalues, 1e-6))))
        lost = ~jnp.isfinite(best.local.value)
        direction = jnp.where(
            lost | (attempt == 2), irregular(size) * jnp.where(task.start == 0, 1, task.start), flattest
        )
        origin = jnp.where(attempt == 2, task.start, best.u)
        floor = jnp.where(attempt == 2, -np.inf, best.local.value - best.local.magnitude / task.objective.count)
        jolted = _jolted(merit, origin, direction, floor)
        ahead = merit.value(fallback) > best.local.value + 1e-9 * best.local.magnitude
        revived = _revived(merit, best)
        second_try = jnp.where(jnp.any(revived != best.u), revived, jnp.where(ahead, fallback, jolted))
        return jnp.where(attempt == 1, second_try, jolted)

    def advance(state: _State) -> _State:
        second, last = state.climbs % 2 == 1, state.last
        start = lax.cond((state.climbs == 0) | second, lambda _: last.u, next_start, state)
        frame = batching.choose(second, last.frame, plain_frame(task.movable))
        caution = jnp.where(state.climbs < 4, 1.0, 1e-2)
        end = climb(merit, start, frame, caution, state.running)

        whitened = _whitened(end, task.movable & ~_reached_bounds(merit, end))
        moved_on = jnp.any(end.drift != 0)
        drift = jnp.where(second & ~moved_on, last.drift, end.drift)
        steepest = jnp.where(second, last.steepest, end.steepest)
        result = SearchResult(end.u, end.local, batching.choose(second, frame, whitened), drift, steepest)

        margin = 1e-9 * end.local.magnitude
        improved = (state.climbs == 1) | (end.local.value > state.best.local.value + margin)
        best = batching.choose(state.running & second & improved, result, state.best)
        eigenvalues = jnp.linalg.eigvalsh(frame.completed(end.local.curvature))
        slope = end.local.gradient @ frame.directions
        stretch = jnp.max(jnp.abs(frame.directions) * frame.scale[:, None])
        clear = (
            (eigenvalues[0] > 0.5)
            & (eigenvalues[-1] < 2)
            & (stretch < 1e5)
            & (slope @ slope <= 1e-16 * end.local.magnitude)
        )
        clear &= ~pulled_off_bound(merit, result)
        if task.objective.program.form == "equations":
            clear &= -end.local.value < 1e-12
        return _State(best, result, state.climbs + 1, state.running & ~(second & clear & improved))

    zeros, zero = jnp.zeros(size), jnp.zeros(())
    local = Expansion(zero - np.inf, zero, zeros, jnp.eye(size))
    blank = SearchResult(task.start, local, plain_frame(task.movable), zeros, zeros + 1)
    return lax.while_loop(
        lambda state: (state.climbs < 2 * _ATTEMPTS) & batching.any_in_batch(state.running),
        advance,
        _State(blank, blank, jnp.array(0), active),
    ).best
