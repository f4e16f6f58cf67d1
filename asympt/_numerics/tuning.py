"""Compiles an outermost function with the settings and substitutions that make it fast on a CPU."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Primitive
from jax.interpreters import mlir

from . import elementary

# Below this many elements a substitution costs more in compilation than it saves.
_WORTH_SUBSTITUTING = 1024


@functools.cache
def _accepted(name: str, value: Any) -> bool:
    """Whether this jaxlib knows a compiler option; their names change between releases."""
    with jax.core.eval_context(), jax.default_device(jax.devices("cpu")[0]):
        try:
            jax.jit(lambda: None).lower().compile({name: value})
        except jax.errors.JaxRuntimeError:
            return False
    return True


def _cpu_options(threaded: bool, hasty: bool) -> dict[str, Any]:
    wanted: dict[str, Any] = {
        "xla_cpu_prefer_vector_width": 512,
        # The kernel library is faster than XLA at matrix products and slower at everything else.
        "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
        # Without tree reductions, a sum over rows runs in the loop that computes its terms.
        "xla_disable_hlo_passes": "tree_reduction_rewriter" + ("" if threaded else ",cpu-parallel-task-assigner"),
    }
    if hasty:
        wanted |= {"xla_cpu_use_fusion_emitters": False, "xla_backend_optimization_level": 1}
    if not threaded:
        wanted["xla_cpu_multi_thread_eigen"] = False
    return {name: value for name, value in wanted.items() if _accepted(name, value)}


def _stand_in(name: str, implementation: Callable[..., Any]) -> Primitive:
    primitive = Primitive(f"asympt_{name}")
    primitive.def_abstract_eval(lambda *avals, **_: max(avals, key=lambda aval: aval.ndim))
    mlir.register_lowering(primitive, mlir.lower_fun(implementation, multiple_results=False))
    return primitive


_STAND_INS = {
    name: _stand_in(name, implementation)
    for name, implementation in {
        "log": elementary.log,
        "log1p": elementary.log1p,
        "pow": elementary.power,
        "tan": elementary.tan,
        "lgamma": elementary.lgamma,
        "digamma": elementary.digamma,
        "polygamma": elementary.polygamma,
        "sort": elementary.sort,
    }.items()
}


def _substitute_equation(eqn: Any) -> Any:
    name = eqn.primitive.name
    if name not in _STAND_INS:
        return eqn.replace(params={key: _substitute(value) for key, value in eqn.params.items()})
    shape = eqn.outvars[0].aval.shape
    if math.prod(shape) < _WORTH_SUBSTITUTING or any(v.aval.dtype != np.float64 for v in eqn.invars):
        return eqn
    if name == "sort":
        length = shape[eqn.params["dimension"]]
        if len(eqn.invars) > 1 or length < 2 or math.prod(shape) < 4 * length:
            return eqn
        return eqn.replace(primitive=_STAND_INS[name], params={"dimension": eqn.params["dimension"]})
    if any(v.aval.shape not in ((), shape) for v in eqn.invars):
        return eqn
    return eqn.replace(primitive=_STAND_INS[name], params={})


def _substitute(value: Any) -> Any:
    if isinstance(value, Jaxpr):
        return value.replace(eqns=[_substitute_equation(eqn) for eqn in value.eqns])
    if isinstance(value, ClosedJaxpr):
        return value.replace(jaxpr=_substitute(value.jaxpr))
    if type(value) is tuple:
        return tuple(_substitute(item) for item in value)
    return value


def default_device() -> Any:
    chosen = jax.config.jax_default_device
    return jax.local_devices(backend=chosen)[0] if chosen is None or isinstance(chosen, str) else chosen


def for_device(jaxpr: Any, device: Any) -> Any:
    """`jaxpr` with the primitives that are slow on `device` replaced. It can only be compiled."""
    return _substitute(jaxpr) if device.platform == "cpu" else jaxpr


def compile_tuned(
    fn: Callable[..., Any], args: Sequence[Any], device: Any, *, threaded: bool, hasty: bool = False
) -> Any:
    """Compiles `fn` for `device`.

    With `threaded` false it keeps to the calling thread's core. `hasty` is for code that will take longer to
    compile than to run.
    """
    with jax.default_device(device):
        lowered = jax.jit(fn).lower(*args)
        options = _cpu_options(threaded, hasty) if device.platform == "cpu" else {}
        # jaxlib 0.10 computes the arctangent wrongly in 512-bit vectors.
        if options and "atan" in lowered.as_text():
            options.pop("xla_cpu_prefer_vector_width", None)
        return lowered.compile(options)


def bind(eqn: Any, *args: Any) -> list[Any]:
    """Applies the operation of one equation to new arguments."""
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return list(result) if eqn.primitive.multiple_results else [result]
