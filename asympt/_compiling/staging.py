"""`staged`: the `jit` of this package."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from .._jaxprs.digest import STAGED
from . import batching, tuning
from .cache import CACHE, COMPILED
from .rewriting import for_device

P = ParamSpec("P")
T = TypeVar("T")

with jax.core.eval_context():
    _NO_TRACE = get_opaque_trace_state()

# Threads repay their start only on arrays of about this many elements.
_THREADED_FROM = 2**17
# On arrays smaller than this, code takes far longer to compile than to run.
_QUICK_COMPILE_BELOW = 2**13
_REUSING_TRACES = ContextVar("reusing traces", default=False)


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


def split_arrays(tree: Any) -> tuple[Any, list[Any]]:
    """A hashable record of all in `tree` that is not an array, and the arrays."""
    leaves, treedef = jax.tree.flatten(tree)
    statics = tuple(None if _is_array(leaf) else (type(leaf), leaf) for leaf in leaves)
    return (treedef, statics), [leaf for leaf in leaves if _is_array(leaf)]


def join_arrays(structure: Any, arrays: Any) -> Any:
    """The inverse of `split_arrays`."""
    treedef, statics = structure
    remaining = iter(arrays)
    return treedef.unflatten([next(remaining) if static is None else static[1] for static in statics])


def _call(fn: Callable[..., T], structure: Hashable, arrays: list[Any]) -> T:
    args, kwargs = join_arrays(structure, arrays)
    return fn(*args, **kwargs)


@contextlib.contextmanager
def reusing_traces(reuse: bool = True) -> Iterator[None]:
    """Within this, an attempt holds each staged function as one call, which is traced only the first time.

    A caller can then trace a user's code at every call, to see whether it has changed, without tracing the solver.
    """
    token = _REUSING_TRACES.set(reuse)
    try:
        yield
    finally:
        _REUSING_TRACES.reset(token)


def _call_jitted(fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    structure, arrays = split_arrays((args, kwargs))

    def build() -> Callable[..., T]:
        def body(arrays: list[Any]) -> T:
            with reusing_traces(False):
                return _call(fn, structure, arrays)

        body.__name__ = STAGED
        return jax.jit(body)

    return CACHE.fetch((STAGED, fn, structure), build)(arrays)


def _attempt(fn: Callable[..., T], stragglers: Any, args: Any, kwargs: Any) -> tuple[T, jax.Array]:
    return batching.attempt(lambda: fn(*args, **kwargs), stragglers)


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

    An eager call is tuned for the device, and compiles the fallbacks of `batching.escalate` only when the data need
    them. Under a transformation this is an ordinary `jit`. A user's function must come as a `Closure` or a `Trace`: as
    a static argument it would be known by its identity, and a change in what it reads would be missed.
    """

    @functools.wraps(fn)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        if batching.attempting():
            if not _REUSING_TRACES.get():
                return fn(*args, **kwargs)
            result, unfinished = _call_jitted(_attempt, fn, batching.straggler_share(), args, kwargs)
            batching.defer(unfinished)
            return result  # type: ignore[no-any-return]
        if not is_eager():
            return _call_jitted(fn, *args, **kwargs)
        structure, arrays = split_arrays((args, kwargs))
        device = tuning.default_device()
        types = tuple((a.shape, a.dtype, getattr(a, "weak_type", False)) for a in arrays)

        def run_as(version: str, body: Callable[[list[Any]], Any]) -> Any:
            key = version, fn, structure, device, types
            return CACHE.fetch(key, lambda: _compile(body, arrays, device), COMPILED)(arrays)

        result, unfinished = run_as("fast", lambda arrays: batching.attempt(lambda: _call(fn, structure, arrays)))
        return run_as("fallback", functools.partial(_call, fn, structure)) if np.asarray(unfinished) else result

    return run
