"""Marginal posteriors."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from .._fitting.estimate import WaldEstimate
from ..bayes._result import Posterior
from . import _style as style
from ._parts import normal_density, position

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def posterior(
    found: Posterior,
    parameter: str | None = None,
    *,
    sandwich: bool = False,
    level: float = 0.95,
    ax: "Axes | None" = None,
) -> "Axes":
    """One parameter's marginal posterior, with its credible interval shaded, beside the normal limit.

    Args:
        found: A result of `ap.bayes.posterior`.
        parameter: The one to show. It may be left out if only one is free.
        sandwich: Whether to add the normal law with the robust variance.
        level: The level of the credible interval.
        ax: The axes to draw on, by default those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> import asympt as ap
        >>> normal = ap.Model(lambda mu, y: -0.5 * (y - mu) ** 2)
        >>> ax = ap.plot.posterior(ap.bayes.posterior(normal, [1.0, 2.0, 9.0], 0.0, lambda mu: -0.5 * mu**2))
    """
    if np.ndim(found.ok) or not found.ok:
        raise ValueError("The plot needs one posterior that is `ok`.")
    names = list(found.labels) if parameter in found.labels else found.names
    j = position(parameter, names, np.flatnonzero(np.asarray(found.flat_se) != 0))
    tail = min(0.001, (1 - level) / 4)
    (first, last), (lower, upper) = np.asarray(found.quantile([tail, 1 - tail]))[j], np.asarray(found.confint(level))[j]
    if first == last:
        raise ValueError(f"{names[j]} is fixed, so it has no density.")
    smooth = found.method == "quadrature"
    edges = np.linspace(first, last, 241 if smooth else 41)
    thetas = found.layout.unravel(np.repeat(edges[:, None], len(names), 1))
    height = np.diff(np.asarray(jax.vmap(found.cdf)(thetas))[:, j]) / np.diff(edges)
    x, y = ((edges[1:] + edges[:-1]) / 2, height) if smooth else (np.repeat(edges, 2)[1:-1], np.repeat(height, 2))

    ax = style.axes(ax)
    ax.plot(x, y, color=style.colour(0), label="posterior")
    inside = np.linspace(lower, upper, 600)
    ax.fill_between(
        inside, np.interp(inside, x, y), color=style.colour(0), label=f"{100 * level:g}% credible", **style.BAND
    )
    normals: list[tuple[str, WaldEstimate, dict[str, Any]]] = [("normal limit", found.normal_limit(), style.REFERENCE)]
    normals += [("sandwich", found.sandwich(), {"color": style.colour(1)})] if sandwich else []
    for label, normal, look in normals:
        if normal.se_ok:
            centre, sd = float(normal.flat[j]), float(normal.flat_se[j])
            x = centre + sd * np.linspace(-3.3, 3.3, 200)
            ax.plot(x, normal_density(x, centre, sd), label=label, **look)
    ax.set_ylim(bottom=0)
    return style.finish(ax, found.labels[j], "density")
