"""Nulls on a boundary: the alternative is a cone, and the statistic's law is a mixture of χ² laws.

Self and Liang (1987), *Asymptotic properties of maximum likelihood estimators and likelihood ratio tests under
nonstandard conditions*. Throughout, `sides[j]` is +1 if restriction j can only be exceeded, −1 if it can only be
undercut, and 0 if it is not on a boundary.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._compiling import batching
from .._numerics.linalg import positive_inverse, unit_diagonal, with_identity
from .references import chi2_tail, normal_points

_POINTS = 2**14


def project(z: Array, variance: Array, sides: Array) -> Array:
    """The point of the cone that is nearest to `z`, in the metric of the inverse of `variance`."""
    if len(z) == 1:
        return jnp.where(z * sides < 0, 0.0, z)

    def refine(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        _, held, _, count = state
        push = positive_inverse(with_identity(variance, held))[0] @ jnp.where(held, -z, 0.0)
        point = jnp.where(held, 0.0, z + variance @ push)
        wrong = jnp.where(held, push, point) * sides < 0
        # Changing only the first wrong coordinate cannot cycle (Murty, 1974).
        return point, held ^ (wrong & (jnp.arange(len(z)) == jnp.argmax(wrong))), jnp.any(wrong), count + 1

    start = z, z * sides < 0, jnp.array(True), jnp.array(0)
    return lax.while_loop(lambda state: state[2] & (state[3] < 50 * len(z)), refine, start)[0]


def _exact_weights(correlation: Array, count: Array) -> Array:
    """The chances that 0 to 3 coordinates are positive after projection, for the first `count` ≤ 3 of them."""

    def angles(matrix: Array) -> Array:
        return jnp.arcsin(jnp.clip(jnp.stack([matrix[0, 1], matrix[0, 2], matrix[1, 2]]), -1.0, 1.0))

    own, dual = angles(correlation), angles(unit_diagonal(positive_inverse(correlation)[0])[0])
    both = 0.25 + own[0] / (2 * np.pi)
    every, none = 0.125 + jnp.sum(own) / (4 * np.pi), 0.125 + jnp.sum(dual) / (4 * np.pi)
    table = [[1, 0, 0, 0], [0.5, 0.5, 0, 0], [0.5 - both, 0.5, both, 0], [none, 0.5 - every, 0.5 - none, every]]
    return jnp.array(table)[jnp.minimum(count, 3)]


def mixture_weights(variance: Array, sides: Array, most: int) -> Array:
    """Entry i is the chance that i of the restrictions on a boundary, of which there are at most `most`, leave it."""
    count = jnp.sum(sides != 0)
    if most == 1:
        return jnp.stack([1 - 0.5 * count, 0.5 * count])
    first = jnp.argsort(sides == 0, stable=True)[:most]
    signs, size = sides[first], max(most, 3)
    correlation = unit_diagonal(variance)[0][first][:, first] * jnp.outer(signs, signs)
    correlation = jnp.eye(size).at[:most, :most].set(with_identity(correlation, signs != 0))
    exact = jnp.pad(_exact_weights(correlation[:3, :3], count), (0, size - 3))[: most + 1]
    if most <= 3:
        return exact

    def counted() -> Array:
        def positives(z: Array) -> Array:
            return jnp.sum((project(z, correlation, jnp.abs(signs)) > 0) & (signs != 0))

        points = normal_points(_POINTS, most) @ jnp.linalg.cholesky(correlation).T
        return jnp.mean(jax.nn.one_hot(lax.map(positives, points, batch_size=256), most + 1, dtype=float), 0)

    return lax.cond(batching.any_in_batch(count > 3), lambda: jnp.where(count > 3, counted(), exact), lambda: exact)


def mixture_tail(x: Array, variance: Array, sides: Array, most: int, denominator_df: Array | None) -> Array:
    """The upper tail at `x` of the statistic for all the restrictions, whose estimates have `variance`."""
    if not most:
        return chi2_tail(x, len(sides), denominator_df)
    tails = chi2_tail(x, jnp.sum(sides == 0) + jnp.arange(most + 1), denominator_df)
    return jnp.where(x <= 0, 1.0, mixture_weights(variance, sides, most) @ tails)
