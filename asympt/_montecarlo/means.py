"""The mean of a random vector at each of several parameter values, without keeping the replicates."""

import functools
from collections.abc import Callable
from numbers import Integral

import numpy as np
from jax import Array

from .._compiling.precision import require_float64
from .engine import Engine
from .measures import mean_from
from .streams import MAX_REPS, replicate_key, stream_roots
from .tally import merge, moments
from .workers import run_chunks


def simulated_means(
    draw: Callable[[Array, Array, Array], Array], points: np.ndarray, reps: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Means of `draw(data_key, other_key, point)` and their Monte Carlo errors, a row for each point.

    Every point sees the same keys.
    """
    require_float64()
    if not isinstance(reps, Integral) or not 2 <= reps <= MAX_REPS:
        raise ValueError(f"`reps` must be a whole number from 2 to {MAX_REPS:,}, not {reps!r}.")
    roots = stream_roots(seed, {})

    def replicate(number: Array, roots: Array, point: Array) -> Array:
        return draw(replicate_key(roots[0], number), replicate_key(roots[1], number), point)

    engine = Engine(replicate, [roots, points[0]])

    def at(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        tallies = (moments(rows.T) for _, rows in run_chunks(engine, [roots, point], reps))
        return mean_from(functools.reduce(merge, tallies))

    with np.errstate(invalid="ignore"):
        means, errors = zip(*map(at, points), strict=True)
    return np.array(means), np.array(errors)
