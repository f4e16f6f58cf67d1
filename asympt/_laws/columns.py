"""Data sets with columns added, replaced or dropped."""

import copy
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from .._compiling.staging import is_traced
from .._inputs.aliases import DataLike
from .._inputs.data import Column, Data, as_table


def with_columns(data: DataLike, columns: Mapping[Any, Any]) -> Any:
    """The table of `data` as a pytree, with `columns` added or replaced."""
    tree = as_table(data).tree
    if isinstance(tree, dict):
        return {**tree, **columns}
    if not isinstance(tree, tuple | list):
        raise ValueError(f"The data are a single array, so they cannot have a response {next(iter(columns))!r}.")
    if hasattr(tree, "_replace") and all(isinstance(name, str) for name in columns):
        return tree._replace(**columns)
    items = dict(enumerate(tree)) | dict(columns)
    if sorted(map(str, items)) != sorted(map(str, range(len(items)))):
        raise ValueError(f"The data are a sequence, so `response` must be a position in it, not {list(columns)}.")
    return getattr(tree, "_make", type(tree))([items[i] for i in range(len(items))])


def placeholder(name: Any, n: int, shape: tuple[int, ...] = (), dtype: Any = np.int64) -> Column:
    """A column that stands for a response. Whole numbers are read as floats unless they serve as an index."""
    return Column(str(name), np.broadcast_to(np.zeros((), dtype), (n, *shape)), (n, *shape))


def _cells(column: Column) -> Any:
    try:
        return column.cells()
    except (TypeError, ValueError):
        return None


def numeric_columns(tree: Any) -> Any:
    """A tree of columns as arrays. From a dict, those that are not valid numbers are dropped."""
    tree = jax.tree.map(lambda x: _cells(x) if isinstance(x, Column) else x, tree)
    return {name: column for name, column in tree.items() if column is not None} if isinstance(tree, dict) else tree


def with_draws(data: DataLike, draws: Mapping[Any, Array]) -> Any:
    """`data` with new columns, in its own form if it can hold them, and otherwise as its numeric arrays."""
    if data is None:
        return dict(draws)
    if not is_traced(draws):
        if type(data) is dict:
            return data | dict(draws)
        if isinstance(data, Data):
            data = copy.copy(data)
            data.columns = as_table(with_columns(data, draws)).tree
            return data
        if hasattr(data, "columns") and all(column.ndim == 1 for column in draws.values()):
            import narwhals as nw

            frame = nw.from_native(data, eager_only=True)
            series = [nw.new_series(k, np.asarray(v), backend=frame.implementation) for k, v in draws.items()]
            return frame.with_columns(*series).to_native()
    return numeric_columns(with_columns(data, draws))
