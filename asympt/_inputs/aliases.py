"""Names for the forms that input takes. A pytree has no static type, so its names serve only the reader."""

from typing import Any, TypeAlias

Tree: TypeAlias = Any
"""A number, an array, or dicts, tuples and lists of those."""

Params: TypeAlias = Any
"""Parameters on their natural scale, as a pytree of numbers."""

FlatParams: TypeAlias = Any
"""The same as one vector: a NumPy array, a JAX array or a tracer."""

Constraints: TypeAlias = Any
"""A domain such as `ap.positive`, a pytree of domains by parameter, or None."""

Shift: TypeAlias = Any
"""A change of the parameters: a pytree like them, a flat vector, or a dict of some names, the others being 0."""

DataLike: TypeAlias = Any
"""An array, a data frame, or a pytree of arrays with a row for each observation."""

Row: TypeAlias = Any
"""One observation: the data's pytree, without the first axis of its arrays."""

ColumnName: TypeAlias = str | int
"""The name of a column, or its position if the data are a tuple."""
