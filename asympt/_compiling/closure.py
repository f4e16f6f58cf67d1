"""A user's function as a pytree that can be passed to compiled code."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.interpreters.partial_eval import dce_jaxpr

from .cache import Cache
from .record import Record
from .staging import is_traced

_CLOSURES: Cache["Closure"] = Cache(256)


class Closure(Record):
    """The function's jaxpr, with the arrays that it closes over as leaves."""

    jaxpr: Any = eqx.field(static=True)
    output: Any = eqx.field(static=True)
    # For each leaf of the arguments, whether the result depends on it.
    used: tuple[bool, ...] = eqx.field(static=True)
    constants: tuple[Any, ...]

    def __call__(self, *args: Any) -> Any:
        leaves = [
            leaf if jax.typeof(leaf).dtype == var.aval.dtype else jnp.asarray(leaf, var.aval.dtype)
            for leaf, var in zip(jax.tree.leaves(args), self.jaxpr.invars, strict=True)
        ]
        return self.output.unflatten(jax.core.eval_jaxpr(self.jaxpr, self.constants, *leaves))

    @property
    def shapes(self) -> Any:
        """The shapes and dtypes of the result."""
        return self.output.unflatten([jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in self.jaxpr.outvars])


def close(fn: Callable[..., Any], *args: Any, source: Any = None, key: Hashable = None) -> Closure:
    """`fn` traced for arguments shaped like `args`, and reused while nothing that it reads has changed.

    For a wrapper, give the user's `source` and a `key` that together determine it.
    """
    leaves, treedef = jax.tree.flatten(args)
    shapes = tuple(jax.ShapeDtypeStruct(getattr(x, "shape", ()), getattr(x, "dtype", None) or float) for x in leaves)

    def build() -> Closure:
        # JAX would answer from its own cache, stale or not, for a function that it has seen.
        closed, output = jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(
            *jax.tree.unflatten(treedef, shapes)
        )
        explicit = jax.make_jaxpr(functools.partial(jax.core.eval_jaxpr, closed.jaxpr))
        jaxpr = explicit([jax.typeof(c) for c in closed.consts], *shapes).jaxpr
        used = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1][len(closed.consts) :]
        return Closure(closed.jaxpr, jax.tree.structure(output), tuple(used), tuple(closed.consts))

    source = fn if source is None else source
    return _CLOSURES.fetch(source, (treedef, shapes, key), build, keep=lambda built: not is_traced(built))


def trace_once(fn: Callable[..., Any], *args: Any) -> tuple[Callable[..., Any], Any]:
    """`fn` for arguments like `args`, and the shapes of its result, at the price of a single trace."""
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)

    def replay(*args: Any) -> Any:
        values = jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), values)

    return replay, shapes
