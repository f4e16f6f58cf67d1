"""A numerical check of differentiability in quadratic mean."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._inputs.aliases import FlatParams, Params, Row, Shift
from .._laws.aliases import Covariates
from .._laws.model import Model
from .._laws.model_law import ModelLaw
from .._numerics.linalg import irregular
from .._reporting.report import Report
from ._divergences import AgainstOther
from ._efficiency import own_law
from ._geometry import is_inside, require_tangent, tangents
from ._integrands import Meat, Terms
from ._local import moved, one_shift
from ._summaries import EVIDENCE, Summarised

_STEPS = 4.0 ** -np.arange(1.0, 7.0)
# Remainders below this share of the squared step are rounding noise.
_NOISE = 1e-10
_LEAST_RATE = 2.05


class _Remainder(AgainstOther):
    """The squared remainder over `unit`², and whether the other law lacks the row. Each is raised by 1, so that
    rounding noise does not pass for a failed integral."""

    terms: Terms
    theta: FlatParams
    step: Any
    unit: Any

    def __call__(self, row: Row) -> Array:
        log, linear = self.log_ratio(row), self.step @ self.terms.score(self.theta, row) / 2
        return 1 + jnp.stack([(jnp.expm1(log / 2) - linear) ** 2, jnp.isneginf(log)]) / self.unit**2


@dataclass(frozen=True, eq=False, repr=False)
class QMD(Summarised):
    """The remainder of differentiability in quadratic mean, in the direction where it falls most slowly.

    Attributes:
        direction: That direction.
        steps: The values of t.
        remainders: The remainder at θ + t·`direction` for each t.
        rate: The remainders fall as t^`rate`.
        holds: Whether that is faster than t², so that the model is differentiable in quadratic mean.
        message: The verdict in words.
    """

    direction: np.ndarray
    steps: np.ndarray
    remainders: np.ndarray
    rate: float
    holds: bool
    message: str

    def summary(self) -> Report:
        rows = list(zip(self.steps, self.remainders, self.remainders / self.steps**2, strict=True))
        return Report([self.message], ["t", "remainder", "over t^2"], rows, [EVIDENCE])


def _remainder(law: ModelLaw, terms: Terms, point: np.ndarray, unit: np.float64) -> float:
    other, rest = moved(law, point), (terms, law.theta, point - law.theta, unit)
    inside, outside = law.expect(_Remainder(law, other, *rest)), other.expect(_Remainder(other, law, *rest))
    return float((inside.value[0] - inside.mass) + (outside.value[1] - outside.mass)) * unit**2


def _along(law: ModelLaw, terms: Terms, direction: np.ndarray) -> QMD | None:
    """None if the domain leaves no room on this side."""
    lengths = (t for t in 0.5 ** np.arange(40) if is_inside(law.program.chart, law.theta + t * direction))
    length = next(lengths, None)
    if length is None or np.all(law.theta + length * direction == law.theta):
        return None
    steps = length * _STEPS
    found = np.maximum([_remainder(law, terms, law.theta + t * direction, t) for t in steps], 0.0)
    known = np.flatnonzero(np.isfinite(found))
    if len(known) < 3:
        return QMD(direction, steps, found, np.nan, False, "The remainder is infinite, or cannot be integrated.")
    felt = known[found[known] > _NOISE * steps[known] ** 2][-2:]
    rate = np.inf if len(felt) < 2 else (np.diff(np.log(found[felt])) / np.diff(np.log(steps[felt]))).item()
    holds = bool(rate > _LEAST_RATE)
    message = f"{'D' if holds else 'Not d'}ifferentiable in quadratic mean: the remainder falls as t^{rate:.2f}."
    return QMD(direction, steps, found, rate, holds, message)


def qmd(model: Model, theta: Params, h: Shift = None, *, covariates: Covariates = None) -> QMD:
    """Whether the model is differentiable in quadratic mean at θ: ∫(√p(θ + t·h) − √p(θ) − ½t·hᵀscore·√p(θ))² = o(t²).

    The remainder is of order t⁴ for a smooth density, t³ for Laplace's and t for Uniform(0, θ). It is integrated for
    shrinking t of either sign, along `h`, or by default along each parameter and one mixture of them. van der Vaart
    (1998), *Asymptotic statistics*, section 7.2.

    Args:
        model: A model with a `support` or a `sample`.
        theta: The parameters at which to check.
        h: The direction, shaped like θ or as a dict of some names.
        covariates: A regression's covariates, as in `Model.at`.

    Returns:
        A `QMD`.

    Examples:
        >>> import asympt as ap
        >>> from jax.scipy.stats import norm
        >>> normal = ap.Model(lambda mu, y: norm.logpdf(y, mu), support=ap.real)
        >>> found = ap.theory.qmd(normal, 0.0)
        >>> found.holds, round(found.rate)
        (True, 4)
    """
    law, terms = own_law(model, theta, covariates)
    chart, flat = law.program.chart, law.theta
    directions = tangents(chart, flat).T if h is None else one_shift(law.program.layout, h)[None]
    require_tangent(chart, flat, directions)
    if not directions.any():
        raise ValueError("`h` must not be 0.")
    read = np.ix_(*[directions.any(0)] * 2)
    information = np.zeros((len(flat), len(flat)))
    information[read] = np.asarray(law.expect(Meat(terms, flat)).value)[read]
    squares = np.einsum("ki,ij,kj->k", directions, information, directions)
    if not np.isfinite(squares).all():
        message = "Not differentiable in quadratic mean: the score is not square-integrable."
        return QMD(directions[0], np.zeros(0), np.zeros(0), np.nan, False, message)
    # Steps are measured in standard deviations of one row's estimate, so that units do not matter.
    directions = directions / np.sqrt(np.where(squares > 0, squares, 1.0))[:, None]
    if len(directions) > 1:
        directions = np.vstack([directions, irregular(len(directions)) @ directions / len(directions)])
    found = [one for direction in (*directions, *-directions) if (one := _along(law, terms, direction)) is not None]
    if not found:
        raise ValueError("The constraints leave θ no room to move along `h`.")
    return min(found, key=lambda one: np.nan_to_num(one.rate, nan=-np.inf))
