"""The sign, t and signed-rank tests of a sample's centre, as statistics that can be batched."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import betainc
from jax.typing import ArrayLike

from .._compiling.precision import EPS, require_float64
from .._compiling.staging import is_traced, staged
from .._inputs.arguments import number_between
from .._inputs.data import make_column
from .._solving.status import Status, first_status
from .references import sided_tail
from .result import Fault, Test, announced, check_alternative, make_test

# The longest sample for which the signed-rank law is enumerated.
_EXACT_UP_TO = 50


def _differences(y: Any, centre: Any, alternative: str) -> Any:
    require_float64()
    check_alternative(alternative)
    column = make_column(y, "y")
    if len(column.shape) != 1 or not column.shape[0]:
        raise ValueError(
            f"`y` must be a vector of one or more numbers, not shape {column.shape}. Use vmap for a batch."
        )
    if np.ndim(centre):
        raise ValueError(f"`centre` must be one number, not {centre!r}. For pairs, test their differences.")
    return column.read() - (centre if is_traced(centre) else number_between(centre, "centre", -np.inf, np.inf))


def _reason(x: Array, varies: Array) -> Array:
    return first_status((~jnp.all(jnp.isfinite(x)), Status.INVALID_DATA), (~varies, Fault.NO_VARIATION))


def _from_tails(greater: Array, less: Array, alternative: str) -> Array:
    return {"greater": greater, "less": less}.get(alternative, jnp.minimum(2 * jnp.minimum(greater, less), 1.0))


@staged
def _t(x: Array, alternative: str) -> Test:
    mean, sd, df = jnp.mean(x), jnp.std(x, ddof=1), jnp.asarray(len(x) - 1.0)
    statistic, reason = mean / sd * np.sqrt(len(x)), _reason(x, sd > 8 * EPS * jnp.abs(mean))
    return make_test("t test", statistic, df, sided_tail(statistic, df, alternative), reason, alternative)


@staged
def _sign(x: Array, alternative: str) -> Test:
    above, below = jnp.sum(x > 0).astype(float), jnp.sum(x < 0).astype(float)
    counts = jnp.stack([above, below])
    tails = jnp.where(counts == 0, 1.0, betainc(jnp.maximum(counts, 1.0), counts[::-1] + 1, 0.5))
    pvalue = _from_tails(tails[0], tails[1], alternative)
    return make_test("Sign test", above, np.nan, pvalue, _reason(x, above + below > 0), alternative)


@staged
def _signed_rank(x: Array, alternative: str) -> Test:
    sizes, n = jnp.abs(x), len(x)
    ordered = jnp.sort(sizes)
    # Twice each mean rank among the values that are not zero, which is a whole number.
    doubled = jnp.searchsorted(ordered, sizes) + jnp.searchsorted(ordered, sizes, "right") + 1 - 2 * jnp.sum(x == 0)
    doubled = jnp.where(x == 0, 0, doubled).astype(int)
    total = jnp.sum(jnp.where(x > 0, doubled, 0))
    if n <= _EXACT_UP_TO:
        values = np.arange(n * (n + 1) + 1)

        def add(law: Array, rank: Array) -> tuple[Array, None]:
            return (law + lax.dynamic_slice(jnp.pad(law, (2 * n, 0)), [2 * n - rank], [len(law)])) / 2, None

        law = lax.scan(add, jnp.asarray(values == 0, float), doubled)[0]
        greater, less = (jnp.sum(jnp.where(tail, law, 0.0)) for tail in (values >= total, values <= total))
        pvalue = _from_tails(greater, less, alternative)
    else:
        z = (2 * total - jnp.sum(doubled)) / jnp.sqrt(jnp.sum(doubled.astype(float) ** 2))
        pvalue = sided_tail(z, None, alternative)
    return make_test("Signed-rank test", total / 2, np.nan, pvalue, _reason(x, jnp.any(x != 0)), alternative)


def t_test(y: ArrayLike, centre: ArrayLike = 0.0, *, alternative: str = "two-sided") -> Test:
    """Student's (1908) test that the mean is `centre`: √n·(ȳ − centre)/s, referred to t(n − 1).

    Args:
        y: The values.
        centre: Their mean under the null.
        alternative: `"two-sided"`, `"greater"` or `"less"`.

    Returns:
        The statistic and its p-value.

    Examples:
        >>> import asympt as ap
        >>> round(float(ap.t_test([1.0, 2.0, 3.0]).statistic) ** 2, 6)
        12.0
    """
    return announced(_t(_differences(y, centre, alternative), alternative))


def sign_test(y: ArrayLike, centre: ArrayLike = 0.0, *, alternative: str = "two-sided") -> Test:
    """The exact test that the median is `centre`: the number of values above it, referred to Binomial(m, ½).

    Values equal to `centre` are left out, and m counts the others. Dixon and Mood (1946).

    Args:
        y: The values.
        centre: Their median under the null.
        alternative: `"two-sided"`, `"greater"` or `"less"`.

    Returns:
        The statistic and its p-value.

    Examples:
        >>> import asympt as ap
        >>> round(float(ap.sign_test([1.0, 2.0, 3.0]).pvalue), 6)
        0.25
    """
    return announced(_sign(_differences(y, centre, alternative), alternative))


def signed_rank_test(y: ArrayLike, centre: ArrayLike = 0.0, *, alternative: str = "two-sided") -> Test:
    """Wilcoxon's (1945) test of symmetry about `centre`: the sum of the ranks of |y − centre| where y > centre.

    Ties share their mean rank, and values equal to `centre` are left out. The p-value is exact, given the ties,
    for up to 50 values, and beyond that from the normal approximation without a continuity correction.

    Args:
        y: The values.
        centre: Their centre of symmetry under the null.
        alternative: `"two-sided"`, `"greater"` or `"less"`.

    Returns:
        The statistic and its p-value.

    Examples:
        >>> import asympt as ap
        >>> round(float(ap.signed_rank_test([-1.0, 2.0, 3.0]).pvalue), 6)
        0.5
    """
    return announced(_signed_rank(_differences(y, centre, alternative), alternative))
