"""Plots of a study's measures across its grid."""

from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from .._inputs.layout import not_found
from .._montecarlo.grid import describe
from .._montecarlo.study import Study
from . import _style as style

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DASHES = ("-", "--", ":", "-.")


def _factors(study: Study, x: str | None) -> tuple[str, list[Any], list[str]]:
    """The factor along the axis, its levels, and the other factors that vary."""
    levels = {name: list(dict.fromkeys(cell[name] for cell in study.cells)) for name in study.cells[0]}
    if not levels:
        raise ValueError("This plot needs a study with a `grid`.")
    x = x or max(levels, key=lambda name: len(levels[name]))
    if x not in levels:
        raise ValueError(not_found(x, levels, "factor"))
    return x, levels[x], [name for name in levels if name != x and len(levels[name]) > 1]


def _place(ax: "Axes", levels: list[Any]) -> tuple[dict[Any, float], bool]:
    """Where each level lies on the axis, and whether they are numbers."""
    numbers = all(isinstance(v, Real) and not isinstance(v, bool) and np.isfinite(float(v)) for v in levels)
    if not numbers or len(levels) == 1:
        ax.set_xlim(-0.5, len(levels) - 0.5)
        ax.set_xticks(range(len(levels)), [style.plain(level) for level in levels])
        return {level: i for i, level in enumerate(levels)}, False
    if min(levels) > 0 and max(levels) >= 10 * min(levels) and np.median(levels) < 0.35 * max(levels):
        ax.set_xscale("log")
        if len(levels) <= 10:
            ax.set_xticks(levels, [f"{level:g}" for level in levels])
            ax.minorticks_off()
    return {level: level for level in levels}, True


def across_grid(
    study: Study, measure: str = "rmse", x: str | None = None, parameter: str | None = None, *, ax: "Axes | None" = None
) -> "Axes":
    """A measure of `Study.summary` against the factor `x`, with bands of 1.96 Monte Carlo errors.

    There is a line for each estimator and each combination of the other factors.

    Args:
        study: A result of `ap.simulate` with a `grid`.
        measure: The name of the measure.
        x: The factor along the axis, by default the one with the most levels.
        parameter: The one to show, by default the first that has the measure.
        ax: The axes to draw on, by default those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> import jax, asympt as ap
        >>> draw = lambda key, mu: mu + jax.random.normal(key, (10,))
        >>> study = ap.simulate(draw, {"mean": lambda y: y.mean()}, grid={"mu": [0.0, 1.0]}, reps=100)
        >>> ax = ap.plot.across_grid(study, "emp_se")
    """
    x, levels, others = _factors(study, x)
    table, column = study.summary([measure]), measure + "_" * (measure in study.cells[0])
    table = table[table[column].notna()]
    if table.empty:
        raise ValueError(f"No estimator of this study has the measure {measure!r}.")
    parameter = parameter or table["parameter"].iloc[0]
    if parameter not in set(table["parameter"]):
        raise ValueError(not_found(parameter, table["parameter"].unique(), f"{measure} for a parameter"))
    ax = style.axes(ax)
    places, numeric = _place(ax, levels)
    # Cells are read from the study, since a frame would turn a level of None into NaN.
    cells: Any = [r.shown for r in study.results for shape in r.scheme.shapes.values() for _ in shape.names]
    lines: dict[tuple[str, str], list[tuple[float, ...]]] = {}
    for i, row in table[table["parameter"] == parameter].iterrows():
        setting = describe({name: cells[i][name] for name in others})
        point = places[cells[i][x]], row[column], 1.96 * row[f"{measure}_mcse"], row["failed"] / row["reps"]
        lines.setdefault((row["estimator"], setting), []).append(point)
    settings = list(dict.fromkeys(setting for _, setting in lines))
    alone = len({estimator for estimator, _ in lines}) == 1
    for k, ((estimator, setting), points) in enumerate(lines.items()):
        at, value, margin, failed = np.array(sorted(points)).T
        j = settings.index(setting)
        colour = style.colour(j if alone else study.estimators.index(estimator))
        label = (
            estimator
            + f", {setting}" * bool(setting)
            + f" (up to {100 * failed.max():.2g}% failed)" * bool(failed.any())
        )
        look: dict[str, Any] = {
            "color": colour,
            "marker": style.marker(j),
            "markersize": 4,
            "label": style.plain(label),
        }
        if numeric and len(at) > 1:
            ax.plot(at, value, linestyle="-" if alone else _DASHES[j % len(_DASHES)], linewidth=1.4, **look)
            ax.fill_between(at, value - margin, value + margin, color=colour, **style.BAND)
        else:
            shift = 0 if numeric else 0.4 * ((k + 0.5) / len(lines) - 0.5)
            ax.errorbar(at + shift, value, margin, linestyle="none", **look)
    ideal = dict.fromkeys(("bias", "median_bias", "se_error"), 0.0) | {"rejection": 1 - study.level}
    ideal |= dict.fromkeys(("coverage", "be_coverage"), study.level) | {"power": 1 - study.level}
    if measure in ideal:
        ax.axhline(ideal[measure], **style.REFERENCE)
    return style.finish(ax, x, measure if measure == "rejection" else f"{measure} of {parameter}")


def power_curve(
    study: Study, x: str | None = None, parameter: str | None = None, *, ax: "Axes | None" = None
) -> "Axes":
    """The tests' rejection rates against the factor `x`; without tests, how often the intervals exclude zero.

    Args:
        study: A result of `ap.simulate` with a `grid`.
        x: The factor along the axis, by default the one with the most levels.
        parameter: The one to show, by default the first that has a rejection rate.
        ax: The axes to draw on, by default those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> import jax, asympt as ap
        >>> draw = lambda key, mu: mu + jax.random.normal(key, (10,))
        >>> ax = ap.plot.power_curve(ap.simulate(draw, {"t": ap.t_test}, grid={"mu": [0.0, 1.0]}, reps=100))
    """
    tests = any("pvalue" in shape.fields for shape in study.results[0].scheme.shapes.values())
    ax = across_grid(study, "rejection" if tests else "power", x, parameter, ax=ax)
    ax.set_ylim(0, 1.02)
    ax.set_ylabel("rejection rate")
    return ax
