"""An unnormalised density over the parameters, a prior with or without a likelihood, and nodes that integrate it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._compiling.record import Record
from .._compiling.staging import staged
from .._derivatives.parameter_function import Traced
from .._derivatives.sums import weigh
from .._inputs.chart import Chart
from .._inputs.data import as_table
from .._inputs.domains import Interval, PositiveDefinite, Simplex
from .._inputs.layout import ravel
from .._numerics.chunks import map_points
from .._numerics.linalg import positive_inverse
from .._solving.objective import Objective
from .._solving.problems import Joint
from .._solving.solution import Solution, Task
from .._solving.solve import solve
from .._solving.status import Status
from .inputs import make_objective


def _distinct_positions(chart: Chart) -> np.ndarray:
    """For each coordinate, the first element of θ that it moves. These elements determine the others."""
    positions = []
    for piece in chart.pieces:
        places = np.arange(piece.natural.start, piece.natural.stop).reshape(piece.shape)
        if isinstance(piece.domain, Simplex):
            places = places[..., :-1]
        elif isinstance(piece.domain, PositiveDefinite):
            places = places[np.tril_indices(len(places))]
        positions.append(places.ravel())
    return np.concatenate(positions)


class Nodes(NamedTuple):
    """Values of θ with `weights` that sum to 1. `log_density` is normalised, by the integral exp(`log_mass`)."""

    z: Array
    theta: Array
    log_density: Array
    weights: Array
    log_mass: Array


class ParameterDensity(Record):
    """prior(θ)·likelihood(θ), over the elements `positions` of θ.

    Of the box's coordinates only those in `free` move, and the rest stay at `start`. z stands for the moving
    coordinates on the chart's unconstrained scale.
    """

    chart: Chart = eqx.field(static=True)
    free: tuple[int, ...] = eqx.field(static=True)
    start: Array
    prior: Traced
    likelihood: Objective | None = None

    @property
    def positions(self) -> np.ndarray:
        return _distinct_positions(self.chart)[list(self.free)]

    @property
    def cost(self) -> int:
        return 1 if self.likelihood is None else self.likelihood.length

    def _placed(self, moving: Array, rest: Array) -> Array:
        return moving if len(self.free) == self.chart.size else jnp.asarray(rest).at[np.array(self.free)].set(moving)

    def _moving(self, values: Array) -> Array:
        return values if len(self.free) == self.chart.size else values[np.array(self.free)]

    def box(self, z: Array) -> Array:
        unbounded = self._placed(z, jnp.zeros(self.chart.size))
        return self._placed(self._moving(self.chart.from_free(unbounded)), self.start)

    def unconstrained(self, u: Array) -> Array:
        return self._moving(self.chart.to_free(u))

    def log_stretch(self, u: Array) -> Array:
        """log |∂θ[positions]/∂u|. Every chart's Jacobian is triangular in these elements."""
        if self.chart.is_identity:
            return jnp.zeros(())
        return jnp.sum(jnp.log(jnp.abs(self.chart.jacobian(u)[self.positions, np.array(self.free)])))

    def log_jacobian(self, u: Array) -> Array:
        """log |∂θ[positions]/∂z|."""
        if not self.chart.bounded.any():
            return self.log_stretch(u)
        return self.log_stretch(u) + jnp.sum(jnp.log(jnp.abs(self._moving(self.chart.free_slopes(u)[0]))))

    def terms(self, theta: Array) -> Array:
        """The log prior, and then each row's log-likelihood."""
        prior = jnp.sum(self.prior(theta))[None]
        if self.likelihood is None:
            return prior
        return jnp.concatenate([prior, weigh(self.likelihood.terms(theta), self.likelihood.weights)])

    def log(self, theta: Array) -> Array:
        """The log-density, or −∞ where it is undefined."""
        value = jnp.sum(self.prior(theta)) + (0.0 if self.likelihood is None else self.likelihood.total(theta))
        return jnp.where(jnp.isfinite(value), value, -np.inf)

    def nodes(self, centre: Array, root: Array, points: Array, log_weights: Array) -> Nodes:
        """Carries a rule for standard normal shapes to z = `centre` + `root`·point, and weighs it by the density."""

        def at(z: Array) -> tuple[Array, Array, Array]:
            u = self.box(z)
            theta = self.chart.natural(u)
            return theta, self.log(theta), self.log_jacobian(u)

        z = centre[None, :] + points @ root.T
        theta, log_density, log_jacobian = map_points(at, z, self.cost)
        logs = log_density + log_jacobian + log_weights + jnp.linalg.slogdet(root)[1]
        possible = jnp.isfinite(logs) & jnp.all(jnp.isfinite(theta), 1)
        logs = jnp.where(possible, logs, -np.inf)
        log_mass = jax.nn.logsumexp(logs)
        # Nodes that overflow have no weight, and must not spoil sums.
        theta = jnp.where(possible[:, None], theta, theta[jnp.argmax(logs)][None, :])
        return Nodes(z, theta, jnp.where(possible, log_density - log_mass, -np.inf), jnp.exp(logs - log_mass), log_mass)


def _maximise(terms: Callable[[Array], Array], start: Array, bounds: Any = None, free: Any = None) -> Solution:
    problem = Joint(lambda v, unit: unit * terms(v), constraints=bounds)
    return solve(Task(make_objective(problem, ravel(start)[1], as_table(jnp.ones(1))), start, free))


def mode(density: ParameterDensity) -> Solution:
    """The maximum of the density of θ, in the box's coordinates."""
    chart, free = density.chart, np.isin(np.arange(density.chart.size), density.free)
    bounds = Interval(chart.lower, chart.upper)
    return _maximise(lambda u: density.terms(chart.natural(u)), density.start, bounds, None if free.all() else free)


@staged
def bulk(density: ParameterDensity) -> tuple[Array, Array, Array]:
    """A centre and covariance for z, and the solver's status.

    The density of z vanishes towards every bound, so it has a peak even where that of θ has none.
    """

    def terms(z: Array) -> Array:
        u = density.box(z)
        return jnp.append(density.terms(density.chart.natural(u)), density.log_jacobian(u))

    start = density.unconstrained(density.start)
    start = jnp.where(jnp.isfinite(start), start, 0.0)
    peak = _maximise(terms, start)
    centre = jnp.where(jnp.all(jnp.isfinite(peak.point)), peak.point, start)
    curved = (peak.status == Status.OK.value) & jnp.all(jnp.isfinite(peak.inverse_bread))
    # At a kink there is no curvature to go by, but the terms' slopes still give the scale.
    slopes = jnp.nan_to_num(jax.jacfwd(terms)(centre), posinf=0.0, neginf=0.0)
    rough, definite = positive_inverse(slopes.T @ slopes + jnp.diag(1 / (1 + centre**2)))
    rough = jnp.where(definite, rough, jnp.eye(len(centre)))
    return centre, jnp.where(curved, (peak.inverse_bread + peak.inverse_bread.T) / 2, rough), peak.status


def moments(values: Array, weights: Array) -> tuple[Array, Array]:
    mean = weights @ values
    deviations = jnp.sqrt(weights)[:, None] * (values - mean[None, :])
    return mean, deviations.T @ deviations


def sampled_nodes(density: ParameterDensity, centre: Array, cov: Array, points: Array, log_weights: Array) -> Nodes:
    """Importance sampling, after two smaller rounds that move the proposal to the density's own moments."""

    def adapt(_: int, shape: tuple[Array, Array]) -> tuple[Array, Array]:
        quarter = len(points) // 4
        pilot = density.nodes(shape[0], jnp.linalg.cholesky(shape[1]), points[:quarter], log_weights[:quarter])
        # A covariance from few effective draws is worse than the one in hand.
        trust = 1 / (1 + 20 * len(centre) * jnp.sum(pilot.weights**2))
        mean, spread = moments(pilot.z, pilot.weights)
        shift = jnp.minimum(10 * trust, 1.0)
        return shape[0] + shift * (mean - shape[0]), shape[1] + trust * (spread - shape[1])

    centre, cov = jax.lax.fori_loop(0, 2, adapt, (centre, cov))
    return density.nodes(centre, jnp.linalg.cholesky(cov), points, log_weights)
