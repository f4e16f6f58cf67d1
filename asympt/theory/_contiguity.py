"""Whether local alternatives are contiguous to the null."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .._inputs.aliases import Params, Shift
from .._inputs.arguments import number_between
from .._laws.aliases import Covariates
from .._laws.model import Model
from .._reporting.report import Report
from ._divergences import Half, half_under
from ._efficiency import own_law
from ._local import alternatives, moved, one_shift
from ._sources import sample_sizes
from ._summaries import EVIDENCE, Summarised


@dataclass(frozen=True, eq=False, repr=False)
class Contiguity(Summarised):
    """Whether the null Pₙ and the alternative Qₙ are contiguous. `mutual` says whether they are so both ways.

    Attributes:
        n: The sample sizes.
        affinity: ∫√(dPₙdQₙ) at each size.
        mean_ratio: The mean of dQₙ/dPₙ under Pₙ at each size.
        mean_inverse_ratio: The mean of dPₙ/dQₙ under Qₙ at each size.
        contiguous: Whether Qₙ ◁ Pₙ, so that what is negligible under the null is so under the alternative.
        reverse: Whether Pₙ ◁ Qₙ.
    """

    n: np.ndarray
    affinity: np.ndarray
    mean_ratio: np.ndarray
    mean_inverse_ratio: np.ndarray
    contiguous: bool
    reverse: bool

    @property
    def mutual(self) -> bool:
        return self.contiguous and self.reverse

    def summary(self) -> Report:
        title = f"Alternative contiguous to the null: {self.contiguous}; the reverse: {self.reverse}"
        rows = list(zip(self.n, self.affinity, self.mean_ratio, self.mean_inverse_ratio, strict=True))
        return Report([title], ["n", "affinity", "E dQ/dP", "E dP/dQ"], rows, [EVIDENCE])


def contiguity(
    model: Model,
    theta0: Params,
    h: Shift,
    *,
    rate: float = 0.5,
    n: Sequence[int] = (10**4, 10**6, 10**8),
    covariates: Covariates = None,
) -> Contiguity:
    """Whether samples under θ₀ + h/n^`rate` and under θ₀ are contiguous, by integration over one row.

    By Le Cam's first lemma Qₙ ◁ Pₙ if and only if the limit of dQₙ/dPₙ under Pₙ has mean 1. For independent rows
    that is so when nH² stays bounded and Qₙ loses no mass to rows whose ratio is huge, which is checked at the two
    largest `n`. Oosterhoff and van Zwet (1979), *A note on contiguity and Hellinger distance*.

    Args:
        model: A model with a `support` or a `sample`.
        theta0: The parameters θ₀.
        h: One shift, shaped like θ₀ or as a dict of some names.
        rate: The power of n at which the shift shrinks.
        n: At least two sample sizes.
        covariates: A regression's covariates, as in `Model.at`.

    Returns:
        A `Contiguity`.

    Examples:
        >>> import asympt as ap
        >>> from jax.scipy.stats import norm
        >>> normal = ap.Model(lambda mu, y: norm.logpdf(y, mu), support=ap.real)
        >>> ap.theory.contiguity(normal, 0.0, 1.0).mutual
        True
    """
    law, sizes = own_law(model, theta0, covariates)[0], np.array(sample_sizes(n, "n", 2), float)
    step, rate = one_shift(law.program.layout, h), number_between(rate, "rate", 0, np.inf)
    others = [moved(law, alternatives(law.program.chart, law.theta, step[None], size, rate)[0]) for size in sizes]
    if np.any(np.abs(others[-1].theta - law.theta) < 1e-13 * np.abs(law.theta) * (step != 0)):
        raise ValueError(f"At n = {sizes[-1]:g} the shift is lost in the rounding of θ. Use a smaller `n`.")
    halves = np.array([[half_under(law, other)[0], half_under(other, law)[0]] for other in others])
    null, alternative = Half(*halves[:, 0].T), Half(*halves[:, 1].T)
    squares = null.hellinger + alternative.hellinger
    if np.isnan([squares, null.lost, alternative.lost]).any():
        raise ValueError("The distances between these laws could not be integrated accurately. Try a smaller `n`.")

    def growth(share: np.ndarray) -> float:
        """The power of n at which n·share grows."""
        totals = np.maximum(sizes * share, 1e-9)[-2:]
        return float(np.log(totals[1] / totals[0]) / np.log(sizes[-1] / sizes[-2]))

    def keeps_mass(half: Half) -> bool:
        return bool(growth(squares) < 0.02 and (sizes[-1] * half.lost[-1] < 1e-6 or growth(half.lost) < -0.02))

    with np.errstate(divide="ignore"):
        means = np.exp(sizes * np.log1p(-np.minimum([squares, alternative.outside, null.outside], 1.0)))
    return Contiguity(sizes, means[0], means[1], means[2], keeps_mass(alternative), keeps_mass(null))
