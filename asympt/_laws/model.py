"""A parametric model: a log-density, with what is needed to integrate over it and to draw from it."""

from collections.abc import Callable
from typing import Any

from .._inputs.aliases import Constraints, Params
from .aliases import Covariates, Support
from .definition import Definition
from .draws import simulate
from .model_law import ModelLaw, law_of


class Model(Definition):
    """A model given by `logpdf(theta, row)`, the log-density of one observation. θ̂ maximises its sum.

    With `support`, the log-density alone gives the expected information and simulated data. The functions are traced
    at every call that uses the model, so they see the present values of whatever they read.

    Args:
        logpdf: a JAX function of the parameters and one row, which gives one number.
        constraints: a domain such as `ap.positive`, or a dict of them by the parameters' names.
        support: the set that the observation, or with `response` that column, ranges over. It may be a function of
            θ, or with `response` of θ and the row.
        response: the name of the column that is random given the others, or a list of names.
        sample: `sample(key, theta)`, or with `response` `sample(key, theta, row)`, draws one observation. If it is
            given, it is used for simulation.

    Examples:
        >>> import jax.numpy as jnp, asympt as ap
        >>> model = ap.Model(lambda rate, y: jnp.log(rate) - rate * y, constraints=ap.positive, support=ap.positive)
        >>> round(float(ap.fit(model, [1.0, 2.0, 3.0, 2.0], 1.0).params), 6)
        0.5
    """

    def __init__(
        self,
        logpdf: Callable[..., Any],
        *,
        constraints: Constraints = None,
        support: Support = None,
        response: Any = None,
        sample: Callable[..., Any] | None = None,
    ) -> None:
        if sample is not None and not callable(sample):
            raise TypeError(f"`sample` must be a function of (key, theta), not {sample!r}.")
        self.function, self.constraints = logpdf, constraints
        self.support, self.sample = support, sample
        self.response = tuple(response) if isinstance(response, list) else response

    def simulate(self, key: Any, theta: Params, n: Any) -> Any:
        """Draws a data set, by `sample` or else by numerical inversion of the log-density.

        A density that does not integrate to 1 raises, or under a JAX transformation gives NaN.

        Args:
            key: a JAX random key.
            theta: the parameters.
            n: the number of observations. With `response` it is a data set, which need not have that column yet.

        Returns:
            `n` independent observations, or the data set with the response drawn given the other columns.

        Examples:
            >>> import jax, asympt as ap
            >>> model = ap.Model(lambda mu, y: jax.scipy.stats.norm.logpdf(y, mu), support=ap.real)
            >>> model.simulate(jax.random.key(0), 1.0, 5).shape
            (5,)
        """
        return simulate(self, key, theta, n)

    def at(self, theta: Params, covariates: Covariates = None) -> ModelLaw:
        """The law of one row under `theta`, for the functions of `asympt.theory`.

        Args:
            theta: the parameters.
            covariates: for a regression, a design (any data set), a law of rows, or a dict from column names to
                independent laws, constants, and lists of those for vectors, such as `{"x": [1.0, normal.at(0.0)]}`.

        Returns:
            A `Law`, which keeps the model's functions as they are now.

        Examples:
            >>> import jax, asympt as ap
            >>> model = ap.Model(lambda mu, y: jax.scipy.stats.norm.logpdf(y, mu), support=ap.real)
            >>> round(float(model.at(1.0).expect(lambda y: y**2).value), 6)
            2.0
        """
        return law_of(self, theta, covariates)


def require_model(model: Any) -> None:
    if not isinstance(model, Model):
        raise TypeError(f"`model` must be an ap.Model, not {type(model).__name__}.")
