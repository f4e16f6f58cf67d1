"""Adaptive expectations under a law on the line. All of it runs under `jit` and `vmap`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from . import lanes
from .axis import Axis
from .domains import Finite
from .measure import FEW_COUNTS, MASS_TOLERANCE, Measure, has_hidden_peak, search_urgency, tails
from .panels import LARGEST_COUNT, Panels, refine
from .sums import weigh

ACCURATE = 1e-6
# Where a density is this small, an integrand's overflow says nothing, unless its contribution is still felt.
_REMOTE = 1e-30


class Integrand(NamedTuple):
    """A `function` from a point to a vector or, if it is `nested`, to an `Integral` of vectors.

    The error aimed at is `tolerance` times the integral's size, with at most `splits` bisections.
    """

    function: Callable[[Any], Any]
    tolerance: float = 1e-11
    splits: int = 300
    nested: bool = False


class Integral(NamedTuple):
    """For each element of the integrand g: ∫g·f, an estimate of its `error`, and its `size` ∫|g|·f.

    `mass` is ∫f. An integral that diverges has an error that is not small beside its size.
    """

    value: Any
    error: Any
    size: Any
    mass: Array

    @property
    def normalised(self) -> Array:
        return jnp.abs(self.mass - 1) <= MASS_TOLERANCE

    @property
    def doubt(self) -> Array:
        """The error of a vector, with what any missing mass would add to it."""
        return self.error + jnp.abs(self.mass - 1)[..., None] * self.size

    @property
    def accurate(self) -> Any:
        return jax.tree.map(lambda error, size: (error <= ACCURATE * size) & jnp.isfinite(size), self.error, self.size)


class _Found(NamedTuple):
    value: Array
    size: Array
    error: Array
    reducible: Array
    peaked: Array


def _columns(g: Integrand, x: Array) -> Array:
    """A row for each point: 1, and then the integrand's value. Of a nested one also its size, error and mass."""
    values = jax.vmap(g.function)(x)
    parts = [values.value, values.size, values.doubt, values.mass[:, None]] if g.nested else [values]
    return jnp.concatenate([jnp.ones((len(x), 1)), *parts], 1)


def _integral(g: Integrand, value: Array, error: Array, size: Array) -> Integral:
    if not g.nested:
        return Integral(value[1:], error[1:], size[1:], value[0])
    own, sizes, doubts = jnp.split(value[1:-1], 3)
    return Integral(own, jnp.split(error[1:-1], 3)[0] + jnp.abs(doubts), sizes, value[-1])


def _yardstick(g: Integrand, size: Array) -> Array:
    """What the error of each column is measured against. Inner integrals may be 0 but for rounding."""
    if not g.nested:
        return size
    sizes = jnp.split(size[1:-1], 3)[1]
    return jnp.concatenate([size[:1], sizes, jnp.full(2 * len(sizes) + 1, np.inf)])


def _weighted(g: Integrand, x: Array, weights: Array, harmless: Array) -> tuple[Array, Array]:
    """The weighted columns, and which of them had to be left out."""
    # Inner integrals at absurd values of a covariate would take long to fail.
    absent = jnp.abs(weights) <= (1e-10 * _REMOTE if g.nested else 0.0)
    values = _columns(g, jnp.where(absent, harmless, x) if g.nested else x)
    lost = absent[:, None] | ((jnp.abs(weights) < _REMOTE)[:, None] & ~jnp.isfinite(values))
    return jnp.where(lost, 0.0, values * weights[:, None]), lost


def _terms(measure: Measure, g: Integrand, x: Array) -> Array:
    log_density = measure.log_density(x)
    return _weighted(g, x, jnp.exp(log_density), x[jnp.argmax(log_density)])[0]


def _outside_panels(measure: Measure, axis: Axis) -> tuple[Array, Array, Array]:
    """Points and weights for the atoms and the tails, and weights that give the error of those."""
    if measure.discrete:
        last = jnp.full(1, LARGEST_COUNT, float)
        return last, jnp.zeros(1), last * jnp.exp(measure.log_density(last))
    beyond, atoms = tails(measure, axis), measure.atoms
    weights = beyond.weights(4).ravel()
    return (
        jnp.concatenate([beyond.x.ravel(), atoms]),
        jnp.concatenate([weights, jnp.exp(measure.log_density(atoms))]),
        jnp.concatenate([weights - beyond.weights(3).ravel(), jnp.zeros_like(atoms)]),
    )


def _adapt(measure: Measure, g: Integrand) -> tuple[Integral, Axis, Panels[_Found]]:
    axis, smooth = measure.axis(), measure.between_atoms()
    harmless = jnp.floor(axis.centre) if measure.discrete else axis.centre
    x, weights, doubts = _outside_panels(measure, axis)
    bound = jnp.maximum(jnp.abs(weights), jnp.abs(doubts))
    terms = weigh(_weighted(g, x, bound, harmless)[0] / bound[:, None], (bound > 0).astype(float))
    outside, outside_size = weights @ terms, jnp.abs(weights) @ jnp.abs(terms)
    outside_error = jnp.abs(doubts[:4] @ terms[:4]) + jnp.abs(doubts[4:] @ terms[4:])

    def assess(a: Array, b: Array) -> _Found:
        rule = measure.rule(axis, a, b)
        log_density = smooth.log_density(rule.x)
        density = jnp.exp(log_density) * (rule.slope / (b - a))
        values, lost = _weighted(g, rule.x, density, harmless)
        # Underflow or overflow would otherwise cut a divergent integral off, and pass it for a finite one.
        felt = jnp.max(jnp.where((density < _REMOTE)[:, None], jnp.abs(values), 0.0), 0)
        values = values * (b - a)
        error, reducible = rule.error(values)
        error += jnp.where(jnp.any(lost, 0), felt, 0.0)
        weights = rule.partial[-1]
        size = jnp.abs(weights) @ jnp.abs(values)
        return _Found(weights @ values, size, error, jnp.where(reducible, error, 0.0), has_hidden_peak(log_density))

    def urgency(panels: Panels[_Found]) -> Array:
        size = panels.total(panels.found.size) + outside_size
        shares = jnp.max(panels.found.reducible / (_yardstick(g, size) + 1e-300)[None, :], 1)
        searching = search_urgency(panels, size[0], panels.found.peaked)
        urgent = jnp.where(panels.total(shares) > g.tolerance, shares, searching)
        return jnp.where(jnp.all(jnp.isfinite(size)), urgent, 0.0)

    panels = refine(assess, measure.edges(axis), urgency, g.splits)
    value, size, error = map(panels.total, panels.found[:3])
    return _integral(g, value + outside, error + outside_error, size + outside_size), axis, panels


def integrate(measure: Measure, g: Integrand) -> Integral:
    """∫g·f. It cannot be differentiated; `expectation` can."""
    if isinstance(measure.support, Finite):
        terms = _terms(measure, g, measure.atoms)
        return _integral(g, jnp.sum(terms, 0), jnp.zeros(terms.shape[1]), jnp.sum(jnp.abs(terms), 0))
    if not measure.discrete or g.nested:
        return _adapt(measure, g)[0]
    terms = _terms(measure, g, jnp.arange(float(FEW_COUNTS)))
    value, size = jnp.sum(terms, 0), jnp.sum(jnp.abs(terms), 0)
    rest = FEW_COUNTS * jnp.sum(jnp.abs(terms[-4:]), 0)
    settled, quick = (
        (jnp.abs(value[0] - 1) < 1e-12) & jnp.all(rest <= g.tolerance * size),
        _integral(g, value, rest, size),
    )
    return lax.cond(
        lanes.any_lane(~settled), lambda: lanes.choose(settled, quick, _adapt(measure, g)[0]), lambda: quick
    )


def nodes(measure: Measure, g: Integrand) -> tuple[Array, Array, Integral]:
    """Points and weights, the density included, that integrate `g`; and that integral.

    Points that do not matter have weight 0, and repeat the heaviest point. Beside a strong singularity or in a
    very heavy tail a few weights are negative.
    """
    if isinstance(measure.support, Finite):
        x, integral = measure.atoms, integrate(measure, g)
        weights = jnp.exp(measure.log_density(x))
    else:
        integral, axis, panels = _adapt(measure, g)
        kept = jnp.argsort(~panels.alive)[: len(panels.a) - g.splits]

        def of_panel(a: Array, b: Array, alive: Array) -> tuple[Array, Array]:
            rule = measure.rule(axis, a, b)
            density = jnp.exp(measure.between_atoms().log_density(rule.x))
            return rule.x, jnp.where(alive, density * rule.slope * rule.partial[-1], 0.0)

        inner = jax.vmap(of_panel)(panels.a[kept], panels.b[kept], panels.alive[kept])
        outer = _outside_panels(measure, axis)
        x, weights = (jnp.concatenate([inner[i].ravel(), outer[i]]) for i in range(2))
    heaviest, matters = x[jnp.argmax(weights)], jnp.abs(weights) > _REMOTE
    if not g.nested:
        terms, lost = _weighted(g, x, weights, heaviest)
        matters = jnp.any(jnp.abs(terms) > 1e-18 * jnp.append(1.0, integral.size)[None, :], 1) & ~jnp.any(lost, 1)
    return jnp.where(matters, x, heaviest), jnp.where(matters, weights, 0.0), integral


def carried(measure: Measure, x: Array, weights: Array) -> tuple[Array, Array]:
    """Nodes of `measure` with derivatives: they travel with its ends, knots and atoms, so that moving
    kinks and jumps have their share, and their weights follow the density."""
    stretch: Any = 0.0
    if isinstance(measure.support, Finite):
        x = jnp.where(weights != 0, measure.atoms, x)
    elif not measure.discrete:
        posts = jnp.concatenate([jnp.stack(measure.ends), measure.knots, measure.atoms])
        posts = jnp.where(jnp.isfinite(posts), posts, posts[jnp.argmax(jnp.isfinite(posts))])
        posts = jnp.sort(jnp.where(jnp.isfinite(posts), posts, 0.0))
        places = lax.stop_gradient(posts)
        shift, stretch = jax.jvp(lambda x: jnp.interp(x, places, posts - places), (x,), (jnp.ones_like(x),))
        x, stretch = x + shift, jnp.where(jnp.any(x[:, None] == measure.atoms[None, :], 1), 0.0, stretch)
    log_density = jax.vmap(measure.logf)(x)
    return x, weights * (1 + stretch) * jnp.exp(log_density - lax.stop_gradient(log_density))


def expectation(make: Callable[[Any], tuple[Measure, Integrand]], args: Any) -> Integral:
    """`integrate(*make(args))`, whose value can be differentiated in `args`. `make` must close over no tracer."""

    @jax.custom_jvp
    def integral(args: Any) -> Integral:
        return integrate(*make(args))

    @integral.defjvp
    def _(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Integral, Integral]:
        x, weights, found = nodes(*make(lax.stop_gradient(primals[0])))

        def total(args: Any) -> Array:
            measure, g = make(args)
            moved, moved_weights = carried(measure, x, weights)
            values = jax.vmap(g.function)(moved)
            return moved_weights @ (values.value if g.nested else values)

        move = jax.jvp(total, primals, tangents)[1]
        return found._replace(value=integral(*primals).value), jax.tree.map(jnp.zeros_like, found)._replace(value=move)

    return integral(args)
