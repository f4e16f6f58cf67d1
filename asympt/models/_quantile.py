"""Quantile regression, and the two sandwiches of R's quantreg.

Both are τ(1 − τ)·(XᵀFX)⁻¹XᵀX(XᵀFX)⁻¹, where F holds each row's density at its quantile. Koenker (2005),
*Quantile regression*, section 3.4.
"""

import dataclasses
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri
from jax.scipy.stats import norm

from .._compiling import batching
from .._covariance.base import Covariance, Variance
from .._derivatives.sums import weigh
from .._inputs.aliases import ColumnName, Params, Row
from .._inputs.arguments import number_between
from .._inputs.data import Table, as_table
from .._numerics.linalg import MAX_INFLATION, sandwich
from .._solving.linearisation import invert_information
from .._solving.objective import Objective
from .._solving.prepare import prepare
from .._solving.problems import Criterion, Problem
from .._solving.program import Program
from .._solving.solution import Solution, Task
from .._solving.solve import solve
from .._solving.status import estimate_is_valid
from ._ready import ReadyCriterion, Start, predictor
from ._rough import least_deviations


def _check_loss(theta: Params, row: Row, y: Any, x: Any, tau: Any) -> Array:
    residual = row[y] - predictor(theta["beta"], row, x)
    return -residual * (tau - (residual < 0))


class QuantileRegression(ReadyCriterion):
    tau: float = eqx.field(static=True)

    def __init__(self, tau: float, y: Any, x: Any) -> None:
        start = Start(lambda y, x: {"beta": least_deviations(y, x, steps=2)}, (y,), (x,))
        super().__init__(
            f"Quantile regression at {tau:g}", lambda theta, row: _check_loss(theta, row, y, x, tau), start
        )
        self.tau = tau


def quantile(tau: float = 0.5, y: ColumnName = "y", x: ColumnName = "x") -> QuantileRegression:
    """The τ-quantile of y is xᵀ`beta`, which minimises Σ rᵢ·(τ − 1{rᵢ < 0}) over the residuals r.

    Besides the usual covariances it takes `cov=Nid()` and `cov=Ker()`. Koenker and Bassett (1978), *Regression
    quantiles*.

    Args:
        tau: The level τ, strictly between 0 and 1.
        y: The column of the response.
        x: The column of covariates, a vector in each row. It has an intercept only if you give it one.

    Returns:
        A `Criterion` with the parameter `beta`.

    Examples:
        >>> import numpy as np, asympt as ap
        >>> model = ap.models.quantile(0.25)
        >>> data = {"y": np.arange(101.0), "x": np.ones(101)}
        >>> fit = ap.fit(model, data, model.start)
        >>> [round(float(b), 3) for b in fit.params["beta"]]
        [25.0]
    """
    return QuantileRegression(number_between(tau, "tau", 0, 1), y, x)


def _hall_sheather(tau: float, n: Array) -> Array:
    """The bandwidth in τ, halved until τ ± h lies between 0 and 1."""
    z = ndtri(tau)
    h = (ndtri(0.975) ** 2 * 1.5 * norm.pdf(z) ** 2 / (2 * z * z + 1) / n) ** (1 / 3)
    return h / 2 ** jnp.maximum(jnp.ceil(jnp.log2(h / min(tau, 1 - tau))), 0)


class _DensitySandwich(Covariance):
    tau: float = eqx.field(static=True, default=0.5)
    # Where y and x lie among the objective's columns.
    slots: tuple[int, ...] = eqx.field(static=True, default=())

    robust: ClassVar[bool] = True

    def bind(self, problem: Problem, table: Table, objective: Objective) -> "_DensitySandwich":
        name = f"cov={type(self).__name__}()"
        if not isinstance(problem, QuantileRegression):
            raise ValueError(f"{name} needs a problem made by ap.models.quantile.")
        if objective.sampling:
            raise ValueError(f"{name} does not allow for sampling weights. Use the default covariance.")
        read = [position for position, _ in objective.program.trace.reads]
        slots = tuple(read.index(table.position(n)) for n in (*problem.start.numbers, *problem.start.vectors))
        return dataclasses.replace(self, tau=problem.tau, slots=slots)

    def densities(self, task: Task, solution: Solution, y: Array, x: Array, h: Array) -> Array:
        raise NotImplementedError

    def estimate(self, task: Task, solution: Solution) -> Variance:
        objective = task.objective
        y, x = (objective.columns[slot] for slot in self.slots)
        x, h = x.reshape(len(y), -1), _hall_sheather(self.tau, objective.count)
        bread = weigh(x * self.densities(task, solution, y, x, h)[:, None], objective.weights).T @ x
        inverse, inflation = invert_information(task, solution.point, bread)
        matrix = self.tau * (1 - self.tau) * sandwich(inverse, objective.gram(x))
        return Variance(jnp.where(inflation < MAX_INFLATION, matrix, np.nan), detail=h)


class Ker(_DensitySandwich):
    """Powell's kernel errors, `se="ker"` in quantreg: fᵢ = φ(rᵢ/c)/c.

    The width is c = (Φ⁻¹(τ + h) − Φ⁻¹(τ − h))·min(sd, IQR/1.34) of the residuals, with Hall and Sheather's h.

    Examples:
        >>> import numpy as np, asympt as ap
        >>> model = ap.models.quantile(0.25)
        >>> data = {"y": np.arange(101.0), "x": np.ones(101)}
        >>> fit = ap.fit(model, data, model.start, cov=ap.models.Ker())
        >>> round(float(fit.flat_se[0]), 1)
        5.4
    """

    def densities(self, task: Task, solution: Solution, y: Array, x: Array, h: Array) -> Array:
        residuals, n = y - x @ solution.theta, task.objective.count
        weights = jnp.ones_like(y) if task.objective.weights is None else task.objective.weights
        deviation = jnp.sqrt(weights @ (residuals - weights @ residuals / n) ** 2 / (n - 1))
        order = jnp.argsort(residuals)
        # Interpolated order statistics of the sample in which each row is repeated as its weight says.
        rank = (n - 1) * np.array([0.25, 0.75])
        ranks = jnp.floor(rank)[None, :] + np.array([[0], [1]])
        below, above = residuals[order][jnp.searchsorted(jnp.cumsum(weights[order]), ranks, side="right")]
        first, third = below + (above - below) * (rank % 1)
        width = (ndtri(self.tau + h) - ndtri(self.tau - h)) * jnp.minimum(deviation, (third - first) / 1.34)
        return norm.pdf(residuals / width) / width

    def describe(self, detail: float) -> str:
        return f"Powell's kernel sandwich (ker), Hall-Sheather bandwidth {detail:.3g}"


_AT_ANY_LEVEL = Criterion(lambda theta, row: _check_loss(theta, row, 0, 1, row[2]))


class Nid(_DensitySandwich):
    """Hendricks and Koenker's errors, `se="nid"` in quantreg: fᵢ = 2h/xᵢᵀ(β̂(τ + h) − β̂(τ − h)).

    h is Hall and Sheather's bandwidth, and fᵢ is 0 where the two refitted quantiles meet or cross.

    Examples:
        >>> import numpy as np, asympt as ap
        >>> model = ap.models.quantile(0.25)
        >>> data = {"y": np.arange(101.0), "x": np.ones(101)}
        >>> fit = ap.fit(model, data, model.start, cov=ap.models.Nid())
        >>> round(float(fit.flat_se[0]), 1)
        4.3
    """

    program: Program | None = eqx.field(static=True, default=None)

    def bind(self, problem: Problem, table: Table, objective: Objective) -> "Nid":
        bound: Any = super().bind(problem, table, objective)
        layout = objective.program.layout
        row = as_table((np.zeros(1), np.zeros((1, layout.size)), np.zeros(1)))
        return dataclasses.replace(bound, program=prepare(_AT_ANY_LEVEL, layout, row)[0])

    def densities(self, task: Task, solution: Solution, y: Array, x: Array, h: Array) -> Array:
        def refit(tau: Array) -> Array:
            assert self.program is not None
            objective = Objective(self.program, (), (y, x, jnp.full_like(y, tau)), task.objective.weights)
            found = solve(Task(objective, solution.point, task.free))
            return jnp.where(estimate_is_valid(found.status), found.theta, np.nan)

        lower, upper = batching.map_batch(refit, self.tau + h * np.array([-1.0, 1.0]))
        gap = x @ (upper - lower)
        # Both fits may pass through one row. What is left of its gap is rounding, judged free of units.
        return jnp.where(gap <= 1e-7 * jnp.mean(jnp.abs(gap)), 0.0, 2 * h / gap)

    def describe(self, detail: float) -> str:
        return f"Hendricks-Koenker sandwich (nid), Hall-Sheather bandwidth {detail:.3g}"
