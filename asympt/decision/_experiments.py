"""A model on a parameter grid as a finite experiment."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from .._compiling.staging import is_eager, staged
from .._fitting.inputs import make_objective
from .._inputs.aliases import DataLike, Params, Tree
from .._inputs.arguments import parameter_grid
from .._inputs.data import as_table
from .._inputs.layout import Layout
from .._laws.aliases import Covariates
from .._laws.model import Model
from .._numerics.chunks import map_points
from .._risk.grids import Target, target_table
from .._solving.objective import Objective
from .._solving.problems import Problem
from ._family import NEGLIGIBLE, Cells, Family, continuous_cells, discrete_cells, make_family
from ._games import MAX_PARAMETERS, Decision, bayes_rule, minimax
from ._losses import GridBayes, Loss, loss_table, prior_weights
from ._squared_error import least_favourable, posterior_means
from ._tables import MAX_COEFFICIENTS, ratio_classes, require_at_most

_MAX_PRODUCT_WORK = 500_000_000


@staged
def _log_likelihood(objective: Objective, points: Any) -> Array:
    totals = map_points(objective.total, points, objective.length)
    return jnp.where(jnp.isfinite(totals), totals, -np.inf)


def _sample_log_likelihood(model: Problem, data: DataLike, points: np.ndarray, layout: Layout) -> Array:
    return _log_likelihood(make_objective(model, layout, as_table(data)), points)


@dataclass(frozen=True, eq=False, repr=False)
class Experiment:
    """A finite experiment, whose outcomes are the values of a minimal sufficient statistic.

    Attributes:
        probs: `probs[θ, x]` is the probability of outcome x.
        outcomes: A sample that gives each outcome.
    """

    probs: np.ndarray
    outcomes: Any
    family: Family

    def __repr__(self) -> str:
        return f"Experiment({len(self.probs)} parameter values, {self.probs.shape[1]} outcomes, n={self.family.n})"

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.probs, dtype)

    def locate(self, data: DataLike) -> int:
        """The outcome whose likelihood ratios are nearest to those of a sample.

        Args:
            data: A sample of the experiment's size.

        Returns:
            An index into a rule.
        """
        family = self.family
        if as_table(data).n != family.n:
            raise ValueError(f"The experiment has samples of {family.n} rows, not {as_table(data).n}.")
        logs = np.asarray(_sample_log_likelihood(family.law.model, data, family.points, family.layout))
        if logs.max() == -np.inf:
            raise ValueError("These data are impossible at every point of the grid.")
        ratios = np.exp(logs - logs.max())
        return int(np.abs(np.sqrt(self.probs / self.probs.max(0)) - np.sqrt(ratios)[:, None]).sum(0).argmin())

    def _decide(self, loss: Loss, target: Target, actions: Any, prior: np.ndarray | None) -> Decision:
        grid = self.family.points, self.family.layout
        if loss is None and actions is None:
            values, form = target_table(target, *grid)
            found = (
                least_favourable(self.probs, values) if prior is None else posterior_means(self.probs, values, prior)
            )
            return replace(found, rule=form.unravel(found.rule))
        losses = loss_table(loss, target, actions, *grid)[0]
        return minimax(self.probs, losses) if prior is None else bayes_rule(self.probs, losses, prior)

    def minimax(self, loss: Loss = None, actions: Tree = None, *, target: Target = None) -> Decision:
        """The minimax rule and a least favourable prior on the grid.

        Args:
            loss: `loss(theta, action)`. The default is the squared error in θ or in `target(theta)`.
            actions: The possible actions, given like a grid. With a `loss` they default to the grid.
            target: The function of θ that is estimated under squared error. The default is θ itself.

        Returns:
            A `Decision`. With neither `loss` nor `actions`, any number is an action, and `rule` has the estimate for
            each outcome. Otherwise `rule[x, a]` is the probability of `actions[a]`.
        """
        return self._decide(loss, target, actions, None)

    def bayes_rule(
        self,
        prior: ArrayLike | Callable[[Params], Any],
        loss: Loss = None,
        actions: Tree = None,
        *,
        target: Target = None,
    ) -> Decision:
        """The Bayes rule and Bayes risk.

        Args:
            prior: The grid's probabilities, or a log-density.
            loss: `loss(theta, action)`. The default is the squared error in θ or in `target(theta)`.
            actions: The possible actions, given like a grid. With a `loss` they default to the grid.
            target: The function of θ that is estimated under squared error. The default is θ itself.

        Returns:
            A `Decision`, whose `rule` is as for `minimax`.
        """
        return self._decide(loss, target, actions, prior_weights(prior, self.family.points, self.family.layout))


def _product(cells: Cells, n: int) -> tuple[np.ndarray, np.ndarray]:
    """Log-probabilities of the sufficient statistic of n rows, and for each value the cells of one sample."""
    count, blocks, width = cells.log_probs.shape
    logs, history, work = np.zeros((count, 1)), [], 0
    for row in range(n):
        size = logs.shape[1] * width
        require_at_most(MAX_COEFFICIENTS, "The experiment", parameters=count, outcomes=size)
        # The number of outcomes hardly ever falls, so the rest of the work is at least this.
        if work + (n - row) * count * size > _MAX_PRODUCT_WORK:
            raise ValueError(
                f"The experiment is too large: {n:,} rows need over {_MAX_PRODUCT_WORK:,} products of probabilities, "
                "which is the limit. Write the model for a sufficient statistic, or use fewer parameter values."
            )
        work += count * size
        joint = (logs[:, :, None] + cells.log_probs[:, row % blocks, None, :]).reshape(count, size)
        kept = np.flatnonzero(joint.max(0) > NEGLIGIBLE)
        joint = joint[:, kept]
        labels, firsts = ratio_classes(joint)
        # Outcomes with the same ratios differ by one factor, whatever the parameter.
        heights = joint.max(0)
        logs = joint[:, firsts] + np.log(np.bincount(labels, np.exp(heights))) - heights[firsts]
        history.append(kept[firsts])
    index, samples = np.arange(logs.shape[1]), []
    for row in reversed(range(n)):
        index, cell = np.divmod(history[row][index], width)
        samples.append(row % blocks * width + cell)
    return logs, np.stack(samples[::-1], 1)


def experiment(model: Model, grid: Tree, *, n: int | None = None, covariates: Covariates = None) -> Experiment:
    """The experiment of `n` observations from `model` at each parameter value in `grid`.

    A discrete model gives it exactly, also with a design as `covariates`. A continuous one is limited to one
    observation, whose outcomes are then the nodes of a quadrature.

    Args:
        model: A model with a `support`.
        grid: Parameter values: a list or array of them, or a dict of arrays of one length.
        n: The sample size. The default is 1, or the number of rows of a design.
        covariates: A regression's design.

    Returns:
        An `Experiment`.

    Examples:
        >>> import asympt as ap
        >>> import jax.numpy as jnp
        >>> coin = ap.Model(lambda p, y: jnp.log(jnp.where(y == 1, p, 1 - p)), support=ap.finite([0, 1]))
        >>> ap.decision.experiment(coin, [0.2, 0.5], n=2).probs.round(6).tolist()
        [[0.64, 0.32, 0.04], [0.25, 0.5, 0.25]]
    """
    family = make_family(model, grid, n, covariates)
    require_at_most(MAX_PARAMETERS, "The experiment", parameters=len(family.points))
    if family.is_discrete:
        cells = discrete_cells(family)
        if cells is None:
            raise ValueError(
                f"The counts do not reach a mass of 1 within the limit of {MAX_COEFFICIENTS:,} outcomes × parameter "
                "values. Check that the log-density includes every constant."
            )
    elif family.law.density is None or covariates is not None or family.n > 1:
        raise ValueError(
            "A finite experiment needs a discrete `support`, or one observation of a continuous one. Write the model "
            "for a sufficient statistic, or use ap.decision.bayes_estimator and ap.decision.risk, which simulate."
        )
    else:
        cells = continuous_cells(family)
    logs, samples = _product(cells, family.n)
    probs = np.exp(logs)
    # Each row's mass was checked, so this removes only rounding error.
    return Experiment(probs / probs.sum(1, keepdims=True), jax.tree.map(lambda c: c[samples], cells.rows), family)


_act = staged(GridBayes.__call__)


def bayes_estimator(
    model: Model,
    grid: Tree,
    prior: ArrayLike | Callable[[Params], Any],
    loss: Loss = None,
    actions: Tree = None,
    *,
    target: Target = None,
) -> Callable[[Any], Any]:
    """The function from a data set of any size to the action of least posterior expected loss.

    It is an estimator to `risk` and to `ap.simulate`.

    Args:
        model: The model of the data.
        grid: Parameter values: a list or array of them, or a dict of arrays of one length.
        prior: The grid's probabilities, or a log-density.
        loss: `loss(theta, action)`. The default is the squared error in θ or in `target(theta)`.
        actions: The possible actions, given like a grid. With a `loss` they default to the grid.
        target: The function of θ that is estimated under squared error. The default is θ itself.

    Returns:
        A function of a data set.

    Examples:
        >>> import asympt as ap
        >>> import jax.numpy as jnp
        >>> coin = ap.Model(lambda p, y: jnp.log(jnp.where(y == 1, p, 1 - p)), support=ap.finite([0, 1]))
        >>> estimator = ap.decision.bayes_estimator(coin, [0.25, 0.75], [0.5, 0.5])
        >>> round(float(estimator([1, 1])), 6)  # The posterior is (0.1, 0.9).
        0.7
    """
    points, layout = parameter_grid(grid, "grid")
    with np.errstate(divide="ignore"):
        log_prior = np.log(prior_weights(prior, points, layout))
    if loss is None and actions is None:
        losses, (values, form) = None, target_table(target, points, layout)
    else:
        losses, values, form = loss_table(loss, target, actions, points, layout)
    choose = GridBayes(log_prior, values, losses)

    def estimator(data: DataLike) -> Any:
        action = _act(choose, _sample_log_likelihood(model, data, points, layout))
        if is_eager() and np.isnan(action).any():
            raise ValueError("These data are impossible at every point of the grid that the prior allows.")
        return form.unravel(action)

    return estimator
