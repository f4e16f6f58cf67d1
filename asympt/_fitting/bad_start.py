"""Says why a fit could not start: in which rows, by which operation, and whether another start would help."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._compiling.staging import staged
from .._derivatives.non_finite import Fault, find_fault
from .._inputs.data import list_rows
from .._numerics.linalg import irregular
from .._solving.objective import Objective
from .._solving.solution import Task

_outputs = staged(lambda objective, theta: objective.outputs(theta))


@staged
def _derivatives(objective: Objective, theta: Array) -> Array:
    """For each row, its scores and their derivatives along one direction."""
    return jnp.concatenate(jax.jvp(objective.scores, (theta,), (irregular(len(theta)),)), 1)


def _fault_in(objective: Objective, theta: Array, row: int, derivatives: bool) -> Fault | None:
    program = objective.program
    args = [theta, *program.trace.constants, *objective.captured, *objective.inputs_at(row)[1]]
    return find_fault(program.trace.jaxpr, args, derivatives=derivatives)


def _is_same(first: Fault, second: Fault | None) -> bool:
    """Whether a fault comes about in the same way at another θ, because an operand of it has not moved."""
    if second is None or first.words != second.words:
        return False
    return any(np.array_equal(a, b) for a, b in zip(first.operands, second.operands, strict=False))


def explain_bad_start(task: Task, role: str, count: int) -> str:
    """The message for a task whose function, with `count` terms, or its derivatives are not finite at the start."""
    objective, chart, start = task.objective, task.chart, np.asarray(task.start)
    theta = chart.natural(jnp.asarray(start))
    bad = ~np.isfinite(_outputs(objective, theta)[:count]).all(1)
    in_derivatives = not bad.any()
    if in_derivatives:
        bad = ~np.isfinite(_derivatives(objective, theta)[:count]).all(1)
    if not bad.any():
        return f"The {role} is finite at `init` in every row, but their sum or its derivatives overflow."

    row = int(np.argmax(bad))
    fault = _fault_in(objective, theta, row, in_derivatives)
    move = 0.1 * irregular(len(start)) * np.where(start == 0, 1.0, np.abs(start)) * np.asarray(task.movable)
    other = np.clip(np.where(chart.inside(start + move), start + move, start - move), chart.lower, chart.upper)
    everywhere = fault is not None and not fault.moving
    if fault is not None and fault.moving:
        everywhere = _is_same(fault, _fault_in(objective, chart.natural(jnp.asarray(other)), row, in_derivatives))
    what = f"The {role} is finite, but its derivatives are not" if in_derivatives else f"The {role} is not finite"
    cause = "" if fault is None else f" The likely cause is {fault.words}."
    if in_derivatives and fault is not None and fault.overflows:
        return (
            f"{what} in {list_rows(bad)}.{cause} If a huge number there stands for no limit, give those rows their "
            "limiting value with jnp.where. Otherwise rescale the data, or start where the argument is smaller."
        )
    if everywhere:
        return f"{what} in {list_rows(bad)}.{cause} Another start will not help: correct those rows or the function."
    advice = "away from that point" if in_derivatives else "under which every row is possible"
    return f"{what} at `init`, in {list_rows(bad)}.{cause} Choose a start {advice}."
