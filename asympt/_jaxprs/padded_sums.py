"""Runs a function of a group as if it had one more padded cell, where it cannot be traced for one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn

from .calls import called_body
from .indices import type_of
from .interpreter import AnyJaxpr, bind, interpret


class _Value(NamedTuple):
    array: Any
    is_masked: bool = False
    # For a sum, how many terms it has.
    terms: int = 0


def _one_more_term(terms: Array, axes: Sequence[int], mask: Array) -> Any:
    """What another padded cell would add to a sum. Padding is known by being equal throughout, unlike the rest."""
    along = [axis for axis in axes if terms.shape[axis] == mask.shape[-1]]
    if len(along) != 1 or mask.ndim != 1:
        return jnp.zeros((), terms.dtype)
    cells = jnp.moveaxis(terms, along[0], -1)
    like_last = cells == cells[..., -1:]
    is_padding = jnp.all(like_last | jnp.broadcast_to(mask != 0, cells.shape), -1) & ~jnp.all(like_last, -1)
    return jnp.sum(jnp.expand_dims(jnp.where(is_padding, cells[..., -1], 0), along[0]), axes, dtype=terms.dtype)


def with_one_more_cell(jaxpr: Jaxpr, args: Sequence[Any], mask_position: int) -> Array:
    """The result if each sum over the cells that depends on the mask had another padded term, and each mean counted it.

    JAX writes a mean as a sum divided by a fixed number.
    """
    mask = args[mask_position]
    length = mask.shape[-1]

    def run(body: AnyJaxpr, values: Sequence[_Value]) -> list[_Value]:
        return interpret(body, values, rule, lambda value, _: _Value(value))

    def rule(eqn: JaxprEqn, values: list[_Value]) -> list[_Value]:
        name, is_masked = eqn.primitive.name, any(value.is_masked for value in values)
        if is_masked and (body := called_body(eqn)) is not None:
            return run(body, values)
        results = bind(eqn, *(value.array for value in values))
        if is_masked and name == "reduce_sum":
            total = results[0] + _one_more_term(values[0].array, eqn.params["axes"], mask)
            return [_Value(total, True, type_of(eqn.invars[0]).size // max(total.size, 1))]
        if name in ("broadcast_in_dim", "reshape", "convert_element_type"):
            return [values[0]._replace(array=results[0])]
        if name == "div" and values[0].terms == length and np.all(getattr(eqn.invars[1], "val", 0) == length):
            return [_Value(results[0] * (length / (length + 1)), True)]
        return [_Value(result, is_masked) for result in results]

    result: Array = run(jaxpr, [_Value(arg, i == mask_position) for i, arg in enumerate(args)])[0].array
    return result
