"""Reads from a formula where in one input something happens: the centres, kinks and edges of a function."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._derivatives.formula import Formula
from .._derivatives.graph import COMPARISONS, FLOAT, ROW, THETA, Graph, Node, evaluate, upstream
from .._derivatives.tracing import Inputs

_MAX_LANDMARKS = 24


class Line(NamedTuple):
    """`slope`·y + `offset`, or if `logarithmic` the same in log y. Neither node involves y."""

    slope: Node
    offset: Node
    logarithmic: bool


def reading(nodes: Sequence[Node], column: int) -> set[Node]:
    """Those of `nodes` and the nodes behind them that depend on a column of the row."""
    found: set[Node] = set()
    for node in upstream(nodes):
        if node.detail[:2] == (ROW, column) if node.op == "input" else any(arg in found for arg in node.args):
            found.add(node)
    return found


def _line_of(graph: Graph, node: Node, lines: dict[Node, Line], moving: set[Node]) -> Line | None:
    """`node` as a line, if it is one. For a comparison or an extremum, it is the difference of the sides."""
    if node.op == "input":
        return Line(graph.one, graph.zero, False) if node.dtype == FLOAT else None
    known = [lines.get(arg) for arg in node.args if arg in moving]
    first = known[0]
    if first is None or any(line is None or line.logarithmic != first.logarithmic for line in known):
        return None
    if node.op == "log" and not first.logarithmic and first.offset is graph.zero:
        return Line(graph.one, graph.apply("log", first.slope), True)
    if node.op == "mul" and len(known) == 1:
        (factor,) = (arg for arg in node.args if arg not in moving)
        return Line(graph.mul(factor, first.slope), graph.mul(factor, first.offset), first.logarithmic)
    if node.op in ("add", "max", "min", *COMPARISONS):
        a, b = (lines.get(arg) or Line(graph.zero, arg, first.logarithmic) for arg in node.args)
        join = graph.add if node.op == "add" else graph.subtract
        return Line(join(a.slope, b.slope), join(a.offset, b.offset), first.logarithmic)
    return None


def find_lines(formula: Formula, column: int) -> tuple[dict[Node, Line], list[Line]]:
    """The nodes that are lines in a scalar column, and the lines at whose zeros the formula may turn."""
    moving = reading(formula.outputs, column)
    lines: dict[Node, Line] = {}
    turning: list[Line] = []
    for node in sorted(moving, key=lambda node: node.id):
        line = _line_of(formula.graph, node, lines, moving)
        if line is None and node.op != "add":
            turning += [lines[arg] for arg in node.args if arg in lines]
        elif line is not None and node.op in ("max", "min", *COMPARISONS):
            turning.append(line)
        elif line is not None:
            lines[node] = line
    at_one = [line for line in turning if line.logarithmic and line.offset is formula.graph.zero]
    return lines, [line for line in dict.fromkeys(turning) if line not in at_one][:_MAX_LANDMARKS]


def values_of(nodes: Sequence[Node], theta: Array, inputs: Inputs, known: Any = None) -> list[Array]:
    load = Formula.loader(inputs)
    values = evaluate(nodes, known or {}, lambda node: theta[node.detail[2]] if node.detail[0] == THETA else load(node))
    return [jnp.asarray(value, float) for value in values]


def zeros_of(lines: Sequence[Line], theta: Array, inputs: Inputs) -> Array:
    values = iter(values_of([node for line in lines for node in line[:2]], theta, inputs))
    zeros = [-offset / slope for slope, offset in zip(values, values, strict=True)]
    zeros = [jnp.exp(zero) if line.logarithmic else zero for zero, line in zip(zeros, lines, strict=True)]
    return jnp.stack(zeros) if zeros else jnp.asarray(np.zeros(0))
