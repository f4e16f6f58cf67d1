"""Compares the slopes of a function with its differences."""

import jax.numpy as jnp
import numpy as np
from jax import Array

# Boole's rule: the weights of five equally spaced points in a mean.
BOOLE = np.array([7, 32, 12, 32, 7]) / 90
# The share of a value that may be rounding error, after a long computation.
_ROUNDING = 1e-13


def unexplained(values: Array, slopes: Array, step: Array | float) -> Array:
    """For each interval between points `step` apart, how far its secant lies outside the slopes at its two ends.

    Curvature and kinks leave nothing, since the secant is then between them. A jump or a wrong slope leaves its size.
    """
    secants, rounding = (values[1:] - values[:-1]) / step, _ROUNDING * jnp.abs(values[1:]) / step
    lowest, highest = jnp.minimum(slopes[1:], slopes[:-1]), jnp.maximum(slopes[1:], slopes[:-1])
    return secants - jnp.clip(secants, lowest - rounding, highest + rounding)
