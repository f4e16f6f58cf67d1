"""The one place where a solution is checked for faults that the solver cannot see."""

from .._solving.solution import Solution, Task
from .indices import with_indices_checked
from .integrals import with_integrals_checked


def audited(task: Task, solution: Solution) -> Solution:
    """`solution`, with a status that says so if the function is not to be trusted there."""
    return with_indices_checked(task, with_integrals_checked(task.objective, solution))
