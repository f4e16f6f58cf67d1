"""`check`: what is wrong with a problem, found before it is fitted."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._checks.integrals import integration_errors
from .._compiling.precision import EPS
from .._compiling.staging import is_eager, staged
from .._derivatives.non_finite import first_fault
from .._inputs.aliases import DataLike, FlatParams, Params, Row
from .._inputs.data import as_table, list_rows
from .._inputs.layout import ravel
from .._laws.columns import numeric_columns
from .._laws.model import Model
from .._numerics.linalg import irregular
from .._solving.goals import SQUARES
from .._solving.objective import Objective
from .._solving.problems import Problem
from .._solving.roughness import at_switches
from .._solving.solution import Task
from .._solving.solve import sums_at
from .inputs import FitInputs, make_objective, read_inputs

# Steps for finite differences, relative to a parameter's size or to 1. Their range covers any units.
_STEPS = 10.0 ** np.arange(-15, 3)
_MAX_DIFFERENCED = 40
_DRAWS, _DESIGN_ROWS = 20_000, 16
# A correct sampler is called wrong about once in a million checks.
_FALSE_ALARM, _Z = 1e-6, 5.5


class Finding(NamedTuple):
    """`passed` is None if the check could not be made."""

    name: str
    passed: bool | None
    detail: str


@dataclass(frozen=True, repr=False)
class Checkup:
    """What `check` found. `ok` says that nothing failed, and `checkup["derivatives"]` gives one finding."""

    findings: tuple[Finding, ...]

    @property
    def ok(self) -> bool:
        return all(finding.passed is not False for finding in self.findings)

    def __getitem__(self, name: str) -> Finding:
        return {finding.name: finding for finding in self.findings}[name]

    def __repr__(self) -> str:
        marks = {True: "ok", False: "FAILED", None: "skipped"}
        return "\n".join(f"{marks[f.passed]:8}{f.name}: {f.detail}" for f in self.findings)


@staged
def _rows(objective: Objective, theta: FlatParams) -> tuple[Array, Array]:
    return objective.outputs(theta), objective.scores(theta)


@staged
def _passes(objective: Objective, points: Any) -> tuple[Array, Array, Array]:
    """At each point: the value, the score, and the bread along the box's coordinates, as a fit computes them."""
    chart, passes = objective.program.chart, objective.passes()

    def at(u: Array) -> tuple[Array, Array, Array]:
        sums = passes(chart.natural(u))
        total = jnp.where(jnp.all(chart.inside(u)), 0.0 if sums.value is None else sums.value, np.nan)
        return total, sums.score + 0 * total, sums.bread @ chart.jacobian(u)

    values, scores = lax.map(lambda u: at(u)[:2], points)
    return values, scores, at(points[0])[2]


_bread = staged(lambda task, theta: sums_at(task, theta).bread)
_at_switches = staged(at_switches)
_integration_errors = staged(integration_errors)


def _names(inputs: FitInputs, coordinates: Iterable[int]) -> str:
    positions = dict.fromkeys(p for c in coordinates for p in inputs.task.chart.natural_positions(int(c)))
    return ", ".join([inputs.labels[p] for p in positions][:8]) + ", …" * (len(positions) > 8)


def _values(inputs: FitInputs, theta: FlatParams, outputs: np.ndarray, scores: np.ndarray) -> Finding:
    objective = inputs.task.objective
    program, role = objective.program, inputs.problem.role
    if (bad := ~np.isfinite(outputs).all(1)).any():
        row = int(np.argmax(bad))
        cells = map(np.asarray, objective.inputs_at(row)[1])
        cause = first_fault(program.trace.jaxpr, [theta, *program.trace.constants, *objective.captured, *cells])
        likely = f" The likely cause is {cause}." if cause else ""
        return Finding(
            "values", False, f"The {role} is {outputs[row][~np.isfinite(outputs[row])][0]} in {list_rows(bad)}.{likely}"
        )
    if (bad := ~np.isfinite(scores).all(1)).any():
        return Finding(
            "values",
            False,
            f"The {role} is finite, but its derivatives are not in {list_rows(bad)}. The likely cause is a root or "
            "power of zero, or a `where` whose other branch is not finite: give that branch a harmless argument.",
        )
    return Finding("values", True, f"The {role} and its scores are finite in every row.")


def _disagrees(claimed: np.ndarray, moved: np.ndarray, steps: np.ndarray, size: Any, floor: Any) -> Any:
    """For each element, whether differences that agree among themselves all contradict the `claimed` derivative."""
    slopes = (moved[0] - moved[1]) / (2 * steps[:, None])
    error = np.abs(np.diff(slopes, axis=0)) + 10 * EPS * size / steps[:-1, None]
    scale = np.maximum(np.abs(slopes[:-1]), np.abs(claimed)) + floor
    trusted = error < 1e-5 * scale
    return trusted.any(0) & ~(trusted & (np.abs(slopes[:-1] - claimed) < 1e-4 * scale)).any(0)


def _wrong_derivatives(
    task: Task, u: np.ndarray, outputs: np.ndarray, scores: np.ndarray
) -> tuple[list[int], list[int]]:
    """The coordinates in which the score, and the bread, are not the slopes that they should be."""
    chosen = np.unique(np.linspace(0, len(u) - 1, min(len(u), _MAX_DIFFERENCED)).astype(int))
    steps = np.maximum(np.abs(u[chosen]), 1.0)[:, None] * _STEPS[None, :]
    moves = (steps[:, :, None] * np.eye(len(u))[chosen][:, None, :]).reshape(-1, len(u))
    values, totals, bread = map(np.asarray, _passes(task.objective, np.concatenate([[u], u + moves, u - moves])))
    program, jacobian = task.objective.program, np.asarray(task.chart.jacobian(jnp.asarray(u)))
    gradient, spread = totals[0] @ jacobian if program.maximises else None, np.linalg.norm(scores, axis=0)
    values, totals = values[1:].reshape(2, *steps.shape, 1), totals[1:].reshape(2, *steps.shape, -1)
    magnitude = np.sum(outputs**2 if program.goal == SQUARES else np.abs(outputs))
    units = np.linalg.norm(bread / np.where(spread > 0, spread, np.inf)[:, None], axis=0)
    first, second = [], []
    for i, j in enumerate(chosen):
        if gradient is not None:
            floor = np.linalg.norm(scores @ jacobian[:, j])
            first += [j] * bool(_disagrees(gradient[j], values[:, i], steps[i], magnitude, floor).any())
        wrong = _disagrees(-bread[:, j], totals[:, i], steps[i], np.abs(scores).sum(0), 0.1 * spread * units[j])
        second += [j] * bool(wrong.any() or not np.isfinite(bread[:, j]).all())
    return first, second


def _derivatives(inputs: FitInputs, outputs: np.ndarray, scores: np.ndarray) -> Finding:
    task, u = inputs.task, np.asarray(inputs.task.start)
    if task.objective.program.switches and _at_switches(task, task.chart.natural(task.start)).is_broken:
        return Finding(
            "derivatives", None, "The function has kinks or jumps. A fit allows for them; differences cannot."
        )
    with np.errstate(invalid="ignore", over="ignore"):
        first, second = _wrong_derivatives(task, u, outputs, scores)
        if not first and not second:
            some = f", in {_MAX_DIFFERENCED} of the parameters" * (len(u) > _MAX_DIFFERENCED)
            return Finding("derivatives", True, f"They agree with finite differences{some}.")
        move = 1e-2 * np.where(u == 0, 1.0, np.abs(u)) * irregular(len(u))
        nearby = any(
            _wrong_derivatives(task, np.where(task.chart.inside(u + move), u + move, u - move), outputs, scores)
        )
    order = "first" if first or not task.goal.maximises else "second"
    advice = (
        "They do nearby too: look for stop_gradient, a custom derivative rule, or rounding to whole numbers."
        if nearby
        else "Nearby they agree: look for a `where`, `abs` or `maximum` that switches exactly at this point."
    )
    wrong = _names(inputs, first or second)
    return Finding("derivatives", False, f"The {order} derivatives in {wrong} differ from finite differences. {advice}")


def _identification(inputs: FitInputs, theta: FlatParams, scores: np.ndarray) -> Finding:
    task = inputs.task
    # Away from the optimum, a curved ridge has a regular Hessian, but its scores are still collinear.
    by_scores = task.goal.maximises and len(scores) > task.chart.size and scores.any()
    matrix = (scores if by_scores else np.asarray(_bread(task, theta))) @ np.asarray(task.chart.jacobian(task.start))
    if not np.isfinite(matrix).all():
        return Finding("identification", None, "The derivatives are not finite.")
    for axis in (0,) if by_scores else (0, 1, 0):
        norms = np.linalg.norm(matrix, axis=axis, keepdims=True)
        matrix = matrix / np.where(norms > 0, norms, 1.0)
    _, sizes, directions = np.linalg.svd(np.linalg.qr(matrix, mode="r"))
    flat = directions[sizes < 1e-10]
    if not len(flat):
        return Finding("identification", True, "Every direction of the parameters has an effect.")
    names = _names(inputs, np.flatnonzero(np.linalg.norm(flat, axis=0) > 1e-4))
    return Finding(
        "identification",
        False,
        f"{len(flat)} direction{'s' * (len(flat) > 1)} in {names} cannot be told apart from no change at this point. "
        "Remove a redundant column or parameter. If the point is special, such as equal components, try another.",
    )


def _design(model: Model, inputs: FitInputs, size: int) -> Any:
    """`size` rows of covariates, cycling through a few that are spread over the data."""
    if model.response is None:
        return None
    chosen = np.linspace(0, inputs.table.n - 1, min(_DESIGN_ROWS, inputs.table.n)).astype(int)
    return jax.tree.map(lambda c: np.asarray(c)[np.resize(chosen, size)], numeric_columns(inputs.table.tree))


def _mass(model: Model, inputs: FitInputs, theta: FlatParams) -> Finding:
    if not model.is_integrable:
        return Finding("mass", None, "The model has no `support` of a single response.")
    try:
        model.at(theta, _design(model, inputs, _DESIGN_ROWS)).expect(_one)
    except ValueError as error:
        return Finding("mass", False, str(error))
    return Finding("mass", True, "The density integrates to 1.")


def _one(row: Row) -> float:
    return 1.0


def _sampler(model: Model, inputs: FitInputs, theta: FlatParams, invertible: bool) -> Finding:
    import scipy.stats

    if model.sample is None:
        return Finding("sampler", None, "The model has no `sample`.")
    design, (key, other) = _design(model, inputs, _DRAWS // 4), jax.random.split(jax.random.key(0))
    size, layout = _DRAWS if design is None else design, inputs.task.objective.program.layout
    drawn = model.simulate(key, theta, size)
    table = as_table(drawn)
    rows = _rows(make_objective(model, layout, table), ravel(theta)[0])
    values, scores = (np.asarray(part)[: table.n] for part in rows)
    if share := np.mean(~np.isfinite(values)):
        return Finding("sampler", False, f"{share:.2%} of its draws are impossible under the log-density.")
    if invertible:
        bare = Model(model.logpdf, constraints=model.constraints, support=model.support, response=model.response)
        pair = [
            np.ravel(d if design is None else d[model.response]) for d in (drawn, bare.simulate(other, theta, size))
        ]
        # Within a row of the design, the two samples are exchangeable, and so is the order of their pooled ranks.
        if design is not None:
            period = min(_DESIGN_ROWS, inputs.table.n)
            stacked = np.concatenate([y[: len(y) // period * period].reshape(-1, period) for y in pair])
            pair = [ranks.ravel() for ranks in np.split(scipy.stats.rankdata(stacked, axis=0), 2)]
        test = scipy.stats.ks_2samp(*pair, method="asymp")
        if test.pvalue < _FALSE_ALARM:
            gap = f"{test.statistic:.2g}"
            return Finding("sampler", False, f"Its distribution function differs from the density's by up to {gap}.")
        return Finding("sampler", True, f"{table.n:,} draws have the density's distribution.")
    scores = scores @ np.asarray(inputs.task.chart.jacobian(inputs.task.start))
    biased = np.abs(scores.mean(0)) > _Z * scores.std(0) / np.sqrt(table.n)
    if biased.any():
        names = _names(inputs, np.flatnonzero(biased))
        return Finding(
            "sampler", False, f"On its draws the score in {names} does not have mean 0, as the density's has."
        )
    return Finding("sampler", True, f"On {table.n:,} draws the scores have mean 0.")


def _findings(problem: Problem, data: DataLike, theta: Params) -> Iterator[Finding]:
    inputs = read_inputs(problem, data, theta, None, None)
    objective = inputs.task.objective
    flat: Any = np.asarray(inputs.task.chart.natural(inputs.task.start))
    theta = objective.program.layout.unravel(flat)
    count = inputs.term_count
    outputs, scores = (np.asarray(part)[:count] for part in _rows(objective, flat))
    yield (values := _values(inputs, flat, outputs, scores))
    if values.passed:
        yield _derivatives(inputs, outputs, scores)
        yield _identification(inputs, flat, scores)
    else:
        yield from (Finding(name, None, "It needs finite values.") for name in ("derivatives", "identification"))
    if (errors := _integration_errors(objective, flat)) is not None:
        gap = float(np.max(np.abs(errors[0])))
        yield Finding("integrals", gap < 0.01 + 1e-6 * count, f"Shifting the nodes changes the total by {gap:.2g}.")
    if isinstance(problem, Model):
        yield (mass := _mass(problem, inputs, theta))
        yield _sampler(problem, inputs, theta, bool(mass.passed))


def check(problem: Problem, data: DataLike, theta: Params) -> Checkup:
    """Looks for faults in `problem` at `theta`, and says what it finds. Invalid input raises, as in `fit`.

    The findings are `values` (rows that give NaN, and the likely cause), `derivatives` (against finite
    differences) and `identification` (directions with no effect); for a `Model` also `mass` (whether the density
    integrates to one) and `sampler` (whether it agrees with the density); and with `integrate` also `integrals`.

    Args:
        problem: What would be fitted.
        data: The rows, in any form that `fit` takes.
        theta: The parameters at which to look, shaped as for `init`.

    Returns:
        The findings. They print one to a line, and `ok` says that none failed.

    Examples:
        >>> import asympt as ap
        >>> twice = ap.Model(lambda t, y: -((y - t[0] - t[1]) ** 2))
        >>> ap.check(twice, [1.0, 2.0, 4.0], [0.0, 0.0])["identification"].passed
        False
    """
    if not is_eager():
        raise TypeError("`check` reports in words, so it cannot run under jit or in a study.")
    return Checkup(tuple(_findings(problem, data, theta)))
