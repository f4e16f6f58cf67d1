"""The two meanings of a row's weight."""

from typing import Any

import numpy as np

from .._compiling.record import Record
from .._compiling.staging import is_traced
from .._inputs.data import Table, list_rows


class Weights(Record):
    """`w` is a column name, or a non-negative number for every row."""

    w: Any


class Frequency(Weights):
    """Row i stands for wᵢ independent observations: every result is that of the data with the rows repeated.

    Args:
        w: A column name, or a non-negative number for every row.

    Examples:
        >>> import asympt as ap
        >>> mean = ap.LeastSquares(lambda mu, y: y - mu)
        >>> fit = ap.fit(mean, [1.0, 2.0, 6.0], 0.0, weights=ap.Frequency([1, 2, 3]))
        >>> print(f"{fit.params:.3f} {fit.se:.3f}")
        3.833 0.895
    """


class Sampling(Weights):
    """Row i is one observation, drawn with probability proportional to 1/wᵢ. The meat is Σ wᵢ²ψᵢψᵢᵀ.

    Args:
        w: A column name, or a non-negative number for every row.

    Examples:
        >>> import asympt as ap
        >>> mean = ap.LeastSquares(lambda mu, y: y - mu)
        >>> fit = ap.fit(mean, [1.0, 2.0, 6.0], 0.0, weights=ap.Sampling([1, 2, 3]))
        >>> print(f"{fit.params:.3f} {fit.se:.3f}")
        3.833 1.330
    """


def read_weights(weights: Any, table: Table) -> Any:
    if not isinstance(weights, Weights):
        raise TypeError(
            "Bare `weights` are ambiguous. Use ap.Frequency(w) if a row stands for w observations, or "
            "ap.Sampling(w) if w is an inverse sampling probability."
        )
    w = table.aligned(weights.w, "weights").read()
    if not is_traced(w):
        if np.any(w < 0):
            raise ValueError(f"The weights are negative in {list_rows(w < 0)}.")
        if not np.any(w):
            raise ValueError("The weights are all zero.")
    return w
