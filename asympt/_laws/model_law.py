"""The law of a model at given parameters, with a design or a law for any covariates."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._compiling.staging import is_eager, staged
from .._inputs.aliases import FlatParams, Params, Row
from .._inputs.data import Table
from .._inputs.domains import Finite
from .._inputs.layout import path_keys
from .._integration.measure import Measure
from .._integration.quadrature import Integral, Integrand, expectation, nodes
from .._solving.prepare import prepare
from .._solving.program import Program
from .aliases import Covariates
from .base import Law, Points, Request, RowFunction, added, joined, present, with_integrand
from .columns import placeholder
from .definition import Definition
from .density import Density, flat_parameters
from .draws import draw_by_sampler, invert, make_table, quantiles, require_usable
from .independent import as_law
from .stray_indices import NEGLIGIBLE_WEIGHT, is_indexed, require_indices_inside
from .user_sampler import Sampler, density_and_sampler

_DRAWS, _GROUPS = 2**18, 64
# Up to the second number of rows, a design's integrals cost less to run through its nodes than to compile apart.
_CHUNK, _SMALL_DESIGN = 32, 256
# Draws that show a stray index with a probability of 1 in 1,000, in 98% of cases.
_CHECKED_DRAWS = 4096


class ModelLaw(Law):
    """`model` at the flat `theta`, with `covariates` if it is a regression.

    A row's leaves are those of the covariates and then the responses, taken in the `order` that fills `treedef`.
    Without a `density`, expectations are means over the fixed sample `drawn`.
    """

    # Kept out of the pytree's identity, which would otherwise differ for every new lambda.
    origin: "Origin" = eqx.field(static=True)
    program: Program = eqx.field(static=True)
    treedef: Any = eqx.field(static=True)
    order: tuple[int, ...] = eqx.field(static=True)
    shapes: tuple[Any, ...] = eqx.field(static=True)
    theta: FlatParams
    captured: tuple[Array, ...]
    covariates: Law | None
    density: Density | None
    sampler: Sampler | None
    drawn: Points | None = None

    @property
    def model(self) -> Definition:
        return self.origin.model

    @property
    def params(self) -> Any:
        return self.program.layout.unravel(self.theta)

    @property
    def row(self) -> Any:
        return self.treedef.unflatten(self.shapes)

    @property
    def exact(self) -> bool:
        return self.density is not None and (self.covariates is None or self.covariates.exact)

    @property
    def finite(self) -> bool:
        return self.density is not None and self.density.kind is Finite and self.exact

    def assemble(self, covariates: Row, drawn: Any) -> Any:
        leaves = [*jax.tree.leaves(covariates), *jax.tree.leaves(drawn)]
        return self.treedef.unflatten([leaves[i] for i in self.order])

    def with_response(self, covariates: Row, y: Any) -> Any:
        assert self.density is not None
        shape = self.shapes[self.density.response]
        return self.assemble(covariates, jnp.asarray(y).astype(shape.dtype).reshape(shape.shape))

    def given(self, covariates: Row) -> tuple[Any, ...]:
        """The covariates that the density takes."""
        assert self.density is not None
        leaves = jax.tree.leaves(covariates)
        return tuple(leaves[self.order[position]] for position in self.density.positions)

    def logpdf(self, row: Row) -> Array:
        leaves = jax.tree.leaves(row, is_leaf=lambda x: isinstance(x, list))
        columns = [jnp.asarray(leaves[position]).astype(dtype) for position, dtype in self.program.trace.reads]
        theta, density = jnp.asarray(self.theta), self.density
        value = self.program.term(theta, (self.captured, columns))
        if density is None:
            return value
        measure = density.measure(theta, [leaves[position] for position in density.positions])
        return jnp.where(
            measure.contains(jnp.reshape(leaves[density.response], ())) & ~jnp.isnan(value), value, -np.inf
        )

    def integral(self, request: Request) -> Integral:
        if self.drawn is not None:
            return self.drawn.integral(request)
        inner = GivenCovariates(dataclasses.replace(self, covariates=None), request)
        return inner(None) if self.covariates is None else self.covariates.integral(with_integrand(request, inner))

    def evaluate(self, request: Request) -> Integral:
        inner, design = GivenCovariates(dataclasses.replace(self, covariates=None), request), self.covariates
        if self.drawn is None and design is None:
            return jax.tree.map(np.asarray, _nodes(inner, None)[2])
        if self.drawn is None and design is not None and not isinstance(design, Points):
            return design.evaluate(with_integrand(request, inner))
        if self.drawn is not None or not isinstance(design, Points) or design.groups or design.n > _SMALL_DESIGN:
            return super().evaluate(request)
        chunks = _chunks(inner, *design.nodes(request))
        return added([(jax.tree.map(np.asarray, integrals), weights) for _, _, integrals, weights in chunks])

    def nodes(self, request: Request) -> tuple[Any, np.ndarray]:
        if self.drawn is not None:
            return self.drawn.nodes(request)
        inner = GivenCovariates(dataclasses.replace(self, covariates=None), request)
        if self.covariates is None:
            return present(*_nodes(inner, None)[:2])
        chunks = _chunks(inner, *self.covariates.nodes(with_integrand(request, inner)))
        return joined([present(rows, np.asarray(shares) * outer[:, None]) for rows, shares, _, outer in chunks])

    def draw(self, key: Array, n: int) -> Any:
        covariates = None
        if self.covariates is not None:
            key, other = jax.random.split(key)
            covariates = self.covariates.draw(other, n)
        if self.sampler is not None:
            given = tuple(jax.tree.leaves(covariates)[position] for position, _ in self.sampler.reads)
            return self.assemble(covariates, draw_by_sampler(self.sampler, self.theta, given, key, n))
        assert self.density is not None
        return self.assemble(covariates, invert(self.density, self.theta, self.given(covariates), key, n))

    def spread_over(self, u: np.ndarray, key: Array) -> Any:
        return self.quantile(u).astype(self.row.dtype) if self.exact else super().spread_over(u, key)

    def quantile(self, u: Any) -> Array:
        """The least x with P(X ≤ x) > u, for a law on the line."""
        if self.density is None or self.covariates is not None:
            raise ValueError("Quantiles need a model of one number, with a `support` and no covariates.")
        table = make_table(self.density, self.theta)
        if is_eager():
            require_usable(table)
        return _quantiles(table, jnp.asarray(u, float))


class Origin:
    """Holds the user's model. All instances are equal, so compiled code is shared among laws."""

    def __init__(self, model: Definition) -> None:
        self.model = model

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Origin)

    def __hash__(self) -> int:
        return 0


@staged
def _quantiles(table: Any, u: Array) -> Array:
    return jnp.where((u >= 0) & (u <= 1), quantiles(table, u.ravel()).reshape(u.shape), np.nan)


class GivenCovariates(RowFunction):
    """The integral over the response, as a function of the covariates."""

    law: ModelLaw
    request: Request

    def line(self, covariates: Row) -> tuple[Measure, Integrand]:
        law, request = self.law, self.request
        assert law.density is not None
        measure = law.density.measure(jnp.asarray(law.theta), law.given(covariates))
        knots = request.g.knots(law.with_response(covariates, 0.0), law.density.response)
        splits = 400 if covariates is None else 150
        g = Integrand(lambda y: request(law.with_response(covariates, y)), request.tolerance, splits, request.nested)
        return measure._replace(knots=jnp.concatenate([measure.knots, knots])), g

    def __call__(self, row: Row) -> Integral:
        return expectation(lambda args: args[0].line(args[1]), (self, row))


def _row_nodes(inner: GivenCovariates, covariates: Row) -> tuple[Any, Array, Integral]:
    y, weights, integral = nodes(*inner.line(covariates))
    return jax.vmap(lambda y: inner.law.with_response(covariates, y))(y), weights, integral


_nodes = staged(_row_nodes)
_many_nodes = staged(lambda inner, rows: jax.vmap(functools.partial(_row_nodes, inner))(rows))


def _chunks(inner: GivenCovariates, covariates: Row, weights: np.ndarray) -> Iterator[tuple[Any, ...]]:
    """For a few rows of covariates at a time: their nodes with weights, their integrals, and their own weights."""
    for first in range(0, len(weights), _CHUNK):
        index = np.arange(first, first + _CHUNK)
        take = functools.partial(np.take, indices=index, axis=0, mode="clip")
        yield *_many_nodes(inner, jax.tree.map(take, covariates)), np.where(index < len(weights), take(weights), 0.0)


def table_of(law: Law) -> Table:
    """A table of one made-up row with the columns of the law's rows."""
    paths, treedef = jax.tree.flatten_with_path(law.row)
    names = [".".join(map(str, path_keys(path))) or "data" for path, _ in paths]
    return Table(treedef, tuple(placeholder(n, 1, s.shape, s.dtype) for n, (_, s) in zip(names, paths, strict=True)))


def _order(model: Definition, covariates: Table | None, whole: Table) -> tuple[int, ...]:
    if model.response is None:
        return tuple(range(len(whole.columns)))
    known = [] if covariates is None else list(covariates.columns)
    drawn = [whole.position(name) for name in model.responses]
    return tuple(len(known) + drawn.index(i) if i in drawn else known.index(c) for i, c in enumerate(whole.columns))


def _covariate_rows(covariates: Law | None) -> Any:
    """The rows of a design or a quadrature. Under a transformation only a sample of other laws can be had."""
    if covariates is None or isinstance(covariates, Points):
        return covariates and covariates.data
    if not is_eager():
        return covariates.draw(jax.random.key(0), _CHECKED_DRAWS)
    rows, weights, _ = covariates.rows()
    return present(rows, weights > NEGLIGIBLE_WEIGHT)[0]


def _with_indices_checked(law: ModelLaw) -> ModelLaw:
    """Raises if a stray index affects the law. Under a transformation its θ is then NaN."""
    misread: Any = False
    if law.density is not None and is_indexed(law.density):
        misread |= require_indices_inside(law.density, law.theta, law.given(_covariate_rows(law.covariates)))
    if law.sampler is not None and is_indexed(law.sampler):
        columns = jax.tree.leaves(_covariate_rows(law.covariates))
        given = tuple(columns[position] for position, _ in law.sampler.reads)
        misread |= require_indices_inside(law.sampler, law.theta, given, n=_CHECKED_DRAWS)
    return law if misread is False else dataclasses.replace(law, theta=jnp.where(misread, np.nan, law.theta))


def law_without_draws(model: Definition, theta: Params, covariates: Covariates) -> ModelLaw:
    """A law that can be drawn from. If it has no density, it cannot give expectations."""
    if covariates is not None and model.response is None:
        raise ValueError("Only a model with a `response` has covariates.")
    flat, layout = flat_parameters(model, theta)
    given = None if covariates is None else as_law(covariates)
    table = None if given is None else table_of(given)
    try:
        whole, density, sampler = density_and_sampler(model, layout, table, "A law")
    except ValueError as error:
        if table is None and model.response is not None and isinstance(error.__cause__, KeyError):
            raise ValueError(f"{error} The law of a regression needs `covariates`: a design, or laws.") from error
        raise
    program, captured = prepare(model, layout, whole)
    shapes = [jax.ShapeDtypeStruct(column.shape[1:], column.exact_dtype) for column in whole.columns]
    if density is not None:
        shapes[density.response] = jax.ShapeDtypeStruct(shapes[density.response].shape, density.dtype)
    structure = whole.treedef, _order(model, table, whole), tuple(shapes)
    return _with_indices_checked(ModelLaw(Origin(model), program, *structure, flat, captured, given, density, sampler))


def law_of(model: Definition, theta: Params, covariates: Covariates) -> ModelLaw:
    law = law_without_draws(model, theta, covariates)
    if law.density is not None:
        return law
    # Each group of draws goes through a design the same number of times.
    period = law.covariates.n if isinstance(law.covariates, Points) else 1
    groups = int(np.clip(_DRAWS // period, 4, _GROUPS))
    each = period * max(1, _DRAWS // (groups * period))
    interleave = lambda column: column.reshape(groups, each, *column.shape[1:]).swapaxes(0, 1).reshape(column.shape)
    return dataclasses.replace(
        law, drawn=Points(jax.tree.map(interleave, law.draw(jax.random.key(0), groups * each)), groups)
    )


def drawn_at(law: ModelLaw, theta: FlatParams) -> ModelLaw:
    """The law at another θ, which may be traced, for draws, densities and quadrature. It has no Monte Carlo rows."""
    return dataclasses.replace(law, theta=theta, drawn=None)
