"""A study as bytes for workers, with the user's code as it is now.

A worker that imported the user's modules itself would miss every setting changed since, and every reload.
"""

import contextlib
import enum
import functools
import importlib
import io
import pkgutil
import sys
import types
import uuid
import warnings
from collections.abc import Callable
from typing import Any

# The standard pickle cannot carry lambdas or closures.
import cloudpickle
import jax.numpy as jnp

from .python_code import is_own, whole_hash

_THIS_PROCESS = uuid.uuid4().hex
_METHODS = types.FunctionType | staticmethod | classmethod | property


def _module(name: str) -> types.ModuleType:
    return types.ModuleType(name)


def _imported(module_name: str, name: str) -> Any:
    try:
        return pkgutil.resolve_name(f"{module_name}:{name}")
    except AttributeError:
        # The class is newer than the worker's copy of its module.
        importlib.reload(sys.modules[module_name])
        return pkgutil.resolve_name(f"{module_name}:{name}")


def _is_own_class(value: Any) -> bool:
    """Whether this is a class of the user's that a worker can import. Others are copied whole in any case."""
    if not isinstance(value, type) or value.__module__ == "__main__" or not is_own(sys.modules.get(value.__module__)):
        return False
    with contextlib.suppress(AttributeError):
        return functools.reduce(getattr, value.__qualname__.split("."), sys.modules[value.__module__]) is value
    return False


def _definitions(owner: type | types.ModuleType) -> dict[str, Any]:
    """The methods and settings of a class or package, without what Python keeps there for itself."""
    if isinstance(owner, types.ModuleType):
        return {name: item for name, item in vars(owner).items() if not name.startswith("__")}

    def is_setting(name: str, item: Any) -> bool:
        reserved = name.startswith(("__", "_abc_")) or (issubclass(owner, enum.Enum) and name.startswith("_"))
        return not reserved and not hasattr(type(item), "__get__") and not isinstance(item, owner)

    def is_method(item: Any) -> bool:
        return isinstance(item, _METHODS | type(jnp.median))

    return {name: item for name, item in vars(owner).items() if is_method(item) or is_setting(name, item)}


def _members(owner: Any) -> dict[str, str]:
    members: Any = owner if isinstance(owner, enum.EnumType) else ()
    return {member.name: whole_hash(member.value) for member in members}


def _bring_up_to_date(owner: Any, state: tuple[str, dict[str, Any], dict[str, str], tuple[type, ...]]) -> None:
    sender, definitions, members, _ = state
    # A worker that is a thread of the caller has the originals.
    if sender == _THIS_PROCESS:
        return
    if members != _members(owner):
        raise ValueError(f"{owner.__name__} has changed since the workers imported it. Restart them.")
    if isinstance(owner, types.ModuleType):
        vars(owner).update(definitions)
        return
    for name in _definitions(owner).keys() - definitions.keys():
        type.__delattr__(owner, name)
    for name, item in definitions.items():
        type.__setattr__(owner, name, item)


def _by_name_with_contents(owner: Any, find: Callable[..., Any], *names: str) -> tuple[Any, ...]:
    # The bases are sent only so that they are brought up to date too.
    state = _THIS_PROCESS, _definitions(owner), _members(owner), getattr(owner, "__bases__", ())
    return find, names, state, None, None, _bring_up_to_date


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # A compiled function such as jnp.median would otherwise be sent by value, with JAX's internals.
        if isinstance(value, type(jnp.median)):
            module, name = (getattr(value, key, "") for key in ("__module__", "__name__"))
            if module.startswith("jax.") and getattr(sys.modules.get(module), name, None) is value:
                return pkgutil.resolve_name, (f"{module}:{name}",)
        return super().reducer_override(value)


class _CopyingPacker(_Packer):
    """Copies the user's functions and modules.

    Packages and classes go by name, so that pytrees stay registered, and then get their present contents.
    """

    def reducer_override(self, value: Any) -> Any:
        if _is_own_class(value):
            return _by_name_with_contents(value, _imported, value.__module__, value.__qualname__)
        if isinstance(value, types.ModuleType) and is_own(value):
            if hasattr(value, "__path__"):
                return _by_name_with_contents(value, importlib.import_module, value.__name__)
            return _module, (value.__name__,), _definitions(value)
        module = sys.modules.get(value.__module__) if isinstance(value, types.FunctionType) else None
        if module is None or not is_own(module) or module.__name__ in cloudpickle.list_registry_pickle_by_value():
            return super().reducer_override(value)
        cloudpickle.register_pickle_by_value(module)
        try:
            return super().reducer_override(value)
        finally:
            cloudpickle.unregister_pickle_by_value(module)


def pack(study: Any, summarise: Callable[[], dict[str, str]]) -> bytes:
    """The study, with the hashes of `summarise` for workers to check if they must import the user's code."""

    def by(packer: type[_Packer], expected: dict[str, str]) -> bytes:
        buffer = io.BytesIO()
        packer(buffer).dump((study, expected))
        return buffer.getvalue()

    try:
        return by(_CopyingPacker, {})
    except Exception as error:
        packed = by(_Packer, summarise())
        warnings.warn(
            f"Your modules cannot be copied to the workers ({error}), which will import them instead. They refuse the "
            "study if they find its program to differ there, as after a new setting or a reload.",
            stacklevel=5,
        )
        return packed
