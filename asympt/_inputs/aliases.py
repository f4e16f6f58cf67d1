"""Names for the forms that input takes. A pytree has no static type, so its names serve only the reader."""

from typing import Any, TypeAlias

Tree: TypeAlias = Any
"""A number, an array, or dicts, tuples and lists of those."""

Params: TypeAlias = Any
"""Parameters on their natural scale, as a pytree of numbers."""

Shift: TypeAlias = Any
"""A change of the parameters: a pytree like them, a flat vector, or a dict of some names, the others being 0."""

DataLike: TypeAlias = Any
"""An array, a data frame, or a pytree of arrays with a row for each observation."""

ColumnName: TypeAlias = str | int
"""The name of a column, or its position if the data are a tuple."""
