"""Quasi-random points for integrals in many dimensions, and the evaluation of a function at many points."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

MAX_SAMPLE_NUMBERS = 2**25
# Beyond this shape of the tail, no feasible sample gives a reliable mean.
MAX_PARETO_SHAPE = 0.7


def sobol_points(dimension: int, count: int, seed: int) -> np.ndarray:
    """At least `count` scrambled Sobol points strictly inside the unit cube."""
    from scipy.stats import qmc

    power = math.ceil(math.log2(count))
    if 2**power * dimension > MAX_SAMPLE_NUMBERS:
        raise ValueError(f"{2**power:,} draws of {dimension} numbers are beyond the limit of {MAX_SAMPLE_NUMBERS:,}.")
    return np.asarray(qmc.Sobol(dimension, seed=seed).random_base2(power)) + 2.0**-31


@functools.lru_cache(maxsize=4)
def student_points(dimension: int, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Draws z from a spherical Student's t, and the logs of their weights 1/(count·density)."""
    from scipy import special

    df, u = max(4, dimension), sobol_points(dimension + 1, count, seed)
    z = special.ndtri(u[:, 1:]) / np.sqrt(special.chdtri(df, u[:, :1]) / df)
    constant = math.lgamma((df + dimension) / 2) - math.lgamma(df / 2) - dimension / 2 * math.log(df * math.pi)
    return z, (df + dimension) / 2 * np.log1p(np.sum(z * z, 1) / df) - constant - math.log(len(z))


def tail_length(count: int) -> int:
    """How many of `count` values make up their tail, with the one at its threshold."""
    return int(min(count / 5, 3 * math.sqrt(count))) + 1


def pareto_shape(largest: Array) -> Array:
    """The shape k of a generalised Pareto law fitted to a tail, in falling order. Its moments below 1/k exist.

    Zhang and Stephens (2009), as used by Vehtari and others (2024), *Pareto smoothed importance sampling*.
    """
    size = len(largest) - 1
    excess, count = largest[:-1] - largest[-1], 30 + int(math.sqrt(size))
    rates = 1 / excess[0] + (1 - np.sqrt(count / (np.arange(count) + 0.5))) / (3 * excess[size - int(size / 4 + 0.5)])
    shapes = jnp.mean(jnp.log1p(-rates[:, None] * excess[None, :]), 1)
    rate = jax.nn.softmax(size * (jnp.log(-rates / shapes) - shapes - 1)) @ rates
    return (size * jnp.mean(jnp.log1p(-rate * excess)) + 5) / (size + 10)
