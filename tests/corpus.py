"""Reads the reference corpus in place, and states its R cases as asympt problems."""

import functools
import json
import os
import re
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.special import gammaln
from jax.scipy.stats import norm

import asympt as ap

REFERENCE = Path(os.environ.get("ASYMPT_REFERENCE", Path(__file__).resolve().parents[2] / "shared" / "reference"))


def reference_file(name):
    if not REFERENCE.is_dir():
        pytest.skip("the reference corpus is absent")
    return REFERENCE / name


@functools.cache
def load(name):
    """The data frame and the R results of a case."""
    expected = json.loads(reference_file(f"{name}.json").read_text())
    return pd.read_csv(reference_file(f"{name}.csv")), expected


def load_nist(path):
    """Rows of (start 1, start 2, certified value, certified error), and the data with y first."""
    text = reference_file(path).read_text()
    rows = [
        line.split()
        for line in re.findall(r"(?m)^\s*b\d+\s*=(.*)$|^\s*B\d+\s+(\S+\s+\S+)\s*$", text)
        for line in [max(line)]
    ]
    data = text[text.rindex("Data:") :].splitlines()[1:]
    return np.array(rows, float), np.array([line.split() for line in data if line.strip()], float)


class Case(NamedTuple):
    """Parameters are a dict with R's names. They start at 0, or at 1 if listed in `ones`."""

    problem: object
    ones: tuple = ()
    weights: object = None
    start: object = None


def eta(theta, row):
    return theta.get("const", 0.0) + sum(value * row[name] for name, value in theta.items() if name in row)


def _logit(theta, row):
    return row["low"] * eta(theta, row) - jnp.log(1 + jnp.exp(eta(theta, row)))


def _poisson(theta, row):
    index = jnp.log(row["holders"]) + eta(theta, row)
    return row["claims"] * index - jnp.exp(index) - gammaln(row["claims"] + 1)


def _negbin(theta, row):
    y, size, mu = row["days"], theta["theta"], jnp.exp(eta(theta, row))
    counts = gammaln(y + size) - gammaln(size) - gammaln(y + 1)
    return counts + size * jnp.log(size / (size + mu)) + y * jnp.log(mu / (size + mu))


def _zero_inflated(theta, row):
    p = jax.nn.sigmoid(theta["z_const"] + theta["z_ment"] * row["ment"])
    poisson = jax.scipy.stats.poisson.pmf(row["art"], jnp.exp(eta(theta, row)))
    return jnp.log(p * (row["art"] == 0) + (1 - p) * poisson)


def _ordered_logit(theta, row):
    below = jax.nn.sigmoid(jnp.array([theta["cut1"], theta["cut2"]]) - eta(theta, row))
    return jnp.log(jnp.diff(below, prepend=0.0, append=1.0)[row["sat"]])


def _weibull(theta, row):
    z = (jnp.log(row["time"]) - eta(theta, row)) / jnp.exp(theta["log_sigma"])
    return row["event"] * (z - theta["log_sigma"] - jnp.log(row["time"])) - jnp.exp(z)


def _mixture(theta, row):
    first, second = (norm.logpdf(row["y"], theta[f"mu{k}"], theta[f"sigma{k}"]) for k in (1, 2))
    return jnp.logaddexp(jnp.log(theta["p"]) + first, jnp.log1p(-theta["p"]) + second)


def _gev(theta, row):
    z, xi = (row["y"] - theta["mu"]) / theta["sigma"], theta["xi"]
    reduced = jnp.where(xi == 0, z, jnp.log1p(xi * z) / xi)
    return -jnp.log(theta["sigma"]) - (1 + xi) * reduced - jnp.exp(-reduced)


def _garch(theta, data):
    squares = (data["y"] - theta["mu"]) ** 2

    def advance(previous, square):
        variance = theta["omega"] + theta["alpha"] * previous[0] + theta["beta"] * previous[1]
        return (square, variance), variance

    _, variances = jax.lax.scan(advance, (squares.mean(), squares.mean()), squares)
    return -0.5 * (jnp.log(2 * jnp.pi * variances) + squares / variances)


def _cox(theta, data):
    index = eta(theta, data)
    at_risk = data["week"][None, :] >= data["week"][:, None]
    return data["arrest"] * (index - jnp.log(at_risk @ jnp.exp(index)))


def _huber(theta, row):
    constants = load("huber_stackloss")[1]["constants"]
    u, k = (row["loss"] - eta(theta, row)) / constants["scale"], constants["k"]
    return -jnp.where(jnp.abs(u) <= k, u**2 / 2, k * jnp.abs(u) - k**2 / 2)


def _check_loss(theta, row):
    residual = row["foodexp"] - eta(theta, row)
    return -residual * (0.5 - (residual < 0))


def _ipw(theta, row):
    p, a, y = jax.nn.sigmoid(eta(theta, row)), row["treat"], row["re78"]
    x = jnp.array([1.0, *(row[name] for name in ("age", "ed", "married", "nodeg", "re75"))])
    means = a * (y - theta["mu1"]) / p, (1 - a) * (y - theta["mu0"]) / (1 - p)
    return x * (a - p), *means, theta["mu1"] - theta["mu0"] - theta["ate"]


def _ols(response):
    return ap.LeastSquares(lambda theta, row: row[response] - eta(theta, row))


_SCALES = {"sigma1": ap.positive, "sigma2": ap.positive}
CASES = {
    "logit_birthwt": Case(ap.Model(_logit, support=ap.finite([0, 1]), response="low")),
    "probit_swisslabor": Case(
        ap.Model(lambda t, row: norm.logcdf((2 * row["y"] - 1) * eta(t, row)), support=ap.finite([0, 1]), response="y")
    ),
    "poisson_insurance": Case(ap.Model(_poisson, support=ap.counts, response="claims"), weights=ap.Frequency("w")),
    "negbin_quine": Case(
        ap.Model(_negbin, constraints={"theta": ap.positive}, support=ap.counts, response="days"), ("theta",)
    ),
    "zip_biochemists": Case(ap.Model(_zero_inflated, support=ap.counts, response="art")),
    "ologit_housing": Case(ap.Model(_ordered_logit), ("cut2",), ap.Frequency("freq")),
    "weibull_lung": Case(ap.Model(_weibull)),
    "mixture_faithful": Case(
        ap.Model(_mixture, constraints={"p": ap.interval(0, 1), **_SCALES}), ("mu2", *_SCALES), start={"p": 0.5}
    ),
    "gev_portpirie": Case(ap.Model(_gev, constraints={"sigma": ap.positive}), ("sigma",)),
    "garch_dem2gbp": Case(
        ap.Joint(_garch, constraints=dict.fromkeys(["omega", "alpha", "beta"], ap.positive)), ("omega",)
    ),
    "cox_rossi": Case(ap.Joint(_cox)),
    "ols_petersen": Case(_ols("y")),
    "hac_frozenjuice": Case(_ols("chg")),
    "scaled_publicschools": Case(_ols("spend")),
    "huber_stackloss": Case(ap.Criterion(_huber)),
    "quantile_engel": Case(ap.Criterion(_check_loss)),
    "ipw_nsw": Case(ap.Equations(_ipw)),
}


@functools.cache
def fitted(name):
    frame, expected = load(name)
    case = CASES[name]
    init = {key: float(key in case.ones) for key in expected["names"]} | (case.start or {})
    fit = ap.fit(case.problem, frame, init, weights=case.weights)
    found = fit.params
    if name == "mixture_faithful" and found["mu1"] > found["mu2"]:
        # Either labelling is right, and R's has the lower mean first.
        swapped = {key: found[key.translate(str.maketrans("12", "21"))] for key in found} | {"p": 1 - found["p"]}
        return ap.fit(case.problem, frame, swapped)
    return fit


def in_order(tree, expected):
    """A dict of scalars as a list in R's order."""
    return [float(tree[name]) for name in expected["names"]]
