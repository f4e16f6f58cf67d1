"""Traces a user's function of (θ, row) once, and explains the usual mistakes in it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from .data import Table
from .layout import Layout, not_found, path_name
from .precision import refuse_low_precision
from .replacements import eval_with_replacements


@dataclass(frozen=True, eq=False)
class Trace:
    """A jaxpr of (θ, *constants, *captured, *columns), free of tracers and of unused inputs.

    `constants` are the concrete values that the function closes over, and `captured` the traced ones.
    `reads` holds the position and dtype of each column that it uses.
    """

    jaxpr: Any
    constants: tuple[Any, ...]
    captured_count: int
    reads: tuple[tuple[int, np.dtype], ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.jaxpr.outvars[0].aval.shape)

    def __call__(self, theta: Any, captured: Sequence[Any], columns: Sequence[Any]) -> jax.Array:
        return jax.core.eval_jaxpr(self.jaxpr, (), theta, *self.constants, *captured, *columns)[0]


def _explained(error: Exception, what: str, layout: Layout, table: Table) -> Exception:
    errors = jax.errors
    if isinstance(error, errors.TracerArrayConversionError):
        return TypeError(
            f"The {what} passes a parameter or a data value to NumPy or SciPy, or uses one to index a NumPy "
            "array. Use jax.numpy and jax.scipy instead."
        )
    if isinstance(error, errors.TracerBoolConversionError):
        return TypeError(
            f"The {what} uses Python's if, and, or, min or max on a parameter or a data value. Use "
            "jnp.where, &, |, jnp.minimum or jnp.maximum instead."
        )
    if isinstance(error, errors.ConcretizationTypeError | errors.TracerIntegerConversionError):
        return TypeError(
            f"The {what} needs a plain Python number where it has a parameter or a data value, as `math` "
            "functions, float(), range() and list indexing do. Use jax.numpy instead."
        )
    if isinstance(error, KeyError):
        known = [path_name(path, "theta") for path, _, _ in layout.blocks] + [c.name for c in table.columns]
        return ValueError(f"In the {what}: {not_found(error.args[0], known, 'parameter or column')}")
    parameters = ", ".join(f"{path_name(path, 'theta')} {shape}" for path, shape, _ in layout.blocks[:12])
    row = ", ".join(f"{column.name} {column.shape[1:]}" for column in table.columns[:12])
    return (ValueError if isinstance(error, ValueError) else TypeError)(
        f"The {what} failed on parameters of shape [{parameters}] and rows of shape [{row}]: {error}"
    )


def _refuse_index_past_end(jaxpr: Any, layout: Layout, what: str) -> None:
    """JAX reads θ[3] of three numbers as θ[2]. It leaves an index that is out of range as a dynamic slice."""
    # A negative index is wrapped round by a selection, whose first case is the index as written.
    written = {id(e.outvars[0]): e.invars[1] for e in jaxpr.eqns if e.primitive.name == "select_n"}
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "dynamic_slice":
            shape = eqn.invars[0].aval.shape
            for index, length in zip((written.get(id(v), v) for v in eqn.invars[1:]), shape, strict=True):
                if getattr(index, "val", 0) >= length:
                    raise ValueError(
                        f"The {what} reads element {int(index.val)} of an array of shape {shape}. Check the shapes "
                        f"of the data and of `init`, which has {layout.size} numbers."
                    )


def _trace_with(fn: Callable[..., Any], layout: Layout, table: Table, dtypes: Sequence[Any], whole: bool) -> Any:
    def flat(theta: jax.Array, *columns: jax.Array) -> jax.Array:
        result = fn(layout.unravel(theta), table.treedef.unflatten(columns))
        if isinstance(result, tuple | list | dict):
            return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(result)]).astype(float)
        if result is None:
            raise TypeError("it returns None")
        return jnp.asarray(result).astype(float)

    shapes = [(layout.size,), *(column.shape[0 if whole else 1 :] for column in table.columns)]
    return jax.make_jaxpr(flat)(*map(jax.ShapeDtypeStruct, shapes, [np.float64, *dtypes]))


def _trace_in_floats(fn: Callable[..., Any], layout: Layout, table: Table, whole: bool) -> tuple[Any, list[Any]]:
    """Every column is float64, except those that the function can only use as an index or a mask."""
    dtypes: list[Any] = [np.dtype(np.float64)] * len(table.columns)
    try:
        return _trace_with(fn, layout, table, dtypes, whole), dtypes
    except (TypeError, IndexError, ValueError):
        dtypes = [column.exact_dtype for column in table.columns]
        if all(dtype == np.float64 for dtype in dtypes):
            raise
    closed = _trace_with(fn, layout, table, dtypes, whole)
    used = {id(var) for eqn in closed.jaxpr.eqns for var in eqn.invars}
    for i, var in enumerate(closed.jaxpr.invars[1:]):
        if dtypes[i] != np.float64 and id(var) in used:
            trial = [*dtypes[:i], np.dtype(np.float64), *dtypes[i + 1 :]]
            try:
                closed, dtypes = _trace_with(fn, layout, table, trial, whole), trial
            except (TypeError, IndexError, ValueError):
                continue
    return closed, dtypes


def trace(
    fn: Callable[..., Any], layout: Layout, table: Table, what: str, *, whole: bool = False
) -> tuple[Trace, tuple[Any, ...]]:
    """Traces `fn(theta, row)`, or with `whole` `fn(theta, data)`. Also returns the tracers it closes over."""
    try:
        closed, dtypes = _trace_in_floats(fn, layout, table, whole)
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        raise _explained(error, what, layout, table) from error

    order = sorted(range(len(closed.consts)), key=lambda i: isinstance(closed.consts[i], jax.core.Tracer))
    values = [closed.consts[i] for i in order]

    def explicit(theta: Any, given: list[Any], *columns: Any) -> Any:
        constants = [given[order.index(i)] for i in range(len(order))]
        return eval_with_replacements(closed.jaxpr, constants, theta, *columns)

    theta, *columns = closed.in_avals
    opened = jax.make_jaxpr(explicit)(theta, [jax.typeof(v) for v in values], *columns).jaxpr
    jaxpr, used = dce_jaxpr(opened, [True], instantiate=[True] * (1 + len(values)) + [False] * len(columns))
    refuse_low_precision(jaxpr, what)
    _refuse_index_past_end(jaxpr, layout, what)
    captured = tuple(v for v in values if isinstance(v, jax.core.Tracer))
    reads = tuple((i, dtypes[i]) for i, is_used in enumerate(used[1 + len(values) :]) if is_used)
    return Trace(jaxpr, tuple(values[: len(values) - len(captured)]), len(captured), reads), captured
