"""The posterior distribution."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from .._compiling.partly_traced import PartlyTraced
from .._compiling.staging import is_traced, staged
from .._derivatives.parameter_function import Traced, of_parameters
from .._derivatives.sums import weigh
from .._fitting.inputs import FitInputs
from .._fitting.parameter_density import Nodes, ParameterDensity
from .._functions.tails import check_level
from .._inputs.aliases import Params
from .._inputs.layout import Layout, ravel
from .._integration.points import MAX_PARETO_SHAPE
from .._integration.sinh_grid import Grid
from .._reporting.report import Report
from .._solving.status import Status, estimate_is_valid
from ._integration import MIN_EFFECTIVE_DRAWS, Integral
from ._setup import FromLikelihood


def _falls(density: ParameterDensity) -> np.ndarray:
    """Which moving coordinates fall as z rises: those with only an upper bound."""
    return (density.chart.bounded & ~np.isfinite(density.chart.lower))[list(density.free)]


@staged
def _quantiles(density: ParameterDensity, integral: Integral, grid: Grid | None, levels: Any) -> Array:
    def of_sample(values: Array) -> Array:
        values, weights = jax.lax.sort((values, integral.nodes.weights), num_keys=1)
        return jnp.interp(levels, jnp.cumsum(weights) - weights / 2, values)

    def of_grid(p: Array) -> Array:
        assert grid is not None
        z = jax.vmap(grid.quantile)(integral.marginals, jnp.where(_falls(density), 1 - p, p))
        return density.box(integral.centre + jnp.sqrt(jnp.diag(integral.spread)) * z)

    found = jax.vmap(of_sample, 1)(integral.nodes.theta) if grid is None else jax.vmap(of_grid, out_axes=1)(levels)
    return jnp.where(estimate_is_valid(integral.code), found, np.nan)


@staged
def _cdf(density: ParameterDensity, integral: Integral, grid: Grid | None, theta: Array) -> Array:
    below = integral.nodes.weights @ (integral.nodes.theta <= theta[None, :]).astype(float)
    if grid is not None:
        chart, free = density.chart, np.array(density.free)
        z = (density.unconstrained(theta) - integral.centre) / jnp.sqrt(jnp.diag(integral.spread))
        inside = (theta > chart.lower)[free] & (theta < chart.upper)[free]
        p = jax.vmap(grid.cdf)(integral.marginals, jnp.where(inside, z, 0.0))
        below = below.at[free].set(jnp.where(inside, jnp.where(_falls(density), 1 - p, p), below[free]))
    return jnp.where(estimate_is_valid(integral.code) & ~jnp.isnan(theta), below, np.nan)


@staged
def _expect(g: Traced, nodes: Nodes, code: Array) -> Array:
    return jnp.where(estimate_is_valid(code), jnp.sum(weigh(jax.vmap(g)(nodes.theta), nodes.weights), 0), np.nan)


class Posterior(FromLikelihood):
    """A posterior, and an estimator to `ap.simulate`.

    Attributes:
        params: The posterior mean.
        se: The posterior standard deviations.
        cov: The posterior covariance.
        log_evidence: log ∫likelihood·prior.
        method: How it was integrated.
        error: A quadrature's error, or 1/√`ess` for importance sampling.
        ess: The effective number of draws of importance sampling.
        pareto_k: The tail shape of its weights, which should be below 0.7.
        ok: Whether the integral can be trusted. If not, results are NaN.
    """

    layout: Layout = eqx.field(static=True)
    kept: PartlyTraced[tuple[FitInputs, ParameterDensity]]
    integral: Integral
    method: str = eqx.field(static=True)
    grid: Grid | None = eqx.field(static=True)

    flat = property(lambda self: self.integral.mean)
    flat_se = property(lambda self: self.integral.se)
    params = property(lambda self: self.layout.unravel(self.flat))
    se = property(lambda self: self.layout.unravel(self.flat_se))
    cov = property(lambda self: self.integral.cov)
    names = property(lambda self: list(self.layout.names))
    code = property(lambda self: self.integral.code)
    ok = property(lambda self: estimate_is_valid(self.code))
    se_ok = property(lambda self: self.code == Status.OK.value)
    log_evidence = property(lambda self: self.integral.log_evidence)
    error = property(lambda self: self.integral.errors[..., 0])
    pareto_k = property(lambda self: self.integral.pareto_k)
    ess = property(lambda self: self.integral.ess)

    @property
    def status(self) -> Any:
        return self.code if is_traced(self.code) or self.code.ndim else Status(int(self.code))

    @property
    def message(self) -> str:
        if self.status == Status.BAD_VARIANCE:
            return "The posterior's tails are too heavy for a variance. Its quantiles and intervals are valid."
        if self.status == Status.NO_MAXIMUM:
            return "The posterior runs off to a bound or to infinity, so it is probably improper. Change the prior."
        if self.status != Status.INACCURATE:
            return str(self.status.message)
        if self.method == "draws":
            return (
                "The draws have not converged to this posterior: their parts disagree, or their centre or spread is "
                "not that of the density. Run the sampler for longer, drop its warm-up, and check that it had the same "
                "model, data and prior."
            )
        if self.grid is not None:
            return (
                f"The quadrature did not converge (error {float(self.error):.2g}). The posterior may be improper, or "
                "cut off where `constraints` do not say so."
            )
        return (
            f"Importance sampling is unreliable: Pareto k is {float(self.pareto_k):.2f} (limit {MAX_PARETO_SHAPE}) "
            f"with {float(self.ess):.0f} effective draws (least {MIN_EFFECTIVE_DRAWS}). The posterior may be "
            "improper. If it is only far from normal, sample it with BlackJAX or NumPyro and pass the `draws`."
        )

    def quantile(self, p: ArrayLike) -> Array:
        """Each parameter's marginal quantiles.

        Args:
            p: Probabilities strictly between 0 and 1.

        Returns:
            An array of shape (d, *p.shape).
        """
        if self.code.ndim:
            return jax.vmap(lambda one: one.quantile(p))(self)
        levels = jnp.asarray(p, float) if is_traced(p) else np.asarray(p, float)
        if not is_traced(p) and not np.all((levels > 0) & (levels < 1)):
            raise ValueError(f"`p` must lie strictly between 0 and 1, not {p!s}.")
        found = _quantiles(self.density, self.integral, self.grid, levels.ravel())
        return found if levels.ndim == 1 else found.reshape(-1, *levels.shape)

    def confint(self, level: float = 0.95) -> Array:
        """Equal-tailed credible intervals.

        Args:
            level: The posterior probability of each.

        Returns:
            An array of shape (d, 2).
        """
        check_level(level)
        return self.quantile([(1 - level) / 2, (1 + level) / 2])

    def cdf(self, theta: Params) -> Array:
        """For each parameter, the posterior probability that it is at most its value in `theta`.

        Args:
            theta: Values shaped like the parameters.

        Returns:
            A flat vector of probabilities.
        """
        if self.code.ndim:
            return jax.vmap(lambda one: one.cdf(theta))(self)
        return _cdf(self.density, self.integral, self.grid, flat_like(theta, self.layout, "theta"))

    def expect(self, g: Callable[[Any], Any]) -> Array:
        """The posterior mean of g(θ). A quadrature is only rough for a g with jumps: use `cdf` for probabilities."""
        if self.code.ndim:
            return jax.vmap(lambda one: one.expect(g))(self)
        return _expect(of_parameters(g, self.layout, "function g"), self.integral.nodes, self.code)

    def summary(self, level: float = 0.95) -> Report:
        """A table of means, standard deviations, medians and credible intervals."""
        if is_traced(self.code) or self.code.ndim:
            raise TypeError("A table needs one concrete posterior; this one is traced or batched.")
        check_level(level)
        tail, count = (1 - level) / 2, len(self.integral.nodes.weights)
        diagnostics = f"Pareto k = {float(self.pareto_k):.2f}, {float(self.ess):,.0f} effective draws"
        how = {
            "quadrature": f"By quadrature on {count:,} nodes; error estimate {float(self.error):.1g}.",
            "importance": f"By importance sampling with {count:,} draws; {diagnostics}.",
            "draws": f"From {count:,} given draws. The evidence is by importance sampling; {diagnostics}.",
        }
        title = [f"Posterior; log evidence = {float(self.log_evidence):.8g}"]
        verdict = [] if self.se_ok else [f"{self.status.name}: {self.message}"]
        columns = np.column_stack([self.flat, self.flat_se, self.quantile([tail, 0.5, 1 - tail])])
        header = ["", "mean", "sd", f"{100 * tail:g}%", "50%", f"{100 - 100 * tail:g}%"]
        rows = [[label, *row] for label, row in zip(self.labels, columns, strict=True)]
        return Report([*title, *verdict], header, rows, [how[self.method]])

    def __repr__(self) -> str:
        if is_traced(self.code) or np.ndim(self.code):
            return f"Posterior(names={self.names}, shape={np.shape(self.flat)})"
        return str(self.summary())

    def _repr_html_(self) -> str | None:
        return None if np.ndim(self.code) else self.summary().to_html()


def flat_like(theta: Params, layout: Layout, name: str) -> Any:
    flat, own = ravel(theta, name)
    if own.names != layout.names:
        raise ValueError(f"`{name}` has the parameters {list(own.names)[:9]}, not {list(layout.names)[:9]}.")
    return flat
