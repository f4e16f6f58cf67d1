"""Performance measures of an estimator, with their Monte Carlo errors (Morris, White and Crowther, 2019).

Each is a pair of arrays, the value and its error, with an entry for each parameter.
"""

from collections.abc import Mapping

import numpy as np

from .._solving.status import estimate_is_valid
from .outcome import Shape
from .tally import moments

Measure = tuple[np.ndarray, np.ndarray]

USUAL = ("mean", "bias", "emp_se", "model_se", "rmse", "coverage")
MERGEABLE = (*USUAL, "mse", "se_error", "width", "power", "rejection")
NEED_REPLICATES = ("median_bias", "iqr_se", "median_abs_error", "median_se", "be_coverage")
PAIRED = ("precision_gain", "mse_ratio", "bias_diff", "mse_diff", "coverage_diff", "rejection_diff")

_NORMAL_IQR = 1.3489795003921634


def mean_from(tally: np.ndarray) -> Measure:
    count, mean, m2 = tally.T[:3]
    return np.where(count > 0, mean, np.nan), np.where(count > 1, np.sqrt(m2 / (count - 1) / count), np.nan)


def _proportion(tally: np.ndarray) -> Measure:
    p = mean_from(tally)[0]
    return p, np.sqrt(p * (1 - p) / tally[:, 0])


def _root(square: np.ndarray, error: np.ndarray) -> Measure:
    return np.sqrt(square), np.where(square == 0, error, error / (2 * np.sqrt(square)))


def _given(truth: np.ndarray, measure: Measure) -> Measure:
    return np.where(np.isnan(truth), np.nan, measure[0]), np.where(np.isnan(truth), np.nan, measure[1])


@np.errstate(all="ignore")
def from_tally(tallies: Mapping[str, np.ndarray], truth: np.ndarray) -> dict[str, Measure]:
    count, (mean, mean_error) = tallies["estimate"][:, 0], mean_from(tallies["estimate"])
    m2, m3, m4 = tallies["estimate"].T[2:] / count
    bias, variance = mean - truth, m2 * count / (count - 1)
    # From the fourth moment, the error of a spread holds for estimates that are not normal too.
    spread = np.sqrt(variance), np.sqrt(variance * np.where(m2 == 0, 0, np.maximum(m4 / m2**2 - 1, 0)) / (4 * count))
    of_squares = np.maximum(m4 - m2**2 + 4 * bias * (m3 + bias * m2), 0)
    mse = m2 + bias**2, np.sqrt(of_squares / (count - 1))
    measures = {"mean": (mean, mean_error), "bias": _given(truth, (bias, mean_error)), "emp_se": spread}
    measures |= {"mse": mse, "rmse": _root(*mse)}
    if "rejected" in tallies:
        measures["rejection"] = _proportion(tallies["rejected"])
    if "variance" in tallies:
        model = measures["model_se"] = _root(*mean_from(tallies["variance"]))
        ratio = 100 * model[0] / spread[0]
        measures["se_error"] = ratio - 100, ratio * np.hypot(model[1] / model[0], spread[1] / spread[0])
        measures["coverage"] = _given(truth, _proportion(tallies["covered"]))
        measures["width"], measures["power"] = mean_from(tallies["width"]), _proportion(tallies["excludes_zero"])
    return measures | {name[5:]: mean_from(tally) for name, tally in tallies.items() if name.startswith("loss ")}


def _quantile(values: np.ndarray, p: float) -> Measure:
    """The error comes from the order statistics two binomial standard deviations to either side."""
    if len(values) < 2:
        return values.sum(axis=0) / len(values), np.full(values.shape[1], np.nan)
    step = 2 * np.sqrt(p * (1 - p) / len(values))
    below, above = max(p - step, 0), min(p + step, 1)
    low, middle, high = np.quantile(values, [below, p, above], axis=0)
    return middle, (high - low) / (above - below) * step / 2


@np.errstate(all="ignore")
def from_replicates(rows: np.ndarray, shape: Shape, truth: np.ndarray, has_errors: np.ndarray) -> dict[str, Measure]:
    estimates = shape.field(rows, "estimate")[estimate_is_valid(rows[:, 0])]
    (low, low_error), (high, high_error) = _quantile(estimates, 0.25), _quantile(estimates, 0.75)
    # The two quartiles have a correlation of 1/3 in large samples, whatever the law.
    iqr_error = np.sqrt(low_error**2 + high_error**2 - 2 / 3 * low_error * high_error)
    measures = {
        "median_bias": _quantile(estimates - truth, 0.5),
        "iqr_se": ((high - low) / _NORMAL_IQR, iqr_error / _NORMAL_IQR),
        "median_abs_error": _quantile(np.abs(estimates - truth), 0.5),
    }
    if "se" in shape.fields:
        se, lower, upper = (shape.field(rows, field).T for field in ("se", "lower", "upper"))
        centre = estimates.sum(axis=0)[:, None] / len(estimates)
        covered = (lower <= centre) & (centre <= upper)
        medians = [_quantile(se[j, valid, None], 0.5) for j, valid in enumerate(has_errors.T)]
        measures["median_se"] = np.concatenate([m[0] for m in medians]), np.concatenate([m[1] for m in medians])
        tallies = [moments(covered[None, j, valid]) for j, valid in enumerate(has_errors.T)]
        measures["be_coverage"] = _proportion(np.concatenate(tallies))
    return measures


def mean_of(values: np.ndarray) -> tuple[float, float]:
    mean, error = mean_from(moments(values[None].astype(float)))
    return mean[0], error[0]


@np.errstate(all="ignore")
def paired(errors: np.ndarray, baseline: np.ndarray, known: bool) -> dict[str, tuple[float, float]]:
    """Compares two estimators' errors on the same replicates. Unless `known`, they are the estimates themselves."""
    count = len(errors)
    if count < 2:
        return {}
    (variance, covariance), (_, baseline_variance) = np.cov(errors, baseline)
    ratio, unshared = baseline_variance / variance, np.maximum(1 - covariance**2 / (variance * baseline_variance), 0)
    measures = {"precision_gain": (100 * (ratio - 1), 200 * ratio * np.sqrt(unshared / (count - 1)))}
    if known:
        squares, baseline_squares = errors**2, baseline**2
        ratio = squares.mean() / baseline_squares.mean()
        measures["mse_ratio"] = ratio, mean_of(squares - ratio * baseline_squares)[1] / baseline_squares.mean()
        measures["bias_diff"], measures["mse_diff"] = mean_of(errors - baseline), mean_of(squares - baseline_squares)
    return measures
