"""Whole-sample likelihoods whose rows are independent cases, each with a weight that the terms can see."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._compiling.staging import is_traced
from .._inputs.data import Column, Table
from .._inputs.layout import Layout
from .objective import Objective
from .prepare import prepare
from .problems import Problem

# The weight that the terms see for an absent row, as a share of the largest.
ABSENT = 1e-40


class CaseWeighted(Objective):
    """Σ wᵢ·termᵢ(θ, data, w). The program's last input, if it has one more than `columns`, is the weights."""

    case_weighted: ClassVar[bool] = True

    def whole_inputs(self) -> Any:
        weights = jnp.ones(self.length) if self.weights is None else self.weights
        # An absent row's own term is dropped, but if it were log 0 its derivative would still spoil the sum.
        weights = weights + jnp.where(weights == 0, ABSENT * jax.lax.stop_gradient(jnp.max(weights)), 0.0)
        return self.captured, (*self.columns, weights)[: len(self.program.trace.reads)]

    def scores(self, theta: Array) -> Array:
        """The derivative of the total score in each row's weight."""

        def total(weights: Array, theta: Array) -> Array:
            return dataclasses.replace(self, weights=weights).total(theta)

        weights = jnp.ones(self.length) if self.weights is None else self.weights
        return jax.jacfwd(jax.grad(total), 1)(weights, theta)


def _unpacked(terms: Callable[..., Any], theta: Any, pair: tuple[Any, Array]) -> Any:
    return terms(theta, pair[0], weights=pair[1])


def case_weighted_objective(problem: Problem, layout: Layout, table: Table, weights: Any, sampling: bool) -> Objective:
    ones = Column("weights", np.ones(table.n), (table.n,))
    widened = Table(jax.tree.structure((table.tree, ones)), (*table.columns, ones))
    paired = copy.copy(problem)
    object.__setattr__(paired, "function", functools.partial(_unpacked, problem.function))
    program, captured = prepare(paired, layout, widened)
    if program.trace.shape != (table.n,):
        raise ValueError(
            f"With `weights`, the function must give a term for each row, but it gives {program.trace.shape[0]} "
            f"for {table.n} rows."
        )
    read = zip(program.read(widened), program.trace.reads, strict=True)
    # Copies, so that later changes to the user's arrays cannot reach the fit.
    own: Callable[[Any], Any] = lambda values: values if values is None or is_traced(values) else np.array(values)
    columns = tuple(own(values) for values, (position, _) in read if position < len(table.columns))
    return CaseWeighted(program, captured, columns, own(weights), sampling)
