"""Marks values that have no derivative, where JAX would silently give a wrong one."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array


def refusing_derivatives(message: str) -> Callable[[Array], Array]:
    """The identity function, whose derivative raises a TypeError with `message`."""

    @jax.custom_jvp
    def identity(x: Array) -> Array:
        return x

    @identity.defjvp
    def _refuse(primals: Any, tangents: Any) -> Any:
        raise TypeError(message)

    return identity
