"""Text that could be read in two ways."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import asympt as ap

Y = np.arange(12.0)


def columns(formula, x, frame=pd.DataFrame):
    return ap.models.design(formula, frame({"y": Y, "x": x})).columns["x"].shape[1]


@pytest.mark.parametrize(
    ("cells", "named"),
    [
        (["0", "1", "."] * 4, r"'\.', in rows 2, 5, 8 and 11"),
        (["NA", *"12345678912"], "'NA', in row 0"),
        ([*"12345678912", "1,250"], "'1,250', in row 11"),
        (["2,5", "3,0"] * 6, "'2,5', '3,0', in rows 0, 1"),
        (["1\u202f250", "$3"] * 6, "in rows 0, 1"),
        ([*"123456789", "10", "<0.5", "<0.5"], "'<0.5', in rows 10 and 11"),
        (["1", "2"] * 6, "'1', '2', in rows 0, 1"),
    ],
)
def test_numbers_in_text_become_dummies_only_if_declared(cells, named):
    for formula in ("y ~ x", "y ~ .", "y ~ C(x) + np.log(x)"):
        with pytest.raises(ValueError, match=f"Column 'x' looks like numbers .*{named}"):
            columns(formula, cells)
    assert columns("y ~ C(x)", cells) == columns("y ~ x", pd.Categorical(cells)) == len(set(cells))


@pytest.mark.parametrize(
    ("usual", "odd"),
    [("yes", "Yes"), ("yes", "yes "), ("Site 1", "Site1"), ("a b", "a\xa0b"), ("café", "cafe\u0301"), ("a", "\ufeffa")],
)
def test_two_spellings_are_two_labels_only_if_declared(usual, odd):
    cells = [usual, "other"] * 5 + [odd, usual]
    for read in (lambda: columns("y ~ C(x)", cells, pl.DataFrame), lambda: ap.Grouped({"x": cells}, "x")):
        with pytest.raises(ValueError, match=r"Column 'x' has .* in row 10, and .* in rows 0, 2, .* categorical"):
            read()
    assert columns(f"y ~ C(x, levels={[usual, odd, 'other']!a})", cells) == 3
    for declared in (pd.Categorical(cells), pl.Series(cells, dtype=pl.Categorical)):
        assert len(ap.Grouped({"x": declared}, "x").labels) == 3


@pytest.mark.parametrize("labels", [["1", "2", "3+"], ["1 12", "11 2", "a"], ["NA", "EU", "AS"], ["0", "1-5", "6-9"]])
def test_ordinary_labels_pass(labels):
    assert columns("y ~ x", labels * 4) == 3


@pytest.mark.parametrize(
    ("odd", "match"),
    [
        (" ", "blank in row 11"),
        ("1", "'1' in row 11, and 1 in rows 0"),
        ("1.0", "'1.0' in row 11"),
        ("02", "'02' in row 11"),
    ],
)
def test_doubtful_cluster_ids(odd, match):
    ids = np.array([1, 2] * 5 + [1, odd], object)
    with pytest.raises(ValueError, match=match):
        ap.fit(ap.LeastSquares(lambda mu, y: y - mu), Y, 0.0, cov=ap.Cluster(ids))
