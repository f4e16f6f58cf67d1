"""The tour that `python -m asympt` gives.

strikes.csv has the length in days of 62 strikes in US manufacturing, and unanticipated industrial production
in the month that each began. The data are in the public domain: they come from the US Bureau of Labor
Statistics, by way of J. Kennan (1985), *The duration of contract strikes in U.S. manufacturing*, Journal of
Econometrics 28, 5–28.
"""

from importlib import resources
from typing import Any

import jax
import jax.numpy as jnp
import pandas as pd

import asympt as ap

_REPS, _N = 200_000, 200


def _weibull(theta: dict[str, Any], row: dict[str, Any]) -> Any:
    z = theta["shape"] * (jnp.log(row["duration"]) - theta["const"] - theta["iprod"] * row["iprod"])
    return jnp.log(theta["shape"] / row["duration"]) + z - jnp.exp(z)


def main() -> None:
    with (resources.files(__name__) / "strikes.csv").open() as file:
        strikes = pd.read_csv(file)
    print("1. A Weibull regression, written as a log-density, for the length of 62 strikes")
    print("   (US Bureau of Labor Statistics, by way of Kennan, 1985; public domain)\n")
    weibull = ap.Model(_weibull, constraints={"shape": ap.positive})
    print(ap.fit(weibull, strikes, init={"const": 0.0, "iprod": 0.0, "shape": 1.0}).summary())

    print(f"\n2. Three estimators of a Cauchy location, on {_REPS:,} samples of {_N}")
    print("   (n * variance tends to 2 for the one-step and the MLE, and to 2.467 for the median)\n")
    cauchy = ap.Model(lambda theta, y: -jnp.log(jnp.pi * (1 + (y - theta) ** 2)), support=ap.real)
    estimators = {
        "median": lambda y: ap.Estimate(jnp.median(y), se=jnp.pi / 2 / _N**0.5),
        "one-step": lambda y: ap.one_step(cauchy, y, jnp.median(y)),
        "MLE": lambda y: ap.fit(cauchy, y, jnp.median(y)),
    }
    study = ap.simulate(lambda key: cauchy.simulate(key, 0.0, _N), estimators, truth=0.0, reps=_REPS)
    table = study.summary().assign(n_variance=lambda table: _N * table["emp_se"] ** 2)
    shown = ["estimator", "failed", "bias", "emp_se", "model_se", "n_variance", "coverage", "coverage_mcse"]
    print(table[shown].to_string(index=False, float_format="%.4f"))
    device = jax.devices()[0].device_kind
    print(f"\nDevice: {device}. {2 * _REPS / study.seconds:,.0f} fits per second (one-step and MLE), after compiling.")
