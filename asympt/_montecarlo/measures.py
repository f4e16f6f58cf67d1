"""Performance measures of an estimator, with their Monte Carlo errors (Morris, White and Crowther, 2019)."""

import numpy as np


def _mean(x: np.ndarray) -> tuple[float, float]:
    if len(x) < 2:
        return (float(x[0]) if len(x) else np.nan), np.nan
    return float(x.mean()), float(x.std(ddof=1) / np.sqrt(len(x)))


def _root(square: float, error: float) -> tuple[float, float]:
    return np.sqrt(square), error / (2 * np.sqrt(square)) if square > 0 else error


def proportion(hits: np.ndarray) -> tuple[float, float]:
    p = hits.mean() if len(hits) else np.nan
    return p, np.sqrt(p * (1 - p) / max(len(hits), 1))


def point_measures(estimates: np.ndarray, truth: float) -> dict[str, tuple[float, float]]:
    count, (mean, mean_error) = len(estimates), _mean(estimates)
    squares = (estimates - mean) ** 2
    # The error of a variance from the fourth moment, which holds for estimates that are not normal too.
    spread = (
        _root(squares.sum() / (count - 1), squares.std() * np.sqrt(count) / (count - 1)) if count > 1 else (np.nan,) * 2
    )
    return {
        "mean": (mean, mean_error),
        "bias": (mean - truth, mean_error if np.isfinite(truth) else np.nan),
        "emp_se": spread,
        "rmse": _root(*_mean((estimates - truth) ** 2)),
    }


def error_measures(
    se: np.ndarray, lower: np.ndarray, upper: np.ndarray, truth: float
) -> dict[str, tuple[float, float]]:
    covered = (lower <= truth) & (truth <= upper)
    return {"model_se": _root(*_mean(se**2)), "coverage": proportion(covered if np.isfinite(truth) else covered[:0])}
