"""Many starts, solved side by side."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._compiling import batching
from .._covariance.base import Covariance
from .._numerics.linalg import diagonal
from .._solving.goals import ROOT
from .._solving.solution import Solution, Task
from .._solving.solve import solve, with_implicit_derivative
from .._solving.status import Status, estimate_is_valid
from .method import Method, Outcome, blank_solution

if TYPE_CHECKING:
    import pandas as pd

# Starts solved at once. Memory grows with this, and not with their number.
_BLOCK = 32


class _State(NamedTuple):
    best: Solution
    ends: Array
    first: Array


def _merit(task: Task, solution: Solution) -> Array:
    """Roots are all equally good, so the first start that finds one wins."""
    value = 0.0 if task.goal == ROOT else solution.value
    failure = jnp.where(solution.status == Status.INVALID_START.value, -np.inf, -1e300)
    return jnp.where(estimate_is_valid(solution.status), value, failure)


class MultiStart(Method):
    """Solves from each row of `starts`, in the box's coordinates, and keeps the best valid solution.

    Its details have a row for each start: the status, the value, the estimate and its rough errors.
    """

    starts: Array

    def blank_details(self, task: Task) -> Array:
        return jnp.zeros((len(self.starts), 2 + 2 * task.objective.program.layout.size))

    def run(self, task: Task, covariance: Covariance) -> Outcome:
        still, starts = lax.stop_gradient((task, jnp.asarray(self.starts)))
        block = -(-len(starts) // -(-len(starts) // _BLOCK))

        def step(state: _State) -> _State:
            first = jnp.minimum(state.first, len(starts) - block)
            found = batching.map_batch(
                lambda start: solve(still._replace(start=jnp.where(still.movable, start, still.start))),
                lax.dynamic_slice_in_dim(starts, first, block),
            )
            errors = jnp.sqrt(jnp.abs(jax.vmap(diagonal)(found.sandwich)))
            ends = jnp.column_stack([found.status.astype(float), found.value, found.theta, errors])
            merits = jax.vmap(lambda one: _merit(still, one))(found)
            # Between optima that differ by rounding alone, as relabelled mixtures do, the earlier start wins.
            top = jnp.max(merits) - 1e-11 * jnp.abs(jnp.max(merits))
            leader = jax.tree.map(lambda x: x[jnp.argmax(merits >= top)], found)
            best = batching.choose((state.first == 0) | (top > _merit(still, state.best)), leader, state.best)
            return _State(best, lax.dynamic_update_slice_in_dim(state.ends, ends, first, 0), state.first + block)

        state = _State(blank_solution(still), self.blank_details(task), jnp.array(0))
        end = step(state) if block == len(starts) else batching.iterate(lambda s: s.first < len(starts), step, state)
        return Outcome(with_implicit_derivative(end.best, task), task.whitener, end.ends)

    def solve(self, task: Task, covariance: Covariance) -> Solution:
        return self.run(task, covariance).solution

    def describe(self) -> str:
        return f"the best of {len(self.starts)} starts"

    def notes(self, fit: Any) -> list[str]:
        optima = fit.optima()
        failed = int(optima["starts"][~optima["ok"]].sum())
        return [f"Distinct optima: {int(optima['ok'].sum())}. Starts that failed: {failed}. See optima()."]


def table_of_optima(ends: np.ndarray, labels: tuple[str, ...]) -> "pd.DataFrame":
    """Two ends are one optimum if they are within a thousandth of a standard error. Failures are one row a status."""
    import pandas as pd

    status, value, (theta, errors) = ends[:, 0].astype(int), ends[:, 1], np.split(ends[:, 2:], 2, axis=1)
    ok, left, records = estimate_is_valid(status), np.ones(len(ends), bool), []
    for i in np.lexsort((-value, ~ok)):
        if left[i]:
            near = np.abs(theta - theta[i]) <= 1e-3 * np.nan_to_num(errors[i], posinf=0.0) + 1e-7 * np.abs(theta[i])
            same = left & (ok & near.all(1) if ok[i] else status == status[i])
            same[i] = True
            left &= ~same
            shown = [value[i], *theta[i]] if ok[i] else [np.nan] * (1 + len(labels))
            records.append([bool(ok[i]), Status(status[i]).name, int(same.sum()), *shown])
    names = ["ok", "status", "starts", "value"]
    return pd.DataFrame(records, columns=[*names, *(f"theta.{n}" if n in names else n for n in labels)])
