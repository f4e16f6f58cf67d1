"""The law N(0, 1)."""

from jax.scipy.stats import norm

from .._inputs.domains import real
from .base import Law
from .model import Model

_LOCATION = Model(lambda mean, z: norm.logpdf(z, mean), support=real)


def standard_normal() -> Law:
    return _LOCATION.at(0.0)
