"""The share of the bread that sits in kinks, where automatic derivatives see nothing.

If a row's score jumps by Δψ as a gap s(θ, row) passes zero, then −∂Eψ/∂θ includes −E[δ(s)·Δψ·∂s/∂θᵀ]. The
delta is replaced by a normal kernel (Powell, 1991), wide enough to cover the share of the rows that the
rule of Hall and Sheather (1988) gives.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import special

from .._derivatives.sums import weigh
from .._numerics.linalg import irregular
from .breaks import Breaks, pull_of_sides
from .gaps import Gaps, Pools, Units, raw_gaps, switches_of, with_sides
from .objective import Objective

# Gaps beyond this many widths of the kernel have no part in it.
_REACH = 4.0
# Δψ is the integral of the slope of ψ in the side. One node is exact where ψ is at most quadratic in the sides.
_CURVED_NODES = 16


class KinkShare(NamedTuple):
    """`bread` is the kinks' share of it, and `tied` the jump in Σψ that rows with equal gaps would make together.

    `near` says for each pool whether rows in which it has any effect lie on the switch or on both sides of it.
    """

    bread: Array
    tied: Array
    near: Array


def _summed(objective: Objective, fn: Callable[..., Array], arrays: tuple[Array, ...], width: int) -> Array:
    total: Array = objective.scan(lambda *part: (fn(*part), ()), width, *arrays)[0]
    return total


def _mover_counts(pools: Pools, theta: Array) -> Array:
    """How many parameters move each pool's gaps. A solution passes through as many rows, whatever the density."""

    def of_part(part: Objective, counted: Array) -> Array:
        mix = irregular(counted.size).reshape(counted.shape)
        return jnp.abs(jax.jacfwd(lambda at: Pools(part, counted).sum(raw_gaps(part, at)[0] * mix))(theta))

    slopes = _summed(pools.objective, of_part, (pools.counted,), len(theta) * pools.counted.shape[1])
    return jnp.sum(slopes != 0, 1)


def _kernel(pools: Pools, gaps: Gaps, movers: Array) -> tuple[Array, Array]:
    """Each gap's stand-in for δ(s), and whether it is within the kernel's reach."""
    n, touching, distance = pools.count + 1e-300, gaps.touching(pools), jnp.where(pools.counted, gaps.values, 0.0)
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
    within = pools.counted & (jnp.abs(distance) < pools.spread(_REACH * jnp.exp(log_width)))
    density = kernel(log_width) * pools.spread(jnp.exp(-log_width)) / np.sqrt(2 * np.pi)
    # An interpolated row says nothing of the density, so it gets the mean. A cell of few rows then still has some.
    density = density + (1 - counted) * pools.spread(pools.mean(density))
    return jnp.where(within, density, 0.0), within


def _tied_rows(pools: Pools, gaps: Gaps, movers: Array) -> Array:
    """1 for each of the gaps that are tied nearest to zero, less the share of them that a solution passes through."""
    nearest = -pools.largest(-jnp.abs(gaps.values))[0]
    tied = pools.counted & (jnp.abs(gaps.values) <= pools.spread(nearest) + gaps.tolerance(pools))
    count = pools.count * pools.mean(tied)
    return jnp.where(tied, pools.spread(jnp.clip(1 - movers / (count + 1e-300), 0.0, 1.0)), 0.0)


def _slope_jumps(pools: Pools, gaps: Gaps, pull: Array, density: Array) -> Array:
    """The jump in a maximand's slope along each gap, from the `pull`, which is that jump times the gap."""
    usable = (density > 0) & ~gaps.touching(pools) & jnp.isfinite(pull)
    distance, jumps = jnp.where(usable, jnp.abs(gaps.values), 0.0), jnp.where(usable, pull / gaps.values, 0.0)

    def mean(values: Array) -> Array:
        return pools.spread(pools.sum(usable * values) / (pools.sum(usable) + 1e-300))

    # Where the data's own mean has the kink, as in a broken line, the jumps grow with the distance on both sides.
    offsets = distance - mean(distance)
    trend = mean(offsets * jumps) / (mean(offsets**2) + 1e-6 * mean(distance) ** 2 + 1e-300)
    jumps = jumps - trend * distance
    return jnp.where(usable, jumps, mean(jumps))


def kink_share(objective: Objective, theta: Array, gaps: Gaps, breaks: Breaks, units: Units) -> KinkShare:
    switches, maximises = switches_of(objective), objective.program.maximises

    def part_way(share: Array | float, rates: Array) -> Array:
        """The sides when θ has gone this share of the way across. Switches in one place then move as one."""
        return jnp.where(rates > 0, share, 1 - share)

    pools = gaps.pools(objective)
    # With every side part of the way, only the data can leave a switch without effect.
    effect = pull_of_sides(objective, theta, jnp.where(pools.counted, part_way(0.3, gaps.rates), gaps.sides), units)
    pools = Pools(objective, pools.counted & ((effect != 0) | gaps.touching(pools)))
    near = gaps.near(pools)
    pools = Pools(objective, pools.counted & pools.spread(near & breaks.kink & switches.per_row))
    movers = _mover_counts(pools, theta)
    density, within = lax.stop_gradient(_kernel(pools, gaps, movers))
    curved = switches.curved_in_sides or len(switches.found) > 2
    shares = (np.arange(_CURVED_NODES) + 0.5) / _CURVED_NODES if curved else np.array([0.5])

    def across(fn: Callable[[Array], Array], within: Array, rates: Array, sharp: Array) -> Array:
        """The mean of `fn(sides)` as the gaps near zero are taken across."""

        def at(share: Array | float) -> Array:
            return fn(jnp.where(within, part_way(share, rates), sharp))

        if len(shares) == 1:
            return at(float(shares[0]))
        zero = jnp.zeros(jax.eval_shape(at, float(shares[0])).shape)
        return lax.scan(lambda total, share: (total + at(share) / len(shares), None), zero, jnp.asarray(shares))[0]

    if maximises:
        pull = across(lambda sides: pull_of_sides(objective, theta, sides, units), within, gaps.rates, gaps.sides)
        known: tuple[Array, ...] = (_slope_jumps(pools, gaps, pull, density),)
    else:
        known = within, gaps.rates, gaps.sides

    def of_part(part: Objective, density: Array, tied: Array, *known: Array) -> Array:
        slopes = jax.jacfwd(lambda at: raw_gaps(part, at)[0])(theta)
        slopes = jnp.where((density != 0)[..., None] | (tied != 0)[..., None], slopes, 0.0)
        amounts = jnp.concatenate([-density[..., None] * slopes, tied[..., None]], -1)
        if maximises:
            amounts = amounts * weigh(known[0], part.call_weights)[..., None]
            return jnp.einsum("nki,nkj->ij", slopes, amounts)

        def jumps(sides: Array) -> Array:
            total = jax.linearize(lambda sides: with_sides(part, sides).total(theta), sides)[1]
            return jax.vmap(total, -1, -1)(amounts)

        return across(jumps, *known)

    arrays = density, _tied_rows(pools, gaps, movers), *known
    sums = _summed(objective, of_part, arrays, 2 * len(theta) * len(switches.pools))
    return KinkShare(sums[:, :-1], sums[:, -1], near)
