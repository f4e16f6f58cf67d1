"""Where the constraints let θ move, and the axes of a covariance that they may make singular."""

import numpy as np

from .._inputs.aliases import FlatParams
from .._inputs.chart import Chart
from .._numerics.linalg import MAX_INFLATION


def tangents(chart: Chart, theta: FlatParams) -> np.ndarray:
    """Columns that span the directions in which the constraints let θ move."""
    return np.eye(chart.size) if chart.is_identity else np.asarray(chart.jacobian(chart.coordinates(theta)))


def require_tangent(chart: Chart, theta: np.ndarray, steps: np.ndarray) -> None:
    if chart.size == len(theta):
        return
    basis = tangents(chart, theta)
    rest = steps.T - basis @ np.linalg.lstsq(basis, steps.T)[0]
    if np.any(np.abs(rest) > 1e-8 * np.abs(steps).max(1)):
        raise ValueError("The shift breaks a constraint: it must sum to 0 on a simplex, and keep a matrix symmetric.")


def is_inside(chart: Chart, theta: FlatParams) -> bool:
    return bool(np.all(chart.inside(np.asarray(chart.coordinates(theta)))))


def _axes(cov: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Standard deviations, and the correlations' eigenvalues that are not 0 with their vectors. So the rank that
    is found does not depend on units."""
    scale = np.sqrt(np.where(np.diag(cov) > 0, np.diag(cov), 1.0))
    values, vectors = np.linalg.eigh(cov / np.outer(scale, scale))
    kept = values > 1 / MAX_INFLATION
    # A one-sided test reads its direction from the sign.
    return scale, values[kept], (vectors * np.where(vectors[0] < 0, -1.0, 1.0))[:, kept]


def is_singular(cov: np.ndarray) -> bool:
    return len(_axes(cov)[1]) < len(cov)


def root_of(cov: np.ndarray) -> np.ndarray:
    """R with RRᵀ = `cov`, and as many columns as its rank."""
    scale, values, vectors = _axes(cov)
    return scale[:, None] * vectors * np.sqrt(values)


def whitener_of(cov: np.ndarray) -> np.ndarray:
    """W with W·`cov`·Wᵀ = I, and as many rows as its rank."""
    scale, values, vectors = _axes(cov)
    return (vectors / np.sqrt(values)).T / scale
