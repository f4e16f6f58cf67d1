"""Covariance that is robust to heteroskedasticity and autocorrelation."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._compiling import batching
from .._compiling.staging import is_traced
from .._derivatives.sums import weigh
from .._inputs.data import Table
from .._solving.objective import Objective
from .._solving.problems import Problem
from .._solving.solution import Solution, Task
from .base import Covariance, Robust, UnitKind, Variance
from .frame import Frame

# Up to this bandwidth, matrix products are faster than a Fourier transform.
_BAND = 48


def _parzen(x: Array) -> Array:
    return jnp.where(x < 0.5, 1 - 6 * x**2 * (1 - x), 2 * jnp.maximum(1 - x, 0.0) ** 3)


def _quadratic_spectral(x: Array) -> Array:
    z = jnp.clip(1.2 * np.pi * x, 1e-2, 1e300)
    small = (1.2 * np.pi * x) ** 2
    return jnp.where(small < 1e-4, 1 - small / 10 + small**2 / 280, 3 / z**2 * (jnp.sin(z) / z - jnp.cos(z)))


class _Kernel(NamedTuple):
    weight: Callable[[Array], Array]
    # Whether the weight is zero from the bandwidth on.
    truncated: bool
    # The bandwidth is lags + `offset`. Its automatic value is `constant`·(αn)^(1/(2·`order` + 1)).
    offset: int
    order: int
    constant: float


_KERNELS = {
    "bartlett": _Kernel(lambda x: jnp.maximum(1 - x, 0.0), True, 1, 1, 1.1447),
    "parzen": _Kernel(_parzen, True, 1, 2, 2.6614),
    "quadratic_spectral": _Kernel(_quadratic_spectral, False, 0, 2, 1.3221),
}


def _smoothed_in_band(series: Array, weight: Callable[[Any], Array]) -> Array:
    """Σⱼ weight(i − j)·series[:, j] over i − `_BAND` ≤ j ≤ i, as two products with blocks of a Toeplitz matrix."""
    size, n = series.shape
    blocks = jnp.pad(series, ((0, 0), (_BAND, -n % _BAND))).reshape(-1, _BAND)
    lag = np.arange(_BAND)[None, :] - np.arange(_BAND)[:, None]
    within, carried = (blocks @ weight(lag + shift) for shift in (0, _BAND))
    return within.reshape(size, -1)[:, _BAND : _BAND + n] + carried.reshape(size, -1)[:, :n]


def _smoothed_by_fft(series: Array, weight: Callable[[Any], Array]) -> Array:
    """The same over all j ≤ i, in a time that does not depend on the number of lags."""
    n = series.shape[1]
    length = 2 ** (2 * n - 1).bit_length()
    spectrum = jnp.fft.rfft(series, length) * jnp.fft.rfft(weight(jnp.arange(n)), length)[None, :]
    return jnp.fft.irfft(spectrum, length)[:, :n]


class HAC(Robust):
    """Errors for serially dependent rows, in their given order: the meat is Σᵢⱼ k(|i − j|/b)·ψᵢψⱼᵀ.

    `kernel` is `"bartlett"` (Newey and West, 1987) or `"parzen"`, with b = `lags` + 1, or
    `"quadratic_spectral"`, with b = `lags`. Without `lags`, b comes from the AR(1) rule of Andrews (1991),
    applied to each parameter's standardised influence. There is no prewhitening, and no factor n/(n − k)
    unless `adjust`, which gives Stata's `newey`.

    Args:
        lags: A number that is at least 0, or None for the automatic choice.
        kernel: How the weight falls with the lag.
        adjust: Whether to multiply by n/(n − k).

    Examples:
        >>> import asympt as ap
        >>> mean = ap.LeastSquares(lambda mu, y: y - mu)
        >>> fit = ap.fit(mean, [1.0, 2.0, 3.0, 6.0], 0.0, cov=ap.HAC(1))
        >>> print(f"{fit.params:.3f} {fit.se:.3f}")
        3.000 1.000
    """

    lags: Any
    kernel: str = eqx.field(static=True)
    adjust: bool = eqx.field(static=True)

    units: ClassVar[UnitKind] = "block"

    def __init__(self, lags: Any = None, kernel: str = "bartlett", *, adjust: bool = False) -> None:
        kernel = "quadratic_spectral" if kernel == "qs" else kernel.lower().replace("-", "_")
        if kernel not in _KERNELS:
            raise ValueError(f"`kernel` must be one of {list(_KERNELS)}, not {kernel!r}.")
        if lags is not None and not is_traced(lags):
            if isinstance(lags, str) or not 0 <= lags < np.inf:
                raise ValueError(
                    f"`lags` must be a number that is at least 0, or None for an automatic one, not {lags!r}."
                )
            lags = np.float64(lags)
        self.lags, self.kernel, self.adjust = lags, kernel, adjust

    def bind(self, problem: Problem, table: Table, objective: Objective) -> Covariance:
        if self.lags is not None and not is_traced(self.lags) and self.lags >= table.n:
            raise ValueError(f"`lags` is {self.lags:g}, but there are only {table.n} rows.")
        return self

    def _automatic_lags(self, rows: Array, n: Array) -> Array:
        kernel = _KERNELS[self.kernel]
        squares = jnp.sum(rows**2, 0)
        rho = jnp.clip(jnp.sum(rows[1:] * rows[:-1], 0) / jnp.where(squares > 0, squares, 1.0), -0.97, 0.97)
        long_run = jnp.where(squares > 0, ((1 + rho) / (1 - rho)) ** 2, 0.0)
        roughness = 4 * rho**2 / (1 - rho) ** 2 / (1 + rho if kernel.order == 1 else 1 - rho) ** 2
        alpha = long_run @ roughness / (jnp.sum(long_run) + 1e-300)
        bandwidth = jnp.minimum(kernel.constant * (alpha * n) ** (1 / (2 * kernel.order + 1)), n - 1)
        return lax.stop_gradient(jnp.floor(bandwidth) if kernel.offset else bandwidth)

    def of_sum(self, rows: Array, objective: Objective) -> Variance:
        kernel, rows = _KERNELS[self.kernel], weigh(rows, objective.weights)
        lags = self._automatic_lags(rows, objective.count) if self.lags is None else self.lags
        bandwidth = lags + kernel.offset + 1e-200

        def weight(lag: Any) -> Array:
            """Half of the meat is summed, and the other half is its transpose."""
            return jnp.where(lag > 0, kernel.weight(jnp.abs(lag) / bandwidth), 0.5 * (lag == 0))

        in_band, by_fft = (functools.partial(way, rows.T, weight) for way in (_smoothed_in_band, _smoothed_by_fft))
        half = (
            lax.cond(batching.any_in_batch(bandwidth > _BAND), by_fft, in_band) if kernel.truncated else by_fft()
        ) @ rows
        return Variance(half + half.T, detail=lags)

    def estimate(self, task: Task, solution: Solution) -> Variance:
        variance, n = super().estimate(task, solution), task.objective.count
        return variance._replace(matrix=variance.matrix * (n / (n - task.free_count) if self.adjust else 1.0))

    def in_frame(self, task: Task, solution: Solution, frame: Frame, blind: Array) -> Array:
        # Automatic lags are those for θ's own coordinates.
        lags = self.estimate(task, solution).detail if self.lags is None else self.lags
        return Robust.in_frame(HAC(lags, self.kernel, adjust=self.adjust), task, solution, frame, blind)

    def describe(self, detail: float) -> str:
        lags = f"{detail:.3g} lags (automatic)" if self.lags is None else f"{detail:.3g} lags"
        factor = "times n/(n-k)" if self.adjust else "no small-sample factor"
        return f"HAC sandwich, {self.kernel} kernel, {lags}, observed bread, no prewhitening, {factor}"
