"""Choices and curves that several plots need."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._inputs.layout import not_found


def position(parameter: str | None, names: Sequence[str], candidates: Any) -> int:
    """Where `parameter` is among `names`. It may be left out if there is only one of the `candidates`."""
    if parameter is None:
        if len(candidates) != 1:
            raise ValueError(f"Say which `parameter` to plot: one of {names[:20]}.")
        return int(candidates[0])
    if parameter not in names:
        raise ValueError(not_found(parameter, names, "parameter"))
    return names.index(parameter)


def normal_density(x: np.ndarray, centre: float, sd: float) -> np.ndarray:
    return np.exp(-(((x - centre) / sd) ** 2) / 2) / (sd * np.sqrt(2 * np.pi))
