"""The one place where a solution is checked for faults that the solver cannot see."""

import jax.numpy as jnp
from jax import lax

from .._compiling import batching
from .._solving.solution import Solution, Task
from .._solving.solve import failed
from .._solving.status import Status
from .indices import has_stray_index
from .integrals import with_integrals_checked
from .points import reached


def audited(task: Task, solution: Solution) -> Solution:
    """`solution`, with a status that says so if the function is not to be trusted there."""
    objective, start = lax.stop_gradient((task.objective, jnp.asarray(task.start)))
    chart, point = task.chart, reached(task, solution)
    invalid = has_stray_index(objective, jnp.stack([chart.natural(start), chart.natural(point)]))
    solution = with_integrals_checked(task.objective, solution)
    if invalid is False:
        return solution
    return batching.choose(invalid, failed(solution, jnp.int32(Status.INVALID_DATA)), solution)
