"""The kernel that stands in for δ(gap), with a width for each row.

It is normal, and wide enough to cover the share of the rows that the rule of Hall and Sheather (1988) gives. One
width would leave a noisy or a small group without rows in it, so the widths follow the gaps' spread and leverage.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import special

from .._derivatives.sums import weigh
from .._numerics.linalg import diagonal, positive_inverse
from .gaps import Gaps, Pools, raw_gaps, switches_of
from .objective import Objective

# Gaps beyond this many widths of the kernel have no part in it.
_REACH = 4.0
# A slope whose spread is below the root of this, as a share of its size, is taken for a constant.
_RIDGE = 1e-10
# A row with more than this many times the mean leverage belongs to a smaller sample, which needs a wider kernel.
_HIGH_LEVERAGE = 3.0


class Kernel(NamedTuple):
    """Each gap's stand-in for δ, and whether it is `within` reach. `movers` counts the parameters that move a pool."""

    density: Array
    within: Array
    movers: Array


class _Regression(NamedTuple):
    """Of log|gap| on the gap's slopes in θ, less what the gap itself explains of them, in one pool.

    The three linear maps take (1, gap, *slopes, log|gap|) to those regressors, to the fitted value less its mean, and
    to the residual. `trust` is 0 if the fit is no better than chance, and tends to 1.
    """

    regressors: Array
    fitted: Array
    residual: Array
    precision: Array
    rank: Array
    trust: Array


def _regression(products: Array, count: Array) -> _Regression:
    """From the mean `products` of (1, gap, *slopes, log|gap|) over `count` rows."""
    sizes = diagonal(products)
    ridged = products + _RIDGE * jnp.diag(jnp.where(sizes > 0, sizes, 1.0))
    # A slope in a scale parameter is a multiple of the gap. Without the gap's share, spellings agree.
    rest = jnp.eye(len(sizes))[2:].at[:, :2].set(-products[2:, :2] @ positive_inverse(ridged[:2, :2])[0])
    spread = rest @ products @ rest.T
    precision = positive_inverse(spread[:-1, :-1] + (ridged - products)[2:-1, 2:-1])[0]
    coefficients = precision @ spread[:-1, -1]
    explained, rank = coefficients @ spread[:-1, -1], jnp.sum(precision * spread[:-1, :-1])
    # About three standard deviations above the mean of χ².
    by_chance = (rank + 3 * jnp.sqrt(2 * jnp.abs(rank)) + 3) * (spread[-1, -1] - explained) / count
    trust = jnp.where(explained > by_chance, 1 - by_chance / explained, 0.0)
    fitted = coefficients @ rest[:-1]
    return _Regression(rest[:-1], fitted, rest[-1] - fitted, precision, rank, trust)


def _local_widths(pools: Pools, gaps: Gaps, theta: Array) -> tuple[Array, Array, Array]:
    """For each gap its spread relative to its pool's, and a factor for its leverage; and the count of movers."""
    objective, of_gaps = pools.objective, switches_of(pools.objective).pools
    # The solution passes through some rows, whose gaps then say nothing of their spread.
    relative = jnp.where(pools.counted, gaps.values / pools.spread(gaps.scale), 0.0)
    logs = jnp.log(jnp.where(gaps.touching(pools) | (relative == 0), 1.0, jnp.abs(relative)))
    arrays, width = (pools.counted, relative, logs), 2 * (len(theta) + 3) * len(of_gaps)

    def variables(part: Objective, counted: Array, gap: Array, log: Array) -> Array:
        slopes = jax.jacfwd(lambda at: raw_gaps(part, at)[0])(theta)
        joined = jnp.concatenate([jnp.ones_like(gap)[..., None], gap[..., None], slopes, log[..., None]], -1)
        return jnp.where(counted[..., None], joined, 0.0)

    def products_of(part: Objective, *rows: Array) -> tuple[Array, tuple[()]]:
        found = variables(part, *rows)
        return jnp.einsum("nki,nkj->kij", weigh(found, part.call_weights), found), ()

    products = pools.by_pool(objective.scan(products_of, width, *arrays)[0])
    count = pools.count + 1e-300
    fit = jax.vmap(_regression)(products / (products[:, :1, :1] + 1e-300), count)

    def widths_of(part: Objective, *rows: Array) -> tuple[tuple[()], Array]:
        found, own, n = variables(part, *rows), jax.tree.map(lambda x: x[of_gaps], fit), pools.spread(count)
        regressors = jnp.einsum("kij,nkj->nki", own.regressors, found)
        leverage = (1 + jnp.einsum("nki,kij,nkj->nk", regressors, own.precision, regressors)) / n
        fitted, residual = (jnp.sum(found * row[None], -1) for row in (own.fitted, own.residual))
        # A width that shrank with the row's own gap would bias the density, so that row is left out of its fit.
        share = jnp.minimum(leverage, 0.5)
        spread = jnp.exp(own.trust[None] * (fitted - share / (1 - share) * residual))
        widening = jnp.maximum(leverage * n / (_HIGH_LEVERAGE * (own.rank[None] + 1)), 1.0) ** (1 / 3)
        return (), jnp.nan_to_num(jnp.stack([spread, widening], -1), nan=1.0)

    widths = objective.scan(widths_of, width, *arrays)[1]
    return widths[..., 0], widths[..., 1], jnp.sum(jax.vmap(diagonal)(products)[:, 2:-1] > 0, 1)


def kernel_at(pools: Pools, gaps: Gaps, theta: Array) -> Kernel:
    """A solution passes through as many rows as there are movers, whatever the density."""
    spread, widening, movers = _local_widths(pools, gaps, theta)
    n, touching = pools.count + 1e-300, gaps.touching(pools)
    distance = jnp.where(pools.counted, gaps.values / spread, 0.0)
    tied = pools.mean(touching)
    chance = jnp.clip(1 - movers / (n * tied + 1e-300), 0.0, 1.0)
    counted = jnp.where(touching, pools.spread(chance), 1.0)
    level = jnp.clip(pools.mean((distance < 0) & ~touching) + tied / 2, 0.5 / n, 1 - 0.5 / n)
    z = special.ndtri(jnp.where(switches_of(pools.objective).one_sided, 0.5, level))
    half_width = 1.566 * (1.5 * jnp.exp(-(z**2)) / (2 * np.pi) / (2 * z**2 + 1) / n) ** (1 / 3)
    wanted = tied * chance + jnp.maximum(1.25 * half_width, jnp.maximum(tied * chance, 2 * movers / n))
    wanted = jnp.minimum(wanted, tied * chance + 0.7 * (1 - tied))

    def kernel(log_width: Array) -> Array:
        return counted * jnp.exp(-0.5 * (distance * pools.spread(jnp.exp(-log_width))) ** 2)

    def refine(i: Array, log_width: Array) -> Array:
        # The share covered grows about as the width does.
        shortfall = jnp.log(wanted / pools.mean(kernel(log_width)))
        return log_width + jnp.clip(shortfall, -2.0, 2.0) / (1 + i / 6)

    log_width = lax.fori_loop(0, 12, refine, jnp.log(gaps.scale * wanted * 2))
    width = widening * pools.spread(jnp.exp(log_width))
    density = counted * jnp.exp(-0.5 * (distance / width) ** 2) / (width * np.sqrt(2 * np.pi))
    # An interpolated row says nothing of the density, so it gets the mean. A cell of few rows then still has some.
    density = density + (1 - counted) * pools.spread(pools.mean(density))
    within = pools.counted & (jnp.abs(distance) < _REACH * width)
    return Kernel(jnp.where(within, density / spread, 0.0), within, movers)
