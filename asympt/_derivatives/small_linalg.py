"""Factorisations and solves of small matrices of nodes."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from .graph import Graph, Node


def _less_products(graph: Graph, start: Node, left: np.ndarray, right: np.ndarray) -> Node:
    for a, b in zip(left, right, strict=True):
        start = graph.subtract(start, graph.mul(a, b))
    return start


def cholesky(graph: Graph, a: np.ndarray, root: Callable[[Node], Node]) -> np.ndarray:
    """The lower factor, from the lower triangle. `root` makes the node of a square root."""
    lower = np.full(a.shape, graph.zero, object)
    for j in range(len(a)):
        lower[j, j] = root(_less_products(graph, a[j, j], lower[j, :j], lower[j, :j]))
        for i in range(j + 1, len(a)):
            rest = _less_products(graph, a[i, j], lower[i, :j], lower[j, :j])
            lower[i, j] = graph.mul(rest, graph.apply("reciprocal", lower[j, j]))
    return lower


def substitute(graph: Graph, a: np.ndarray, b: np.ndarray, lower: bool, unit_diagonal: bool = False) -> np.ndarray:
    """x with a·x = b, for a triangular matrix a and a matrix b."""
    if not lower:
        return substitute(graph, a[::-1, ::-1], b[::-1], True, unit_diagonal)[::-1]
    x: Any = b.copy()
    for i, k in np.ndindex(b.shape):
        rest = _less_products(graph, x[i, k], a[i, :i], x[:i, k])
        x[i, k] = rest if unit_diagonal else graph.mul(rest, graph.apply("reciprocal", a.item(i, i)))
    return x


def eliminate(graph: Graph, rows: np.ndarray, labels: int = 0) -> tuple[np.ndarray, list[Node]]:
    """Gauss's elimination on the first columns of `rows`, which then hold L and U; and each column's pivot row.

    The last `labels` columns only move with their rows.
    """
    table: Any = rows.copy()
    pivots = []
    for k in range(len(table)):
        below = [i for i in range(k + 1, len(table)) if table[i, k] is not graph.zero]
        pivot, largest = graph.constant(k), graph.apply("abs", table[k, k])
        for i in below:
            larger = graph.apply("gt", graph.apply("abs", table[i, k]), largest)
            pivot = graph.where(larger, graph.constant(i), pivot)
            largest = graph.where(larger, graph.apply("abs", table[i, k]), largest)
        for i, j in itertools.product(below, range(table.shape[1])):
            chosen, top, other = graph.apply("eq", pivot, graph.constant(i)), table[k, j], table[i, j]
            table[k, j], table[i, j] = graph.where(chosen, other, top), graph.where(chosen, top, other)
        for i in below:
            table[i, k] = graph.mul(table[i, k], graph.apply("reciprocal", table[k, k]))
            for j in range(k + 1, table.shape[1] - labels):
                table[i, j] = graph.subtract(table[i, j], graph.mul(table[i, k], table[k, j]))
        pivots.append(pivot)
    return table, pivots


def solve(graph: Graph, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """x with a·x = b, for a vector b."""
    rows, _ = eliminate(graph, np.column_stack([a, b]))
    return substitute(graph, rows[:, :-1], rows[:, -1:], lower=False)[:, 0]
