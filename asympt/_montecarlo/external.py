"""Estimators that are not written in JAX."""

import copy
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from .._solving.status import Status
from .generator import unpacked
from .outcome import EXCEPTION, Shape, reduce_result

# So many replicates may raise before a first result shows what an estimator returns.
TRIALS = 200


@dataclass(frozen=True)
class External:
    """Marks an estimator as plain Python, to be run on one data set at a time in worker processes.

    `function` gets the same data as the study's other estimators, as NumPy arrays, and the cell's values, `key` or
    `rng` (a NumPy generator for this replicate) if its signature names them. It may return whatever a JAX
    estimator may, a pandas Series, or a statsmodels result. An exception counts as a failed replicate.
    """

    function: Callable[..., Any]


def _named(values: Any) -> Any:
    if not hasattr(values, "iloc") or values.ndim != 1:
        return values
    return {str(name): value for name, value in values.items()}


def _as_result(result: Any) -> Any:
    if not (hasattr(result, "bse") and hasattr(result, "conf_int")):
        return _named(result)
    # statsmodels. Names are flattened in sorted order, which the intervals must follow.
    params = _named(result.params)
    order = np.argsort(list(params)) if isinstance(params, dict) else slice(None)
    converged = (getattr(result, "mle_retvals", None) or {}).get("converged", getattr(result, "converged", True))
    return SimpleNamespace(
        params=params,
        se=_named(result.bse),
        ok=True,
        code=(Status.OK if converged else Status.NOT_CONVERGED).value,
        confint=lambda level: np.asarray(result.conf_int(alpha=1 - level))[order],
    )


def _call(estimator: External, data: Any, arguments: Mapping[str, Any]) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # A copy, so that an estimator that sorts or centres in place harms no other.
        return _as_result(estimator.function(unpacked(copy.deepcopy(data)), **arguments))


def find_shape(name: str, estimator: External, inputs: Iterable[tuple[Any, Mapping[str, Any]]], level: float) -> Shape:
    """The shape of the first result for `inputs`, which are pairs of data and keyword arguments."""
    last = None
    for data, arguments in inputs:
        try:
            result = _call(estimator, data, arguments)
        except Exception as error:
            last = error
        else:
            return reduce_result(result, level)[1]
    cause = "the data were not finite" if last is None else f"it raised, last {last!r}"
    raise ValueError(f"Estimator {name!r} gave no result on the first {TRIALS} data sets: {cause}.") from last


def failed_row(shape: Shape, code: int) -> np.ndarray:
    return np.concatenate([[code], np.full(shape.width - 1, np.nan)])


def external_row(
    estimator: External, shape: Shape, data: Any, arguments: Mapping[str, Any], level: float
) -> np.ndarray:
    try:
        row, found = reduce_result(_call(estimator, data, arguments), level)
    except Exception:
        return failed_row(shape, EXCEPTION)
    return np.asarray(row) if found == shape else failed_row(shape, Status.FAILED.value)
