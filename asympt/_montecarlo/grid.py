"""The cells of a study, and how their values reach the user's functions."""

import hashlib
import inspect
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

import jax
import numpy as np

from .._inputs.layout import not_found
from .._solving.problems import Problem

MAX_CELLS = 100_000
_RESERVED = ("key", "rng", "estimator", "parameter")


@dataclass(frozen=True, eq=False)
class Cell:
    """One combination of factors. `shown` is for tables, and `labels` identify it to random streams and files."""

    static: dict[str, Any]
    traced: dict[str, np.ndarray]
    shown: dict[str, Any]
    labels: dict[str, str]

    @property
    def values(self) -> dict[str, Any]:
        return self.static | {name: value[()] for name, value in self.traced.items()}


class _Level(NamedTuple):
    value: Any
    shown: Any
    label: str


def describe(shown: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in shown.items())


def in_cell(shown: Mapping[str, Any]) -> str:
    return f" at {describe(shown)}" if shown else ""


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic | jax.Array)


def label_of(value: Any) -> str | None:
    """Text that is the same for equal values in every process, or None if the value has none."""
    if _is_array(value):
        if value.size > 100 and value.dtype.kind in "fiub":
            return f"array {value.shape} {hashlib.sha256(np.asarray(value, '<f8').tobytes()).hexdigest()[:12]}"
        return label_of(value.tolist())
    if value is None or isinstance(value, bool | str):
        return repr(value)
    if isinstance(value, Integral):
        return repr(int(value))
    if isinstance(value, Real):
        # 1 and 1.0 are one level, so that adding 0.5 to a list of whole numbers changes no data.
        return repr(int(float(value)) if float(value).is_integer() else float(value))
    if isinstance(value, list | tuple | dict):
        items = [label_of(item) for item in (sorted(value.items()) if isinstance(value, dict) else value)]
        return None if None in items else f"({', '.join(map(str, items))})"
    name = getattr(value, "__name__", None)
    return name if isinstance(name, str) and name.isidentifier() else None


def _level(value: Any, position: int) -> _Level:
    value = value.item() if _is_array(value) and not value.ndim else value
    label = label_of(value) or f"#{position}"
    if value is None or isinstance(value, str | int | float):
        return _Level(value, value, label)
    if len(label) > 60:
        label = f"{label[:40]}… {hashlib.sha256(label.encode()).hexdigest()[:12]}"
    return _Level(value, label, label)


def _factor_levels(name: str, values: Any) -> list[_Level]:
    if isinstance(values, Mapping):
        return [_level(label, i)._replace(value=value) for i, (label, value) in enumerate(values.items())]
    if isinstance(values, str | set) or not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0:
        raise TypeError(f"In `grid`, {name!r} must be a list of values, such as [{values!r}].")
    return [_level(value, i) for i, value in enumerate(values)]


def _combinations(grid: Any) -> list[dict[str, _Level]]:
    if hasattr(grid, "columns"):
        import narwhals as nw

        grid = nw.from_native(grid, eager_only=True).rows(named=True)
    if isinstance(grid, Mapping):
        factors = [_factor_levels(name, values) for name, values in grid.items()]
        count = math.prod(map(len, factors))
        cells: Iterable[dict[str, _Level]] = (dict(zip(grid, c, strict=True)) for c in itertools.product(*factors))
    elif isinstance(grid, Sequence) and all(isinstance(cell, Mapping) for cell in grid):
        if any(cell.keys() != grid[0].keys() for cell in grid):
            raise ValueError("Every cell of `grid` must name the same factors.")
        count, cells = len(grid), ({name: _level(cell[name], i) for name in grid[0]} for i, cell in enumerate(grid))
    else:
        raise TypeError("`grid` must be a dict of lists, which are crossed, or a list of dicts, one for each cell.")
    if not 0 < count <= MAX_CELLS:
        raise ValueError(f"`grid` has {count:,} cells; it needs from 1 to {MAX_CELLS:,}.")
    return list(cells)


def _holds_floats(values: Sequence[Any]) -> bool:
    if not all(_is_array(v) or (isinstance(v, Real) and not isinstance(v, bool)) for v in values):
        return False
    return any(v.dtype.kind == "f" if _is_array(v) else not isinstance(v, Integral) for v in values)


def _as_traced(name: str, value: Any, floating: bool) -> np.ndarray:
    array = np.array(value)
    if array.dtype.kind not in "fiub":
        raise TypeError(f"{name!r} cannot be traced, because its value {value!r} is not a number or an array.")
    return array.astype(float) if floating or array.dtype.kind == "f" else array


def make_cells(grid: Any, static: Collection[str] = (), traced: Collection[str] = ()) -> list[Cell]:
    combinations = _combinations({} if grid is None else grid)
    factors = list(combinations[0])
    static, traced = ([names] if isinstance(names, str) else list(names) for names in (static, traced))
    for name in factors:
        if not isinstance(name, str) or name in _RESERVED:
            raise ValueError(f"A factor of `grid` cannot be called {name!r}.")
    for name in [*static, *traced]:
        if name not in factors:
            raise ValueError(f"In `static` or `traced`: {not_found(name, factors, 'factor')}")
        if name in static and name in traced:
            raise ValueError(f"{name!r} cannot be both static and traced.")
    floating = {name: _holds_floats([levels[name].value for levels in combinations]) for name in factors}
    moving = [name for name in factors if name in traced or (floating[name] and name not in static)]
    cells: dict[tuple[str, ...], Cell] = {}
    for levels in combinations:
        cell = Cell(
            {name: level.value for name, level in levels.items() if name not in moving},
            {name: _as_traced(name, levels[name].value, floating[name]) for name in moving},
            {name: level.shown for name, level in levels.items()},
            {name: level.label for name, level in levels.items()},
        )
        if cells.setdefault(tuple(cell.labels.values()), cell) is not cell:
            raise ValueError(
                f"`grid` has the cell {describe(cell.shown)} twice. To tell values apart, give the factor as a dict "
                "from labels to values."
            )
    return list(cells.values())


def matches(labels: Mapping[str, str], wanted: Mapping[str, Any]) -> bool:
    return all(labels[name] in (_level(value, -1).label, value if isinstance(value, str) else None)
               for name, value in wanted.items())  # fmt: skip


def names_wanted(fn: Callable[..., Any], offered: Collection[str], what: str, positional: int = 1) -> tuple[str, ...]:
    """Which of `offered` the signature of `fn` names after its first `positional` arguments.

    `**kwargs` takes every factor, but a key only goes to a function that asks for one.
    """
    if not callable(fn):
        if isinstance(fn, Problem):
            raise TypeError(f"{what} must be a function, not a model. Call `ap.fit` or `model.simulate` inside one.")
        remedy = ' Fit a model inside one, as in ap.External(lambda data: model.fit(data["x"], data["y"])).'
        raise TypeError(f"{what} must be a function, not {fn!r}.{remedy * hasattr(fn, 'fit')}")
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        return ()
    leading = [p for p in parameters if p.kind <= p.VAR_POSITIONAL][:positional]
    if len(leading) < positional:
        raise TypeError(f"{what} takes no argument, but is called with one: a key for data, or data for an estimator.")
    named = [p for p in parameters if p not in leading and p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    for p in named:
        if p.default is p.empty and p.name not in offered:
            raise TypeError(f"{what} needs the argument {p.name!r}, but it is offered only {list(offered)}.")
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
    asked, taken = {p.name for p in named}, {p.name for p in leading}
    return tuple(n for n in offered if n in asked or (takes_all and n not in _RESERVED and n not in taken))
