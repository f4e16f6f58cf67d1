"""The most efficient estimator whose influence function is bounded."""

import dataclasses
import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from .._compiling.staging import staged
from .._inputs.aliases import Params, Row
from .._inputs.arguments import number_between
from .._inputs.layout import ravel
from .._laws.aliases import Covariates
from .._laws.base import Request
from .._laws.model import Model
from .._laws.model_law import ModelLaw
from .._solving.problems import Equations
from ._efficiency import convolution_bound
from ._integrands import AtTheta, Terms

_MAX_STEPS = 200


class _Constants(NamedTuple):
    """ψ = `gain`·(score − `centre`), shortened to the bound in the norm of `metric`."""

    centre: Any
    gain: Any
    metric: Any


class _Clipped(AtTheta):
    """What the constants are updated from. With the weight w that shortens ψ: w, w·r and w·rrᵀ for r = s − a."""

    constants: _Constants
    bound: Any
    standardised: bool = eqx.field(static=True)

    def parts(self, row: Row) -> tuple[Array, Array, Array]:
        score, (centre, gain, metric) = self.terms.score(self.theta, row), self.constants
        influence = gain @ (score - centre)
        return score, influence, self.bound * lax.rsqrt(jnp.maximum(influence @ metric @ influence, self.bound**2))

    def __call__(self, row: Row) -> Array:
        score, _, weight = self.parts(row)
        extended = jnp.append(score - self.constants.centre, 1.0)
        moments = (weight * jnp.outer(extended, extended)).ravel()
        return jnp.concatenate([moments, jnp.outer(score, score).ravel()]) if self.standardised else moments


def _updated(law: ModelLaw, clipped: _Clipped) -> tuple[_Constants, Array]:
    """One round of Hampel's iteration towards Eψ = 0 and Eψ·sᵀ = I."""
    size, (centre, _, metric) = len(clipped.theta), clipped.constants
    integral = dataclasses.replace(law, theta=clipped.theta).integral(Request(clipped, 1e-10))
    moments = integral.value[: (size + 1) ** 2].reshape(size + 1, size + 1)
    metric = integral.value[(size + 1) ** 2 :].reshape(size, size) if clipped.standardised else jnp.eye(size)
    centre = centre + moments[-1, :-1] / moments[-1, -1]
    return _Constants(centre, jnp.linalg.inv(moments[:-1, :-1]), metric), jnp.all(law.accurate(integral))


def _solved(law: ModelLaw, clipped: _Clipped) -> _Constants:
    """The constants at `clipped.theta`, with their derivative in it; NaN if there are none."""
    start, unravel = ravel_pytree(clipped.constants)
    theta = lax.stop_gradient(clipped.theta)

    def update(z: Array, theta: Array) -> tuple[Array, tuple[Array, Array]]:
        constants, accurate = _updated(law, dataclasses.replace(clipped, constants=unravel(z), theta=theta))
        return ravel_pytree(constants)[0], (ravel_pytree(constants)[0], accurate)

    def unit_of(z: Array) -> Array:
        spread, size = (jnp.sqrt(jnp.abs(jnp.diag(matrix))) for matrix in unravel(z)[1:])
        return ravel_pytree((1 / spread, jnp.outer(spread, spread), jnp.outer(size, size)))[0]

    def advance(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        z, _, _, count = state
        (in_z, in_theta), (plain, accurate) = jax.jacfwd(update, (0, 1), has_aux=True)(z, theta)
        unit = unit_of(plain)
        system = jnp.eye(len(z)) - in_z * unit[None, :] / unit[:, None]
        moves = jnp.linalg.solve(system, jnp.column_stack([plain - z, in_theta]) / unit[:, None])
        length = jnp.max(jnp.abs(moves[:, 0]))
        # The plain round is slow but safe, and Newton's step takes over when it is short.
        near = (jnp.max(jnp.abs(plain - z) / unit) < 0.05) & jnp.isfinite(length)
        z = jnp.where(near, z + unit * moves[:, 0] / jnp.maximum(1.0, 4 * length), plain)
        length = jnp.where(accurate & jnp.all(jnp.isfinite(z)), jnp.where(near, length, 1.0), np.nan)
        return z, unit[:, None] * moves[:, 1:], length, count + 1

    first = start, jnp.zeros((len(start), len(theta))), jnp.ones(()), jnp.array(0)
    z, slope, length, _ = lax.while_loop(lambda state: (state[2] > 1e-7) & (state[3] < _MAX_STEPS), advance, first)
    return unravel(jnp.where(length <= 1e-7, z, np.nan) + slope @ (clipped.theta - theta))


_solved_once = staged(_solved)


def _bounded_score(law: ModelLaw, clipped: _Clipped, theta: Params, row: Row) -> Array:
    clipped = dataclasses.replace(clipped, theta=jnp.asarray(ravel(theta)[0]))
    shapes = law.row
    if isinstance(shapes, dict):
        row = {name: row.get(name, np.zeros(shape.shape)) for name, shape in shapes.items()}
    _, influence, weight = dataclasses.replace(clipped, constants=_solved(law, clipped)).parts(row)
    return weight * influence


def optimal_b_robust(
    model: Model, theta: Params, bound: float, *, standardised: bool = False, covariates: Covariates = None
) -> Equations:
    """The estimator of least total variance among those that are consistent for the model and have ‖IF‖ ≤ `bound`.

    Its equations are ψ = z·min(1, `bound`/‖z‖) with z = A·(score − a), where A and a are solved for at each θ so that
    Eψ = 0 and Eψ·scoreᵀ = I. Hampel, Ronchetti, Rousseeuw and Stahel (1986), *Robust statistics*, §4.3.

    Args:
        model: A model with a `support`, and only intervals as constraints.
        theta: Where the bound is checked and the solving starts.
        bound: The largest norm of the influence function IF.
        standardised: Whether the norm is that of the information, which is free of units and needs `bound` > √d.
            Otherwise it is Euclidean.
        covariates: A regression's covariates, as in `Model.at`.

    Returns:
        `Equations` for `ap.fit` or `limit`.

    Examples:
        >>> import asympt as ap
        >>> from jax.scipy.stats import norm
        >>> normal = ap.Model(lambda mu, y: norm.logpdf(y, mu), support=ap.real)
        >>> huber = ap.theory.optimal_b_robust(normal, 0.0, 1.5)
        >>> round(float(huber.function(0.0, 100.0)[0]), 6)  # At a far row, ψ is the bound.
        1.5
    """
    bound = number_between(bound, "bound", 0, np.inf)
    best = convolution_bound(model, theta, covariates=covariates)
    law, size = best.law, best.layout.size
    if law.density is None or not law.program.chart.is_identity:
        raise ValueError("The optimal estimator needs a model with a `support`, and only intervals as constraints.")
    start = _Constants(np.zeros(size), best.cov, best.meat if standardised else np.eye(size))
    clipped = _Clipped(Terms(law.program, law.captured), law.theta, start, np.float64(bound), bool(standardised))
    constants = jax.tree.map(np.asarray, _solved_once(law, clipped))
    if not np.isfinite(constants.gain).all():
        raise ValueError(f"No consistent estimator has an influence as small as {bound:g} here. Raise `bound`.")
    psi = functools.partial(_bounded_score, law, dataclasses.replace(clipped, constants=constants))
    return Equations(psi, constraints=model.constraints)
