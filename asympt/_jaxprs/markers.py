"""Named calls by which one part of the package tells another, through a trace, what a computation is for."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax
from jax.extend.core import JaxprEqn

T = TypeVar("T")


def held_constant(fn: Callable[[], T]) -> T:
    """`fn()`, for a value that the final result does not depend on, such as the place of a quadrature rule.

    No derivative goes into it or comes out, and its branches and loops are no sign of a kink.
    """
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)()

    def _held_constant(constants: list[Any]) -> list[Any]:
        return jax.core.eval_jaxpr(closed.jaxpr, constants)

    results = jax.jit(_held_constant)(lax.stop_gradient(list(closed.consts)))
    return jax.tree.unflatten(jax.tree.structure(shapes), lax.stop_gradient(results))  # type: ignore[no-any-return]


def is_held_constant(eqn: JaxprEqn) -> bool:
    return bool(eqn.params.get("name") == "_held_constant")
