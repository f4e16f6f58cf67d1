"""Cache keys for users' functions that change when anything the function reads changes.

`jax.jit` keys on a function's identity, so it keeps using the old value of a global that has been
reassigned, and it compiles every new lambda afresh. A fingerprint has neither fault.
"""

import functools
import hashlib
import sys
import sysconfig
import threading
import types
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import jax
import numpy as np

T = TypeVar("T")

_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_PACKAGE = __name__.partition(".")[0]


class ByIdentity(Generic[T]):
    """Hashes any object by identity, and keeps it alive so that the identity is not reused."""

    __slots__ = ("value",)

    def __init__(self, value: T) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByIdentity) and other.value is self.value


class _HoldsTracer(Exception):
    pass


@functools.cache
def _is_library(module_name: str | None) -> bool:
    # A worker's or a profiler's own `__main__` is installed, but the functions that name it are the user's.
    if module_name == "__main__":
        return False
    if module_name in sys.builtin_module_names or (module_name or "").partition(".")[0] == _PACKAGE:
        return True
    path = getattr(sys.modules.get(module_name or ""), "__file__", None)
    return path is not None and path.startswith(_LIBRARY_FOLDERS)


@functools.lru_cache(maxsize=4096)
def _names_read(code: types.CodeType) -> tuple[str, ...]:
    inner = (_names_read(c) for c in code.co_consts if isinstance(c, types.CodeType))
    return tuple(sorted(set(code.co_names).union(*inner)))


def _cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _function_parts(fn: types.FunctionType) -> list[Any]:
    parts = [[_cell_contents(c) for c in fn.__closure__ or ()], fn.__defaults__, fn.__kwdefaults__]
    if not _is_library(fn.__globals__.get("__name__")):
        names = _names_read(fn.__code__)
        read = [fn.__globals__[name] for name in names if name in fn.__globals__]
        # `settings.k`, where `settings` is one of the user's own modules.
        modules = [vars(m) for m in read if isinstance(m, types.ModuleType) and not _is_library(m.__name__)]
        parts += [read, [module[name] for module in modules for name in names if name in module]]
    return parts


def _walk(value: Any, seen: dict[int, tuple[int, Any]]) -> Hashable:
    kind: Any = type(value)
    if value is None or kind in (str, int, bool, bytes):
        return kind, value
    if isinstance(value, float | complex | np.generic):
        return kind, repr(value)
    if isinstance(value, jax.core.Tracer):
        raise _HoldsTracer
    if id(value) in seen:
        return "seen", seen[id(value)][0]
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        digest = hashlib.sha1(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data).digest()
        return value.shape, value.dtype.str, digest
    seen[id(value)] = len(seen), value
    if isinstance(value, list | tuple):
        return kind, *(_walk(item, seen) for item in value)
    if isinstance(value, dict):
        return kind, *((key, _walk(item, seen)) for key, item in value.items())
    if kind is types.FunctionType:
        return value.__code__, _walk(_function_parts(value), seen)
    if kind is types.MethodType:
        return _walk((value.__func__, value.__self__), seen)
    if isinstance(value, functools.partial):
        return _walk((value.func, value.args, value.keywords), seen)
    if isinstance(value, type) and not _is_library(value.__module__):
        own = [v for base in value.__mro__ if not _is_library(base.__module__) for v in vars(base).items()]
        return ByIdentity(value), _walk([v for k, v in own if k[:1] != "_" or callable(v)], seen)
    if isinstance(value, type | types.ModuleType | jax.Array):
        return ByIdentity(value)
    if kind.__module__.partition(".")[0] in ("pandas", "polars") and hasattr(value, "to_numpy"):
        columns = [value[name] for name in value.columns] if hasattr(value, "columns") else [value]
        return ByIdentity(value), _walk([column.to_numpy() for column in columns], seen)
    is_record = kind is types.SimpleNamespace or hasattr(kind, "__dataclass_fields__")
    if (is_record or not _is_library(kind.__module__)) and hasattr(value, "__dict__"):
        return _walk(kind, seen), _walk(vars(value), seen)
    return ByIdentity(value)


def fingerprint(value: Any) -> Hashable | None:
    """A hashable summary of `value` and all that it refers to, or None if that includes a tracer."""
    try:
        return _walk(value, {})
    except (_HoldsTracer, RecursionError):
        return None


class Cache(Generic[T]):
    """A small thread-safe store that forgets what was least recently used."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._items: OrderedDict[Hashable, T] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            item = self._items.get(key)
            if item is not None:
                self._items.move_to_end(key)
            return item

    def put(self, key: Hashable, item: T) -> T:
        with self._lock:
            self._items[key] = item
            if len(self._items) > self._size:
                self._items.popitem(last=False)
        return item

    def fetch(self, source: Any, key: Hashable, build: Callable[[], T], keep: Callable[[T], bool]) -> T:
        """What `build` makes from the user's object `source`, reused while `source` is unchanged."""
        before = fingerprint(source)
        if before is None:
            return build()
        item = self.get((before, key))
        if item is None:
            item = build()
            if keep(item):
                # Tracing may itself change what the function refers to, such as a counter.
                for state in {before, fingerprint(source)} - {None}:
                    self.put((state, key), item)
        return item
