"""Exponential families in their natural parameters."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from .._compiling.closure import Closure, close
from .._compiling.staging import staged
from .._inputs.aliases import Constraints, Params, Row
from .._inputs.layout import ravel
from .._solving.problems import Equations
from .aliases import Support
from .density import flat_parameters
from .model import Model


def _paired(statistic: Callable[..., Any], theta: Params, row: Row) -> tuple[Array, Array]:
    value = statistic(row)
    natural, flat = ravel(theta, "theta")[0], ravel(value, "T(row)")[0]
    if len(flat) != len(natural):
        raise ValueError(f"`T` gives {len(flat)} numbers for {len(natural)} natural parameters")
    if isinstance(theta, dict) and isinstance(value, dict) and theta.keys() != value.keys():
        raise ValueError(f"`T` gives the names {list(value)}, but the parameters are {list(theta)}")
    if isinstance(theta, dict) and len(theta) > 1 and not isinstance(value, dict):
        raise ValueError("with a dict of parameters, `T` must give a dict with the same names")
    return natural, flat


def _logpdf(statistic: Any, cumulant: Any, log_base: Any, theta: Params, row: Row) -> Array:
    natural, value = _paired(statistic, theta, row)
    return jnp.sum(natural * value) - cumulant(theta) + (0.0 if log_base is None else log_base(row))


def _mismatch(family: "ExponentialFamily", theta: Params, row: Row) -> Array:
    return _paired(family.statistic, theta, row)[1] - ravel(jax.grad(family.cumulant)(theta))[0]


@staged
def _derivative(cumulant: Closure, theta: Array, order: int) -> Array:
    return (jax.grad if order == 1 else jax.hessian)(cumulant)(theta)


class ExponentialFamily(Model):
    """The model with log-density θ·T(y) − A(θ) + `log_base`(y), for natural parameters θ.

    The maximum likelihood estimate matches `mean` to the sample mean of T. Brown (1986), *Fundamentals of statistical
    exponential families*.

    Args:
        T: the sufficient statistic, a function of a row that gives a pytree shaped like θ.
        A: the cumulant function of θ.
        log_base: a function of a row. Without it the estimate and its errors are the same, but the log-likelihood
            lacks a constant, and the density may not integrate to one.
        constraints: as for `Model`.
        support: as for `Model`.
        sample: as for `Model`.

    Examples:
        >>> import jax.numpy as jnp, asympt as ap
        >>> poisson = ap.ExponentialFamily(lambda y: y, jnp.exp)
        >>> float(poisson.mean(0.0))
        1.0
    """

    statistic: Callable[..., Any] = eqx.field(static=True)
    cumulant: Callable[..., Any] = eqx.field(static=True)

    def __init__(
        self,
        T: Callable[[Any], Any],
        A: Callable[[Any], Any],
        *,
        log_base: Callable[[Any], Any] | None = None,
        constraints: Constraints = None,
        support: Support = None,
        sample: Callable[..., Any] | None = None,
    ) -> None:
        if not (callable(T) and callable(A) and (log_base is None or callable(log_base))):
            raise TypeError("`T` and `log_base` must be functions of a row, and `A` one of the parameters.")
        logpdf = functools.partial(_logpdf, T, A, log_base)
        super().__init__(logpdf, constraints=constraints, support=support, sample=sample)
        self.statistic, self.cumulant = T, A

    def _cumulant_derivative(self, theta: Params, order: int) -> Array:
        flat, layout = flat_parameters(self, theta)
        of_flat = lambda flat: jnp.reshape(self.cumulant(layout.unravel(flat)), ())
        return _derivative(close(of_flat, flat), flat, order)

    def mean(self, theta: Params) -> Any:
        """E T = ∇A(θ), shaped like θ."""
        return ravel(theta, "theta")[1].unravel(self._cumulant_derivative(theta, 1))

    def covariance(self, theta: Params) -> Array:
        """Cov T = ∇²A(θ), which is also the Fisher information; flat, (d, d)."""
        return self._cumulant_derivative(theta, 2)

    def matching(self) -> Equations:
        """The equations T(y) − ∇A(θ), whose root is the maximum likelihood estimate."""
        return Equations(functools.partial(_mismatch, self), constraints=self.constraints)
