"""Pads samples to a few fixed lengths, so that a change in n seldom needs a new compilation."""

import gc
import math
from typing import Any

import jax
import numpy as np

_ALIGNMENT = 64


def padded_length(n: int) -> int:
    """At most twice n, and for large n within a few percent. The steps avoid round numbers."""
    step = 2 ** max(n.bit_length() - 5, 0) if n > 6144 else 384 * 2 ** max(math.ceil(math.log2(n / 384)), 0)
    return -(-n // step) * step


def pad_rows(column: Any, length: int, fill: Any = None) -> Any:
    """A copy of `column` with `length` rows, the new ones equal to `fill` or else to the first."""
    column = np.asarray(column)
    shape = (length, *column.shape[1:])
    size = math.prod(shape) * column.itemsize
    if size > 2**26:
        # JAX lets go of an earlier fit's copy only when Python collects garbage.
        gc.collect(0)
    # The CPU backend adopts an aligned buffer instead of copying it again.
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    first = -raw.ctypes.data % _ALIGNMENT
    padded = raw[first : first + size].view(column.dtype).reshape(shape)
    padded[: len(column)] = column
    padded[len(column) :] = column[0] if fill is None else fill
    return jax.device_put(padded, may_alias=True) if size > 2**20 else padded
