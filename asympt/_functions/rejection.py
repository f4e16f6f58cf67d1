"""Rejection sampling of whole arrays, at little more than the cost of one proposal for each element."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from .._compiling.batching import any_in_batch
from .._compiling.elementary import log, polynomial

_ROWS = 16
_SINE = [(-1) ** k / math.factorial(2 * k + 1) for k in range(11)]


def normal_from(u: Array, v: Array) -> Array:
    """Box and Muller's transform. The sine is its series, which XLA vectorises and its own sine it does not."""
    angle = np.pi * (v - 0.5)
    return jnp.sqrt(-2 * log(u)) * angle * polynomial(_SINE, angle * angle)


@jax.jit
def threefry(k0: Array, k1: Array, x0: Array, x1: Array) -> tuple[Array, Array]:
    """JAX's generator, Threefry-2x32-20 (Salmon et al., 2011). Unlike JAX's loop, this form runs in registers."""
    keys = k0, k1, k0 ^ k1 ^ np.uint32(0x1BD11BDA)
    x0, x1 = x0 + k0, x1 + k1
    for i in range(1, 6):
        for turn in (13, 15, 26, 6) if i % 2 else (17, 29, 16, 24):
            x0 = x0 + x1
            x1 = x0 ^ ((x1 << turn) | (x1 >> (32 - turn)))
        x0, x1 = x0 + keys[i % 3], x1 + keys[(i + 1) % 3] + i
    return x0, x1


def _uniform_at(words: Array, first: Array, second: Array) -> Array:
    """The uniform on the open interval (0, 1) that belongs to a pair of counters."""
    high, low = (x.astype(np.uint64) for x in threefry(words[:1], words[1:], first, second))
    # 52 random bits under the exponent of 1.
    bits = (high << 20) | (low >> 12) | np.uint64(1023 << 52)
    return lax.bitcast_convert_type(bits, np.float64) - (1 - 2.0**-53)


def _uniforms_at(words: Array, branch: int, places: Array, number: Array | int, count: int) -> list[Array]:
    """`count` uniforms for each place, in round `number`."""
    return [_uniform_at(words, places, jnp.uint32((branch << 16) + number * count + j)) for j in range(count)]


class Stream(NamedTuple):
    """A Threefry key, and a branch of its counters. Unlike a JAX key, it costs nothing to split."""

    words: Array
    branch: int

    @classmethod
    def of(cls, key: Array) -> "Stream":
        words = jax.random.key_data(key)
        # Far from the counters with which JAX splits the same key.
        return cls(words if words.shape == (2,) else jax.random.bits(key, (2,), np.uint32), 2**10)

    def split(self) -> tuple["Stream", "Stream"]:
        return self._replace(branch=2 * self.branch), self._replace(branch=2 * self.branch + 1)

    def uniforms(self, shape: tuple[int, ...], count: int = 1) -> list[Array]:
        places = jnp.arange(math.prod(shape), dtype=np.uint32)
        return [u.reshape(shape) for u in _uniforms_at(self.words, self.branch, places, 0, count)]


def uniform(key: Array, shape: Sequence[int]) -> Array:
    """Uniform on (0, 1), with neither end."""
    return Stream.of(key).uniforms(tuple(shape))[0]


def jax_uniform(key: Array, n: int) -> Array:
    """The numbers of `jax.random.uniform` for a Threefry key, moved half a step off 0, and computed faster."""
    return _uniform_at(Stream.of(key).words, jnp.uint32(0), jnp.arange(n, dtype=np.uint32))


@functools.cache
def _column_sampler(propose: Callable[..., Array], count: int, rows: int, branch: int) -> Callable[..., Array]:
    """Fills (rows, …) from two key words and each column's first place. All arguments broadcast to that shape."""

    @custom_vmap
    def fill(words: Array, places: Array, *grids: Array) -> Array:
        row = np.arange(rows, dtype=np.uint32).reshape(-1, *[1] * (places.ndim - 1))

        def another_round(state: tuple[Array, ...]) -> tuple[Array, ...]:
            # A proposal is placed in the next round; in the same one, XLA would compute it again for every row.
            number, draws, waiting, proposed = state
            draws = jnp.where(row == waiting, proposed, draws)
            waiting = jnp.min(jnp.where(jnp.isnan(draws), row, np.uint32(rows)), axis=0, keepdims=True)
            chosen = [jnp.take_along_axis(g, waiting, 0, mode="clip") if len(g) > 1 else g for g in grids]
            return number + 1, draws, waiting, propose(*_uniforms_at(words, branch, places, number, count), *chosen)

        draws = propose(*_uniforms_at(words, branch, places + row, 0, count), *grids)
        start: tuple[Array, ...] = jnp.int32(1), draws, jnp.zeros(draws[:1].shape, np.uint32), draws[:1]
        # The cap is never met by a proposal that can be accepted; it turns one that cannot into NaN.
        running = lambda state: jnp.any(state[2] < rows) & (state[0] < 100 * _ROWS)
        return lax.while_loop(running, another_round, start)[1]

    @fill.def_vmap
    def as_more_columns(batching: int, batched: list[bool], *args: Array) -> tuple[Array, bool]:
        # The longest axis goes last, where it fills the processor's vectors.
        axis = -1 if batching >= max(x.shape[-1] for x in args) else 1
        moved = [jnp.moveaxis(x if b else x[None], 0, axis) for x, b in zip(args, batched, strict=True)]
        return jnp.moveaxis(fill(*moved), axis, 0), True

    return fill


def until_accepted(
    stream: Stream, shape: tuple[int, ...], propose: Callable[..., Array], uniforms: int, parameters: Sequence[Array]
) -> Array:
    """For each element, the first value of `propose(*uniforms, *parameters)` that is not NaN.

    The elements are laid out in columns. After one proposal for all, each round makes one more for the first
    element of each column that still waits, so it costs a fraction of the first. Columns do not affect each
    other, so a draw does not depend on the batch that it is in.
    """
    size = math.prod(shape)
    if not size:
        return jnp.zeros(shape)
    columns = -(-size // _ROWS)
    rows = -(-size // columns)

    def laid_out(parameter: Array) -> Array:
        if parameter.size == 1:
            return parameter.reshape(1, 1)
        flat = jnp.broadcast_to(parameter, shape).ravel()
        return jnp.pad(flat, (0, rows * columns - size), mode="edge").reshape(rows, columns)

    places = rows * jnp.arange(columns, dtype=np.uint32)[None]
    fill = _column_sampler(propose, uniforms, rows, stream.branch)
    draws = fill(stream.words[:, None], places, *map(laid_out, parameters))
    return draws.ravel()[:size].reshape(shape)


def where_needed(needed: Array, draw: Callable[[], Array], otherwise: Array) -> Array:
    """`draw()` where it is `needed`, computed only if some element in the batch needs it."""
    return lax.cond(any_in_batch(jnp.any(needed)), lambda: jnp.where(needed, draw(), otherwise), lambda: otherwise)
