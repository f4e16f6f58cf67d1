"""Matches the true values of a study to its estimators' parameters, by name."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from .._inputs.layout import not_found, ravel
from .grid import Cell, names_wanted
from .outcome import Shape


def _is_rule(value: Any) -> bool:
    # An equinox Module may be callable too, but it is a tree of parameters.
    return callable(value) and jax.tree_util.all_leaves([value])


def _within(parameter: str, name: str) -> bool:
    return parameter == name or parameter.startswith((f"{name}[", f"{name}."))


class Truth:
    """Reads `truth` for each cell, and remembers which of its names and which factors were of use."""

    def __init__(self, truth: Any) -> None:
        self._truth = truth
        self._matched: dict[tuple[str | None, str], bool] = {}
        self._parameters: dict[str, dict[str, None]] = {}
        self.factors_used: set[str] = set()

    def _evaluated(self, value: Any, offered: Mapping[str, Any]) -> Any:
        if _is_rule(value):
            wanted = names_wanted(value, offered, "`truth`", positional=0)
            self.factors_used.update(wanted)
            return self._evaluated(value(**{name: offered[name] for name in wanted}), offered)
        if isinstance(value, Mapping):
            return {key: self._evaluated(item, offered) for key, item in value.items()}
        return value

    def _assign(self, tree: Any, owner: str | None, names: Sequence[str], values: np.ndarray) -> None:
        if not jax.tree.leaves(tree):
            return
        flat, layout = ravel(tree, "truth")
        places = {name: i for i, name in enumerate(names)}
        # Whole arrays come first, so that a single element can override them.
        for name, value in sorted(zip(layout.names, flat, strict=True), key=lambda pair: pair[0] in places):
            found = [places[name]] if name in places else [i for n, i in places.items() if n.startswith(f"{name}[")]
            values[found] = value
            self._matched[owner, name] = self._matched.get((owner, name), False) or bool(found)

    def of_cell(self, cell: Cell, shapes: Mapping[str, Shape]) -> dict[str, np.ndarray]:
        """A value for each parameter of each estimator; NaN where `truth` gives none."""
        every = [name for shape in shapes.values() for name in shape.names]
        among: Callable[[str, Sequence[str]], bool] = lambda key, names: any(_within(n, key) for n in names)
        result = {}
        for estimator, shape in shapes.items():
            self._parameters.setdefault(estimator, {}).update(dict.fromkeys(shape.names))
            common, own = self._evaluated(self._truth, cell.values | {"estimator": estimator}), None
            if isinstance(common, dict):
                # A key can name both an estimator and a parameter. A number under it then serves as both.
                if isinstance(common.get(estimator), dict) or not among(estimator, shape.names):
                    own = common.get(estimator)
                common = {
                    key: item
                    for key, item in common.items()
                    if key not in shapes or (among(key, every) and not isinstance(item, dict))
                }
            result[estimator] = np.full(len(shape.names), np.nan)
            self._assign(common, None, shape.names, result[estimator])
            self._assign(own, estimator, shape.names, result[estimator])
        return result

    def require_all_matched(self) -> None:
        for (owner, name), matched in self._matched.items():
            if not matched:
                known = {n: None for e, names in self._parameters.items() if owner in (None, e) for n in names}
                where = "`truth`" if owner is None else f"`truth` for {owner!r}"
                hint = " A bare number or array is called theta; use a dict to name others." * _within(name, "theta")
                raise ValueError(f"In {where}: {not_found(name, known, 'parameter')}{hint}")
