"""Whether an estimator's scaled error has the same law under all local alternatives."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._inputs.aliases import Params, Shift
from .._inputs.arguments import number_between, whole_number
from .._laws.aliases import Covariates
from .._laws.model import Model
from .._montecarlo.simulate import simulate
from .._reporting.report import Report
from .._risk.grids import Target, target_table
from ._efficiency import convolution_bound
from ._local import alternatives, sampling_law, shifts, traced_source
from ._local_risk import target_order
from ._summaries import EVIDENCE, Summarised, shift_labels

_LEVELS = np.linspace(0.05, 0.95, 19)


@dataclass(frozen=True, eq=False, repr=False)
class Regularity(Summarised):
    """The laws of √n times an estimator's error at several shifts.

    Attributes:
        h: The shifts as rows, starting with 0.
        quantiles: Those from 5% to 95% at each shift, (shifts, 19, d).
        distances: How far each law is from that at 0.
        threshold: The largest distance that counts as none.
        regular: Whether no distance is beyond the threshold.
    """

    h: np.ndarray
    quantiles: np.ndarray
    distances: np.ndarray
    threshold: float
    regular: bool

    def summary(self) -> Report:
        rows = list(zip(shift_labels(self.h), self.distances, strict=True))
        title = f"{'Regular' if self.regular else 'Not regular'}, by a threshold of {self.threshold:.3g}"
        return Report([title], ["h", "distance from the law at 0"], rows, [EVIDENCE])


def regularity(
    estimator: Callable[..., Any],
    model: Model,
    theta0: Params,
    h: Shift,
    *,
    n: int,
    target: Target = None,
    covariates: Covariates = None,
    reps: int = 4000,
    seed: int = 0,
    tolerance: float = 0.1,
) -> Regularity:
    """Whether the law of √n(`estimator`(data) − `target`(θ)) at θ = θ₀ + h/√n is the same for every h, by simulation.

    The distance between two laws is the mean gap between their quantiles, in units of the efficient estimate's
    standard deviation or, if that is larger, the estimator's own. It may exceed Monte Carlo noise by `tolerance`,
    since even a regular estimator's law changes by O(h/√n). For a result of `limit`, `third_lemma` is exact.

    Args:
        estimator: A function of a data set that gives the estimate.
        model: A model with a `support` or a `sample`.
        theta0: The parameters θ₀.
        h: A shift, shaped like θ₀ or as a dict of some names; or a list of shifts.
        n: The sample size.
        target: The function of θ that is estimated. The default is θ itself.
        covariates: A regression's covariates, as in `Model.at`.
        reps: The number of simulated samples.
        seed: The seed of the simulation.
        tolerance: How far a distance may exceed Monte Carlo noise.

    Returns:
        A `Regularity`.

    Examples:
        >>> import asympt as ap
        >>> from jax.scipy.stats import norm
        >>> normal = ap.Model(lambda mu, y: norm.logpdf(y, mu), support=ap.real)
        >>> ap.theory.regularity(lambda y: ap.theory.hodges(y.mean(), 16), normal, 0.0, [3.0], n=16).regular
        False
    """
    best, n = convolution_bound(model, theta0, covariates=covariates), whole_number(n, "n")
    steps, tolerance = shifts(best.layout, h)[0], number_between(tolerance, "tolerance", 0, np.inf, closed=True)
    if not steps.any():
        raise ValueError("`h` must hold a shift other than 0.")
    steps = np.vstack([np.zeros(best.layout.size), steps[steps.any(1)]])
    law = sampling_law(model, theta0, covariates)
    points = alternatives(law.program.chart, best.flat, steps, n)
    aims, aim = target_table(target, points, best.layout)
    grid = {"point": dict(enumerate(points))}
    draw = traced_source(law)
    study = simulate(lambda key, point: draw(key, n, point), {"estimate": estimator}, grid=grid, reps=reps, seed=seed)
    cells = [study.cell(point=i) for i in range(len(points))]
    if min(cell.ok["estimate"].mean() for cell in cells) < 0.98:
        raise ValueError(f"The estimator fails on more than 2% of the samples of size {n}.")
    estimates = np.array([cell.estimates["estimate"] for cell in cells])[
        ..., target_order(cells[0].names["estimate"], aim)
    ]
    quantiles = np.nanquantile(math.sqrt(n) * (estimates - aims[:, None]), _LEVELS, axis=1).swapaxes(0, 1)
    efficient = np.sqrt(np.diag((best if target is None else best.transform(target)).cov))
    unit = np.fmax(efficient, (quantiles[0, -1] - quantiles[0, 0]) / (2 * 1.645))
    distances = np.max(np.mean(np.abs(quantiles - quantiles[0]), 1) / unit, 1)
    threshold = tolerance + 6 / math.sqrt(study.reps)
    return Regularity(steps, quantiles, distances, threshold, bool(np.all(distances <= threshold)))
