"""A user's function of the parameters alone, such as a prior or a hypothesis."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import Array

from .._compiling.closure import Closure, close, trace_once
from .._compiling.record import Record
from .._inputs.layout import Layout
from .._jaxprs.interpreter import equations
from .._numerics.linalg import irregular
from .indexing import refuse_strays
from .mistakes import explained, refuse_index_past_end
from .replacements import eval_with_replacements
from .tracing import Trace, trace


class Traced(Record):
    """The function, of the parameters' flat vector."""

    trace: Trace = eqx.field(static=True)
    captured: tuple[Array, ...]

    def __call__(self, theta: Array) -> Array:
        return self.trace(theta, self.captured, ())


def of_parameters(fn: Callable[[Any], Any], layout: Layout, what: str) -> Traced:
    if not callable(fn):
        raise TypeError(f"The {what} must be a function of the parameters, not {fn!r}.")
    traced, captured = trace(lambda theta, _: fn(theta), layout, None, what)
    refuse_strays(traced.jaxpr, [irregular(layout.size), *traced.constants, *captured], what)
    return Traced(traced, captured)


def with_both_modes(g: Callable[[Array], Array], theta: Array) -> Callable[[Array], Array]:
    """`g`, with a forward derivative even if it solves an ODE or has a reverse rule of its own."""
    closed = jax.make_jaxpr(lambda theta: g(theta))(theta)
    if all(eqn.primitive.name != "custom_vjp_call" for eqn in equations(closed)):
        return g
    return trace_once(lambda theta: eval_with_replacements(closed.jaxpr, closed.consts, theta)[0], theta)[0]


def as_transform(g: Callable[[Any], Any], layout: Layout) -> Closure:
    """`g` as a function of the flat vector. Unlike `of_parameters`, it keeps the structure of the result."""
    if not callable(g):
        raise TypeError(f"`transform` needs a function of the parameters, not {g!r}.")
    what = "function to transform"
    try:
        closure = close(lambda theta: g(layout.unravel(theta)), np.zeros(layout.size))
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        raise explained(error, what, layout, None) from error
    refuse_index_past_end(closure.jaxpr, layout, what)
    refuse_strays(closure.jaxpr, [*closure.constants, irregular(layout.size)], what)
    return closure
