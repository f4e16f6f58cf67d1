"""Parameter pytrees, their flat form and their names."""

import difflib
import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Number
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._compiling.staging import is_traced


def path_keys(path: Iterable[Any]) -> tuple[Any, ...]:
    """The dictionary keys, attribute names and positions along a pytree path."""
    return tuple(getattr(k, "key", getattr(k, "name", getattr(k, "idx", None))) for k in path)


def path_name(keys: Iterable[Any], root: str) -> str:
    text = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys)
    return text[1:] if text.startswith(".") else root + text


def not_found(name: Any, known: Iterable[str], what: str) -> str:
    known = [str(k) for k in known]
    close = difflib.get_close_matches(str(name), known, 1)
    listed = ", ".join(known[:20]) + (", …" if len(known) > 20 else "")
    return f"There is no {what} {name!r}. " + (f"Did you mean {close[0]!r}?" if close else f"There are: {listed}.")


def _is_scalar(x: Any) -> bool:
    return isinstance(x, Number | np.generic) or (isinstance(x, np.ndarray | jax.Array) and x.ndim == 0)


def _is_number_list(x: Any) -> bool:
    return isinstance(x, list) and bool(x) and all(_is_scalar(item) or _is_number_list(item) for item in x)


def _is_numeric(x: Any) -> bool:
    return isinstance(x, Number | list) or hasattr(x, "__array__") or isinstance(x, jax.Array)


@dataclass(frozen=True)
class Layout:
    """How a pytree of numbers lies in a flat vector, in `ravel_pytree` order.

    Lists of numbers count as arrays. Leaves that are not numbers, such as a network's activation
    function, are kept in `others` and have the shape None.
    """

    treedef: Any
    paths: tuple[tuple[Any, ...], ...]
    shapes: tuple[tuple[int, ...] | None, ...]
    others: tuple[Any, ...]
    root: str

    @functools.cached_property
    def blocks(self) -> tuple[tuple[tuple[Any, ...], tuple[int, ...], slice], ...]:
        """Path, shape and flat position of each array."""
        blocks, start = [], 0
        for path, shape in zip(self.paths, self.shapes, strict=True):
            if shape is not None:
                blocks.append((path, shape, slice(start, start + math.prod(shape))))
                start += math.prod(shape)
        return tuple(blocks)

    @property
    def size(self) -> int:
        return self.blocks[-1][2].stop if self.blocks else 0

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(
            path_name(path, self.root) + (f"[{','.join(map(str, index))}]" if shape else "")
            for path, shape, _ in self.blocks
            for index in np.ndindex(shape)
        )

    def unravel(self, flat: Any) -> Any:
        """The pytree for `flat`, whose leading axes, if any, lead in every leaf."""
        return self.rebuild(flat[..., place].reshape((*flat.shape[:-1], *shape)) for _, shape, place in self.blocks)

    def rebuild(self, arrays: Iterable[Any]) -> Any:
        """The pytree with one of `arrays` for each block."""
        numbers, others = iter(arrays), iter(self.others)
        return self.treedef.unflatten([next(others if shape is None else numbers) for shape in self.shapes])

    def select(self, values: Mapping[str, Any], what: str, aliases: Iterable[str] = ()) -> tuple[np.ndarray, Any]:
        """Flat positions and values from a dict whose keys name whole arrays or single elements."""
        places: dict[str, Any] = {
            name: ((), slice(i, i + 1)) for names in (aliases, self.names) for i, name in enumerate(names)
        }
        places |= {path_name(path, self.root): (shape, place) for path, shape, place in self.blocks}
        positions: list[int] = []
        parts = []
        xp = jnp if is_traced(values) else np
        for path, value in jax.tree.flatten_with_path(dict(values), is_leaf=lambda x: not isinstance(x, dict))[0]:
            name = path_name(path_keys(path), self.root)
            if name not in places:
                raise ValueError(f"In `{what}`: {not_found(name, places, 'parameter')}")
            shape, place = places[name]
            value = xp.asarray(value, dtype=float)
            if value.shape not in ((), shape):
                raise ValueError(f"In `{what}`: {name} has shape {shape}, but its value has shape {value.shape}.")
            positions += range(place.start, place.stop)
            parts.append(xp.broadcast_to(value, shape).ravel())
        if len(set(positions)) < len(positions):
            raise ValueError(f"`{what}` gives a value for the same parameter twice.")
        return np.array(positions, int), xp.concatenate([xp.zeros(0), *parts])


@functools.lru_cache(maxsize=512)
def _layout(treedef: Any, shapes: tuple[Any, ...], others: tuple[Any, ...], root: str) -> Layout:
    paths = jax.tree.flatten_with_path(treedef.unflatten(range(treedef.num_leaves)))[0]
    return Layout(treedef, tuple(path_keys(path) for path, _ in paths), shapes, others, root)


def _is_complex(leaf: Any) -> bool:
    return isinstance(leaf, complex) or getattr(getattr(leaf, "dtype", None), "kind", "") == "c"


def ravel(tree: Any, what: str = "init", root: str = "theta") -> tuple[Any, Layout]:
    """`tree` as one float64 vector, with the layout that restores it. Concrete values stay on the host."""
    leaves, treedef = jax.tree.flatten(tree, is_leaf=_is_number_list)
    xp: ModuleType = jnp if is_traced(leaves) else np
    try:
        if any(isinstance(leaf, str) or _is_complex(leaf) for leaf in leaves):
            raise TypeError
        arrays = [xp.asarray(leaf, dtype=float) if _is_numeric(leaf) else None for leaf in leaves]
    except (TypeError, ValueError):
        raise TypeError(f"`{what}` must hold real numbers and arrays of them, but it is {tree!r}.") from None
    others = tuple(leaf for leaf, array in zip(leaves, arrays, strict=True) if array is None)
    layout = _layout(treedef, tuple(None if a is None else a.shape for a in arrays), others, root)
    if not layout.size:
        raise ValueError(f"`{what}` holds no numbers: {tree!r}.")
    return xp.concatenate([a.ravel() for a in arrays if a is not None]), layout
