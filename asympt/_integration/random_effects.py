"""Normal random effects, integrated out by adaptive Gauss–Hermite quadrature."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxprs_in_params

from .._compiling import batching
from .._compiling.staging import is_eager
from .._jaxprs.markers import held_constant
from .._numerics.linalg import matmul, positive_inverse

_DEFAULT_NODES = {1: 31, 2: 15, 3: 9, 4: 7}
_MAX_NODES, _MAX_POINTS = 300, 2**16
_EAGER_TOLERANCE = 1e-5


@jax.jit
def _which_hermite_rule(shifted: Array) -> Array:
    """The identity. Its name marks the place in a trace where `with_shifted_rule` negates it."""
    return shifted


def _is_marker(eqn: Any) -> bool:
    return bool(eqn.params.get("name") == "_which_hermite_rule")


def has_integral(jaxpr: Any) -> bool:
    return any(_is_marker(eqn) or any(map(has_integral, jaxprs_in_params(eqn.params))) for eqn in jaxpr.eqns)


def with_shifted_rule(value: Any) -> Any:
    """A jaxpr with the nodes of each `integrate` in it moved between the usual ones, and spread a little wider.

    The move reverses the leading term of the error, so the two rules differ by about as much as either is wrong.
    """
    if isinstance(value, Jaxpr):
        return value.replace(
            eqns=[
                eqn.replace(primitive=lax.not_p, params={})
                if _is_marker(eqn)
                else eqn.replace(params={key: with_shifted_rule(v) for key, v in eqn.params.items()})
                for eqn in value.eqns
            ]
        )
    if isinstance(value, ClosedJaxpr):
        return value.replace(jaxpr=with_shifted_rule(value.jaxpr))
    return tuple(map(with_shifted_rule, value)) if type(value) is tuple else value


@functools.cache
def _rule(nodes: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Points and log weights for ∫ h(x) dx / (2π)^(size/2), exact for h = a polynomial times exp(−x²/2)."""
    x, w = np.polynomial.hermite_e.hermegauss(nodes)
    grid = np.array(list(itertools.product(range(nodes), repeat=size)))
    return x[grid], (np.log(w / np.sqrt(2 * np.pi)) + x**2 / 2)[grid].sum(1)


class _Search(NamedTuple):
    z: Array
    value: Array
    inverse: Array
    move: Array
    trials: Array
    running: Array


def _peak(h: Callable[[Array], Array], size: int) -> tuple[Array, Array]:
    """The mode of `h` by damped Newton steps from 0, and the inverse of minus its Hessian there."""

    def slope_and_more(z: Array) -> tuple[Array, tuple[Array, Array]]:
        value, slope = jax.value_and_grad(h)(z)
        return slope, (value, slope)

    def advance(state: _Search) -> _Search:
        z = state.z + state.move
        hessian, (value, slope) = jax.jacfwd(slope_and_more, has_aux=True)(z)
        inverse, _ = positive_inverse(-hessian)
        step = matmul(inverse, slope)
        gain = jnp.sum(step * slope)
        step = step / jnp.maximum(1.0, jnp.max(jnp.abs(step) / (2 + jnp.abs(z))))
        accepted = jnp.isfinite(value + gain) & (value >= state.value - 1e-10 * jnp.abs(value))
        moved = _Search(z, value, inverse, step, state.trials + 1, gain > 1e-12)
        shorter = state._replace(move=state.move / 4, trials=state.trials + 1, running=state.trials > 0)
        return batching.choose(accepted, moved, shorter)

    zeros = jnp.zeros(size)
    start = _Search(zeros, jnp.array(-np.inf, float), jnp.eye(size), zeros, jnp.array(0), jnp.array(True))
    end = lax.while_loop(lambda state: state.running & (state.trials < 100), advance, start)
    return end.z, end.inverse


def integrate(log_integrand: Callable[[Array], Any], scale: Any = 1.0, *, nodes: int | None = None) -> Array:
    """log E exp(`log_integrand`(b)), for a normal random effect b with mean 0.

    `scale` is the standard deviation of a single effect, a vector of those of up to four independent effects, or
    a matrix L for b = L·z with standard normal z. The Gauss–Hermite rule is centred at the integrand's mode and
    scaled by its curvature there. It has `nodes` points for each effect: by default 31, 15, 9 and 7 for one to
    four. Liu and Pierce (1994), *A note on Gauss–Hermite quadrature*.

    A fit repeats the integrals at its estimate with a shifted rule, and has the status INACCURATE if that
    matters. Called on concrete values, this function does the same and raises.
    """
    scale = jnp.asarray(scale, float)
    size = scale.shape[-1] if scale.ndim else 1
    if scale.ndim > 2 or size not in _DEFAULT_NODES:
        raise ValueError(f"`scale` has shape {scale.shape}, but it must describe from one to four random effects.")
    nodes = _DEFAULT_NODES[size] if nodes is None else nodes
    if not isinstance(nodes, int | np.integer) or not 3 <= nodes <= _MAX_NODES or nodes**size > _MAX_POINTS:
        most = min(_MAX_NODES, int(_MAX_POINTS ** (1 / size) + 1e-9))
        raise ValueError(f"`nodes` must be a whole number from 3 to {most}, not {nodes!r}.")

    def h(z: Array) -> Array:
        value = jnp.asarray(log_integrand(scale @ z if scale.ndim == 2 else scale * z.reshape(scale.shape)))
        if value.size != 1:
            raise ValueError(f"The function given to `integrate` must return one number, not shape {value.shape}.")
        return value.reshape(()) - jnp.sum(z * z) / 2

    # The integral does not depend on where the nodes are, so no derivative goes through the search for the mode.
    def placed() -> tuple[Array, Array]:
        mode, inverse = _peak(h, size)
        return mode, jnp.sqrt(inverse) if size == 1 else jnp.linalg.cholesky(inverse)

    mode, root = held_constant(placed)
    points, log_weights = _rule(int(nodes), size)

    def by_rule(shifted: Any) -> Array:
        spread = jnp.where(shifted, 1.05, 1.0) * root
        moved = points + jnp.where(shifted, np.pi / 2 / np.sqrt(nodes), 0.0)
        values = jax.vmap(lambda x: h(mode + matmul(spread, x)))(moved) + log_weights
        return jax.nn.logsumexp(values) + jnp.sum(jnp.log(jnp.diag(spread)))

    value = by_rule(_which_hermite_rule(np.False_))
    if is_eager() and not (gap := abs(float(value - by_rule(True)))) <= _EAGER_TOLERANCE:
        raise ValueError(
            f"The integral is not accurate with {nodes} nodes: its logarithm changes by {gap:.2g} when they are "
            "shifted. Give it more `nodes`, and check that the integrand is finite and smooth, with one peak."
        )
    return value
