"""Normal random effects, integrated out by adaptive Gauss–Hermite quadrature."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._compiling import batching
from .._compiling.closure import Closure, close
from .._compiling.staging import is_eager
from .._jaxprs.markers import held_constant, is_checking
from .._numerics.iterations import Progress, Trial, damped_steps
from .._numerics.linalg import matmul, positive_inverse

_DEFAULT_NODES = {1: 31, 2: 15, 3: 9, 4: 7}
_MAX_NODES, _MAX_POINTS = 300, 2**16
_EAGER_TOLERANCE = 1e-5
# Newton's method stops within about 10⁻⁶ widths of a mode, or gives up.
_NEGLIGIBLE_GAIN, _MAX_TRIALS = 1e-12, 100
# The second rule is this much wider, so that it also sees more of the tails.
_WIDER = 1.05

# Points on each axis of the search for other peaks. In a fit it costs about as much as one pass with derivatives.
_SCAN = {1: 256, 2: 32, 3: 12, 4: 8}
_EAGER_SCAN = {1: 2**16, 2: 512, 3: 64, 4: 20}
# It covers this many standard deviations. A peak further out shows as a rise towards the edge.
_SCAN_REACH = 10.0
# A scan on one axis is made in this many parts, so that it needs no more memory than the rule does.
_SCAN_STEPS = 8
_MAX_CLIMBS = 8
# A peak narrower than this share of the nodes' spacing can fall between the nodes of both rules.
_WIDTH_SEEN = 1 / 3


@functools.cache
def _rule(nodes: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Points and log weights for ∫ h(x) dx / (2π)^(size/2), exact for h = a polynomial times exp(−x²/2)."""
    x, w = np.polynomial.hermite_e.hermegauss(nodes)
    grid = np.array(list(itertools.product(range(nodes), repeat=size)))
    return x[grid], (np.log(w / np.sqrt(2 * np.pi)) + x**2 / 2)[grid].sum(1)


class _Peak(NamedTuple):
    z: Array
    value: Array
    inverse: Array


class _Climbs(NamedTuple):
    """The heaviest missed peak so far, and the heights of the scan's tops that are still to be climbed."""

    z: Array
    log_width: Array
    log_mass: Array
    heights: Array
    climbed: Array


def _peak(h: Callable[[Array], Array], origin: Array) -> _Peak:
    """A mode of `h` by damped Newton steps from `origin`, its height, and the inverse of minus the Hessian there."""

    def slope_and_more(z: Array) -> tuple[Array, tuple[Array, Array]]:
        value, slope = jax.value_and_grad(h)(z)
        return slope, (value, slope)

    def try_move(state: Progress[_Peak]) -> Trial[_Peak]:
        z = state.best.z + state.move
        hessian, (value, slope) = jax.jacfwd(slope_and_more, has_aux=True)(z)
        inverse, _ = positive_inverse(-hessian)
        step = matmul(inverse, slope)
        gain = jnp.sum(step * slope)
        step = step / jnp.maximum(1.0, jnp.max(jnp.abs(step) / (2 + jnp.abs(z))))
        accepted = jnp.isfinite(value + gain) & (value >= state.best.value - 1e-10 * jnp.abs(value))
        hopeless = ~accepted & (state.trials == 0)
        return Trial(_Peak(z, value, inverse), accepted, step, gain <= _NEGLIGIBLE_GAIN, hopeless)

    start = _Peak(origin, jnp.array(-np.inf, float), jnp.eye(len(origin)))
    return damped_steps(try_move, start, len(origin), _MAX_TRIALS).best


def _spread_of(inverse: Array) -> Array:
    return jnp.sqrt(inverse) if len(inverse) == 1 else jnp.linalg.cholesky(inverse)


def _tops_of_scan(h: Callable[[Array], Array], mode: Array, count: int) -> tuple[Array, Array]:
    """A grid with `count` points on each axis, and `h` at those that are above their neighbours; elsewhere −∞."""
    size = len(mode)
    # The grid is moved by an amount that differs between groups, so that they do not all step over the same peak.
    places = jnp.arange(count)[:, None] + (1e4 * mode[None, :]) % 1
    axes = 2 * jnp.sinh(np.arcsinh(_SCAN_REACH / 2) * (2 * places / count - 1))
    grid = jnp.stack(jnp.meshgrid(*axes.T, indexing="ij"), -1).reshape(-1, size)
    heights = lax.map(h, grid, batch_size=max(count ** (size - 1), count // _SCAN_STEPS))
    heights = jnp.where(jnp.isnan(heights), -np.inf, heights).reshape((count,) * size)
    top = jnp.isfinite(heights)
    for axis in range(size):
        rises = jnp.diff(heights, axis=axis, prepend=-np.inf, append=-np.inf) > 0
        top &= lax.slice_in_dim(rises, 0, -1, axis=axis) & ~lax.slice_in_dim(rises, 1, None, axis=axis)
    return grid, jnp.where(top, heights, -np.inf).ravel()


def _missed_peak(h: Callable[[Array], Array], mode: Array, root: Array, nodes: int, count: int) -> tuple[Array, Array]:
    """The heaviest peak of `h` that a rule at `mode` cannot see, and the log of its width; −∞ if there is none."""
    grid, heights = _tops_of_scan(h, mode, count)
    outermost, spacing = np.max(_rule(nodes, 1)[0]), np.pi / np.sqrt(nodes)
    to_nodes, _ = positive_inverse(matmul(root, root.T))

    def climb(state: _Climbs) -> _Climbs:
        highest = jnp.argmax(state.heights)
        z, value, inverse = _peak(h, grid[highest])
        # A peak among the nodes, and wide enough to cover some, makes the two rules differ if they get it wrong.
        among = jnp.sum((z - mode) * matmul(to_nodes, z - mode)) < outermost**2
        log_width = jnp.sum(jnp.log(jnp.diag(_spread_of(inverse))))
        wide = log_width > jnp.sum(jnp.log(jnp.diag(root))) + np.log(_WIDTH_SEEN * spacing)
        heavier = ~(among & wide) & (value + log_width > state.log_mass)
        best = batching.choose(heavier, (z, log_width, value + log_width), (state.z, state.log_width, state.log_mass))
        return _Climbs(*best, jnp.where(jnp.arange(len(grid)) == highest, -np.inf, state.heights), state.climbed + 1)

    nothing = jnp.array(-np.inf, float)
    start = _Climbs(mode, nothing, nothing, heights, jnp.array(0))
    end = lax.while_loop(lambda state: (state.climbed < _MAX_CLIMBS) & (jnp.max(state.heights) > -np.inf), climb, start)
    return end.z, end.log_width


# Each call of `fit` traces the user's function again. This `jit` spares it all but the integrand.
@functools.partial(jax.jit, static_argnames=("nodes", "count"))
def _log_integral(h: Closure, checking: Array, nodes: int, count: int) -> Array:
    """log ∫ exp h(z) dz / (2π)^(size/2), or when `checking` a second opinion on it, with a scan of `count` points."""
    (size,) = h.arguments[0].shape

    def placed() -> tuple[Array, Array]:
        mode, _, inverse = _peak(h, jnp.zeros(size))
        return mode, _spread_of(inverse)

    # The integral does not depend on where the nodes are, so no derivative goes through the search for the mode.
    mode, root = held_constant(placed)
    search = functools.partial(_missed_peak, h, mode, root, nodes, count)
    peak, log_width = held_constant(lambda: lax.cond(checking, search, lambda: (mode, jnp.array(-np.inf, float))))
    points, log_weights = _rule(nodes, size)
    # The move reverses the leading term of the error, so the two rules differ by about as much as either is wrong.
    moved = points + jnp.where(checking, np.pi / 2 / np.sqrt(nodes), 0.0)
    spread = jnp.where(checking, _WIDER, 1.0) * root
    places = mode[None, :] + jax.vmap(lambda x: matmul(spread, x))(moved)
    weights = log_weights + jnp.sum(jnp.log(jnp.diag(spread)))
    # The missed peak is one more node, which makes its share Laplace's approximation.
    return jax.nn.logsumexp(jax.vmap(h)(jnp.vstack([places, peak])) + jnp.append(weights, log_width))


def integrate(log_integrand: Callable[[Array], Any], scale: Any = 1.0, *, nodes: int | None = None) -> Array:
    """log E exp(`log_integrand`(b)), for a normal random effect b with mean 0.

    The Gauss–Hermite rule is centred at the integrand's mode and scaled by its curvature there. Liu and Pierce (1994),
    *A note on Gauss–Hermite quadrature*.

    A fit repeats the integrals at its estimate with a shifted rule, and searches for peaks that the nodes miss. If
    either matters, it has the status INACCURATE. Called on concrete values, this function does the same and raises.

    Args:
        log_integrand: The log of the integrand, as a function of b that gives one number.
        scale: The standard deviation of a single effect, a vector of those of up to four independent effects, or a
            matrix L for b = L·z with standard normal z.
        nodes: The number of points for each effect. By default it is 31, 15, 9 and 7 for one to four effects.

    Returns:
        The log of the integral. It can be differentiated in `scale` and in all that the integrand reads.

    Examples:
        >>> round(float(ap.integrate(lambda b: b, 2.0)), 6)  # log E exp(b) is half the variance
        2.0
    """
    scale = jnp.asarray(scale, float)
    size = scale.shape[-1] if scale.ndim else 1
    if scale.ndim > 2 or size not in _DEFAULT_NODES:
        raise ValueError(f"`scale` has shape {scale.shape}, but it must describe from one to four random effects.")
    nodes = _DEFAULT_NODES[size] if nodes is None else nodes
    if not isinstance(nodes, int | np.integer) or not 3 <= nodes <= _MAX_NODES or nodes**size > _MAX_POINTS:
        most = min(_MAX_NODES, int(_MAX_POINTS ** (1 / size) + 1e-9))
        raise ValueError(f"`nodes` must be a whole number from 3 to {most}, not {nodes!r}.")

    def log_joint(z: Array) -> Array:
        value = jnp.asarray(log_integrand(scale @ z if scale.ndim == 2 else scale * z.reshape(scale.shape)))
        if value.size != 1:
            raise ValueError(f"The function given to `integrate` must return one number, not shape {value.shape}.")
        return value.reshape(()) - jnp.sum(z * z) / 2

    h, count = close(log_joint, np.zeros(size)), (_EAGER_SCAN if is_eager() else _SCAN)[size]
    value: Array = _log_integral(h, is_checking(), int(nodes), count)
    if not is_eager():
        return value
    gap = abs(float(value - _log_integral(h, np.True_, int(nodes), count)))
    if not gap <= _EAGER_TOLERANCE:
        raise ValueError(
            f"The integral is not accurate with {nodes} nodes: its logarithm changes by {gap:.2g} when they are "
            "shifted and other peaks are counted. Give it more `nodes`, and check that the integrand is finite and "
            "smooth, with one peak."
        )
    return value
