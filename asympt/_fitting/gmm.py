"""The generalised method of moments: a loop of weighted solves, and Hansen's test."""

import dataclasses
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._compiling import batching
from .._compiling.precision import EPS
from .._compiling.record import Record
from .._compiling.staging import is_eager, is_traced, staged
from .._covariance.base import Covariance, Variance
from .._covariance.weighting import Centred, Parts, automatic_lags, efficient_whitener, inverse_root, with_lags
from .._derivatives.sums import weigh
from .._inputs.data import as_table
from .._inputs.layout import ravel
from .._numerics.linalg import diagonal, unit_diagonal, with_identity
from .._solving.goals import ROOT
from .._solving.linearisation import linearise, to_natural
from .._solving.prepare import prepare
from .._solving.problems import Joint, Moments
from .._solving.solution import Solution, Task
from .._solving.solve import sums_at, with_implicit_derivative
from .._solving.status import Status, estimate_is_valid, first_status
from .._solving.whole_sample import WholeSample
from .inputs import FitInputs
from .method import Method, Outcome, blank_solution, solution_at

_MAX_ITERATIONS = 200
# An iterated estimate has settled when it moves by less than this many standard errors.
_SETTLED = 1e-9


class _State(NamedTuple):
    outcome: Outcome
    # The solution at which the weights of `outcome` were estimated.
    before: Solution
    lags: Array | None
    done: Array
    running: Array


class Gmm(Method):
    """`first` is the first step's whitener, or the instruments that give it. `search` solves each step.

    The weights follow the covariance that the fit reports, unless `weighting` holds another.
    """

    search: Method
    first: Array | Parts
    steps: int | str = eqx.field(static=True)
    centred: bool = eqx.field(static=True)
    weighting: Covariance | None = None

    @property
    def efficient(self) -> bool:
        return self.steps not in (1, "exact") and self.weighting is None

    def _first_whitener(self, task: Task) -> tuple[Array, Array]:
        if not isinstance(self.first, Parts):
            return jnp.asarray(self.first), jnp.all(jnp.isfinite(self.first))
        _, instruments = self.first.squares(task.objective, task.chart.natural(task.start))
        return inverse_root(weigh(instruments, task.objective.weights).T @ instruments)

    def _whitener(self, task: Task, u: Array, covariance: Covariance) -> tuple[Array, Array]:
        return efficient_whitener(task.objective, task.chart.natural(u), covariance, self.centred)

    def _iterate(self, task: Task, covariance: Covariance) -> _State:
        """All the steps, through one compiled copy of the solver."""
        first, usable = self._first_whitener(task)
        iterated = self.steps == "iterated"
        limit = self.steps if isinstance(self.steps, int) else _MAX_ITERATIONS if iterated else 2

        def step(state: _State) -> _State:
            before, opening, lags = state.outcome.solution, state.done == 0, state.lags
            whitener, regular = first, usable
            if limit > 1:
                # A bandwidth that kept moving could make the iteration cycle.
                chosen = automatic_lags(task.objective, before.theta, covariance, self.centred)
                lags = batching.choose(state.done <= 1, chosen, lags)
                later = self._whitener(task, before.point, with_lags(covariance, lags))
                whitener, regular = batching.choose(opening, (first, usable), later)
            # A start on a bound would have no room to leave it.
            start = jnp.where(before.at_bound, task.start, before.point)
            outcome = self.search.run(task._replace(start=start, whitener=whitener), covariance)
            solution = outcome.solution
            noise = _SETTLED * jnp.sqrt(jnp.abs(diagonal(solution.sandwich))) + 8 * EPS * jnp.abs(solution.theta)
            settled = iterated & ~opening & jnp.all(jnp.abs(solution.theta - before.theta) <= noise)
            last = state.done + 1 >= limit
            status = first_status(
                ((solution.status == Status.INVALID_DATA.value), solution.status),
                (~regular & (solution.status != Status.INVALID_START.value), Status.SINGULAR_MOMENTS),
                (iterated & last & ~settled & estimate_is_valid(solution.status), Status.NOT_CONVERGED),
                (True, solution.status),
            )
            outcome = outcome._replace(solution=solution._replace(status=status), whitener=whitener)
            return _State(outcome, before, lags, state.done + 1, estimate_is_valid(status) & ~settled & ~last)

        blank = blank_solution(task)
        lags = automatic_lags(task.objective, blank.theta, covariance, self.centred)
        outcome = Outcome(blank, first, self.search.blank_details(task))
        state = _State(outcome, blank, jax.tree.map(jnp.zeros_like, lags), jnp.array(0), jnp.array(True))
        return step(state) if limit == 1 else batching.iterate(lambda state: state.running, step, state)

    def _moving_whitener(self, task: Task, covariance: Covariance, end: _State) -> Array:
        """The last step's whitener as a function of the data, for its derivative."""
        first = self._first_whitener(task)[0]
        if self.steps == 1:
            return first
        covariance = with_lags(covariance, end.lags)
        if self.steps == 2:
            u = with_implicit_derivative(end.before, task._replace(whitener=first)).point
            return self._whitener(task, u, covariance)[0]

        def condition(u: Array, task: Task) -> Array:
            total = lambda u: task.objective.total(task.chart.natural(u))
            whitener = self._whitener(task, u, covariance)[0]
            return (whitener @ total(u)) @ (whitener @ jax.jacfwd(total)(u))

        # One Newton step on the fixed point's condition, of length zero, carries the implicit derivative.
        solution, still = end.outcome.solution, lax.stop_gradient(task)
        free = task.movable & ~solution.at_bound
        u = jnp.where(task.movable, solution.point, task.start)
        push = jnp.where(free, condition(u, task), 0.0)
        slope = with_identity(jax.jacfwd(condition)(solution.point, still), free)
        return self._whitener(task, u - jnp.linalg.solve(slope, push - lax.stop_gradient(push)), covariance)[0]

    def _continuous(self, task: Task, covariance: Covariance, two_step: Solution) -> Outcome:
        objective = task.objective

        def terms(theta: Array, columns: tuple[Array, ...]) -> Array:
            moments = dataclasses.replace(objective, columns=tuple(columns))
            whitener, regular = efficient_whitener(moments, theta, covariance, self.centred)
            return jnp.where(regular, -0.5 * (whitener @ moments.total(theta)) ** 2, np.nan)

        # Half the criterion has the curvature of a log-likelihood, so the solver can treat it as one.
        table = as_table(tuple(jnp.asarray(column) for column in objective.columns))
        program, captured = prepare(Joint(terms), ravel(two_step.theta)[1], table)
        criterion = WholeSample(dataclasses.replace(program, chart=task.chart), captured, program.read(table))
        start = jnp.where(task.movable & ~two_step.at_bound, two_step.point, task.start)
        outcome = self.search.run(Task(criterion, start, task.free), covariance)
        found = outcome.solution
        whitener = self._whitener(task, found.point, covariance)[0]
        solution = solution_at(task._replace(whitener=whitener), found.point)
        status = first_status(
            (~estimate_is_valid(two_step.status), two_step.status),
            (found.status != Status.OK.value, found.status),
            (solution.status != Status.OK.value, Status.NOT_IDENTIFIED),
        )
        involved = jnp.where(estimate_is_valid(two_step.status), found.involved, two_step.involved)
        return Outcome(
            solution._replace(status=status, at_bound=found.at_bound, involved=involved), whitener, outcome.details
        )

    def _exact(self, task: Task, covariance: Covariance) -> Outcome:
        """With no moment to spare there is a root whatever the weights, and their covariance may be singular."""
        program = dataclasses.replace(task.objective.program, goal=ROOT)
        equations = task._replace(objective=dataclasses.replace(task.objective, program=program), whitener=None)
        outcome = self.search.run(equations, covariance)
        return outcome._replace(whitener=self._whitener(task, outcome.solution.point, covariance)[0])

    def run(self, task: Task, covariance: Covariance) -> Outcome:
        task = task._replace(start=jnp.asarray(task.start))
        covariance = covariance if self.weighting is None else self.weighting
        if self.steps == "exact":
            return self._exact(task, covariance)
        method, still, fixed_covariance = lax.stop_gradient((self, task, covariance))
        end = method._iterate(still, fixed_covariance)
        if self.steps == "continuous":
            return self._continuous(task, with_lags(covariance, end.lags), end.outcome.solution)
        whitener = _with_derivative_of(Gmm._moving_whitener, end.outcome.whitener, (self, task, covariance, end))
        solution = with_implicit_derivative(end.outcome.solution, task._replace(whitener=whitener))
        return Outcome(solution, whitener, end.outcome.details)

    def solve(self, task: Task, covariance: Covariance) -> Solution:
        return self.run(task, covariance).solution

    def reweighted(self, task: Task, solution: Solution, covariance: Covariance) -> tuple[Array, Array, Array, Array]:
        """With the efficient weights at θ̂: the whitener, whether it exists, the inverse bread, and Σg after a step."""
        whitener, regular = self._whitener(task, solution.point, covariance)
        sums = sums_at(task, solution.theta)
        inverse = linearise(task._replace(whitener=whitener), solution.point, sums, free_scale=False).inverse
        inverse = to_natural(task, solution.point, inverse)
        return whitener, regular, inverse, sums.score - sums.bread @ (inverse @ sums.score)

    def variance(self, task: Task, solution: Solution, covariance: Covariance) -> Variance:
        # The sandwich of the efficient inverse bread is (GᵀS⁻¹G)⁻¹, with each covariance's own small-sample factor.
        inverse = solution.inverse_bread
        if self.efficient:
            _, regular, inverse, _ = self.reweighted(task, solution, covariance)
            inverse = jnp.where(regular, inverse, np.nan)
        objective = Centred.of(task.objective) if self.centred else task.objective
        solution = solution._replace(inverse_bread=inverse, sandwich=objective.meat(solution.theta, through=inverse))
        return covariance.estimate(task._replace(objective=objective), solution)

    def reported_with(self, before: Covariance, after: Covariance) -> Method:
        weighting = before if self.weighting is None else self.weighting
        same = eqx.tree_equal(weighting, after)
        return dataclasses.replace(self, weighting=None if not is_traced(same) and same else weighting)

    def describe(self) -> str:
        names = {1: "one-step", 2: "two-step", "continuous": "continuously updated", "exact": "exactly identified"}
        return f"{names.get(self.steps, self.steps)} GMM"

    def notes(self, fit: Any) -> list[str]:
        moments = "centred by column" if self.centred else "not centred"
        weights = "the efficient weights, estimated again at the estimate" if self.efficient else "the weights used"
        lines = [f"Moments are {moments}. The bread has {weights}."]
        if fit.ok and fit.inputs.task.objective.program.equation_count > fit.inputs.task.free_count:
            lines.append(f"{fit.j_test()}.")
        return lines + self.search.notes(fit)

    def explain(self, fit: Any) -> str | None:
        return self.search.explain(fit)


def _with_derivative_of(fn: Callable[..., Array], value: Any, args: tuple[Any, ...]) -> Array:
    """`value`, which is known to equal `fn(*args)`. Only its derivative is computed from `fn`."""

    @jax.custom_jvp
    def known(value: Array, args: tuple[Any, ...]) -> Array:
        return value

    @known.defjvp
    def _(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
        return known(*primals), jax.jvp(fn, primals[1], tangents[1])[1]

    return known(value, args)


def _traced_root(matrix: Array) -> Array:
    scaled, scale = unit_diagonal(matrix)
    eigenvalues, vectors = jnp.linalg.eigh(lax.stop_gradient(scaled))
    # Weights of zero leave moments out of the first step, and have no Cholesky factor, which alone has a derivative.
    spectral = jnp.sqrt(jnp.where(eigenvalues < -1e-10, np.nan, jnp.maximum(eigenvalues, 0.0)))[:, None] * vectors.T
    definite = eigenvalues[0] > 1e-12
    root = jnp.linalg.cholesky(jnp.where(definite, scaled, np.eye(len(matrix)))).T
    return jnp.where(definite, root, spectral) * scale[None, :]


def _first_whitener(weight: Any, count: int) -> Any:
    xp: ModuleType = jnp if is_traced(weight) else np
    matrix = xp.asarray(weight, dtype=float)
    if matrix.shape != (count, count):
        raise ValueError(f"`weight` has shape {matrix.shape}, but there are {count} moments.")
    if is_traced(matrix):
        return _traced_root(matrix)
    if not np.isfinite(matrix).all():
        raise ValueError("`weight` has NaN or infinite values.")
    scale = np.sqrt(np.where(np.diag(matrix) == 0, 1.0, np.abs(np.diag(matrix))))
    scaled = matrix / np.outer(scale, scale)
    eigenvalues, vectors = np.linalg.eigh((scaled + scaled.T) / 2)
    if eigenvalues[0] < -1e-10 or not np.allclose(scaled, scaled.T, atol=1e-6):
        raise ValueError("`weight` must be symmetric and positive semi-definite.")
    return np.sqrt(np.maximum(eigenvalues, 0.0))[:, None] * vectors.T * scale[None, :]


def make_gmm(inputs: FitInputs, search: Method) -> Gmm:
    problem, task = inputs.problem, inputs.task
    assert isinstance(problem, Moments)
    count, weight = task.objective.program.equation_count, problem.weight
    first: Any = inputs.instrumented_parts() if weight is None else None
    if first is None:
        weight = inputs.table.given_to(weight) if callable(weight) else weight
        first = np.eye(count) if weight is None else _first_whitener(weight, count)
    exact = count == task.chart.size and task.free is None
    if problem.steps == "continuous" and task.objective.program.lacks_curvature and not exact:
        raise ValueError("Continuous updating needs smooth moments, but these have kinks or jumps. Use steps=2.")
    return Gmm(search, first, "exact" if exact else problem.steps, problem.centred)


class JTest(Record):
    """A test of the overidentifying restrictions. It is `ok` if the fit is, and the weights exist."""

    statistic: Array
    df: Array
    pvalue: Array
    ok: Array

    def __repr__(self) -> str:
        if is_traced(self.statistic) or np.ndim(self.statistic):
            return f"JTest(shape={np.shape(self.statistic)})"
        return f"J = {float(self.statistic):.6g} on {int(self.df)} df, p = {float(self.pvalue):.3g}"


@staged
def _j_test(method: Gmm, task: Task, solution: Solution, covariance: Covariance) -> JTest:
    statistic, regular = -2 * solution.value, jnp.array(True)
    if not method.efficient:
        # Under other weights the criterion is not chi-squared, but what one efficient step leaves of it is.
        whitener, regular, _, rest = method.reweighted(task, solution, covariance)
        statistic = jnp.sum((whitener @ rest) ** 2)
    df = jnp.asarray(task.objective.program.equation_count - task.free_count)
    ok = (solution.status == Status.OK.value) & regular & (df > 0)
    statistic = jnp.where(ok, statistic, np.nan)
    return JTest(statistic, df, jax.scipy.special.gammaincc(df / 2, statistic / 2), ok)


def j_test(method: Gmm, task: Task, solution: Solution, covariance: Covariance) -> JTest:
    if is_eager() and task.objective.program.equation_count == np.asarray(task.free_count):
        raise ValueError("There are as many moments as parameters, so there is nothing left to test.")
    return _j_test(method, task, solution, covariance)
