"""Curves that theory gives: risk, power, influence, and predictions beside simulations."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from .._inputs.layout import not_found
from ..decision import RiskFunction
from ..theory import Comparison, Limit, LocalRisk, PowerGap
from . import _style as style
from ._parts import position

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def _labelled(results: Any, kind: type, maker: str) -> list[tuple[str | None, Any]]:
    pairs = [(style.plain(k), v) for k, v in results.items()] if isinstance(results, Mapping) else [(None, results)]
    if not pairs or not all(isinstance(result, kind) for _, result in pairs):
        raise TypeError(f"Give a result of ap.{maker}, or a dict of them by name.")
    return list(pairs)


def _along(h: np.ndarray) -> np.ndarray:
    """The coordinate of h that varies most."""
    return h[:, np.ptp(h, axis=0).argmax()]


def _curve(ax: "Axes", index: int, label: str | None, x: np.ndarray, values: np.ndarray, errors: np.ndarray) -> None:
    order = np.argsort(x)
    x, y, margin, colour = x[order], values[order], 1.96 * errors[order], style.colour(index)
    ax.plot(x, y, color=colour, label=label, marker=style.marker(index) if len(x) <= 15 else "", markersize=4)
    ax.fill_between(x, y - margin, y + margin, color=colour, **style.BAND)


def risk_functions(
    risks: RiskFunction | Mapping[str, RiskFunction],
    parameter: str | None = None,
    *,
    bound: float | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Results of `decision.risk`, with bands of 1.96 errors.

    Args:
        risks: One result, or a dict of them by name.
        parameter: The one to plot against, if several vary.
        bound: A level to draw, such as the minimax risk.
        ax: The axes to draw on, by default those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> import asympt as ap
        >>> from jax.scipy.stats import norm
        >>> normal = ap.Model(lambda mu, y: norm.logpdf(y, mu), support=ap.real)
        >>> ax = ap.plot.risk_functions(ap.decision.risk(normal, lambda y: y[0] / 2, [-1.0, 0.0, 1.0]))
    """
    pairs = _labelled(risks, RiskFunction, "decision.risk")
    columns = [position(parameter, r.names, np.flatnonzero(np.ptp(r.points, axis=0))) for _, r in pairs]
    ax = style.axes(ax)
    for index, ((label, found), j) in enumerate(zip(pairs, columns, strict=True)):
        _curve(ax, index, label, found.points[:, j], found.risk, found.error)
    if bound is not None:
        ax.axhline(bound, label="bound", **style.REFERENCE)
    return style.finish(ax, found.names[j], "risk")


def local_risk(risks: LocalRisk | Mapping[str, LocalRisk], *, ax: "Axes | None" = None) -> "Axes":
    """Risk curves in h, from `theory.local_risk` or `theory.limit_risk`, with bands of 1.96 errors and the bound.

    Args:
        risks: One result, or a dict of them by name.
        ax: The axes to draw on, by default those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> import asympt as ap
        >>> from jax.scipy.stats import norm
        >>> normal = ap.Model(lambda mu, y: norm.logpdf(y, mu), support=ap.real)
        >>> ax = ap.plot.local_risk(ap.theory.limit_risk(lambda mean: mean / 2, normal, 0.0, [0.0, 2.0], n=100))
    """
    pairs = _labelled(risks, LocalRisk, "theory.local_risk")
    ax = style.axes(ax)
    for index, (label, found) in enumerate(pairs):
        _curve(ax, index, label, _along(found.h), found.risk, found.error)
    for index, bound in enumerate({float(f"{found.bound:.9g}") for _, found in pairs if np.isfinite(found.bound)}):
        ax.axhline(bound, label=None if index else "local minimax bound", **style.REFERENCE)
    # Room for the legend above the peaks.
    low, high = ax.get_ylim()
    ax.set_ylim(low, high + 0.07 * (len(pairs) + 1) * (high - low))
    return style.finish(ax, "h", "local risk")


def power_gap(gaps: PowerGap | Mapping[str, PowerGap], *, ax: "Axes | None" = None) -> "Axes":
    """The power in h of results of `theory.power_gap`, under the envelope of the first.

    Args:
        gaps: One result, or a dict of them by name.
        ax: The axes to draw on, by default those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> import asympt as ap
        >>> from jax.scipy.stats import norm
        >>> normal = ap.Model(lambda mu, y: norm.logpdf(y, mu), support=ap.real)
        >>> ax = ap.plot.power_gap(ap.theory.power_gap(lambda y: y, normal, 0.0, [1.0, 2.0]))
    """
    pairs = _labelled(gaps, PowerGap, "theory.power_gap")
    ax = style.axes(ax)
    for index, (label, found) in enumerate(pairs):
        _curve(ax, index, label, _along(found.h), found.power, found.error)
    x = _along(pairs[0][1].h)
    ax.plot(np.sort(x), pairs[0][1].envelope[np.argsort(x)], label="envelope", **style.REFERENCE)
    ax.set_ylim(0, 1.02)
    return style.finish(ax, "h", "power")


def influence(
    limits: Limit | Mapping[str, Limit],
    x: ArrayLike,
    parameter: str | None = None,
    *,
    column: str | None = None,
    others: Mapping[str, Any] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """The influence of an observation at each of `x`.

    Args:
        limits: A result of `theory.limit`, or a dict of them by name.
        x: A vector of values of the observation.
        parameter: The one that is influenced, by default the first.
        column: If a row has several columns, the one that takes `x`.
        others: The values of the other columns.
        ax: The axes to draw on, by default those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> import asympt as ap
        >>> from jax.scipy.stats import norm
        >>> normal = ap.Model(lambda mu, y: norm.logpdf(y, mu), support=ap.real)
        >>> ax = ap.plot.influence(ap.theory.convolution_bound(normal, 0.0), [-2.0, 0.0, 2.0])
    """
    pairs, x = _labelled(limits, Limit, "theory.limit"), np.asarray(x, float)
    if x.ndim != 1:
        raise ValueError(f"`x` must be a vector of values of one observation, not of shape {x.shape}.")
    if column is None and any(isinstance(found.law.row, dict) for _, found in pairs):
        raise ValueError("A row has several columns. Name the `column` that takes `x`, and give the `others`.")
    x, parameter = np.sort(x), parameter or pairs[0][1].names[0]
    rows, curves = x if column is None else {**(others or {}), column: x}, []
    for _, found in pairs:
        curves.append(np.broadcast_to(found.influence(rows)[..., position(parameter, found.names, [0])], x.shape))
    ax = style.axes(ax)
    for index, ((label, _), curve) in enumerate(zip(pairs, curves, strict=True)):
        ax.plot(x, curve, color=style.colour(index), label=label)
    ax.axhline(0, **style.REFERENCE)
    return style.finish(ax, column or "observation", f"influence on {parameter}")


def beside_simulation(
    comparison: Comparison, measure: str = "coverage", parameter: str | None = None, *, ax: "Axes | None" = None
) -> "Axes":
    """A result of `theory.beside_simulation`: lines are predictions, and points simulations ± 1.96 Monte Carlo errors.

    Args:
        comparison: The result to draw.
        measure: "bias", "variance", "coverage" or "power". Bias and variance are shown times n.
        parameter: The one to show, by default the first.
        ax: The axes to draw on, by default those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> import asympt as ap
        >>> from jax.scipy.stats import norm
        >>> normal = ap.Model(lambda mu, y: norm.logpdf(y, mu), support=ap.real)
        >>> ax = ap.plot.beside_simulation(ap.theory.beside_simulation(normal, 0.0, {"mle": normal}, [10], reps=100))
    """
    table = comparison.table
    parameter = parameter or table["parameter"].iloc[0]
    for column, wanted in (("measure", measure), ("parameter", parameter)):
        if wanted not in set(table[column]):
            raise ValueError(not_found(wanted, table[column].unique(), column))
        table = table[table[column] == wanted]
    ax, scaled = style.axes(ax), measure in ("bias", "variance")
    for i, (name, rows) in enumerate(table.sort_values("n", kind="stable").groupby("estimator", sort=False)):
        n, factor = rows["n"], rows["n"] if scaled else 1
        look: dict[str, Any] = {"color": style.colour(i), "marker": style.marker(i), "label": style.plain(name)}
        ax.plot(n, rows["predicted"] * factor, color=look["color"], marker="_", linewidth=1.4)
        ax.errorbar(n, rows["simulated"] * factor, 1.96 * rows["mcse"] * factor, linestyle="none", **look)
    ax.set_xscale("log")
    return style.finish(ax, "n", f"{'n × ' * scaled}{measure} of {parameter}", "Lines: theory. Points: simulation.")
