"""Chooses the type in which a function sees each column, so that how the column is stored cannot change the result.

JAX adds two booleans as `or`, and takes `~` of 0 and 1 to be -1 and -2.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr

from .._inputs.data import Column
from .._jaxprs.truth_values import arithmetic_steps, inverts_integers, may_add_booleans

_FLOAT, _INTEGER = np.dtype(np.float64), np.dtype(np.int64)
_WRONG_TYPE = (TypeError, IndexError, ValueError)


def trace_in_floats(trace_with: Callable[[list[Any]], ClosedJaxpr], columns: Sequence[Column]) -> ClosedJaxpr:
    """`trace_with(dtypes)`, whose last arguments are the columns.

    Each is float64, unless the function can only use it as an index or a mask. A mask that it adds up is an integer.
    """
    try:
        return trace_with([_FLOAT] * len(columns))
    except _WRONG_TYPE:
        dtypes = [column.exact_dtype for column in columns]
        if all(dtype == _FLOAT for dtype in dtypes):
            raise
    try:
        closed = trace_with(dtypes)
    except _WRONG_TYPE:
        if np.dtype(bool) not in dtypes:
            raise
        dtypes = [_INTEGER if dtype.kind == "b" else dtype for dtype in dtypes]
        closed = trace_with(dtypes)

    def retyped(i: int, dtype: np.dtype) -> ClosedJaxpr | None:
        try:
            return trace_with([*dtypes[:i], dtype, *dtypes[i + 1 :]])
        except _WRONG_TYPE:
            return None

    read = {id(var) for eqn in closed.jaxpr.eqns for var in eqn.invars}
    used = [i for i, var in enumerate(closed.jaxpr.invars[-len(columns) :]) if id(var) in read]
    for i in used:
        if dtypes[i] != _FLOAT and (trial := retyped(i, _FLOAT)) is not None:
            closed, dtypes[i] = trial, _FLOAT
    for i in used:
        if dtypes[i].kind == "b" and may_add_booleans(closed):
            trial = retyped(i, _INTEGER)
            if trial is not None and arithmetic_steps(trial) > arithmetic_steps(closed):
                closed, dtypes[i] = trial, _INTEGER
    whole = [columns[i].name for i in used if dtypes[i] == _INTEGER]
    if whole and inverts_integers(closed):
        raise TypeError(
            f"it applies ~ to whole numbers, which turns 0 and 1 into -1 and -2, and it reads {whole} as such. "
            "Write `value == 0` in place of `~value`"
        )
    return closed
