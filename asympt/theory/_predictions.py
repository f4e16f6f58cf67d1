"""Asymptotic predictions next to the simulation that they predict."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from .._fitting.estimate import Estimate
from .._fitting.fit import fit
from .._functions.tails import critical_value
from .._inputs.aliases import DataLike, Params
from .._inputs.layout import ravel
from .._laws.aliases import Covariates
from .._laws.base import Law
from .._laws.model import Model
from .._montecarlo.simulate import simulate
from .._montecarlo.study import Study
from .._reporting.report import Report
from .._solving.problems import Problem
from ._bias import mle_bias
from ._efficiency import own_law
from ._limit_result import Limit
from ._limits import limit
from ._local import sampling_law, traced_source
from ._sources import require_random, sample_sizes
from ._summaries import Summarised

if TYPE_CHECKING:
    import pandas as pd

_MEASURES = ("bias", "variance", "coverage", "power")


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Summarised):
    """Asymptotic predictions beside a simulation.

    Attributes:
        table: A row for each sample size, estimator, parameter and measure, with the columns `predicted`, `simulated`,
            `mcse`, their gap `z` in Monte Carlo errors, and the count of `failed` replicates.
        limits: Each estimator's `Limit`.
        study: The simulation, whose estimates have the null subtracted.
    """

    table: "pd.DataFrame"
    limits: dict[str, Limit]
    study: Study

    def summary(self) -> Report:
        shown = self.table.assign(n=self.table["n"].map("{:,}".format), z=self.table["z"].map("{:.1f}".format))
        notes = ["z is the gap in Monte Carlo errors. Where it is large, n is too small for the asymptotics."]
        return Report(["Theory beside simulation"], list(shown.columns), shown.to_numpy().tolist(), notes)


def _from_null(
    problem: Problem, start: Callable[[Any], Any], null: np.ndarray, data: DataLike, theta: Params
) -> Estimate:
    found = fit(problem, data, start(theta))
    return Estimate(found.layout.unravel(found.flat - null), cov=found.cov, df=found.df, status=found.code)


def _fixed(init: Params, theta: Params) -> Any:
    return init


def _predictions(found: Limit, bias: np.ndarray, null: np.ndarray, n: int, level: float) -> dict[str, np.ndarray]:
    spread = np.sqrt(np.diag(found.cov) / n)
    reported = found.model_cov if found.problem.default_cov == "observed" else found.cov
    half, below = critical_value(level, None) * np.sqrt(np.diag(reported) / n), np.vectorize(NormalDist().cdf)

    def covers(distance: Any) -> np.ndarray:
        return below((half - distance) / spread) - below((-half - distance) / spread)

    return {"bias": bias / n, "variance": spread**2, "coverage": covers(0.0), "power": 1 - covers(found.flat - null)}


def beside_simulation(
    model: Model | Law,
    theta: Params,
    estimators: Mapping[str, Any],
    sizes: Sequence[int],
    *,
    covariates: Covariates = None,
    null: Mapping[str, Any] | None = None,
    reps: int = 2000,
    level: float = 0.95,
    seed: int = 0,
) -> Comparison:
    """Predicted against simulated bias, variance, coverage and power, for data from `model` at `theta`.

    Bias and coverage refer to the estimator's own limit. The predicted bias is 0, but for the MLE of a smooth `model`,
    where it is `mle_bias`. Power is that of the Wald test of each parameter against its value in `null`.

    Args:
        model: A model, or any law.
        theta: The true parameters; with a law, only the start of the fits.
        estimators: By name, a problem or a pair of a problem and its start. Each is fitted with its default covariance.
        sizes: The sample sizes.
        covariates: A regression's covariates, as in `Model.at`.
        null: The tested values by name, by default 0.
        reps: The number of simulated samples.
        level: The level of the intervals.
        seed: The seed of the simulation.

    Returns:
        A `Comparison`.

    Examples:
        >>> import asympt as ap
        >>> from jax.scipy.stats import norm
        >>> normal = ap.Model(lambda mu, y: norm.logpdf(y, mu), support=ap.real)
        >>> table = ap.theory.beside_simulation(normal, 0.0, {"mle": normal}, [10], reps=100).table
        >>> round(float(table.set_index("measure").predicted["variance"]), 6)
        0.1
    """
    import pandas as pd

    law = model if isinstance(model, Law) else own_law(model, theta, covariates)[0]
    sizes = sample_sizes(sizes, "sizes")
    require_random(law, sizes)
    pairs = {name: given if isinstance(given, tuple) else (given, theta) for name, given in estimators.items()}
    limits = {name: limit(problem, law, init) for name, (problem, init) in pairs.items()}
    nulls, biases = ({name: np.zeros_like(found.flat) for name, found in limits.items()} for _ in range(2))
    unused = set(null or ())
    for name, found in limits.items():
        for parameter, value in (null or {}).items():
            with contextlib.suppress(ValueError):
                positions, values = found.layout.select({parameter: value}, "null")
                nulls[name][positions] = values
                unused.discard(parameter)
        found.require_influence()
        if found.problem is model and found.se_ok and law.exact:
            # A model with kinks has no bias of that order to predict.
            with contextlib.suppress(ValueError):
                biases[name] = ravel(mle_bias(found.problem, theta, covariates=covariates))[0]
    if unused:
        raise ValueError(f"In `null`, no estimator has a parameter {sorted(unused)[0]!r} of that shape.")

    source: Callable[..., Any]
    starts: dict[str, Callable[[Any], Any]] = {
        name: functools.partial(_fixed, init) for name, (_, init) in pairs.items()
    }
    if isinstance(model, Law):
        source, point = lambda key, n: model.sample(key, n), None
    else:
        own = sampling_law(model, theta, covariates)
        source, point = traced_source(own), np.asarray(own.theta)
        starts |= {name: own.program.layout.unravel for name, (_, init) in pairs.items() if init is theta}
    study = simulate(
        source,
        {name: functools.partial(_from_null, pairs[name][0], starts[name], nulls[name]) for name in pairs},
        truth={name: jax.tree.map(np.asarray, f.layout.unravel(f.flat - nulls[name])) for name, f in limits.items()},
        grid={"n": sizes, "theta": {"true": point}},
        reps=reps,
        level=level,
        seed=seed,
    )
    records = []
    for row in study.summary(["bias", "emp_se", "coverage", "power"]).to_dict("records"):
        name, found = row["estimator"], limits[row["estimator"]]
        predicted = _predictions(found, biases[name], nulls[name], row["n"], level)
        j = found.names.index(row["parameter"])
        row |= {"variance": row["emp_se"] ** 2, "variance_mcse": 2 * row["emp_se"] * row["emp_se_mcse"]}
        for measure in _MEASURES:
            value, error, expected = row[measure], row[f"{measure}_mcse"], float(predicted[measure][j])
            # A share of exactly 0 or 1 has no error of its own.
            unit = max(error, 1 / reps) if measure in ("coverage", "power") else error
            numbers = expected, value, error, (value - expected) / unit if unit else np.nan, row["failed"]
            records.append((row["n"], name, row["parameter"], measure, *numbers))
    columns = ["n", "estimator", "parameter", "measure", "predicted", "simulated", "mcse", "z", "failed"]
    return Comparison(pd.DataFrame(records, columns=columns), limits, study)
