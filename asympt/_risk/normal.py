"""The mean of a loss under a normal law."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._inputs.layout import Layout
from .._integration.points import sobol_points
from .._laws.standard_normal import standard_normal
from .grids import on_grid
from .number import Number

_POINTS, _GROUPS = 2**14, 8


def normal_risk(loss: Callable[[Any], Any], root: np.ndarray, layout: Layout) -> Number:
    """E `loss`(`root`·Z) for standard normal Z, where the error has this `layout` and `root` may have fewer columns."""
    from scipy.special import ndtri

    size = root.shape[1]

    def values(errors: np.ndarray) -> np.ndarray:
        found = np.asarray(on_grid(loss, errors, layout), float)
        if found.size != len(errors):
            raise ValueError(f"`loss` must return one number, but it returns shape {found.shape[1:]}.")
        return found.ravel()

    def draws(seed: int) -> np.ndarray:
        return ndtri(sobol_points(size, _POINTS, seed)) @ root.T

    a, b = 2 * draws(0), draws(1)
    at_a, mirrored, at_b, between = map(values, (a, -a, b, (a + b) / 2))
    larger, even = np.maximum(at_a, at_b), np.allclose(at_a, mirrored, 1e-9, 1e-12 * np.median(np.abs(at_a)))
    if not even or np.any(between > larger + 1e-9 * abs(larger)):
        raise ValueError("`loss` must be bowl-shaped: the same at e and −e, and never higher between two points.")
    if size == 1:
        found = standard_normal().expect(lambda z, column: loss(layout.unravel(column * z)), root[:, 0])
        if not np.all(found.ok):
            raise ValueError("The loss has no finite mean under the normal law.")
        return Number(np.asarray(found.value).item(), np.asarray(found.error).item())
    means = [values(draws(seed)).mean() for seed in range(_GROUPS)]
    return Number(float(np.mean(means)), float(np.std(means, ddof=1) / math.sqrt(_GROUPS)))
