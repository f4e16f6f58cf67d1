"""How many roots the likelihood equation of a location model has in a large sample."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._inputs.aliases import Params, Row
from .._inputs.arguments import whole_number
from .._inputs.domains import Interval
from .._laws.base import RowFunction
from .._laws.model import Model
from .._risk.grids import map_rows
from ._efficiency import convolution_bound
from ._integrands import Influence
from ._limit_result import Limit

# Distances, in standard deviations of one row's estimate: of a row from θ, and of θ from the truth.
_OFFSETS, _FAR = np.geomspace(1e-4, 1e4, 2048), 2.0 ** np.arange(44)


class Roots(NamedTuple):
    """The law of the number of roots of a likelihood equation.

    Attributes:
        false_maxima: The mean number of false local maxima. It is Poisson, and each brings a minimum with it.
        probability_of_one: The probability that there is just one root.
    """

    false_maxima: float
    probability_of_one: float


class _Beyond(RowFunction):
    edge: Any
    side: Any

    def __call__(self, row: Row) -> Array:
        return jnp.sum(self.side * (row - self.edge) > 0).astype(float)

    def knots(self, row: Row, position: int) -> Array:
        return jnp.reshape(self.edge, 1)


def _outliers(best: Limit, n: int, side: float) -> float:
    """The expected number of rows on one side that are far enough out to have a maximum of their own."""
    from scipy.optimize import brentq

    law, terms, unit = best.law, best.require_influence().terms, math.sqrt(best.cov[0, 0])
    score = lambda distance: Influence(terms, best.flat + side * distance, np.full((1, 1), side))
    pull = lambda offsets, at=0.0: np.asarray(map_rows(score(at), best.flat + side * (at + offsets)))[:, 0]
    offsets = unit * _OFFSETS
    pulls = pull(offsets)
    middle = slice(len(offsets) // 4, -len(offsets) // 3)
    if not np.allclose(pull(offsets, unit)[middle], pulls[middle], 1e-6, 1e-6 / unit, equal_nan=True):
        raise ValueError("This needs a location model, whose log-density depends only on y − θ.")
    peak = int(np.nanargmax(pulls))
    if not pulls[peak] > (1 + 1e-9) * pulls[-1]:
        return 0.0
    offsets = np.linspace(offsets[max(peak - 1, 0)], offsets[peak + 1], len(offsets))
    pulls = pull(offsets)
    # The other rows pull θ back with n − 1 times the expected score, and one outlier pulls it out by at most its peak.
    restoring = lambda distance: -(n - 1) * float(law.expect(score(distance)).value[0]) / pulls.max()
    held = False
    for distance in unit * _FAR:
        force = restoring(distance)
        if force < 0:
            raise ValueError("The expected score has several roots, so every large sample has false maxima.")
        if held and force < 1:
            edge = brentq(lambda at: restoring(at) - 1, distance / 2, distance, rtol=1e-10) + offsets[pulls.argmax()]
            return n * float(law.expect(_Beyond(best.flat[0] + side * edge, np.float64(side))).value)
        held |= force >= 1
    if not held or np.isnan(force):
        raise ValueError("The expected score could not be followed far enough. Try another `n`.")
    return 0.0


def score_roots(model: Model, theta: Params, *, n: int = 10**7) -> Roots:
    """The law of the number of roots of a location model's likelihood equation, for a large `n`.

    A row has a false maximum beside it if it lies so far out that the peak of its own score outweighs the expected
    score of all the others. Such rows are rare, so their number is Poisson. Its mean tends to 1/π for Cauchy data,
    and to 0 for lighter tails. Reeds (1985), *Asymptotic number of roots of Cauchy location likelihood equations*.

    Args:
        model: A location model of one number, with one parameter and `support=ap.real`.
        theta: The true parameters.
        n: The sample size.

    Returns:
        A `Roots`.

    Examples:
        >>> import jax, asympt as ap
        >>> cauchy = ap.Model(lambda mu, y: jax.scipy.stats.cauchy.logpdf(y, mu), support=ap.real)
        >>> round(ap.theory.score_roots(cauchy, 0.0).false_maxima, 2)
        0.32
    """
    n, best = whole_number(n, "n", 10), convolution_bound(model, theta)
    on_line = isinstance(model.support, Interval) and np.isinf([model.support.lower, model.support.upper]).all()
    if best.layout.size != 1 or not on_line or model.response is not None:
        raise ValueError("This needs a location model of one number, with one parameter and support=ap.real.")
    mean = _outliers(best, n, 1.0) + _outliers(best, n, -1.0)
    return Roots(mean, math.exp(-mean))
