"""The Gaussian location experiment: its minimax risk, and how near a local experiment is to it."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._fitting.information import expected_information
from .._inputs.arguments import parameter_grid, whole_number
from .._inputs.layout import Layout, ravel
from .._integration.points import sobol_points
from .._laws.model import Model
from .._laws.standard_normal import standard_normal
from ._comparison import MAX_KERNEL_COEFFICIENTS, le_cam_distance
from ._experiments import experiment
from ._losses import on_grid
from ._number import Number
from ._tables import as_numbers, require_at_most

_POINTS, _GROUPS = 2**14, 8


def gaussian_minimax(loss: Callable[[Any], Any], cov: Any = 1.0) -> Number:
    """The minimax risk E `loss`(Z), Z ~ N(0, `cov`), of estimating θ from X ~ N(θ, `cov`). X itself attains it.

    `loss` is a function of the error, and must be bowl-shaped: even, with convex sublevel sets (Anderson's
    lemma). With the inverse information as `cov` this is the local asymptotic minimax bound.
    """
    matrix = as_numbers(np.atleast_2d(cov), "cov", 2)
    symmetric = matrix.shape == matrix.T.shape and np.allclose(matrix, matrix.T, 1e-8, 0.0)
    if not symmetric or np.linalg.eigvalsh(matrix)[0] <= 0:
        raise ValueError("`cov` must be a positive variance or a symmetric positive definite matrix.")
    return normal_risk(loss, np.linalg.cholesky(matrix), ravel(np.zeros(np.shape(cov)[:1]))[1])


def normal_risk(loss: Callable[[Any], Any], root: np.ndarray, layout: Layout) -> Number:
    """E `loss`(`root`·Z) for standard normal Z, where the error has this `layout` and `root` may have fewer columns."""
    from scipy.special import ndtri

    size = root.shape[1]

    def values(errors: np.ndarray) -> np.ndarray:
        found = np.asarray(on_grid(loss, errors, layout), float)
        if found.size != len(errors):
            raise ValueError(f"`loss` must return one number, but it returns shape {found.shape[1:]}.")
        return found.ravel()

    def draws(seed: int) -> np.ndarray:
        return ndtri(sobol_points(size, _POINTS, seed)) @ root.T

    a, b = 2 * draws(0), draws(1)
    at_a, mirrored, at_b, between = map(values, (a, -a, b, (a + b) / 2))
    larger, even = np.maximum(at_a, at_b), np.allclose(at_a, mirrored, 1e-9, 1e-12 * np.median(np.abs(at_a)))
    if not even or np.any(between > larger + 1e-9 * abs(larger)):
        raise ValueError("`loss` must be bowl-shaped: the same at e and −e, and never higher between two points.")
    if size == 1:
        found = standard_normal().expect(lambda z, column: loss(layout.unravel(column * z)), root[:, 0])
        if not np.all(found.ok):
            raise ValueError("The loss has no finite mean under the normal law.")
        return Number(np.asarray(found.value).item(), np.asarray(found.error).item())
    means = [values(draws(seed)).mean() for seed in range(_GROUPS)]
    return Number(float(np.mean(means)), float(np.std(means, ddof=1) / math.sqrt(_GROUPS)))


def _binned_normals(means: np.ndarray, bins: int) -> np.ndarray:
    """The probabilities of a box of bins under N(mean, I), a row for each mean."""
    from scipy.special import ndtr

    def along(centres: np.ndarray) -> np.ndarray:
        inner = np.linspace(centres.min() - 3.5, centres.max() + 3.5, bins - 1)
        return np.diff(ndtr(inner[None, :] - centres[:, None]), prepend=0.0, append=1.0)

    def times(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return (left[:, :, None] * right[:, None, :]).reshape(len(left), -1)

    return functools.reduce(times, map(along, means.T), np.ones((len(means), 1)))


def local_distance(model: Model, theta0: Any, h: Any, n: int, *, bins: int = 96) -> Number:
    """Le Cam's distance between n observations at θ₀ + h/√n and one of N(h, I(θ₀)⁻¹), for each of a list of `h`.

    It tends to 0 for a regular model; this one must be discrete. The normal is observed in `bins` bins along
    each direction that the shifts span, and the error is the change from half as many. Le Cam and Yang (2000),
    *Asymptotics in Statistics*.
    """
    (centre, layout), (steps, form) = ravel(theta0, "theta0"), parameter_grid(h, "h")
    if form.names != layout.names:
        raise ValueError("Each shift in `h` must have the same names and shapes as `theta0`.")
    n, bins = whole_number(n, "n"), whole_number(bins, "bins", 8)
    local = experiment(model, [layout.unravel(centre + step / math.sqrt(n)) for step in steps], n=n)
    moves = steps - steps.mean(0)
    spread, directions = np.linalg.eigh(moves @ np.asarray(expected_information(model, theta0)) @ moves.T)
    spanned = spread > 1e-10 * spread.max()
    means = directions[:, spanned] * np.sqrt(spread[spanned])
    sizes = {"shifts": len(steps), "outcomes": local.probs.shape[1], "bins": bins ** int(spanned.sum())}
    require_at_most(MAX_KERNEL_COEFFICIENTS, "The linear program", **sizes)
    fine, coarse = (le_cam_distance(local.probs, _binned_normals(means, count)) for count in (bins, bins // 2))
    return Number(fine, abs(fine - coarse))
