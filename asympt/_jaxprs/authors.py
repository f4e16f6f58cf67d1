"""Who wrote a part of a trace: the user, or a library whose ways are known."""

import os
import weakref

import jax
from jax.extend.core import JaxprEqn, jaxprs_in_params

from .digest import is_staged
from .interpreter import AnyJaxpr, opened
from .rules import EQUINOX, RULE_PARAMS, RULE_STEPS, has_fixed_rule, is_wrapped_rule, rule_source

_JAX = os.path.join(os.path.dirname(jax.__file__), "")
# The rest of JAX, such as `odeint`, takes functions that may leave no equation of their own.
_JAX_CORE = os.path.join(_JAX, "_src", "")
_PACKAGE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
# These write derivative rules, and stop gradients, only in ways that leave the derivative that of the value.
_CAREFUL_LIBRARIES = ("diffrax", "distreqx", "equinox", "lineax", "numpyro", "optax", "optimistix")

# Python's own wrappers, which stand between the frames of any library.
_WRAPPERS = ("contextlib.py", "functools.py")


def _files(eqn: JaxprEqn) -> list[str]:
    """The files whose code made the equation, innermost first, as far as the start of its own trace."""
    files = []
    for frame in [] if eqn.source_info.traceback is None else eqn.source_info.traceback.frames:
        if "trace_to_jaxpr" in frame.function_name:
            break
        if not frame.file_name.endswith(_WRAPPERS):
            files.append(frame.file_name)
    return files


def _is_foreign(file: str) -> bool:
    return not file.startswith((_JAX, _PACKAGE))


def _is_users(file: str) -> bool:
    return _is_foreign(file) and not any(f"-packages{os.sep}{name}{os.sep}" in file for name in _CAREFUL_LIBRARIES)


# The bodies of JAX's own functions come up in every trace.
_FOREIGN: weakref.WeakKeyDictionary[AnyJaxpr, bool] = weakref.WeakKeyDictionary()


def _is_foreign_body(body: AnyJaxpr) -> bool:
    if body not in _FOREIGN:
        _, found, place = str(body.debug_info.func_src_info).partition(" at ")
        _FOREIGN[body] = (
            (bool(found) and not place.startswith((_JAX_CORE, _PACKAGE)))
            or any(_is_foreign(file) for eqn in body.eqns for file in _files(eqn))
            or has_foreign_body(body)
        )
    return _FOREIGN[body]


def has_foreign_body(jaxpr: AnyJaxpr) -> bool:
    """Whether code from outside JAX and this package ran in a call, a loop or a branch, whose traces JAX keeps."""
    return any(
        has_foreign_body(body) if eqn.primitive.name in RULE_PARAMS else _is_foreign_body(body)
        for eqn in opened(jaxpr).eqns
        if eqn.params and not is_staged(eqn)
        for body in jaxprs_in_params(eqn.params)
    )


def has_users_rule(eqn: JaxprEqn) -> bool:
    """Whether the equation is a call with a derivative rule that the user wrote."""
    if eqn.primitive.name not in RULE_STEPS or has_fixed_rule(eqn):
        return False
    if is_wrapped_rule(eqn):
        return _is_users(next((file for file in _files(eqn) if not file.startswith((_JAX, EQUINOX))), _JAX))
    return _is_users(rule_source(eqn).partition(" at ")[2])


def stops_gradient_on_purpose(jaxpr: AnyJaxpr) -> bool:
    """Whether the user has asked, with `stop_gradient`, for a derivative that is not that of the value."""
    for eqn in opened(jaxpr).eqns:
        if eqn.primitive.name == "stop_gradient":
            if _is_users(next((file for file in _files(eqn) if not file.startswith(_JAX)), _JAX)):
                return True
        elif not has_users_rule(eqn) and any(map(stops_gradient_on_purpose, jaxprs_in_params(eqn.params))):
            return True
    return False
