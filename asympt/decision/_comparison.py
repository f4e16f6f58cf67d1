"""Le Cam's comparison of finite experiments."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ._tables import as_probabilities, pooled, reduced, require_at_most, require_same_rows, smallest_maximum

MAX_KERNEL_COEFFICIENTS = 300_000
_MAX_KERNEL = 20_000_000


class Deficiency(float):
    """The deficiency, as a float.

    Attributes:
        kernel: The Markov kernel that attains it.
        lower: A proven lower bound.
    """

    kernel: np.ndarray
    lower: float


class StandardMeasure(NamedTuple):
    """The law of an experiment's likelihood vector.

    Attributes:
        points: Each row is a vector of likelihoods over their mean.
        weights: The probability of each row under the mean law.
    """

    points: np.ndarray
    weights: np.ndarray


def _best_kernel(p: np.ndarray, q: np.ndarray) -> tuple[np.ndarray, float]:
    from scipy import sparse

    (count, sources), targets = p.shape, q.shape[1]
    require_at_most(
        MAX_KERNEL_COEFFICIENTS,
        "The linear program",
        parameters=count,
        distinct_outcomes=sources,
        target_outcomes=targets,
    )
    # The variables are the kernel and then the excess of pK over q, whose sum is the total variation.
    excess = sparse.hstack([sparse.kron(p, sparse.eye_array(targets)), -sparse.eye_array(q.size)])
    sums = sparse.kron(sparse.eye_array(count), np.ones((1, targets)))
    worst = sparse.hstack([sparse.coo_array((count, sources * targets)), sums])
    values, duals = smallest_maximum(worst, np.repeat(np.arange(sources), targets), (excess, q.ravel()))
    kernel = values[: sources * targets].reshape(sources, targets)
    # The duals are a prior times a loss in [0, 1], for which observing p is worse than observing q by this much.
    prior = duals[:count, None]
    weighted_loss = np.minimum(duals[count:].reshape(q.shape), prior) / prior.sum()
    lower = (p.T @ weighted_loss).min(1).sum() - np.sum(q * weighted_loss)
    return kernel / kernel.sum(1, keepdims=True), max(float(lower), 0.0)


def deficiency(p: ArrayLike, q: ArrayLike) -> Deficiency:
    """δ(p, q) = min over Markov kernels K of max over θ of TV(p[θ]·K, q[θ]).

    It is the most that observing p instead of q can add to the risk under any loss in [0, 1], and so 0 if
    p is at least as informative. Le Cam (1964), *Sufficiency and approximate sufficiency*.

    Args:
        p: An experiment: probabilities with a row for each parameter value and a column for each outcome.
        q: Another experiment, with the same parameter values.

    Returns:
        A float that also has the `kernel` that attains it and a proven `lower` bound.

    Examples:
        >>> import asympt as ap
        >>> round(ap.decision.deficiency([[0.8, 0.2], [0.2, 0.8]], [[0.9, 0.1], [0.1, 0.9]]), 6)
        0.1
    """
    p, q = as_probabilities(p, "p"), as_probabilities(q, "q")
    require_same_rows(p=p, q=q)
    require_at_most(_MAX_KERNEL, "The kernel", outcomes=p.shape[1], target_outcomes=q.shape[1])
    (small_p, sources), (small_q, targets) = reduced(p), reduced(q)
    kernel, lower = _best_kernel(small_p, small_q)
    kernel = kernel[np.ix_(sources, targets)] * (q.sum(0) / small_q.sum(0)[targets])
    result = Deficiency(np.abs(p @ kernel - q).sum(1).max() / 2)
    result.kernel, result.lower = kernel, min(lower, float(result))
    return result


def le_cam_distance(p: ArrayLike, q: ArrayLike) -> float:
    """Δ(p, q) = max(δ(p, q), δ(q, p)), which is 0 if and only if the experiments are equivalent.

    Args:
        p: An experiment: probabilities with a row for each parameter value and a column for each outcome.
        q: Another experiment, with the same parameter values.

    Returns:
        The larger of the two deficiencies.

    Examples:
        >>> import asympt as ap
        >>> round(ap.decision.le_cam_distance([[0.9, 0.1], [0.1, 0.9]], [[0.8, 0.2], [0.2, 0.8]]), 6)
        0.1
    """
    return float(max(deficiency(p, q), deficiency(q, p)))


def is_sufficient(probs: ArrayLike, statistic: ArrayLike, *, tolerance: float = 1e-9) -> bool:
    """Whether the law of the outcome given `statistic` is free of θ.

    Args:
        probs: `probs[θ, x]` is the probability of outcome x, with a row for each parameter value.
        statistic: A label, or a row of labels, for each outcome.
        tolerance: Each parameter's law must be restored from the statistic to within this, in total variation.

    Returns:
        True if the statistic is sufficient.

    Examples:
        >>> import asympt as ap
        >>> two_tosses = [[0.25, 0.25, 0.25, 0.25], [0.04, 0.16, 0.16, 0.64]]
        >>> ap.decision.is_sufficient(two_tosses, [0, 1, 1, 2])
        True
    """
    probs, values = as_probabilities(probs, "probs"), np.asarray(statistic)
    if values.ndim == 0 or len(values) != probs.shape[1]:
        raise ValueError(f"`statistic` needs a value for each of {probs.shape[1]} outcomes, not shape {values.shape}.")
    if values.dtype.kind == "f":
        if np.isnan(values).any():
            raise ValueError("`statistic` has NaN values.")
        # Sums of the same numbers in another order differ in their last digits.
        order = np.sort(values[np.isfinite(values)])
        cuts = order[1:][np.diff(order) > 1e-12 * np.maximum(np.abs(order[1:]), np.median(np.abs(order)))]
        values = np.where(np.isfinite(values), np.searchsorted(cuts, values, "right"), values)
    labels = np.unique(values.astype(str).reshape(len(values), -1), axis=0, return_inverse=True)[1].ravel()
    induced = pooled(probs, labels)[:, labels]
    restored = induced * (probs.sum(0) / np.maximum(induced.sum(0), np.finfo(float).tiny))
    return bool(np.abs(restored - probs).sum(1).max() / 2 <= tolerance)


def standard_measure(probs: ArrayLike) -> StandardMeasure:
    """The law of (p₁/p̄, …, pₘ/p̄) under p̄, the mean of the rows. Equivalent experiments have the same one.

    The points are distinct, sum to m and are sorted. Blackwell (1951), *Comparison of experiments*.

    Args:
        probs: `probs[θ, x]` is the probability of outcome x, with a row for each parameter value.

    Returns:
        The `points`, as rows, and their `weights`.

    Examples:
        >>> import asympt as ap
        >>> found = ap.decision.standard_measure([[0.75, 0.25], [0.25, 0.75]])
        >>> found.points.tolist(), found.weights.tolist()
        ([[0.5, 1.5], [1.5, 0.5]], [0.5, 0.5])
    """
    minimal = reduced(as_probabilities(probs, "probs"))[0]
    weights = minimal.mean(0)
    points = minimal / weights
    order = np.lexsort(points.round(9)[::-1])
    return StandardMeasure(points.T[order], weights[order])
