"""Instrumental variables, and average treatment effects by inverse probability weighting."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._inputs.aliases import ColumnName, Params, Row
from ._ready import ReadyEquations, ReadyMoments, Start, one_of, predictor
from ._rough import least_squares, or_else


def iv(
    y: ColumnName = "y", x: ColumnName = "x", z: ColumnName = "z", *, steps: int | str = 1, centred: bool = True
) -> ReadyMoments:
    """The moments z·(y − xᵀ`beta`).

    One step is two-stage least squares. `steps=2` is efficient GMM with a J test. Wooldridge (2010), *Econometric
    analysis of cross section and panel data*, chapters 5 and 8.

    Args:
        y: The column of the response.
        x: The column of covariates, a vector in each row. It has an intercept only if you give it one.
        z: The column of instruments, which include the exogenous columns of x.
        steps: As for `Moments`.
        centred: As for `Moments`.

    Returns:
        `Moments` with the parameter `beta`.

    Examples:
        >>> import asympt as ap
        >>> model = ap.models.iv()
        >>> data = {"y": [1.0, 3.0, 7.0, 9.0], "x": [1, 2, 3, 4], "z": [1, 1, 1, 1]}
        >>> fit = ap.fit(model, data, model.start)
        >>> [round(float(b), 3) for b in fit.params["beta"]]  # Σzy/Σzx
        [2.0]
    """
    return ReadyMoments(
        "Instrumental variables",
        lambda theta, row: row[y] - predictor(theta["beta"], row, x),
        Start(lambda y, x, _: {"beta": least_squares(y, x)}, (y,), (x, z)),
        instruments=[z],
        steps=steps,
        centred=centred,
    )


def _propensity(theta: Params, row: Row, treatment: Any, x: Any) -> tuple[Array, Array, Array]:
    """The logistic score, and the row's weights (1 − a)/(1 − p) and a/p."""
    a, eta = row[treatment], predictor(theta["propensity"], row, x)
    inverse = 1 + jnp.exp((1 - 2 * a) * eta)
    return row[x] * (a - jax.nn.sigmoid(eta)), (1 - a) * inverse, a * inverse


def _naive_effect(y: Any, a: Any, x: Any) -> dict[str, Any]:
    mu0, mu1 = (y @ arm / or_else(arm.sum()) for arm in (1 - a, a))
    return {"propensity": np.zeros(x.shape[1]), "mu0": mu0, "mu1": mu1, "ate": mu1 - mu0}


def ipw(y: ColumnName = "y", x: ColumnName = "x", *, treatment: ColumnName = "a") -> ReadyEquations:
    """The average treatment effect `ate` = `mu1` − `mu0`, from means weighted by the inverse propensity.

    The propensity p is logistic in xᵀ`propensity`, and the means solve Σ a(y − mu1)/p = 0 and
    Σ (1 − a)(y − mu0)/(1 − p) = 0. All are stacked, so the errors allow for the estimated weights. Lunceford
    and Davidian (2004), *Stratification and weighting via the propensity score*.

    Args:
        y: The column of the response.
        x: The column of covariates, a vector in each row. It has an intercept only if you give it one.
        treatment: The column of the treatment a, coded 0 or 1.

    Returns:
        `Equations` with the parameters `propensity`, `mu0`, `mu1` and `ate`.

    Examples:
        >>> import asympt as ap
        >>> model = ap.models.ipw()
        >>> data = {"y": [1.0, 3.0, 4.0, 6.0], "a": [0, 0, 1, 1], "x": [1, 1, 1, 1]}
        >>> fit = ap.fit(model, data, model.start)
        >>> round(float(fit.params["ate"]), 3)
        3.0
    """

    def equations(theta: Params, row: Row) -> dict[str, Array]:
        score, w0, w1 = _propensity(theta, row, treatment, x)
        means = {"mu0": w0 * (row[y] - theta["mu0"]), "mu1": w1 * (row[y] - theta["mu1"])}
        return {"propensity": score, **means, "ate": theta["mu1"] - theta["mu0"] - theta["ate"]}

    return ReadyEquations("IPW", equations, Start(_naive_effect, (y, treatment), (x,)), [one_of(treatment, (0, 1))])


def aipw(
    y: ColumnName = "y", x: ColumnName = "x", *, treatment: ColumnName = "a", outcome: ColumnName | None = None
) -> ReadyEquations:
    """As `ipw`, augmented so that it is consistent if either the propensity or the outcome model is right.

    m₀ and m₁ are least-squares fits to each arm, with coefficients `beta0` and `beta1` on the vector `outcome`,
    by default x. Then `mu1` is the mean of m₁ + a(y − m₁)/p, and `mu0` likewise. Robins, Rotnitzky and Zhao
    (1994), *Estimation of regression coefficients when some regressors are not always observed*.

    Args:
        y: The column of the response.
        x: The column of covariates, a vector in each row. It has an intercept only if you give it one.
        treatment: The column of the treatment a, coded 0 or 1.
        outcome: The column of the outcome model's covariates.

    Returns:
        `Equations` with the parameters of `ipw`, and `beta0` and `beta1`.

    Examples:
        >>> import asympt as ap
        >>> model = ap.models.aipw()
        >>> data = {"y": [1.0, 3.0, 4.0, 6.0], "a": [0, 0, 1, 1], "x": [1, 1, 1, 1]}
        >>> fit = ap.fit(model, data, model.start)
        >>> round(float(fit.params["ate"]), 3)
        3.0
    """
    v = x if outcome is None else outcome

    def equations(theta: Params, row: Row) -> dict[str, Array]:
        score, *weights = _propensity(theta, row, treatment, x)
        found = {"propensity": score, "ate": theta["mu1"] - theta["mu0"] - theta["ate"]}
        for arm, weight in enumerate(weights):
            expected = predictor(theta[f"beta{arm}"], row, v)
            found[f"beta{arm}"] = (row[treatment] == arm) * (row[y] - expected) * row[v]
            found[f"mu{arm}"] = expected + weight * (row[y] - expected) - theta[f"mu{arm}"]
        return found

    def start(y: Any, a: Any, x: Any, v: Any) -> dict[str, Any]:
        return {**_naive_effect(y, a, x), "beta0": least_squares(y, v, 1 - a), "beta1": least_squares(y, v, a)}

    return ReadyEquations("AIPW", equations, Start(start, (y, treatment), (x, v)), [one_of(treatment, (0, 1))])
