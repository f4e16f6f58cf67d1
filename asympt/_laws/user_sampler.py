"""A model's own `sample` function, as a trace."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr

from .._compiling.closure import Closure, as_closure
from .._compiling.precision import require_float64
from .._compiling.record import Record
from .._derivatives.column_types import trace_in_floats
from .._inputs.data import Table, as_table
from .._inputs.layout import Layout, not_found
from .._jaxprs.fresh import traced_afresh
from .._jaxprs.repeats import fingerprint, is_repeatable
from .aliases import Given
from .columns import placeholder, with_columns
from .definition import Definition
from .density import Density, make_density, table_with_response, takes_more_than


class Sampler(Record):
    """Maps (key, flat θ, given) to an observation, or with `response` to a tuple of the responses.

    `given` are one row's values of the columns in `reads`, which holds their positions and dtypes.
    """

    closure: Closure
    reads: tuple[tuple[int, np.dtype], ...] = eqx.field(static=True)

    def read(self, table: Table | None) -> tuple[Any, ...]:
        return () if table is None else tuple(table.columns[position].read(dtype) for position, dtype in self.reads)

    def row(self, given: Given) -> list[Array]:
        """A value for every column."""
        values = dict(zip([position for position, _ in self.reads], given, strict=True))
        avals = self.closure.arguments[2:]
        return [jnp.asarray(values.get(i, np.zeros(a.shape, a.dtype)), a.dtype) for i, a in enumerate(avals)]

    def __call__(self, key: Array, theta: Array, given: Given) -> Any:
        return self.closure(key, theta, self.row(given))


def _widened(value: Any) -> Array:
    value = jnp.asarray(value)
    if value.dtype.kind == "c":
        raise TypeError("`sample` returns complex numbers. Return the real and imaginary parts side by side.")
    return value.astype({"f": np.float64, "i": np.int64, "u": np.int64}.get(value.dtype.kind, value.dtype))


def _by_response(names: tuple[Any, ...], drawn: Any) -> tuple[Any, ...]:
    if isinstance(drawn, dict) and all(name in drawn for name in names):
        return tuple(drawn[name] for name in names)
    if len(names) == 1 and not isinstance(drawn, dict):
        return (drawn,)
    if isinstance(drawn, dict) or np.ndim(drawn if hasattr(drawn, "shape") else [0]) == 0 or len(drawn) != len(names):
        raise ValueError(f"`sample` must return the responses {names}, in that order or as a dict.")
    return tuple(drawn)


def make_sampler(model: Definition, layout: Layout, table: Table | None, key: Array) -> Sampler:
    """`table` holds the covariates, if there are any."""
    require_float64()
    sample, names = model.sample, None if model.response is None else model.responses
    columns, treedef = ((), jax.tree.structure({})) if table is None else (table.columns, table.treedef)
    assert sample is not None

    def draw(key: Array, theta: Array, row: list[Array]) -> Any:
        rest = [treedef.unflatten(row)] * (names is not None and takes_more_than(sample, 2))
        drawn = sample(key, layout.unravel(theta), *rest)
        return jax.tree.map(_widened, drawn) if names is None else tuple(map(_widened, _by_response(names, drawn)))

    outputs: list[Any] = []

    def traced(dtypes: Sequence[Any]) -> ClosedJaxpr:
        row = [jax.ShapeDtypeStruct(column.shape[1:], dtype) for column, dtype in zip(columns, dtypes, strict=True)]
        types = jax.ShapeDtypeStruct((), key.dtype), jax.ShapeDtypeStruct((layout.size,), np.float64), row
        # JAX would answer from its own cache for a function that it has seen.
        closed, outputs[:] = jax.make_jaxpr(lambda *args: [draw(*args)], return_shape=True)(*types)
        return closed

    def in_floats() -> ClosedJaxpr:
        try:
            return trace_in_floats(traced, columns)
        except KeyError as error:
            known = [*layout.names, *(column.name for column in columns)]
            raise ValueError(f"In `sample`: {not_found(error.args[0], known, 'parameter or column')}") from error

    with traced_afresh(in_floats, lambda found: found) as closed:
        dtypes = [np.dtype(aval.dtype) for aval in closed.in_avals[2:]]
        if not is_repeatable(fingerprint(closed), lambda: fingerprint(traced(dtypes))):
            raise ValueError(
                "`sample` gives different draws for the same key, as it does if it draws from NumPy. Such numbers "
                "would be the same in every observation. Draw them from the key, with jax.random or ap.random."
            )
        closure = as_closure(closed, jax.tree.structure(outputs[0]))
    return Sampler(closure, tuple((i, dtypes[i]) for i, used in enumerate(closure.used[2:]) if used))


def _drawn_table(model: Definition, sampler: Sampler, table: Table | None) -> Table:
    """`table` with stand-ins for what `sampler` draws."""
    n = 1 if table is None else table.n
    columns = jax.tree.map(lambda s: placeholder("data", n, s.shape, s.dtype), sampler.closure.shapes)
    if model.response is None:
        return as_table(columns)
    named = dict(zip(model.responses, columns, strict=True))
    return as_table(named if table is None else with_columns(table, named))


def density_and_sampler(
    model: Definition, layout: Layout, table: Table | None, purpose: str
) -> tuple[Table, Density | None, Sampler | None]:
    """`table` with stand-ins for the responses, and at least one of a density to integrate and a sampler."""
    if model.sample is None:
        whole = table_with_response(model, table)
        return whole, make_density(model, layout, whole, purpose), None
    covariates = None if model.response is None else table
    sampler = make_sampler(model, layout, covariates, jax.random.key(0))
    whole = _drawn_table(model, sampler, covariates)
    integrable = model.is_integrable and sum(shape.size for shape in jax.tree.leaves(sampler.closure.shapes)) == 1
    return whole, make_density(model, layout, whole, purpose) if integrable else None, sampler


def as_key(key: Any) -> Array:
    dtype = getattr(key, "dtype", None)
    if dtype == np.uint32 and np.shape(key) == (2,):
        return jax.random.wrap_key_data(key)
    if dtype is None or not jnp.issubdtype(dtype, jax.dtypes.prng_key) or key.shape:
        raise TypeError(f"`key` must be one JAX random key, such as jax.random.key(0), not {key!r}.")
    return key
