"""A hypothesis g(θ) = target, from named values or from a user's function."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._fitting.estimate import WaldEstimate
from .._numerics.chart import Chart
from .._numerics.data import as_table
from .._numerics.fingerprint import Cache
from .._numerics.layout import Layout, not_found, path_name
from .._numerics.linalg import irregular
from .._numerics.staging import is_traced
from .._numerics.tracing import Trace, trace
from .._solving.solution import Task

_TRACES: Cache[tuple[Trace, tuple[Any, ...]]] = Cache(256)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Restriction:
    """g is the elements `positions` of θ, or else `function`. They are data, so that other names compile nothing.

    `coordinates` are those of the chart's box that g reads off, if it does no more. At most `most_on_bounds`
    of the restrictions put a parameter on its bound.
    """

    function: Trace | None = dataclasses.field(metadata={"static": True})
    captured: tuple[Any, ...]
    positions: Any
    coordinates: Any
    target: Any
    most_on_bounds: int = dataclasses.field(metadata={"static": True})

    @property
    def count(self) -> int:
        return len(self.target)

    def __call__(self, theta: Array) -> Array:
        if self.function is None:
            return jnp.asarray(theta)[self.positions]
        return self.function(theta, self.captured, ()).ravel()

    def jacobian(self, theta: Array) -> Array:
        if self.function is None:
            return jax.nn.one_hot(self.positions, len(theta), dtype=float)
        return (jax.jacfwd if len(theta) <= 64 else jax.jacrev)(self)(theta)

    def box_jacobian(self, chart: Chart, u: Array) -> Array:
        slopes = self.jacobian(chart.natural(u))
        return slopes if chart.is_identity else slopes @ chart.jacobian(u)


def _from_function(fit: WaldEstimate, task: Task | None, g: Callable[[Any], Any], what: str) -> Restriction:
    def build() -> tuple[Trace, tuple[Any, ...]]:
        return trace(lambda theta, _: g(theta), fit.layout, as_table(np.zeros(1)), f"function `{what}`")

    function, captured = _TRACES.fetch(g, fit.layout, build, keep=lambda built: not built[1])
    count = int(np.prod(function.shape))
    if not 0 < count <= fit.layout.size:
        raise ValueError(
            f"`{what}` gives {count} numbers for {fit.layout.size} parameters, so the restrictions are "
            + ("redundant or contradictory." if count else "missing.")
        )
    most = 0 if task is None else min(count, int(task.chart.bounded.sum()))
    return Restriction(function, captured, None, None, np.zeros(count), most)


@functools.lru_cache(maxsize=64)
def _independent(chart: Chart, positions: tuple[int, ...]) -> np.ndarray:
    """Which of `positions` the constraints do not already tie to earlier ones, as a simplex does its last element."""
    with jax.core.eval_context():
        rows = np.asarray(chart.jacobian(chart.from_free(jnp.asarray(irregular(chart.size)))))[list(positions)]
    ranks = [np.linalg.matrix_rank(rows[: i + 1]) for i in range(len(rows))]
    return np.diff(ranks, prepend=0) > 0


def _from_positions(fit: WaldEstimate, task: Task | None, positions: np.ndarray, values: Any, what: str) -> Restriction:
    """`values` is None if the restriction is only to be profiled."""
    target = np.zeros(len(positions)) if values is None else values
    known = values is not None and not is_traced(values)
    if known and not np.isfinite(target).all():
        raise ValueError(
            f"In `{what}`, {fit.labels[positions[np.argmin(np.isfinite(target))]]} is not a finite number."
        )
    if task is None:
        return Restriction(None, (), positions, None, target, 0)
    chart = task.chart
    places = [chart.box_position(p) for p in positions]
    if None in places:
        keep = _independent(chart, tuple(positions.tolist()))
        if known and not keep.all():
            _require_in_domain(fit.layout, chart, positions, target, what)
        return Restriction(None, (), positions[keep], None, target[keep], min(keep.sum(), chart.bounded.sum()).item())
    coordinates, free = np.array(places), task.free
    if free is not None and not is_traced(free) and not (movable := np.asarray(free)[coordinates]).all():
        raise ValueError(f"In `{what}`, {fit.labels[positions[np.argmin(movable)]]} is fixed, so it was not estimated.")
    lower, upper = chart.lower[coordinates], chart.upper[coordinates]
    if known and not (inside := (lower <= target) & (target <= upper)).all():
        i = np.argmin(inside)
        raise ValueError(
            f"In `{what}`, {fit.labels[positions[i]]} is {target[i]:g}, which is outside its domain "
            f"[{lower[i]:g}, {upper[i]:g}]."
        )
    on_bounds = (target == lower) | (target == upper) if known else chart.bounded[coordinates]
    return Restriction(None, (), positions, coordinates, target, 0 if values is None else int(on_bounds.sum()))


def _require_in_domain(layout: Layout, chart: Chart, positions: np.ndarray, values: np.ndarray, what: str) -> None:
    """Checks the values given for whole arrays whose elements a constraint ties together."""
    theta = np.full(layout.size, np.nan)
    theta[positions] = values
    with jax.core.eval_context():
        inside = np.asarray(chart.inside(chart.coordinates(jnp.asarray(theta))))
    for (path, _, place), piece in zip(layout.blocks, chart.pieces, strict=True):
        if not np.isnan(theta[place]).any() and not inside[piece.box].all():
            raise ValueError(f"In `{what}`, {path_name(path, layout.root)} is outside its domain.")


def select(fit: WaldEstimate, values: Mapping[str, Any], what: str) -> tuple[np.ndarray, Any]:
    """Flat positions and values. The labels that a summary shows take time to find, so names are tried first."""
    named = _names(fit.layout).issuperset(values)
    return fit.layout.select(values, what, () if named else fit.labels)


@functools.lru_cache(maxsize=256)
def _names(layout: Layout) -> frozenset[str]:
    return frozenset([*layout.names, *(path_name(path, layout.root) for path, _, _ in layout.blocks)])


def as_restriction(fit: WaldEstimate, task: Task | None, null: Any) -> Restriction:
    """From a dict of names and values, or a function of θ that is zero under the null."""
    if callable(null):
        return _from_function(fit, task, null, "null")
    if not isinstance(null, Mapping):
        raise TypeError(
            f"`null` must be a dict such as {{'beta[1]': 0}} or a function of theta, not a {type(null).__name__}. "
            "The restricted fit is done for you."
        )
    positions, values = select(fit, null, "null")
    if not len(positions):
        raise ValueError("`null` restricts nothing.")
    return _from_positions(fit, task, positions, values, "null")


def as_quantities(fit: WaldEstimate, task: Task, of: Any, count: int) -> Restriction:
    """`count` quantities to profile, from a name, a list of names, or a function of θ."""
    if callable(of):
        restriction = _from_function(fit, task, of, "of")
    else:
        names = [of] if isinstance(of, str) else of
        if not isinstance(names, list | tuple) or not names or not all(isinstance(name, str) for name in names):
            raise TypeError(f"Give a parameter's name, or a function of theta, not {of!r}.")
        if len(set(names)) < len(names):
            raise ValueError(f"{names} names a parameter twice.")
        restriction = _from_positions(fit, task, positions_of(fit, names), None, "of")
    if restriction.count != count:
        wanted = "a single number, such as 'beta[0]'" if count == 1 else f"{count} numbers"
        raise ValueError(f"This needs {wanted}, but {of!r} stands for {restriction.count}.")
    return restriction


def positions_of(fit: WaldEstimate, names: Any) -> np.ndarray:
    """The flat positions of the elements and arrays `names`, in that order."""
    for name in names:
        if name not in _names(fit.layout) and name not in fit.labels:
            raise ValueError(not_found(name, fit.labels, "parameter"))
    return np.concatenate([select(fit, {name: 0.0}, "of")[0] for name in names])
