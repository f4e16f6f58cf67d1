"""Hashes of plain Python code and of what it reads, which are the same in every process.

Code that JAX cannot trace has no exact digest. These hashes can show that it has changed, but not that it has not: they
do not see into files or installed libraries. So they may refuse a checkpoint, but never key a cache.
"""

import argparse
import dataclasses
import enum
import functools
import hashlib
import sys
import sysconfig
import types
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import jax
import numpy as np

from .._jaxprs.digest import array_digest

# A dict or object with more parts than this gets one hash, so that a checkpoint's header stays small.
_MOST_PARTS = 64
# Far deeper than settings are nested, and well within Python's own limit.
_DEEPEST = 24
_PLAIN = str | bytes | int | float | complex | range | PurePath | enum.Enum | np.generic | None


def is_own(module: types.ModuleType | None) -> bool:
    """Whether this is a source file of the user's, rather than one that is installed."""
    return _is_own_file(getattr(module, "__file__", None) or "")


@functools.cache
def _is_own_file(name: str) -> bool:
    path, folders = Path(name), (Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1])
    installed = {"site-packages", "dist-packages"} & set(path.parts) or any(map(path.is_relative_to, folders))
    return path.suffix == ".py" and not installed


def _is_installed(name: str | None) -> bool:
    """A notebook has no file, and the module of code that was run from text may not exist."""
    return name != "__main__" and name in sys.modules and not is_own(sys.modules[name])


def _code_text(code: Any) -> str:
    """The instructions, without the file and lines that they came from."""
    if isinstance(code, types.CodeType):
        return f"{code.co_code.hex()}{code.co_names}{code.co_freevars}{[_code_text(c) for c in code.co_consts]}"
    return str(sorted(map(repr, code))) if isinstance(code, frozenset) else repr(code)


def _names_read(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_read(c) for c in code.co_consts if isinstance(c, types.CodeType)))


def _function_parts(function: types.FunctionType) -> dict[str, Any]:
    code = function.__code__
    parts: dict[str, Any] = {"defaults": (function.__defaults__, function.__kwdefaults__)}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            parts[name] = cell.cell_contents
        except ValueError:
            continue
    names = sorted(_names_read(code))
    parts |= {name: function.__globals__[name] for name in names if name in function.__globals__}
    # `settings.k` or `package.settings.k`, where these are the user's own modules.
    modules = [(path, value) for path, value in parts.items() if isinstance(value, types.ModuleType)]
    for path, module in modules:
        if is_own(module) and path.count(".") < 3:
            found = {f"{path}.{name}": vars(module)[name] for name in names if name in vars(module)}
            modules += [(inner, value) for inner, value in found.items() if isinstance(value, types.ModuleType)]
            parts |= found
    return parts


def _attributes(value: Any) -> dict[str, Any]:
    slots = [
        name
        for base in type(value).__mro__
        for name, slot in vars(base).items()
        if type(slot) is types.MemberDescriptorType
    ]
    return {name: getattr(value, name, None) for name in slots if name[:2] != "__"} | getattr(value, "__dict__", {})


def _opened(value: Any) -> tuple[str, Mapping[str, Any]]:
    """Text for the value itself, and the values that it refers to."""
    kind = type(value)
    if isinstance(value, _PLAIN):
        return repr(value), {}
    if isinstance(value, np.ndarray | jax.Array):
        return ("array", {"cells": value.tolist()}) if value.dtype == object else (array_digest(value), {})
    if isinstance(value, set | frozenset):
        return str(sorted(map(whole_hash, value))), {}
    if isinstance(value, list | tuple) and {float, int, str}.issuperset(map(type, value)):
        return repr(list(value)), {}
    if isinstance(value, list | tuple):
        return f"{len(value)} items", {str(i): item for i, item in enumerate(value)}
    if isinstance(value, dict):
        parts = {key if isinstance(key, str) else whole_hash(key): item for key, item in value.items()}
        return str(sorted(parts)), parts
    if isinstance(value, types.FunctionType) and not _is_installed(value.__globals__.get("__name__")):
        return _code_text(value.__code__), _function_parts(value)
    if isinstance(value, types.MethodType):
        return "method", {"function": value.__func__, "self": value.__self__}
    if isinstance(value, functools.partial):
        return "partial", {"function": value.func, "arguments": value.args, "keywords": value.keywords}
    if isinstance(value, property):
        return "property", {"function": value.fget}
    if isinstance(value, type) and not _is_installed(value.__module__):
        bases = [base for base in reversed(value.__mro__) if not _is_installed(base.__module__)]
        return "class", {
            k: v for base in bases for k, v in vars(base).items() if k[:2] != "__" or k in ("__call__", "__init__")
        }
    if kind.__module__.partition(".")[0] in ("pandas", "polars") and hasattr(value, "to_numpy"):
        columns = {str(name): value[name] for name in value.columns} if hasattr(value, "columns") else {"cells": value}
        return str(list(columns)), {name: column.to_numpy() for name, column in columns.items()}
    if isinstance(value, type | types.ModuleType):
        return value.__name__, {}
    is_record = isinstance(value, types.SimpleNamespace | argparse.Namespace) or dataclasses.is_dataclass(value)
    if is_record or hasattr(kind, "get_params") or not _is_installed(kind.__module__):
        return kind.__name__, {"class": kind} | _attributes(value)
    if hasattr(value, "__wrapped__"):
        return kind.__name__, {"function": value.__wrapped__}
    return str(getattr(value, "__name__", kind.__name__)), {}


def _hashes(value: Any, path: str, seen: dict[int, Any], depth: int) -> dict[str, str]:
    try:
        text, parts = ("met before", {}) if id(value) in seen or depth > _DEEPEST else _opened(value)
    except Exception:
        # Reading an object runs its code, which may do anything. Such an object is known by its class alone.
        text, parts = type(value).__name__, {}
    # Equal tuples may or may not be one object, and cannot contain themselves.
    if parts and not isinstance(value, tuple):
        seen[id(value)] = value
    found: dict[str, str] = {}
    for name in sorted(parts):
        found |= _hashes(parts[name], f"{path}.{name}", seen, depth + 1)
    if isinstance(value, list | tuple) or len(parts) > _MOST_PARTS:
        text, found = text + str(list(found.values())), {}
    return {path: hashlib.sha256(text.encode()).hexdigest()[:16]} | found


def code_hashes(value: Any, name: str) -> dict[str, str]:
    """A hash for `value`, under `name`, and one for each thing that it refers to, under a longer path."""
    return _hashes(value, name, {}, 0)


def whole_hash(value: Any) -> str:
    return hashlib.sha256(str(code_hashes(value, "")).encode()).hexdigest()[:16]


def code_only(value: Any) -> str:
    """Text for a function's instructions or an object's kind, which does not change as it is used."""
    return (
        _code_text(value.__code__)
        if isinstance(value, types.FunctionType)
        else str(getattr(value, "__name__", type(value).__name__))
    )
