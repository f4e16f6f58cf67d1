"""The rate at which estimators converge, read from a study."""

from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from .._inputs.layout import not_found
from .._montecarlo.study import Study

if TYPE_CHECKING:
    import pandas as pd

_SPREADS = ("median_abs_error", "iqr_se", "rmse", "emp_se")


def falling_rate(sizes: np.ndarray, spreads: np.ndarray, errors: np.ndarray) -> tuple[float, float]:
    """Minus the least-squares slope on log–log axes, and its Monte Carlo error. Cells are independent."""
    if not np.all(spreads > 0):
        return np.nan, np.nan
    centred = np.log(sizes) - np.log(sizes).mean()
    weights = centred / (centred @ centred)
    return float(-weights @ np.log(spreads)), float(np.linalg.norm(weights * errors / spreads))


def convergence_rate(study: Study, factor: str = "n", *, measure: str | None = None) -> "pd.DataFrame":
    """The power r at which each estimator's error falls as n^−r over a study's `factor`.

    It is ½ in regular problems, and 1 for the maximum of uniform data.

    Args:
        study: A result of `ap.simulate`.
        factor: The name of the factor that holds the sample size.
        measure: "median_abs_error", "iqr_se", "rmse" or "emp_se". The default is "median_abs_error", which needs no
            moments, or "iqr_se" if the study has no `truth`.

    Returns:
        A data frame with a row for each estimator, parameter and combination of the other factors. `rate` is fitted to
        all sample sizes and `last_rate` to the two largest, each with its `…_mcse`; if they differ, n is too small for
        a power law.

    Examples:
        >>> import jax, asympt as ap
        >>> draw = lambda key, n: jax.random.uniform(key, (n,))
        >>> study = ap.simulate(draw, {"max": lambda y: y.max()}, truth=1.0, grid={"n": [10, 100]}, reps=1000)
        >>> ap.theory.convergence_rate(study).rate.round().tolist()
        [1.0]
    """
    import pandas as pd

    if not isinstance(study, Study):
        raise TypeError(f"Give a result of ap.simulate, not {type(study).__name__}.")
    if factor not in study.cells[0]:
        raise ValueError(not_found(factor, study.cells[0], "factor"))
    if not all(isinstance(cell[factor], Real) and cell[factor] > 0 for cell in study.cells):
        raise ValueError(f"The values of {factor!r} must be positive numbers.")
    if measure not in (None, *_SPREADS):
        raise ValueError(not_found(measure, _SPREADS, "measure of spread"))
    choices = [measure] if measure else list(_SPREADS[2:] if study.results[0].rows is None else _SPREADS[:2])
    series: dict[Any, tuple[dict[str, Any], list[Any]]] = {}
    for result in study.results:
        others = {name: value for name, value in result.shown.items() if name != factor}
        for record in result.summary(choices):
            used = choices[-1] if np.isnan(record["truth"]) else choices[0]
            head = others | {"estimator": record["estimator"], "parameter": record["parameter"], "measure": used}
            key = *(result.labels[name] for name in others), record["estimator"], record["parameter"]
            series.setdefault(key, (head, []))[1].append((result.shown[factor], record[used], record[f"{used}_mcse"]))
    records = []
    for head, points in series.values():
        if len(points) < 2:
            raise ValueError(f"A rate needs at least two values of {factor!r} for each setting of the other factors.")
        columns = np.array(sorted(points), float).T
        rates = *falling_rate(*columns), *falling_rate(*columns[:, -2:])
        records.append(head | dict(zip(["rate", "rate_mcse", "last_rate", "last_rate_mcse"], rates, strict=True)))
    return pd.DataFrame(records)
