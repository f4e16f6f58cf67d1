"""Whether draws that were made elsewhere come from the posterior. All is on the unconstrained scale."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._fitting.parameter_density import Nodes, ParameterDensity, moments
from .._numerics.chunks import map_points

# Gelman and Rubin's limit, on this many consecutive parts of the draws.
_MAX_R_HAT, _PARTS = 1.1, 8
# How far the centre may be off in standard deviations, or the spread as a share, besides Monte Carlo errors.
_TOLERANCE, _ERRORS = 0.3, 4


def _parts_agree(z: Array) -> Array:
    """Split R̂ of the ranks, which heavy tails do not upset. Parts of fewer than 25 draws would often fail by chance."""
    count = min(_PARTS, len(z) // 25)
    if count < 2:
        return jnp.array(True)
    ranks = jax.vmap(lambda x: jnp.searchsorted(jnp.sort(x), x, method="sort"), 1, 1)(z).astype(float)
    parts = ranks[: len(z) // count * count].reshape(count, -1, z.shape[1])
    return jnp.all(jnp.var(ranks, 0) <= _MAX_R_HAT**2 * jnp.mean(jnp.var(parts, 1), 0))


def _match_slopes(density: ParameterDensity, z: Array, allowed: float) -> Array:
    """Stein's identities: under the density, its log has the mean slope 0, and the covariance −1 with z."""

    def log(z: Array) -> Array:
        u = density.box(z)
        return density.log(density.chart.natural(u)) + density.log_jacobian(u)

    slopes = map_points(jax.grad(log), z, density.cost)
    products = (z - jnp.mean(z, 0)[None, :]) * slopes
    centred = jnp.abs(jnp.mean(slopes, 0)) <= allowed * jnp.std(slopes, 0)
    noise = _ERRORS * jnp.std(products, 0) / np.sqrt(len(z))
    return jnp.all(centred & (jnp.abs(jnp.mean(products, 0) + 1) <= 2 * _TOLERANCE + noise))


def _match_sample(z: Array, sampled: Nodes, allowed: float) -> Array:
    centre, spread = moments(sampled.z, sampled.weights)
    scale = jnp.sqrt(jnp.diag(spread))
    size = sampled.weights @ jnp.abs(sampled.z - centre[None, :])
    centred = jnp.abs(jnp.mean(z, 0) - centre) <= allowed * scale
    return jnp.all(centred & (jnp.abs(jnp.mean(jnp.abs(z - centre[None, :]), 0) / size - 1) <= allowed))


def have_converged(density: ParameterDensity, z: Array, sampled: Nodes, reliable: Array) -> Array:
    """`sampled` is an importance sample of the posterior, which may or may not be `reliable`."""
    allowed = _TOLERANCE + _ERRORS / np.sqrt(len(z))
    return _parts_agree(z) & jnp.where(reliable, _match_sample(z, sampled, allowed), _match_slopes(density, z, allowed))
