"""Refuses data that index an array past its end, as codes that count from 1 do."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._compiling import batching
from .._compiling.staging import is_eager, staged
from .._derivatives.indexing import has_indexing, with_strays_shifted
from .._inputs.data import list_rows
from .._solving.objective import Objective
from .._solving.solution import Solution, Task
from .._solving.solve import failed
from .._solving.status import Status


def _shifted(objective: Objective, theta: Array, shift: float, keep: Callable[[Array, Array], Array]) -> Array:
    """`keep(output, size of the array that is overrun)`, for each row or for the whole sample."""
    trace = objective.program.trace

    def of_row(inputs: Any) -> Array:
        (output,), size = with_strays_shifted(trace.jaxpr, [theta, *trace.constants, *inputs[0], *inputs[1]], shift)
        return keep(jnp.ravel(output), size)

    if objective.program.whole_sample:
        return of_row(objective.whole_inputs())[None]
    return objective.rows_in_chunks(lambda part: part.map_rows(of_row), len(theta))


@staged
def _overrun_sizes(objective: Objective, theta: Array) -> Array:
    """For each row that has any weight, the size of an array that it overruns, or 0."""
    sizes = _shifted(objective, theta, 0.0, lambda _, size: size)
    if objective.program.whole_sample or objective.weights is None:
        return sizes
    return jnp.where(objective.weights != 0, sizes, 0)


@staged
def _overrun_matters(objective: Objective, theta: Array) -> Array:
    """It does not in the branch of a `where` that is not taken, nor times 0."""
    plain, moved = (_shifted(objective, theta, shift, lambda output, _: output) for shift in (0.0, 0.0371))
    return jnp.any(~jnp.isclose(plain, moved, rtol=1e-11, atol=0.0, equal_nan=True), 1)


def with_indices_checked(task: Task, solution: Solution) -> Solution:
    """Under a trace, where nothing can be raised, such data are invalid."""
    if not has_indexing(task.objective.program.trace.jaxpr):
        return solution
    objective, theta = lax.stop_gradient((task.objective, task.chart.natural(jnp.asarray(task.start))))
    overrun = _overrun_sizes(objective, theta) > 0
    matters = lambda: jnp.any(overrun & _overrun_matters(objective, theta))
    bad = lax.cond(batching.any_in_batch(jnp.any(overrun)), matters, lambda: jnp.array(False))
    return batching.choose(bad, failed(solution, jnp.int32(Status.INVALID_DATA)), solution)


def refuse_indices_past_end(objective: Objective, theta: Any, n: int) -> None:
    program = objective.program
    if not is_eager() or not has_indexing(program.trace.jaxpr):
        return
    sizes = np.asarray(_overrun_sizes(objective, theta))[:n]
    if sizes.any() and (bad := (sizes > 0) & np.asarray(_overrun_matters(objective, theta))[:n]).any():
        where = "" if program.whole_sample else f", in {list_rows(bad)}"
        raise ValueError(
            f"The {program.role} reads past the end of an array of {sizes[bad][0]} numbers{where}. Indices and group "
            "codes count from 0, and `init` needs an element for each."
        )
