"""Finite experiments as tables of probabilities: their checks, their reduction and their linear programs."""

from typing import Any

import numpy as np

from .._inputs.data import list_rows
from .._risk.grids import as_numbers

MAX_COEFFICIENTS = 20_000_000
_MASS_TOLERANCE = 1e-6
_SAME_RATIO = 1e-9


def as_probabilities(values: Any, name: str, axes: int = 2) -> np.ndarray:
    """Distributions along the last axis. Only rounding error is divided out of their sums."""
    array = as_numbers(values, name, axes)
    if (array < 0).any():
        raise ValueError(f"`{name}` has negative probabilities in {list_rows(array < 0)}.")
    mass = array.sum(-1, keepdims=True)
    wrong = np.abs(mass - 1) > _MASS_TOLERANCE
    if wrong.any():
        where = f" in {list_rows(wrong)}. Rows are parameter values and columns outcomes" if axes == 2 else ""
        raise ValueError(f"The probabilities in `{name}` sum to {mass[wrong][0]:.8g}, not 1{where}.")
    return array / mass


def require_same_rows(**tables: np.ndarray) -> None:
    if len({len(table) for table in tables.values()}) > 1:
        counts = " and ".join(f"`{name}` has {len(table)}" for name, table in tables.items())
        raise ValueError(f"There must be one row for each parameter value, but {counts}.")


def require_at_most(limit: int, what: str, **sizes: int) -> None:
    total = np.prod([float(size) for size in sizes.values()])
    if total > limit:
        product = " × ".join(f"{size:,} {name.replace('_', ' ')}" for name, size in sizes.items())
        raise ValueError(f"{what} is too large: {product} is {total:,.0f}, and the limit is {limit:,}.")


def ratio_classes(log_probs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Labels that join outcomes with the same likelihood ratios, and the first outcome with each label.

    The label is a minimal sufficient statistic. Every outcome must be possible under some parameter.
    """
    ratios = np.exp(log_probs - log_probs.max(0))
    # Equal columns have equal projections, and so are neighbours in this order.
    order = np.argsort(np.random.default_rng(0).uniform(1, 2, len(ratios)) @ np.log(ratios + 1e-250), kind="stable")
    left, right = ratios[:, order[:-1]], ratios[:, order[1:]]
    differs = np.any(np.abs(left - right) > _SAME_RATIO * np.maximum(left, right) + 1e-250, axis=0)
    labels = np.empty(len(order), int)
    labels[order] = np.concatenate([[0], np.cumsum(differs)])
    firsts = np.unique(labels, return_index=True)[1]
    return np.argsort(np.argsort(firsts))[labels], np.sort(firsts)


def pooled(probs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The experiment that observes only the label, a whole number from 0, of each outcome."""
    return np.stack([np.bincount(labels, row) for row in probs])


def reduced(probs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The minimal sufficient experiment and each outcome's place in it. Impossible outcomes join the first."""
    possible, labels = probs.any(0), np.zeros(probs.shape[1], int)
    with np.errstate(divide="ignore"):
        labels[possible] = ratio_classes(np.log(probs[:, possible]))[0]
    return pooled(probs, labels), labels


def smallest_maximum(worst: Any, groups: np.ndarray, extra: Any = None) -> tuple[np.ndarray, np.ndarray]:
    """Minimises the largest entry of `worst`·v over v ≥ 0, by HiGHS. Returns v and the rows' multipliers.

    The first entries of v sum to one within each of their `groups`. `extra` = (A, b) adds A·v ≤ b.
    """
    from scipy import optimize, sparse

    count, size = worst.shape
    matrix, bounds = (sparse.coo_array((0, size)), np.zeros(0)) if extra is None else extra
    upper = sparse.block_array([[sparse.coo_array(worst), -np.ones((count, 1))], [matrix, None]])
    sums = sparse.coo_array((np.ones(len(groups)), (groups, np.arange(len(groups)))), (groups.max() + 1, size + 1))
    # The interior-point method is the slower, but it finishes where the simplex method loses its basis.
    for method in ("highs-ds", "highs-ipm"):
        result = optimize.linprog(
            np.append(np.zeros(size), 1.0),
            upper,
            np.append(np.zeros(count), bounds),
            sums,
            np.ones(sums.shape[0]),
            bounds=np.array([[0.0, np.inf]] * size + [[-np.inf, np.inf]]),
            method=method,
            options={"presolve": False, "primal_feasibility_tolerance": 1e-9, "dual_feasibility_tolerance": 1e-9},
        )
        if result.status == 0:
            return np.maximum(result.x[:-1], 0.0), np.maximum(-result.ineqlin.marginals, 0.0)
    raise RuntimeError(f"HiGHS did not solve the linear program: {result.message}")
