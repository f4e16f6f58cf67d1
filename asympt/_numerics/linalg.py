"""Linear algebra on small matrices, arranged to be fast when batched."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# Up to this order, arithmetic across the batch beats one LAPACK call per matrix.
_SMALL = 20
# An inverse whose variance inflation factors exceed this has about four correct digits left.
MAX_INFLATION = 1e12


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` for a matrix and a matrix or vector; small ones stay in the surrounding loop."""
    if max(*a.shape, *b.shape) > _SMALL:
        return a @ b
    return jnp.sum(a * b[None, :], 1) if b.ndim == 1 else jnp.sum(a[:, :, None] * b[None], 1)


def diagonal(a: Array) -> Array:
    return jnp.sum(jnp.where(np.eye(len(a), dtype=bool), a, 0.0), 1)


def sandwich(outer: Array, inner: Array) -> Array:
    product = matmul(matmul(outer, inner), outer.T)
    return (product + product.T) / 2


def positive_inverse(a: Array) -> tuple[Array, Array]:
    """The inverse of symmetric `a`, and whether `a` is positive definite.

    If it is not, the inverse is that of a nearby matrix that is, and so still gives a direction of ascent.
    """
    size, original = len(a), jnp.abs(diagonal(a))
    if size > 2 * _SMALL:
        root = jnp.linalg.cholesky(a)
        definite = jnp.all(jnp.isfinite(root))
        root = jnp.where(definite, root, jnp.diag(jnp.sqrt(original * size)))
        return jax.scipy.linalg.cho_solve((root, True), jnp.eye(size)), definite

    def sweep(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, definite = state
        row = lax.dynamic_index_in_dim(a, k, keepdims=False)
        pivot, scale = (lax.dynamic_index_in_dim(v, k, keepdims=False) for v in (row, original))
        positive = pivot > 1e-14 * scale
        here = np.arange(size) == k
        ratio = jnp.where(here, -1.0, row) / jnp.where(positive, pivot, jnp.maximum(-pivot, 0.25 * scale))
        swept = jnp.where(here[:, None] | here[None, :], 0.0, a) - ratio[:, None] * jnp.where(here, -1.0, row)[None, :]
        return swept, definite & positive

    swept, definite = lax.fori_loop(0, size, sweep, (a, jnp.array(True)), unroll=size <= 3)
    return -swept, definite


def unit_diagonal(a: Array) -> tuple[Array, Array]:
    """`a` scaled on both sides to a diagonal of ±1 or 0, and the scale that was divided out."""
    scale = jnp.sqrt(jnp.abs(diagonal(a)))
    scale = jnp.where(scale > 0, scale, 1.0)
    return a / scale[:, None] / scale[None, :], scale


def with_identity(a: Array, keep: Array | None) -> Array:
    """`a` with the rows and columns outside `keep` replaced by those of the identity."""
    return a if keep is None else jnp.where(keep[:, None] & keep[None, :], a, np.eye(len(a)))


def irregular(size: int) -> np.ndarray:
    """A fixed vector with entries of size ½ to 1 and no pattern that a model's symmetry could share."""
    turns = np.arange(1, size + 1) * 0.6180339887498949 % 1
    return np.where(turns > 0.5, turns, turns - 1)
