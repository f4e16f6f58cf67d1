"""The fallback solver. It runs a trust-region search, rescales so that the Hessian is near the identity, and runs it
again. If that ends at no well-conditioned maximum, it restarts from another point.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._compiling import batching
from .._numerics.linalg import diagonal, irregular
from . import thresholds as limits
from .goals import ROOT
from .merit import Expansion, MeritFunction
from .restarts import jolted, out_of_noise, revived
from .trust_region import Climb, Frame, climb, distance_to_bound, plain_frame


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
    scale = jnp.where(own > limits.VANISHED_SCALE * end.steepest, own, end.steepest)
    scaled = end.local.curvature / scale[:, None] / scale[None, :]
    eigenvalues, vectors = jnp.linalg.eigh(jnp.where(free[:, None] & free[None, :], scaled, np.eye(len(free))))
    root = jnp.sqrt(jnp.maximum(jnp.abs(eigenvalues), limits.LEAST_EIGENVALUE))
    basis, inverse = vectors / scale[:, None] / root[None, :], root[:, None] * vectors.T * scale[None, :]
    return Frame(basis, inverse, free, scale, jnp.array(True))


def _reached_bounds(merit: MeritFunction, end: Climb) -> Array:
    chart, u, local = merit.task.chart, end.u, end.local
    if not chart.bounded.any():
        return jnp.zeros(len(u), bool)
    gap = jnp.abs(u - chart.nearest_bound(u))
    change = jnp.abs(local.gradient) * gap + jnp.abs(diagonal(local.curvature)) * gap**2
    pushed = distance_to_bound(merit, u, local.gradient) <= gap
    curved = diagonal(local.curvature) * limits.REAL_DROP * local.magnitude >= local.gradient**2
    # A parameter with no effect is not on a bound merely because reaching one would cost nothing.
    near = gap <= limits.BOUND_SHARE * jnp.maximum(end.roamed, jnp.abs(merit.task.start - chart.nearest_bound(u)))
    near |= gap * jnp.maximum(end.steepest / jnp.sqrt(local.magnitude), 1.0) <= limits.BOUND_SCALE
    return merit.task.movable & (change <= limits.BOUND_GAIN * local.magnitude) & (pushed | curved) & near


def pulled_off_bound(merit: MeritFunction, result: SearchResult) -> Array:
    """Whether a coordinate that is held on its bound would gain by leaving it."""
    chart, local = merit.task.chart, result.local
    inwards = jnp.where(chart.nearest_bound(result.u) == chart.lower, local.gradient, -local.gradient)
    held = merit.task.movable & ~result.frame.free
    return jnp.any(held & (inwards / result.frame.scale > limits.PULL * jnp.sqrt(local.magnitude)))


class _State(NamedTuple):
    best: SearchResult
    last: SearchResult
    # Where the last climb ended, backed out of any rounding error beside a bound, and the coordinates that this moved.
    backed: Array
    pinned: Array
    climbs: Array
    running: Array


def search(merit: MeritFunction, fallback: Array, active: Array) -> SearchResult:
    """Searches from the task's start. `fallback` is where the fast solver ended."""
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
        moved = jolted(merit, origin, direction, floor)
        ahead = merit.value(fallback) > best.local.value + limits.SAME_VALUE * best.local.magnitude
        curvatures = jnp.abs(diagonal(best.frame.inverse.T @ best.local.curvature @ best.frame.inverse))
        renewed = revived(merit, best.u, best.local, curvatures, best.frame.free & state.running & (attempt == 1))
        second_try = jnp.where(jnp.any(renewed != best.u), renewed, jnp.where(ahead, fallback, moved))
        return jnp.where(attempt == 1, second_try, moved)

    def advance(state: _State) -> _State:
        second, last = state.climbs % 2 == 1, state.last
        start = lax.cond((state.climbs == 0) | second, lambda _: last.u, next_start, state)
        retreating, movable = jnp.any(state.pinned), task.movable & ~state.pinned
        start = jnp.where(retreating & ~second, state.backed, start)
        frame = batching.choose(second, last.frame, plain_frame(movable))
        caution = jnp.where(state.climbs < 2 * (limits.ATTEMPTS - 1), 1.0, limits.LAST_CAUTION)
        end = climb(merit, start, frame, caution, state.running)

        whitened = _whitened(end, movable & ~_reached_bounds(merit, end))
        moved_on = jnp.any(end.drift != 0)
        drift = jnp.where(second & ~moved_on, last.drift, end.drift)
        steepest = jnp.where(second, last.steepest, end.steepest)
        result = SearchResult(end.u, end.local, batching.choose(second, frame, whitened), drift, steepest)

        margin = limits.SAME_VALUE * end.local.magnitude
        backed = end.u
        if task.chart.bounded.any():
            backed = out_of_noise(merit, end.u, end.local, state.running & second & ~retreating)
        noisy = backed != end.u
        improved = (state.climbs == 1) | retreating | (end.local.value > state.best.local.value + margin)
        improved &= (state.climbs == 1) | ~jnp.any(noisy)
        best = batching.choose(state.running & second & improved, result, state.best)
        eigenvalues = jnp.linalg.eigvalsh(frame.completed(end.local.curvature))
        slope = end.local.gradient @ frame.directions
        stretch = jnp.max(jnp.abs(frame.directions) * frame.scale[:, None])
        clear = (
            (eigenvalues[0] > 1 / limits.CLEAR_CURVATURE)
            & (eigenvalues[-1] < limits.CLEAR_CURVATURE)
            & (stretch < limits.CLEAR_STRETCH)
            & (slope @ slope <= limits.CLEAR_SLOPE * end.local.magnitude)
        )
        clear &= ~pulled_off_bound(merit, result) & ~jnp.any(noisy)
        if task.goal == ROOT:
            clear &= -end.local.value < limits.CLEAR_ROOT
        pinned = jnp.where(second, noisy, state.pinned)
        return _State(best, result, backed, pinned, state.climbs + 1, state.running & ~(second & clear & improved))

    zeros, zero = jnp.zeros(size), jnp.zeros(())
    local = Expansion(zero - np.inf, zero, zeros, jnp.eye(size))
    blank = SearchResult(task.start, local, plain_frame(task.movable), zeros, zeros + 1)
    return lax.while_loop(
        lambda state: (state.climbs < 2 * limits.ATTEMPTS) & batching.any_in_batch(state.running),
        advance,
        _State(blank, blank, task.start, jnp.zeros(size, bool), jnp.array(0), active),
    ).best
