"""A user's function as a pytree that can be passed to compiled code."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr
from jax.interpreters.partial_eval import dce_jaxpr

from .._jaxprs.digest import digest
from .._jaxprs.fresh import traced_afresh
from .._jaxprs.snapshot import own_copy, snapshot
from .cache import CACHE
from .record import Record


class Closure(Record):
    """A jaxpr of (*constants, *arguments), with the arrays that the function closes over as leaves.

    Functions that compute the same from such arrays share one jaxpr, and so share compiled code.
    """

    jaxpr: Any = eqx.field(static=True)
    output: Any = eqx.field(static=True)
    # For each leaf of the arguments, whether the result depends on it.
    used: tuple[bool, ...] = eqx.field(static=True)
    constants: tuple[Any, ...]

    @property
    def arguments(self) -> list[Any]:
        """The type of each leaf of the arguments."""
        return [var.aval for var in self.jaxpr.invars[len(self.constants) :]]

    def __call__(self, *args: Any) -> Any:
        leaves = [
            leaf if jax.typeof(leaf).dtype == aval.dtype else jnp.asarray(leaf, aval.dtype)
            for leaf, aval in zip(jax.tree.leaves(args), self.arguments, strict=True)
        ]
        return self.output.unflatten(jax.core.eval_jaxpr(self.jaxpr, (), *self.constants, *leaves))

    @property
    def shapes(self) -> Any:
        """The shapes and dtypes of the result."""
        return self.output.unflatten([jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in self.jaxpr.outvars])


def as_closure(closed: ClosedJaxpr, output: Any, *, rules: bool = True) -> Closure:
    """A fresh trace as a closure whose result has the structure `output`. `rules` is that of `digest`."""

    def build() -> tuple[Jaxpr, tuple[bool, ...]]:
        body = snapshot(closed, rules=rules)
        explicit = jax.make_jaxpr(lambda constants, *args: jax.core.eval_jaxpr(body, constants, *args))
        jaxpr = explicit([var.aval for var in body.constvars], *closed.in_avals).jaxpr
        return jaxpr, tuple(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1][len(closed.consts) :])

    jaxpr, used = CACHE.fetch((Closure, rules, digest(closed, [True] * len(closed.consts), rules=rules)), build)
    return Closure(jaxpr, output, used, tuple(map(own_copy, closed.consts)))


def close(fn: Callable[..., Any], *args: Any) -> Closure:
    """`fn` as it is now, traced for arguments shaped like `args`."""
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(getattr(x, "shape", ()), getattr(x, "dtype", None) or float), args
    )
    # JAX would answer from its own cache, stale or not, for a function that it has seen.
    trace = lambda: jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(*shapes)
    with traced_afresh(trace, lambda found: found[0]) as (closed, output):
        return as_closure(closed, jax.tree.structure(output))


def trace_once(fn: Callable[..., Any], *args: Any) -> tuple[Callable[..., Any], Any]:
    """`fn` for arguments like `args`, and the shapes of its result, at the price of a single trace."""
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)

    def replay(*args: Any) -> Any:
        values = jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), values)

    return replay, shapes
