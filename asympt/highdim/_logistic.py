"""The limit of the logistic maximum-likelihood estimate when p/n → κ."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._inputs.arguments import number_between

_NODES = 257
_NORMAL = np.linspace(-8, 8, 65)
_NORMAL_WEIGHTS = np.exp(-(_NORMAL**2) / 2) / np.exp(-(_NORMAL**2) / 2).sum()
_OUTCOMES = np.array([[0.0], [1.0]])
_MAX_SIGNAL = 100.0
_MAX_INTERCEPT = 12.0


class LogisticLimit(NamedTuple):
    """With covariates N(0, 1/n), β̂ⱼ is about N(`alpha`·βⱼ, `sigma`²).

    Attributes:
        alpha: The inflation α of the MLE.
        sigma: Its standard deviation σ.
        lam: λ, the limit of tr(Hessian⁻¹)/n.
        kappa: κ, the limit of p/n.
        gamma: The signal strength γ.
        intercept: The true logit at the covariates' mean.
        fitted_intercept: The limit of its estimate.
    """

    alpha: Any
    sigma: Any
    lam: Any
    kappa: Any
    gamma: Any
    intercept: Any
    fitted_intercept: Any

    @property
    def lr_scale(self) -> Any:
        """κσ²/λ: twice the log-likelihood ratio for k null coefficients tends to this times χ²ₖ."""
        return self.kappa * self.sigma**2 / self.lam


def _sinh_grid(centre: float, step: float, reach: float, nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights that resolve features of width `step` at the centre, and wider ones out to `reach`."""
    t = np.linspace(-1, 1, nodes) * np.arcsinh(reach / step)
    return centre + step * np.sinh(t), step * np.cosh(t) * (t[1] - t[0])


def _residuals(limit: LogisticLimit, nodes: int = _NODES) -> np.ndarray:
    """The four fixed-point equations, each scaled to be of order 1.

    A row's leave-one-out logit S is normal, and its fitted logit u solves S = u − λ(y − expit(u)). The
    integral runs over u, so that this equation need never be solved.
    """
    from scipy.special import expit

    alpha, sigma, lam, kappa, gamma, intercept, centre = limit
    noise = np.sqrt(kappa) * sigma
    spread = np.hypot(alpha * gamma, noise)
    u, du = _sinh_grid(centre / (1 + spread**2 / 4), 2 * min(spread, 2), 10 * spread + abs(centre), nodes)
    fitted = expit(u)
    residual, stretch = np.stack([-fitted, expit(-u)]), 1 + lam * fitted * expit(-u)
    z = (u - lam * residual - centre) / spread
    mass = np.exp(-z * z / 2) * stretch * du / (spread * math.sqrt(2 * math.pi))
    # The true logit given S is normal too.
    sign = 2 * _OUTCOMES - 1
    logits = intercept + gamma / spread * (alpha * gamma * z[..., None] + noise * _NORMAL)
    chance = expit(sign[..., None] * logits)
    seen, slope = mass * (chance @ _NORMAL_WEIGHTS), mass * ((chance * (1 - chance)) @ _NORMAL_WEIGHTS)
    shrinkage = np.sum(seen * (1 - 1 / stretch))
    return np.array(
        [
            # Stein's identity takes a factor γ out of E[true logit·residual] = 0, so it also holds at γ = 0.
            np.log(lam * np.sum(slope * np.abs(residual)) / (alpha * shrinkage)),
            np.log(lam**2 * np.sum(seen * residual**2) / (kappa * sigma) ** 2),
            np.log(shrinkage / kappa),
            np.log(np.sum(seen[1] * residual[1]) / np.sum(seen[0] * fitted)),
        ]
    )


def _solve(limit_at: Callable[[np.ndarray], LogisticLimit], v: np.ndarray, sign: float) -> LogisticLimit | None:
    """Solves for v = (log α, log σ, log λ, an intercept), where the last residual rises with `sign`·intercept."""
    from scipy import optimize

    with np.errstate(all="ignore"):
        # The plain fixed-point iteration is slow but converges from anywhere, and leads Newton's method in.
        for steps in (4, 16, 64, 256):
            for _ in range(steps):
                v = v + np.clip(_residuals(limit_at(v)) * [1, 0.5, -1, -sign], -1, 1)
            found = optimize.root(lambda v: _residuals(limit_at(v)), v, options={"xtol": 1e-12, "factor": 1.0})
            limit = limit_at(found.x)
            # Far out, the quadrature's own error can make a root.
            if np.all(np.abs(_residuals(limit, 3 * _NODES)) < 1e-8):
                return LogisticLimit(*map(float, limit))
    return None


def logistic_boundary(gamma: float, *, intercept: float = 0.0) -> float:
    """The κ = p/n beyond which the data are almost surely separated, so that no logistic MLE exists.

    It is min over t of E (Z − t₀Y − t₁YX)₊², with X and Z standard normal and Y = ±1 with logit
    `intercept` + `gamma`·X. Candès and Sur (2020), *The phase transition for the existence of the maximum
    likelihood estimate in high-dimensional logistic regression*.

    Args:
        gamma: The signal strength γ, which is the standard deviation of the true logits; at most 100.
        intercept: The true logit at the covariates' mean, within ±12.

    Returns:
        The boundary in κ.

    Examples:
        >>> import asympt as ap
        >>> round(ap.highdim.logistic_boundary(0.0), 6)
        0.5
    """
    from scipy import optimize, special

    gamma = number_between(gamma, "gamma", 0, _MAX_SIGNAL, closed=True)
    intercept = number_between(intercept, "intercept", -_MAX_INTERCEPT, _MAX_INTERCEPT, closed=True)
    centre = -intercept * gamma / (1 + gamma**2)
    x, dx = _sinh_grid(centre, 1 / (1 + gamma), 10 + abs(centre), _NODES)
    sign = 2 * _OUTCOMES - 1
    mass = np.exp(-x * x / 2) / math.sqrt(2 * math.pi) * dx * special.expit(sign * (intercept + gamma * x))
    design = sign * np.stack([np.ones_like(x), (1 + gamma) * (x - centre)])[:, None, :]

    def log_value(t: np.ndarray) -> tuple[float, np.ndarray]:
        a = -np.tensordot(t, design, 1)
        below, density = special.ndtr(a), np.exp(-a * a / 2) / math.sqrt(2 * math.pi)
        value = np.sum(mass * ((1 + a * a) * below + a * density))
        return np.log(value), -2 * np.tensordot(design, mass * (a * below + density)) / value

    return float(np.exp(optimize.minimize(log_value, np.zeros(2), jac=True, options={"gtol": 1e-8}).fun))


def logistic_limit(kappa: float, gamma: float, *, intercept: float = 0.0) -> LogisticLimit:
    """The limit (α, σ, λ) of the logistic MLE with Gaussian covariates, p/n → `kappa` and Var(xᵀβ) → `gamma`².

    With ρ(t) = log(1 + eᵗ), T = intercept + γZ₁, Y ~ Bernoulli(ρ′(T)), S = b + αγZ₁ + √κσZ₂ and
    U = prox_{λρ}(S + λY), the residual R = Y − ρ′(U) satisfies

        λ²·E R² = κ²σ²,    E Z₁R = 0,    E 1/(1 + λρ″(U)) = 1 − κ,    E R = 0.

    Sur and Candès (2019), *A modern maximum-likelihood theory for high-dimensional logistic regression*. The
    last equation, for the fitted intercept b, is the conjecture of Zhao, Sur and Candès (2022).

    Args:
        kappa: The limit of p/n, below `logistic_boundary`.
        gamma: The signal strength γ, which is the standard deviation of the true logits; at most 100.
        intercept: The true logit at the covariates' mean, within ±12.

    Returns:
        A `LogisticLimit`.

    Examples:
        >>> import asympt as ap
        >>> round(ap.highdim.logistic_limit(0.2, 5**0.5).alpha, 3)
        1.499
    """
    kappa, boundary = number_between(kappa, "kappa", 0, 1), logistic_boundary(gamma, intercept=intercept)
    if kappa >= boundary:
        raise ValueError(f"No MLE exists at kappa = {kappa:g}: with gamma = {gamma:g} it must be below {boundary:.6g}.")
    growth = 1 / math.sqrt(1 - kappa / boundary)
    start = np.array([*np.log([growth, 2 * growth, 4 * kappa * growth]), growth * intercept])
    limit = _solve(lambda v: LogisticLimit._make([*np.exp(v[:3]), kappa, gamma, intercept, v[3]]), start, -1.0)
    if limit is None:
        raise ValueError(f"The limit could not be resolved at kappa = {kappa:g}; it diverges at {boundary:.6g}.")
    return limit


def limit_from_logits(kappa: float, centre: float, spread: float) -> LogisticLimit | None:
    """The limit in which leave-one-out logits have this mean and standard deviation, or γ = 0 if they vary less."""

    def limit_at(v: np.ndarray) -> LogisticLimit:
        alpha, sigma, lam = np.exp(v[:3])
        gamma = np.sqrt(np.maximum(spread**2 - kappa * sigma**2, 0.0)) / alpha
        return LogisticLimit(alpha, sigma, lam, kappa, gamma, v[3], centre)

    growth = math.hypot(1, kappa * spread)
    return _solve(limit_at, np.array([*np.log([growth, 2 * growth, 4 * kappa * growth]), centre / growth]), 1.0)
