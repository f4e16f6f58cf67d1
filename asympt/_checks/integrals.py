"""Checks the function's numerical integrals at the estimate, against a second rule."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._compiling.cache import cached
from .._jaxprs.markers import for_checking, has_second_opinion
from .._numerics.linalg import diagonal
from .._solving.objective import Objective
from .._solving.program import Program
from .._solving.solution import Solution
from .._solving.status import Status, estimate_is_valid

# How far a second quadrature rule may move the estimate, in standard errors.
_MAX_SHIFT = 5e-3


@cached
def _shifted_program(program: Program) -> Program | None:
    if not has_second_opinion(program.trace.jaxpr):
        return None
    trace = dataclasses.replace(program.trace, jaxpr=for_checking(program.trace.jaxpr))
    return dataclasses.replace(program, trace=trace, formula=None, derivatives=None)


def integration_errors(objective: Objective, theta: Array) -> tuple[Array, Array] | None:
    """What a second rule for the function's integrals adds to the total and to the score, if it has any."""
    shifted = _shifted_program(objective.program)
    if shifted is None:
        return None

    def of_part(part: Objective) -> tuple[Array, Array]:
        def gap(theta: Array) -> Array:
            return dataclasses.replace(part, program=shifted).total(theta) - part.total(theta)

        if part.program.maximises:
            return jax.value_and_grad(gap)(theta)  # type: ignore[no-any-return]
        equations = gap(theta)
        return equations, equations

    return objective.in_chunks(of_part, len(theta))


def with_integrals_checked(objective: Objective, solution: Solution) -> Solution:
    errors = integration_errors(*lax.stop_gradient((objective, solution.theta)))
    return with_integration_verdict(objective.program, solution, errors, objective.count, objective.mass)


def with_integration_verdict(
    program: Program, found: Solution, errors: tuple[Array, Array] | None, count: Array, mass: Array
) -> Solution:
    if errors is None:
        return found
    valid = estimate_is_valid(found.status)
    # Where the solver failed, the error of the integrals is a likely cause, and the value alone can show it.
    shift = jnp.abs(found.inverse_bread @ errors[1])
    inaccurate = valid & (jnp.any(shift**2 > _MAX_SHIFT**2 * diagonal(found.sandwich) + 1e-300))
    inaccurate |= valid & ~jnp.all(jnp.isfinite(errors[0]))
    if program.is_likelihood:
        inaccurate |= jnp.abs(errors[0]) > 0.01 * mass / count + 1e-6 * mass
    return found._replace(
        status=jnp.where(inaccurate, Status.INACCURATE.value, found.status),
        involved=jnp.where(inaccurate, 0.0, found.involved),
    )
