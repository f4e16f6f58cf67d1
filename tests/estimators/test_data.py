"""Every way of holding the same numbers gives the same fit, and anything else an error that names the cause."""

import decimal
import io

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import asympt as ap

AGE, TREATED, Y = [31, 45, 27, 52, 38, 60], [1, 0, 0, 1, 1, 0], [2.5, 3.0, 1.25, 6.0, 4.5, 4.0]
COLUMNS = {"age": AGE, "treated": TREATED, "y": Y}
LINE = ap.LeastSquares(lambda b, row: row["y"] - b[0] - b[1] * jnp.log(row["age"]) - b[2] * row["treated"])
EXPECTED = np.linalg.lstsq(np.column_stack([np.ones(6), np.log(AGE), TREATED]), Y)[0]
FRAME = pd.DataFrame(COLUMNS)


def fit(data, **options):
    return ap.fit(LINE, data, np.zeros(3), **options)


SAME = {
    "lists": COLUMNS,
    "tuples": {name: tuple(values) for name, values in COLUMNS.items()},
    "records": FRAME.to_dict("records"),
    "structured": FRAME.to_records(index=False),
    "narrow": {"age": np.int8(AGE), "treated": np.bool_(TREATED), "y": np.float32(Y)},
    "jax": {"age": jnp.array(AGE, jnp.int32), "treated": jnp.array(TREATED, bool), "y": jnp.array(Y, jnp.bfloat16)},
    "big-endian": {name: np.array(values, ">f8") for name, values in COLUMNS.items()},
    "unmasked": {name: np.ma.array(values, mask=False) for name, values in COLUMNS.items()},
    "objects": FRAME.astype(object),
    "decimals": COLUMNS | {"y": [decimal.Decimal(str(y)) for y in Y]},
    "pandas": FRAME.set_axis(list("uvwxyz")),
    "series": dict(FRAME.items()),
    "index": COLUMNS | {"age": pd.Index(AGE)},
    "extension array": COLUMNS | {"age": pd.array(AGE, "Int64")},
    "nullable": FRAME.astype({"age": "UInt8", "treated": "boolean", "y": "Float64"}),
    "sparse": FRAME.astype({"treated": pd.SparseDtype(int, 0)}),
    "arrow-backed": FRAME.convert_dtypes(dtype_backend="pyarrow"),
    "unread faults": FRAME.assign(name=list("abcdef"), gap=np.nan, day=pd.Timestamp(0), kind=pd.Categorical(AGE)),
    "numbered columns": pd.concat([FRAME, pd.DataFrame({0: AGE})], axis=1),
    "polars": pl.DataFrame(COLUMNS).with_columns(pl.col("treated").cast(bool), name=pl.lit("a"), gap=None),
    "polars decimal": pl.DataFrame(COLUMNS).with_columns(pl.col("y").cast(pl.Decimal(5, 2))),
    "arrow": pa.table(COLUMNS),
    "Data": ap.Data(FRAME.rename(columns={"y": "loss"}), y="loss"),
}


@pytest.mark.parametrize("form", SAME)
def test_same_numbers_same_fit(form):
    assert_allclose(fit(SAME[form]).params, EXPECTED, rtol=1e-9)


def spoiled(value):
    return [*AGE[:2], value, *AGE[3:]]


def read(text, **options):
    return pd.read_csv(io.StringIO(text), **options)


CSV = FRAME.to_csv(index=False)
REFUSED = {
    "NaN": (COLUMNS | {"age": spoiled(np.nan)}, r"'age' has NaN .* row 2\b"),
    "infinite": (pl.DataFrame(COLUMNS | {"age": np.array(spoiled(np.inf))}), r"'age' has NaN or infinite .* row 2\b"),
    "None": (COLUMNS | {"age": spoiled(None)}, r"'age' has missing .* row 2\b"),
    "NA": (FRAME.assign(age=pd.array(spoiled(None), "Int64")), r"'age' has missing .* row 2\b"),
    "null": (pl.DataFrame(COLUMNS | {"age": spoiled(None)}), r"'age' has missing .* row 2\b"),
    "arrow null": (pa.table(COLUMNS | {"age": spoiled(None)}), r"'age' has missing .* row 2\b"),
    "masked": (COLUMNS | {"age": np.ma.masked_equal(AGE, 27)}, r"'age' is masked in row 2\b"),
    "absent key": ([{"treated": 1, "y": 1.0}, *FRAME.to_dict("records")], r"'age' has missing .* row 0\b"),
    "typo": (read(CSV.replace("27", "2T")), r"'age' holds text, such as '2T', in row 2\b"),
    "decimal commas": (read(FRAME.to_csv(sep=";", decimal=","), sep=";"), r"'y' holds text, such as '2,5'.*commas"),
    "separator": (read(FRAME.to_csv(sep=";", index=False)), "age;treated;y"),
    "spaces": (read(CSV.replace(",", ", ")), "Did you mean ' y'"),
    "categorical": (FRAME.astype({"age": "category"}), "'age' is categorical"),
    "bare categorical": (COLUMNS | {"age": pd.Categorical(AGE)}, "'age' is categorical"),
    "polars categorical": (pl.DataFrame(COLUMNS).cast({"age": str}).cast({"age": pl.Categorical}), "is categorical"),
    "dates": (FRAME.assign(age=pd.to_datetime(AGE)), "'age' holds datetime"),
    "complex": (COLUMNS | {"age": spoiled(1j)}, "'age' holds complex"),
    "complex objects": (FRAME.assign(age=np.array(spoiled(1j), object)), r"'age' has .* row 2\b"),
    "lengths": (COLUMNS | {"y": Y[:5]}, "'age' has 6 rows and 'y' has 5"),
    "empty": (FRAME[:0], "no rows"),
    "indexes": (dict(FRAME.items()) | {"y": FRAME["y"][::-1]}, "different pandas indexes"),
    "twice": (pd.concat([FRAME, FRAME["y"]], axis=1), "two columns named 'y'"),
    "lazy": (pl.DataFrame(COLUMNS).lazy(), "collect"),
    "constant": (COLUMNS | {"k": 3}, "Constants belong"),
    "path": ("trial.csv", "Read a file"),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_faults_are_named(fault):
    data, match = REFUSED[fault]
    with pytest.raises((TypeError, ValueError), match=match):
        fit(data)


@pytest.mark.parametrize("library", [pd, pl])
def test_gathered_columns_keep_their_names_and_order(library):
    frame = library.DataFrame(COLUMNS | {"log age": np.log(AGE), "<b>": np.bool_(TREATED)})
    problem = ap.LeastSquares(lambda b, row: row["y"] - row["x"] @ b)
    result = ap.fit(problem, ap.Data(frame, x=[1, "log age", "<b>"]), np.zeros(3))
    assert_allclose(result.params, EXPECTED, rtol=1e-9)
    assert list(result.to_frame().index) == ["theta[const]", "theta[log age]", "theta[<b>]"]
    assert "<b>" not in result.summary().to_html()
    with pytest.raises(ValueError, match="Did you mean 'age'"):
        ap.Data(frame, x=["agee"])


@pytest.mark.parametrize("frame", [FRAME, pl.DataFrame(COLUMNS)], ids=["pandas", "polars"])
def test_a_column_of_vectors(frame):
    x = np.column_stack([np.ones(6), np.log(AGE), TREATED]).tolist()
    frame = frame.assign(x=x) if isinstance(frame, pd.DataFrame) else frame.with_columns(x=pl.Series(x))
    assert_allclose(ap.fit(ap.LeastSquares(lambda b, r: r["y"] - r["x"] @ b), frame, np.zeros(3)).params, EXPECTED)


def test_labels_of_any_type_give_the_same_clusters():
    ids = [0, 0, 1, 1, 2, 2]
    expected = fit(FRAME, cov=ap.Cluster(ids)).se
    huge = [2**62 + i for i in ids]
    for labels in (list("aabbcc"), pd.Categorical(list("ccaabb")), pd.to_datetime(ids), huge, pd.array(huge, "Int64")):
        assert_allclose(fit(FRAME.assign(id=labels), cov=ap.Cluster("id")).se, expected, rtol=1e-12)
    with pytest.raises(ValueError, match=r"missing .* row 1\b"):
        fit(FRAME.assign(id=["a", None, "b", "b", "c", "c"]), cov=ap.Cluster("id"))


def test_a_start_function_meets_the_fault_of_its_column():
    with pytest.raises(ValueError, match=r"'age' has NaN .* row 2\b"):
        ap.fit(LINE, COLUMNS | {"age": spoiled(np.nan)}, lambda data: np.full(3, data["age"].mean()))


def test_a_fit_does_not_see_later_changes_to_the_data():
    data = {name: np.array(values, float) for name, values in COLUMNS.items()}
    result = fit(data)
    data["y"][0] = 100
    assert_allclose(
        result.with_cov(ap.Cluster([0, 0, 1, 1, 2, 2])).se, fit(FRAME, cov=ap.Cluster([0, 0, 1, 1, 2, 2])).se
    )


FLAGS = {"a": np.array([0, 1, 0, 1, 1, 0]), "b": np.array([0, 0, 1, 1, 1, 1])}


@pytest.mark.parametrize("dtype", [bool, np.int8])
def test_flags_count_as_0_and_1_however_they_are_stored(dtype):
    a, b = FLAGS.values()
    data = {"a": a.astype(dtype), "b": b.astype(dtype), "y": Y}
    for term, column in [
        (lambda row: row["a"] + row["b"] + 3.0 * (row["a"] & row["b"]), a + b + 3 * a * b),
        (lambda row: jnp.array([1.0, 2.0])[row["a"]] * (row["a"] - row["b"]), (1 + a) * (a - b)),
    ]:
        slope = ap.fit(ap.LeastSquares(lambda t, row, term=term: row["y"] - t * term(row)), data, 0.0).params
        assert_allclose(slope, column @ Y / (column @ column))


def test_a_tilde_is_a_negation_or_is_refused():
    untreated = ap.LeastSquares(lambda t, row: row["y"] - jnp.where(~row["a"], t, 0.0))
    assert_allclose(ap.fit(untreated, {"a": FLAGS["a"] == 1, "y": Y}, 0.0).params, np.mean(Y, where=FLAGS["a"] == 0))
    with pytest.raises(TypeError, match=r"applies ~ to whole numbers.*\['a'\]"):
        ap.fit(untreated, FLAGS | {"y": Y}, 0.0)


def test_a_complex_result_is_refused():
    with pytest.raises(TypeError, match="returns complex numbers"):
        ap.fit(ap.LeastSquares(lambda t, y: y * 1j - t * (1 + 1j)), Y, 0.0)
    with pytest.raises(TypeError, match="integrand returns complex numbers"):
        ap.theory.empirical(Y).expect(lambda y: jnp.exp(1j * y))
    with pytest.raises(TypeError, match="must hold real numbers"):
        ap.Estimate(1.0, se=0.1).transform(lambda t: jnp.exp(1j * t))


@pytest.mark.parametrize("dtype", [bool, int, float])
def test_flags_in_a_formula(dtype):
    a, b = FLAGS.values()
    frame = pd.DataFrame({"a": a, "b b": b, "c": b}).astype(dtype).assign(y=Y)
    made = ap.models.design("y ~ 0 + I(a + `b b`) + I(~c)", frame).columns["x"].cells()
    assert_allclose(made, np.column_stack([a + b, 1 - b]))
    with pytest.raises(ValueError, match="both adds 'a' up and negates it"):
        ap.models.design("y ~ I(a + c) + I(~a)", frame)


def test_series_beside_a_formula_are_paired_by_their_index():
    ordered = FRAME.sort_values("y")
    for frame in (ordered, ordered.set_index("treated", drop=False)):
        made = ap.models.design("y ~ I(age * z) + C(treated)", frame, context={"z": frame["age"]}).columns["x"].cells()
        assert_allclose(made[:, 1:], np.column_stack([ordered["age"] ** 2, ordered["treated"]]))
    with pytest.raises(ValueError, match="'z' have different pandas indexes"):
        ap.models.design("y ~ z", ordered, context={"z": FRAME["age"]})
    with pytest.raises(ValueError, match="different pandas indexes"):
        ap.models.fit_formula(ap.models.linear(), "y ~ 1", ordered[["y"]], weights=ap.Sampling(FRAME["age"]))


def test_a_series_for_groups_must_follow_their_labels():
    panel = ap.Grouped(ap.Data(FRAME.assign(id=list("bbaacc")), x=["age"]), by="id")
    first, w = ap.LeastSquares(lambda t, row: row["y"][0] - t), pd.Series({"a": 1.0, "b": 2.0, "c": 5.0})
    for paired in (w.loc[panel.labels], pd.Series([2.0, 1.0, 5.0])):
        mean = ap.fit(first, panel, 0.0, weights=ap.Sampling(paired)).params
        assert_allclose(mean, np.average(Y[::2], weights=[2, 1, 5]))
    with pytest.raises(ValueError, match="not the groups' `labels` in their order"):
        ap.fit(first, panel, 0.0, weights=ap.Sampling(w))


def test_batches_must_mean_the_same_by_their_columns():
    line = ap.LeastSquares(lambda beta, row: row["y"] - row["x"] @ beta)
    frame = FRAME.assign(s=list("aacbbc"))

    def designs(formula):
        return [ap.models.design(formula, part) for part in (frame[:3], frame[3:])]

    for batches, named in [
        ([ap.Data(frame, x=[1, "age"]), ap.Data(frame, x=["age", 1])], "`age` where the first batch has `const`"),
        (designs("y ~ s"), r"\['b', 'c'\]` where the first batch has .*\['a', 'c'\]"),
        (designs("y ~ center(age)"), r"center\(age\): .*50\.0"),
        (designs("center(y) ~ age"), r"center\(y\)"),
    ]:
        with pytest.raises(ValueError, match=f"In batch 1: .*{named}"):
            ap.fit_batches(line, batches, np.zeros(2))
    stated = ap.fit_batches(line, designs("y ~ 0 + C(s, levels=['a', 'b', 'c'])"), np.zeros(3))
    assert_allclose(stated.params, frame.groupby("s")["y"].mean())
