"""What a checkpoint notes of a study's program, so that no other program resumes it. docs/scaling.md has the format.

Replaying a few replicates misses a change that shows only in rare ones. A digest of the trace misses nothing, but
differs between versions, so it is compared only while those are the same.
"""

import ast
import contextlib
import json
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from .._jaxprs.digest import lasting_digest
from .archive import Header
from .experiment import Experiment
from .grid import Cell, in_cell, label_of
from .python_code import code_hashes, code_only, whole_hash
from .replicator import Replicator

Record = dict[str, Any]


def _versions() -> dict[str, str]:
    return {"asympt": sys.modules[__name__.partition(".")[0]].__version__, "jax": jax.__version__}


def _as_literal(value: Any) -> str | None:
    """Text from which `ast.literal_eval` makes the value again, if there is any."""
    if type(value) in (tuple, list):
        return repr(value) if all(map(_as_literal, value)) else None
    is_plain = type(value) in (bool, int, str, type(None)) or (type(value) is float and np.isfinite(value))
    return repr(value) if is_plain else None


def _kind(cell: Cell) -> Record:
    """What is needed to trace a cell's program again, once the cell is no longer in the grid."""
    return {
        "traced": {name: [list(value.shape), value.dtype.name] for name, value in cell.traced.items()},
        "static": {name: _as_literal(value) for name, value in cell.static.items()},
    }


def _changed(then: dict[str, str], now: dict[str, str]) -> list[str]:
    return [name for name in then if name in now and then[name] != now[name]]


class Programs:
    """The records of an experiment's cells, and their comparison with stored ones."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment, self._code = experiment, dict(experiment.external_code)
        for name, loss in {} if experiment.keeps_rows else experiment.losses.items():
            self._code |= code_hashes(loss, f"loss {name!r}")
        self._traces: dict[Replicator, dict[str, str]] = {}
        self._rebuilt: dict[str, dict[str, str] | None] = {}

    def _digests(self, replicator: Replicator) -> dict[str, str]:
        if replicator not in self._traces:
            found = {"the generator": lasting_digest(replicator.generator.jaxpr, code_only)}
            if replicator.engine is not None:
                found["an estimator"] = lasting_digest(replicator.engine.jaxpr, code_only)
            if self._experiment.external:
                # What the generator returns untraced shows in the trace of a JAX estimator, and otherwise nowhere.
                leaves = jax.tree.flatten_with_path(replicator.generator.shapes)[0]
                found["the fixed part of the data"] = whole_hash([(jax.tree_util.keystr(p), x) for p, x in leaves])
            self._traces[replicator] = found
        return self._traces[replicator]

    def record(self, i: int) -> Record:
        experiment, cell = self._experiment, self._experiment.cells[i]
        # A label may be the user's own, and stay while its value changes.
        values = {name: whole_hash(label_of(value)) for name, value in cell.values.items() if not callable(value)}
        code = dict(self._code)
        for name, value in cell.static.items() if experiment.external else ():
            code |= {} if _as_literal(value) else code_hashes(value, f"factor {name!r}")
        return {
            "versions": _versions(),
            **_kind(cell),
            "values": values,
            "traces": self._digests(experiment.replicators[i]),
            "python": sys.implementation.cache_tag,
            "code": code,
        }

    def _traced_as(self, stored: Header) -> dict[str, str] | None:
        """The digests of today's functions at a stored cell, or None if that cell cannot be made again."""
        experiment, record, labels = self._experiment, stored["program"], stored["labels"]
        named = {name: labels[name] for name, text in record["static"].items() if text is None}
        key = json.dumps([record["traced"], record["static"], named])
        if key not in self._rebuilt:
            self._rebuilt[key] = None
            # The functions need not work at a cell that is no longer asked for.
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                static = {name: ast.literal_eval(text) for name, text in record["static"].items() if text is not None}
                for name, label in named.items():
                    # A label such as "#0" is only a place in the list of levels.
                    known = (cell for cell in experiment.cells if cell.labels[name] == label and label[:1] != "#")
                    static[name] = next(known).values[name]
                traced = {name: np.zeros(*form) for name, form in record["traced"].items()}
                cell = Cell(static, traced, stored["cell"], labels)
                replicator = Replicator(experiment.generate, experiment.compiled, experiment.level, cell)
                self._rebuilt[key] = self._digests(replicator)
        return self._rebuilt[key]

    def differences(self, stored: Header, now: Record) -> Iterator[str]:
        """How the program of a stored cell differs from `now`, today's record of the same cell."""
        if not is_comparable(stored):
            return
        then, where = stored["program"], in_cell(stored["cell"])
        for name in _changed(then["values"], now["values"]):
            yield f"the factor {name!r} has another value{where}"
        # A new level can turn a static factor into a traced one, which changes the trace and not the program.
        same_kind = all(then[part] == now[part] for part in ("traced", "static"))
        yield from _program_differences(stored, now["traces"] if same_kind else self._traced_as(stored), now["code"])

    def differences_elsewhere(self, others: Sequence[Header]) -> Iterator[str]:
        """How the program differs at the first of these cells, which are not in the grid, that can be traced again."""
        for stored in filter(is_comparable, others):
            traces = self._traced_as(stored)
            yield from _program_differences(stored, traces, self._code)
            if traces is not None:
                return


def is_comparable(stored: Header | None) -> bool:
    """Whether the header has a record, made under the present versions."""
    return stored is not None and "program" in stored and stored["program"]["versions"] == _versions()


def _program_differences(stored: Header, traces: dict[str, str] | None, code: dict[str, str]) -> Iterator[str]:
    then = stored["program"]
    if traces is not None and then["traces"].keys() != traces.keys():
        yield "an estimator has been moved into or out of ap.External"
    for name in _changed(then["traces"], traces or {}):
        yield f"{name}, or something that it reads, has changed{in_cell(stored['cell'])}"
    if then["python"] == sys.implementation.cache_tag:
        yield from (f"{name} has changed" for name in _changed(then["code"], code))


def summary_of(experiment: Experiment) -> dict[str, str]:
    """All the hashes of an experiment's programs, to compare what a worker has unpacked with what was sent."""
    programs = Programs(experiment)
    found: dict[str, str] = {}
    for i in {replicator: i for i, replicator in enumerate(experiment.replicators)}.values():
        record, where = programs.record(i), in_cell(experiment.cells[i].shown)
        found |= {name + where: value for name, value in record["traces"].items()} | record["code"]
    return found


def require_same_on_worker(experiment: Experiment, sent: dict[str, str]) -> None:
    experiment.external_code = experiment.hash_external()
    if changed := _changed(sent, summary_of(experiment)):
        raise ValueError(
            f"The workers had to import your modules, and there {changed[0]} is not what it is here. Put the change in "
            "the module's file and restart the workers, or remove from the code what cannot be copied."
        )
