"""Summaries of replicates that can be merged without loss of accuracy.

A tally is an array with a row (count, mean, M2, M3, M4) for each quantity, where Mk is the sum of the k-th powers
of the deviations from the mean. The rule for merging is Pébay's (2008, Sandia report SAND2008-6212).
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._solving.status import Status, errors_by_parameter, estimate_is_valid
from .outcome import CODES, Shape, split_rows

Loss = Callable[[np.ndarray, np.ndarray], Any]

# Numbers that are summarised at once; their temporaries should stay in the cache.
_PIECE = 2**17

ERROR_QUANTITIES = ("variance", "width", "covered", "excludes_zero")


def moments(values: np.ndarray, order: int = 2) -> np.ndarray:
    """The tally of each row of `values`. Sums of powers above `order` are left out."""
    tally = np.zeros((len(values), 5))
    if count := values.shape[1]:
        tally[:, 0] = count
        if values.dtype == bool:
            tally[:, 1] = [np.count_nonzero(row) / count for row in values]
            return tally
        tally[:, 1] = values.mean(axis=1)
        deviations = values - tally[:, 1:2]
        tally[:, 2] = np.einsum("ij,ij->i", deviations, deviations)
        if order > 2:
            squares = deviations * deviations
            tally[:, 3] = np.einsum("ij,ij->i", squares, deviations)
            tally[:, 4] = np.einsum("ij,ij->i", squares, squares)
    return tally


@np.errstate(all="ignore")
def merge(first: np.ndarray | None, second: np.ndarray) -> np.ndarray:
    if first is None:
        return second
    (m, mean, a2, a3, a4), (n, other, b2, b3, b4) = first.T, second.T
    count, gap = m + n, other - mean
    p, q = m / count, n / count
    merged = np.column_stack(
        [
            count,
            np.where(np.isfinite(gap), mean + q * gap, mean + other),
            a2 + b2 + gap**2 * m * q,
            a3 + b3 + gap**3 * m * q * (p - q) + 3 * gap * (p * b2 - q * a2),
            a4 + b4 + gap**4 * m * q * (1 - 3 * p * q) + 6 * gap**2 * (p * p * b2 + q * q * a2)
            + 4 * gap * (p * b3 - q * a3),
        ]
    )  # fmt: skip
    return np.where(m[:, None] == 0, second, np.where(n[:, None] == 0, first, merged))


def _loss_values(name: str, loss: Loss, estimates: np.ndarray, truth: np.ndarray) -> np.ndarray:
    values = np.asarray(loss(estimates, truth), dtype=float)
    if values.shape not in (estimates.shape, estimates.shape[:1]):
        raise ValueError(
            f"The loss {name!r} gave shape {values.shape} for estimates of shape {estimates.shape}. It must give a "
            "value for each estimate, or one for each replicate."
        )
    return np.broadcast_to(values.reshape(len(values), -1), estimates.shape)


def _of_errors(truth: np.ndarray, se: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """The tallies of the variance, width, coverage and power, (4, d, 5), from arrays (d, reps)."""
    covered = (lower <= truth[:, None]) & (truth[:, None] <= upper)
    return np.stack([moments(values) for values in (se * se, upper - lower, covered, (lower > 0) | (upper < 0))])


@dataclass(frozen=True, eq=False)
class Scheme:
    """What a cell's rows hold, and where each quantity lies in their tally."""

    shapes: dict[str, Shape]
    truth: dict[str, np.ndarray]
    level: float
    losses: tuple[str, ...] = ()

    @property
    def width(self) -> int:
        return sum(shape.width for shape in self.shapes.values())

    @property
    def alpha(self) -> float:
        return round(1 - self.level, 14)

    def _quantities(self, shape: Shape) -> list[str]:
        if "pvalue" in shape.fields:
            return ["estimate", "rejected"]
        errors = ERROR_QUANTITIES if "se" in shape.fields else ()
        return ["estimate", *errors, *(f"loss {name}" for name in self.losses)]

    @property
    def height(self) -> int:
        return sum(CODES + len(shape.names) * len(self._quantities(shape)) for shape in self.shapes.values())

    def unpack(self, tally: np.ndarray) -> dict[str, dict[str, np.ndarray]]:
        """For each estimator, the count of each status and the (d, 5) tally of each quantity."""
        parts, first = {}, 0
        for name, shape in self.shapes.items():
            parts[name] = {"status": tally[first : first + CODES, 0].astype(np.int64)}
            first += CODES
            for quantity in self._quantities(shape):
                parts[name][quantity] = tally[first : first + len(shape.names)]
                first += len(shape.names)
        return parts

    def _of_estimator(self, name: str, rows: np.ndarray, losses: Sequence[Loss]) -> Iterator[np.ndarray]:
        shape, truth, status = self.shapes[name], self.truth[name], rows[:, 0].astype(np.intp)
        counts = np.zeros((CODES, 5))
        counts[:, 0] = np.bincount(status, minlength=CODES)
        yield counts
        ok = estimate_is_valid(status)

        def usable(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
            return np.ascontiguousarray(values.T) if mask.all() else np.compress(mask, values.T, axis=1)

        estimates = shape.field(rows, "estimate")
        yield moments(usable(estimates, ok), order=4)
        if "pvalue" in shape.fields:
            yield moments(usable(shape.field(rows, "pvalue"), ok) <= self.alpha)
            return
        if "se" in shape.fields:
            se_ok = status == Status.OK.value
            errors = [shape.field(rows, field) for field in ("se", "lower", "upper")]
            tallies = _of_errors(truth, *(usable(field, se_ok) for field in errors))
            if len(partial := np.flatnonzero(errors_by_parameter(status))):
                valid = shape.has_errors(rows[partial])
                for j in np.flatnonzero(valid.any(axis=0)):
                    more = _of_errors(truth[j : j + 1], *(field[partial[valid[:, j]], j][None] for field in errors))
                    tallies[:, j] = merge(tallies[:, j], more[:, 0])
            yield from tallies
        for label, loss in zip(self.losses, losses, strict=True):
            yield moments(usable(_loss_values(label, loss, estimates, truth), ok))

    @np.errstate(all="ignore")
    def tally(self, rows: np.ndarray, losses: Mapping[str, Loss]) -> np.ndarray:
        total, step = None, max(_PIECE // self.width, 1024)
        functions = [losses[name] for name in self.losses]
        for first in range(0, len(rows), step):
            parts = split_rows(rows[first : first + step], self.shapes)
            piece = [part for name in self.shapes for part in self._of_estimator(name, parts[name], functions)]
            total = merge(total, np.concatenate(piece))
        return np.zeros((self.height, 5)) if total is None else total
