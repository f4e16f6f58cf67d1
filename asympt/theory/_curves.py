"""The population criterion away from its maximum: its shape, its rival modes, and how samples approach it."""

import itertools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from .._inputs.aliases import DataLike, Params
from .._inputs.arguments import whole_number
from .._inputs.layout import Layout, ravel
from .._laws.aliases import LawLike
from .._laws.base import Law
from .._montecarlo.simulate import simulate
from .._reporting.report import Report
from .._solving.problems import Problem
from .._solving.status import FitWarning
from ._geometry import is_inside
from ._integrands import Contrast, Terms, terms_under
from ._limit_result import Limit
from ._limits import limit
from ._population import Population
from ._rates import falling_rate
from ._sources import given_law, require_random, sample_sizes
from ._summaries import EVIDENCE, Summarised


def _path(grid: Any, at: Any, parameter: str | None) -> tuple[np.ndarray, np.ndarray, int, Layout]:
    """The grid, a flat θ for each of its points, and the position that varies."""
    grid = np.asarray(grid, float)
    if grid.ndim != 1 or len(grid) < 3 or not np.all(np.diff(grid) > 0) or not np.isfinite(grid).all():
        raise ValueError("`grid` must be at least three increasing, finite numbers.")
    flat, layout = ravel(grid[len(grid) // 2] if at is None else at, "at")
    positions = np.arange(layout.size) if parameter is None else layout.select({parameter: 0.0}, "parameter")[0]
    if len(positions) != 1:
        raise ValueError(f"`parameter` must name one of {list(layout.names)}, which then runs over `grid`.")
    return grid, np.where(np.arange(layout.size) == positions[0], grid[:, None], flat), int(positions[0]), layout


def _terms_on(problem: Problem, layout: Layout, law: Law, thetas: np.ndarray) -> Terms:
    if getattr(problem, "whole_sample", False):
        raise ValueError("This needs independent rows, and the problem's terms depend on the whole sample.")
    terms = terms_under(problem, layout, law)
    if not all(is_inside(terms.program.chart, theta) for theta in thetas):
        raise ValueError("`grid` leaves the parameters' domain.")
    return terms


@dataclass(frozen=True, eq=False, repr=False)
class Curve(Summarised):
    """The population criterion along one parameter. For equations the criterion is −½‖Eψ‖².

    Attributes:
        name: The parameter that varies.
        grid: Its values.
        values: The criterion on the grid; NaN where its integral diverges.
        modes: The local maxima, best first.
        heights: The criterion at the modes.
        relative: Whether the criterion has no mean, so that the values are those of its difference from the grid's
            middle point.
    """

    name: str
    grid: np.ndarray
    values: np.ndarray
    modes: np.ndarray
    heights: np.ndarray
    relative: bool

    @property
    def gap(self) -> float:
        """How far the best mode stands above its nearest rival; infinite if there is none."""
        return float(self.heights[0] - self.heights[1]) if len(self.heights) > 1 else np.inf

    def summary(self) -> Report:
        rows = [(str(i + 1), *pair) for i, pair in enumerate(zip(self.modes, self.heights, strict=True))]
        return Report(["Modes of the population criterion"], ["", self.name, "criterion"], rows, [EVIDENCE])


def criterion_curve(
    problem: Problem, law: LawLike, grid: ArrayLike, *, at: Params = None, parameter: str | None = None
) -> Curve:
    """M(θ) = E m(θ, row) along `grid`, with the modes that lie inside it.

    Args:
        problem: A `Model`, `Criterion`, `LeastSquares`, `Equations` or `Moments`.
        law: `model.at(theta)`, a mixture of laws, or a data set whose rows are equally likely.
        grid: At least three increasing values of one parameter.
        at: With several parameters, the values at which the others are held.
        parameter: With several parameters, the name of the one that varies.

    Returns:
        A `Curve`.

    Examples:
        >>> import asympt as ap
        >>> from jax.scipy.stats import norm
        >>> normal = ap.Model(lambda mu, y: norm.logpdf(y, mu), support=ap.real)
        >>> ap.theory.criterion_curve(normal, normal.at(1.0), [0.0, 1.5, 3.0]).modes.round(4).tolist()
        [1.0]
    """
    from scipy.optimize import minimize_scalar

    law, (grid, thetas, position, layout) = given_law(law), _path(grid, at, parameter)
    terms, middle = _terms_on(problem, layout, law, thetas), thetas[len(grid) // 2]
    population = Population(problem, law, terms, middle)
    absent = terms.program.maximises and not np.isfinite(population.value(middle))
    relative = bool(absent and np.isfinite(population.value(middle, middle)))

    def height(x: float) -> float:
        value = population.value(np.where(np.arange(layout.size) == position, x, middle), middle if relative else None)
        return float(value if terms.program.maximises else -0.5 * value @ value)

    values = np.array([height(x) for x in grid])
    known = np.where(np.isnan(values), -np.inf, values)
    with np.errstate(invalid="ignore"):
        # Changes within the error of the integrals are no changes, so a plateau has one mode at most.
        rises = np.where(
            np.abs(np.diff(known)) > 1e-10 * np.fmin(np.abs(known[1:]), np.abs(known[:-1])), np.sign(np.diff(known)), 0
        )
    turns = [(i, j + 1) for i, j in itertools.pairwise(np.flatnonzero(rises)) if rises[i] > 0 > rises[j]]
    peaks = []
    for i, j in turns:
        loss = lambda share, i=i, j=j: np.nan_to_num(-height(grid[i] + share * (grid[j] - grid[i])), nan=np.inf)
        found = minimize_scalar(loss, bounds=(0, 1), options={"xatol": 1e-10})
        peaks.append((-found.fun, grid[i] + found.x * (grid[j] - grid[i])))
    heights, modes = np.reshape(sorted(peaks, reverse=True), (-1, 2)).T
    return Curve(layout.names[position], grid, values, modes, heights, relative)


def rival_limits(problem: Problem, law: LawLike, inits: Sequence[Any]) -> list[Limit]:
    """The distinct limits that are reached from `inits`, for a maximand the highest first.

    Args:
        problem: A `Model`, `Criterion`, `LeastSquares`, `Equations` or `Moments`.
        law: `model.at(theta)`, a mixture of laws, or a data set whose rows are equally likely.
        inits: The starts, each as for `limit`.

    Returns:
        A `Limit` for each solution. Starts that fail are left out.

    Examples:
        >>> import asympt as ap
        >>> from jax.scipy.stats import norm
        >>> normal = ap.Model(lambda mu, y: norm.logpdf(y, mu), support=ap.real)
        >>> [round(float(one.params), 6) for one in ap.theory.rival_limits(normal, normal.at(1.0), [0.0, 2.0])]
        [1.0]
    """
    law, found = given_law(law), list[Limit]()
    for init in inits:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FitWarning)
            new = limit(problem, law, init)
        slack = 1e-5 * np.nan_to_num(np.sqrt(np.abs(np.diag(new.cov)))) + 1e-7 * np.abs(new.flat) + 1e-12
        if new.ok and not any(np.all(np.abs(new.flat - old.flat) <= slack) for old in found):
            found.append(new)
    if len(found) < 2 or not found[0].require_influence().terms.program.maximises:
        return found
    population = Population(problem, law, found[0].require_influence().terms, found[0].flat)
    return sorted(found, key=lambda one: -population.value(one.flat, found[0].flat))


@dataclass(frozen=True, eq=False, repr=False)
class UniformConvergence(Summarised):
    """How fast the sample criterion Mₙ approaches its mean M. `converges` says whether it clearly does.

    Attributes:
        sizes: The sample sizes.
        distance: The mean of sup|Mₙ − M| over the grid, at each size.
        error: The Monte Carlo errors of the distances.
        rate: The distance falls as n to the power −`rate`.
        rate_error: The Monte Carlo error of the rate.
        integrable: Whether M exists on the whole grid. If it does not, nothing is simulated.
    """

    sizes: np.ndarray
    distance: np.ndarray
    error: np.ndarray
    rate: float
    rate_error: float
    integrable: bool

    @property
    def converges(self) -> bool:
        return bool(self.integrable and self.rate > 3 * self.rate_error)

    def summary(self) -> Report:
        verdict = f"The distance falls as n^-{self.rate:.2f} (mcse {self.rate_error:.2f})."
        title = ["Uniform convergence of the criterion", verdict if self.integrable else "An expectation diverges."]
        rows = [(f"{n:,}", *rest) for n, *rest in zip(self.sizes, self.distance, self.error, strict=True)]
        return Report(title, ["n", "sup distance", "mcse"], rows, [EVIDENCE])


def uniform_convergence(
    problem: Problem,
    law: LawLike,
    grid: ArrayLike,
    *,
    at: Params = None,
    parameter: str | None = None,
    sizes: Sequence[int] = (100, 400, 1600),
    reps: int = 200,
    seed: int = 0,
) -> UniformConvergence:
    """Simulates sup|Mₙ(θ) − M(θ)| over `grid`, whose vanishing makes a well-separated maximum consistent.

    A maximand is measured from the grid's middle point, since a constant in θ cannot move its maximum. van der Vaart
    (1998), *Asymptotic statistics*, theorem 5.7.

    Args:
        problem: A `Model`, `Criterion`, `LeastSquares`, `Equations` or `Moments`.
        law: `model.at(theta)`, or a mixture of laws.
        grid: At least three increasing values of one parameter.
        at: With several parameters, the values at which the others are held.
        parameter: With several parameters, the name of the one that varies.
        sizes: At least two sample sizes.
        reps: The number of simulated samples.
        seed: The seed of the simulation.

    Returns:
        A `UniformConvergence`.

    Examples:
        >>> import asympt as ap
        >>> from jax.scipy.stats import norm
        >>> normal = ap.Model(lambda mu, y: norm.logpdf(y, mu), support=ap.real)
        >>> found = ap.theory.uniform_convergence(normal, normal.at(0.0), [-1.0, 0.0, 1.0], sizes=[10, 160])
        >>> round(found.rate, 1)
        0.5
    """
    law, (_, thetas, _, layout) = given_law(law), _path(grid, at, parameter)
    sizes, reps = sample_sizes(sizes, "sizes", 2), whole_number(reps, "reps", 2)
    require_random(law, sizes)
    terms, middle, counts = _terms_on(problem, layout, law, thetas), thetas[len(thetas) // 2], np.array(sizes)
    population = Population(problem, law, terms, middle)
    means = np.array([np.ravel(population.value(theta, middle)) for theta in thetas])
    if not np.isfinite(means).all():
        blank = np.full(len(counts), np.nan)
        return UniformConvergence(counts, blank, blank, np.nan, np.nan, False)

    def distance(data: DataLike) -> Array:
        mean_at = lambda theta: jnp.mean(jax.vmap(Contrast(terms, theta, jnp.asarray(middle), True))(data), 0).ravel()
        return jnp.max(jnp.abs(lax.map(mean_at, jnp.asarray(thetas)) - means))

    study = simulate(lambda key, n: law.sample(key, n), {"sup": distance}, grid={"n": sizes}, reps=reps, seed=seed)
    draws = np.array([study.cell(n=n).estimates["sup"][:, 0] for n in sizes])
    mean, error = draws.mean(1), draws.std(1, ddof=1) / np.sqrt(reps)
    return UniformConvergence(counts, mean, error, *falling_rate(counts, mean, error), True)
