"""Draws from a model. Whatever does not depend on the key is a separate step, which a study does only once."""

import functools
from collections.abc import Callable
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._compiling import batching
from .._compiling.closure import trace_once
from .._compiling.no_derivative import refusing_derivatives
from .._compiling.staging import is_eager, is_traced, staged
from .._functions.rejection import jax_uniform
from .._inputs.aliases import DataLike, FlatParams, Params
from .._inputs.data import as_table
from .._inputs.domains import Counts, Finite, Interval
from .._inputs.padding import pad_rows, padded_length
from .._integration.inversion import COARSE, PointTable, QuantileTable, atom_table, few_counts_table, quantile_table
from .._integration.quadrature import ACCURATE
from .._numerics.chunks import map_chunks
from .aliases import Given
from .columns import with_draws
from .definition import Definition
from .density import Density, flat_parameters, make_density, require_unit_mass, table_with_response
from .pivot import Pivot, find_pivot, pivot_holds, pivot_table, response_at
from .stray_indices import require_indices_inside
from .user_sampler import Sampler, as_key, make_sampler

# Rows whose tables are built together, and rows whose tables may be kept at once, at about 15 kB each.
_CHUNK, _KEPT = 64, 8192
_BATCH = 4096
# Stands for a failed draw among whole numbers, which have no NaN.
NOT_A_COUNT = np.iinfo(np.int64).min


_REFUSE = refusing_derivatives(
    "Draws by numerical inversion cannot be differentiated. Give the model a `sample` function."
)
_INACCURATE = (
    "The density is too rough, or too noisy in floating point, to be inverted accurately. Give the model a `sample`."
)


def _held(*args: Any) -> Any:
    """The inputs of a table, whose adaptive cells have no derivative."""
    return jax.tree.map(_REFUSE, args)


@staged
def make_table(density: Density, theta: Array) -> PointTable | QuantileTable:
    measure = Density.measure(*_held(density, theta))
    return atom_table(measure) if density.kind is Finite else quantile_table(measure)


def quantiles(table: Any, u: Array) -> Array:
    # In batches, the cells that are looked up stay in the cache.
    return jax.vmap(table.quantile)(u) if len(u) <= 8 * _BATCH else lax.map(table.quantile, u, batch_size=_BATCH)


def _typed(y: Array, dtype: np.dtype) -> Array:
    return y if dtype.kind == "f" else jnp.where(jnp.isnan(y), NOT_A_COUNT, y).astype(dtype)


@staged
def _draw(table: Any, key: Array, n: int, dtype: np.dtype) -> Array:
    return _typed(quantiles(table, jax_uniform(key, n)), dtype)


def _row_tables(build: Callable[..., Any], density: Density, theta: Array, given: Given, length: int) -> Any:
    density, theta, given = _held(density, theta, given)
    of_rows = jax.vmap(lambda row: build(density.measure(theta, row)))
    return map_chunks(of_rows, given, length)


def _invert_rows(density: Density, theta: Array, given: Given, u: Array) -> tuple[Array, Array]:
    """Each row's quantile at its `u`, and its mass."""

    def general() -> QuantileTable:
        return _row_tables(lambda measure: quantile_table(measure, COARSE), density, theta, given, _CHUNK)

    def drawn(tables: Any) -> tuple[Array, Array]:
        return jax.vmap(type(tables).quantile)(tables, u), tables.mass

    if density.kind is Finite:
        return drawn(_row_tables(atom_table, density, theta, given, _KEPT))
    if density.kind is not Counts:
        return drawn(general())
    few = _row_tables(few_counts_table, density, theta, given, _KEPT)
    settled = jnp.all(jnp.abs(few.mass - 1) < 1e-12)
    if batching.attempting():
        batching.defer(~settled)
        return drawn(few)
    # Two branchings, so that the first, which builds, does not depend on the key.
    (build, shapes), needed = trace_once(general), batching.any_in_batch(~settled)
    tables = lax.cond(needed, build, lambda: jax.tree.map(jnp.zeros_like, shapes))
    return lax.cond(needed, lambda: batching.choose(settled, drawn(few), drawn(tables)), lambda: drawn(few))


def _by_pivot(pivot: Pivot, density: Density, theta: Array, given: Given, u: Array) -> tuple[Array, Array]:
    """Each row's quantile at its `u`, and whether the pivot's law is really that of every row."""
    table, level = pivot_table(pivot, *_held(density, theta))
    holds = jax.vmap(lambda row: pivot_holds(pivot, density, theta, row, table, level))(given)
    y, _ = jax.vmap(functools.partial(response_at, pivot, density, theta))(given, quantiles(table, u))
    return y, jnp.all(holds)


def _draw_rows(density: Density, theta: Array, given: Given, key: Array, kept: int) -> tuple[Array, Array, Array]:
    """The responses, each row's mass, and whether any draw failed."""
    u = jax_uniform(key, len(given[0]))

    def row_by_row() -> tuple[Array, Array]:
        return map_chunks(lambda rows: _invert_rows(density, theta, *rows), (given, u), kept)

    pivot = find_pivot(density.program, density.slot) if density.kind is Interval else None
    if pivot is None:
        y, mass = row_by_row()
    else:
        y, holds = _by_pivot(pivot, density, theta, given, u)
        y, mass = batching.escalate(holds, (y, jnp.ones_like(y)), row_by_row)
    return _typed(y, density.dtype), mass, jnp.any(jnp.isnan(y))


_draw_rows_staged = staged(_draw_rows)


def invert(density: Density, theta: FlatParams, given: Given, key: Array, n: int) -> Array:
    """`n` responses, one for each row of `given` if that has any columns."""
    if not given:
        table = make_table(density, theta)
        if is_eager():
            require_usable(table)
        return _draw(table, key, n, density.dtype)
    if not is_eager():
        return _draw_rows(density, jnp.asarray(theta), given, key, _KEPT)[0]
    padded = tuple(pad_rows(column, padded_length(n)) for column in given)
    y, mass, failed = _draw_rows_staged(density, theta, padded, key, _KEPT // 8)
    require_unit_mass(np.asarray(mass)[:n])
    if failed:
        raise ValueError(_INACCURATE)
    return jax.device_put(np.asarray(y)[:n])


def require_usable(table: Any) -> None:
    require_unit_mass(table.mass)
    if isinstance(table, QuantileTable) and not np.asarray(table.error) <= ACCURATE:
        raise ValueError(_INACCURATE)


def _draw_by_sampler(sampler: Sampler, theta: Array, given: Given, key: Array, n: int) -> Any:
    return jax.vmap(lambda key, row: sampler(key, theta, row))(jax.random.split(key, n), given)


draw_by_sampler = staged(_draw_by_sampler, compile_at_once=True)


def _spoilt(failed: Array | bool, y: Array) -> Array:
    """Draws that show it if they have `failed`. Booleans cannot."""
    return y if y.dtype == bool else jnp.where(failed, np.nan if y.dtype.kind == "f" else NOT_A_COUNT, y)


def check_count(n: Any) -> int:
    if is_traced(n):
        raise TypeError("`n` sets the shape of the sample, so it cannot be traced. In a grid, make it a whole number.")
    if isinstance(n, bool) or not (isinstance(n, Integral) or (np.ndim(n) == 0 and np.asarray(n).dtype.kind in "iu")):
        raise TypeError(
            f"`n` must be a whole number, not {n!r}. To draw given covariates, give the model a `response`."
        )
    if n < 1:
        raise ValueError(f"`n` must be at least 1, not {n}.")
    return int(n)


def simulate(model: Definition, key: Any, theta: Params, data: DataLike) -> Any:
    key, (flat, layout) = as_key(key), flat_parameters(model, theta)
    counted = model.response is None or isinstance(data, float | Integral) or getattr(data, "shape", None) == ()
    table = None if counted else as_table(data)
    n = check_count(data) if table is None else table.n
    if model.sample is not None:
        sampler = make_sampler(model, layout, table, key)
        given = sampler.read(table)
        misread = require_indices_inside(sampler, flat, given, key, n)
        # A study looks for stray indices itself, but not inside staged calls.
        is_hidden = misread is not False and any(y.dtype == bool for y in jax.tree.leaves(sampler.closure.shapes))
        drawn = (_draw_by_sampler if is_hidden else draw_by_sampler)(sampler, flat, given, key, n)
    else:
        whole = table_with_response(model, table)
        density = make_density(model, layout, whole, "Simulation")
        given = density.read(whole)
        misread = require_indices_inside(density, flat, given)
        y = invert(density, flat, given, key, n)
        drawn = y if model.response is None else (y,)
    if misread is not False:
        drawn = jax.tree.map(functools.partial(_spoilt, misread), drawn)
    if model.response is None:
        return drawn
    return with_draws(None if counted else data, dict(zip(model.responses, drawn, strict=True)))
