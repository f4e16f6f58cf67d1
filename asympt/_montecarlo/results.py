"""What a study holds for one cell, and the rows that it contributes to each table."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .._solving.status import Status, estimate_is_valid
from . import measures
from .outcome import cause_name, split_rows
from .tally import ERROR_QUANTITIES, Loss, Scheme

Record = dict[str, Any]


def _with_errors(found: Mapping[str, tuple[Any, Any]], names: Sequence[str]) -> Record:
    record = {}
    for name in names:
        record[name], record[f"{name}_mcse"] = map(float, found.get(name, (np.nan, np.nan)))
    return record


@dataclasses.dataclass(eq=False)
class CellResult:
    """`rows` is None if only summaries were kept, and `draw` if the study was read from a file."""

    shown: dict[str, Any]
    labels: dict[str, str]
    scheme: Scheme
    reps: int
    rows: np.ndarray | None
    known_tally: np.ndarray | None = None
    losses: Mapping[str, Loss] = dataclasses.field(default_factory=dict)
    draw: Callable[[int], Any] | None = None

    @property
    def tally(self) -> np.ndarray:
        if self.known_tally is None:
            self.known_tally = self.scheme.tally(self.kept(), self.losses)
        return self.known_tally

    def kept(self) -> np.ndarray:
        if self.rows is None:
            raise ValueError("This needs each replicate's results, but the study was run with keep='summary'.")
        return self.rows

    def by_estimator(self) -> dict[str, np.ndarray]:
        return split_rows(self.kept(), self.scheme.shapes)

    def has_errors(self, name: str) -> np.ndarray:
        """(reps, d): where an estimator's parameters have valid errors."""
        rows, tallies = self.by_estimator()[name], self.scheme.unpack(self.tally)[name]
        valid = self.scheme.shapes[name].has_errors(rows)
        # Earlier versions kept some errors of a replicate but counted none of them. The stored tally tells.
        if "variance" in tallies and np.all(tallies["variance"][:, 0] == tallies["status"][Status.OK]):
            valid &= rows[:, :1] == Status.OK.value
        return valid

    def with_losses(self, losses: Mapping[str, Loss]) -> "CellResult":
        scheme = dataclasses.replace(self.scheme, losses=tuple(losses))
        tally = scheme.tally(self.kept(), losses)
        before = self.scheme.unpack(self.tally)
        for name, parts in scheme.unpack(tally).items():
            for quantity in parts.keys() & ERROR_QUANTITIES:
                parts[quantity][:] = before[name][quantity]
        return dataclasses.replace(self, scheme=scheme, known_tally=tally, losses=losses)

    def causes(self) -> dict[str, dict[int, int]]:
        """For each estimator, how many replicates have each status other than OK."""
        return {
            name: {int(code): int(tallies["status"][code]) for code in np.flatnonzero(tallies["status"]) if code}
            for name, tallies in self.scheme.unpack(self.tally).items()
        }

    def summary(self, wanted: Sequence[str]) -> Iterator[Record]:
        causes = self.causes()
        for name, tallies in self.scheme.unpack(self.tally).items():
            shape, truth = self.scheme.shapes[name], self.scheme.truth[name]
            found = measures.from_tally(tallies, truth)
            if set(wanted) & set(measures.NEED_REPLICATES):
                found |= measures.from_replicates(self.by_estimator()[name], shape, truth, self.has_errors(name))
            failed = sum(count for code, count in causes[name].items() if not estimate_is_valid(code))
            se_failed = np.full(len(shape.names), sum(causes[name].values()) - failed)
            if "variance" in tallies:
                se_failed = tallies["estimate"][:, 0] - tallies["variance"][:, 0]
            listed = ", ".join(f"{cause_name(code)} {count:,}" for code, count in causes[name].items())
            for j, parameter in enumerate(shape.names):
                values = _with_errors({key: (value[j], error[j]) for key, (value, error) in found.items()}, wanted)
                head = {"estimator": name, "parameter": parameter, "truth": float(truth[j])}
                counts = {"reps": self.reps, "failed": failed, "se_failed": int(se_failed[j])}
                yield head | counts | values | {"causes": listed}

    def failures(self) -> Iterator[Record]:
        for name, causes in self.causes().items():
            for code, count in causes.items():
                lost = "errors" if estimate_is_valid(code) else "estimate"
                yield {"estimator": name, "cause": cause_name(code), "lost": lost, "count": count,
                       "share": count / self.reps}  # fmt: skip

    def _series(self, name: str, parameter: str) -> dict[str, np.ndarray]:
        """One parameter's results for each replicate, NaN where they are not usable."""
        shape, rows = self.scheme.shapes[name], self.by_estimator()[name]
        j = shape.names.index(parameter)
        series = {field: shape.field(rows, field)[:, j] for field in shape.fields}
        truth, ok = self.scheme.truth[name][j], rows[:, 0] == Status.OK.value
        if "pvalue" in series:
            return {"rejection": np.where(ok, series["pvalue"] <= self.scheme.alpha, np.nan)}
        found = {"estimate": series["estimate"]}
        if not np.isnan(truth):
            found["error"] = series["estimate"] - truth
            if "se" in series:
                covered = (series["lower"] <= truth) & (truth <= series["upper"])
                found["coverage"] = np.where(self.has_errors(name)[:, j], covered, np.nan)
        return found

    def comparison(self, baseline: str) -> Iterator[Record]:
        shapes = self.scheme.shapes
        for name in shapes:
            for parameter in shapes[name].names if name != baseline else ():
                if parameter not in shapes[baseline].names:
                    continue
                ours, theirs = self._series(name, parameter), self._series(baseline, parameter)
                pairs = {key: np.stack([ours[key], theirs[key]]) for key in ours if key in theirs}
                pairs = {key: pair[:, ~np.isnan(pair).any(axis=0)] for key, pair in pairs.items()}
                found = {}
                if "estimate" in pairs:
                    first, second = pairs.get("error", pairs["estimate"])
                    found = measures.paired(first, second, "error" in pairs)
                for key in {"coverage", "rejection"} & pairs.keys():
                    with np.errstate(all="ignore"):
                        found[f"{key}_diff"] = measures.mean_of(pairs[key][0] - pairs[key][1])
                used = max((pair.shape[1] for pair in pairs.values()), default=0)
                head = {"estimator": name, "parameter": parameter, "reps": self.reps, "failed": self.reps - used}
                yield head | _with_errors(found, measures.PAIRED)
