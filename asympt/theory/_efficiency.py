"""Bounds on the variance of estimators, and how near to them an estimator comes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._inputs.aliases import Params, Row
from .._inputs.arguments import number_between
from .._laws.aliases import Covariates
from .._laws.model import Model, require_model
from .._laws.model_law import ModelLaw
from .._risk.grids import Target
from .._solving.status import Status
from ._geometry import is_singular, tangents, whitener_of
from ._integrands import AtTheta, Influence, Terms
from ._limit_result import Limit, on_rows
from ._limits import Found, make_limit


class _ScoreMoments(AtTheta):
    def __call__(self, row: Row) -> tuple[Array, Array]:
        score = self.terms.score(self.theta, row)
        return score, jnp.outer(score, score)


def own_law(model: Model, theta: Params, covariates: Covariates) -> tuple[ModelLaw, Terms]:
    require_model(model)
    law = model.at(theta, covariates)
    return law, Terms(law.program, law.captured)


def convolution_bound(model: Model, theta: Params, target: Target = None, *, covariates: Covariates = None) -> Limit:
    """The best limit law of a regular estimator of `target`(θ): N(0, G·I⁻¹·Gᵀ), for its Jacobian G and information I.

    Every other regular estimator's limit is this one plus independent noise. `influence` of the result is the efficient
    influence function G·I⁻¹·score, and its `meat` is I. Hájek (1970), *A characterization of limiting distributions of
    regular estimates*.

    Args:
        model: A model with a `support` or a `sample`.
        theta: The true parameters.
        target: The function of θ that is estimated. The default is θ itself.
        covariates: A regression's covariates, as in `Model.at`.

    Returns:
        The `Limit` of an efficient estimator.

    Examples:
        >>> import asympt as ap
        >>> from jax.scipy.stats import norm
        >>> normal = ap.Model(lambda mu, y: norm.logpdf(y, mu), support=ap.real)
        >>> ap.theory.convolution_bound(normal, 3.0, lambda mu: mu**2).cov.round(6).tolist()
        [[36.0]]
    """
    law, terms = own_law(model, theta, covariates)
    found, chart = law.expect(_ScoreMoments(terms, law.theta)), law.program.chart
    mean, information = map(np.asarray, found.value)
    if not np.isfinite(information).all():
        raise ValueError("The information is infinite at this `theta`, or cannot be integrated, so there is no bound.")
    basis = tangents(chart, law.theta)
    along = basis.T @ information @ basis
    if np.any(np.abs(mean @ basis) > 1e-5 * np.sqrt(np.diag(along)) + 6 * np.asarray(found.error[0]) @ np.abs(basis)):
        raise ValueError("The score does not have mean 0, as where an edge of the support moves, so no bound applies.")
    if is_singular(along):
        raise ValueError("The information is singular at this `theta`: some parameters are not identified.")
    root = basis @ whitener_of(along).T
    inverse = root @ root.T
    best = make_limit(model, law, terms, Found(law.theta, Status.OK, None, information, information, inverse))
    return best if target is None else best.transform(target)


def cramer_rao_bound(
    model: Model, theta: Params, target: Target = None, *, n: float = 1, covariates: Covariates = None
) -> np.ndarray:
    """G·I⁻¹·Gᵀ/n: the least covariance of an estimator from n rows whose mean is `target`(θ) at every θ.

    For a biased estimator, let `target` be its mean. Rao (1945); Cramér (1946).

    Args:
        model: A model with a `support` or a `sample`.
        theta: The true parameters.
        target: The function of θ that is estimated. The default is θ itself.
        n: The sample size.
        covariates: A regression's covariates, as in `Model.at`.

    Returns:
        The covariance matrix, in the order of the flattened target.

    Examples:
        >>> import asympt as ap
        >>> from jax.scipy.stats import norm
        >>> normal = ap.Model(lambda mu, y: norm.logpdf(y, mu), support=ap.real)
        >>> ap.theory.cramer_rao_bound(normal, 0.0, n=25).round(6).tolist()
        [[0.04]]
    """
    n = number_between(n, "n", 0, np.inf)
    return convolution_bound(model, theta, target, covariates=covariates).cov / n


def positions_of(result: Limit, names: str | Sequence[str], what: str) -> np.ndarray:
    names = [names] if isinstance(names, str) else list(names)
    if not names:
        raise ValueError(f"`{what}` must name some of {result.names[:20]}.")
    return np.concatenate([result.layout.select({name: 0.0}, what)[0] for name in dict.fromkeys(names)])


@dataclass(frozen=True, eq=False)
class EfficientScore:
    """The part of the score for `names` that the other parameters' scores do not explain, and its variance.

    Call it on a row or a data set.

    Attributes:
        names: The parameters of interest.
        information: I₁₁ − I₁₂I₂₂⁻¹I₂₁.
        full_information: I₁₁, which is what there would be if the other parameters were known.
    """

    names: list[str]
    information: np.ndarray
    full_information: np.ndarray
    _function: Influence
    _law: ModelLaw

    def __call__(self, x: Any) -> np.ndarray:
        return on_rows(self._function, self._law, x)

    def __repr__(self) -> str:
        return f"EfficientScore(names={self.names}, information={self.information.tolist()})"


def efficient_score(
    model: Model, theta: Params, interest: str | Sequence[str], *, covariates: Covariates = None
) -> EfficientScore:
    """The efficient score s₁ − I₁₂I₂₂⁻¹s₂ for the parameters named in `interest`, the others being a nuisance.

    Bickel, Klaassen, Ritov and Wellner (1993), *Efficient and adaptive estimation for semiparametric models*.

    Args:
        model: A model with a `support` or a `sample`.
        theta: The true parameters.
        interest: The name of a parameter, or several names.
        covariates: A regression's covariates, as in `Model.at`.

    Returns:
        An `EfficientScore`.

    Examples:
        >>> import asympt as ap
        >>> score = ap.theory.efficient_score(ap.models.normal(), {"mu": 0.0, "sigma": 2.0}, "mu")
        >>> score.information.round(6).tolist()
        [[0.25]]
    """
    best = convolution_bound(model, theta, covariates=covariates)
    chosen, function = positions_of(best, interest, "interest"), best.require_influence()
    block = np.ix_(chosen, chosen)
    if is_singular(best.cov[block]):
        raise ValueError("A constraint ties the parameters in `interest` to each other. Leave one of them out.")
    information = np.linalg.inv(best.cov[block])
    score = Influence(function.terms, function.theta, information @ function.matrix[chosen])
    return EfficientScore([best.names[i] for i in chosen], information, best.meat[block], score, best.law)


def relative_efficiency(a: Limit, b: Limit, parameter: str | Sequence[str] | None = None) -> float:
    """The efficiency of estimator `a` against `b`: b's variance over a's, or how many rows b needs for one of a's.

    For several parameters it is the d-th root of the ratio of determinants. Both must tend to the same value, so use
    `transform` to make them comparable.

    Args:
        a: A result of `limit` or `convolution_bound`.
        b: Another such result.
        parameter: The names of those to compare. A result with just as many parameters is taken whole.

    Returns:
        The efficiency; NaN unless both results are `se_ok`.

    Examples:
        >>> import asympt as ap
        >>> from jax.scipy.stats import norm
        >>> normal = ap.Model(lambda mu, y: norm.logpdf(y, mu), support=ap.real)
        >>> cubic = ap.theory.limit(ap.Equations(lambda mu, y: (y - mu) ** 3), normal.at(0.0), 0.0)
        >>> round(ap.theory.relative_efficiency(cubic, ap.theory.convolution_bound(normal, 0.0)), 6)  # 3²/15
        0.6
    """
    if not isinstance(a, Limit) or not isinstance(b, Limit):
        raise TypeError("`relative_efficiency` compares two results of `limit` or `convolution_bound`.")
    larger, other = (a, b) if a.layout.size >= b.layout.size else (b, a)
    first = np.arange(larger.layout.size) if parameter is None else positions_of(larger, parameter, "parameter")
    if parameter is not None and other.layout.size != len(first):
        second = positions_of(other, parameter, "parameter")
    elif set(other.names) == {larger.names[i] for i in first}:
        second = np.array([other.names.index(larger.names[i]) for i in first])
    else:
        second = np.arange(other.layout.size)
    if len(first) != len(second):
        raise ValueError(f"The estimators have the parameters {a.names} and {b.names}. Choose with `parameter`.")
    i, j = (first, second) if larger is a else (second, first)
    if not (a.se_ok and b.se_ok):
        return np.nan
    slack = 1e-5 * np.sqrt(np.diag(a.cov)[i] + np.diag(b.cov)[j]) + 5 * (a.error[i] + b.error[j])
    if np.any(np.abs(a.flat[i] - b.flat[j]) > slack):
        raise ValueError(f"The estimators tend to different values, {a.flat[i]} and {b.flat[j]}.")
    if is_singular(b.cov[np.ix_(j, j)]):
        raise ValueError("The covariance is singular. Use `parameter` to leave out what is fixed or tied.")
    logs = np.linalg.slogdet(np.stack([a.cov[np.ix_(i, i)], b.cov[np.ix_(j, j)]]))[1]
    return float(np.exp((logs[1] - logs[0]) / len(i)))
