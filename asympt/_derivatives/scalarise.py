"""Turns the jaxpr of a row function into scalar nodes. Arrays become NumPy arrays of nodes."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from .._compiling.cache import ByIdentity
from .._jaxprs.calls import plain_call
from .._jaxprs.elementwise import ELEMENTWISE_FUNCTIONS
from .._jaxprs.interpreter import AnyJaxpr, bind, interpret
from .._jaxprs.numpy_rules import REARRANGING, broadcast_in_dim
from .graph import FLOAT, NATIVE, THETA, Graph, Node

MAX_NODES = 40_000


class NotScalar(Exception):
    """The function is better left as array code; the message says why."""


def array_of(nodes: Sequence[Node], shape: Sequence[int]) -> np.ndarray:
    result = np.empty(len(nodes), dtype=object)
    result[:] = nodes
    return result.reshape(shape)


def map_nodes(fn: Callable[..., Node], *arrays: np.ndarray) -> np.ndarray:
    shape = np.broadcast_shapes(*(a.shape for a in arrays))
    columns = [np.broadcast_to(a, shape).ravel() for a in arrays]
    return array_of([fn(*args) for args in zip(*columns, strict=True)], shape)


def _unflatten(flat: Sequence[Any], shapes: Sequence[tuple[int, ...]]) -> list[Any]:
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    return [flat[end - math.prod(shape) : end] for shape, end in zip(shapes, ends, strict=True)]


class Operation:
    """A JAX operation that the graph has no rule for, as a function of flat lists of scalars."""

    def __init__(self, scalariser: "Scalariser", eqn: Any, elementwise: bool, stepwise: bool = True) -> None:
        self._scalariser, self.eqn, self.elementwise, self.stepwise = scalariser, eqn, elementwise, stepwise
        self._shapes = [() if elementwise else v.aval.shape for v in eqn.invars]
        self._short = [scalariser.short(shape) for shape in self._shapes]
        self._rules: dict[Hashable, Any] = {}

    def _joined(self, parts: Sequence[Any], shape: tuple[int, ...]) -> Any:
        if (axis := self._scalariser.long_axis(shape)) is None:
            return jnp.stack(parts).reshape(shape) if shape else parts[0]
        vectors = jnp.stack([jnp.broadcast_to(part, shape[axis]) for part in parts])
        return jnp.moveaxis(vectors.reshape(*shape[:axis], *shape[axis + 1 :], shape[axis]), -1, axis)

    def _parts(self, array: Any) -> list[Any]:
        if (axis := self._scalariser.long_axis(array.shape)) is None:
            return list(array.ravel()) if array.ndim else [array]
        return list(jnp.moveaxis(array, axis, -1).reshape(-1, array.shape[axis]))

    def evaluate(self, args: Sequence[Any]) -> list[Any]:
        if self.elementwise:
            return bind(self.eqn, *(jnp.broadcast_arrays(*args) if any(map(np.ndim, args)) else args))
        arrays = map(self._joined, _unflatten(args, self._short), self._shapes)
        return [part for result in bind(self.eqn, *arrays) for part in self._parts(result)]

    def tangents(self, args: Sequence[Node], tangents: Sequence[Node]) -> list[Node]:
        """The outputs' tangents, by JAX's own rule for the operation, itself turned into nodes."""
        primals, moves = (
            [array_of(parts, shape) for parts, shape in zip(_unflatten(x, self._short), self._short, strict=True)]
            for x in (args, tangents)
        )
        zero = self._scalariser.graph.zero
        moving = tuple(i for i, move in enumerate(moves) if any(t is not zero for t in move.flat))
        if moving not in self._rules:
            self._rules[moving] = self._trace_rule(moving)
        outputs = self._scalariser.call(self._rules[moving], [*primals, *(moves[i] for i in moving)])
        return [node for output in outputs for node in output.flat]

    def _trace_rule(self, moving: tuple[int, ...]) -> Any:
        def rule(primals: list[Any], tangents: list[Any]) -> list[Any]:
            def of_moving(*values: Any) -> list[Any]:
                changed = dict(zip(moving, values, strict=True))
                return bind(self.eqn, *(changed.get(i, primal) for i, primal in enumerate(primals)))

            _, moved = jax.jvp(of_moving, [primals[i] for i in moving], tangents)
            return [t if t.dtype == FLOAT else np.zeros(t.shape) for t in moved]

        avals = [jax.ShapeDtypeStruct(s, v.aval.dtype) for s, v in zip(self._shapes, self.eqn.invars, strict=True)]
        with jax.core.eval_context():
            return jax.make_jaxpr(rule)(avals, [avals[i] for i in moving])


# Operations that only move their operands about, and which operands are positions.
_INDEXING = {"gather": slice(1, 2), "dynamic_slice": slice(1, None), "scatter": slice(1, 2), "pad": slice(0)}
_INDEXING["dynamic_update_slice"] = slice(2, None)
REDUCTIONS = {"reduce_sum": "add", "reduce_prod": "mul", "reduce_max": "max", "reduce_min": "min"}
REDUCTIONS |= {"reduce_and": "and", "reduce_or": "or"}
RUNNING = {"cumsum": "add", "cumprod": "mul"}


class Scalariser:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._operations: dict[Hashable, Operation] = {}

    def long_axis(self, shape: Sequence[int]) -> int | None:
        """The axis that is not taken apart into nodes. Here there is none."""
        return None

    def short(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of an array's nodes."""
        axis = self.long_axis(shape)
        return tuple(1 if i == axis else size for i, size in enumerate(shape))

    def constants(self, value: Any, dtype: Any = None) -> np.ndarray:
        if isinstance(value, jax.core.Tracer):
            raise NotScalar("a custom derivative closes over a traced value")
        self._require_room(np.size(value))
        # The tangent of an integer has a type without values.
        value = np.zeros(np.shape(value)) if dtype == jax.dtypes.float0 else np.asarray(value, dtype)
        return array_of([self.graph.constant(x, value.dtype) for x in value.flat], value.shape)

    def call(self, jaxpr: AnyJaxpr, args: Sequence[np.ndarray]) -> list[np.ndarray]:
        return interpret(jaxpr, args, self._step, lambda value, aval: self.constants(value, aval.dtype))

    def _step(self, eqn: JaxprEqn, args: list[np.ndarray]) -> list[np.ndarray]:
        avals: list[Any] = [v.aval for v in eqn.outvars]
        if eqn.effects or not all(isinstance(getattr(a, "dtype", None), np.dtype) for a in avals):
            raise NotScalar(f"it uses `{eqn.primitive.name}`")
        if any(var.aval.dtype.kind == "c" for var in [*eqn.invars, *eqn.outvars]):  # type: ignore[attr-defined]
            raise NotScalar("it uses complex numbers")
        self._require_room(sum(math.prod(self.short(aval.shape)) for aval in avals))
        result = self._equation(eqn, args)
        return result if isinstance(result, list) else [result]

    def _require_room(self, count: int) -> None:
        if len(self.graph) + count > MAX_NODES:
            raise NotScalar(f"one row takes more than {MAX_NODES:,} scalar operations")

    def _equation(self, eqn: Any, args: list[np.ndarray]) -> Any:
        graph, name, params = self.graph, eqn.primitive.name, eqn.params
        if name in REARRANGING:
            return REARRANGING[name](*args, **params)
        if (body := plain_call(eqn)) is not None:
            return self.call(body, args)
        if name == "custom_jvp_call":
            return self._custom(eqn, args)
        if name in REDUCTIONS and args[0].size:
            return self._reduce(REDUCTIONS[name], args[0], params["axes"])
        if name in RUNNING and not params["reverse"]:
            step = np.frompyfunc(lambda a, b: graph.apply(RUNNING[name], a, b), 2, 1)
            return step.accumulate(args[0], axis=params["axis"])
        if name == "dot_general" and args[0].size:
            return self._dot(args, params["dimension_numbers"], eqn.outvars[0].aval.dtype)
        if name == "iota":
            steps = self.constants(np.arange(params["shape"][params["dimension"]]), params["dtype"])
            return broadcast_in_dim(steps, shape=params["shape"], broadcast_dimensions=[params["dimension"]])
        if name in _INDEXING and (moved := self._index(eqn, args)) is not None:
            return moved
        if (scalar_rule := self._scalar_rule(eqn)) is not None:
            return map_nodes(scalar_rule, *args)
        flat = [node for arg in args for node in arg.flat]
        if any(node.reads & THETA for node in flat) or any(arg.size == 0 for arg in args):
            raise NotScalar(f"the parameters pass through `{name}`")
        return self._outputs(eqn, "foreign", Operation(self, eqn, elementwise=False), lambda _: flat)

    def _outputs(self, eqn: Any, op: str, operation: Operation, args: Callable[[int], list[Node]]) -> list[Any]:
        results: list[np.ndarray] = []
        for aval in (var.aval for var in eqn.outvars):
            axis, shape, first = self.long_axis(aval.shape), self.short(aval.shape), sum(x.size for x in results)
            length = None if operation.stepwise else 0 if axis is None else aval.shape[axis]
            places = range(first, first + math.prod(shape))
            nodes = [self.graph.node(op, args(i), (operation, i), aval.dtype, length=length) for i in places]
            results.append(array_of(nodes, shape))
        return results

    def _custom(self, eqn: Any, args: list[np.ndarray]) -> list[np.ndarray]:
        results = self.call(eqn.params["call_jaxpr"], args)
        inputs = [node for arg in args for node in arg.flat]
        values = [node for result in results for node in result.flat]
        if not any(node.reads for node in inputs):
            return results
        # Functions of one name and value may still have different rules, so only the equation itself identifies one.
        operation = self._operations.setdefault(ByIdentity(eqn), Operation(self, eqn, elementwise=False))
        self._require_room(len(values) * len(inputs))
        return self._outputs(eqn, "custom", operation, lambda i: [values[i], *inputs])

    def _scalar_rule(self, eqn: Any) -> Callable[..., Node] | None:
        graph, name, dtype = self.graph, eqn.primitive.name, eqn.outvars[0].aval.dtype
        if name in NATIVE:
            return lambda *args: graph.apply(name, *(graph.convert(a, args[0].dtype) for a in args))
        rules: dict[str, Callable[..., Node]] = {
            "add_any": graph.add,
            "sub": graph.subtract,
            "neg": graph.negative,
            "square": lambda x: graph.mul(x, x),
            "integer_pow": lambda x: self._power(x, eqn.params["y"]),
            "clamp": lambda low, x, high: graph.apply("min", graph.apply("max", x, low), high),
            "convert_element_type": lambda x: graph.convert(x, dtype),
            "select_n": self._select,
        }
        same_width = name == "bitcast_convert_type" and eqn.invars[0].aval.dtype.itemsize == dtype.itemsize
        if name in rules or not (name in ELEMENTWISE_FUNCTIONS or same_width):
            return rules.get(name)
        key = name, str(eqn.params), tuple(v.aval.dtype for v in eqn.invars)
        operation = self._operations.setdefault(key, Operation(self, eqn, elementwise=True))

        def elementwise(*args: Node) -> Node:
            if name == "div" and dtype == FLOAT and (args[0].reads | args[1].reads) & THETA:
                return graph.mul(args[0], graph.apply("reciprocal", args[1]))
            if name == "pow" and args[1].op == "constant" and args[1].detail in range(-8, 9):
                return self._power(args[0], int(args[1].detail))
            return graph.node("foreign", args, (operation, 0), dtype)

        return elementwise

    def _power(self, x: Node, exponent: int) -> Node:
        if exponent < 0:
            return self._power(self.graph.apply("reciprocal", x), -exponent)
        if exponent < 2:
            return x if exponent else self.graph.constant(1, x.dtype)
        return self.graph.mul(self._power(x, exponent // 2), self._power(x, exponent - exponent // 2))

    def _select(self, which: Node, *cases: Node) -> Node:
        graph = self.graph
        if which.dtype == np.bool_:
            return graph.where(which, cases[1], cases[0])
        zero = graph.constant(0, cases[0].dtype)
        picked = [
            graph.where(graph.apply("eq", which, graph.constant(i, which.dtype)), case, zero)
            for i, case in enumerate(cases)
        ]
        return graph.reduce("or" if zero.dtype == np.bool_ else "add", picked)

    def _reduce(self, op: str, x: np.ndarray, axes: Sequence[int]) -> np.ndarray:
        x = np.moveaxis(x, axes, range(-len(axes), 0))
        shape = x.shape[: x.ndim - len(axes)]
        return array_of([self.graph.reduce(op, list(row)) for row in x.reshape(math.prod(shape), -1)], shape)

    def _dot(self, args: list[np.ndarray], dimensions: Any, dtype: np.dtype) -> np.ndarray:
        laid_out, free = [], []
        for x, contracted, batch in zip(args, *dimensions, strict=True):
            rest = [axis for axis in range(x.ndim) if axis not in (*contracted, *batch)]
            sizes = [math.prod(x.shape[axis] for axis in axes) for axes in (batch, rest, contracted)]
            x = map_nodes(lambda node: self.graph.convert(node, dtype), x)
            laid_out.append(x.transpose([*batch, *rest, *contracted]).reshape(sizes))
            free += [x.shape[axis] for axis in rest]
        left, right = laid_out
        self._require_room(2 * left.size * right.shape[1])
        sums = self._reduce("add", map_nodes(self.graph.mul, left[:, :, None], right[:, None]), [3])
        return sums.reshape([*(args[0].shape[axis] for axis in dimensions[1][0]), *free])

    def _index(self, eqn: Any, args: list[np.ndarray]) -> np.ndarray | None:
        """Runs the operation on the nodes' serial numbers, for each value of at most one unknown index."""
        graph = self.graph
        positions = range(len(args))[_INDEXING[eqn.primitive.name]]
        unknown = {node for i in positions for node in args[i].flat if node.op != "constant"}
        nodes = [node for i, arg in enumerate(args) if i not in positions for node in arg.flat]
        if len(unknown) > 1 or not any(node.reads & THETA for node in nodes):
            return None
        if eqn.outvars[0].aval.dtype != FLOAT:
            return None
        # Serial numbers are kept apart from any value that a gather fills in.
        first = 2.0**40
        serial = {node: first + i for i, node in enumerate(nodes)}
        trials = np.zeros(1, int)
        if unknown:
            # Every position, and one beyond each end, as far as the index's type can hold them.
            limits = np.iinfo(next(iter(unknown)).dtype)
            trials = np.arange(max(-1, limits.min), min(max(args[0].shape), limits.max) + 1)
        self._require_room(2 * len(trials) * math.prod(eqn.outvars[0].aval.shape))

        def numbers(i: int) -> np.ndarray:
            if i not in positions:
                return np.array([serial[node] for node in args[i].flat]).reshape(args[i].shape)
            values = [[t if node in unknown else node.detail for node in args[i].flat] for t in trials]
            return np.array(values, eqn.invars[i].aval.dtype).reshape(len(trials), *args[i].shape)

        axes = [0 if i in positions else None for i in range(len(args))]
        run = jax.vmap(lambda *xs: bind(eqn, *xs)[0], axes, axis_size=len(trials))
        with jax.core.eval_context():
            moved = np.asarray(jax.jit(run)(*map(numbers, range(len(args)))))
        found = [nodes[int(x - first)] if first <= x < 2 * first else graph.constant(x) for x in moved.flat]
        cases = array_of(found, moved.shape)
        if not unknown:
            return cases[0, ...]
        (index,) = unknown
        low, high = (graph.constant(t, index.dtype) for t in trials[[0, -1]])
        clipped = graph.convert(graph.apply("min", graph.apply("max", index, low), high), np.dtype(np.int64))
        which = graph.add(clipped, graph.constant(-trials[0], clipped.dtype))
        return map_nodes(lambda *options: self._select(which, *options), *(cases[t, ...] for t in range(len(trials))))
