"""The expected score of a problem under a law, and its derivative.

The derivative of the expectation is not the expectation of the derivative where the score jumps, as a
median's does. So automatic derivatives are checked against differences of integrals, and give way to them.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from .._checks.indices import refuse_stray_indices
from .._compiling.staging import staged
from .._fitting.inputs import make_objective
from .._inputs.aliases import FlatParams
from .._inputs.data import as_table
from .._inputs.padding import pad_rows
from .._laws.base import Law, Request
from .._laws.density import require_unit_mass
from .._laws.stray_indices import NEGLIGIBLE_WEIGHT
from .._solving.objective import Objective
from .._solving.problems import Problem
from ._integrands import Contrast, Meat, Scores, Terms, probe_direction

_TOLERANCE = 1e-12
# A step in θ changes the expected score by about this share of E|ψ|.
_CHANGE = 4e-3
_FRACTIONS = 0.5 ** np.arange(4)
# They carry difference quotients at those fractions of a step to a step of 0.
_EXTRAPOLATION = np.linalg.inv(np.vander(_FRACTIONS, increasing=True))[0]
# Few rows are repeated up to this many, so that laws with different nodes share one compiled solver.
_LEAST_ROWS = 1536


class Mean(NamedTuple):
    """Eψ, E|ψ| and Eψ². What diverges is NaN."""

    score: np.ndarray
    size: np.ndarray
    squares: np.ndarray


@staged
def _sums(objective: Objective, theta: FlatParams) -> tuple[Array, Array]:
    return objective.passes()(theta).bread, objective.meat(theta)


class Population:
    """`steps` holds a difference step for each parameter, learnt as it goes."""

    def __init__(self, problem: Problem, law: Law, terms: Terms, theta: np.ndarray) -> None:
        self.problem, self.law, self.terms = problem, law, terms
        self.steps = 1e-3 * np.maximum(np.abs(theta), 1.0)

    def _integrand(self, theta: np.ndarray) -> Scores:
        return Scores(self.terms, theta, probe_direction(self.steps))

    def mean(self, theta: np.ndarray) -> Mean:
        found = self.law.evaluate(Request(self._integrand(theta), _TOLERANCE))
        require_unit_mass(found.mass)
        score, squares, _ = np.where(self.law.accurate(found), found.value, np.nan).reshape(3, -1)
        return Mean(score, found.size[: len(score)], squares)

    def value(self, theta: np.ndarray, reference: np.ndarray | None = None) -> Any:
        """The expected term; with `reference`, less the term there, which may exist where neither does alone."""
        contrast = Contrast(
            self.terms, theta, theta if reference is None else reference, np.bool_(reference is not None)
        )
        return np.asarray(self.law.expect(contrast, tolerance=_TOLERANCE).value)

    def rows(self, theta: np.ndarray) -> tuple[Any, np.ndarray]:
        data, weights = self.law.nodes(Request(self._integrand(theta), _TOLERANCE))
        index = np.minimum(np.arange(max(len(weights), _LEAST_ROWS)), len(weights))
        filled = jax.tree.map(lambda column: np.concatenate([column, column[None, np.argmax(weights)]])[index], data)
        return filled, np.append(weights, 0.0)[index]

    def matrices(self, theta: np.ndarray, here: Mean) -> tuple[np.ndarray, np.ndarray]:
        """E[−∂ψ/∂θ], which misses any jumps, and E ψψᵀ."""
        data, weights = self.rows(theta)
        objective = make_objective(self.problem, self.terms.program.layout, as_table(data))
        weights = pad_rows(weights, objective.length, 0.0)
        refuse_stray_indices(objective.reweighted(1.0 * (weights > NEGLIGIBLE_WEIGHT)), theta, objective.length)
        bread, meat = map(np.asarray, _sums(objective.reweighted(weights), theta))
        # Nodes cannot follow an integrand that grows as a power in a tail.
        if np.isfinite(here.squares).all() and not np.allclose(np.diag(meat), here.squares, rtol=1e-8, atol=0):
            meat = np.asarray(self.law.expect(Meat(self.terms, theta)).value)
        return bread, np.where(np.isfinite(np.outer(here.squares, here.squares)), meat, np.nan)

    def _room(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How far each parameter can move down and up."""
        chart = self.terms.program.chart
        places = [chart.box_position(position) for position in range(len(theta))]
        ends = np.array([(-np.inf, np.inf) if c is None else (chart.lower[c], chart.upper[c]) for c in places])
        return theta - ends[:, 0], ends[:, 1] - theta

    def _tuned(self, theta: np.ndarray, steps: np.ndarray) -> np.ndarray:
        steps = np.clip(steps, 2.0**-44 * np.abs(theta) + 1e-300, np.minimum(*self._room(theta)) / 4 + 1e-300)
        # With powers of two, θ plus a fraction of a step is exact.
        return 2.0 ** np.floor(np.log2(steps))

    def agrees(self, theta: np.ndarray, here: Mean, bread: np.ndarray, moving: np.ndarray) -> bool:
        """Whether `bread` predicts the change in the expected score along one patternless direction."""
        with np.errstate(all="ignore"):
            rates = np.max(np.abs(bread) / np.where(here.size > 0, here.size, np.inf)[:, None], 0)
            if not np.all((rates[moving] > 0) & np.isfinite(rates[moving])):
                return False
            self.steps = self._tuned(theta, np.where(rates > 0, _CHANGE / rates, self.steps))
        move = np.where(moving, probe_direction(self.steps) / 32, 0.0)
        up, down = theta + move, theta - move
        change = self.mean(down).score - self.mean(up).score
        slack = 2e-6 * np.abs(bread) @ np.abs(move) + 100 * _TOLERANCE * here.size
        return bool(np.all(np.abs(change - bread @ (up - down)) <= slack))

    def _quotient(self, theta: np.ndarray, here: Mean, j: int, step: float) -> np.ndarray:
        return (here.score - self.mean(theta + step * (np.arange(len(theta)) == j)).score) / step

    def differenced(self, theta: np.ndarray, here: Mean, j: int) -> tuple[np.ndarray, float]:
        """Column j of the bread, and the relative gap between its estimates from the two sides.

        Each side is extrapolated alone, because the expected score may have only one derivative.
        """
        size, only = np.where(here.size > 0, here.size, np.inf), np.arange(len(theta)) == j
        largest = lambda quotients: np.max(np.abs(quotients) / size)
        for _ in range(12):
            self.steps = self._tuned(theta, self.steps)
            change = largest(self._quotient(theta, here, j, self.steps[j])) * self.steps[j]
            if _CHANGE / 4 < change < 2 * _CHANGE:
                break
            factor = 1e-2 if np.isnan(change) else np.clip(_CHANGE / (change + 1e-300), 1e-3, 1e2)
            self.steps = np.where(only, self.steps * factor, self.steps)
        best = np.full(len(size), np.nan), np.inf
        for step in self._tuned(theta, self.steps)[j] * np.array([1.0, 2.0**-5]):
            sides = np.array(
                [[self._quotient(theta, here, j, s * step * part) for part in _FRACTIONS] for s in (1, -1)]
            )
            up, down = _EXTRAPOLATION @ sides
            coarse, fine, slope = largest(sides[:, 0]), largest(sides[:, -1]), largest(up + down)
            # The sides also agree halfway up a jump, where quotients grow as the step shrinks, and at an
            # inflection with no slope, where they vanish.
            if fine > 4 * coarse or slope < 1e-3 * coarse:
                break
            gap = largest(up - down) / (slope + 1e-300)
            best = ((up + down) / 2, gap) if gap < best[1] else best
            if not 1e-7 < gap < 0.5:
                break
        return best
