"""A model on a grid of parameter values, and the outcomes of one observation from it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._compiling.staging import staged
from .._inputs.aliases import Row
from .._inputs.arguments import parameter_grid, whole_number
from .._inputs.domains import Counts, Finite, Interval, WithAtoms
from .._inputs.layout import Layout
from .._integration.measure import MASS_TOLERANCE, Measure
from .._integration.quadrature import Integrand, nodes
from .._laws.aliases import Covariates
from .._laws.base import Points
from .._laws.density import require_unit_mass
from .._laws.model import Model, require_model
from .._laws.model_law import ModelLaw, drawn_at
from ._tables import MAX_COEFFICIENTS

NEGLIGIBLE = np.log(1e-20)


class Family(NamedTuple):
    """Samples of `n` rows from `law`, with its parameters set to each row of `points`."""

    law: ModelLaw
    points: np.ndarray
    n: int

    @property
    def layout(self) -> Layout:
        return self.law.program.layout

    @property
    def is_discrete(self) -> bool:
        """Whether each row's response is discrete, and any covariates are fixed."""
        density, covariates = self.law.density, self.law.covariates
        return density is not None and density.kind in (Counts, Finite) and isinstance(covariates, Points | None)


class Cells(NamedTuple):
    """The `rows` that a sample can hold, and their `log_probs` at each parameter, (points, blocks, outcomes).

    Row i of a sample comes from block i modulo the number of blocks, of which a design has one for each row.
    """

    rows: Any
    log_probs: np.ndarray


def make_family(model: Model, grid: Any, n: int | None, covariates: Covariates) -> Family:
    require_model(model)
    points, layout = parameter_grid(grid, "grid")
    law: Any = model.at(layout.unravel(points[0]), covariates)
    chart = law.program.chart
    inside = chart.inside(np.asarray(jax.vmap(chart.coordinates)(points))).all(1)
    if not inside.all():
        raise ValueError(f"Value {inside.argmin()} of `grid`, {points[inside.argmin()]}, is outside its domain.")
    design = law.covariates.n if isinstance(law.covariates, Points) else 1
    n = whole_number(design if n is None else n, "n")
    if n % design:
        raise ValueError(f"`n` must be a multiple of the design's {design:,} rows, which are repeated, not {n:,}.")
    return Family(drawn_at(law, law.theta), points, n)


@staged
def _log_likelihoods(law: ModelLaw, points: Any, rows: Any) -> Array:
    """(points, rows) of log-densities, with −∞ for whatever is not finite."""
    values = jax.vmap(lambda theta: jax.vmap(drawn_at(law, theta).logpdf)(rows))(points)
    return jnp.where(jnp.isfinite(values), values, -np.inf)


def _rows(law: ModelLaw, y: Any, covariates: Row = None) -> Any:
    assert law.density is not None
    shape = law.shapes[law.density.response]
    return law.assemble(covariates, y.astype(shape.dtype).reshape(-1, *shape.shape))


@staged
def _supports(law: ModelLaw, points: Any, covariates: Row) -> Array:
    def values(theta: Array, row: Row) -> Any:
        assert law.density is not None
        return law.density.measure(theta, law.given(row)).atoms

    of_rows = values if covariates is None else jax.vmap(values, (None, 0))
    return jax.vmap(of_rows, (0, None))(points, covariates)


def discrete_cells(family: Family) -> Cells | None:
    """Every outcome that is not negligible under some parameter, or None if they are too many."""
    law, points = family.law, family.points
    assert law.density is not None
    design = law.covariates if isinstance(law.covariates, Points) else None
    blocks, given = (1, None) if design is None else (design.n, design.data)
    finite = law.density.kind is Finite
    supports = np.asarray(_supports(law, points, given)).reshape(len(points), blocks, -1)
    y = np.unique(supports) if finite else np.arange(256.0)
    while len(points) * blocks * len(y) <= MAX_COEFFICIENTS:
        rows = _rows(law, np.tile(y, blocks), jax.tree.map(lambda column, y=y: np.repeat(column, len(y), 0), given))
        log_probs = np.array(_log_likelihoods(law, points, rows)).reshape(len(points), blocks, len(y))
        if finite:
            allowed = np.zeros(log_probs.shape, bool)
            np.put_along_axis(allowed, np.searchsorted(y, supports), True, 2)
            log_probs[~allowed] = -np.inf
        mass = np.exp(log_probs).sum(2)
        if finite or (log_probs[..., -16:].max() < NEGLIGIBLE and mass.min() > 1 - MASS_TOLERANCE):
            require_unit_mass(mass.flat[np.abs(mass - 1).argmax()])
            kept = log_probs.max((0, 1)) > NEGLIGIBLE
            return Cells(jax.tree.map(lambda c, kept=kept: c[np.tile(kept, blocks)], rows), log_probs[..., kept])
        y = np.arange(4.0 * len(y))
    return None


@staged
def _shared_nodes(law: ModelLaw, points: Any, with_knots: bool) -> tuple[Array, Array]:
    """Quadrature nodes that serve every parameter, and the probability that each stands for under each."""
    density = law.density
    assert density is not None

    def posts(theta: Array) -> tuple[Array, ...]:
        measure = density.measure(theta)
        return *measure.ends, measure.knots, measure.hints

    lower, upper, knots, hints = jax.vmap(posts)(points)
    first = density.measure(points[0])

    def each(x: Array) -> Array:
        values = jax.vmap(lambda theta: density.logpdf(theta, (), x))(points)
        inside = ((x >= lower) & (x <= upper)) | jnp.any(x == first.atoms)
        return jnp.where(inside & jnp.isfinite(values), values, -np.inf)

    hull: Any = Interval(lower.min(), upper.max())
    hull = WithAtoms(interval=hull, atoms=first.support.atoms) if isinstance(first.support, WithAtoms) else hull
    cuts = jnp.concatenate([knots.ravel(), *([lower, upper] if density.support_function else [])])
    mixture = Measure(
        lambda x: jax.nn.logsumexp(each(x)) - np.log(len(points)),
        hull,
        hints[:: -(-len(points) // 8)].ravel(),
        jnp.where(jnp.isfinite(cuts), cuts, 0.0) if with_knots else jnp.zeros(0),
    )
    ratios = lambda x: len(points) * jax.nn.softmax(each(x))
    x, weights, _ = nodes(mixture, Integrand(ratios))
    return x, jnp.where(weights[None, :] > 0, weights[None, :] * jax.vmap(ratios, out_axes=1)(x), 0.0)


def continuous_cells(family: Family) -> Cells:
    # Knots multiply the nodes by the size of the grid, and only a density with kinks or jumps needs them.
    for with_knots in (False, True):
        x, probs = map(np.asarray, _shared_nodes(family.law, family.points, with_knots))
        mass = probs.sum(1)
        if np.abs(mass - 1).max() < 1e-9:
            break
    require_unit_mass(mass[np.abs(mass - 1).argmax()])
    kept = np.flatnonzero(probs.max(0) > np.exp(NEGLIGIBLE))
    kept = kept[np.argsort(x[kept])]
    with np.errstate(divide="ignore"):
        return Cells(_rows(family.law, x[kept]), np.log(probs[:, None, kept]))
