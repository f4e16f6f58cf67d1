"""A trust-region climb inside a box, indifferent to units, that leaves saddles and rejects non-finite trials.

Scaling follows Moré (1978), *The Levenberg–Marquardt algorithm*. Bounds follow Coleman and Li (1996), *An
interior trust region approach*: a coordinate that is pushed towards one gains the curvature |g|/distance.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._compiling import batching
from .._numerics.linalg import diagonal
from . import thresholds as limits
from .merit import Expansion, MeritFunction


class Frame(NamedTuple):
    """Directions to move in: the columns of `basis`, less their components that are not `free`.

    `scale` is the square root of each coordinate's own curvature, and `whitened` says that the curvature
    along the basis is already near the identity.
    """

    basis: Array
    inverse: Array
    free: Array
    scale: Array
    whitened: Array

    @property
    def directions(self) -> Array:
        return jnp.where(self.free[:, None], self.basis, 0.0)

    def completed(self, curvature: Array, stiffness: float = 1.0) -> Array:
        """`curvature` with the held coordinates given some, so that it is singular only if the problem is."""
        held = jnp.where(self.free, 0.0, self.scale)[:, None] * self.basis
        return curvature + stiffness * held.T @ held


def plain_frame(free: Array) -> Frame:
    identity = jnp.eye(len(free))
    return Frame(identity, identity, free, jnp.ones(len(free)), jnp.array(False))


class Climb(NamedTuple):
    """Where a climb ended. `drift` is its last move with a real gain, `steepest` the largest scales met,
    and `roamed` how far each coordinate has been from its start."""

    u: Array
    local: Expansion
    drift: Array
    steepest: Array
    roamed: Array


def distance_to_bound(merit: MeritFunction, u: Array, gradient: Array) -> Array:
    chart = merit.task.chart
    return jnp.where(gradient < 0, u - chart.lower, chart.upper - u)


def _solve_subproblem(curvature: Array, gradient: Array, radius: Array, noise: Array) -> Array:
    """The step within `radius` that maximises the quadratic model."""
    eigenvalues, vectors = jnp.linalg.eigh(curvature)
    slopes = gradient @ vectors
    top = jnp.maximum(jnp.max(jnp.abs(eigenvalues)), 1e-200)
    # Along a ridge both are rounding errors, and their ratio would be a step of any length.
    flat = jnp.abs(eigenvalues) < limits.FLAT_EIGENVALUE * top
    slopes = jnp.where(flat & (jnp.abs(slopes) < noise), 0.0, slopes)
    saddle = (eigenvalues[0] < 0) & ~flat[0]
    shifted = jnp.maximum(eigenvalues - jnp.where(saddle, eigenvalues[0], 0.0), limits.LEAST_EIGENVALUE * top)

    def tighten(_: int, damping: Array) -> Array:
        step = slopes / (shifted + damping)
        length = jnp.linalg.norm(step)
        change = (length / radius - 1) / jnp.sum((step / length) ** 2 / (shifted + damping))
        return jnp.where(length > radius, damping + change, damping)

    damping = lax.fori_loop(0, 12, tighten, jnp.maximum(jnp.max(jnp.abs(slopes) / radius - shifted), 0.0))
    step = slopes / (shifted + damping)
    spare = jnp.sqrt(jnp.maximum(radius**2 - step[1:] @ step[1:], 0.0))
    step = step.at[0].set(jnp.where(saddle & (damping == 0), jnp.where(slopes[0] < 0, -spare, spare), step[0]))
    return vectors @ step


class _State(NamedTuple):
    best: Climb
    trial: Array
    expected: Array
    length: Array
    radius: Array
    trials: Array
    running: Array


def climb(merit: MeritFunction, start: Array, frame: Frame, caution: Array, active: Array) -> Climb:
    """Climbs from `start`. The first step gains at most about `caution`² of the function's magnitude."""
    chart, objective, directions = merit.task.chart, merit.task.objective, frame.directions

    def advance(state: _State) -> _State:
        old, first = state.best, state.trials == 0
        new = merit.examine(state.trial, directions, gauss_newton=True, near_top=frame.whitened)
        finite = jnp.isfinite(new.value + jnp.sum(new.gradient) + jnp.sum(new.curvature))
        gain, magnitude = new.value - old.local.value, old.local.magnitude

        def steepness(local: Expansion, u: Array) -> Array:
            slopes = jnp.abs(local.gradient @ directions) / old.steepest
            # Against a bound the gradient stays, and what is left to gain is limited by the distance.
            limit = jnp.sqrt(jnp.abs(local.gradient) * distance_to_bound(merit, u, local.gradient))
            return jnp.linalg.norm(jnp.where(~frame.whitened & (limit < slopes), limit, slopes))

        # Near the top the value's rounding error exceeds the gain, and the gradient has to judge.
        fall = steepness(new, state.trial) / steepness(old.local, old.u)
        lost = state.expected < limits.LOST_GAIN * magnitude
        per_row = magnitude / objective.count
        unit = jnp.minimum(per_row, 1.0) if objective.program.is_likelihood else per_row
        close = state.expected < limits.SMALL_GAIN * unit
        by_gradient = lost & (fall < 1) & (gain > -limits.SAME_VALUE * magnitude)
        by_gradient |= close & (fall < limits.GRADIENT_FALL) & (gain > -limits.SMALL_GAIN * per_row)
        ratio = jnp.where(by_gradient, 1.0, jnp.where(lost, 0.0, gain / state.expected))
        accepted = state.running & finite & (first | (ratio > limits.ACCEPT_RATIO))

        diagonals, slope = jnp.abs(diagonal(new.curvature))[None, :], new.gradient @ directions
        # Scales that a maximand without curvature of its own in some direction still has.
        across = jnp.max(jnp.where(diagonals > 0, new.curvature * (new.curvature / diagonals), 0.0), 1)
        own = jnp.sqrt(jnp.maximum(jnp.maximum(diagonals[0], across), slope**2 / (4 * new.magnitude + 1e-300)))
        # Scales met where the function was vastly larger, as after a start that overflows exp, are forgotten.
        fade = jnp.sqrt(jnp.clip(new.magnitude / magnitude, limits.FASTEST_FADE, 1.0))
        fade = jnp.where(accepted & (new.magnitude > 0) & ~first & ~frame.whitened, fade, 1.0)
        steepest = jnp.where(first, jnp.where(frame.whitened, 1.0, own), jnp.maximum(fade * old.steepest, own))
        unknown = 1e-3 * jnp.sqrt(new.magnitude + 1e-200) / jnp.where(start == 0, 1.0, jnp.abs(start))
        steepest = jnp.where(steepest > 0, steepest, unknown)
        drift = jnp.where(~first & (gain > limits.LOST_GAIN * magnitude), state.trial - old.u, old.drift)
        roamed = jnp.maximum(old.roamed, jnp.abs(state.trial - start))
        best = batching.choose(accepted, Climb(state.trial, new, drift, steepest, roamed), old)

        grown = jnp.where(ratio > limits.GROW_RATIO, jnp.maximum(state.radius, 2.5 * state.length), state.radius)
        radius = jnp.where(accepted & (ratio > limits.KEEP_RATIO), grown, jnp.where(accepted, 0.5, 0.25) * state.length)
        radius = jnp.where(first, caution * jnp.sqrt(new.magnitude) + 1e-150, fade * radius)

        u, local = best.u, best.local
        curvature, slope = frame.completed(local.curvature), local.gradient @ directions
        scale = best.steepest
        if chart.bounded.any():
            push = jnp.abs(local.gradient) / jnp.maximum(distance_to_bound(merit, u, local.gradient), 1e-100)
            barrier = directions.T @ (push[:, None] * directions)
            curvature, scale = curvature + barrier, jnp.sqrt(scale**2 + diagonal(barrier))
        scale = jnp.where(frame.whitened | frame.free, scale, 1.0)
        noise = limits.FLAT_SLOPE * jnp.sqrt(local.magnitude)
        step = _solve_subproblem(curvature / scale[:, None] / scale[None, :], slope / scale, radius, noise)
        trial = u + directions @ (step / scale)
        if chart.bounded.any():
            lowest = jnp.where(np.isfinite(chart.lower), chart.lower + limits.BOUND_MARGIN * (u - chart.lower), -np.inf)
            highest = jnp.where(np.isfinite(chart.upper), chart.upper - limits.BOUND_MARGIN * (chart.upper - u), np.inf)
            trial = jnp.clip(trial, lowest, highest)
        taken = frame.inverse @ (trial - u)
        expected = slope @ taken - 0.5 * taken @ local.curvature @ taken

        still = jnp.all(trial == u) | (jnp.abs(expected) <= limits.NO_GAIN * local.magnitude) | ~jnp.isfinite(expected)
        stalled = ~accepted & (first | (lost & (state.expected > 0)))
        running = state.running & ~still & ~stalled
        return _State(best, trial, expected, jnp.linalg.norm(step), radius, state.trials + 1, running)

    zeros, zero = jnp.zeros_like(start), jnp.zeros(())
    blank = Climb(start, Expansion(zero - np.inf, zero, zeros, jnp.outer(zeros, zeros)), zeros, zeros + 1, zeros)
    return lax.while_loop(
        lambda state: (state.trials < limits.MAX_TRIALS) & batching.any_in_batch(state.running),
        advance,
        _State(blank, start, zero + 1, zero, zero, jnp.array(0), active),
    ).best
