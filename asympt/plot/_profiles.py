"""Profile likelihoods."""

from typing import TYPE_CHECKING

import numpy as np

from .._inference.profiles import ProfileContour, ProfileCurve
from . import _style as style

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def profile(curve: ProfileCurve, *, ax: "Axes | None" = None) -> "Axes":
    """The deviance of a `profile_curve`, with the line below which the profile interval lies.

    Args:
        curve: A result of `ap.profile_curve`.
        ax: The axes to draw on, by default those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> import asympt as ap
        >>> fit = ap.fit(ap.Model(lambda mu, y: -0.5 * (y - mu) ** 2), [1.0, 2.0, 9.0], 0.0)
        >>> ax = ap.plot.profile(ap.profile_curve(fit, "theta"))
    """
    ax = style.axes(ax)
    ax.plot(np.asarray(curve.values), np.asarray(curve.deviance), color=style.colour(0))
    ax.axhline(float(curve.threshold), label=f"{100 * curve.level:g}% level", **style.REFERENCE)
    ax.plot(float(curve.estimate), 0.0, style.marker(0), color=style.colour(0))
    return style.finish(ax, curve.name, "deviance")


def contours(*regions: ProfileContour, ax: "Axes | None" = None) -> "Axes":
    """The edges of one or more results of `profile_contour`, around the estimate. An open side is left undrawn.

    Args:
        *regions: Results of `ap.profile_contour` for one pair of parameters.
        ax: The axes to draw on, by default those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> import asympt as ap
        >>> fit = ap.fit(ap.models.normal(), [1.0, 2.0, 3.0, 6.0], {"mu": 0.0, "sigma": 1.0})
        >>> ax = ap.plot.contours(ap.profile_contour(fit, ("mu", "sigma")))
    """
    if not regions:
        raise ValueError("Give one or more results of ap.profile_contour.")
    ax = style.axes(ax)
    for index, region in enumerate(regions):
        points = np.concatenate([region.points, region.points[:1]])
        ax.plot(
            *np.where(np.isfinite(points), points, np.nan).T,
            color=style.colour(index),
            label=f"{100 * region.level:g}%",
        )
        ax.plot(*np.asarray(region.estimate), "+", color=style.REFERENCE["color"])
    return style.finish(ax, *regions[0].names)
