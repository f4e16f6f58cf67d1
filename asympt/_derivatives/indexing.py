"""Finds reads past the end of an array, for which JAX silently takes the nearest element."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal

from .._jaxprs.interpreter import bind


def _is_unchecked(eqn: Any) -> bool:
    """A gather in another mode does what the user asked for."""
    name = eqn.primitive.name
    gathers = name == "gather" and eqn.params["mode"] == lax.GatherScatterMode.PROMISE_IN_BOUNDS
    return (gathers or name == "dynamic_slice") and eqn.outvars[0].aval.dtype == np.float64


def _encloses(eqn: Any) -> bool:
    return eqn.primitive.name == "jit" and has_indexing(eqn.params["jaxpr"].jaxpr)


@functools.lru_cache(maxsize=256)
def has_indexing(jaxpr: Any) -> bool:
    return any(_is_unchecked(eqn) or _encloses(eqn) for eqn in jaxpr.eqns)


def _strays(eqn: Any, array: Any, *indices: Any) -> Array:
    """Which elements of the result come from outside `array`."""
    if eqn.primitive.name == "gather":
        filling = eqn.replace(params=eqn.params | {"mode": lax.GatherScatterMode.FILL_OR_DROP, "fill_value": 1.0})
        return jnp.asarray(bind(filling, jnp.zeros(array.shape), *indices)[0] > 0)
    starts = jnp.array(indices, int)
    return jnp.any((starts < 0) | (starts > np.subtract(array.shape, eqn.params["slice_sizes"])))


def with_strays_shifted(jaxpr: Any, args: Sequence[Any], shift: Array | float) -> tuple[list[Any], Array]:
    """The results if `shift` is added to all that is read past an end, and the size of an array so read, or 0."""
    known, size = dict(zip([*jaxpr.constvars, *jaxpr.invars], args, strict=True)), jnp.array(0)

    def read(var: Any) -> Any:
        return var.val if isinstance(var, Literal) else known[var]

    for eqn in jaxpr.eqns:
        values = [read(var) for var in eqn.invars]
        if _encloses(eqn):
            called = eqn.params["jaxpr"]
            results, inner = with_strays_shifted(called.jaxpr, [*called.consts, *values], shift)
            size = jnp.maximum(size, inner)
        else:
            results = bind(eqn, *values)
        if _is_unchecked(eqn):
            strays = _strays(eqn, *values)
            results = [results[0] + shift * strays]
            size = jnp.maximum(size, jnp.any(strays) * values[0].size)
        known |= zip(eqn.outvars, results, strict=True)
    return [read(var) for var in jaxpr.outvars], size
