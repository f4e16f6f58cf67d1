"""Labels of clusters, groups and categories."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from .._compiling.staging import is_traced


def label_codes(labels: Any) -> Any:
    """Equal labels as equal integers from 0, below the number of rows."""
    if is_traced(labels):
        return jnp.searchsorted(jnp.sort(labels), labels).astype(int)
    if labels.dtype.kind in "iuf":
        return np.unique(labels, return_inverse=True)[1]
    import pandas as pd

    codes = pd.factorize(labels)[0]
    if np.any(codes < 0):
        raise ValueError(f"The labels are missing in row {np.argmax(codes < 0)}.")
    return codes
