"""Finds the terms of a whole-sample function that are not the contributions of independent rows."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._solving.cases import CaseWeighted
from .._solving.objective import Objective

SHARED_TERMS = (
    "The terms depend on other rows but not on their order, as Cox's do, so their gradients are not the rows' "
    "scores and give no robust errors. Write the function as terms(theta, data, weights), with each row entering "
    "the others' terms by its weight, or use ap.models.cox."
)


def shares_terms(objective: Objective, theta: Array) -> Array:
    """Whether a whole-sample function without case weights couples rows whose order it ignores."""
    n = objective.length
    if not objective.program.whole_sample or isinstance(objective, CaseWeighted) or n != len(objective.columns[0]):
        return jnp.array(False)
    objective, theta = lax.stop_gradient((objective, theta))
    rows = np.arange(n)
    mixed = np.concatenate([rows[1::2], rows[::2][::-1]])
    doubled = rows - rows % 2

    def terms(order: Array) -> Array:
        columns = tuple(jnp.asarray(column)[order] for column in objective.columns)
        return dataclasses.replace(objective, columns=columns).terms(theta)

    plain, of_mixed, of_doubled = lax.map(terms, jnp.asarray(np.stack([rows, mixed, doubled])))
    noise = 1e-9 * jnp.max(jnp.abs(plain))
    return jnp.all(jnp.abs(of_mixed - plain[mixed]) <= noise) & jnp.any(jnp.abs(of_doubled - plain)[::2] > noise)
