"""A user's function of the parameters, evaluated at each point of a grid."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .._compiling.closure import close
from .._compiling.staging import staged
from .._derivatives.mistakes import must_trace
from .._inputs.data import list_rows
from .._inputs.layout import Layout, ravel

Target = Callable[[Any], Any] | None


def as_numbers(values: Any, name: str, axes: int) -> np.ndarray:
    try:
        array = np.asarray(values, float)
    except (TypeError, ValueError):
        raise TypeError(f"`{name}` must be a rectangular array of numbers, with none missing.") from None
    if array.ndim != axes or not array.size:
        kind = "a list of numbers" if axes == 1 else "a table with a row for each parameter value"
        raise ValueError(f"`{name}` must be {kind}, but it has shape {array.shape}.")
    if not np.isfinite(array).all():
        raise ValueError(f"`{name}` has NaN or infinite values in {list_rows(~np.isfinite(array))}.")
    return array


@staged
def map_rows(function: Any, rows: Any) -> Any:
    """`vmap`, compiled once for a `function` that is a pytree, such as a `Closure`."""
    return jax.vmap(function)(rows)


@must_trace("function")
def on_grid(fn: Callable[[Any], Any], points: np.ndarray, layout: Layout) -> Any:
    """`fn` at each point, stacked."""
    closure = close(lambda theta: fn(layout.unravel(theta)), points[0])
    return jax.tree.map(np.asarray, map_rows(closure, points))


def target_table(target: Target, points: np.ndarray, layout: Layout) -> tuple[np.ndarray, Layout]:
    if target is None:
        return points, layout
    values = on_grid(target, points, layout)
    flat = np.column_stack([leaf.reshape(len(points), -1) for leaf in jax.tree.leaves(values)])
    return as_numbers(flat, "target", 2), ravel(jax.tree.map(lambda leaf: leaf[0], values), "target")[1]
