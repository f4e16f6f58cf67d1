"""The law of a row whose columns are independent, as a dict of laws and constants gives it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._inputs.aliases import Row
from .._integration.points import sobol_points
from .._integration.quadrature import Integral
from .base import Law, Points, Request, RowFunction, empirical, present, with_integrand

_SOBOL_POINTS, _SOBOL_GROUPS = 2**9, 8


class Independent(Law):
    """Independent `laws`, of one number each, and `constants`, laid out as the columns in `plan`.

    The plan gives each column's name and the position of its number among the laws and then the constants, or
    for a vector several positions. With `spread`, expectations are means over those quasi-random rows.
    """

    laws: tuple[Law, ...]
    constants: tuple[Any, ...]
    plan: tuple[tuple[Any, int | tuple[int, ...]], ...] = eqx.field(static=True)
    spread: Points | None = None

    def assemble(self, values: Any, shape: tuple[int, ...] = ()) -> Any:
        values = [*values, *(jnp.broadcast_to(c, (*shape, *np.shape(c))) for c in self.constants)]
        return {
            name: values[place] if isinstance(place, int) else jnp.stack([values[i].astype(float) for i in place], -1)
            for name, place in self.plan
        }

    @property
    def row(self) -> Any:
        return jax.eval_shape(self.assemble, [law.row for law in self.laws])

    @property
    def exact(self) -> bool:
        return self.spread is None and all(law.exact for law in self.laws)

    def _outermost(self, request: Request) -> Request:
        rest = _Rest(self, (), request)
        return dataclasses.replace(request, g=rest) if len(self.laws) == 1 else with_integrand(request, rest)

    def integral(self, request: Request) -> Integral:
        return self.laws[0].integral(self._outermost(request)) if self.spread is None else self.spread.integral(request)

    def evaluate(self, request: Request) -> Integral:
        return self.laws[0].evaluate(self._outermost(request)) if self.spread is None else self.spread.evaluate(request)

    def nodes(self, request: Request) -> tuple[Any, np.ndarray]:
        if self.spread is not None:
            return self.spread.nodes(request)
        # All laws but the first are finite, so their nodes do not depend on the integrand.
        plain = [law.rows()[:2] for law in self.laws[1:]]
        factors = [self.laws[0].nodes(self._outermost(request)), *plain]
        grid = np.indices([len(weights) for _, weights in factors]).reshape(len(factors), -1)
        weights = np.prod([w[index] for (_, w), index in zip(factors, grid, strict=True)], 0)
        return present(self.assemble([x[i] for (x, _), i in zip(factors, grid, strict=True)], weights.shape), weights)

    def draw(self, key: Array, n: int) -> Any:
        keys = jax.random.split(key, len(self.laws))
        return self.assemble([law.draw(key, n) for law, key in zip(self.laws, keys, strict=True)], (n,))


class _Rest(RowFunction):
    """Given the `known` values of the first laws and that of the next, the integral over the others."""

    law: Independent
    known: tuple[Any, ...]
    request: Request

    def __call__(self, row: Row) -> Any:
        known, laws = (*self.known, row), self.law.laws
        if len(known) == len(laws):
            return self.request(self.law.assemble(known))
        rest = _Rest(self.law, known, self.request)
        last = len(known) + 1 == len(laws)
        return laws[len(known)].integral(
            dataclasses.replace(self.request, g=rest, nested=self.request.nested or not last)
        )


def _spread(law: Independent) -> Points:
    """Scrambled Sobol' points where every law has quantiles, and otherwise a plain sample."""
    count = _SOBOL_POINTS * _SOBOL_GROUPS
    groups = [sobol_points(len(law.laws), _SOBOL_POINTS, seed) for seed in range(_SOBOL_GROUPS)]
    u = np.stack(groups, 1).reshape(count, -1)
    columns = [one.spread_over(u[:, i], jax.random.key(i)) for i, one in enumerate(law.laws)]
    return Points(law.assemble(columns, (count,)), _SOBOL_GROUPS)


def _resampled(law: Law) -> Law:
    """`law` with any designs in it drawn at random. Taken in order, two would move in step."""
    is_design = lambda node: isinstance(node, Points)
    return jax.tree.map(lambda x: dataclasses.replace(x, resampled=True) if is_design(x) else x, law, is_leaf=is_design)


def _independent(columns: Mapping[Any, Any]) -> Independent:
    items = [item for value in columns.values() for item in (value if isinstance(value, list | tuple) else [value])]
    for item in items:
        if isinstance(item, Law) and getattr(item.row, "shape", None) is None:
            raise ValueError(f"The law of a covariate must be that of a number or a vector, not of rows {item.row}.")
    # The one law that needs adaptive quadrature comes first, then the finite ones, then the constants.
    ranks = [int(item.finite) if isinstance(item, Law) else 2 for item in items]
    order = np.argsort(ranks, kind="stable")
    places = iter(np.argsort(order).tolist())
    plan = tuple(
        (name, tuple(next(places) for _ in value) if isinstance(value, list | tuple) else next(places))
        for name, value in columns.items()
    )
    laws = tuple(_resampled(items[i]) for i in order if ranks[i] < 2)
    law = Independent(laws, tuple(jnp.asarray(items[i], float) for i in order if ranks[i] == 2), plan)
    return law if ranks.count(0) <= 1 and len(laws) <= 4 else dataclasses.replace(law, spread=_spread(law))


def as_law(source: Any) -> Law:
    """A law, a dict of independent laws, or the rows of a data set."""
    if isinstance(source, Law):
        return source
    if hasattr(source, "rvs"):
        raise TypeError("A SciPy distribution cannot be traced. Write it as an ap.Model, and give model.at(theta).")
    if isinstance(source, Mapping):
        values = [value if isinstance(value, list | tuple) else [value] for value in source.values()]
        if any(isinstance(item, Law) for items in values for item in items[:64]):
            return _independent(source)
    return empirical(source)
