"""`staged`: the `jit` of this package."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from . import batching, tuning
from .cache import Cache
from .rewriting import for_device

P = ParamSpec("P")
T = TypeVar("T")

with jax.core.eval_context():
    _NO_TRACE = get_opaque_trace_state()

# Threads repay their start only on arrays of about this many elements.
_THREADED_FROM = 2**17
_QUICK_COMPILE_BELOW = 2**13
_COMPILED: Cache[Callable[..., Any]] = Cache(256)


def is_eager() -> bool:
    """Whether the caller is outside every JAX transformation."""
    return bool(get_opaque_trace_state() == _NO_TRACE)


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def stored(arrays: T) -> T:
    """`arrays`, computed once. XLA would otherwise copy their computation into each loop that reads them."""
    return jax.tree.map(jax.lax.optimization_barrier, arrays)


def laid_out(x: jax.Array) -> jax.Array:
    """`stored`, with its last axis adjacent in memory. After a transpose XLA would otherwise only relabel the axes."""
    return stored(x.ravel()).reshape(x.shape)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | np.generic | jax.Array)


def _call(fn: Callable[..., T], structure: Any, arrays: list[Any]) -> T:
    treedef, statics = structure
    remaining = iter(arrays)
    args, kwargs = treedef.unflatten([next(remaining) if s is None else s[1] for s in statics])
    return fn(*args, **kwargs)


_call_jitted = jax.jit(_call, static_argnums=(0, 1))


def _compile(fn: Callable[..., Any], arrays: list[Any], device: Any) -> Callable[..., Any]:
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(arrays)
    jaxpr = for_device(closed.jaxpr, device)
    treedef: Any = jax.tree.structure(shapes)
    # Passed as arguments, constants are neither copied into the program nor folded at compile time.
    constants = [jax.device_put(c, device) for c in closed.consts]
    threaded = any(np.size(a) >= _THREADED_FROM for a in [*arrays, *constants])
    compiled = tuning.compile_tuned(
        lambda constants, arrays: jax.core.eval_jaxpr(jaxpr, constants, *arrays),
        (constants, arrays),
        device,
        threaded=threaded,
        quick_compile=max(np.size(a) for a in [0, *arrays, *constants]) < _QUICK_COMPILE_BELOW,
    )
    return lambda arrays: treedef.unflatten(compiled(constants, arrays))


def staged(fn: Callable[P, T]) -> Callable[P, T]:
    """Compiles `fn`, with its array arguments traced and all others static, hence hashable.

    An eager call is tuned for the device, and compiles the long programs of `batching.escalate` only when
    the data need them. Under a transformation this is an ordinary `jit`.
    """

    @functools.wraps(fn)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        if batching.attempting():
            return fn(*args, **kwargs)
        leaves, treedef = jax.tree.flatten((args, kwargs))
        arrays = [leaf for leaf in leaves if _is_array(leaf)]
        structure = treedef, tuple(None if _is_array(leaf) else (type(leaf), leaf) for leaf in leaves)
        if not is_eager():
            return _call_jitted(fn, structure, arrays)
        device = tuning.default_device()
        key: Any = fn, structure, device, tuple((a.shape, a.dtype, getattr(a, "weak_type", False)) for a in arrays)

        def run_as(version: str, body: Callable[[list[Any]], Any]) -> Any:
            compiled = _COMPILED.get((version, key))
            return (compiled or _COMPILED.put((version, key), _compile(body, arrays, device)))(arrays)

        result, unfinished = run_as("short", lambda arrays: batching.attempt(lambda: _call(fn, structure, arrays)))
        return run_as("long", functools.partial(_call, fn, structure)) if np.asarray(unfinished) else result

    return run
