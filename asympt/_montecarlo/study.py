"""The results of a simulation study."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .._inputs.layout import not_found
from .._reporting.report import Report
from .._solving.status import Status, estimate_is_valid
from .archive import load_results, save_results
from .display import report
from .folder import cell_folders
from .grid import describe, matches
from .measures import MERGEABLE, NEED_REPLICATES, USUAL
from .results import CellResult, Record
from .tally import Loss

if TYPE_CHECKING:
    import pandas as pd

_OTHER_COLUMNS = ("estimator", "parameter", "truth", "reps", "failed", "se_failed", "causes")


def check_losses(losses: Mapping[str, Loss] | None) -> dict[str, Loss]:
    losses = {} if losses is None else losses
    if not isinstance(losses, Mapping) or not all(isinstance(k, str) and callable(v) for k, v in losses.items()):
        raise TypeError("`losses` must be a dict from names to functions of (estimates, truth).")
    for name in losses.keys() & {*MERGEABLE, *NEED_REPLICATES, *_OTHER_COLUMNS}:
        raise ValueError(f"A loss cannot be called {name!r}, which is already a column of the summary.")
    return dict(losses)


def check_measures(names: Iterable[str], losses: Iterable[str], kept: bool) -> list[str]:
    known = [*MERGEABLE, *NEED_REPLICATES, *losses]
    for name in names:
        if name not in known:
            raise ValueError(not_found(name, known, "measure"))
        if name in NEED_REPLICATES and not kept:
            raise ValueError(f"{name!r} needs each replicate's results, which keep='summary' does not keep.")
    return list(names)


@dataclass(frozen=True, eq=False, repr=False)
class Study:
    """The results of `simulate`.

    In a study of one cell, `estimates`, `se`, `lower`, `upper` and `pvalues` map each estimator's name to a
    (reps, d) array, NaN where there is no valid value, and `ok`, `se_ok` and `status` map it to a (reps,) array.
    `se_ok` says that all of a replicate's errors are valid.
    `names` and `truth` give the d parameters' names and true values. `cell` gives that view of a larger study.
    `seconds` is the time of the run after its first compilation.
    """

    results: tuple[CellResult, ...]
    seed: int
    seconds: float

    @property
    def cells(self) -> list[dict[str, Any]]:
        """The factors' values in each cell."""
        return [dict(result.shown) for result in self.results]

    @property
    def estimators(self) -> list[str]:
        return list(self.results[0].scheme.shapes)

    @property
    def level(self) -> float:
        return self.results[0].scheme.level

    def cell(self, /, **values: Any) -> "Study":
        """The study of the cells that have these values."""
        for name in values.keys() - self.results[0].labels.keys():
            raise ValueError(not_found(name, self.results[0].labels, "factor"))
        chosen = tuple(result for result in self.results if matches(result.labels, values))
        if not chosen:
            listed = "; ".join(describe(result.shown) for result in self.results[:12])
            raise ValueError(
                f"No cell has {describe(values)}. The cells are {listed}{'; …' * (len(self.results) > 12)}."
            )
        return Study(chosen, self.seed, self.seconds)

    @property
    def _only(self) -> CellResult:
        if len(self.results) > 1:
            example = ", ".join(f"{name}={value!r}" for name, value in self.results[0].shown.items())
            raise ValueError(f"The study has {len(self.results)} cells. Choose one, as in study.cell({example}).")
        return self.results[0]

    def _field(self, field: str) -> dict[str, np.ndarray]:
        return {
            name: self._only.scheme.shapes[name].field(rows, field) for name, rows in self._only.by_estimator().items()
        }

    estimates = property(lambda self: self._field("estimate"))
    se = property(lambda self: self._field("se"))
    lower = property(lambda self: self._field("lower"))
    upper = property(lambda self: self._field("upper"))
    pvalues = property(lambda self: self._field("pvalue"))

    @property
    def status(self) -> dict[str, np.ndarray]:
        """Values of `Status`, or 30 where an `External` estimator raised."""
        return {name: rows[:, 0].astype(np.int8) for name, rows in self._only.by_estimator().items()}

    @property
    def ok(self) -> dict[str, np.ndarray]:
        return {name: estimate_is_valid(rows[:, 0]) for name, rows in self._only.by_estimator().items()}

    @property
    def se_ok(self) -> dict[str, np.ndarray]:
        shapes = self._only.scheme.shapes
        return {name: (code == Status.OK.value) & ("se" in shapes[name].fields) for name, code in self.status.items()}

    @property
    def names(self) -> dict[str, list[str]]:
        return {name: list(shape.names) for name, shape in self._only.scheme.shapes.items()}

    @property
    def truth(self) -> dict[str, np.ndarray]:
        return {name: values.copy() for name, values in self._only.scheme.truth.items()}

    @property
    def reps(self) -> int:
        """The number of replicates in a cell; the largest, if `mcse` has made them differ."""
        return max(result.reps for result in self.results)

    def data(self, r: int, /, **cell: Any) -> Any:
        """The data of replicate `r`, drawn again."""
        result = self.cell(**cell)._only
        if result.draw is None:
            raise ValueError("A file holds no generator. Call `simulate` with the same seed to draw the data again.")
        if not isinstance(r, Integral) or not 0 <= int(r) < result.reps:
            raise ValueError(f"`r` must be a whole number from 0 to {result.reps - 1:,}, not {r!r}.")
        return result.draw(int(r))

    def _frame(self, records: Callable[[CellResult], Iterable[Record]], empty: Sequence[str] = ()) -> "pd.DataFrame":
        import pandas as pd

        # A factor keeps its name; a column that would clash with it gets an underscore.
        rows = [
            result.shown | {key + "_" * (key in result.shown): value for key, value in record.items()}
            for result in self.results
            for record in records(result)
        ]
        return pd.DataFrame(rows, columns=None if rows else list(dict.fromkeys([*self.results[0].shown, *empty])))

    def _usual(self) -> list[str]:
        scheme = self.results[0].scheme
        return [*USUAL, *["rejection"] * any("pvalue" in s.fields for s in scheme.shapes.values()), *scheme.losses]

    def summary(
        self, measures: str | Sequence[str] | None = None, *, losses: Mapping[str, Loss] | None = None
    ) -> "pd.DataFrame":
        """A row for each cell, estimator and parameter, with each measure and its Monte Carlo error, `…_mcse`.

        `failed` counts the replicates without a valid estimate, which every measure leaves out, and `se_failed`
        the others in which that parameter has no valid error; `causes` says why.
        `measures` is a list of names, or "all":

        - mean, bias, emp_se, mse, rmse: moments of the estimates;
        - model_se = √mean(se²), and se_error, its error in percent of emp_se;
        - coverage, width, power (the interval excludes 0), be_coverage (it covers the mean estimate);
        - rejection: the share of a test's p-values that are at most 1 − level;
        - median_bias, iqr_se = IQR/1.349, median_abs_error, median_se: for estimates with heavy tails.

        The definitions are those of Morris, White and Crowther (2019), Statistics in Medicine 38, 2074–2102.
        `losses` is as in `simulate`, and replaces those given there.
        """
        if losses is not None:
            changed = tuple(result.with_losses(check_losses(losses)) for result in self.results)
            return Study(changed, self.seed, self.seconds).summary(measures)
        own, kept = self.results[0].scheme.losses, self.results[0].rows is not None
        if measures is None:
            measures = self._usual()
        elif isinstance(measures, str):
            measures = [*MERGEABLE, *NEED_REPLICATES * kept, *own] if measures == "all" else [measures]
        wanted = check_measures(list(measures), own, kept)
        return self._frame(lambda result: result.summary(wanted))

    def failures(self) -> "pd.DataFrame":
        """A row for each cell, estimator and cause of failure. `lost` is "estimate" or only "errors"."""
        return self._frame(CellResult.failures, ["estimator", "cause", "lost", "count", "share"])

    def compare(self, baseline: str) -> "pd.DataFrame":
        """Each estimator against `baseline`, on the replicates where both are usable; `failed` counts the rest.

        precision_gain is 100·(Var(baseline)/Var(estimator) − 1); mse_ratio and the differences in bias, mse,
        coverage and rejection put the estimator first. Their errors allow for the common data.
        """
        if baseline not in self.estimators:
            raise ValueError(not_found(baseline, self.estimators, "estimator"))
        table = self._frame(lambda result: result.comparison(baseline))
        if table.empty:
            raise ValueError(f"No other estimator has a parameter of the same name as one of {baseline!r}.")
        return table

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the results to one file, which `load_study` reads. It holds numbers and text, and no code."""
        save_results(Path(path).expanduser(), self.results, self.seed, self.seconds)

    def report(self) -> Report:
        """The usual measures as a table, in text that also has `to_html` and `to_latex`."""
        count, usual = len(self.results), self._usual()
        varying = any(result.reps != self.reps for result in self.results)
        title = f"{'Up to ' * varying}{self.reps:,} replicates{f' in each of {count:,} cells' * (count > 1)}"
        rows = [(result.shown, record) for result in self.results for record in result.summary(usual)]
        return report(f"{title}; seed {self.seed}", rows, usual, self.level)

    def __repr__(self) -> str:
        return str(self.report())

    def _repr_html_(self) -> str:
        return self.report().to_html()


def load_study(path: str | os.PathLike[str]) -> Study:
    """Opens a file from `Study.save`, or the replicates that are finished in a checkpoint's folder.

    Args:
        path: The file or the folder.

    Returns:
        The study, without its code, so that `data` is not available.

    Examples:
        >>> import tempfile, jax, asympt as ap
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     draw = lambda key: jax.random.normal(key, (5,))
        ...     _ = ap.simulate(draw, {"mean": jax.numpy.mean}, reps=10, checkpoint=folder)
        ...     ap.load_study(folder).estimates["mean"].shape
        (10, 1)
    """
    path = Path(path).expanduser()
    if not path.is_dir():
        results, seed, seconds = load_results(path)
        return Study(tuple(results), seed, seconds)
    found = [(folder.header, folder) for folder in cell_folders(path).values() if folder.header is not None]
    if not found:
        raise ValueError(f"{path} holds no checkpoint.")
    found.sort(key=lambda pair: pair[0]["position"])
    return Study(tuple(folder.result() for _, folder in found), found[0][0]["seed"], np.nan)
