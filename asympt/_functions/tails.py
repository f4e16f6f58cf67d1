"""Quantiles and tail areas of the normal and t laws that Wald intervals refer to."""

import statistics
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import special, stats

from .._compiling.staging import is_traced


def check_level(level: float) -> None:
    if isinstance(level, str) or (not is_traced(level) and not 0 < level < 1):
        raise ValueError(f"`level` must lie between 0 and 1, such as 0.95, not {level!r}.")


def _t_tails(t: Array, df: Array) -> Array:
    return special.betainc(df / 2, 0.5, df / (df + t * t))


def two_sided_tail(t: Any, df: Any | None) -> Array:
    """P(|T| > |t|) for Student's T, or for a normal T if `df` is None."""
    return special.erfc(jnp.abs(t) / np.sqrt(2)) if df is None else _t_tails(t, df)


def critical_value(level: Any, df: Any | None) -> Any:
    """The t for which P(|T| ≤ t) is `level`."""
    check_level(level)
    tail = (1 - level) / 2
    normal = -special.ndtri(tail) if is_traced(level) else -statistics.NormalDist().inv_cdf(float(tail))
    if df is None:
        return normal
    if not is_traced((level, df)):
        import scipy.special

        return -scipy.special.stdtrit(np.asarray(df), tail)

    freedom = lax.stop_gradient(jnp.asarray(df, float))

    def refine(_: int, t: Array) -> Array:
        # Newton's method on log-log axes, where the tail is concave and soon straight.
        area = _t_tails(t, freedom)
        return t * jnp.exp(jnp.log(area / (2 * tail)) * area / (2 * t * stats.t.pdf(t, freedom)))

    return lax.fori_loop(0, 8, refine, normal + (normal**3 + normal) / (4 * freedom))
