"""What a bootstrap draws: rows, clusters or blocks, each some number of times. A resample is then just weights."""

import dataclasses
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._compiling.record import Record
from .._compiling.staging import is_traced
from .._covariance.base import Robust, Variance
from .._derivatives.sums import weigh
from .._solving.objective import Objective


def _uniform_counts(key: Array, size: int, among: Any, draws: Any) -> Array:
    """How often each of `size` places is hit by `draws` ≤ `size` uniform picks from the first `among`."""
    bits = jax.random.bits(key, (-(-size // 2),), np.uint64)
    halves = jnp.concatenate([bits >> 32, bits & np.uint64(2**32 - 1)])[:size]
    picks = ((halves * jnp.asarray(among).astype(np.uint64)) >> 32).astype(np.int32)
    return jnp.zeros(size).at[picks].add((np.arange(size) < draws).astype(float), mode="promise_in_bounds")


class Units(Record):
    """`expected` is each unit's mean multiplicity, and `base` the rows' own weights, which resampling multiplies."""

    expected: Any
    base: Array | None

    def resample(self, key: Array) -> Array:
        """Multiplicities from drawing with replacement."""
        raise NotImplementedError

    def multipliers(self, key: Array) -> Array:
        """Independent gamma multiplicities, with mean and variance `expected`."""
        return jnp.where(
            self.expected > 0, jax.random.gamma(key, jnp.where(self.expected > 0, self.expected, 1.0)), 0.0
        )

    def spread(self, multiplicities: Array) -> Array:
        """How often each row occurs."""
        return multiplicities

    def _gather(self, rows: Array) -> Array:
        return rows

    def totals(self, rows: Array) -> Array:
        """The weighted sum of `rows` within each unit."""
        return self._gather(weigh(rows, self.base))

    def reweight(self, objective: Objective, multiplicities: Array) -> Objective:
        return dataclasses.replace(objective, weights=self.base).reweighted(self.spread(multiplicities))


class SingleRows(Units):
    def resample(self, key: Array) -> Array:
        return _uniform_counts(key, *[len(self.expected)] * 3)

    def multipliers(self, key: Array) -> Array:
        return jax.random.exponential(key, self.expected.shape)


class RepeatedRows(Units):
    """Rows with frequency weights, each of whose observations is a unit."""

    def resample(self, key: Array) -> Array:
        total = jnp.sum(self.expected)
        draws = jnp.maximum(jnp.round(total), 1.0)
        return jax.random.multinomial(key, draws, self.expected / total, dtype=float) * (total / draws)


class Clusters(Units):
    """`codes` gives each row's cluster. Those that have any weight come first."""

    codes: Array

    def resample(self, key: Array) -> Array:
        count = jnp.sum(self.expected)
        return _uniform_counts(key, len(self.expected), count, count)

    def multipliers(self, key: Array) -> Array:
        return self.expected * jax.random.exponential(key, self.expected.shape)

    def spread(self, multiplicities: Array) -> Array:
        return multiplicities[self.codes]

    def _gather(self, rows: Array) -> Array:
        return jax.ops.segment_sum(rows, self.codes, len(self.expected))


def make_clusters(codes: Any, base: Any) -> Clusters:
    xp: ModuleType = jnp if is_traced((codes, base)) else np
    weights = xp.ones(len(codes)) if base is None else base
    present = (xp.bincount(codes, weights, length=len(codes)) if xp is jnp else np.bincount(codes, weights)) > 0
    expected = (xp.arange(len(present)) < xp.sum(present)).astype(float)
    return Clusters(expected, base, xp.maximum(xp.cumsum(present) - 1, 0)[codes])


class Blocks(Units):
    """A unit is the `length` rows from each row on, around a circle (Politis and Romano, 1992)."""

    length: Array

    def resample(self, key: Array) -> Array:
        n = len(self.expected)
        draws = n // self.length
        # Whole blocks cover a little less than n rows. This makes the mean and the variance those of n.
        excess = _uniform_counts(key, n, n, draws) - draws / n
        return jnp.maximum(self.expected + jnp.sqrt(n / (draws * self.length)) * excess, 0.0)

    def _window_sums(self, values: Array, first: Any) -> Array:
        running = jnp.cumsum(jnp.concatenate([jnp.zeros_like(values[:1]), values, values]), 0)
        ends = [lax.dynamic_slice_in_dim(running, start, len(values)) for start in (first, first + self.length)]
        return ends[1] - ends[0]

    def spread(self, multiplicities: Array) -> Array:
        counts = self._window_sums(multiplicities, len(multiplicities) + 1 - self.length)
        return jnp.where(counts > 1e-9, counts, 0.0)

    def _gather(self, rows: Array) -> Array:
        return self._window_sums(rows, 0)


class OfResample(Robust):
    """The sandwich of a resample, in which a unit drawn twice counts as two units, not as one of twice the weight."""

    drawn: Units
    multiplicities: Array

    def of_sum(self, rows: Array, objective: Objective) -> Variance:
        totals = self.drawn.totals(rows)
        return Variance(weigh(totals, self.multiplicities).T @ jnp.where(self.multiplicities[:, None] > 0, totals, 0.0))
