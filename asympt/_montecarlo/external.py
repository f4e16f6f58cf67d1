"""Estimators that are not written in JAX."""

import contextlib
import copy
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from .._inputs.aliases import DataLike
from .._solving.status import Status
from .generator import unpacked
from .outcome import EXCEPTION, Shape, reduce_result

# So many replicates may raise before a first result shows what an estimator returns.
TRIALS = 200
# Warning filters and NumPy's global generator belong to the whole process.
_GLOBAL_STATE = threading.RLock()


@dataclass(frozen=True)
class External:
    """Marks an estimator as plain Python, to be run on one data set at a time in worker processes.

    `function` gets the same data as the study's other estimators, as NumPy arrays, and the cell's values, `key` or
    `rng` (a NumPy generator for this replicate) if its signature names them. NumPy's global generator is seeded
    for the replicate too. It may return whatever a JAX estimator may, a pandas Series, a statsmodels result, or a
    fitted scikit-learn model that has `coef_`. An exception, or scikit-learn's `ConvergenceWarning`, counts as a
    failed replicate.

    Args:
        function: takes one data set, and returns the estimate.

    Examples:
        >>> import jax, numpy as np, asympt as ap
        >>> trimmed = ap.External(lambda y: np.sort(y)[2:-2].mean())
        >>> study = ap.simulate(lambda key: jax.random.normal(key, (20,)), {"trimmed": trimmed}, reps=10)
        >>> study.estimates["trimmed"].shape
        (10, 1)
    """

    function: Callable[..., Any]


class Call(NamedTuple):
    """What an estimator is given for one replicate. `seed` is for NumPy's global generator."""

    data: DataLike
    arguments: Mapping[str, Any]
    seed: list[int]


def _named(values: Any) -> Any:
    if not hasattr(values, "iloc") or values.ndim != 1:
        return values
    return {str(name): value for name, value in values.items()}


def _coefficients(model: Any) -> dict[str, Any]:
    """Those of a fitted scikit-learn model."""
    if not hasattr(model, "coef_"):
        raise TypeError(f"{type(model).__name__} has no `coef_`. Return the numbers that you want from it.")
    coef, intercept = np.asarray(model.coef_), getattr(model, "intercept_", None)
    # A classifier of two classes keeps its coefficients in a matrix of one row.
    found = {"coef": coef[0] if coef.ndim == 2 and len(coef) == 1 else coef}
    if intercept is None or not getattr(model, "fit_intercept", True):
        return found
    return found | {"intercept": np.squeeze(intercept)}


def _as_result(result: Any) -> Any:
    if hasattr(result, "fit") and hasattr(result, "get_params"):
        return _coefficients(result)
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


@contextlib.contextmanager
def _isolated(seed: list[int]) -> Iterator[list[warnings.WarningMessage]]:
    """Records warnings, and seeds the generator from which scikit-learn and SciPy draw by default."""
    with _GLOBAL_STATE, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        state = np.random.get_state(legacy=False)
        np.random.seed(seed)
        try:
            yield caught
        finally:
            np.random.set_state(state)


def _outcome(estimator: External, call: Call, level: float) -> tuple[np.ndarray, Shape]:
    with _isolated(call.seed) as caught:
        # A copy, so that an estimator that sorts or centres in place harms no other.
        result = estimator.function(unpacked(copy.deepcopy(call.data)), **call.arguments)
        row, shape = reduce_result(_as_result(result), level)
    # The warning is scikit-learn's only report of a fit that stopped short.
    if any(
        (w.category.__module__, w.category.__name__) == ("sklearn.exceptions", "ConvergenceWarning") for w in caught
    ):
        return failed_row(shape, Status.NOT_CONVERGED.value), shape
    return np.asarray(row), shape


def find_shape(name: str, estimator: External, calls: Iterable[Call], level: float) -> Shape:
    """The shape of the first result."""
    last = None
    for call in calls:
        try:
            return _outcome(estimator, call, level)[1]
        except Exception as error:
            last = error
    cause = "the data were not finite" if last is None else f"it raised, last {last!r}"
    raise ValueError(f"Estimator {name!r} gave no result on the first {TRIALS} data sets: {cause}.") from last


def failed_row(shape: Shape, code: int) -> np.ndarray:
    return np.concatenate([[code], np.full(shape.width - 1, np.nan)])


def external_row(estimator: External, shape: Shape, call: Call, level: float) -> np.ndarray:
    try:
        row, found = _outcome(estimator, call, level)
    except Exception:
        return failed_row(shape, EXCEPTION)
    return row if found == shape else failed_row(shape, Status.FAILED.value)
