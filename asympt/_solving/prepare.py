"""Traces a problem for one shape of parameters and rows, and finds or makes its program."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._compiling.cache import Cache
from .._derivatives.mistakes import refuse_sum_over_sample
from .._derivatives.tracing import Trace, trace
from .._inputs.chart import Chart, make_chart
from .._inputs.data import Column, Table
from .._inputs.layout import Layout
from .problems import Problem
from .program import Program, Source, analyse


def _check_shape(problem: Source, shape: Sequence[int], chart: Chart) -> None:
    count, size = math.prod(shape), chart.size
    if problem.whole_sample:
        if len(shape) != 1:
            raise ValueError(f"The {problem.role} must return a vector of terms, not an array of shape {shape}.")
    elif problem.form == "maximand" and count != 1:
        raise ValueError(
            f"The {problem.role} gets one row and must return one number, but it returns shape {shape}. Sum over "
            "the parts of a row if it has several, and do not refer to the whole data set inside it."
        )
    elif problem.form == "equations" and count != size:
        advice = " For more equations than parameters, use ap.Moments." if count > size else ""
        raise ValueError(f"The {problem.role} returns {count} equations for {size} parameters.{advice}")
    elif problem.form == "moments" and count < size:
        raise ValueError(f"The {problem.role} returns {count} moments, too few for {size} parameters.")


def _build(problem: Source, layout: Layout, table: Table) -> tuple[Program, tuple[Any, ...]]:
    chart = make_chart(problem.constraints, layout)
    traced, captured = trace(problem.function, layout, table, problem.role, whole=problem.whole_sample)
    _check_shape(problem, traced.shape, chart)
    if not problem.whole_sample and traced.reads:
        refuse_sum_over_sample(traced.jaxpr, traced.constants, table, problem.role)
    if not traced.reads:
        raise ValueError(
            f"The {problem.role} does not use its second argument. It must compute from the data that it is "
            "given, not from arrays defined outside it."
        )
    return analyse(problem, layout, chart, traced, _blank(table, traced, problem.whole_sample)), captured


def _blank(table: Table, traced: Trace, whole: bool) -> Table:
    """A table of zeros on which the function traces as it did on `table`."""
    dtypes, rows = dict(traced.reads), table.n if whole else 1
    zeros = [np.broadcast_to(np.zeros((), dtypes.get(i)), (rows, *c.shape[1:])) for i, c in enumerate(table.columns)]
    return Table(table.treedef, tuple(Column(c.name, z, z.shape) for c, z in zip(table.columns, zeros, strict=True)))


_PROGRAMS: Cache[tuple[Program, tuple[Any, ...]]] = Cache(256)


def _fetch(source: Source, layout: Layout, table: Table) -> tuple[Program, tuple[Any, ...]]:
    shapes = tuple(column.shape[0 if source.whole_sample else 1 :] for column in table.columns)
    key = source[2:], layout, table.treedef, shapes
    return _PROGRAMS.fetch(source[:2], key, lambda: _build(source, layout, table), keep=lambda built: not built[1])


def restored(source: Source, table: Table, layout: Layout) -> Program:
    return _fetch(source, layout, table)[0]


def prepare(problem: Problem, layout: Layout, table: Table) -> tuple[Program, tuple[Any, ...]]:
    """The program, and the traced values that the problem's function closes over."""
    if not isinstance(problem, Problem):
        raise TypeError(
            f"The problem must be an ap.Model, ap.Criterion, ap.Equations or the like, not {problem!r}. "
            "Wrap a log-density as ap.Model(logpdf), and call a ready model, as in ap.models.linear()."
        )
    return _fetch(Source(*(getattr(problem, name) for name in Source._fields)), layout, table)
