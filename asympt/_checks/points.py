"""The parameters at which a function is checked."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._inputs.chart import Chart
from .._solving.solution import Solution, Task
from .._solving.status import estimate_is_valid

# Far more than rounding, and little enough to leave a sensible point sensible.
_MOVE = 0.01


def nearby(chart: Chart, u: Array, moving: Array | bool = True) -> Array:
    """θ near the point `u` of the box, but not special: a coefficient of 0, or two equal ones, can hide a fault."""
    uneven = 1 + np.sqrt(2) * np.arange(1, chart.size + 1) % 1
    step = jnp.where(moving, _MOVE * uneven * jnp.where(u == 0, 1.0, jnp.abs(u)), 0.0)
    return chart.natural(jnp.where(chart.inside(u + step), u + step, jnp.where(chart.inside(u - step), u - step, u)))


def reached(task: Task, solution: Solution) -> Array:
    """The estimate as a point of the box, or the start if there is no valid one."""
    return lax.stop_gradient(jnp.where(estimate_is_valid(solution.status), solution.point, task.start))
