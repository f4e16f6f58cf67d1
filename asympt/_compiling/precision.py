"""Keeps all arithmetic in float64."""

import jax
import jax.numpy as jnp
import numpy as np

from .._jaxprs.interpreter import AnyJaxpr, equations

EPS = float(np.finfo(np.float64).eps)

# These move or widen numbers and round nothing.
_EXACT = frozenset(
    {"broadcast_in_dim", "concatenate", "dynamic_slice", "gather", "reshape", "select_n", "slice"}
    | {"squeeze", "stack", "unstack", "split", "transpose", "jit", "neg", "copy", "device_put"}
)


def enable_float64() -> None:
    if not jax.config.read("jax_enable_x64"):
        jax.config.update("jax_enable_x64", True)
        # Functions traced before the switch would otherwise keep their float32 constants.
        jax.clear_caches()


def require_float64() -> None:
    if jax.dtypes.canonicalize_dtype(np.float64) != np.float64:
        raise RuntimeError(
            "asympt needs float64, which has been turned off since it was imported. "
            "Turn it back on with jax.config.update('jax_enable_x64', True)."
        )


def refuse_low_precision(jaxpr: AnyJaxpr, what: str) -> None:
    """Raises if any step of `jaxpr` rounds to fewer than 64 bits."""
    for eqn in equations(jaxpr):
        name = eqn.primitive.name
        if name in _EXACT or (
            name == "convert_element_type" and getattr(eqn.invars[0].aval, "dtype", None) == np.bool_
        ):
            continue
        for var in eqn.outvars:
            dtype = getattr(var.aval, "dtype", np.bool_)
            if jnp.issubdtype(dtype, jnp.inexact) and dtype not in (np.float64, np.complex128):
                raise TypeError(
                    f"The {what} computes `{name}` in {dtype}, which keeps about 7 digits. Remove any cast "
                    "to float32, and apply .astype(float) to float32, int32 and boolean values before "
                    "doing arithmetic on them."
                )
