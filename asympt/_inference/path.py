"""Restricted fits along a line of values of g(θ), each started from one before it."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._checks.audit import audited
from .._compiling import batching
from .._numerics.linalg import diagonal, positive_inverse, unit_diagonal
from .._solving.goals import MOMENTS, ROOT
from .._solving.merit import MeritFunction
from .._solving.solution import REFIT_TOLERANCE, Task
from .._solving.solve import solve
from .._solving.status import Status, estimate_is_valid, first_status
from .elimination import meet, shortest_moves, solve_eliminated, stay_inside
from .fitted import Fitted, working_metric
from .restriction import Restriction
from .result import FIRST_FAULT, Fault

MAX_SOLVER_FAILURES = 10


class Stop(NamedTuple):
    """The restricted fit at position `t` of a path. `status` is the solver's, or a `Fault` if it could not start.

    `velocity` predicts how the point `u` moves with t, and `push` is a move that changes g alone as t does.
    """

    t: Array
    u: Array
    value: Array
    status: Array
    at_bound: Array
    velocity: Array
    push: Array

    @property
    def started(self) -> Array:
        return self.status < FIRST_FAULT


def _equations_as_moments(fitted: Fitted, restriction: Restriction) -> Task:
    """The task that solves as many combinations of the equations as the restriction leaves parameters.

    If the equations are a gradient these are its components along the null, so that the restricted maximum
    is found. Otherwise no equation belongs to any one parameter, and they are the efficient combinations.
    """
    task, solution = fitted.task, fitted.solution
    inverse, variance = solution.inverse_bread, solution.sandwich
    guide = variance
    if task.chart.is_identity:
        scaled, _ = unit_diagonal(inverse)
        guide = jnp.where(jnp.all(jnp.abs(scaled - scaled.T) < 1e-7), inverse * jnp.sign(jnp.trace(scaled)), variance)
    slopes, se = restriction.jacobian(solution.theta), jnp.sqrt(diagonal(variance))
    along = jnp.eye(len(se)) - shortest_moves(slopes, guide) @ slopes
    whitener = jnp.where(se > 0, 1 / se, 0.0)[:, None] * (along @ inverse)
    program = dataclasses.replace(task.objective.program, goal=MOMENTS)
    return task._replace(objective=dataclasses.replace(task.objective, program=program), whitener=whitener)


def independent(slopes: Array, metric: Array | None = None) -> Array:
    """Whether restrictions with these slopes are independent. Without a `metric` they are per standard error."""
    gram = (slopes if metric is None else slopes * diagonal(metric)[None, :]) @ slopes.T
    inverse, definite = positive_inverse(gram)
    return definite & (jnp.max(diagonal(gram) * diagonal(inverse)) < 1e13)


class Path(NamedTuple):
    """At position t the restriction is g(θ) = (1 − t)·`centre` + t·`end`, where `centre` is g at the estimate."""

    task: Task
    restriction: Restriction
    metric: Array
    centre: Array
    end: Array
    value: Array
    # The estimate's status, or a fault of the restriction.
    status: Array

    def target(self, t: Array) -> Array:
        return (1 - t) * self.centre + t * self.end

    def limit(self) -> Array:
        """The position, to rounding and not below it, at which a named parameter first reaches a bound."""
        coordinates, chart, direction = self.restriction.coordinates, self.task.chart, self.end - self.centre
        if coordinates is None or not chart.bounded.any():
            return jnp.array(np.inf, float)
        bound = jnp.where(direction > 0, jnp.asarray(chart.upper)[coordinates], jnp.asarray(chart.lower)[coordinates])
        return jnp.min(jnp.where(direction == 0, np.inf, (bound - self.centre) / direction)) * (1 + 1e-14)

    def origin(self) -> Stop:
        u = self.task.start
        moves = shortest_moves(self.restriction.box_jacobian(self.task.chart, u), self.metric)
        velocity, nowhere = moves @ (self.end - self.centre), jnp.zeros(len(u), bool)
        return Stop(jnp.zeros(()), u, self.value, jnp.int32(Status.OK), nowhere, velocity, velocity)

    def _value(self, u: Array) -> Array:
        return MeritFunction(self.task, self.task.whitener).value(u)

    def slope(self, stop: Stop) -> Array:
        """The derivative of the restricted optimum in t, by the envelope theorem."""
        return jax.jvp(self._value, (stop.u,), (stop.push,))[1]

    def _start(self, last: Stop, t: Array) -> tuple[Array, Array]:
        """The better of the predicted point and the last one, each moved onto the restriction, and its value."""
        chart, coordinates, target = self.task.chart, self.restriction.coordinates, self.target(t)

        def restrict(u: Array) -> Array:
            if coordinates is None:
                return meet(self.restriction, target, chart, u, self.metric)
            return jnp.clip(u.at[coordinates].set(target), chart.lower, chart.upper)

        predicted = stay_inside(chart, last.u, last.u + (t - last.t) * last.velocity)
        starts = jax.vmap(restrict)(jnp.stack([predicted, last.u]))
        values = jax.vmap(self._value)(starts)
        stay = (values[1] > values[0]) | jnp.isnan(values[0])
        return jnp.where(stay, starts[1], starts[0]), jnp.where(stay, values[1], values[0])

    def visit(self, last: Stop, t: Array) -> Stop:
        task, restriction, target = self.task, self.restriction, self.target(t)
        coordinates, direction = restriction.coordinates, self.end - self.centre
        start, first = self._start(last, t)
        # Looking first keeps a step out of the function's domain from calling for the fallback solver.
        usable = jnp.isfinite(first) & (self.status == Status.OK.value)
        trial = task._replace(start=jnp.where(usable, start, np.nan))
        if coordinates is None:
            solution, moves = solve_eliminated(trial, restriction, target, self.metric)
            push = moves @ direction
        else:
            solution = solve(trial._replace(free=task.movable.at[coordinates].set(False)))
            push = jnp.zeros_like(start).at[coordinates].set(direction)
        solution = audited(task._replace(start=start), solution)
        status = first_status(
            (jnp.any(jnp.isnan(start)), Fault.INFEASIBLE), (~usable, Fault.NOT_FINITE), (True, solution.status)
        )
        velocity = jnp.where(t == last.t, last.velocity, (solution.point - last.u) / (t - last.t))
        u, value = jnp.where(usable, solution.point, start), jnp.where(usable, solution.value, first)
        return Stop(t, u, value, status, solution.at_bound, velocity, push)

    def overtaken(self, stop: Stop, dispersion: Array | float) -> Array:
        """Whether a restricted fit is better than the estimate by more than rounding and tolerances explain."""
        return stop.value - self.value > 1e-6 * dispersion + 1e-10 * jnp.abs(self.value)


def path_from(fitted: Fitted, restriction: Restriction) -> Path:
    """The path from the estimate to the restriction's target."""
    task, solution, metric = fitted.task, fitted.solution, working_metric(fitted)
    if task.goal == ROOT:
        task = _equations_as_moments(fitted, restriction)
    status = first_status(
        (~estimate_is_valid(fitted.code), fitted.code),
        (restriction.missed is not None and jnp.any(restriction.missed != 0), Fault.MISSED_SLOPE),
        (~independent(restriction.box_jacobian(task.chart, solution.point), metric), Fault.DEPENDENT),
    )
    centre, end = restriction(solution.theta), jnp.asarray(restriction.target)
    task = task._replace(start=solution.point, tolerance=REFIT_TOLERANCE)
    return Path(task, restriction, metric, centre, end, solution.value, status)


class _State(NamedTuple):
    last: Stop
    final: Stop
    step: Array
    failures: Array
    tries: Array


def restricted_fit(path: Path) -> tuple[Stop, Array]:
    """The fit at the path's end, reached in shorter steps if one does not do, and the `Status` or `Fault`.

    The value is −∞, and no fault, if the data are impossible however closely the end is approached.
    """

    def arrived(stop: Stop) -> Array:
        return estimate_is_valid(stop.status) | (stop.status == Status.NOT_IDENTIFIED.value)

    def running(state: _State) -> Array:
        hopeful = (state.tries < 60) & (state.failures < MAX_SOLVER_FAILURES) & (state.step > 1e-6)
        return ~arrived(state.final) & hopeful & (path.status == Status.OK.value)

    def advance(state: _State) -> _State:
        t = jnp.minimum(state.last.t + state.step, 1.0)
        stop = path.visit(state.last, t)
        good, taken = estimate_is_valid(stop.status), t - state.last.t
        return _State(
            batching.choose(good, stop, state.last),
            batching.choose(t == 1, stop, state.final),
            jnp.where(good, 2 * taken, taken / 3),
            state.failures + (stop.started & ~good),
            state.tries + 1,
        )

    origin = path.origin()
    unreached = origin._replace(status=jnp.int32(Status.NOT_CONVERGED))
    end = batching.iterate(running, advance, _State(origin, unreached, jnp.ones(()), jnp.array(0), jnp.array(0)))
    final, chart = end.final, path.task.chart
    impossible = (final.status == Fault.NOT_FINITE.value) & (final.value == -np.inf) & (end.failures == 0)
    regular = path.restriction.function is None or independent(
        path.restriction.box_jacobian(chart, final.u), path.metric
    )
    reason = first_status(
        (path.status != Status.OK.value, path.status),
        (path.limit() < 1, Fault.INFEASIBLE),
        (impossible, Status.OK),
        (~final.started, final.status),
        (~jnp.asarray(regular), Fault.DEPENDENT),
        (final.status == Status.NOT_IDENTIFIED.value, Fault.UNIDENTIFIED),
        (~arrived(final), Fault.NO_RESTRICTED_FIT),
    )
    return final, reason
