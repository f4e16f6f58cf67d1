"""A hypothesis g(θ) = target, from named values or from a user's function."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._compiling.cache import cached
from .._compiling.staging import is_traced, staged
from .._covariance.missed_slopes import measure_missed_slopes, slopes_are_proved
from .._covariance.spread import Spread
from .._derivatives.parameter_function import Traced, of_parameters
from .._fitting.estimate import WaldEstimate
from .._inputs.chart import Chart
from .._inputs.layout import Layout, path_name
from .._numerics.linalg import irregular
from .._solving.solution import Task


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Restriction:
    """g is the elements `positions` of θ, or else `function`. They are data, so that other names compile nothing.

    `coordinates` are those of the chart's box that g reads off, if it does no more. At most `most_on_bounds`
    of the restrictions put a parameter on its bound. `missed` is what JAX's Jacobian lacks at the estimate, for a
    function that is not proved smooth.
    """

    function: Traced | None
    positions: Any
    coordinates: Any
    target: Any
    most_on_bounds: int = dataclasses.field(metadata={"static": True})
    missed: Array | None = None

    @property
    def count(self) -> int:
        return len(self.target)

    def __call__(self, theta: Array) -> Array:
        if self.function is None:
            return jnp.asarray(theta)[self.positions]
        return self.function(theta).ravel()

    def jacobian(self, theta: Array) -> Array:
        if self.function is None:
            return jax.nn.one_hot(self.positions, len(theta), dtype=float)
        slopes: Array = (jax.jacfwd if len(theta) <= 64 else jax.jacrev)(self)(theta)
        return slopes if self.missed is None else slopes + self.missed

    def box_jacobian(self, chart: Chart, u: Array) -> Array:
        slopes = self.jacobian(chart.natural(u))
        return slopes if chart.is_identity else slopes @ chart.jacobian(u)


_slopes_are_proved = cached(slopes_are_proved)


@staged
def _missed(function: Traced, theta: Array, spread: Spread) -> Array:
    return measure_missed_slopes(lambda theta: function(theta).ravel(), theta, spread)


def _from_function(fit: WaldEstimate, task: Task | None, g: Callable[[Any], Any], what: str) -> Restriction:
    function = of_parameters(g, fit.layout, f"function `{what}`")
    count = int(np.prod(function.trace.shape))
    if not 0 < count <= fit.layout.size:
        raise ValueError(
            f"`{what}` gives {count} numbers for {fit.layout.size} parameters, so the restrictions are "
            + ("redundant or contradictory." if count else "missing.")
        )
    most = 0 if task is None else min(count, int(task.chart.bounded.sum()))
    missed = None if _slopes_are_proved(function.trace) else _missed(function, fit.flat, fit.spread)
    return Restriction(function, None, None, np.zeros(count), most, missed)


@cached
def _independent(chart: Chart, positions: tuple[int, ...]) -> np.ndarray:
    """Which of `positions` the constraints do not already tie to earlier ones, as a simplex does its last element."""
    with jax.core.eval_context():
        rows = np.asarray(chart.jacobian(chart.from_free(jnp.asarray(irregular(chart.size)))))[list(positions)]
    ranks = [np.linalg.matrix_rank(rows[: i + 1]) for i in range(len(rows))]
    return np.diff(ranks, prepend=0) > 0


@cached
def _in_chart(chart: Chart, positions: tuple[int, ...]) -> tuple[np.ndarray | None, bool]:
    """The box's coordinates that are the elements `positions` of θ, if all are, and whether any has a bound."""
    places = [chart.box_position(p) for p in positions]
    if None in places:
        return None, True
    coordinates = np.array(places)
    return coordinates, bool(chart.bounded[coordinates].any())


def _from_positions(fit: WaldEstimate, task: Task | None, positions: np.ndarray, values: Any, what: str) -> Restriction:
    """`values` is None if the restriction is only to be profiled."""
    target = np.zeros(len(positions)) if values is None else values
    known = values is not None and not is_traced(values)
    if known and not all(map(math.isfinite, target.tolist())):
        raise ValueError(
            f"In `{what}`, {fit.labels[positions[np.argmin(np.isfinite(target))]]} is not a finite number."
        )
    if task is None:
        return Restriction(None, positions, None, target, 0)
    chart, free, chosen = task.chart, task.free, tuple(positions.tolist())
    coordinates, bounded = _in_chart(chart, chosen)
    if coordinates is None:
        keep = _independent(chart, chosen)
        if known and not keep.all():
            _require_in_domain(fit.layout, chart, positions, target, what)
        return Restriction(None, positions[keep], None, target[keep], min(keep.sum(), chart.bounded.sum()).item())
    if free is not None and not is_traced(free) and not (movable := np.asarray(free)[coordinates]).all():
        raise ValueError(f"In `{what}`, {fit.labels[positions[np.argmin(movable)]]} is fixed, so it was not estimated.")
    if values is None or not bounded:
        return Restriction(None, positions, coordinates, target, 0)
    lower, upper = chart.lower[coordinates], chart.upper[coordinates]
    if known and not (inside := (lower <= target) & (target <= upper)).all():
        i = np.argmin(inside)
        raise ValueError(
            f"In `{what}`, {fit.labels[positions[i]]} is {target[i]:g}, which is outside its domain "
            f"[{lower[i]:g}, {upper[i]:g}]."
        )
    on_bounds = (target == lower) | (target == upper) if known else chart.bounded[coordinates]
    return Restriction(None, positions, coordinates, target, int(on_bounds.sum()))


def _require_in_domain(layout: Layout, chart: Chart, positions: np.ndarray, values: np.ndarray, what: str) -> None:
    """Checks the values given for whole arrays whose elements a constraint ties together."""
    theta = np.full(layout.size, np.nan)
    theta[positions] = values
    with jax.core.eval_context():
        inside = np.asarray(chart.inside(chart.coordinates(jnp.asarray(theta))))
    for (path, _, place), piece in zip(layout.blocks, chart.pieces, strict=True):
        if not np.isnan(theta[place]).any() and not inside[piece.box].all():
            raise ValueError(f"In `{what}`, {path_name(path, layout.root)} is outside its domain.")


@cached
def _own_names(layout: Layout) -> frozenset[str]:
    return frozenset([*layout.names, *(path_name(path, layout.root) for path, _, _ in layout.blocks)])


def _aliases(fit: WaldEstimate, names: Iterable[Any]) -> tuple[str, ...]:
    """The labels that a summary shows, unless `names` can do without: they take time to find."""
    return () if _own_names(fit.layout).issuperset(names) else fit.labels


@cached
def _elements(layout: Layout, names: tuple[str, ...], aliases: tuple[str, ...], what: str) -> tuple[Any, Any]:
    """The flat positions that `names` stand for, and for each the index of its name."""
    positions, indices = layout.select({name: i for i, name in enumerate(names)}, what, aliases)
    return positions, indices.astype(int)


def select(fit: WaldEstimate, values: Mapping[str, Any], what: str) -> tuple[np.ndarray, Any]:
    """Flat positions and values. For plain numbers the names are resolved once, which a loop of tests would feel."""
    aliases, numbers = _aliases(fit, values), list(values.values())
    if not all(isinstance(number, int | float) for number in numbers):
        return fit.layout.select(values, what, aliases)
    positions, indices = _elements(fit.layout, tuple(values), aliases, what)
    return positions, np.array(numbers, float)[indices]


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
        restriction = _from_positions(fit, task, positions_of(fit, names, "of"), None, "of")
    if restriction.count != count:
        wanted = "a single number, such as 'beta[0]'" if count == 1 else f"{count} numbers"
        raise ValueError(f"This needs {wanted}, but {of!r} stands for {restriction.count}.")
    return restriction


def positions_of(fit: WaldEstimate, names: Sequence[str], what: str) -> np.ndarray:
    """The flat positions of the elements and arrays `names`, in that order."""
    if len(set(names)) < len(names):
        raise ValueError(f"{names} names a parameter twice.")
    positions, indices = _elements(fit.layout, tuple(names), _aliases(fit, names), what)
    return np.asarray(positions[indices.argsort(kind="stable")])
