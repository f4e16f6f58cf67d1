"""Simulation studies."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.fingerprint import Cache
from .._numerics.layout import not_found, ravel
from .._numerics.precision import require_float64
from .._numerics.tails import check_level
from .._solving.status import Status, estimate_is_valid
from .engine import Engine
from .measures import error_measures, point_measures
from .outcome import Shape, reduce_result
from .streams import replicate_key, stream_roots
from .workers import run_chunks

if TYPE_CHECKING:
    import pandas as pd

_ENGINES: Cache[tuple[Engine, dict[str, Shape]]] = Cache(16)


@dataclass(frozen=True, eq=False, repr=False)
class Study:
    """The results of `simulate`. `estimates`, `se` and `ok` map each estimator's name to an array."""

    rows: dict[str, np.ndarray]
    shapes: dict[str, Shape]
    truth: dict[str, float]
    data: Callable[[int], Any]
    seconds: float

    @property
    def estimates(self) -> dict[str, np.ndarray]:
        return {name: self.shapes[name].field(rows, "estimate") for name, rows in self.rows.items()}

    @property
    def se(self) -> dict[str, np.ndarray]:
        return {name: self.shapes[name].field(rows, "se") for name, rows in self.rows.items()}

    @property
    def ok(self) -> dict[str, np.ndarray]:
        return {name: estimate_is_valid(rows[:, 0]) for name, rows in self.rows.items()}

    def summary(self) -> "pd.DataFrame":
        import pandas as pd

        records = []
        for name, rows in self.rows.items():
            shape, ok, se_ok = self.shapes[name], self.ok[name], rows[:, 0] == Status.OK
            for j, parameter in enumerate(shape.names):
                truth = self.truth.get(parameter, np.nan)
                usable = se_ok & ("se" in shape.fields)
                errors = [shape.field(rows, field)[usable, j] for field in ("se", "lower", "upper")]
                measures = point_measures(self.estimates[name][ok, j], truth) | error_measures(*errors, truth)
                record: dict[str, Any] = {"estimator": name, "parameter": parameter, "failed": int(np.sum(~ok))}
                for measure, (value, error) in measures.items():
                    record |= {measure: value, f"{measure}_mcse": error}
                records.append(record)
        return pd.DataFrame(records)


def simulate(
    generate: Callable[..., Any],
    estimators: Mapping[str, Callable[..., Any]],
    *,
    reps: int,
    truth: Any = None,
    seed: int = 0,
    level: float = 0.95,
) -> Study:
    """Applies each estimator to `reps` data sets from `generate(key)`."""
    require_float64()
    check_level(level)
    roots = stream_roots(seed, {})

    def build() -> tuple[Engine, dict[str, Shape]]:
        shapes: dict[str, Shape] = {}

        def replicate(number: jax.Array, roots: jax.Array) -> jax.Array:
            data, rows = generate(replicate_key(roots[0], number)), []
            for name, estimator in estimators.items():
                row, shapes[name] = reduce_result(estimator(data), level)
                rows.append(row)
            return jnp.concatenate(rows)

        return Engine(replicate, [roots]), shapes

    engine, shapes = _ENGINES.fetch((generate, dict(estimators)), level, build, lambda _: True)
    known: dict[str, float] = {}
    if truth is not None:
        values, layout = ravel(truth, "truth")
        known = dict(zip(layout.names, values, strict=True))
    names = dict.fromkeys(name for shape in shapes.values() for name in shape.names)
    for name in known.keys() - names.keys():
        raise ValueError(f"In `truth`: {not_found(name, names, 'parameter')}")

    widths = [shape.width for shape in shapes.values()]
    rows, chunks = np.empty((reps, sum(widths))), run_chunks(engine, [roots], reps)
    began = time.perf_counter()
    for numbers, chunk in chunks:
        rows[numbers.start : numbers.stop] = chunk
    parts = dict(zip(shapes, np.split(rows, np.cumsum(widths)[:-1], axis=1), strict=True))
    return Study(parts, shapes, known, lambda r: generate(replicate_key(roots[0], r)), time.perf_counter() - began)
