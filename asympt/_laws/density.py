"""A model as the law of its response, given the parameters and the rest of a row."""

import functools
import inspect
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._compiling.cache import cached
from .._compiling.precision import require_float64
from .._compiling.record import Record
from .._compiling.staging import is_traced
from .._derivatives.tracing import Trace, trace
from .._inputs.aliases import DataLike, Params, Row
from .._inputs.chart import make_chart
from .._inputs.data import Table, as_table
from .._inputs.domains import Counts, Domain, Finite, Interval, WithAtoms
from .._inputs.layout import Layout, ravel
from .._integration.landmarks import Line, find_lines, zeros_of
from .._integration.measure import MASS_TOLERANCE, Measure
from .._solving.prepare import prepare
from .._solving.program import Program
from .aliases import Given, Support
from .columns import placeholder, with_columns
from .definition import Definition

_MAX_HINTS = 32


class _SupportFunction(NamedTuple):
    """A traced function that gives the numbers of a support, and the structure that they fill."""

    trace: Trace
    treedef: Any
    shapes: tuple[tuple[int, ...], ...]


@cached
def turning_lines(program: Program, slot: int) -> list[Line]:
    return [] if program.formula is None else find_lines(program.formula, slot)[1]


class Density(Record):
    """Its methods take flat θ and `given`: one row's values of the table's columns at `positions`."""

    program: Program = eqx.field(static=True)
    response: int = eqx.field(static=True)
    support_function: _SupportFunction | None = eqx.field(static=True)
    captured: tuple[Array, ...]
    # The support itself, or the values that its function closes over.
    support: Support

    @property
    def _reads(self) -> dict[int, np.dtype]:
        others = () if self.support_function is None else self.support_function.trace.reads
        return dict(others) | dict(self.program.trace.reads)

    @property
    def positions(self) -> list[int]:
        return [position for position in self._reads if position != self.response]

    @property
    def slot(self) -> int:
        """The response's place among the columns that the log-density reads."""
        return [position for position, _ in self.program.trace.reads].index(self.response)

    @property
    def dtype(self) -> np.dtype:
        return self._reads[self.response]

    @property
    def kind(self) -> type:
        function = self.support_function
        return type(self.support if function is None else function.treedef.unflatten(function.shapes))

    def read(self, table: Table) -> tuple[Any, ...]:
        return tuple(table.columns[position].read(self._reads[position]) for position in self.positions)

    def _row(self, traced: Trace, given: Given, y: Any) -> tuple[Array, ...]:
        values = dict(zip(self.positions, given, strict=True)) | {self.response: y}
        variables = traced.jaxpr.invars[len(traced.jaxpr.invars) - len(traced.reads) :]
        return tuple(
            jnp.asarray(values[position]).astype(dtype).reshape(variable.aval.shape)
            for (position, dtype), variable in zip(traced.reads, variables, strict=True)
        )

    def inputs(self, given: Given, y: Any) -> Any:
        """What the program's methods take, for the row with response `y`."""
        return self.captured, self._row(self.program.trace, given, y)

    def logpdf(self, theta: Array, given: Given, y: Any) -> Array:
        return self.program.term(theta, self.inputs(given, y))

    def support_at(self, theta: Array, given: Given) -> Domain:
        function = self.support_function
        if function is None:
            return self.support
        flat = function.trace(theta, self.support, self._row(function.trace, given, 0.0))[1:]
        ends = np.cumsum([0, *(int(np.prod(shape)) for shape in function.shapes)])
        parts = zip(ends, ends[1:], function.shapes, strict=False)
        return function.treedef.unflatten([flat[start:stop].reshape(shape) for start, stop, shape in parts])

    def measure(self, theta: Array, given: Given = ()) -> Measure:
        inputs, support = self.inputs(given, 0.0), self.support_at(theta, given)
        values = self.program.predict(theta, inputs)[:_MAX_HINTS]
        hints = jnp.concatenate([values, jnp.exp(values)])
        if isinstance(support, Counts):
            knots, hints = hints, jnp.zeros(0)
        elif self.program.formula is None:
            knots = values
        else:
            knots = zeros_of(turning_lines(self.program, self.slot), theta, inputs)
        return Measure(functools.partial(self.logpdf, theta, given), support, hints, knots)


def _checked(support: Support) -> Domain:
    if not isinstance(support, Interval | Counts | Finite | WithAtoms):
        raise TypeError(
            "`support` must be ap.real, ap.positive, ap.interval(lo, hi), ap.counts, ap.finite(values), an interval "
            f"with atoms such as ap.positive | ap.finite([0]), or a function that gives one; not {support!r}."
        )
    interval = support.interval if isinstance(support, WithAtoms) else support
    if isinstance(interval, Interval) and np.size(interval.lower) * np.size(interval.upper) != 1:
        raise ValueError("The ends of a `support` must be single numbers. For several responses, give `sample`.")
    return jax.tree.map(lambda leaf: leaf if hasattr(leaf, "shape") else np.float64(leaf), support)


def _trace_support(model: Definition, layout: Layout, table: Table) -> tuple[_SupportFunction, tuple[Any, ...]]:
    structure: list[Any] = []

    def numbers(theta: Params, row: Row) -> list[Any]:
        with_row = model.response is not None and takes_more_than(model.support, 1)
        leaves, treedef = jax.tree.flatten(_checked(model.support(theta, *[row] * with_row)))
        structure[:] = treedef, tuple(np.shape(leaf) for leaf in leaves)
        # The counts have no numbers, and a traced function must return some.
        return [0.0, *leaves]

    traced, captured = trace(numbers, layout, table, "support function")
    return _SupportFunction(traced, *structure), captured


def takes_more_than(function: Any, count: int) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return len(parameters) > count or any(p.kind is p.VAR_POSITIONAL for p in parameters)


def table_with_response(model: Definition, data: DataLike) -> Table:
    """The table of `data`, which may be None, in which a stand-in takes the place of the response."""
    if model.response is None:
        return as_table(placeholder("data", 1) if data is None else data)
    n = 1 if data is None else as_table(data).n
    column = {model.response: placeholder(model.response, n)}
    return as_table(column if data is None else with_columns(data, column))


def make_density(model: Definition, layout: Layout, table: Table, purpose: str) -> Density:
    """`table` must have a response column, whose values are not used."""
    require_float64()
    if not model.is_integrable:
        lacks = "has several responses" if isinstance(model.response, tuple) else "has no `support`"
        raise ValueError(f"{purpose} needs the `support` of a single response, or `sample`; the model {lacks}.")
    program, captured = prepare(model, layout, table)
    read = [position for position, _ in program.trace.reads]
    if model.response is None and len(read) > 1:
        names = [table.columns[position].name for position in read]
        raise ValueError(f"{purpose} needs to know which of {names} is random. Give the model a `response`.")
    response = read[0] if model.response is None else table.position(model.response)
    if response not in read:
        raise ValueError(f"The log-density does not use its response {model.response!r}.")
    if np.prod(table.columns[response].shape[1:]) != 1:
        raise ValueError(f"{purpose} needs `sample`, because an observation has several numbers.")
    function, support = (
        _trace_support(model, layout, table) if callable(model.support) else (None, _checked(model.support))
    )
    if function is not None and response in dict(function.trace.reads):
        raise ValueError("The support must not depend on the response.")
    density = Density(program, response, function, captured, support)
    if density.dtype.kind != "f" and density.kind not in (Counts, Finite):
        raise TypeError("The log-density uses its response as an index, so `support` must be ap.counts or ap.finite.")
    return density


def require_unit_mass(mass: Any) -> None:
    """Raises unless every mass is 1. `mass` is one number, or one for each row."""
    wrong = ~(np.abs(np.atleast_1d(mass) - 1) <= MASS_TOLERANCE)
    if wrong.any():
        row = int(np.argmax(wrong))
        raise ValueError(
            f"The density{f' of row {row}' * (np.ndim(mass) > 0)} integrates to {np.ravel(mass)[row]:.9g} over its "
            "`support`, not to 1. Include every constant in the log-density, and check the parameters' values and the "
            "support, with any atoms. If the mass lies in narrow, scattered pieces, give a tighter support or `sample`."
        )


def flat_parameters(model: Definition, theta: Params) -> tuple[Any, Layout]:
    """θ as a vector. Outside its constraints it raises, or if it is traced becomes NaN."""
    flat, layout = ravel(theta, "theta")
    chart = make_chart(model.constraints, layout)
    if is_traced(flat):
        return jnp.where(jnp.all(chart.inside(chart.coordinates(flat))), flat, np.nan), layout
    with jax.ensure_compile_time_eval():
        inside = chart.inside(np.asarray(chart.coordinates(flat)))
    if not inside.all():
        positions = chart.natural_positions(int(np.argmin(inside)))
        values = ", ".join(f"{layout.names[i]} = {flat[i]:g}" for i in positions[:8])
        raise ValueError(f"In `theta`, {values} is outside its domain.")
    return flat, layout
