"""A problem prepared for one shape of parameters and rows: traced, checked and analysed, once."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._derivatives.formula import Formula
from .._derivatives.graph import Node
from .._derivatives.scalarise import NotScalar
from .._derivatives.smoothing import smooth
from .._derivatives.switches import Break, Switch, find_special_values, find_switches
from .._derivatives.tracing import Trace
from .._inputs.chart import Chart
from .._inputs.data import Table
from .._inputs.layout import Layout
from .problems import Form

# More equations than this compile faster, and run no slower, as array code.
_MAX_SCALAR_EQUATIONS = 40


@dataclass(frozen=True)
class Derivatives:
    """Nodes for a row's term and its derivatives in the formula's predictors.

    For a maximand `terms` has one node, `slopes[a]` its derivative in predictor a, and `bends[a, b]` its
    second derivatives for b ≤ a. For equations `slopes[a]` has a node for each, and there are no `hessian`.
    """

    terms: list[Node]
    slopes: list[list[Node]]
    hessian: dict[tuple[int, int], Node]


class Source(NamedTuple):
    """The part of a problem that its program depends on."""

    function: Callable[..., Any]
    constraints: Any
    form: Form
    role: str
    is_likelihood: bool
    whole_sample: bool


@dataclass(frozen=True, eq=False)
class Program:
    """Without a `formula`, JAX differentiates the function as array code, and `path` says why."""

    form: Form
    role: str
    is_likelihood: bool
    whole_sample: bool
    layout: Layout
    chart: Chart
    trace: Trace
    # Traces cannot be pickled, so a program is sent as what it was made from: its source and a table without values.
    origin: tuple[Source, Table]
    formula: Formula | None
    derivatives: Derivatives | None
    path: str
    switches: Sequence[Switch] = ()
    special_values: Sequence[Node] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        from .prepare import restored

        return restored, (*self.origin, self.layout)

    @functools.cached_property
    def rounded(self) -> "Rounded":
        assert self.formula is not None and self.derivatives is not None
        terms, captured_count = self.derivatives.terms, self.trace.captured_count
        formula, jumps = smooth(self.formula, self.switches, terms, self.maximises, captured_count)
        derivatives = _differentiate(formula, self.form)
        return Rounded(dataclasses.replace(self, formula=formula, derivatives=derivatives, switches=()), jumps)

    @property
    def piecewise_linear(self) -> bool:
        """Whether some predictor has a kink in the rows and no curvature besides."""
        if self.formula is None or self.derivatives is None:
            return False
        found, zero = self.derivatives, self.formula.graph.zero
        kinked = {s.movers[0] for s in self.switches if s.kind is Break.KINK and s.per_row}
        return any(found.hessian[a, a] is zero if self.maximises else set(found.slopes[a]) == {zero} for a in kinked)

    @property
    def maximises(self) -> bool:
        return self.form in ("maximand", "residual")

    @property
    def equation_count(self) -> int:
        return self.layout.size if self.maximises else math.prod(self.trace.shape)

    def predict(self, theta: Array, inputs: Any) -> Array:
        """The numbers through which θ acts on one row."""
        return theta if self.formula is None else jnp.stack(self.formula.predict(theta, inputs))

    def output_at(self, predicted: Any, inputs: Any) -> Array:
        """The user's function on one row, flat."""
        if self.formula is None:
            return self.trace(predicted, *inputs).ravel()
        return jnp.stack(self.formula.at(self.formula.outputs, list(predicted), inputs))

    def output(self, theta: Array, inputs: Any) -> Array:
        return self.output_at(theta if self.formula is None else self.formula.predict(theta, inputs), inputs)

    def term_from(self, output: Array) -> Array:
        """A row's term of the maximand, or its vector of equations."""
        if self.form == "residual":
            return -0.5 * jnp.sum(output * output)
        return output[0] if self.form == "maximand" else output

    def term(self, theta: Array, inputs: Any) -> Array:
        return self.term_from(self.output(theta, inputs))

    def read(self, table: Table) -> tuple[Any, ...]:
        return tuple(table.columns[position].read(dtype) for position, dtype in self.trace.reads)


class Rounded(NamedTuple):
    """The program of `smoothing.smooth`, and the jumps at its kinks."""

    program: Program
    jumps: list[list[Node]]


def _differentiate(formula: Formula, form: Form) -> Derivatives:
    graph, terms = formula.graph, formula.outputs
    if form in ("equations", "moments"):
        if len(terms) > _MAX_SCALAR_EQUATIONS:
            raise NotScalar(f"it has more than {_MAX_SCALAR_EQUATIONS} equations")
        return Derivatives(terms, formula.slopes(terms), {})
    if form == "residual":
        terms = [graph.mul(graph.constant(-0.5), graph.reduce("add", [graph.mul(r, r) for r in terms]))]
    slopes = formula.slopes(terms)
    hessian = {
        (a, b): graph.derivatives(slopes[b], variable)[0]
        for a, variable in enumerate(formula.variables)
        for b in range(a + 1)
    }
    return Derivatives(terms, slopes, hessian)


def _describe(formula: Formula) -> str:
    widths = [len(p.parameters) for p in formula.predictors if not p.is_parameter]
    lone = len(formula.predictors) - len(widths)
    if not widths:
        return f"row-wise: scalar derivatives in {lone} parameter{'s' * (lone > 1)}"
    others = f", and {lone} other parameter{'s' * (lone > 1)}" * (lone > 0)
    return f"linear predictor: {' and '.join(map(str, widths))} coefficients{others}"


def analyse(problem: Source, layout: Layout, chart: Chart, traced: Trace, blank: Table) -> Program:
    """The program of a traced problem. `blank` is a table without values on which it traces in the same way."""
    try:
        if problem.whole_sample:
            raise NotScalar("its terms depend on the whole sample")
        formula = Formula(traced)
        found = _differentiate(formula, problem.form)
        gradient = [slope for slopes in found.slopes for slope in slopes]
        switches = (
            find_switches(formula, found.terms, gradient) if found.hessian else find_switches(formula, [], found.terms)
        )
        analysis: Any = formula, found, _describe(formula), switches, find_special_values(formula)
    except NotScalar as reason:
        analysis = None, None, f"general: {reason}"
    except (NotImplementedError, ValueError) as error:
        raise TypeError(
            f"JAX cannot differentiate the {problem.role}: {error}. asympt.special has versions of the special "
            "functions that it can."
        ) from error
    flags = problem.form, problem.role, problem.is_likelihood, problem.whole_sample
    return Program(*flags, layout, chart, traced, (problem, blank), *analysis)
