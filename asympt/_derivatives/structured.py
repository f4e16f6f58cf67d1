"""Turns a function with recursions, branches or small matrices into nodes.

An array may have one *long* axis, such as time. Its array of nodes has length 1 there, and each node stands for a
vector. The state of a `scan` is such a vector too, so a step and the code around it become one expression.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from .._compiling.cache import ByIdentity
from .._jaxprs.calls import called_body, scan_operands, scan_results
from .._jaxprs.elementwise import MOVES, is_elementwise
from .._jaxprs.indices import READS
from .._jaxprs.numpy_rules import REARRANGING
from . import small_linalg
from .graph import FLOAT, THETA, Graph, Loop, Node
from .scalarise import REDUCTIONS, RUNNING, NotScalar, Operation, Scalariser, array_of, map_nodes

# A loop of this many steps is written out, and so is one of the second number inside another.
_UNROLLED, _UNROLLED_INSIDE = 3, 8
_MAX_ORDER = 6
# θ may pass through these along a long axis, as array code: their derivatives are made of the same kind.
_ALONG_AXIS = MOVES | {"cumsum", "scatter-add", "reduce_max", "reduce_min"}


class StructuredScalariser(Scalariser):
    def __init__(self, graph: Graph, is_long: Callable[[int], bool]) -> None:
        super().__init__(graph)
        self._is_long = is_long

    def long_axis(self, shape: Sequence[int]) -> int | None:
        axes = [axis for axis, size in enumerate(shape) if self._is_long(size)]
        if len(axes) > 1:
            raise NotScalar("it has an array with two long axes")
        return axes[0] if axes else None

    def constants(self, value: Any, dtype: Any = None) -> np.ndarray:
        if isinstance(value, jax.core.Tracer) or (axis := self.long_axis(np.shape(value))) is None:
            return super().constants(value, dtype)
        value = np.asarray(value, dtype)
        vectors = np.moveaxis(value, axis, -1).reshape(-1, value.shape[axis])
        nodes = [self.graph.node("vector", (), ByIdentity(v), v.dtype, length=len(v)) for v in vectors]
        return array_of(nodes, self.short(value.shape))

    def _length(self, var: Any) -> int:
        axis = self.long_axis(var.aval.shape)
        return 0 if axis is None else int(var.aval.shape[axis])

    def _equation(self, eqn: Any, args: list[np.ndarray]) -> Any:
        name = eqn.primitive.name
        rules = {"scan": self._scan, "cond": self._cond, "custom_linear_solve": self._linear_solve, "lu": self._lu}
        rules |= dict.fromkeys(["cholesky", "triangular_solve"], self._triangular)
        if name in rules and any(node.reads & THETA for arg in args for node in arg.flat):
            return rules[name](eqn, args)
        lengths = [self._length(var) for var in (*eqn.invars, *eqn.outvars)]
        if not any(lengths) or (called_body(eqn) is not None and name != "custom_vmap_call"):
            return super()._equation(eqn, args)
        if self._is_in_step(eqn, args):
            if name not in READS or lengths[-1]:
                raise NotScalar("a step of a loop works on a long array")
            return self._as_array_code(eqn, args, in_step=True)
        if is_elementwise(eqn):
            return super()._equation(eqn, args)
        found = self._beside_long_axis(eqn, args, lengths)
        return self._as_array_code(eqn, args, in_step=False) if found is None else found

    def _is_in_step(self, eqn: JaxprEqn, args: list[np.ndarray]) -> bool:
        """Whether an operand without a long axis stands for one value at each step."""
        pairs = zip(eqn.invars, args, strict=True)
        return any(node.length for var, arg in pairs if not self._length(var) for node in arg.flat)

    def _beside_long_axis(self, eqn: Any, args: list[np.ndarray], lengths: list[int]) -> Any:
        """The result of an operation that leaves the long axis as it is, or sums over it. Otherwise None."""
        name, params, length = eqn.primitive.name, eqn.params, max(lengths)
        shapes = [var.aval.shape for var in (*eqn.invars, *eqn.outvars)]
        axis, result = self.long_axis(shapes[0]), self.short(shapes[-1])
        if name == "broadcast_in_dim":
            return REARRANGING[name](*args, **params | {"shape": result})
        if name in ("reduce_sum", "dot_general") and set(lengths) <= {0, length}:
            found = super()._equation(eqn, args)
            return found if lengths[-1] else map_nodes(lambda node: self.graph.over_steps("sum", node, length), found)
        if set(lengths) != {length}:
            return None
        if name == "reshape":
            before = {math.prod(shape[: self.long_axis(shape)]) for shape in shapes}
            return args[0].reshape(result) if len(before) == 1 and params["dimensions"] is None else None
        if name == "slice":
            return REARRANGING[name](*args, **params)
        if name == "rev" and axis in params["dimensions"]:
            return None
        runs_beside = name in RUNNING and params["axis"] != axis and not params["reverse"]
        if name in REARRANGING or name in REDUCTIONS or runs_beside:
            return super()._equation(eqn, args)
        return None

    def _as_array_code(self, eqn: Any, args: list[np.ndarray], in_step: bool) -> list[np.ndarray]:
        graph, flat = self.graph, []
        for var, arg in zip(eqn.invars, args, strict=True):
            op = "whole" if in_step else "stacked"
            flat += [graph.over_steps(op, node) if self._length(var) else node for node in arg.flat]
        moves = any(node.reads & THETA and node.dtype == FLOAT for node in flat)
        if (moves and eqn.primitive.name not in _ALONG_AXIS) or any(arg.size == 0 for arg in args):
            raise NotScalar(f"the parameters pass through `{eqn.primitive.name}`")
        return self._outputs(eqn, "foreign", Operation(self, eqn, elementwise=False, stepwise=in_step), lambda _: flat)

    def _cond(self, eqn: Any, args: list[np.ndarray]) -> list[np.ndarray]:
        """Every branch is computed. Derivatives run forwards, so those not taken cannot spoil them."""
        results = [self.call(branch, args[1:]) for branch in eqn.params["branches"]]
        which = args[0].item()
        if which.length and any(map(self._length, eqn.outvars)):
            raise NotScalar("a step of a loop works on a long array")

        def choose(*cases: Node) -> Node:
            is_at = lambda i: self.graph.apply("le", which, self.graph.constant(i, which.dtype))
            pairs = reversed(list(enumerate(cases[:-1])))
            return functools.reduce(
                lambda rest, pair: self.graph.where(is_at(pair[0]), pair[1], rest), pairs, cases[-1]
            )

        return [map_nodes(choose, *cases) for cases in zip(*results, strict=True)]

    def _scan(self, eqn: Any, args: list[np.ndarray]) -> list[np.ndarray]:
        graph, length, body = self.graph, eqn.params["length"], eqn.params["jaxpr"]
        constants, first, stepped = scan_operands(eqn, args)
        inside = self._is_in_step(eqn, args)
        if 0 < length <= (_UNROLLED_INSIDE if inside else _UNROLLED) and not self._is_long(length):
            return self._unrolled(eqn, constants, first, stepped)
        carried, stacks = scan_results(eqn, eqn.outvars)
        if inside or any(map(self._length, carried)) or ((stepped or stacks) and not self._is_long(length)):
            raise NotScalar("it has a loop inside a loop, or one over a long state")
        stored = lambda arrays: [map_nodes(lambda node: graph.over_steps("stacked", node), x) for x in arrays]
        constants, stepped, loop = stored(constants), stored(stepped), Loop(length, eqn.params["reverse"])
        given = [node for array in (*constants, *first, *stepped) for node in array.flat]
        states = [map_nodes(lambda node: graph.state(loop, node.dtype, given), array) for array in first]
        following, rows = scan_results(eqn, self.call(body, [*constants, *states, *(x[0, ...] for x in stepped)]))
        for arrays in zip(states, first, following, strict=True):
            for state, *ends in zip(*(array.flat for array in arrays), strict=True):
                state.args = tuple(ends)
        last = [map_nodes(lambda state: graph.over_steps("last", state), array) for array in states]
        return [*last, *(row[None] for row in rows)]

    def _unrolled(
        self, eqn: Any, constants: list[np.ndarray], carry: list[np.ndarray], stepped: list[np.ndarray]
    ) -> list[np.ndarray]:
        steps, rows = range(eqn.params["length"]), {}
        for i in reversed(steps) if eqn.params["reverse"] else steps:
            results = self.call(eqn.params["jaxpr"], [*constants, *carry, *(x[i, ...] for x in stepped)])
            carry, rows[i] = scan_results(eqn, results)
        return [*carry, *map(np.stack, zip(*(rows[i] for i in steps), strict=True))]

    def _require_small(self, eqn: Any) -> None:
        matrices = [var.aval for var in eqn.invars]
        if any(aval.dtype != FLOAT or max(aval.shape[-2:]) > _MAX_ORDER for aval in matrices):
            raise NotScalar(f"it factorises a matrix of an order above {_MAX_ORDER}")
        if any(self.long_axis(aval.shape[-2:]) is not None for aval in matrices):
            raise NotScalar("it has as many steps as a matrix has rows")

    def _triangular(self, eqn: Any, args: list[np.ndarray]) -> list[np.ndarray]:
        graph, params = self.graph, eqn.params
        self._require_small(eqn)

        def substitute(a: np.ndarray, b: np.ndarray) -> np.ndarray:
            flip = params["transpose_a"] == params["left_side"]
            a, b = a.T if flip else a, b if params["left_side"] else b.T
            x = small_linalg.substitute(graph, a, b, params["lower"] != flip, params["unit_diagonal"])
            return x if params["left_side"] else x.T

        results = np.empty(args[-1].shape, object)
        for index in np.ndindex(args[0].shape[:-2]):
            a, *b = (stack[index] for stack in args)
            results[index] = substitute(a, *b) if b else small_linalg.cholesky(graph, a, self._root)
        return [results]

    def _lu(self, eqn: Any, args: list[np.ndarray]) -> list[np.ndarray]:
        self._require_small(eqn)
        (stack,), order = args, args[0].shape[-1]
        if stack.shape[-2] != order:
            raise NotScalar("it factorises a matrix that is not square")
        factors, pivots, places = (np.empty(self.short(var.aval.shape), object) for var in eqn.outvars)
        for index in np.ndindex(stack.shape[:-2]):
            numbered = np.column_stack([stack[index], self.constants(np.arange(order), FLOAT)])
            rows, pivots[index] = small_linalg.eliminate(self.graph, numbered, labels=1)
            factors[index], places[index] = rows[:, :-1], rows[:, -1]
        whole = lambda node: self.graph.convert(node, eqn.outvars[1].aval.dtype)
        return [factors, map_nodes(whole, pivots), map_nodes(whole, places)]

    def _linear_solve(self, eqn: Any, args: list[np.ndarray]) -> list[np.ndarray]:
        """The matrix is read off the product that the solve undoes, a column at a time."""
        counts, b = eqn.params["const_lengths"], args[-1]
        is_one_array = len(args) == sum(counts) + 1 and len(eqn.outvars) == 1
        if not is_one_array or b.size > _MAX_ORDER**2 or self._length(eqn.invars[-1]):
            raise NotScalar("it solves a large linear system")
        units = (self.constants(unit.reshape(b.shape)) for unit in np.eye(b.size))
        columns = [self.call(eqn.params["jaxprs"].matvec, [*args[: counts.matvec], unit])[0].ravel() for unit in units]
        return [small_linalg.solve(self.graph, np.column_stack(columns), b.ravel()).reshape(b.shape)]

    def _root(self, x: Node) -> Node:
        root: Node = self.call(_square_root(), [array_of([x], ())])[0].item()
        return root


@functools.cache
def _square_root() -> Any:
    with jax.core.eval_context():
        return jax.make_jaxpr(jax.lax.sqrt)(np.float64(1))
