"""A graph of scalar operations, with exact derivatives.

Equal expressions are one node, zeros vanish, and derivatives run forwards. So a Hessian costs what it
would by hand, and the branch of a `where` that is not taken cannot spoil one with NaN.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# What a node's value depends on, as bits of `Node.reads`.
THETA, ROW, CAPTURED = 1, 2, 4
FLOAT, BOOL = np.dtype(np.float64), np.dtype(np.bool_)

COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")

# Each operation on arrays, and on constants.
_OPERATIONS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "add": (lax.add, np.add),
    "mul": (lax.mul, np.multiply),
    "reciprocal": (lambda x: 1.0 / x, np.reciprocal),
    "exp": (lax.exp, np.exp),
    "log": (lax.log, np.log),
    "log1p": (lax.log1p, np.log1p),
    "abs": (lax.abs, np.abs),
    "sign": (lax.sign, np.sign),
    "max": (lax.max, np.maximum),
    "min": (lax.min, np.minimum),
    "lt": (lax.lt, np.less),
    "le": (lax.le, np.less_equal),
    "gt": (lax.gt, np.greater),
    "ge": (lax.ge, np.greater_equal),
    "eq": (lax.eq, np.equal),
    "ne": (lax.ne, np.not_equal),
    "and": (lax.bitwise_and, np.bitwise_and),
    "or": (lax.bitwise_or, np.bitwise_or),
    "not": (lax.bitwise_not, np.invert),
    "where": (jnp.where, np.where),
    "stop_gradient": (lax.stop_gradient, lambda x: x),
}
NATIVE = frozenset(_OPERATIONS)
# What can be had from outside of a node that is tied to a loop.
EXITS = ("sum", "last", "stacked")


@dataclass(frozen=True, eq=False)
class Loop:
    length: int
    reverse: bool


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """One scalar. Besides the native operations, `op` is one of:

    - `"constant"` or `"input"`, with the value or the input's address in `detail`;
    - `"convert"`, a change of dtype;
    - `"foreign"`, an output of a JAX operation, described in `detail`;
    - `"custom"`, equal to its first argument, and differentiated by a user's rule in the others.

    A node with a `length` stands for one scalar at each of that many steps. It may also be:

    - `"vector"`, a constant;
    - `"state"`, of a recursion, whose arguments are its first value and its next. They make the graph cyclic.

    Whatever is computed step by step from a state is tied to its `loop`. Of such a node, `"stacked"` has all the values
    untied, `"sum"` adds them, and `"whole"` holds them as one operand; `"last"` is a state after the last step. `stage`
    counts the loops that must have run before the node is known.
    """

    id: int
    op: str
    args: tuple["Node", ...]
    detail: Any
    dtype: np.dtype
    reads: int
    length: int = 0
    loop: Loop | None = None
    stage: int = 0

    @property
    def is_stepwise(self) -> bool:
        """Whether its value at a step follows from its arguments' at that step."""
        if self.op == "foreign":
            return bool(self.length and self.detail[0].stepwise)
        return bool(self.length) and self.op not in ("input", "vector", "stacked")


def operands(node: Node) -> tuple[Node, ...]:
    """The arguments that a node's value is computed from."""
    return node.args[:1] if node.op == "custom" else node.args


def upstream(outputs: Iterable[Node], enter: Callable[[Node], Iterable[Node]] = lambda n: n.args) -> list[Node]:
    """`outputs` and the nodes reached from them through `enter`, arguments first."""
    found = set(outputs)
    waiting = list(found)
    while waiting:
        for arg in enter(waiting.pop()):
            if arg not in found:
                found.add(arg)
                waiting.append(arg)
    return sorted(found, key=lambda node: node.id)


def evaluate(
    outputs: Sequence[Node], known: Mapping[Node, Any], load: Callable[[Node], Any], *, one_step: bool = False
) -> list[Any]:
    """The values of `outputs`, given some nodes' values and a function that reads any other input.

    Values are JAX scalars, and vectors for nodes that have a length, unless they are those of `one_step`.
    """
    values: dict[Any, Any] = dict(known)

    def needs(node: Node) -> tuple[Node, ...]:
        return () if node in known else operands(node)

    for node in upstream(outputs, needs):
        if node in known:
            continue
        args = [values[arg] for arg in needs(node)]
        if node.op == "constant":
            values[node] = node.detail
        elif node.op == "input":
            values[node] = load(node)
        elif node.op == "convert":
            values[node] = args[0].astype(node.dtype)
        elif node.op == "vector":
            values[node] = node.detail.value
        elif node.op in ("custom", "whole"):
            values[node] = args[0]
        elif node.op == "sum":
            values[node] = jnp.sum(args[0])
        elif node.op == "foreign":
            operation, position = node.detail
            if (operation, node.args) not in values:
                axes = [0 if arg.length else None for arg in node.args]
                mapped = node.is_stepwise and not (one_step or operation.elementwise)
                run = jax.vmap(operation.evaluate, (axes,)) if mapped else operation.evaluate
                values[operation, node.args] = run(args)
            values[node] = values[operation, node.args][position]
        else:
            values[node] = _OPERATIONS[node.op][0](*args)
    return [values[node] for node in outputs]


class Graph:
    """Makes nodes, simplified and never twice."""

    def __init__(self) -> None:
        self._nodes: dict[Hashable, Node] = {}
        self._derivatives: dict[Node, dict[Node, Node]] = {}
        self.zero, self.one = self.constant(0.0), self.constant(1.0)
        # The nodes that the parameters act through. Derivatives stop at them.
        self.variables: tuple[Node, ...] = ()

    def __len__(self) -> int:
        return len(self._nodes)

    def node(
        self, op: str, args: Sequence[Node], detail: Any, dtype: np.dtype, reads: int = 0, length: int | None = None
    ) -> Node:
        """A node that is given no `length` is computed step by step, and takes its operands' length and loop."""
        key = op, tuple(args), detail.tobytes() if op == "constant" else detail, dtype
        if key in self._nodes:
            return self._nodes[key]
        made = Node(0, op, tuple(args), detail, dtype, reads, length or 0)
        if length is None and (stepping := [arg for arg in operands(made) if arg.length]):
            made.length = stepping[0].length
            made.loop = max(stepping, key=lambda arg: (arg.loop is not None, arg.stage)).loop
            if op != "custom":
                made.args = tuple(arg if arg.loop is made.loop else self.over_steps("stacked", arg) for arg in args)
        for arg in made.args:
            made.reads |= arg.reads
            made.stage = max(made.stage, arg.stage + (op in EXITS and arg.loop is not None))
        made.id, self._nodes[key] = len(self._nodes), made
        return made

    def state(self, loop: Loop, dtype: np.dtype, given: Sequence[Node]) -> Node:
        """A new state of a loop that reads the `given` nodes. Its arguments are set once its next value is known."""
        state = self.node("state", given, len(self), dtype, length=loop.length)
        state.args, state.loop = (), loop
        return state

    def over_steps(self, op: str, x: Node, length: int = 0) -> Node:
        """One of the `EXITS`, or `"whole"`. A sum is told the `length`, because x may be the same at every step."""
        if op == "sum" and not x.length:
            return self.mul(self.constant(length, x.dtype), x)
        if not x.length or (op == "stacked" and x.loop is None):
            return x
        x = self.over_steps("stacked", x) if op == "whole" else x
        return self.node(op, (x,), length, x.dtype, length=x.length if op == "stacked" else 0)

    def constant(self, value: Any, dtype: np.dtype = FLOAT) -> Node:
        value = np.asarray(value).astype(dtype)[()]
        return self.node("constant", (), dtype.type(0) if value == 0 else value, dtype)

    def convert(self, x: Node, dtype: np.dtype) -> Node:
        if x.op == "constant":
            return self.constant(x.detail, dtype)
        return x if x.dtype == dtype else self.node("convert", (x,), None, dtype)

    def apply(self, op: str, *args: Node) -> Node:
        dtype = BOOL if op in COMPARISONS else args[-1].dtype
        if all(arg.op == "constant" for arg in args):
            with np.errstate(all="ignore"):
                return self.constant(_OPERATIONS[op][1](*(arg.detail for arg in args)), dtype)
        if op in ("add", "mul"):
            a, b = args = tuple(sorted(args, key=lambda arg: (arg.op != "constant", arg.id)))
            if a.op == "constant" and a.detail == 0:
                return b if op == "add" else a
            if op == "mul":
                (size_a, a), (size_b, b) = self._split_constant(a), self._split_constant(b)
                size = self.constant(size_a * size_b, dtype)
                # Constants move outwards, where they merge, so that equal products are seen to be equal.
                rest = [factor for factor in sorted((a, b), key=lambda n: n.id) if factor.op != "constant"]
                product = rest[0] if len(rest) == 1 else self.node("mul", rest, None, dtype)
                return product if size.detail == 1 else self.node("mul", (size, product), None, dtype)
            if dtype == FLOAT:
                (size_a, a), (size_b, b) = self._split_constant(a), self._split_constant(b)
                if a is b:
                    return self.mul(self.constant(size_a + size_b), a)
        if op == "where" and (args[1] is args[2] or args[0].op == "constant"):
            return args[1] if args[1] is args[2] or args[0].detail else args[2]
        if op == "abs" and self._split_constant(args[0])[0] == -1:
            return self.apply("abs", self._split_constant(args[0])[1])
        if op == "log" and (unwound := self._log_of_exponentials(args[0])) is not None:
            return unwound
        return self.node(op, args, None, dtype)

    def _log_of_exponentials(self, x: Node) -> Node | None:
        """log x with θ under no logarithm, if x has θ only in exponential factors, as scales and rates often do."""
        exponent, rest = self._exponential_factor(x)
        if exponent is self.zero or rest.reads & THETA:
            return None
        return self.add(exponent, self.apply("log", rest))

    def _exponential_factor(self, x: Node, depth: int = 6) -> tuple[Node, Node]:
        """a and b with x = exp(a)·b, looking through at most `depth` products."""
        if x.op == "exp":
            return x.args[0], self.one
        if x.op not in ("mul", "reciprocal") or not depth or not x.reads & THETA:
            return self.zero, x
        exponents, rests = zip(*(self._exponential_factor(arg, depth - 1) for arg in x.args), strict=True)
        return self.add(*exponents) if x.op == "mul" else self.negative(*exponents), self.apply(x.op, *rests)

    def _split_constant(self, x: Node) -> tuple[Any, Node]:
        if x.op == "constant":
            return x.detail, self.one
        if x.op == "mul" and x.args[0].op == "constant":
            return x.args[0].detail, x.args[1]
        return 1, x

    def add(self, a: Node, b: Node) -> Node:
        return self.apply("add", a, b)

    def mul(self, a: Node, b: Node) -> Node:
        return self.apply("mul", a, b)

    def negative(self, x: Node) -> Node:
        # For an unsigned type −1 wraps round, and so does the product.
        return self.mul(self.constant(-1, x.dtype), x)

    def subtract(self, a: Node, b: Node) -> Node:
        return self.add(a, self.negative(b))

    def where(self, condition: Node, a: Node, b: Node) -> Node:
        return self.apply("where", condition, a, b)

    def reduce(self, op: str, nodes: Sequence[Node]) -> Node:
        if len(nodes) == 1:
            return nodes[0]
        half = len(nodes) // 2
        return self.apply(op, self.reduce(op, nodes[:half]), self.reduce(op, nodes[half:]))

    def derivatives(self, outputs: Sequence[Node], variable: Node) -> list[Node]:
        """∂outputs/∂variable, with `self.variables` held still."""
        known = self._derivatives.setdefault(variable, dict.fromkeys(self.variables, self.zero))
        known[variable] = self.one

        def needs(node: Node) -> tuple[Node, ...]:
            constant = node.dtype != FLOAT or node.op in ("sign", "stop_gradient")
            if node in known or constant or node.reads & variable.reads != variable.reads:
                return ()
            return node.args[1:] if node.op in ("custom", "where") else node.args

        states = []
        for node in upstream(outputs, needs):
            if node in known:
                continue
            if node.loop is not None and node.op == "state":
                moves = any(known.get(reached, self.zero) is not self.zero for reached in upstream([node], needs))
                known[node] = self.state(node.loop, FLOAT, [node]) if moves else self.zero
                states += [node] if moves else []
                continue
            tangents = [known[arg] for arg in needs(node)]
            still = all(tangent is self.zero for tangent in tangents)
            known[node] = self.zero if still else self._chain(node, tangents)
        for state in states:
            known[state].args = tuple(known[arg] for arg in state.args)
        return [known[node] for node in outputs]

    def _chain(self, node: Node, tangents: list[Node]) -> Node:
        op, args = node.op, node.args
        if op == "add":
            return self.add(*tangents)
        if op in (*EXITS, "whole"):
            return self.over_steps(op, tangents[0], node.detail)
        if op == "mul":
            return self.add(self.mul(tangents[0], args[1]), self.mul(args[0], tangents[1]))
        if op == "reciprocal":
            return self.negative(self.mul(self.mul(tangents[0], node), node))
        if op == "exp":
            return self.mul(tangents[0], node)
        if op in ("log", "log1p"):
            base = args[0] if op == "log" else self.add(self.one, args[0])
            return self.mul(tangents[0], self.apply("reciprocal", base))
        if op == "where":
            return self.where(args[0], *tangents)
        if op == "abs":
            return self.where(self._rising(args[0]), tangents[0], self.negative(tangents[0]))
        if op in ("max", "min"):
            return self.where(self._rising(self.subtract(*args)), *tangents[:: 1 if op == "max" else -1])
        operation, position = node.detail
        return operation.tangents(args[1:] if op == "custom" else args, tangents)[position]

    def _rising(self, x: Node) -> Node:
        """Whether x > 0 an instant after the variables start to move in one fixed direction.

        All ties are thus broken towards the same side, so a smooth function written with `abs` and
        `maximum` has its true derivatives at the ties too, which is where fits tend to start.
        """
        speeds = [
            self.mul(self.constant(np.sqrt(2.0 + position)), self.derivatives([x], variable)[0])
            for position, variable in enumerate(self.variables)
        ]
        speed = self.reduce("add", speeds or [self.zero])
        forwards = self.apply("ge", speed, self.zero)
        return self.where(forwards, self.apply("ge", x, self.zero), self.apply("gt", x, self.zero))
