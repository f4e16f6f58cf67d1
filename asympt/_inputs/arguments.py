"""Checks on single numbers and on lists of parameter values."""

import math
from numbers import Integral
from typing import Any

import jax
import numpy as np

from .layout import Layout, ravel


def whole_number(value: Any, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"`{name}` must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def number_between(value: Any, name: str, lower: float, upper: float, *, closed: bool = False) -> float:
    """`value` as a finite float between the bounds, which it may equal only if they are `closed`."""
    if np.ndim(value) or np.asarray(value).dtype.kind not in "fiu":
        raise TypeError(f"`{name}` must be one real number, not {value!r}.")
    number = float(value)
    if not (math.isfinite(number) and (lower <= number <= upper if closed else lower < number < upper)):
        ends = "[" if closed and math.isfinite(lower) else "(", "]" if closed and math.isfinite(upper) else ")"
        raise ValueError(f"`{name}` must lie in {ends[0]}{lower:g}, {upper:g}{ends[1]}, but it is {number:g}.")
    return number


def parameter_grid(grid: Any, name: str) -> tuple[np.ndarray, Layout]:
    """Parameter values as the rows of a matrix, from a list of them or a dict of arrays with a common first axis."""
    if isinstance(grid, dict):
        grid = jax.tree.map(np.asarray, grid, is_leaf=lambda x: not isinstance(x, dict))
        lengths = {leaf.shape[0] for leaf in jax.tree.leaves(grid) if leaf.ndim}
        if len(lengths) != 1:
            raise ValueError(f"The arrays in `{name}` must have one common length, not {sorted(lengths)}.")
        grid = [jax.tree.map(lambda x, i=i: x[i] if x.ndim else x, grid) for i in range(lengths.pop())]
    elif hasattr(grid, "__array__"):
        grid = np.asarray(grid)
    if not isinstance(grid, list | tuple | range) and not getattr(grid, "ndim", 0):
        raise TypeError(f"`{name}` must be a list or array of parameter values, not {grid!r}.")
    if not len(grid):
        raise ValueError(f"`{name}` has no parameter values.")
    rows, layouts = zip(*(ravel(theta, name) for theta in grid), strict=True)
    if any(layout != layouts[0] for layout in layouts):
        raise ValueError(f"The values in `{name}` must all have the same names and shapes.")
    points = np.array(rows)
    if not np.isfinite(points).all():
        raise ValueError(f"Value {np.argmin(np.isfinite(points).all(1))} of `{name}` has NaN or infinite numbers.")
    return points, layouts[0]
