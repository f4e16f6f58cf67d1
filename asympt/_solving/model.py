"""A parametric model: a log-density, with what is needed to integrate over it and to draw from it."""

from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx

from .problems import Problem


class Model(Problem):
    """A model given by `logpdf(theta, row)`, the log-density of one observation. θ̂ maximises its sum.

    `support` is the set that the observation, or with `response` that column of the row, ranges over. It
    may be a function of θ, or with `response` of θ and the row. With it, the log-density alone gives the
    expected information and simulated data. `sample(key, theta)`, or with `response`
    `sample(key, theta, row)`, draws one observation, and is used for simulation if it is given.
    """

    support: Any
    response: Any = eqx.field(static=True)
    sample: Callable[..., Any] | None = eqx.field(static=True)

    role: ClassVar[str] = "log-density"
    default_cov: ClassVar[str] = "observed"
    is_likelihood: ClassVar[bool] = True

    def __init__(
        self,
        logpdf: Callable[..., Any],
        *,
        constraints: Any = None,
        support: Any = None,
        response: Any = None,
        sample: Callable[..., Any] | None = None,
    ) -> None:
        self.function, self.constraints = logpdf, constraints
        self.support, self.sample = support, sample
        self.response = tuple(response) if isinstance(response, list) else response

    @property
    def logpdf(self) -> Callable[..., Any]:
        return self.function
