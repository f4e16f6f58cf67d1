"""Optax optimisers as solvers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._compiling import batching
from .._compiling.cache import ByIdentity
from .._covariance.base import Covariance
from .._jaxprs.digest import Digest, digest
from .._solving.merit import merit_at
from .._solving.newton import newton
from .._solving.solution import Solution, Task
from .._solving.solve import input_status, solve, with_implicit_derivative
from .._solving.status import Status, first_status
from .method import Method

_MAX_STEPS = 5000
# Steps without a gain of a millionth of the progress so far, after which the optimiser has done what it can.
_PATIENCE = 50
# Beyond this many parameters the thorough search, which factorises the Hessian at every trial, is left out.
_MAX_DIAGNOSED = 300


class Optimiser(ByIdentity[Any]):
    """Holds an optax optimiser as `value`. Those whose steps have the same `key` are equal, and share compiled code."""

    def __init__(self, value: Any, key: Digest | ByIdentity[object]) -> None:
        self.value, self.key = value, key

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Optimiser) and other.key == self.key


def as_optimiser(solver: Any, size: int) -> Optimiser:
    """`solver` as it is now, known by a trace of one step on `size` parameters."""
    if not (callable(getattr(solver, "init", None)) and callable(getattr(solver, "update", None))):
        raise TypeError(f"`solver` must be an optax optimiser, such as optax.lbfgs(), or None, not {solver!r}.")
    try:
        step = jax.make_jaxpr(lambda z: descend(solver, lambda z: z @ z, z, solver.init(z)))(np.zeros(size))
    except (TypeError, ValueError, IndexError):
        # It holds arrays for another number of parameters, so nothing is known about it.
        return Optimiser(solver, ByIdentity(object()))
    return Optimiser(solver, digest(step, rules=False))


def free_start(task: Task) -> Array:
    """The start in unconstrained coordinates. One on a bound, which is infinitely far there, is moved inside."""
    return jnp.nan_to_num(task.chart.to_free(jnp.asarray(task.start)), posinf=3.0, neginf=-3.0)


def descend(optimiser: Any, loss: Callable[[Array], Array], z: Array, state: Any) -> tuple[Array, Any, Array]:
    """One update: the new point and state, and the loss at the old point, or NaN if it has no gradient."""
    import optax

    value, slope = jax.value_and_grad(loss)(z)
    update = optax.with_extra_args_support(optimiser).update
    move, state = update(slope, state, z, value=value, grad=slope, value_fn=loss)
    return z + move, state, jnp.where(jnp.all(jnp.isfinite(slope)), value, np.nan)


class _State(NamedTuple):
    z: Array
    inner: Any
    best: Array
    lowest: Array
    highest: Array
    steps: Array
    idle: Array


class FirstOrder(Method):
    """Runs an optimiser on the mean loss. Newton's method then finishes from its best point, and gives the verdict."""

    optimiser: Optimiser = eqx.field(static=True)

    def _approach(self, task: Task) -> Array:
        optimiser, merit = self.optimiser.value, merit_at(task, task.start)

        def loss(z: Array) -> Array:
            return -merit.value(task.in_box(z)) / task.objective.mass

        def step(state: _State) -> _State:
            z, inner, value = descend(optimiser, loss, state.z, state.inner)
            highest = jnp.where(state.steps == 0, value, state.highest)
            gained = value < state.lowest - 1e-6 * (highest - value)
            # A line search that has stopped moving would otherwise fail again and again, at full cost.
            stuck = ~jnp.isfinite(value) | ((state.steps > 0) & jnp.all(jnp.abs(z - state.z) <= 1e-9 * jnp.abs(z)))
            idle = jnp.where(stuck, _PATIENCE, jnp.where(gained, 0, state.idle + 1))
            better = jnp.isfinite(value) & (value < state.lowest)
            best, lowest = jnp.where(better, state.z, state.best), jnp.where(better, value, state.lowest)
            moved = _State(z, inner, best, lowest, highest, state.steps, idle)
            return batching.choose(state.idle < _PATIENCE, moved, state)._replace(steps=state.steps + 1)

        def running(state: _State) -> Array:
            return batching.any_in_batch((state.idle < _PATIENCE) & (state.steps < _MAX_STEPS))

        z, infinity = free_start(task), jnp.array(np.inf, float)
        start = _State(z, optimiser.init(z), z, infinity, infinity, jnp.array(0), jnp.array(0))
        end = lax.while_loop(running, step, start)
        return jnp.where(task.chart.inside(task.start), task.in_box(end.best), task.start)

    def solve(self, task: Task, covariance: Covariance) -> Solution:
        near = self._approach(lax.stop_gradient(task))
        task = task._replace(start=jnp.where(task.movable, near, task.start))
        if task.chart.size <= _MAX_DIAGNOSED or task.objective.program.switches:
            return solve(task)
        still = lax.stop_gradient(task)
        invalid = input_status(still)
        solution, settled = newton(still, invalid == Status.OK.value)
        status = first_status(
            (invalid != Status.OK.value, invalid),
            (~jnp.isfinite(solution.value), Status.INVALID_START),
            (~settled, Status.NOT_CONVERGED),
        )
        return with_implicit_derivative(solution._replace(status=status), task)

    def describe(self) -> str:
        return "solved by an optax optimiser and finished by Newton's method"
