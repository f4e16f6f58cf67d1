"""Random keys: replicate r's depend only on the seed, the cell's values and r."""

import hashlib
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import jax
import numpy as np
from jax import Array

MAX_REPS = 2**32


def stream_roots(seed: int, labels: Mapping[str, str]) -> np.ndarray:
    """Raw keys, (2, 2), of a cell's stream for data and its stream for estimators."""
    if not isinstance(seed, Integral):
        raise TypeError(f"`seed` must be a whole number, not {seed!r}.")
    digest = hashlib.sha256(repr((int(seed), sorted(labels.items()))).encode()).digest()
    return np.frombuffer(digest[:16], "<u4").reshape(2, 2).astype(np.uint32)


def replicate_key(root: Any, number: Any) -> Array:
    # Only threefry gives the same numbers whatever the size of the batch.
    return jax.random.fold_in(jax.random.wrap_key_data(root, impl="threefry2x32"), number)
