"""Reduces whatever an estimator returns to the numbers that a study keeps."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._numerics.layout import ravel
from .._solving.status import Status, estimate_is_valid, first_status


class Shape(NamedTuple):
    """What an estimator's row of numbers holds: its status, then a value for each name in each field."""

    names: tuple[str, ...]
    fields: tuple[str, ...]

    @property
    def width(self) -> int:
        return 1 + len(self.names) * len(self.fields)

    def field(self, rows: np.ndarray, name: str) -> np.ndarray:
        """(reps, d) from (reps, width); NaN if the estimator has no such field."""
        size = len(self.names)
        if name not in self.fields:
            return np.broadcast_to(np.nan, (len(rows), size))
        first = 1 + self.fields.index(name) * size
        return rows[:, first : first + size]


def _reported_status(result: Any) -> Array:
    code = jnp.asarray(getattr(result, "code", Status.OK.value), jnp.int32)
    return first_status((~estimate_is_valid(code), code), (~jnp.all(result.ok), Status.FAILED), (True, code))


def reduce_result(result: Any, level: float) -> tuple[Array, Shape]:
    status: Any = jnp.int32(Status.OK)
    if hasattr(result, "pvalue"):
        estimate, layout = ravel(result.statistic, "the test's statistic", root="statistic")
        fields = {"estimate": estimate, "pvalue": jnp.ravel(result.pvalue)}
        status = _reported_status(result) if hasattr(result, "ok") else status
        status = first_status((~estimate_is_valid(status), status), (jnp.any(jnp.isnan(result.pvalue)), Status.FAILED))
    elif all(hasattr(type(result), name) or hasattr(result, name) for name in ("params", "se", "ok", "confint")):
        estimate, layout = ravel(result.params, "the estimator's params")
        lower, upper = jnp.reshape(result.confint(level), (-1, 2)).T
        fields = {"estimate": estimate, "se": ravel(result.se, "the estimator's se")[0], "lower": lower, "upper": upper}
        status = _reported_status(result)
        unusable = (status == Status.OK.value) & ~jnp.all(jnp.isfinite(fields["se"]))
        status = first_status((unusable, Status.BAD_VARIANCE), (True, status))
    else:
        estimate, layout = ravel(result, "the estimator's result")
        fields = {"estimate": estimate}
    status = first_status((estimate_is_valid(status) & ~jnp.all(jnp.isfinite(estimate)), Status.FAILED), (True, status))
    values = jnp.where(estimate_is_valid(status), jnp.concatenate(list(fields.values())), np.nan)
    return jnp.concatenate([status[None].astype(float), values]), Shape(layout.names, tuple(fields))
