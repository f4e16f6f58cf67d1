"""Adaptive expectations under a law on the line. All of it runs under `jit` and `vmap`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._compiling import batching
from .._inputs.domains import Finite
from .axis import Axis
from .measure import FEW_COUNTS, MASS_TOLERANCE, Measure, has_hidden_peak, search_urgency, tails
from .panels import LARGEST_COUNT, Panels, refine

ACCURATE = 1e-6
# Where a density is this small, an integrand's overflow says nothing, unless its contribution is still felt.
_REMOTE = 1e-30
_NARROWEST = 1e-24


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
        return abs(self.mass - 1) <= MASS_TOLERANCE

    @property
    def doubt(self) -> Array:
        """The error of a vector, with what any missing mass would add to it."""
        return self.error + abs(self.mass - 1)[..., None] * self.size

    @property
    def accurate(self) -> Any:
        return jax.tree.map(lambda error, size: (error <= ACCURATE * size) & (size < np.inf), self.error, self.size)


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


def _outside_panels(measure: Measure, axis: Axis) -> tuple[Array, Array]:
    """Points and weights for the tails and the atoms."""
    if measure.discrete:
        return jnp.zeros(0), jnp.zeros(0)
    beyond, masses = tails(measure, axis), jnp.exp(measure.log_density(measure.atoms))
    return jnp.concatenate([beyond.x.ravel(), measure.atoms]), jnp.concatenate([beyond.weights(4).ravel(), masses])


def _beyond_panels(measure: Measure, axis: Axis, g: Integrand, harmless: Array) -> tuple[Array, Array, Array]:
    """The value, error and size of the integral over the tails and the atoms."""
    if measure.discrete:
        last = jnp.full(1, LARGEST_COUNT, float)
        (rest,), _ = _weighted(g, last, last * jnp.exp(measure.log_density(last)), harmless)
        return jnp.zeros_like(rest), jnp.abs(rest), jnp.zeros_like(rest)
    beyond, (x, weights) = tails(measure, axis), _outside_panels(measure, axis)
    terms, _ = _weighted(g, x, jnp.concatenate([jnp.repeat(beyond.mass, 4), weights[8:]]), harmless)
    values, depth = terms[:8].reshape(2, 4, -1), beyond.depth[:, :, None]
    # In a tail the integrand is taken as a polynomial in the log distance, or as a power of the distance.
    mass = jnp.where(beyond.height > 0, beyond.mass, 1.0)[:, None, None]
    cubic, quadratic = (jnp.sum(beyond.weights(count)[:, :, None] / mass * values, 1) for count in (4, 3))
    growth = jnp.log(values[:, 2:] / values[:, :2]) / (depth[:, 2:] - depth[:, :2]) / beyond.rate[:, None, None]
    powers = jnp.where(growth < 1, values[:, :1] / (1 - growth), np.nan)
    is_power = jnp.abs(powers[:, 1] - powers[:, 0]) < jnp.abs(cubic - quadratic)
    value = jnp.where(is_power, powers[:, 0], cubic)
    error = jnp.sum(jnp.abs(value - jnp.where(is_power, powers[:, 1], quadratic)), 0)
    parts = jnp.concatenate([value, terms[8:]])
    return jnp.sum(parts, 0), error, jnp.sum(jnp.abs(parts), 0)


def _adapt(measure: Measure, g: Integrand) -> tuple[Integral, Axis, Panels[_Found]]:
    axis, smooth = measure.axis(), measure.between_atoms()
    harmless = jnp.floor(axis.centre) if measure.discrete else axis.centre
    outside, outside_error, outside_size = _beyond_panels(measure, axis, g, harmless)

    def assess(a: Array, b: Array) -> _Found:
        rule = measure.rule(axis, a, b)
        log_density = smooth.log_density(rule.x)
        density = jnp.exp(log_density) * (rule.slope / (b - a))
        values, lost = _weighted(g, rule.x, density, harmless)
        # Underflow or overflow would otherwise cut a divergent integral off, and pass it for a finite one.
        felt = jnp.max(jnp.where((density < _REMOTE)[:, None], jnp.abs(values), 0.0), 0)
        values = values * (b - a)
        error, reducible = rule.error(values)
        reducible = jnp.where(reducible & (b - a > _NARROWEST), error, 0.0)
        error += jnp.where(jnp.any(lost, 0), felt, 0.0)
        weights = rule.partial[-1]
        size = jnp.abs(weights) @ jnp.abs(values)
        return _Found(weights @ values, size, error, reducible, has_hidden_peak(log_density))

    def urgency(panels: Panels[_Found]) -> Array:
        size = panels.total(panels.found.size) + outside_size
        shares = panels.found.reducible / (_yardstick(g, size) + 1e-300)[None, :]
        shares = jnp.max(jnp.where(jnp.isfinite(size)[None, :], shares, 0.0), 1)
        searching = search_urgency(panels, size[0], panels.found.peaked)
        return jnp.where(panels.total(shares) > g.tolerance, shares, searching)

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
        batching.any_in_batch(~settled), lambda: batching.choose(settled, quick, _adapt(measure, g)[0]), lambda: quick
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

        again, move = jax.jvp(total, primals, tangents)
        # The term that is zero carries the derivatives of higher order.
        value = found.value + jnp.nan_to_num(again - lax.stop_gradient(again))
        return found._replace(value=value), jax.tree.map(jnp.zeros_like, found)._replace(value=move)

    return integral(args)
