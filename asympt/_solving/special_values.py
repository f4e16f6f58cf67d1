"""Derivatives where a formula has a branch for one exact value of θ, as in `where(xi == 0, z, log1p(xi·z)/xi)`."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import jaxprs_in_params

from .._compiling import batching
from .._compiling.closure import trace_once
from .._numerics.linalg import irregular
from .objective import Objective
from .program import Program

T = TypeVar("T")

_STEPS, _WEIGHTS = 1e-3 * np.array([-1.0, 1.0, -2.0, 2.0]), np.array([4, 4, -1, -1]) / 6


def across_special_values(program: Program, inputs: Any, theta: Array, fn: Callable[[Array], T]) -> T:
    """`fn(theta)`, a pytree of floats. Such a branch gives the right function but no derivative, so on it the
    result is interpolated from both sides. `inputs` are those of any one row."""
    formula, special = program.formula, list(program.special_values)
    if formula is None or not special:
        return fn(theta)

    def gaps(theta: Array) -> Array:
        return jnp.stack(formula.at(special, formula.predict(theta, inputs), inputs))

    still = lax.stop_gradient(theta)
    involved = jnp.any((gaps(still) == 0)[:, None] & (jax.jacfwd(gaps)(still) != 0), 0)
    direction, tied = jnp.where(involved, irregular(len(theta)), 0.0), jnp.any(involved)
    fn, shapes = trace_once(fn, theta)
    blank = jax.tree.map(jnp.zeros_like, shapes)
    wanted = batching.any_in_batch(tied) | (np.arange(len(_STEPS)) == 0)
    around = lax.map(
        lambda x: lax.cond(x[1], lambda: fn(theta + x[0] * direction), lambda: blank), (jnp.asarray(_STEPS), wanted)
    )
    return jax.tree.map(lambda x: jnp.where(tied, jnp.tensordot(_WEIGHTS, x, 1), x[0]), around)


def _may_tie(jaxpr: Any) -> bool:
    """Whether it has an `abs`, `maximum` or `minimum`, and no exact comparison that may guard a division by θ."""

    def primitives(jaxpr: Any) -> set[str]:
        inner = [primitives(part) for eqn in jaxpr.eqns for part in jaxprs_in_params(eqn.params)]
        return {eqn.primitive.name for eqn in jaxpr.eqns}.union(*inner)

    names = primitives(jaxpr)
    return bool(names & {"abs", "max", "min"}) and not ("eq" in names and "div" in names)


def off_ties(objective: Objective, theta: Array) -> Array:
    """θ with its zeros moved by next to nothing, if JAX does the differentiating.

    It breaks the ties of `abs` and `maximum` towards different sides, which gives a smooth function written with
    both a wrong derivative there.
    """
    if objective.program.formula is not None or not _may_tie(objective.program.trace.jaxpr):
        return theta
    tied = (theta == 0) & jnp.isfinite(jnp.sum(objective.total(lax.stop_gradient(theta))))
    return theta + jnp.where(tied, 1e-30 * irregular(len(theta)), 0.0)
