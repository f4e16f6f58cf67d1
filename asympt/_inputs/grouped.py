"""Panels: each group of rows as one masked row."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from .._compiling.staging import is_traced
from .aliases import DataLike
from .data import MASK, Column, Data, MaskOfPadding, as_table
from .labels import label_codes

# Padding may multiply the rows by this much, or bring them to `_ALWAYS_ALLOWED`.
_MAX_GROWTH = 20
_ALWAYS_ALLOWED = 2**20


@dataclass(frozen=True, eq=False)
class _GroupedColumn(Column):
    """`flat[index]`, gathered only if it is read. It is NaN unless traced ids are `valid` for the stated shape."""

    flat: Any = None
    index: Any = None
    valid: Any = True
    # The id of each group.
    groups: Any = None

    @property
    def indexes(self) -> list[tuple[str, Any]]:
        return []

    def require_paired_with(self, index: Any, name: str) -> None:
        """A series must be indexed by the groups' ids in their order, or only by its own positions."""
        if self.groups is None or is_traced(self.groups):
            return
        given, ids = index.tolist(), list(self.groups)
        if given != ids and (given != list(range(len(given))) or set(given) == set(ids)):
            raise ValueError(
                f"The pandas index of {name!r} is not the groups' `labels` in their order, so it is unclear which "
                "value belongs to which group. Use .loc[grouped.labels], or .to_numpy() to pair them by position."
            )

    def _gather(self, cells: Any) -> Any:
        if not is_traced(self.index):
            return cells[self.index]
        cells = jnp.asarray(cells)[self.index]
        return jnp.where(self.valid, cells, np.nan) if cells.dtype.kind == "f" else cells

    def cells(self, *, labels: bool = False) -> Any:
        return self._gather(self.flat.cells(labels=labels))

    def read(self, dtype: Any = float) -> Any:
        return self._gather(self.flat.read(dtype))

    @property
    def traced(self) -> bool:
        return self.flat.traced or is_traced(self.index)

    @property
    def exact_dtype(self) -> np.dtype:
        return np.dtype(self.flat.exact_dtype)


def _refuse_growth(rows: int, groups: int, largest: int) -> None:
    if groups * largest > max(_MAX_GROWTH * rows, _ALWAYS_ALLOWED):
        raise ValueError(
            f"The panel is too unbalanced: padding {groups:,} groups to the largest, of {largest:,} rows, would turn "
            f"{rows:,} rows into {groups * largest:,}, and the limit is {_MAX_GROWTH} times as many. Check that the "
            "largest group is not a code for a missing id. If the rows' terms simply add up, fit them ungrouped "
            "with cov=ap.Cluster(ids)."
        )


class Grouped(Data):
    """A frame, dict of columns or `Data`, with each group of rows made into one row.

    In a row, each column has a new first axis as long as the largest group, in the data's order, and `row["mask"]`
    is true for the group's own entries. The rest repeat its first, so they are finite. The function must leave them
    out, and a fit refuses one that does not.

    Args:
        data: A frame, a dict of columns or a `Data`.
        by: The name of the column of group ids, or an id for every row.
        shape: The number of groups, and a size that none exceeds. Traced ids need it, and a fit to ids that break
            it has the status INVALID_DATA.

    Attributes:
        labels: The id of each group, in the order of the new rows.

    Examples:
        >>> panel = ap.Grouped({"id": [1, 1, 2, 3], "y": [1.0, 2.0, 3.0, 6.0]}, by="id")
        >>> pooled = ap.Criterion(lambda mu, row: -jnp.sum(jnp.where(row["mask"], (row["y"] - mu) ** 2, 0)))
        >>> fit = ap.fit(pooled, panel, 0.0)
        >>> fit.n, round(float(fit.params), 6)
        (3, 3.0)
    """

    def __init__(self, data: DataLike, by: Any, *, shape: tuple[int, int] | None = None) -> None:
        table = as_table(data)
        if not isinstance(table.tree, dict) or not all(isinstance(c, Column) for c in table.tree.values()):
            raise TypeError("`Grouped` needs a data frame, a dict of columns or an ap.Data.")
        if MASK in table.tree:
            raise ValueError(f"`Grouped` adds a column {MASK!r}, but the data have one already. Rename it.")
        ids = table.aligned(by, "group ids").cells(labels=True)
        codes = label_codes(ids)
        order: Any
        sizes: Any
        valid: Any = True
        if is_traced(codes):
            if shape is None:
                raise TypeError(
                    "The group ids are traced, so the size of the result is unknown. Give them as a NumPy array, "
                    "or pass shape=(number of groups, size of the largest)."
                )
            order = jnp.argsort(codes, stable=True)
            opens = jnp.diff(codes[order], prepend=-1) != 0
            first = jnp.flatnonzero(opens, size=shape[0], fill_value=table.n)
            sizes = jnp.diff(first, append=table.n)
            valid = (jnp.sum(opens) == shape[0]) & (jnp.max(sizes) <= shape[1])
        else:
            order, sizes = np.argsort(codes, kind="stable"), np.bincount(codes)
            first, found = np.cumsum(sizes) - sizes, (len(sizes), int(sizes.max()))
            if shape is not None and (shape[0] != found[0] or shape[1] < found[1]):
                raise ValueError(f"`shape` is {shape}, but there are {found[0]} groups of up to {found[1]} rows.")
            shape = shape or found
        _refuse_growth(table.n, *shape)

        steps = np.arange(shape[1])[None, :]
        mask = (sizes[:, None] > steps) & valid
        index = order[first[:, None] + mask * steps]
        self.labels = ids[index[:, 0]]
        self.columns = {
            key: _GroupedColumn(
                c.name, None, (*shape, *c.shape[1:]), c.parts, c, index, valid, self.labels, coding=c.coding
            )
            for key, c in table.tree.items()
        }
        kind = Column if shape[0] * shape[1] == table.n else MaskOfPadding
        self.columns[MASK] = kind(MASK, mask, tuple(shape))
