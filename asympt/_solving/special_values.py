"""Derivatives where a formula has a branch for one exact value of θ, as in `where(xi == 0, z, log1p(xi·z)/xi)`."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._numerics import lanes
from .._numerics.closure import trace_once
from .._numerics.linalg import irregular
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
    wanted = lanes.any_lane(tied) | (np.arange(len(_STEPS)) == 0)
    around = lax.map(
        lambda x: lax.cond(x[1], lambda: fn(theta + x[0] * direction), lambda: blank), (jnp.asarray(_STEPS), wanted)
    )
    return jax.tree.map(lambda x: jnp.where(tied, jnp.tensordot(_WEIGHTS, x, 1), x[0]), around)
