"""What a ready problem adds to a plain one: a start, and rules that its data must obey."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._compiling.record import Record
from .._compiling.staging import is_traced
from .._inputs.aliases import DataLike, Params, Row
from .._inputs.arguments import number_between
from .._inputs.data import Column, Table, as_table, list_rows
from .._laws.aliases import Support
from .._laws.model import Model
from .._solving.problems import Criterion, Equations, Moments

RowFunction = Callable[[Any, Any], Any]


def cell(row: Row, name: Any) -> Any:
    """The row's value in a column; the row itself if the data are one array, which has no name."""
    return row if name is None else row[name]


def with_cell(row: Row, name: Any, value: Any) -> Any:
    if name is None:
        return value
    if isinstance(row, dict):
        return {**row, name: value}
    return tuple(value if i == name else item for i, item in enumerate(row))


def predictor(coefficients: Array, row: Row, x: Any, offset: Any = None) -> Array:
    """xᵀβ, plus the offset column if one is named."""
    eta = jnp.ravel(row[x]) @ coefficients
    return eta if offset is None else eta + row[offset]


def _column(table: Table, name: Any) -> Column:
    if name is not None:
        return table.column(name)
    if not isinstance(table.tree, Column):
        raise ValueError("The data have named columns, so give the model the name of its response, as `y=`.")
    return table.tree


class Rule(NamedTuple):
    """`holds` must be true in every row of `columns`. `wording` completes "Column 'y' must …"."""

    columns: tuple[Any, ...]
    holds: Callable[..., Any]
    wording: str

    def check(self, table: Table) -> None:
        columns = [_column(table, name) for name in self.columns]
        values = [column.read() for column in columns]
        if not is_traced(values) and np.any(broken := ~self.holds(*values)):
            subject = "The data" if self.columns[0] is None else f"Column {columns[0].name!r}"
            raise ValueError(
                f"{subject} must {self.wording}, which fails in {list_rows(broken)}. The first such value is "
                f"{float(values[0][broken][0])!r}."
            )


def one_of(name: Any, values: Sequence[float]) -> Rule:
    def holds(y: Any) -> Any:
        return functools.reduce(lambda found, value: found | (y == value), values[1:], y == values[0])

    return Rule((name,), holds, f"be {', '.join(f'{v:g}' for v in values[:-1])} or {values[-1]:g}")


class Start(Record):
    """A function of the data, which hands `compute` the columns `numbers` as vectors and `vectors` as matrices.

    A name that is None stands for the data themselves in first place, and elsewhere for no column.
    """

    compute: Callable[..., Any] = eqx.field(static=True)
    numbers: tuple[Any, ...] = eqx.field(static=True)
    vectors: tuple[Any, ...] = eqx.field(static=True, default=())

    def read(self, table: Table) -> list[Any]:
        first, *others = self.numbers
        columns = [_column(table, first), *(None if name is None else table.column(name) for name in others)]
        for column in columns:
            if column is not None and len(column.shape) != 1:
                raise ValueError(f"{column.name!r} must have one number in each row, but has shape {column.shape}.")
        matrices = [None if name is None else table.column(name).read().reshape(table.n, -1) for name in self.vectors]
        return [None if column is None else column.read() for column in columns] + matrices

    def __call__(self, data: DataLike) -> Any:
        return self.compute(*self.read(as_table(data)))


class Ready(Record):
    """`name` heads a summary. `start(data)` gives a start, so pass it as `init`.

    A row that breaks one of the `rules` is an error. Under a trace, where nothing can be raised, such a row makes
    the function −∞ and the fit not `ok`.
    """

    name: str = eqx.field(static=True)
    start: Any = eqx.field(static=True)
    rules: tuple[Rule, ...] = eqx.field(static=True)

    def check_data(self, table: Table) -> None:
        if isinstance(self.start, Start):
            self.start.read(table)
        for rule in self.rules:
            rule.check(table)


def _guarded(function: RowFunction, rules: Sequence[Rule]) -> RowFunction:
    def checked(theta: Params, row: Row) -> Any:
        # A sum that is free of θ is computed once for each fit.
        barrier = sum(jnp.where(r.holds(*(cell(row, name) for name in r.columns)), 0.0, -np.inf) for r in rules)
        return jax.tree.map(lambda value: value + barrier, function(theta, row))

    return checked if rules else function


class ReadyModel(Ready, Model):
    """`logcdf(theta, row)` and `logsf(theta, row)`, where known, are log P(Y ≤ y) and log P(Y > y) at the row's y.

    `intercept` is false if the model has its own, so that a formula must leave it out.
    """

    logcdf: RowFunction | None = eqx.field(static=True)
    logsf: RowFunction | None = eqx.field(static=True)
    intercept: bool = eqx.field(static=True)

    def __init__(
        self,
        name: str,
        logpdf: RowFunction,
        start: Any,
        rules: Sequence[Rule] = (),
        *,
        logcdf: RowFunction | None = None,
        logsf: RowFunction | None = None,
        intercept: bool = True,
        **options: Any,
    ) -> None:
        Model.__init__(self, _guarded(logpdf, rules), **options)
        self.name, self.start, self.rules = name, start, tuple(rules)
        self.logcdf, self.logsf, self.intercept = logcdf, logsf, intercept


class ReadyCriterion(Ready, Criterion):
    def __init__(self, name: str, m: RowFunction, start: Start, rules: Sequence[Rule] = (), **options: Any) -> None:
        Criterion.__init__(self, _guarded(m, rules), **options)
        self.name, self.start, self.rules = name, start, tuple(rules)


class ReadyEquations(Ready, Equations):
    def __init__(self, name: str, psi: RowFunction, start: Start, rules: Sequence[Rule] = (), **options: Any) -> None:
        Equations.__init__(self, _guarded(psi, rules), **options)
        self.name, self.start, self.rules = name, start, tuple(rules)


class ReadyMoments(Ready, Moments):
    def __init__(self, name: str, g: RowFunction, start: Start, **options: Any) -> None:
        Moments.__init__(self, g, **options)
        self.name, self.start, self.rules = name, start, ()


class Family(NamedTuple):
    """A law as functions of y, or for `draw` of a key, followed by the law's own parameters.

    `rule` is a `Rule`'s `holds` and `wording` for y. `support` is a domain or a function of the parameters.
    """

    logpdf: Callable[..., Array]
    draw: Callable[..., Array]
    support: Support
    logcdf: Callable[..., Array] | None = None
    logsf: Callable[..., Array] | None = None
    rule: tuple[Callable[[Any], Any], str] | None = None

    def model(
        self,
        name: str,
        parameters: RowFunction,
        y: Any,
        start: Start,
        *,
        kind: type[ReadyModel] = ReadyModel,
        **options: Any,
    ) -> ReadyModel:
        """The model in which a row's law has the tuple `parameters(theta, row)`. With covariates it is a regression."""

        def of_row(function: Any) -> Any:
            return function and (lambda theta, row: function(cell(row, y), *parameters(theta, row)))

        def sample(key: Array, theta: Params, row: Row = None) -> Array:
            return self.draw(key, *parameters(theta, row))

        def support(theta: Params, row: Row = None) -> Any:
            return self.support(*parameters(theta, row))

        return kind(
            name + " regression" * any(x is not None for x in start.vectors),
            of_row(self.logpdf),
            start,
            [Rule((y,), *self.rule)] if self.rule else [],
            logcdf=of_row(self.logcdf),
            logsf=of_row(self.logsf),
            support=support if callable(self.support) else self.support,
            response=y,
            sample=sample,
            **options,
        )


def require_positive(value: Any, name: str) -> None:
    if not is_traced(value):
        number_between(value, name, 0, np.inf)
