"""The expected information, E[score·scoreᵀ] given each row's covariates: by quadrature, or else by Monte Carlo."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._compiling import batching
from .._compiling.cache import cached
from .._compiling.record import Record
from .._derivatives.formula import MAX_PREDICTORS
from .._derivatives.sums import weigh
from .._inputs.data import Table
from .._inputs.domains import Finite, Interval
from .._inputs.layout import Layout
from .._inputs.padding import pad_rows
from .._integration.landmarks import reading
from .._integration.measure import MASS_TOLERANCE, Measure
from .._integration.quadrature import ACCURATE, Integrand, carried, expectation, nodes
from .._numerics.chunks import scan_rows
from .._numerics.linalg import diagonal
from .._solving.prepare import prepare
from .._solving.program import Program
from .._solving.special_values import across_special_values
from .aliases import Given
from .density import Density
from .pivot import Pivot, find_pivot, has_whole_support, pivot_at, pivot_loadings, pivot_scores
from .stray_indices import require_indices_inside
from .user_sampler import Sampler, density_and_sampler

Score = Callable[[Density, Array, Any, Array], Array]


class Information(NamedTuple):
    """Sums over the weighted rows: the information `matrix`, the `variance` of its Monte Carlo error, and the
    expected score `drift`, which is 0 in a regular model, up to a Monte Carlo error of variance `drift_variance`.

    `failures` counts the rows whose integral failed, and `mass` is that of each row's density.
    """

    matrix: Array
    variance: Array
    drift: Array
    drift_variance: Array
    failures: Array
    mass: Array

    @property
    def failed(self) -> Array:
        # Across a special value the count is interpolated, with some negative weights.
        return ~(jnp.abs(self.failures) < 0.1)

    def irregular(self, directions: Array, total_weight: Array) -> Array:
        """For each column of `directions`, whether the score along it has a mean other than 0."""
        along = lambda matrix: jnp.abs(diagonal(directions.T @ matrix @ directions))
        slack = 1e-5 * jnp.sqrt(along(self.matrix) * total_weight) + 6 * jnp.sqrt(along(self.drift_variance))
        return ~(jnp.abs(self.drift @ directions) <= slack + 1e-14 * total_weight)


class Fisher(Record):
    """A way to the expected information. `given` are the covariates that it needs, a row on each index."""

    program: Program = eqx.field(static=True)
    given: tuple[Array, ...]

    def summed(self, theta: Array, weights: Array) -> Information:
        """There may be more `weights` than rows, and then the rest must be 0."""
        raise NotImplementedError

    def require_indices_inside(self, theta: Array) -> Array | bool:
        """Raises if a stray index affects the model. Under a transformation it returns whether one does."""
        raise NotImplementedError

    def padded(self, length: int) -> "Fisher":
        """The same with `length` rows, if that costs nothing but time."""
        return self


@cached
def _has_fixed_design(program: Program, slot: int) -> bool:
    """Whether the predictors' coefficients can leave the integral.

    They must be free of the response. Predictors that share a parameter have scores that cancel each other, and
    digits would be lost if that happened only after integrating.
    """
    if program.formula is None:
        return False
    predictors = program.formula.predictors
    parameters = [position for p in predictors for position in p.parameters]
    return len(set(parameters)) == len(parameters) and not reading(
        [n for p in predictors for n in p.coefficients], slot
    )


def _score(density: Density, theta: Array, given: Given, y: Array) -> Array:
    """The score in the predictors, or if the design is not fixed in θ."""
    program, inputs = density.program, density.inputs(given, y)
    if not _has_fixed_design(program, density.slot):
        return jax.grad(program.term)(theta, inputs)
    return jax.grad(lambda predicted: program.output_at(predicted, inputs)[0])(program.predict(theta, inputs))


def _score_moments(score: Score, args: tuple[Density, Array, Any], products: bool = True) -> tuple[Measure, Integrand]:
    density, theta, given = args

    def moments(y: Array) -> Array:
        values = score(*args, y)
        others = [values[i] * values[:i] for i in range(1, len(values))] if products else []
        return jnp.concatenate([values, values * values, *others])

    return density.measure(theta, given), Integrand(moments, 1e-10, 120 if given else 400)


def _moments(
    score: Score, size: int, density: Density, theta: Array, given: Given
) -> tuple[Array, Array, Array, Array]:
    """For one row, the mean and second moments of the `size` numbers of `score`, whether they failed, and the mass."""
    args = density, theta, given
    if size > MAX_PREDICTORS:
        x, weights, integral = nodes(*_score_moments(score, lax.stop_gradient(args), products=False))
        x, weights = carried(density.measure(theta, given), x, weights)
        scores = jax.vmap(functools.partial(score, *args))(x)
        mean, second = weights @ scores, weigh(scores, weights).T @ scores
    else:
        integral = expectation(functools.partial(_score_moments, score), args)
        low, high = np.sort(np.indices((size, size)), axis=0)
        places = np.where(low == high, size + low, 2 * size + high * (high - 1) // 2 + low)
        mean, second = integral.value[:size], integral.value[places]
    error, squares = integral.error[size : 2 * size], integral.size[size : 2 * size]
    # The score of a parameter that has no effect can be pure rounding noise.
    accurate = jnp.all(error <= ACCURATE * squares + 1e-28 * jnp.max(squares)) & jnp.all(jnp.isfinite(squares))
    return mean, second, ~(accurate & integral.normalised), integral.mass


def _exact(matrix: Array, drift: Array, failures: Array, mass: Array) -> Information:
    zeros = jnp.zeros_like(matrix)
    return Information((matrix + matrix.T) / 2, zeros, drift, zeros, failures.astype(float), mass)


def _row_by_row(density: Density, theta: Array, given: Given, weights: Array) -> Information:
    program, fixed = density.program, _has_fixed_design(density.program, density.slot)
    size = len(program.formula.predictors) if program.formula and fixed else len(theta)

    def of_row(given: Given) -> tuple[Any, ...]:
        design = jax.jacrev(program.predict)(theta, density.inputs(given, 0.0)) if fixed else None
        return design, *_moments(_score, size, density, theta, given)

    def of_rows(given: Given, weights: Array) -> tuple[tuple[Array, Array, Array], Array]:
        rows = jax.vmap(of_row)(given) if given else jax.tree.map(lambda x: x[None], of_row(()))
        design, mean, second, failed, mass = rows
        mean, second, failures = weigh(mean, weights), weigh(second, weights), jnp.sum(failed & (weights != 0))
        if design is None:
            return (jnp.sum(second, 0), jnp.sum(mean, 0), failures), mass
        pulled = jnp.sum(second[:, :, :, None] * design[:, None], 2)
        return (jnp.tensordot(design, pulled, ((0, 1), (0, 1))), jnp.tensordot(mean, design, 2), failures), mass

    length = 2048 if density.kind is Finite else 64
    if not fixed:
        length = max(1, min(length, 8 * length // len(theta)))
    (matrix, drift, failures), mass = scan_rows(of_rows, given, weights if given else jnp.sum(weights)[None], length)
    return _exact(matrix, drift, failures, mass)


def _by_pivot(pivot: Pivot, density: Density, theta: Array, given: Given, weights: Array) -> Information:
    """One integral for all rows: at equal pivots, their scores differ only by `loadings` on shared functions."""
    heaviest, d = jnp.argmax(weights), len(theta)
    base = tuple(jnp.asarray(column)[heaviest] for column in given)
    still = lax.stop_gradient((density, theta, base))
    # A little off the mode, where a cusp would leave no derivative.
    z = pivot_at(pivot, *still, Density.measure(*still).axis().point(0.3)[0])
    of_rows = jax.vmap(lambda row: pivot_loadings(pivot, density, theta, row, z))(given)
    levels, loadings = (part - part[heaviest][None] for part in of_rows)
    scores = functools.partial(pivot_scores, pivot)
    mean, second, failed, mass = _moments(scores, d + loadings.shape[1], density, theta, base)

    loadings = jnp.where((weights != 0)[:, None, None], loadings, 0.0)
    total, weighted = jnp.sum(weights), loadings * weights[:, None, None]
    mixed = second[:d, d:] @ jnp.sum(weighted, 0)
    own = jnp.tensordot(weighted, jnp.einsum("jk,ikd->ijd", second[d:, d:], loadings), ((0, 1), (0, 1)))
    matrix, drift = total * second[:d, :d] + mixed + mixed.T + own, total * mean[:d] + mean[d:] @ jnp.sum(weighted, 0)
    masses = lax.stop_gradient(mass * jnp.exp(levels))
    holds = jnp.all(jnp.abs(masses - 1) <= MASS_TOLERANCE) & has_whole_support(pivot, density, theta, base)
    return _exact(matrix, drift, failed | ~holds | ~jnp.all(jnp.isfinite(matrix)), masses)


class ByQuadrature(Fisher):
    density: Density

    def require_indices_inside(self, theta: Array) -> Array | bool:
        return require_indices_inside(self.density, theta, self.given)

    def padded(self, length: int) -> Fisher:
        given = tuple(column if len(column) == length else pad_rows(column, length) for column in self.given)
        return ByQuadrature(self.program, given, self.density)

    def summed(self, theta: Array, weights: Array) -> Information:
        density = self.density
        first = density.inputs([column[0] for column in self.given], 0.0)

        def by(way: Callable[..., Information]) -> Information:
            return across_special_values(self.program, first, theta, lambda at: way(density, at, self.given, weights))

        shared = self.given and density.kind is Interval and density.support_function is None
        pivot = find_pivot(self.program, density.slot) if shared else None
        if pivot is None:
            return by(_row_by_row)
        found = by(functools.partial(_by_pivot, pivot))
        return batching.escalate(~found.failed, found, lambda: by(_row_by_row))


class BySampling(Fisher):
    """`sources` has, for each column that the log-density reads, its place among the drawn and then the given."""

    sources: tuple[int, ...] = eqx.field(static=True)
    draws: int = eqx.field(static=True)
    captured: tuple[Array, ...]
    sampler: Sampler
    key: Array

    def _inputs(self, key: Array, theta: Array, given: Given) -> Any:
        drawn = self.sampler(key, lax.stop_gradient(theta), given[: len(self.sampler.reads)])
        values = [*jax.tree.leaves(drawn), *given]
        reads = zip(self.sources, self.program.trace.reads, strict=True)
        return self.captured, tuple(jnp.asarray(values[source]).astype(dtype) for source, (_, dtype) in reads)

    def require_indices_inside(self, theta: Array) -> Array | bool:
        return require_indices_inside(self.sampler, theta, self.given[: len(self.sampler.reads)], self.key)

    def summed(self, theta: Array, weights: Array) -> Information:
        first = self._inputs(self.key, theta, [column[0] for column in self.given])
        return across_special_values(self.program, first, theta, lambda theta: self._summed(theta, weights))

    def _summed(self, theta: Array, weights: Array) -> Information:
        weights = weights[: len(self.given[0])] if self.given else jnp.sum(weights)[None]
        n = len(weights)
        # A pair of draws for each row shows the error that is due to the response alone.
        pairs = -(-self.draws // (2 * n))

        def score(number: Array) -> Array:
            given = [jnp.asarray(column)[number // 2 % n] for column in self.given]
            inputs = self._inputs(jax.random.fold_in(self.key, number), theta, given)
            value, score = jax.value_and_grad(self.program.term)(theta, inputs)
            # The likelihood ratio is 1, and its derivative stands for that of the draws.
            return score * jnp.exp((value - lax.stop_gradient(value)) / 2)

        def of_pairs(numbers: Array, shares: Array) -> tuple[tuple[Array, ...], tuple[()]]:
            both = jax.vmap(score)(jnp.concatenate([2 * numbers, 2 * numbers + 1]))
            w = shares * weights[numbers % n]
            a, b = jnp.split(jnp.where(jnp.tile(w, 2)[:, None] != 0, both, 0.0), 2)
            gram = lambda rows, w: (rows * w[:, None]).T @ rows
            variance = gram(a * a, w * w) + gram(b * b, w * w) - 2 * gram(a * b, w * w)
            return (gram(a, w) + gram(b, w), variance, w @ (a + b), gram(a - b, w * w)), ()

        numbers, shares = jnp.arange(n * pairs), jnp.full(n * pairs, 0.5 / pairs)
        (matrix, variance, drift, drift_variance), _ = scan_rows(of_pairs, numbers, shares, 2048)
        return Information(matrix, variance, drift, drift_variance, 1.0 - jnp.all(jnp.isfinite(matrix)), jnp.ones(1))


def make_fisher(model: Any, layout: Layout, table: Table | None, draws: int, seed: int = 0) -> Fisher:
    """`table` holds the covariates, with or without the response."""
    if not hasattr(model, "support"):
        raise ValueError(f"The expected information needs an ap.Model, not {getattr(model, 'role', model)!r}.")
    whole, density, sampler = density_and_sampler(model, layout, table, "The expected information")
    if density is not None:
        return ByQuadrature(density.program, density.read(whole), density)
    assert sampler is not None
    program, captured = prepare(model, layout, whole)
    drawn = range(len(whole.columns)) if model.response is None else map(whole.position, model.responses)
    places, given = {position: i for i, position in enumerate(drawn)}, list(sampler.read(table))
    count = len(places)
    for position, dtype in program.trace.reads:
        if position not in places:
            places[position] = count + len(given)
            given.append(whole.columns[position].read(dtype))
    sources = tuple(places[position] for position, _ in program.trace.reads)
    return BySampling(program, tuple(given), sources, draws, captured, sampler, jax.random.key(seed))
