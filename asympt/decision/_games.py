"""Bayes and minimax rules for a finite experiment."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ._tables import (
    MAX_COEFFICIENTS,
    as_numbers,
    as_probabilities,
    require_at_most,
    require_same_rows,
    smallest_maximum,
)

MAX_PARAMETERS = 2_000
_GAP = 1e-9


@dataclass(frozen=True, eq=False)
class Decision:
    """A rule, a prior, and the two bounds on the minimax risk that they prove.

    Both bounds are computed from the tables directly, so they do not depend on the solver's tolerances.

    Attributes:
        risk: The minimax risk or the Bayes risk, whichever was asked for.
        prior: The probability of each parameter value.
        rule: `rule[x, a]` is the probability of action a after outcome x. Where any number is an action, `rule[x]` is
            the estimate.
        risks: The rule's risk at each parameter value.
        lower: The Bayes risk of `prior`.
        upper: The largest of `risks`.
    """

    risk: float
    prior: np.ndarray
    rule: Any
    risks: np.ndarray
    lower: float

    @property
    def upper(self) -> float:
        return float(self.risks.max())

    def __repr__(self) -> str:
        return f"Decision(risk={self.risk:.9g}, lower={self.lower:.9g}, upper={self.upper:.9g})"


def _tables(probs: Any, loss: Any) -> tuple[np.ndarray, np.ndarray]:
    probs, loss = as_probabilities(probs, "probs"), as_numbers(loss, "loss", 2)
    require_same_rows(probs=probs, loss=loss)
    require_at_most(MAX_COEFFICIENTS, "The rule", outcomes=probs.shape[1], actions=loss.shape[1])
    return probs, loss


def _costs(probs: np.ndarray, loss: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """What each action after each outcome adds to the Bayes risk."""
    return (prior[:, None] * probs).T @ loss


def _risks(probs: np.ndarray, loss: np.ndarray, rule: np.ndarray) -> np.ndarray:
    return np.asarray(np.sum((probs @ rule) * loss, 1))


def table_risk(probs: ArrayLike, loss: ArrayLike, rule: ArrayLike) -> np.ndarray:
    """The risk Σₓ probs[θ, x]·Σₐ rule[x, a]·loss[θ, a] at each θ.

    Args:
        probs: `probs[θ, x]` is the probability of outcome x, with a row for each parameter value.
        loss: `loss[θ, a]` is the loss of action a.
        rule: `rule[x, a]` is the probability of action a after outcome x; or the number of the action for each outcome.

    Returns:
        The risk at each parameter value.

    Examples:
        >>> import asympt as ap
        >>> ap.decision.table_risk([[1.0, 0.0], [0.5, 0.5]], [[0, 1], [1, 0]], [0, 1]).tolist()
        [0.0, 0.5]
    """
    probs, loss = _tables(probs, loss)
    shape = probs.shape[1], loss.shape[1]
    if np.ndim(rule) == 1:
        chosen = as_numbers(rule, "rule", 1)
        rule = chosen[:, None] == np.arange(shape[1])
        if not rule.any(1).all():
            raise ValueError(f"`rule` must number actions from 0 to {shape[1] - 1}, not {chosen[~rule.any(1)][0]:g}.")
    if np.shape(rule) != shape:
        raise ValueError(f"`rule` must cover {shape[0]} outcomes and {shape[1]} actions, not {np.shape(rule)}.")
    return _risks(probs, loss, as_probabilities(rule, "rule"))


def bayes_rule(probs: ArrayLike, loss: ArrayLike, prior: ArrayLike) -> Decision:
    """The rule that minimises the average risk under `prior`, and that average, the Bayes risk.

    After outcome x it takes the action a that minimises Σ_θ prior[θ]·probs[θ, x]·loss[θ, a].

    Args:
        probs: `probs[θ, x]` is the probability of outcome x, with a row for each parameter value.
        loss: `loss[θ, a]` is the loss of action a.
        prior: The probability of each parameter value.

    Returns:
        A `Decision`.

    Examples:
        >>> import asympt as ap
        >>> ap.decision.bayes_rule([[1.0, 0.0], [0.5, 0.5]], [[0, 1], [1, 0]], [0.5, 0.5]).risk
        0.25
    """
    (probs, loss), prior = _tables(probs, loss), as_probabilities(prior, "prior", 1)
    require_same_rows(probs=probs, prior=prior)
    costs = _costs(probs, loss, prior)
    rule = (costs.argmin(1)[:, None] == np.arange(loss.shape[1])).astype(float)
    risk = float(costs.min(1).sum())
    return Decision(risk, prior, rule, _risks(probs, loss, rule), risk)


def minimax(probs: ArrayLike, loss: ArrayLike) -> Decision:
    """The randomised rule whose largest risk is least, and a least favourable prior.

    By the minimax theorem, min over rules of max over θ of the risk equals the largest Bayes risk of any prior (Wald,
    1950, *Statistical Decision Functions*). The rule solves a linear program and the prior is its dual.

    Args:
        probs: `probs[θ, x]` is the probability of outcome x, with a row for each parameter value.
        loss: `loss[θ, a]` is the loss of action a.

    Returns:
        A `Decision`.

    Examples:
        >>> import asympt as ap
        >>> game = ap.decision.minimax([[1.0, 0.0], [0.5, 0.5]], [[0, 1], [1, 0]])
        >>> round(game.risk, 4), game.prior.round(4).tolist()
        (0.3333, [0.3333, 0.6667])
    """
    probs, loss = _tables(probs, loss)
    (count, outcomes), actions = probs.shape, loss.shape[1]
    require_at_most(MAX_PARAMETERS, "The game", parameters=count)
    require_at_most(MAX_COEFFICIENTS, "The linear program", parameters=count, outcomes=outcomes, actions=actions)
    prior = np.full(count, 1 / count)
    # HiGHS has absolute tolerances, so the answer should be near 1 whatever the units of the loss.
    scaled = loss - loss.min()
    scaled /= max(_costs(probs, scaled, prior).min(1).sum(), 1e-6 * scaled.max()) or 1.0

    # Few actions are ever worth taking. Each round offers the program those that do best against its last prior.
    offered, upper, batch = np.zeros((outcomes, actions), bool), np.inf, 3.0
    while True:
        costs, before = _costs(probs, scaled, prior), offered.sum()
        np.put_along_axis(offered, np.argsort(costs, 1)[:, : int(batch)], True, 1)
        if costs.min(1).sum() >= upper * (1 - _GAP) or offered.sum() == before:
            break
        x, a = np.nonzero(offered)
        columns = probs[:, x] * scaled[:, a]
        shares, prior = smallest_maximum(columns, x)
        shares, prior = shares / np.bincount(x, shares)[x], prior / prior.sum()
        upper, batch = (columns @ shares).max(), batch * 1.25
    rule = np.zeros((outcomes, actions))
    rule[x, a] = shares
    risks = _risks(probs, loss, rule)
    return Decision(float(risks.max()), prior, rule, risks, float(_costs(probs, loss, prior).min(1).sum()))
