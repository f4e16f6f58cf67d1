"""The Gaussian location experiment: its minimax risk, and how near a local experiment is to it."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._fitting.information import expected_information
from .._inputs.aliases import Params, Tree
from .._inputs.arguments import parameter_grid, whole_number
from .._inputs.layout import ravel
from .._laws.model import Model
from .._risk.grids import as_numbers
from .._risk.normal import normal_risk
from .._risk.number import Number
from ._comparison import MAX_KERNEL_COEFFICIENTS, le_cam_distance
from ._experiments import experiment
from ._tables import require_at_most


def gaussian_minimax(loss: Callable[[Any], Any], cov: ArrayLike = 1.0) -> Number:
    """The minimax risk E `loss`(Z), Z ~ N(0, `cov`), of estimating θ from X ~ N(θ, `cov`). X itself attains it.

    With the inverse information as `cov` this is the local asymptotic minimax bound.

    Args:
        loss: A function of the error. It must be bowl-shaped: even, with convex sublevel sets (Anderson's lemma).
        cov: A variance, or a covariance matrix.

    Returns:
        The risk, as a float with an attribute `error`.

    Examples:
        >>> import asympt as ap
        >>> round(ap.decision.gaussian_minimax(abs), 4)  # √(2/π)
        0.7979
    """
    matrix = as_numbers(np.atleast_2d(cov), "cov", 2)
    symmetric = matrix.shape == matrix.T.shape and np.allclose(matrix, matrix.T, 1e-8, 0.0)
    if not symmetric or np.linalg.eigvalsh(matrix)[0] <= 0:
        raise ValueError("`cov` must be a positive variance or a symmetric positive definite matrix.")
    return normal_risk(loss, np.linalg.cholesky(matrix), ravel(np.zeros(np.shape(cov)[:1]))[1])


def _binned_normals(means: np.ndarray, bins: int) -> np.ndarray:
    """The probabilities of a box of bins under N(mean, I), a row for each mean."""
    from scipy.special import ndtr

    def along(centres: np.ndarray) -> np.ndarray:
        inner = np.linspace(centres.min() - 3.5, centres.max() + 3.5, bins - 1)
        return np.diff(ndtr(inner[None, :] - centres[:, None]), prepend=0.0, append=1.0)

    def times(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return (left[:, :, None] * right[:, None, :]).reshape(len(left), -1)

    return functools.reduce(times, map(along, means.T), np.ones((len(means), 1)))


def local_distance(model: Model, theta0: Params, h: Tree, n: int, *, bins: int = 96) -> Number:
    """Le Cam's distance between n observations at θ₀ + h/√n and one of N(h, I(θ₀)⁻¹), with h as the parameter.

    It tends to 0 for a regular model. Le Cam and Yang (2000), *Asymptotics in Statistics*.

    Args:
        model: A model with a discrete `support`.
        theta0: The parameters θ₀.
        h: A list of shifts, each shaped like `theta0`.
        n: The sample size.
        bins: The normal is observed in this many bins along each direction that the shifts span.

    Returns:
        The distance, as a float whose attribute `error` is the change from half as many bins.

    Examples:
        >>> import asympt as ap
        >>> import jax.numpy as jnp
        >>> coin = ap.Model(lambda p, y: jnp.log(jnp.where(y == 1, p, 1 - p)), support=ap.finite([0, 1]))
        >>> [round(ap.decision.local_distance(coin, 0.3, [-0.5, 0.0, 0.5], n), 2) for n in (10, 100)]
        [0.03, 0.01]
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
