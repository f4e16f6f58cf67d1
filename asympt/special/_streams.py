"""A stream of random numbers for each element of an array, and rejection sampling on such streams.

A stream is a 64-bit seed, and its numbers are those of SplitMix64: Steele, Lea and Flood (2014), *Fast
splittable pseudorandom number generators*. Number k is a few integer operations on the seed and k, so an
element's draw is the same however many tries its neighbours need.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from .._numerics.elementary import log, polynomial
from .._numerics.precision import require_float64

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_SINE = [(-1) ** k / math.factorial(2 * k + 1) for k in range(11)]
# Elements that are retried together. They stay in the cache, and wait only for the unluckiest among them.
_BLOCK = 1024


def number(seeds: Array, position: Any) -> Array:
    """64 random bits from each stream, which also serve as the seed of another stream."""
    z = seeds + (jnp.asarray(position, jnp.uint64) + 1) * _GOLDEN
    z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> 31)


def streams(key: Array, shape: int | Sequence[int] | None, *parameters: Any) -> list[Array]:
    """A seed for each element, and then the parameters, all of `shape` or else of their common shape."""
    require_float64()
    words = jax.random.key_data(key).astype(jnp.uint64)
    if words.ndim != 1:
        raise ValueError(f"A sampler takes one key, not an array of shape {words.shape[:-1]}. Use jax.vmap.")
    arrays = [jnp.asarray(parameter, float) for parameter in parameters]
    if shape is None:
        shape = jnp.broadcast_shapes(*(array.shape for array in arrays))
    shape = tuple(np.atleast_1d(np.asarray(shape, int)).tolist())
    seed = jnp.zeros((), jnp.uint64)
    for i in range(0, len(words), 2):
        seed = number(seed ^ (words[i] << 32 | words[i + 1]), 0)
    seeds = number(seed, jnp.arange(math.prod(shape), dtype=jnp.uint64).reshape(shape))
    return [seeds, *(jnp.broadcast_to(array, shape) for array in arrays)]


def unit(seeds: Array, position: Any) -> Array:
    """Uniform on the midpoints of 2⁵² equal cells, so never 0 or 1."""
    from_one_to_two = (number(seeds, position) >> 12) | np.float64(1).view(np.uint64)
    return lax.bitcast_convert_type(from_one_to_two, jnp.float64) - (1 - 2.0**-53)


def polar(seeds: Array, position: Any) -> tuple[Array, Array]:
    """The squared length of a standard normal pair and the sine of its angle, from two of the numbers."""
    angle = math.pi * (unit(seeds, position + 1) - 0.5)
    return -2 * log(unit(seeds, position)), angle * polynomial(_SINE, angle * angle)


def gaussian(seeds: Array, position: Any) -> Array:
    square, sine = polar(seeds, position)
    return jnp.sqrt(square) * sine


def first_accepted(propose: Callable[[Array, Array], Array], seeds: Array, parameter: Array) -> Array:
    """For each element the first `propose(seed, parameter)` that is not NaN; 0 where the parameter is NaN."""

    def block(arrays: tuple[Array, Array]) -> Array:
        seeds, parameter = arrays

        def retry(state: tuple[Array, Array]) -> tuple[Array, Array]:
            tries, found = state
            return tries + 1, jnp.where(jnp.isnan(found), propose(number(seeds, tries), parameter), found)

        start = jnp.uint64(0), jnp.where(jnp.isnan(parameter), 0.0, np.nan)
        return lax.while_loop(lambda state: jnp.any(jnp.isnan(state[1])), retry, start)[1]

    @custom_vmap
    def run(seeds: Array, parameter: Array) -> Array:
        if seeds.size <= _BLOCK:
            return block((seeds, parameter))
        padding = 0, -seeds.size % _BLOCK
        blocks = tuple(jnp.pad(x.ravel(), padding, mode="edge").reshape(-1, _BLOCK) for x in (seeds, parameter))
        return lax.map(block, blocks).ravel()[: seeds.size].reshape(seeds.shape)

    @run.def_vmap
    def _(axis_size: int, in_batched: list[bool], *arrays: Array) -> tuple[Array, bool]:
        pairs = zip(arrays, in_batched, strict=True)
        return run(*(x if batched else jnp.broadcast_to(x, (axis_size, *x.shape)) for x, batched in pairs)), True

    return run(seeds, lax.stop_gradient(parameter))
