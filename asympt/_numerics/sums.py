"""Sums over rows of a formula's derivatives: the passes over the data where a fit spends its time.

Rows lie along the last axis. Derivatives are taken with respect to the predictors, one scalar at a
time, and a predictor's design X turns them into Xᵀw and XᵀWX.
"""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from .formula import Formula, take
from .graph import ROW, THETA, Node, evaluate, upstream

T = TypeVar("T")

# Elements of data that are worked on at once, so that a large sample is read from memory only once a pass.
_CHUNK_ELEMENTS = 2**19
# The most products of two design columns that are tabulated for reuse.
_PACKED_ELEMENTS = 2**18
_NARROW = 24


def chunk_length(columns: Sequence[Array], extra_width: int = 0) -> int:
    width = 8 + extra_width + sum(math.prod(column.shape[1:]) for column in columns)
    return max(min(2048, 8 * _CHUNK_ELEMENTS // width), _CHUNK_ELEMENTS // width, 1)


def sum_chunks(
    fn: Callable[[Sequence[Array], Array | None], T], columns: Sequence[Array], weights: Array | None, length: int
) -> T:
    """Σ fn(columns, weights) over chunks of `length` rows."""
    n = len(columns[0])
    if n <= length:
        return fn(columns, weights)

    def part(first: Array) -> T:
        # The last chunk reaches back into the one before, and gives those rows no weight.
        start = jnp.minimum(first, n - length)
        cut = functools.partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=length)
        fresh = start + jnp.arange(length) >= first
        return fn([cut(c) for c in columns], jnp.where(fresh, 1.0 if weights is None else cut(weights), 0.0))

    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(part, 0))
    starts = jnp.arange(0, n, length)
    return lax.scan(lambda total, first: (jax.tree.map(jnp.add, total, part(first)), None), zero, starts)[0]


def weigh(values: Array, weights: Array | None) -> Array:
    """Rows of `values` times their weights. A row without weight counts as 0 even if it is NaN."""
    if weights is None:
        return values
    weights = weights.reshape(-1, *[1] * (jnp.ndim(values) - 1))
    return jnp.where(weights != 0, values * weights, 0.0)


def stored(arrays: T) -> T:
    """`arrays`, computed once. XLA would otherwise copy their computation into each loop that reads them."""
    return jax.tree.map(lax.optimization_barrier, arrays)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _contract(matrix: Array, vector: Array, axis: int) -> Array:
    """Contracts `axis` of `matrix` with `vector`, in the way that suits how the two are batched."""

    def product(matrix: Array, vector: Array) -> Array:
        return jnp.tensordot(vector, matrix, (0, axis))

    def in_loop(matrix: Array, vector: Array) -> Array:
        if axis == 0:
            return functools.reduce(jnp.add, [row * weight for row, weight in zip(matrix, vector, strict=True)])
        return jnp.sum(matrix * stored(vector)[None, :], 1)

    def batched(axis_size: int, in_batched: list[bool], matrix: Array, vector: Array) -> tuple[Array, bool]:
        # A shared matrix makes one matrix product of the whole batch; a stack of thin ones is slow as products.
        thin = in_batched[0] and (axis == 1 or matrix.shape[1] <= _NARROW)
        axes = [0 if flag else None for flag in in_batched]
        return jax.vmap(in_loop if thin else product, axes)(matrix, vector), True

    function = custom_vmap(product)
    function.def_vmap(batched)
    return function(matrix, vector)


@_contract.defjvp
def _contract_jvp(axis: int, primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return jax.jvp(lambda matrix, vector: jnp.tensordot(vector, matrix, (0, axis)), primals, tangents)


class Rows:
    """A formula on some rows. Whatever does not involve θ is computed on construction, once."""

    def __init__(
        self, formula: Formula, nodes: Sequence[Node], captured: Any, columns: Sequence[Array], weights: Array | None
    ) -> None:
        self.formula, self.weights, self.n = formula, weights, len(columns[0])
        stops = set(formula.variables)
        reached = upstream(nodes, lambda node: node.args if node.reads & THETA and node not in stops else ())
        fixed = [node for node in reached if node.reads and not node.reads & THETA]
        fixed += [p.offset for p in formula.predictors if p.offset.reads and p.offset not in fixed]
        self._varying = [node for node in fixed if node.reads & ROW]
        self._shared = [node for node in fixed if not node.reads & ROW]

        def per_row(fn: Callable[[Any], T], axis: int = 0) -> T:
            return jax.vmap(lambda row: fn((captured, row)), out_axes=axis)(columns)

        self._known = dict(
            zip(
                self._varying + self._shared,
                stored(per_row(lambda inputs: evaluate(self._varying, {}, formula.loader(inputs))))
                + evaluate(self._shared, {}, formula.loader((captured, ()))),
                strict=True,
            )
        )
        designs = {p.coefficients: p for p in formula.predictors if not p.is_parameter}
        made = {key: per_row(functools.partial(formula.design, p), 1) for key, p in designs.items()}
        # The reshape makes XLA lay a narrow design out with its rows adjacent, instead of only relabelling axes.
        made = {key: stored(x.ravel()).reshape(x.shape) if len(x) <= _NARROW else x for key, x in made.items()}
        self._designs = [None if p.is_parameter else made[p.coefficients] for p in formula.predictors]
        self._packed = {
            id(x): stored(jnp.concatenate([x[: j + 1] * x[j : j + 1] for j in range(len(x))]))
            for x in made.values()
            if len(x) <= _NARROW and x.size * (len(x) + 1) // 2 <= _PACKED_ELEMENTS
        }

    def weighted(self, weights: Array | None) -> "Rows":
        rows = copy.copy(self)
        rows.weights = weights
        return rows

    def values(self, theta: Array, nodes: Sequence[Node]) -> dict[Node, Array]:
        """Each node's value in every row."""
        known, axes = dict(self._known), dict.fromkeys(self._varying, 0)
        for predictor, design in zip(self.formula.predictors, self._designs, strict=True):
            if design is None:
                known[predictor.node] = theta[predictor.parameters[0]]
                continue
            value = _contract(design, take(theta, predictor.parameters), 0)
            if predictor.offset is not self.formula.graph.zero:
                value = value + evaluate([predictor.offset], known, self.formula.loader(((), ())))[0]
            known[predictor.node], axes[predictor.node] = value, 0
        nodes, given = list(dict.fromkeys(nodes)), list(known)

        def row(*values: Array) -> list[Array]:
            return evaluate(nodes, dict(zip(given, values, strict=True)), self.formula.loader(((), ())))

        results = jax.vmap(row, [axes.get(node) for node in given], axis_size=self.n)(*known.values())
        return dict(zip(nodes, results, strict=True))

    def total(self, values: Array) -> Array:
        return jnp.sum(weigh(values, self.weights))

    def _against(self, design: Array | None, values: Array) -> Array:
        return self.total(values)[None] if design is None else _contract(design, weigh(values, self.weights), 1)

    def vector(self, slopes: Sequence[Node], values: dict[Node, Array]) -> Array:
        """Σ rows of Σₐ slopes[a]·∂predictorₐ/∂θ."""
        parts, places = [], []
        for predictor, design, slope in zip(self.formula.predictors, self._designs, slopes, strict=True):
            if slope is not self.formula.graph.zero:
                parts.append(self._against(design, values[slope]))
                places.append(np.array(predictor.parameters))
        return _assemble(parts, places, self.formula.size)

    def symmetric(self, pairs: dict[tuple[int, int], Node], values: dict[Node, Array]) -> Array:
        """Σ rows of Σₐᵦ wₐᵦ·∂predictorₐ/∂θ·∂predictorᵦ/∂θᵀ, from the weights `pairs[a, b]` with b ≤ a."""
        size, predictors = self.formula.size, self.formula.predictors
        blocks = {
            pair: self._block(self._designs[pair[0]], self._designs[pair[1]], values[node])
            for pair, node in pairs.items()
            if node is not self.formula.graph.zero
        }
        parts: list[Array] = []
        places = []
        for (a, b), (part, index) in blocks.items():
            first = sum(p.size for p in parts)
            parts.append(part)
            cells = np.array(predictors[a].parameters)[:, None] * size + np.array(predictors[b].parameters)
            places.append((cells.ravel(), first + index.ravel()))
            if a != b:
                places.append(((cells % size * size + cells // size).ravel(), first + index.ravel()))
        return _gather_sum(parts, places, size * size).reshape(size, size)

    def _block(self, left: Array | None, right: Array | None, values: Array) -> tuple[Array, np.ndarray]:
        """The distinct entries of leftᵀ·diag(values)·right, and where each entry lies among them."""
        shape = tuple(1 if x is None else len(x) for x in (left, right))
        index = np.arange(math.prod(shape)).reshape(shape)
        if left is None or right is None:
            return self._against(right if left is None else left, values), index
        if left is right and id(left) in self._packed:
            low, high = np.sort(np.indices(shape), axis=0)
            return self._against(self._packed[id(left)], values), high * (high + 1) // 2 + low
        return ((left * weigh(values, self.weights)[None, :]) @ right.T).ravel(), index


def _assemble(parts: list[Array], places: list[np.ndarray], size: int) -> Array:
    ends = np.cumsum([len(cells) for cells in places])
    pairs = [(cells, np.arange(end - len(cells), end)) for cells, end in zip(places, ends, strict=True)]
    return _gather_sum(parts, pairs, size)


def _gather_sum(parts: list[Array], places: list[tuple[np.ndarray, np.ndarray]], size: int) -> Array:
    """A vector to whose `cells` the joined parts' entries `sources` are added, for each (cells, sources).

    It is written with gathers, because a batched scatter is slow.
    """
    joined = jnp.concatenate([*parts, jnp.zeros(1)])
    joined = stored(joined)
    blank = len(joined) - 1
    layers = [np.full(size, blank)]
    for cells, sources in places:
        layer = next((layer for layer in layers if np.all(layer[cells] == blank)), None)
        if layer is None:
            layers.append(layer := np.full(size, blank))
        layer[cells] = sources
    if len(layers) == 1 and np.array_equal(layers[0], np.arange(size)):
        return joined[:size]
    taken = [joined.at[layer].get(mode="promise_in_bounds", wrap_negative_indices=False) for layer in layers]
    return functools.reduce(jnp.add, taken)
