"""Work that needs much memory for each row, done a few rows at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .closure import trace_once


def scan_rows(fn: Callable[[Any, Array], tuple[Any, Any]], rows: Any, weights: Array, length: int) -> tuple[Any, Any]:
    """`fn(rows, weights)` on chunks of at most `length` rows. Its first results are added, its second joined.

    The last chunk is filled up with copies of a row, of weight 0.
    """
    n = len(weights)
    if n <= length:
        return fn(rows, weights)
    count = -(-n // length)
    length = -(-n // count)

    def chunk(first: Array) -> tuple[Any, Any]:
        index = first + jnp.arange(length)
        taken, shares = jax.tree.map(lambda x: jnp.take(jnp.asarray(x), index, 0, mode="clip"), (rows, weights))
        return fn(taken, jnp.where(index < n, shares, 0.0))

    traced, shapes = trace_once(chunk, 0)

    def step(total: Any, first: Array) -> tuple[Any, Any]:
        added, kept = traced(first)
        return jax.tree.map(jnp.add, total, added), kept

    total, kept = lax.scan(step, jax.tree.map(jnp.zeros_like, shapes[0]), length * jnp.arange(count))
    return total, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:n], kept)
