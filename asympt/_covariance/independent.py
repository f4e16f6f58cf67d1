"""Sandwiches for independent rows: HC0 to HC3."""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._derivatives.sums import weigh
from .._derivatives.tracing import Inputs
from .._solving.objective import Objective
from .._solving.solution import Solution, Task
from .base import Robust, UnitKind, Variance
from .frame import Frame

# A row's leverage is 1, to rounding, if 1/(1 − h) exceeds this.
_FULL_LEVERAGE = 1e9


def _row_breads(objective: Objective, theta: Array) -> tuple[Array, Array]:
    """Factors of each row's share −∂ψᵢ/∂θ = UᵢVᵢ of the bread, whose rank is at most that of its predictors."""
    program = objective.program
    if program.whole_sample:
        shares = -jax.jacfwd(objective.scores)(theta)
        return shares, jnp.broadcast_to(jnp.eye(len(theta)), shares.shape)

    def factors(inputs: Inputs) -> tuple[Array, Array]:
        predicted = program.predict(theta, inputs)
        right = jax.jacrev(program.predict)(theta, inputs)

        def term(predicted: Array) -> Array:
            return program.goal.term(program.output_at(predicted, inputs))

        return -(right.T @ jax.hessian(term)(predicted) if program.maximises else jax.jacfwd(term)(predicted)), right

    return objective.map_calls(factors)


def _inverse(a: Array) -> Array:
    return 1 / a if len(a) == 1 else jnp.linalg.inv(a)


def _square_root(a: Array) -> Array:
    """By Denman and Beavers' iteration; NaN if `a` has no positive root."""
    if len(a) == 1:
        return jnp.sqrt(a)

    def refine(_: int, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        return (pair[0] + _inverse(pair[1])) / 2, (pair[1] + _inverse(pair[0])) / 2

    root, inverse_root = lax.fori_loop(0, 20, refine, (a, jnp.eye(len(a))))
    return jnp.where(jnp.abs(jnp.trace(root @ inverse_root) - len(a)) < 1e-8, root, np.nan)


def leverage_corrected(
    objective: Objective, theta: Array, inverse_bread: Array, power: float, axes: Array | None = None
) -> tuple[Array, Array]:
    """(I − A⁻¹Aᵢ)^(−power)·A⁻¹ψᵢ for each row, with `power` ½ or 1, and whether the row has full leverage.

    With one linear predictor this divides by (1 − hᵢ)^power. With power 1 it is the change in θ̂ that one
    Newton step predicts if the row is left out. A row of full leverage is left as it is. With the `axes` of a
    frame, `inverse_bread` leads to the frame's coordinates, and so does the result.
    """

    def correct(score: Array, left: Array, right: Array) -> tuple[Array, Array]:
        right = right if axes is None else right @ axes
        plain, pulled = inverse_bread @ score, inverse_bread @ left
        rest = jnp.eye(len(right)) - right @ pulled
        full = ~(jnp.abs(jnp.trace(_inverse(rest))) < _FULL_LEVERAGE)
        factor = _inverse(rest if power == 1 else rest + _square_root(rest))
        return jnp.where(full, plain, plain + pulled @ (factor @ (right @ plain))), full

    def of_part(part: Objective) -> Array:
        left, right = _row_breads(part, theta)
        rows, full = jax.vmap(correct)(part.scores(theta), weigh(left, part.weights) if part.sampling else left, right)
        return jnp.column_stack([rows, full.astype(float)])

    formula = objective.program.formula
    rows = objective.rows_in_chunks(of_part, len(theta) * (len(formula.predictors) if formula else len(theta)))
    return rows[:, :-1], rows[:, -1] > 0


class Heteroskedastic(Robust):
    """HC0, HC1 = HC0·n/(n − k), HC2 and HC3. MacKinnon and White (1985)."""

    number: int = eqx.field(static=True)

    units: ClassVar[UnitKind] = "pairs"

    def of_sum(self, rows: Array, objective: Objective) -> Variance:
        return Variance(objective.gram(rows))

    def estimate(self, task: Task, solution: Solution) -> Variance:
        objective = task.objective
        if self.number >= 2:
            rows, _ = leverage_corrected(objective, solution.theta, solution.inverse_bread, (self.number - 1) / 2)
            return self.of_sum(rows, objective)
        # With no row to spare the residuals are all zero, whatever the noise.
        spare = jnp.where(objective.count > task.free_count, objective.count - task.free_count, np.nan)
        factor = objective.count / spare if self.number == 1 else jnp.where(objective.count > 1, 1.0, np.nan)
        return Variance(solution.sandwich * factor)

    def in_frame(self, task: Task, solution: Solution, frame: Frame, blind: Array) -> Array:
        if self.number < 2:
            return super().in_frame(task, solution, frame, blind)
        power = (self.number - 1) / 2
        rows, _ = leverage_corrected(task.objective, solution.theta, frame.from_scores, power, frame.axes)
        return task.objective.gram(rows)

    def describe(self, detail: float) -> str:
        corrections = (
            "no small-sample factor",
            "times n/(n-k)",
            "leverage to the power 1/2",
            "leverage to the power 1",
        )
        return f"sandwich HC{self.number}, observed bread, {corrections[self.number]}"
