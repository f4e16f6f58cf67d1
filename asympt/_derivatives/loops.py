"""Evaluates a graph that has recursions, with each as one `scan` over scalars.

Sums over the steps are carried along with the states and their derivatives, so nothing is stored for each step. Under
`vmap` every carried number becomes a vector over the batch, which fills the processor's registers.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from .graph import EXITS, THETA, Loop, Node, evaluate, operands, upstream


def _no_input(node: Node) -> Any:
    raise AssertionError(f"input {node.detail} was not supplied")


def _run(loop: Loop, exits: list[Node], known: Mapping[Node, Any], load: Callable[[Node], Any]) -> dict[Node, Any]:
    def is_inside(node: Node) -> bool:
        # What moves with θ is cheaper to compute at each step than to store and read back.
        return node.loop is loop or (node.is_stepwise and bool(node.reads & THETA) and node not in known)

    def enter(node: Node) -> Sequence[Node]:
        return () if not is_inside(node) else node.args[1:] if node.op == "state" else operands(node)

    reached = upstream([node.args[0] for node in exits], enter)
    states = [node for node in reached if node.op == "state"]
    outer = [node for node in reached if not is_inside(node) and node.op != "constant"]
    found = evaluate_with_loops([*outer, *(state.args[0] for state in states)], known, load)
    given, first = dict(zip(outer, found, strict=False)), found[len(outer) :]
    stepped = [node for node in outer if node.length]
    sums, stacks = ([node for node in exits if node.op == op] for op in ("sum", "stacked"))

    def typed(nodes: Sequence[Node], values: Sequence[Any]) -> list[Any]:
        return [jnp.asarray(value, node.dtype) for node, value in zip(nodes, values, strict=True)]

    def step(carry: tuple[list[Any], list[Any]], row: list[Any]) -> tuple[tuple[list[Any], list[Any]], list[Any]]:
        now = given | dict(zip([*stepped, *states], [*row, *carry[0]], strict=True))
        wanted = [*(state.args[1] for state in states), *(node.args[0] for node in [*sums, *stacks])]
        values = iter(typed(wanted, evaluate(wanted, now, _no_input, one_step=True)))
        following = list(itertools.islice(values, len(states)))
        return (following, [total + next(values) for total in carry[1]]), list(values)

    start = typed(states, first), typed(sums, [0] * len(sums))
    (last, totals), stacked = lax.scan(step, start, [given[node] for node in stepped], loop.length, loop.reverse)
    ends = dict(zip(states, last, strict=True))
    results = dict(zip([*sums, *stacks], [*totals, *stacked], strict=True))
    return results | {node: ends[node.args[0]] for node in exits if node.op == "last"}


def evaluate_with_loops(outputs: Sequence[Node], known: Mapping[Node, Any], load: Callable[[Node], Any]) -> list[Any]:
    """As `evaluate`. All that is wanted of a loop at one stage comes from a single run of it."""
    values = dict(known)
    needed = upstream(outputs, lambda node: () if node in known else operands(node))
    runs: dict[tuple[int, Loop], list[Node]] = {}
    for node in sorted(needed, key=lambda node: node.stage):
        if node.op in EXITS and node not in known and (loop := node.args[0].loop) is not None:
            runs.setdefault((node.stage, loop), []).append(node)
    for (_, loop), exits in runs.items():
        values |= _run(loop, exits, values, load)
    return evaluate(outputs, values, load)
