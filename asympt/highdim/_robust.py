"""The limiting risk of an M-estimator of regression when p/n → κ."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._compiling.closure import Closure, close
from .._compiling.staging import staged
from .._derivatives.mistakes import must_trace
from .._inputs.aliases import Row
from .._inputs.arguments import number_between
from .._laws.base import Law, Request, RowFunction
from .._laws.standard_normal import standard_normal
from .._numerics.iterations import bisect

_Z = np.linspace(-7, 7, 141)
_WEIGHTS = np.exp(-(_Z**2) / 2) / np.exp(-(_Z**2) / 2).sum()
_CHUNK = 512


class RobustLimit(NamedTuple):
    """The limit of a robust regression with p/n → κ.

    Attributes:
        risk: The limit of (β̂ − β)ᵀΣ(β̂ − β), for covariates N(0, Σ).
        c: The scale of the proximal map.
    """

    risk: float
    c: float


class _SquaredSlope(RowFunction):
    rho: Closure

    def __call__(self, row: Row) -> Array:
        return jax.grad(self.rho)(jnp.asarray(row, float)) ** 2


class _Shrinkage(RowFunction):
    """Given the noise ε, the means over Z of Z·D and D², where D = z − prox_{cρ}(z) at z = ε + r·Z."""

    rho: Closure
    r: Any
    c: Any

    def __call__(self, row: Row) -> Array:
        psi, z = jax.vmap(jax.grad(self.rho)), row + self.r * _Z
        widest = jnp.sign(z) * jnp.minimum(jnp.abs(z), self.c * jnp.abs(psi(z)))

        # D = c·ψ(z − D). Bisection needs no second derivative, which |x| and Huber's loss lack.
        d = bisect(lambda d: (self.c * psi(z - d) - d) * jnp.sign(z) > 0, 0.0, widest, 48)
        return jnp.stack([_WEIGHTS @ (_Z * d), _WEIGHTS @ d**2])


@staged
def _weighted(shrinkage: _Shrinkage, noise: Any, weights: Any) -> Array:
    return weights @ jax.vmap(shrinkage)(noise)


@staged
def _slopes(rho: Closure, x: Any) -> Array:
    return jax.vmap(jax.grad(rho))(x)


def _solve(rho: Closure, kappa: float, noise: np.ndarray, weights: np.ndarray, start: np.ndarray) -> np.ndarray:
    """log r and log c."""
    from scipy import optimize

    spare = -len(noise) % _CHUNK
    chunks = np.pad(noise, (0, spare), "edge").reshape(-1, _CHUNK), np.pad(weights, (0, spare)).reshape(-1, _CHUNK)

    def residuals(v: np.ndarray) -> np.ndarray:
        r, c = np.exp(v)
        slope, square = np.sum([_weighted(_Shrinkage(rho, r, c), *chunk) for chunk in zip(*chunks, strict=True)], 0)
        # By Stein's identity E[Z·D]/r is 1 − E prox′.
        return np.log([square / (kappa * r * r), slope / (kappa * r)])

    with np.errstate(all="ignore"):
        for _ in range(8):
            found = optimize.root(residuals, start, options={"xtol": 1e-10, "factor": 1.0, "eps": 1e-10})
            if np.all(np.abs(found.fun) < 1e-7):
                return np.asarray(found.x)
            for _ in range(10):
                spread, size = np.clip(np.nan_to_num(residuals(start)), -4, 4)
                start = start + np.array([(spread - 2 * size) / 2, -size])
    raise ValueError("The equations for the risk have no solution that could be found. Is it finite and positive?")


def robust_limit(rho: Callable[[Any], Any], kappa: float, noise: Law | None = None) -> RobustLimit:
    """The risk r² of the β̂ that minimises Σρ(yᵢ − xᵢᵀβ), for Gaussian covariates and p/n → `kappa` < 1.

    With z = ε + r·Z for a standard normal Z,

        E prox′_{cρ}(z) = 1 − κ,    E (z − prox_{cρ}(z))² = κ·r².

    Least squares gives Var ε·κ/(1 − κ). El Karoui, Bean, Bickel, Lim and Yu (2013), *On robust regression with
    high-dimensional predictors*.

    Args:
        rho: The loss of one residual. It must be convex, with its minimum at 0.
        kappa: The limit of p/n.
        noise: The law of the errors ε, by default N(0, 1).

    Returns:
        A result with r² as `risk`, and the scale `c` of the proximal map.

    Examples:
        >>> import asympt as ap
        >>> round(ap.highdim.robust_limit(lambda e: e**2, 0.2).risk, 4)
        0.25
    """
    kappa, noise = number_between(kappa, "kappa", 0, 1), standard_normal() if noise is None else noise
    if not isinstance(noise, Law) or getattr(noise.row, "shape", None) != () or not noise.exact:
        raise TypeError("`noise` must be the law of one number, such as model.at(theta) for a model with a `support`.")
    with must_trace("function `rho`"):
        loss = close(rho, 1.0)
    if getattr(loss.shapes, "shape", None) != ():
        raise ValueError("`rho` must return one number for one residual.")
    x = 1e-12 * np.sinh(np.linspace(-56, 56, 2000))
    psi = np.asarray(_slopes(loss, x))
    x, psi = x[np.isfinite(psi)], psi[np.isfinite(psi)]
    rises = np.all(np.diff(psi) >= -1e-9 * np.abs(psi[1:]) - 1e-15) and np.all(psi * np.sign(x) >= -1e-15)
    if not (len(psi) and rises and psi[0] < 0 < psi[-1]):
        raise ValueError("`rho` must be convex, with its minimum at 0. A loss that levels off is not covered.")
    values, weights, finite = noise.rows(_SquaredSlope(loss))
    if not finite:
        raise ValueError("The slope of `rho` has no finite variance under `noise`, so the risk is infinite.")
    order = np.argsort(np.abs(values))
    scale = float(np.abs(values)[order][np.searchsorted(np.cumsum(weights[order]), 0.7)]) or 1.0
    # The start is the solution for the least-squares loss that has the same slope at the noise's scale.
    pull = np.interp(scale, x, psi) or psi[psi > 0][0]
    start = np.log([scale * math.sqrt(kappa / (1 - kappa)), kappa / (1 - kappa) * scale / pull])
    for _ in range(2):
        values, weights = noise.nodes(Request(_Shrinkage(loss, *np.exp(start)), 1e-6))
        start = _solve(loss, kappa, np.asarray(values, float), weights, start)
    return RobustLimit(float(np.exp(2 * start[0])), float(np.exp(start[1])))
