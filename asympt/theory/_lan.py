"""Log-likelihood ratios of local alternatives, and their quadratic expansion."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._compiling.staging import is_eager, staged
from .._fitting.information import expected_information, objective_at
from .._inputs.aliases import DataLike, Params, Shift
from .._inputs.arguments import whole_number
from .._inputs.chart import make_chart
from .._inputs.data import as_table
from .._inputs.layout import ravel
from .._laws.aliases import Covariates
from .._laws.model import Model
from .._montecarlo.simulate import simulate
from .._montecarlo.study import Study
from .._reporting.report import Report
from .._solving.objective import Objective
from .._solving.problems import Problem
from ._efficiency import convolution_bound
from ._local import Source, alternatives, one_shift, sampling_law, traced_source
from ._sources import sample_sizes
from ._summaries import EVIDENCE, Summarised

# A study counts −∞ as a failure, so this stands for the log of a likelihood ratio of 0.
IMPOSSIBLE = -1e100

Draw = Callable[[Array, int], Any]


class Expansion(NamedTuple):
    """`log_ratio` = hᵀ·`central` − ½hᵀ·`precision`·h + `remainder`.

    Attributes:
        log_ratio: The log-likelihood ratio of θ₀ + h/√n to θ₀.
        central: The central sequence, which is the score over √n.
        precision: The matrix of the quadratic term.
        remainder: What the expansion leaves.
    """

    log_ratio: Any
    central: Any
    precision: Any
    remainder: Any


def _require_likelihood(problem: Any) -> None:
    if not isinstance(problem, Problem) or not problem.is_likelihood:
        raise TypeError(f"This needs an ap.Model or an ap.Joint, not {type(problem).__name__}.")


def log_ratios_at(objective: Objective, theta: Array, points: Array) -> Array:
    own = objective.terms(theta)
    weights = jnp.ones_like(own) if objective.weights is None else objective.weights

    def at(point: Array) -> Array:
        other = objective.terms(point)
        return jnp.sum(jnp.where(weights != 0, jnp.where(jnp.isnan(other), -np.inf, other) - own, 0.0))

    return jax.vmap(at)(points)


@staged
def _pieces(objective: Objective, theta: Array, points: Any) -> tuple[Array, Array, Array]:
    """The log-likelihood ratios, the total score, and the sum of the terms' squared scores."""
    return log_ratios_at(objective, theta, points), objective.score(theta), objective.gram(objective.scores(theta))


def _expansion(log_ratio: Any, central: Any, precision: Any, step: np.ndarray) -> Expansion:
    return Expansion(log_ratio, central, precision, log_ratio - central @ step + step @ precision @ step / 2)


def lan_expansion(model: Problem, theta0: Params, h: Shift, data: DataLike) -> Expansion:
    """The log-likelihood ratio of θ₀ + h/√n to θ₀ on one data set, and its quadratic expansion.

    The central sequence is the score over √n. The precision is the expected information of an `ap.Model`, and for an
    `ap.Joint` the sum of its terms' squared scores over n. Le Cam (1960), *Locally asymptotically normal families*.

    Args:
        model: An `ap.Model` or an `ap.Joint`.
        theta0: The parameters θ₀.
        h: One shift, shaped like θ₀ or as a dict of some names.
        data: The sample.

    Returns:
        An `Expansion`.

    Examples:
        >>> import asympt as ap
        >>> from jax.scipy.stats import norm
        >>> normal = ap.Model(lambda mu, y: norm.logpdf(y, mu), support=ap.real)
        >>> found = ap.theory.lan_expansion(normal, 0.0, 1.0, [1.0, 2.0, 3.0, 6.0])
        >>> print(f"{found.log_ratio:.2f} {found.central[0]:.2f} {abs(found.remainder):.2f}")
        5.50 6.00 0.00
    """
    _require_likelihood(model)
    if not is_eager():
        raise TypeError("`lan_expansion` cannot run under a JAX transformation. For many samples, use `lan`.")
    (objective, flat), n = objective_at(model, theta0, data), as_table(data).n
    step = one_shift(objective.program.layout, h)
    points = alternatives(objective.program.chart, flat, step[None], n)
    log_ratios, score, squares = map(np.asarray, _pieces(objective, flat, points))
    if not np.isfinite(score).all() or np.isnan(log_ratios[0]) or log_ratios[0] == np.inf:
        raise ValueError("The log-likelihood or its score is not finite on these data at `theta0`.")
    precision = expected_information(model, theta0, data) if isinstance(model, Model) else squares / n
    return _expansion(float(log_ratios[0]), score / math.sqrt(n), np.asarray(precision), step)


@dataclass(frozen=True, eq=False, repr=False)
class LAN(Summarised):
    """The quadratic expansion of the log-likelihood ratio over many samples.

    Attributes:
        n: The sample sizes.
        expansions: For each size, the `Expansion` of every replicate.
        precision: The precision, which is common to them.
        precision_error: Its Monte Carlo errors.
        variance: In the limit the log-ratio is N(−½`variance`, `variance`).
    """

    n: list[int]
    expansions: dict[int, Expansion]
    precision: np.ndarray
    precision_error: np.ndarray
    variance: float

    @property
    def remainders(self) -> np.ndarray:
        """The median size of the remainder at each n."""
        return np.array([np.median(np.abs(self.expansions[n].remainder)) for n in self.n])

    @property
    def rate(self) -> float:
        """The remainder falls as n^−rate between the two largest n. It stays near 0 if the model is not LAN."""
        if len(self.n) < 2:
            return np.nan
        if self.remainders[-1] < 1e-9 * max(self.variance, 1.0):
            return np.inf
        return math.log(self.remainders[-2] / self.remainders[-1]) / math.log(self.n[-1] / self.n[-2])

    def summary(self) -> Report:
        logs = [self.expansions[n].log_ratio for n in self.n]
        with np.errstate(invalid="ignore"):
            moments = [(x.mean(), x.var(), np.exp(x).mean()) for x in logs]
        rows = [(f"{n:,}", *three, size) for n, three, size in zip(self.n, moments, self.remainders, strict=True)]
        header = ["n", "mean log-ratio", "its variance", "mean ratio", "median |remainder|"]
        limit = "limit", -self.variance / 2, self.variance, 1.0, 0.0
        return Report(["Local asymptotic normality"], header, [*rows, limit], [EVIDENCE])


def sample_source(model: Problem, theta0: Params, covariates: Covariates, draw: Draw | None) -> Source:
    """`source(key, n, theta)`, for the flat θ₀."""
    _require_likelihood(model)
    if draw is not None:
        return lambda key, n, theta: draw(key, n)
    if not isinstance(model, Model):
        raise ValueError("An ap.Joint cannot draw data. Give `draw(key, n)`, which draws a sample under `theta0`.")
    return traced_source(sampling_law(model, theta0, covariates))


def study_rows(study: Study, name: str) -> np.ndarray:
    if not study.ok[name].all():
        raise ValueError("The log-likelihood or its score is not finite at `theta0` on some samples drawn from it.")
    return np.where(study.estimates[name] <= IMPOSSIBLE, -np.inf, study.estimates[name])


def lan(
    model: Problem,
    theta0: Params,
    h: Shift,
    *,
    n: int | Sequence[int] = (100, 1600),
    covariates: Covariates = None,
    draw: Draw | None = None,
    reps: int = 2000,
    seed: int = 0,
) -> LAN:
    """`lan_expansion` on `reps` samples under θ₀ of each size in `n`, to see whether its remainder vanishes.

    For an `ap.Model` the precision is an integral. For dependent data give an `ap.Joint` and `draw(key, n)`; the
    precision is then the mean over the largest samples, with a Monte Carlo error and a bias of order 1/n.

    Args:
        model: An `ap.Model` or an `ap.Joint`.
        theta0: The parameters θ₀.
        h: One shift, shaped like θ₀ or as a dict of some names.
        n: One sample size or several.
        covariates: A regression's covariates, as in `Model.at`.
        draw: `draw(key, n)`, which draws a sample under θ₀. By default the model draws it.
        reps: The number of simulated samples.
        seed: The seed of the simulation.

    Returns:
        A `LAN`.

    Examples:
        >>> import asympt as ap
        >>> from jax.scipy.stats import norm
        >>> normal = ap.Model(lambda mu, y: norm.logpdf(y, mu), support=ap.real)
        >>> round(ap.theory.lan(normal, 0.0, 2.0, n=10, reps=100).variance, 6)
        4.0
    """
    source, sizes, reps = (
        sample_source(model, theta0, covariates, draw),
        sample_sizes(n, "n"),
        whole_number(reps, "reps", 2),
    )
    flat, layout = ravel(theta0, "theta0")
    step, size = one_shift(layout, h), layout.size
    points = {n: alternatives(make_chart(model.constraints, layout), flat, step[None], n) for n in sizes}
    best = convolution_bound(model, theta0, covariates=covariates) if isinstance(model, Model) else None
    integrated = best is not None

    def numbers(data: DataLike, n: int, theta: Array, point: Array) -> Array:
        logs, score, squares = _pieces(*objective_at(model, layout.unravel(theta), data), point)
        parts = [jnp.maximum(logs, IMPOSSIBLE), score / math.sqrt(n)]
        return jnp.concatenate(parts if integrated else [*parts, squares.ravel() / n])

    grid = [{"n": n, "theta": np.asarray(flat), "point": np.asarray(points[n])} for n in sizes]
    study = simulate(source, {"lan": numbers}, grid=grid, reps=reps, seed=seed)
    rows = {n: study_rows(study.cell(n=n), "lan") for n in sizes}
    if best is None:
        squares = rows[sizes[-1]][:, 1 + size :].reshape(reps, size, size)
        precision, error = squares.mean(0), squares.std(0, ddof=1) / math.sqrt(reps)
    else:
        precision, error = best.meat, np.abs(best.meat) * best.relative_error
    expansions = {n: _expansion(x[:, 0], x[:, 1 : 1 + size], precision, step) for n, x in rows.items()}
    return LAN(sizes, expansions, precision, error, float(step @ precision @ step))
