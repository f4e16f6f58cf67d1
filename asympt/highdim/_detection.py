"""Minimax testing: the risk of a test, and the detection of sparse and of smooth signals."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy import special
from numpy.typing import ArrayLike

from .._compiling.staging import staged
from .._functions.tails import two_sided_tail
from .._inputs.aliases import Params, Tree
from .._inputs.arguments import number_between, parameter_grid, whole_number
from .._inputs.data import make_column
from .._inputs.layout import not_found
from .._montecarlo.means import simulated_means


class Detection(NamedTuple):
    """A test of the null that every mean is 0.

    Attributes:
        statistic: The test statistic, whose large values reject.
        pvalue: Its p-value.
    """

    statistic: Array
    pvalue: Array


class ErrorRates(NamedTuple):
    """A test's simulated error rates. Each `…_mcse` is a Monte Carlo error.

    Attributes:
        risk: `type_one` plus the largest of `type_two`.
        type_one: The probability of rejecting under the null.
        type_two: The probability of accepting under each alternative.
        worst: The index of the alternative at which that is largest.
        failed: The largest share of replicates without a decision. They count as errors.
    """

    risk: float
    risk_mcse: float
    type_one: float
    type_one_mcse: float
    type_two: np.ndarray
    type_two_mcse: np.ndarray
    worst: int
    failed: float


def risk_of_test(
    test: Callable[[Any], Any],
    generate: Callable[[Array, Any], Any],
    null: Params,
    alternatives: Tree,
    *,
    alpha: float = 0.05,
    reps: int = 2_000,
    seed: int = 0,
) -> ErrorRates:
    """P(reject) under `null` plus the largest P(accept) over `alternatives`, by simulation.

    Ingster and Suslina (2003), *Nonparametric Goodness-of-Fit Testing Under Gaussian Models*.

    Args:
        test: `test(data)` returns whether to reject, the probability of doing so, or a result with a `pvalue`.
        generate: `generate(key, theta)` draws a data set.
        null: The parameters under the null.
        alternatives: A list of parameters, each shaped like `null`.
        alpha: The level at which a `pvalue` rejects.
        reps: The number of data sets for each of the parameters.
        seed: The seed of the simulation.

    Returns:
        A result with `risk`, `type_one` and `type_two`, each with its `…_mcse`.

    Examples:
        >>> import jax, asympt as ap
        >>> generate = lambda key, mu: mu + jax.random.normal(key)
        >>> round(ap.highdim.risk_of_test(lambda y: y > 1, generate, 0.0, [2.0, 3.0]).risk, 1)  # 2Φ(−1)
        0.3
    """
    alpha = number_between(alpha, "alpha", 0, 1)
    points, layout = parameter_grid(alternatives, "alternatives")
    origin, null_layout = parameter_grid([null], "null")
    if null_layout != layout:
        raise ValueError("`null` must have the same names and shapes as each of the `alternatives`.")

    def draw(key: Array, _: Array, theta: Array) -> Array:
        result = test(generate(key, layout.unravel(theta)))
        value = jnp.ravel(jnp.asarray(getattr(result, "pvalue", result), float))
        if value.shape != (1,):
            raise ValueError(f"`test` must return one decision or p-value, but it returns {value.size}.")
        rejects = value <= alpha if hasattr(result, "pvalue") else value
        decided = ~jnp.isnan(value) & getattr(result, "ok", True)
        parts = [jnp.where(decided, rejects, 1.0), jnp.where(decided, 1.0 - rejects, 1.0), ~decided]
        return jnp.concatenate([*parts, (value < 0) | (value > 1)]).astype(float)

    # The null has a stream of its own, so that the errors of the two rates add in squares.
    size, size_error = simulated_means(draw, origin, reps, 2 * whole_number(seed, "seed", 0))
    misses, errors = simulated_means(draw, points, reps, 2 * seed + 1)
    if size[0, 3] or misses[:, 3].any():
        raise ValueError("`test` returned a number outside [0, 1]. It must give a decision, not a statistic.")
    worst = int(misses[:, 1].argmax())
    one, one_error, failed = float(size[0, 0]), float(size_error[0, 0]), float(max(size[0, 2], *misses[:, 2]))
    risk = one + float(misses[worst, 1]), math.hypot(one_error, errors[worst, 1])
    return ErrorRates(*risk, one, one_error, misses[:, 1], errors[:, 1], worst, failed)


def sparse_means(n: int, beta: float, r: float) -> np.ndarray:
    """n means, of which the first n^(1 − `beta`), rounded, are √(2·`r`·log n) and the rest are 0.

    Args:
        n: The number of means.
        beta: The sparsity β, from 0 to 1.
        r: The strength of those that are not 0.

    Returns:
        A vector of length n.

    Examples:
        >>> import asympt as ap
        >>> ap.highdim.sparse_means(4, 0.5, 0.5).round(3).tolist()
        [1.177, 1.177, 0.0, 0.0]
    """
    n, beta = whole_number(n, "n", 2), number_between(beta, "beta", 0, 1, closed=True)
    height = math.sqrt(2 * number_between(r, "r", 0, math.inf, closed=True) * math.log(n))
    return np.where(np.arange(n) < round(n ** (1 - beta)), height, 0.0)


def detection_boundary(beta: float, test: str = "optimal") -> float:
    """The r above which a test's risk against `sparse_means(n, beta, r)` tends to 0, and below which to 1.

    The `"optimal"` boundary, which `"higher_criticism"` attains, is 0 up to β = ½, β − ½ up to ¾ and then
    (1 − √(1 − β))². That of `"max"` is the last throughout; that of `"chi2"` is infinite beyond ½. Donoho
    and Jin (2004), *Higher criticism for detecting sparse heterogeneous mixtures*.

    Args:
        beta: The sparsity β, from 0 to 1.
        test: `"optimal"`, `"higher_criticism"`, `"max"` or `"chi2"`.

    Returns:
        The boundary in r.

    Examples:
        >>> import asympt as ap
        >>> ap.highdim.detection_boundary(0.625)
        0.125
    """
    beta = number_between(beta, "beta", 0, 1, closed=True)
    of_max = (1 - math.sqrt(1 - beta)) ** 2
    optimal = max(beta - 0.5, 0.0) if beta <= 0.75 else of_max
    known = {"optimal": optimal, "higher_criticism": optimal, "max": of_max, "chi2": math.inf if beta > 0.5 else 0.0}
    if test not in known:
        raise ValueError(not_found(test, known, "test"))
    return known[test]


def _scores(x: Any) -> Any:
    column = make_column(x, "x")
    if len(column.shape) != 1 or column.shape[0] < 2:
        raise ValueError(f"The data must be a vector of at least 2 numbers, not of shape {column.shape}.")
    return column.read()


def _pvalues(x: Array, two_sided: bool) -> Array:
    return two_sided_tail(x, None) if two_sided else special.erfc(x / math.sqrt(2)) / 2


@staged
def _max(x: Array, two_sided: bool) -> Detection:
    largest = jnp.max(jnp.abs(x) if two_sided else x)
    return Detection(largest, -jnp.expm1(len(x) * jnp.log1p(-_pvalues(largest, two_sided))))


@staged
def _binned_chi2(x: Array, bins: int) -> Detection:
    labels = np.arange(len(x)) * bins // len(x)
    sums = x if bins == len(x) else jax.ops.segment_sum(x, labels, bins, indices_are_sorted=True)
    statistic = jnp.sum(sums**2 / np.bincount(labels))
    return Detection(statistic, special.gammaincc(bins / 2, statistic / 2))


@staged
def _higher_criticism(x: Array, two_sided: bool) -> Detection:
    from scipy.special import betaln

    n = len(x)
    k = np.arange(1, n // 2 + 1)
    share, smallest = k / n, jnp.sort(_pvalues(x, two_sided))[: n // 2]
    statistic = math.sqrt(n) * jnp.max((share - smallest) / jnp.sqrt(smallest * (1 - smallest)))
    # The statistic is exceeded where the k-th p-value falls below edge[k]. Sum the chances of a last crossing at k.
    xi = jnp.clip(statistic, 1.0, 1e100) / math.sqrt(n)
    root = jnp.sqrt(xi**2 + 4 * share * (1 - share))
    edge = share**2 / (share + xi * (xi + root) / 2)
    slope = (1 - xi * (1 - 2 * share) / root) / (1 + xi**2)
    log_binomial = k * jnp.log(edge) + (n - k) * jnp.log1p(-edge) - betaln(k + 1, n - k + 1) - math.log(n + 1)
    crossings = jnp.sum(jnp.exp(log_binomial) * (1 - (1 - share) * slope / (1 - edge)))
    pvalue = jnp.where(statistic <= 1, 1.0, jnp.minimum(crossings, 1.0))
    return Detection(*(jnp.where(jnp.any(jnp.isnan(x)), np.nan, v) for v in (statistic, pvalue)))


def max_test(x: ArrayLike, *, two_sided: bool = False) -> Detection:
    """The largest of independent N(θᵢ, 1) values, with its exact p-value 1 − Φ(max)ⁿ.

    Args:
        x: A vector of at least two values.
        two_sided: Whether to look for means of either sign. By default they are positive.

    Returns:
        The `statistic` and its `pvalue`.

    Examples:
        >>> import asympt as ap
        >>> print(f"{ap.highdim.max_test([-1.0, 0.0]).pvalue:.2f}")
        0.75
    """
    return _max(_scores(x), bool(two_sided))


def chi2_test(x: ArrayLike) -> Detection:
    """Σxᵢ² of independent N(θᵢ, 1) values, with its exact p-value from χ²ₙ.

    Args:
        x: A vector of at least two values.

    Returns:
        The `statistic` and its `pvalue`.

    Examples:
        >>> import asympt as ap
        >>> print(f"{ap.highdim.chi2_test([1.0, -1.0]).pvalue:.4f}")  # exp(−1)
        0.3679
    """
    x = _scores(x)
    return _binned_chi2(x, len(x))


def higher_criticism(x: ArrayLike, *, two_sided: bool = False) -> Detection:
    """max over k ≤ n/2 of √n·(k/n − p₍ₖ₎)/√(p₍ₖ₎(1 − p₍ₖ₎)), for the ordered p-values of N(θᵢ, 1) values.

    The p-value is the tail approximation of Li and Siegmund (2015), *Higher criticism: p-values and
    criticism*: close below 0.1, and too large above.

    Args:
        x: A vector of at least two values.
        two_sided: Whether to look for means of either sign. By default they are positive.

    Returns:
        The `statistic` and its `pvalue`.

    Examples:
        >>> import asympt as ap
        >>> print(f"{ap.highdim.higher_criticism([1.2816, 0.0, 0.0, 0.0]).statistic:.2f}")  # 2·(0.25 − 0.1)/0.3
        1.00
    """
    return _higher_criticism(_scores(x), bool(two_sided))


def separation_rate(n: int, smoothness: float, *, dimension: int = 1) -> float:
    """The order n^(−2s/(4s + d)) of the least ‖f‖₂ at which a Hölder-s regression function can be told from 0.

    Ingster (1993), *Asymptotically minimax hypothesis testing for nonparametric alternatives*. The design is a
    regular grid in [0, 1]ᵈ. If s < d/4, f can hide between its points and the order is n^(−s/d).

    Args:
        n: The sample size.
        smoothness: The Hölder exponent s.
        dimension: The dimension d of the design.

    Returns:
        The order, without a constant.

    Examples:
        >>> import asympt as ap
        >>> round(ap.highdim.separation_rate(100_000, 1.0), 6)
        0.01
    """
    s, d = number_between(smoothness, "smoothness", 0, math.inf), whole_number(dimension, "dimension")
    return float(whole_number(n, "n") ** -min(2 * s / (4 * s + d), s / d))


def smooth_test(y: ArrayLike, smoothness: float) -> Detection:
    """Tests f = 0 in yᵢ = f(i/n) + N(0, 1) by χ² on the sums over n^(2/(4s + 1)) bins, at the separation rate.

    Args:
        y: The observations, in the order of i.
        smoothness: The Hölder exponent s.

    Returns:
        The `statistic` and its `pvalue`.

    Examples:
        >>> import asympt as ap
        >>> print(f"{ap.highdim.smooth_test([1.0, 1.0, 2.0, 2.0], 1.0).statistic:.1f}")  # (2² + 4²)/2
        10.0
    """
    y, s = _scores(y), number_between(smoothness, "smoothness", 0, math.inf)
    return _binned_chi2(y, min(len(y), math.ceil(len(y) ** (2 / (4 * s + 1)))))
