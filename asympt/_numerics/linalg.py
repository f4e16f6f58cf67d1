"""Linear algebra on small matrices, arranged to be fast when batched."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from .._compiling.staging import laid_out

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


def _swept(a: Array) -> tuple[Array, Array]:
    """`positive_inverse` by Gauss–Jordan sweeps, of matrices that are stacked along any axes after the first two."""
    size, batch = len(a), (None,) * (a.ndim - 2)
    original = jnp.abs(jnp.sum(jnp.where(np.eye(size, dtype=bool)[:, :, *batch], a, 0.0), 1))

    def sweep(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        # Rows and columns rotate by one place each time, so that the pivot is always first and every index is fixed.
        a, definite = state
        pivot, scale = a[0, 0], lax.dynamic_index_in_dim(original, k, keepdims=False)
        positive = pivot > 1e-14 * scale
        row = jnp.concatenate([a[0, 1:], -jnp.ones_like(a[0, :1])])
        ratio = row / jnp.where(positive, pivot, jnp.maximum(-pivot, 0.25 * scale))[None]
        rest = jnp.pad(a[1:, 1:], [(0, 1)] * 2 + [(0, 0)] * len(batch))
        return rest - ratio[:, None] * row[None, :], definite & positive

    swept, definite = lax.fori_loop(0, size, sweep, (a, jnp.ones(a.shape[2:], bool)), unroll=size <= 3)
    return -swept, definite


_swept_in_batch = custom_vmap(_swept)


@_swept_in_batch.def_vmap
def _batch_last(axis_size: int, in_batched: list[bool], a: Array) -> tuple[tuple[Array, Array], tuple[bool, bool]]:
    # The batch then fills the vector registers, which a matrix's short rows do not.
    inverse, definite = _swept_in_batch(laid_out(jnp.moveaxis(a, 0, -1)))
    return (jnp.moveaxis(inverse, -1, 0), jnp.moveaxis(definite, -1, 0)), (True, True)


@jax.custom_jvp
def positive_inverse(a: Array) -> tuple[Array, Array]:
    """The inverse of symmetric `a`, and whether `a` is positive definite.

    If it is not, the inverse is that of a nearby matrix that is, and so still gives a direction of ascent.
    """
    if len(a) <= 2 * _SMALL:
        return _swept_in_batch(a)
    root = jnp.linalg.cholesky(a)
    definite = jnp.all(jnp.isfinite(root))
    root = jnp.where(definite, root, jnp.diag(jnp.sqrt(jnp.abs(diagonal(a)) * len(a))))
    return jax.scipy.linalg.cho_solve((root, True), jnp.eye(len(a))), definite


@positive_inverse.defjvp
def _positive_inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    inverse, definite = positive_inverse(*primals)
    return (inverse, definite), (-inverse @ tangents[0] @ inverse, np.zeros((), jax.dtypes.float0))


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
