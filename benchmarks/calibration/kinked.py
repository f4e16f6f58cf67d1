"""Problems with kinks and jumps, in the several ways that one may be written."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import integrate, optimize, stats

import asympt as ap

from .design import BETA, Design, clustered, noise, normal_mean, ready, regression, residual, with_intercept, written
from .rule import LOOSE, NEVER

_CLUSTERS = np.repeat(np.arange(200), 5)
_MANY = np.linspace(-1, 1, 18)


def _fan(key):
    """The spread grows along the covariate, so that each quantile has a slope of its own."""
    first, second = jax.random.split(key)
    x = with_intercept(jax.random.uniform(first, (1000,)))
    return {"x": x, "y": x @ BETA[:2] + (1 + x[:, 1]) * noise(second, x)}


def _quantile(title, tau, loss):
    fit = written(ap.Criterion(lambda beta, row: -loss(residual(beta, row))), np.zeros(2))
    return Design(f"{title}, n = 1,000", _fan, fit, BETA[:2] + stats.norm.ppf(tau), tolerance=LOOSE)


def _median_line_of_parabola():
    """For y = x + x² + ε the slope is 1 by symmetry, and the intercept is the median of x² + ε."""
    below = lambda intercept: normal_mean(lambda x: stats.norm.cdf(intercept - x * x))
    return np.array([optimize.brentq(lambda intercept: below(intercept) - 0.5, 0, 2), 1.0])


def _huber_scale(df, k=1.345):
    """The scale at which clipped t residuals have the mean square of clipped normal ones."""

    def mean_square(law, scale):
        inside = integrate.quad(lambda e: (e / scale) ** 2 * law.pdf(e), 0, k * scale)[0]
        return 2 * (inside + k * k * law.sf(k * scale))

    target = mean_square(stats.norm, 1.0)
    return optimize.brentq(lambda scale: mean_square(stats.t(df), scale) - target, 0.5, 3)


def _broken_line(theta, x):
    return theta["a"] + theta["b"] * x + theta["change"] * jnp.maximum(x - theta["knot"], 0)


_BROKEN = {"a": 0.5, "b": 1.0, "change": -2.0, "knot": 0.3}


def _segments(key):
    first, second = jax.random.split(key)
    x = jax.random.uniform(first, (1000,), minval=-2, maxval=2)
    return {"x": x, "y": _broken_line(_BROKEN, x) + 0.5 * noise(second, x)}


def _endogenous(instruments):
    def generate(key):
        shock, other, *z = jax.random.normal(key, (2 + instruments, 1000))
        x = with_intercept(sum(z) / np.sqrt(instruments) + 0.4 * shock + 0.4 * other)
        return {"x": x, "z": with_intercept(*z), "y": x @ BETA[:2] + shock}

    return generate


def _below(column, tau):
    return lambda beta, row: row[column] * (tau - (row["y"] <= row["x"] @ beta))


def _moving_average(key):
    shocks = jax.random.laplace(key, (1001,))
    return 0.5 + shocks[1:] + 0.4 * shocks[:-1]


def _laplace_moving_average(theta, series):
    def advance(last, y):
        shock = y - theta["mu"] - theta["ma"] * last
        return shock, -jnp.abs(shock) / theta["scale"] - jnp.log(2 * theta["scale"])

    return lax.scan(advance, 0.0, series)[1]


_GROUPS = np.column_stack([np.ones(2000), np.arange(2000) < 200])

DESIGNS = {
    "median": Design(
        "Median regression, ready model, n = 1,000",
        _fan,
        ready(ap.models.quantile(0.5)),
        BETA[:2],
        {"sandwich": None, "Ker": ap.models.Ker(), "Nid": ap.models.Nid()},
        LOOSE,
        conventions=["Ker"],
    ),
    "median-groups": Design(
        "Median regression, a tenth of the rows 50 times as noisy, n = 2,000",
        lambda key: {"x": _GROUPS, "y": jax.random.normal(key, (2000,)) * (1 + 49 * _GROUPS[:, 1])},
        written(ap.Criterion(lambda b, row: -jnp.abs(residual(b, row))), np.zeros(2)),
        np.zeros(2),
        tolerance=LOOSE,
    ),
    "censored-median": Design(
        "Powell's censored median regression, n = 1,000",
        regression(1000, lambda key, x: jnp.maximum(x @ BETA[:2] + noise(key, x), 0.0), 1),
        written(ap.Criterion(lambda b, row: -jnp.abs(row["y"] - jnp.maximum(row["x"] @ b, 0.0))), np.full(2, 0.7)),
        BETA[:2],
        tolerance=LOOSE,
        effort=0.2,
    ),
    "rounded-median": Design(
        "Median by `sqrt(e**2 + 1e-12)`, n = 1,000",
        lambda key: jax.random.normal(key, (1000,)),
        written(ap.Criterion(lambda m, y: -jnp.sqrt((y - m) ** 2 + 1e-12)), 0.1),
        0.0,
        tolerance=LOOSE,
        effort=0.5,
    ),
    "quantile-sqrt": _quantile("Quantile 0.75 by `sqrt(e**2)`", 0.75, lambda e: jnp.sqrt(e**2) + 0.5 * e),
    "quantile-cond": _quantile(
        "Quantile 0.25 by `lax.cond`", 0.25, lambda e: lax.cond(e < 0, lambda: -0.75 * e, lambda: 0.25 * e)
    ),
    "quantile-maximum": _quantile("Quantile 0.9 by `maximum`", 0.9, lambda e: jnp.maximum(0.9 * e, -0.1 * e)),
    "median-wrong": Design(
        "Median line through a parabola, n = 1,000",
        regression(1000, lambda key, x: x[:, 1] + x[:, 1] ** 2 + noise(key, x), slopes=1),
        written(ap.Criterion(lambda beta, row: -jnp.abs(residual(beta, row))), np.zeros(2)),
        _median_line_of_parabola(),
        tolerance=LOOSE,
    ),
    "median-clusters": Design(
        "Median regression by `sign`, 200 clusters of 5",
        clustered(_CLUSTERS, jnp.add),
        written(ap.Equations(lambda beta, row: row["x"] * jnp.sign(residual(beta, row))), np.zeros(3)),
        BETA,
        {"Cluster": ap.Cluster(_CLUSTERS)},
        LOOSE,
    ),
    "laplace": Design(
        "Laplace regression, n = 2,000",
        regression(2000, lambda key, x: x @ BETA[:2] + jax.random.laplace(key, (len(x),)), slopes=1),
        ready(ap.models.laplace("y", "x")),
        {"beta": BETA[:2], "sigma": 1.0},
        ["observed", "opg", "sandwich"],
        LOOSE,
    ),
    "segmented": Design(
        "Broken line with a free knot, n = 1,000",
        _segments,
        written(
            ap.LeastSquares(lambda theta, row: row["y"] - _broken_line(theta, row["x"])),
            {"a": 0.0, "b": 0.0, "change": -1.0, "knot": 0.0},
        ),
        _BROKEN,
        ["classical", "sandwich"],
        LOOSE,
    ),
    "indicators": Design(
        "Quantile 0.4 by indicator equations, 18 parameters, n = 2,000",
        regression(2000, lambda key, x: x @ _MANY + noise(key, x) - stats.norm.ppf(0.4), slopes=17),
        written(ap.Equations(_below("x", 0.4)), np.zeros(18)),
        _MANY,
        tolerance=LOOSE,
        effort=0.25,
    ),
    "ivqr": Design(
        "Instrumental median regression, n = 1,000",
        _endogenous(1),
        written(ap.Equations(_below("z", 0.5)), np.zeros(2)),
        BETA[:2],
        tolerance=LOOSE,
    ),
    "ivqr-gmm": Design(
        "Instrumental median regression, 4 moments, n = 1,000",
        _endogenous(3),
        written(ap.Moments(_below("z", 0.5)), np.zeros(2)),
        BETA[:2],
        {"efficient": None},
        LOOSE,
        effort=0.5,
    ),
    "huber": Design(
        "Huber regression, t(3) errors, n = 1,000",
        regression(1000, lambda key, x: x @ BETA + ap.random.t(key, 3.0, (len(x),))),
        ready(ap.models.huber()),
        {"beta": BETA, "sigma": _huber_scale(3)},
        ["sandwich", "hc3"],
    ),
    "kink-in-scan": Design(
        "Laplace MA(1), `abs` inside a `scan`, n = 1,000",
        _moving_average,
        written(
            ap.Joint(_laplace_moving_average, constraints={"ma": ap.interval(-1, 1), "scale": ap.positive}),
            {"mu": 0.0, "ma": 0.0, "scale": 2.0},
        ),
        {"mu": 0.5, "ma": 0.4, "scale": 1.0},
        ["observed", "sandwich"],
        LOOSE,
        effort=0.2,
    ),
    "median-counts": Design(
        "Median of Poisson counts, which has no error, n = 500",
        lambda key: ap.random.poisson(key, 3.0, (500,)),
        written(ap.Criterion(lambda theta, y: -jnp.abs(y - theta["median"])), {"median": 0.5}),
        3.0,
        tolerance=LOOSE,
        claims={"median": NEVER},
    ),
}
