"""A row function as scalar nodes that depend on θ through a few predictors."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from .graph import CAPTURED, FLOAT, ROW, THETA, Graph, Node, evaluate, upstream
from .predictors import Predictor, find_predictors
from .scalarise import MAX_NODES, NotScalar, Scalariser, array_of
from .structured import StructuredScalariser
from .tracing import Inputs, Trace

# With k predictors there are k(k+1)/2 second derivatives to compile; past this, array code is better.
MAX_PREDICTORS = 16


class Formula:
    """`outputs` are the flat values of the traced function. Raises `NotScalar` if it has no such form.

    An input's `detail` is (what it reads, which array, flat position). Methods take the arrays as
    `inputs = (captured, row)`. Given which sizes of axis are long, it also takes loops, branches and small matrices;
    `at` and `predict` are then not to be used. With `in_parameters` each parameter is a predictor of its own.
    """

    def __init__(self, trace: Trace, is_long: Callable[[int], bool] | None = None, in_parameters: bool = False) -> None:
        self.graph = graph = Graph()
        scalariser = Scalariser(graph) if is_long is None else StructuredScalariser(graph, is_long)
        theta, *avals = (var.aval for var in trace.jaxpr.invars)
        avals = avals[len(trace.constants) :]
        if sum(math.prod(scalariser.short(aval.shape)) for aval in [theta, *avals]) > MAX_NODES // 4:
            raise NotScalar("it has too many inputs")
        if scalariser.long_axis(theta.shape) is not None:
            raise NotScalar("it has as many parameters as steps")

        def inputs(reads: int, which: int, aval: Any) -> np.ndarray:
            if not isinstance(aval.dtype, np.dtype):
                raise NotScalar("it closes over a random key")
            axis, shape = scalariser.long_axis(aval.shape), scalariser.short(aval.shape)
            length, places = 0 if axis is None else aval.shape[axis], range(math.prod(shape))
            return array_of(
                [graph.node("input", (), (reads, which, i), aval.dtype, reads, length) for i in places], shape
            )

        args = [inputs(THETA, 0, theta), *(scalariser.constants(c) for c in trace.constants)]
        args += [inputs(CAPTURED, i, aval) for i, aval in enumerate(avals[: trace.captured_count])]
        args += [inputs(ROW, i, aval) for i, aval in enumerate(avals[trace.captured_count :])]
        self.size: int = theta.size
        self.outputs: list[Node] = list(scalariser.call(trace.jaxpr, args)[0].flat)
        self.predictors: list[Predictor] = find_predictors(graph, self.outputs, in_parameters)
        if not 0 < len(self.predictors) <= MAX_PREDICTORS:
            raise NotScalar(f"the parameters act through {len(self.predictors)} separate quantities")
        graph.variables = self.variables = tuple(predictor.node for predictor in self.predictors)

    def slopes(self, nodes: Sequence[Node]) -> list[list[Node]]:
        """Derivatives of `nodes`, a list for each predictor."""
        return [self.graph.derivatives(nodes, variable) for variable in self.variables]

    @staticmethod
    def loader(inputs: tuple[Sequence[Any], Sequence[Any]]) -> Callable[[Node], Array]:
        def load(node: Node) -> Array:
            reads, which, position = node.detail
            array = jnp.asarray(inputs[reads == ROW][which])
            if node.length:
                return jnp.moveaxis(array, array.shape.index(node.length), -1).reshape(-1, node.length)[position]
            return array.ravel()[position] if array.ndim else array

        return load

    def design_parts(self, predictor: Predictor, inputs: Inputs) -> list[Array]:
        """A predictor's coefficients in one row, with runs of a data vector taken as slices."""
        parts = []
        for source, nodes in _runs(predictor):
            if source is None:
                parts.append(jnp.stack(evaluate(nodes, {}, self.loader(inputs))))
            else:
                first = nodes[0].detail[2]
                parts.append(jnp.ravel(inputs[source[0] == ROW][source[1]])[first : first + len(nodes)])
        return parts

    def copied_coefficients(self, columns: Sequence[Any]) -> int:
        """How many columns of the designs must be made, because they are not a whole matrix among the data."""
        return sum(
            len(nodes)
            for predictor in self.predictors
            for source, nodes in _runs(predictor)
            if source is None or source[0] != ROW or len(nodes) != math.prod(columns[source[1]].shape[1:])
        )

    def predict(self, theta: Array, inputs: Inputs) -> list[Array]:
        values = []
        for predictor in self.predictors:
            if predictor.is_parameter:
                values.append(theta[predictor.parameters[0]])
            else:
                (offset,) = evaluate([predictor.offset], {}, self.loader(inputs))
                design = jnp.concatenate(self.design_parts(predictor, inputs))
                values.append(design @ take(theta, predictor.parameters) + offset)
        return values

    def at(self, nodes: Sequence[Node], predicted: Sequence[Array], inputs: Inputs) -> list[Array]:
        """The values of `nodes`, which JAX differentiates, to any order, by the graph's own rules."""
        stops = set(self.variables)
        reached = upstream(nodes, lambda node: () if node in stops else node.args)
        read = [node for node in reached if node.op == "input" and node not in stops]
        arguments = (*self.variables, *read)
        return self._function(tuple(nodes), arguments)(*predicted, *map(self.loader(inputs), read))

    def _function(self, nodes: tuple[Node, ...], arguments: tuple[Node, ...]) -> Callable[..., list[Array]]:
        @jax.custom_jvp
        def function(*values: Array) -> list[Array]:
            known: Mapping[Node, Array] = dict(zip(arguments, values, strict=True))
            return [jnp.asarray(value, float) for value in evaluate(nodes, known, _no_other_input)]

        @functools.partial(function.defjvp, symbolic_zeros=True)
        def _(values: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[list[Array], list[Array]]:
            terms = [
                (i, slope, tangent)
                for argument, tangent in zip(arguments, tangents, strict=True)
                if not isinstance(tangent, SymbolicZero) and argument.dtype == FLOAT
                for i, slope in enumerate(self.graph.derivatives(nodes, argument))
                if slope is not self.graph.zero
            ]
            wanted = tuple(dict.fromkeys([*nodes, *(slope for _, slope, _ in terms)]))
            found = dict(zip(wanted, self._function(wanted, arguments)(*values), strict=True))
            moves = [jnp.zeros(())] * len(nodes)
            for i, slope, tangent in terms:
                moves[i] = moves[i] + found[slope] * tangent
            return [found[node] for node in nodes], moves

        return function


def _runs(predictor: Predictor) -> list[tuple[Any, list[Node]]]:
    """The coefficients in runs: adjacent elements of one input, with its address, or others, with None."""

    def source(item: tuple[int, Node]) -> Any:
        place, node = item
        return (*node.detail[:2], node.detail[2] - place) if node.op == "input" and node.dtype == FLOAT else None

    runs = itertools.groupby(enumerate(predictor.coefficients), source)
    return [(key, [node for _, node in items]) for key, items in runs]


def _no_other_input(node: Node) -> Array:
    raise AssertionError(f"input {node.detail} was not supplied")


def take(vector: Array, positions: Sequence[int]) -> Array:
    """`vector[positions]` for increasing positions, as a slice where they are adjacent."""
    if positions[-1] - positions[0] + 1 == len(positions):
        return vector[positions[0] : positions[-1] + 1]
    return vector[np.array(positions)]
