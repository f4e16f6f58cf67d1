"""Regressions in which every row's response is a shifted or rescaled copy of one law, so one row serves all."""

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._compiling.cache import cached
from .._derivatives.graph import COMPARISONS, ROW, Graph, Node, upstream
from .._inputs.domains import positive, real
from .._integration.inversion import QuantileTable, quantile_table
from .._integration.landmarks import Line, find_lines, reading, values_of
from .._integration.measure import MASS_TOLERANCE, Measure
from .._integration.quadrature import ACCURATE
from .._solving.program import Program
from .aliases import Given
from .density import Density

_MAX_CANDIDATES = 64


class Pivot(NamedTuple):
    """Up to a term free of y, the log-density is `kernel` + `power`·log y. `kernel` reads the row only through
    `node`, which is `line`, and `power` does not read it."""

    node: Node
    line: Line
    kernel: Node
    power: Node
    rescales: bool
    sign_tests: dict[Node, Any]


def _reads_row(node: Node, except_through: Collection[Node]) -> bool:
    reached = upstream([node], lambda n: () if n in except_through else n.args)
    return any(n.op == "input" and n.reads & ROW for n in reached)


def _sign_tests(graph: Graph, moving: set[Node]) -> dict[Node, Any]:
    """Comparisons of y with 0 and of |log y| with ∞, and their values for a positive y."""
    tests = [n for n in moving if n.op in COMPARISONS and graph.zero in n.args and any(a.op == "input" for a in n.args)]
    values = {n: graph.apply(n.op, *(a if a is graph.zero else graph.one for a in n.args)).detail for n in tests}
    sizes = {graph.apply("abs", n) for n in moving if n.op == "log" and n.args[0].op == "input"}
    infinite = lambda n: any(a.op == "constant" and a.detail == np.inf for a in n.args)
    return values | {n: False for n in moving if n.op == "eq" and sizes.intersection(n.args) and infinite(n)}


def _summands(graph: Graph, node: Node, factor: Node, moving: set[Node], known: Any) -> list[tuple[Node, Node]]:
    """Pairs (factor, node) that add up to the part of `factor`·`node` that involves y."""
    if node not in moving or node in known:
        return [(factor, node)] * (node in moving)
    if node.op == "add":
        return [pair for arg in node.args for pair in _summands(graph, arg, factor, moving, known)]
    if node.op == "where" and node.args[0] in known:
        return _summands(graph, node.args[1 if known[node.args[0]] else 2], factor, moving, known)
    for outer, inner in (node.args, node.args[::-1]) if node.op == "mul" else ():
        if not outer.reads & ROW:
            return _summands(graph, inner, graph.mul(factor, outer), moving, known)
    return [(factor, node)]


@cached
def find_pivot(program: Program, slot: int) -> Pivot | None:
    formula = program.formula
    if formula is None:
        return None
    graph, moving, lines = formula.graph, reading(formula.outputs, slot), find_lines(formula, slot)[0]
    for node, line in list(lines.items())[:_MAX_CANDIDATES]:
        kernel, power, rescales = graph.zero, graph.zero, not line.logarithmic and line.offset is graph.zero
        is_positive = rescales or line.logarithmic
        tests = _sign_tests(graph, moving) if is_positive else {}
        known = tests | {node: None}
        for factor, term in _summands(graph, formula.outputs[0], graph.one, moving, known):
            other = lines.get(term)
            if not _reads_row(term, known):
                kernel = graph.add(kernel, graph.mul(factor, term))
            elif is_positive and other and other.logarithmic and not other.slope.reads & ROW:
                power = graph.add(power, graph.mul(factor, other.slope))
            else:
                break
        else:
            jacobian_only = power.op == "constant" and power.detail == -1
            if kernel is not graph.zero and (not line.logarithmic or jacobian_only or not line.slope.reads & ROW):
                return Pivot(node, line, kernel, power, rescales, tests)
    return None


def _pivot_logpdf(pivot: Pivot, density: Density, theta: Array, z: Array) -> Array:
    """The pivot's log-density, up to a constant."""
    inputs, line = (density.captured, ()), pivot.line
    kernel, power = values_of([pivot.kernel, pivot.power], theta, inputs, pivot.sign_tests | {pivot.node: z})
    if pivot.rescales:
        return kernel + power * jnp.log(z)
    if line.logarithmic and not line.slope.reads & ROW:
        return kernel + (power + 1) * z / values_of([line.slope], theta, inputs)[0]
    return kernel


def pivot_table(pivot: Pivot, density: Density, theta: Array) -> tuple[QuantileTable, Array]:
    """The pivot's quantiles, and the log of the integral of `_pivot_logpdf`."""
    logf = functools.partial(_pivot_logpdf, pivot, density, theta)
    hints = jnp.concatenate([jnp.zeros(1), theta[:32]])
    measure = Measure(logf, positive if pivot.rescales else real, hints, jnp.zeros(1))
    axis = measure.axis()
    # This leaves a mass of a little more than 1, which is what the table's tolerances are made for.
    level = logf(axis.centre) + jnp.log(axis.scale / 2)
    table = quantile_table(measure._replace(logf=lambda z: logf(z) - level))
    error = jnp.where(table.mass > 0.1, table.error / table.mass, np.inf)
    scaled = QuantileTable(table.axis, table.starts, table.cells, jnp.ones(()), error, discrete=False)
    return scaled, level + jnp.log(table.mass)


def _line_at(pivot: Pivot, density: Density, theta: Array, given: Given) -> list[Array]:
    """A row's slope and offset."""
    return values_of(pivot.line[:2], theta, density.inputs(given, 0.0))


def pivot_at(pivot: Pivot, density: Density, theta: Array, given: Given, y: Array) -> Array:
    slope, offset = _line_at(pivot, density, theta, given)
    return slope * (jnp.log(y) if pivot.line.logarithmic else y) + offset


def response_at(pivot: Pivot, density: Density, theta: Array, given: Given, z: Array) -> tuple[Array, Array]:
    """The response at which a row's pivot is z, and log|dy/dz| there."""
    slope, offset = _line_at(pivot, density, theta, given)
    value, stretch = (z - offset) / slope, -jnp.log(jnp.abs(slope))
    return (jnp.exp(value), stretch + value) if pivot.line.logarithmic else (value, stretch)


def _row_level(pivot: Pivot, density: Density, theta: Array, given: Given, z: Array) -> Array:
    """The log-density of the pivot at z, according to one row."""
    y, stretch = response_at(pivot, density, theta, given, z)
    return jnp.where(pivot.rescales & (y <= 0), np.nan, density.logpdf(theta, given, y) + stretch)


def pivot_scores(pivot: Pivot, density: Density, theta: Array, given: Given, y: Array) -> Array:
    """A row's score, then 1, 1 + z·ψ and, unless the pivot only rescales, ψ: the slope of its log-density at z."""
    # ψ is taken in y, since the way through z and back could round to the other side of a kink.
    score, along = jax.grad(density.logpdf, (0, 2))(theta, given, y)
    psi = (along * y + 1 if pivot.line.logarithmic else along) / _line_at(pivot, density, theta, given)[0]
    shared = jnp.stack([jnp.ones(()), 1 + pivot_at(pivot, density, theta, given, y) * psi, psi])
    return jnp.concatenate([score, shared[:2] if pivot.rescales else shared])


def pivot_loadings(pivot: Pivot, density: Density, theta: Array, given: Given, z: Array) -> tuple[Array, Array]:
    """A row's `_row_level` at z, and the coefficients of 1, 1 + z·ψ and ψ in the row's score.

    The rest of the score is the same function of the pivot for all rows.
    """
    level, lift = jax.value_and_grad(_row_level, 2)(pivot, density, theta, given, z)
    line = lambda theta: _line_at(pivot, density, theta, given)
    (slope, offset), (turn, shift) = line(theta), jax.jacrev(line)(theta)
    loadings = jnp.stack([lift, turn / slope, shift - offset * turn / slope])
    return level, loadings[:2] if pivot.rescales else loadings


def has_whole_support(pivot: Pivot, density: Density, theta: Array, given: Given) -> Array:
    """Whether a row's support is all that the pivot's maps to."""
    lower, upper = density.measure(theta, given).ends
    return (lower == (0.0 if pivot.rescales or pivot.line.logarithmic else -np.inf)) & (upper == np.inf)


def pivot_holds(
    pivot: Pivot, density: Density, theta: Array, given: Array, table: QuantileTable, level: Array
) -> Array:
    """Whether a row's density is that of the pivot, normalised, and its support the pivot's."""

    def excess(u: Array) -> Array:
        z = table.quantile(u)
        return _row_level(pivot, density, theta, given, z) - _pivot_logpdf(pivot, density, theta, z) + level

    agrees = jnp.all(jnp.abs(jax.vmap(excess)(jnp.array([0.1, 0.8]))) <= MASS_TOLERANCE)
    return has_whole_support(pivot, density, theta, given) & agrees & (table.error <= ACCURATE)
