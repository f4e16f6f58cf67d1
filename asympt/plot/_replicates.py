"""Plots of the single replicates in one cell of a study."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._inputs.layout import not_found
from .._montecarlo.grid import in_cell
from .._montecarlo.study import Study
from . import _style as style
from ._parts import normal_density

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# More marks than this cannot be told apart.
_MARKS = 400


class _Series(NamedTuple):
    """One parameter of one estimator, for each replicate."""

    estimator: str
    parameter: str
    truth: float
    estimates: np.ndarray
    se: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    pvalues: np.ndarray

    @property
    def is_test(self) -> bool:
        return not np.isnan(self.pvalues).all()

    def label(self, used: int) -> str:
        missing = len(self.estimates) - used
        return style.plain(self.estimator) + f" ({missing:,} failed)" * (missing > 0)


def _series(study: Study, estimator: str | None, parameter: str | None) -> list[_Series]:
    """By default, the first parameter of the first estimator, from every estimator that has it."""
    names = study.names
    if estimator is not None and estimator not in names:
        raise ValueError(not_found(estimator, names, "estimator"))
    names = names if estimator is None else {estimator: names[estimator]}
    parameter = parameter or next(iter(names.values()))[0]
    fields, found = (study.estimates, study.se, study.lower, study.upper, study.pvalues), []
    for name in (name for name in names if parameter in names[name]):
        j = names[name].index(parameter)
        found.append(_Series(name, parameter, study.truth[name][j], *(field[name][:, j] for field in fields)))
    if not found:
        raise ValueError(not_found(parameter, dict.fromkeys(p for own in names.values() for p in own), "parameter"))
    found = [series for series in found if np.isfinite(series.estimates).any()]
    if not found:
        raise ValueError(f"No replicate has a valid estimate of {parameter}.")
    return found


def _finite(values: np.ndarray) -> np.ndarray:
    return values[np.isfinite(values)]


def _bin_edges(samples: list[np.ndarray]) -> np.ndarray:
    """Equal bins over the bulk of the values, which a few wild ones must not squeeze into a single bar."""
    least, low, high, most = np.array([np.quantile(x, [0.0005, 0.25, 0.75, 0.9995]) for x in samples]).T
    reach = np.where(high > low, 4 * (high - low), np.inf)
    span = np.maximum(least, low - reach).min(), np.minimum(most, high + reach).max()
    return np.histogram_bin_edges([], int(np.clip(2.5 * len(samples[0]) ** (1 / 3), 8, 120)), span)


def sampling_distribution(
    study: Study,
    estimator: str | None = None,
    parameter: str | None = None,
    *,
    limit: Any = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Histograms of the estimates, against the law that theory predicts.

    Args:
        study: A result of `ap.simulate` with one cell, or one `cell` of a study.
        estimator: The one to show. By default, every estimator that has the parameter.
        parameter: The one to show. By default, the first parameter of the first estimator.
        limit: The standard deviation of a normal law around the truth, a density function, or a frozen SciPy law. By
            default, an estimator with errors is set against the normal with its median standard error.
        ax: The axes to draw on, by default those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> import jax, asympt as ap
        >>> draw = lambda key: jax.random.normal(key, (10,))
        >>> study = ap.simulate(draw, {"mean": lambda y: y.mean()}, truth=0.0, reps=100)
        >>> ax = ap.plot.sampling_distribution(study, limit=10**-0.5)
    """
    chosen, ax = _series(study, estimator, parameter), style.axes(ax)
    samples = [_finite(series.estimates) for series in chosen]
    edges = _bin_edges(samples)
    x = np.linspace(edges[0], edges[-1], _MARKS)
    centres = [np.median(v) if np.isnan(s.truth) else s.truth for s, v in zip(chosen, samples, strict=True)]
    for i, (series, values) in enumerate(zip(chosen, samples, strict=True)):
        # Values out of view still count in the denominator, so that the bars are on the scale of a density.
        heights = np.histogram(values, edges)[0] / (len(values) * np.diff(edges))
        ax.stairs(heights, edges, fill=True, color=style.colour(i), **style.BAND)
        ax.stairs(heights, edges, color=style.colour(i), linewidth=1.2, label=series.label(len(values)))
        if limit is None and len(errors := _finite(series.se)) and np.median(errors) > 0:
            line: dict[str, Any] = style.REFERENCE | {"color": style.colour(i), "label": "normal with its median se"}
            ax.plot(x, normal_density(x, centres[i], np.median(errors)), **line)
    if limit is not None:
        density = getattr(limit, "pdf", limit)
        curve = density(x) if callable(density) else normal_density(x, centres[0], float(limit))
        ax.plot(x, curve, label="limit", **style.REFERENCE)
    for truth in {series.truth for series in chosen if not np.isnan(series.truth)}:
        ax.axvline(truth, color=style.REFERENCE["color"], linewidth=0.7)
    return style.finish(ax, chosen[0].parameter, "density", f"Sampling distribution{in_cell(study.cells[0])}")


def _standardised(series: _Series) -> tuple[np.ndarray, str]:
    if series.is_test:
        return _finite(series.pvalues), ""
    centre = np.nanmean(series.estimates) if np.isnan(series.truth) else series.truth
    with np.errstate(all="ignore"):
        if np.isfinite(series.se).any():
            return _finite((series.estimates - centre) / series.se), ", error / se"
        return _finite((series.estimates - centre) / np.nanstd(series.estimates)), ", error / emp_se"


def qq(
    study: Study,
    estimator: str | None = None,
    parameter: str | None = None,
    *,
    limit: Any = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Quantiles of the standardised errors against the normal's, or of a test's p-values against the uniform's.

    The band holds each quantile with probability 0.95 if the law is right.

    Args:
        study: A result of `ap.simulate` with one cell, or one `cell` of a study.
        estimator: The one to show. By default, every estimator that has the parameter.
        parameter: The one to show. By default, the first parameter of the first estimator.
        limit: A frozen SciPy law, against which the estimates or statistics themselves are then set.
        ax: The axes to draw on, by default those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> import jax, asympt as ap
        >>> draw = lambda key: jax.random.normal(key, (10,))
        >>> study = ap.simulate(draw, {"mean": lambda y: y.mean()}, truth=0.0, reps=100)
        >>> ax = ap.plot.qq(study)
    """
    from scipy import stats

    chosen, ax = _series(study, estimator, parameter), style.axes(ax)
    law, name = (stats.uniform, "uniform") if chosen[0].is_test else (stats.norm, "normal")
    law, name = (law, name) if limit is None else (limit, "limit")
    samples = [_standardised(s) if limit is None else (_finite(s.estimates), "") for s in chosen]

    def ranks(count: int) -> np.ndarray:
        # Evenly spaced on the normal scale, which keeps the detail in the tails.
        end = stats.norm.isf(0.5 / max(count, 1))
        return np.unique(np.minimum(stats.norm.cdf(np.linspace(-end, end, _MARKS)) * count, count - 1).astype(int))

    count = max(len(values) for values, _ in samples)
    k = ranks(count)
    middle, (low, high) = law.ppf((k + 0.5) / count), law.ppf(stats.beta.ppf([[0.025], [0.975]], k + 1, count - k))
    ax.fill_between(middle, low, high, color=style.REFERENCE["color"], **style.BAND)
    ax.plot(middle, middle, **style.REFERENCE)
    for i, (series, (values, how)) in enumerate(zip(chosen, samples, strict=True)):
        if len(values):
            k, label = ranks(len(values)), series.label(len(values)) + how
            ax.plot(law.ppf((k + 0.5) / len(values)), np.sort(values)[k], ".", ms=4, color=style.colour(i), label=label)
    # A few wild estimates must not flatten the rest.
    bottom, top = ax.get_ylim()
    ax.set_ylim(max(bottom, low[0] - np.ptp(middle)), min(top, high[-1] + np.ptp(middle)))
    shown = "p-value" if chosen[0].is_test and limit is None else chosen[0].parameter
    return style.finish(ax, f"{name} quantile", f"simulated quantile of {shown}", f"QQ plot{in_cell(study.cells[0])}")


def coverage_zip(
    study: Study, estimator: str | None = None, parameter: str | None = None, *, ax: "Axes | None" = None
) -> "Axes":
    """The zip plot of Morris, White and Crowther (2019): intervals, ranked by |estimate − truth|/se.

    Wald intervals that miss gather at the top, and begin at the nominal level if coverage is right. Misses on
    one side point to bias, and on both to errors that are too small.

    Args:
        study: A result of `ap.simulate` with one cell, or one `cell` of a study.
        estimator: The one to show, by default the first that has intervals and a `truth`.
        parameter: The one to show. By default, the first parameter of the first estimator.
        ax: The axes to draw on, by default those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> import jax, asympt as ap
        >>> draw = lambda key: jax.random.normal(key, (10,))
        >>> mean = lambda y: ap.Estimate(y.mean(), cov=[[0.1]])
        >>> ax = ap.plot.coverage_zip(ap.simulate(draw, {"mean": mean}, truth=0.0, reps=100))
    """
    chosen = [s for s in _series(study, estimator, parameter) if np.isfinite(s.se).any() and not np.isnan(s.truth)]
    if not chosen:
        raise ValueError("A zip plot needs an estimator with intervals, and the parameter's `truth`.")
    series, ax = chosen[0], style.axes(ax)
    position = study.names[series.estimator].index(series.parameter)
    usable = np.flatnonzero(study.results[0].has_errors(series.estimator)[:, position])
    with np.errstate(all="ignore"):
        order = usable[np.argsort(np.abs(series.estimates - series.truth)[usable] / series.se[usable])]
    covers = (series.lower[order] <= series.truth) & (series.truth <= series.upper[order])
    ranks = np.unique(np.linspace(0, len(order) - 1, _MARKS).round().astype(int))
    bounds = np.stack([series.lower[order[ranks]], series.upper[order[ranks]]])
    ends = np.quantile(np.append(_finite(bounds), series.truth), [0.003, 0.997])
    for i, (which, label) in enumerate([(covers[ranks], "covers"), (~covers[ranks], "misses")]):
        centiles, lines = 100 * (ranks[which] + 0.5) / len(order), np.clip(bounds[:, which], *ends)
        ax.hlines(centiles, *lines, color=style.colour(i), linewidth=0.7, label=label)
    share, error = 100 * covers.mean(), 100 * covers.std() / np.sqrt(len(covers))
    ax.axhspan(share - 1.96 * error, share + 1.96 * error, color=style.REFERENCE["color"], **style.BAND)
    ax.axhline(100 * study.level, label="nominal level", **style.REFERENCE)
    ax.axvline(series.truth, color=style.REFERENCE["color"], linewidth=0.7)
    missing = len(series.se) - len(order)
    title = f"{series.estimator}{in_cell(study.cells[0])}: coverage {share:.1f}% ± {1.96 * error:.1f}"
    style.finish(ax, series.parameter, "centile of |error| / se", title + f", {missing:,} failed" * (missing > 0))
    ax.legend(fontsize="small", loc="lower right", edgecolor="none", framealpha=0.9)
    return ax
