"""Designs from formulas such as `"y ~ age + C(region)"`, through formulaic."""

import dataclasses
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from .._fitting.fit import fit
from .._fitting.result import Fit
from .._inputs.aliases import DataLike
from .._inputs.data import AS_DECLARED, Column, Data, Table, as_table, list_rows, require_same_index, rows_with
from .._inputs.layout import not_found
from .._inputs.text import label_counts, spoilt_numbers
from ._flags import types_for_flags

if TYPE_CHECKING:
    import pandas as pd

_INTERCEPT = "Intercept"
# C(x), or a comparison with text, says that x holds labels and not numbers. Only a list of levels says which they are.
_AS_LABELS = r"""\bC\(\s*NAME\s*[,)]|NAME\s*[=!]=\s*['"]"""
_WITH_LEVELS = r"\bC\(\s*NAME\s*,(?:[^()]|\([^()]*\))*?\blevels\s*="
_PARTS = {
    "y": ("response", "Name the model's response 'y', as in cox('y')."),
    "x": ("right side", "Name the model's covariates 'x', as in gamma(x='x')."),
    "z": ("instruments", "Use ap.models.iv(), or leave out the part after '|'."),
}


def _mentions(formula: str, name: Any) -> bool:
    """Whether `name` stands as a variable. formulaic's own list leaves out those inside `poly`, `bs` and the like."""
    pattern = rf"(?<![\w.]){re.escape(str(name))}(?!\w|\s*\(|\s*=[^=])"
    return isinstance(name, str) and re.search(pattern, formula) is not None


def _only_in(formula: str, name: str, use: str) -> bool:
    """Whether the formula mentions `name`, and only as in the pattern `use`, where NAME stands for it."""
    spelt = rf"""(?:Q\(['"]|`)?{re.escape(name)}(?:['"]\)|`)?"""
    return _mentions(formula, name) and not _mentions(re.sub(use.replace("NAME", spelt), "", formula), name)


def _refuse_numbers_as_text(cells: np.ndarray, name: str) -> None:
    counts = label_counts(cells)
    if (spoilt := spoilt_numbers(counts)) is None:
        return
    shown = spoilt or list(counts)
    raise ValueError(
        f"Column {name!r} looks like numbers but holds text, such as {', '.join(map(repr, shown[:3]))}, in "
        f"{rows_with(cells, shown)}, so the formula would make a dummy for each value. Convert it to numbers, or read "
        f"the file with the right `na_values`, `thousands` and `decimal`. For dummies write C({name}). {AS_DECLARED}"
    )


def _pandas_frame(table: Table, names: list[str], formula: str, index: Any) -> "pd.DataFrame":
    """The named columns, checked for missing values and ambiguous text. Categories keep their declared order."""
    import narwhals as nw
    import pandas as pd

    def convert(column: Column, name: str) -> Any:
        column = dataclasses.replace(column, has_levels=_only_in(formula, name, _WITH_LEVELS))
        cells = column.cells(labels=True)
        series = nw.from_native(column.source, series_only=True, pass_through=True)
        if isinstance(series, nw.Series) and series.dtype == nw.Enum:
            return pd.Categorical(cells, series.dtype.categories).remove_unused_categories()  # type: ignore
        if isinstance(getattr(column.source, "dtype", None), pd.CategoricalDtype):
            return column.source.array.remove_unused_categories()
        if cells.dtype.kind in "OUST":
            if np.any(missing := pd.isna(cells)):
                raise ValueError(f"Column {column.name!r} has missing values in {list_rows(missing)}.")
            if all(isinstance(cell, str) for cell in cells):
                if not column.is_categorical and not _only_in(formula, name, _AS_LABELS):
                    _refuse_numbers_as_text(cells, name)
                return pd.Categorical(cells)
        numbers = column.cells()
        # Widened, so that powers and products of narrow numbers neither overflow nor lose digits.
        return numbers.astype({"f": np.float64, "b": np.bool_}.get(numbers.dtype.kind, np.int64))

    return pd.DataFrame(
        {name: convert(table.column(name), name) for name in names}, index=range(table.n) if index is None else index
    )


def _shared_index(table: Table, context: Mapping[str, Any], formula: str) -> Any:
    """The pandas index of the table, which any series or frame in `context` with a value for each row must share."""
    beside = [
        Column(name, value, (table.n,))
        for name, value in context.items()
        if hasattr(value, "iloc") and len(value) == table.n and name not in table.tree and _mentions(formula, name)
    ]
    return require_same_index([*table.columns, *beside])


def _python_code(parsed: Any) -> Iterator[str]:
    sides = [side for part in (parsed.lhs, parsed.rhs) for side in (part if isinstance(part, tuple) else [part])]
    factors = (factor for side in sides for term in side for factor in term.factors)
    return (factor.expr for factor in factors if factor.eval_method.value == "python")


def _with_flags_typed(source: "pd.DataFrame", parsed: Any) -> "pd.DataFrame":
    flags = [str(name) for name, cells in source.items() if cells.dtype.kind in "bif" and cells.isin([0, 1]).all()]
    return source.astype(types_for_flags(_python_code(parsed), flags)) if flags else source


def _coding(matrix: Any) -> tuple[str, ...]:
    spec = matrix.model_spec
    levels = {name: state["categories"] for name, (_, state) in spec.encoder_state.items() if "categories" in state}
    learnt = [*sorted(levels.items()), *sorted(spec.transform_state.items())]
    return tuple(f"{name}: {jax.tree.map(lambda v: np.asarray(v).tolist(), state)}" for name, state in learnt)


def _gathered(key: str, matrix: Any, intercept: bool) -> Column:
    names = [name for name in matrix.model_spec.column_names if intercept or name != _INTERCEPT]
    columns = {name: np.asarray(matrix[name], float) for name in names}
    if not columns:
        raise ValueError("The formula's right side has no columns.")
    gathered: Column = Data(columns, **{key: names}).columns[key]
    return dataclasses.replace(gathered, coding=_coding(matrix))


def _evaluated(formula: str, table: Table, intercept: bool, context: Mapping[str, Any] | None) -> dict[str, Column]:
    """The columns `y`, `x` and perhaps `z` that the formula describes."""
    try:
        import formulaic
        import pandas as pd
    except ImportError as error:
        raise ImportError("Formulas need formulaic. Install it with: pip install 'asympt[formula]'") from error

    context = dict(context or {})
    if not isinstance(table.tree, dict):
        raise TypeError("A formula needs a data frame or a dict of columns.")
    try:
        parsed = formulaic.Formula.from_spec(formula, context={"__formulaic_variables_available__": list(table.tree)})
        if not hasattr(parsed, "lhs"):
            raise ValueError(f"The formula {formula!r} needs a response, as in 'y ~ x'.")
        required = {str(name if name in table.tree else name.root) for name in parsed.required_variables}
        if unknown := required - {*table.tree, *context}:
            raise ValueError(f"In the formula: {not_found(min(unknown), table.tree, 'column')}")
        names = [name for name in table.tree if name in required or _mentions(formula, name)]
        index = _shared_index(table, context, formula)
        source = _with_flags_typed(_pandas_frame(table, names, formula, index), parsed)
        # A category outside the stated levels would be coded as the reference.
        with warnings.catch_warnings(action="error", category=formulaic.errors.DataMismatchWarning):
            matrices = parsed.get_model_matrix(source, context=context, na_action="raise")
    except (formulaic.errors.FormulaicError, formulaic.errors.DataMismatchWarning) as error:
        raise ValueError(f"The formula {formula!r} cannot be used: {error}") from error

    sides = matrices.rhs if isinstance(matrices.rhs, tuple) else (matrices.rhs,)
    if isinstance(matrices.lhs, tuple) or len(sides) > 2:
        raise ValueError("A formula has the form 'y ~ x', or with instruments 'y ~ x | z'.")
    if matrices.lhs.shape[1] != 1 or any(
        kind.value == "categorical" for kind, _ in matrices.lhs.model_spec.encoder_state.values()
    ):
        raise ValueError(
            "The formula's response must be one numeric column. Code categories as numbers, or write a "
            "comparison such as I(answer == 'yes')."
        )
    made = {key: _gathered(key, side, intercept) for key, side in zip("xz", sides, strict=False)}
    # The response keeps the index, against which weights and cluster ids are checked.
    values = np.asarray(matrices.lhs, float)[:, 0]
    y = values if index is None else pd.Series(values, index)
    response = Column(matrices.lhs.model_spec.column_names[0], y, (table.n,), coding=_coding(matrices.lhs))
    return {"y": response, **made}


def design(formula: str, frame: DataLike, *, intercept: bool = True, context: Mapping[str, Any] | None = None) -> Data:
    """`frame` with the formula's response as the column `y`, and its design matrix as the vector `x`.

    A missing value is an error: no row is dropped. So is text that looks like numbers, unless the formula says
    `C(name)`, and so are two spellings of one label. A categorical column is taken as declared.

    **A formula is evaluated as Python code.** Never take one from a source that you do not trust.

    Args:
        formula: As in `"y ~ age + C(region)"`. In `"y ~ x | z"` the second part becomes the vector `z`, for
            instruments.
        frame: A data frame or a dict of columns.
        intercept: If false, categories are coded as if there were an intercept, and its column is left out.
        context: Any further names that the formula uses, such as your own functions.

    Returns:
        A `Data` that also keeps the frame's other columns, for weights, clusters and offsets.

    Examples:
        >>> import numpy as np, asympt as ap
        >>> data = ap.models.design("score ~ arm", {"score": [1.0, 2.0, 4.0, 6.0], "arm": ["a", "a", "b", "b"]})
        >>> line = ap.LeastSquares(lambda beta, row: row["y"] - row["x"] @ beta)
        >>> np.round(ap.fit(line, data, np.zeros(2)).params, 6).tolist()
        [1.5, 3.5]
    """
    table = as_table(frame)
    made = _evaluated(formula, table, intercept, context)
    return Data({**table.tree, **made})


def _require_read(result: Fit, made: Iterable[str]) -> None:
    """A model that reads other columns would otherwise be fitted as if part of the formula were not there."""
    inputs = result.inputs
    read = {position for position, _ in inputs.task.objective.program.trace.reads}
    for key in made:
        if inputs.table.position(key) not in read:
            part, remedy = _PARTS[key]
            raise ValueError(f"The model does not read the column {key!r}, which holds the formula's {part}. {remedy}")


def fit_formula(
    model: Any, formula: str, frame: DataLike, *, context: Mapping[str, Any] | None = None, **options: Any
) -> Fit:
    """Fits a ready `model`, with its default column names and its own start, to `design(formula, frame)`.

    **A formula is evaluated as Python code.** Never take one from a source that you do not trust.

    Args:
        model: A ready model, such as `ap.models.logistic()`.
        formula: As for `design`.
        frame: A data frame or a dict of columns.
        context: Any further names that the formula uses, such as your own functions.
        **options: Arguments of `fit`, such as `cov`, `weights` or another `init`.

    Returns:
        The `Fit`, with its coefficients named after the design's columns.

    Examples:
        >>> import asympt as ap
        >>> frame = {"score": [1.0, 2.0, 4.0, 6.0], "arm": ["a", "a", "b", "b"]}
        >>> ap.models.fit_formula(ap.models.linear(), "score ~ arm", frame).labels
        ('beta[Intercept]', 'beta[arm[T.b]]', 'sigma')
    """
    if getattr(model, "start", None) is None:
        raise TypeError(
            "`fit_formula` needs a ready model such as ap.models.logistic(). For your own, use "
            "ap.fit(model, ap.models.design(formula, frame), init)."
        )
    table = as_table(frame)
    made = _evaluated(formula, table, getattr(model, "intercept", True), context)
    result = fit(model, Data({**table.tree, **made}), options.pop("init", model.start), **options)
    _require_read(result, made)
    return result
