"""Formulas from pandas and polars, and other libraries' distributions inside a log-density."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from scipy import special, stats

import asympt as ap
from asympt import models
from asympt._derivatives.parameter_function import of_parameters
from asympt._inputs.layout import ravel

RNG = np.random.default_rng(1)
COLUMNS = {
    "out": RNG.normal(size=60),
    "age": RNG.integers(20, 100, 60).astype(np.int8),
    "group": RNG.choice(["a", "b", "c"], 60).tolist(),
    "unused": [None] * 60,
}
FORMULA = "out ~ np.log(age) + I(age**2) + group"


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame(COLUMNS, index=RNG.permutation(60)),
        pd.DataFrame(COLUMNS).convert_dtypes(),
        pl.DataFrame(COLUMNS),
        pl.DataFrame(COLUMNS).cast({"group": pl.Enum(["a", "b", "absent", "c"])}),
        COLUMNS,
    ],
)
def test_a_formula_fit_matches_statsmodels(frame):
    result = models.fit_formula(models.linear(), FORMULA, frame, cov="sandwich")
    peer = smf.ols(FORMULA, pd.DataFrame(COLUMNS).astype({"age": float})).fit(cov_type="HC0")
    order = [0, 3, 4, 1, 2]
    np.testing.assert_allclose(result.params["beta"], peer.params.iloc[order], rtol=1e-7)
    np.testing.assert_allclose(result.se["beta"], peer.bse.iloc[order], rtol=1e-7)
    assert "beta[group[T.b]]" in str(result.summary())


@pytest.mark.parametrize(
    ("model", "formula", "part"),
    [
        (models.linear(), f"{FORMULA} | age", "instruments"),
        (models.linear(y="out"), FORMULA.replace("out", "age", 1), "response"),
        (models.normal("y"), FORMULA, "right side"),
    ],
)
def test_no_part_of_a_formula_is_ignored(model, formula, part):
    with pytest.raises(ValueError, match=f"does not read .* formula's {part}"):
        models.fit_formula(model, formula, COLUMNS, cov="sandwich")


def test_an_ordinal_design_has_no_intercept_and_keeps_declared_categories():
    frame = pd.DataFrame(COLUMNS).astype({"group": pd.CategoricalDtype(["c", "a", "b"])})
    data = models.design("I(out > 0) ~ group + twice(age)", frame, intercept=False, context={"twice": lambda v: 2 * v})
    assert [part.name for part in data.columns["x"].parts] == ["group[T.a]", "group[T.b]", "twice(age)"]
    np.testing.assert_array_equal(data.columns["y"].read(), COLUMNS["out"] > 0)


def test_transforms_find_their_columns():
    data = models.design("out ~ center(age) + bs(age, df=3) - 1", COLUMNS | {"df": [None] * 60})
    np.testing.assert_allclose(data.columns["x"].read()[:, 0], COLUMNS["age"] - COLUMNS["age"].mean())


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame, dict])
@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ v", "'v' has .* in row 1"),
        ("y ~ poly(v, 2)", "'v' has .* in row 1"),
        ("y ~ g", "'g' has missing .* in row 2"),
        ("y ~ np.sqrt(y - 2)", "null values"),
        ("y ~ agee", "Did you mean 'age'"),
        ("h ~ age", "one numeric column"),
        ("y ~ C(h, levels=['a'])", "levels"),
        ("~ age", "needs a response"),
        ("y ~ age +", "cannot be used"),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_no_row_is_dropped(kind, formula, message):
    frame = kind({"y": [1, 2, 3], "age": [1, 2, 4], "v": [1, None, 3], "g": ["a", "b", None], "h": ["a", "b", "a"]})
    with pytest.raises(ValueError, match=message):
        models.design(formula, frame)


def test_numpyro_bernoulli_is_right_at_logit_zero():
    from numpyro import distributions

    model = ap.Model(lambda logit, y: distributions.Bernoulli(logits=logit).log_prob(y))
    y = np.array([1, 0, 1, 1])
    np.testing.assert_allclose(ap.scores(model, 0.0, y)[:, 0], y - 0.5)
    np.testing.assert_allclose(ap.observed_information(model, 0.0, y), 0.25)
    result = ap.fit(model, y, 0.0)
    np.testing.assert_allclose([result.params, result.se], [special.logit(0.75), (4 * 0.75 * 0.25) ** -0.5])


def _log_densities():
    from numpyro import distributions as laws

    return {
        "bernoulli": (lambda p: laws.Bernoulli(probs=p).log_prob(1), stats.bernoulli.logpmf(1, 0.3), 1.4),
        "binomial": (lambda p: laws.Binomial(2, probs=p).log_prob(0), stats.binom.logpmf(0, 2, 0.3), -0.2),
        "inflated": (lambda p: laws.ZeroInflatedPoisson(p, 2.0).log_prob(1), np.log(0.7 * 2) - 2, -0.1),
        "normal": (lambda s: jax.scipy.stats.norm.logpdf(1.0, 0.0, s), stats.norm.logpdf(1, 0, 0.3), -0.3),
        "t": (lambda s: jax.scipy.stats.t.logpdf(-1.0, 5.0, 0.0, s), stats.t.logpdf(-1, 5, 0, 0.3), -0.3),
    }


@pytest.mark.parametrize("name", ["bernoulli", "binomial", "inflated", "normal", "t"])
def test_a_density_has_no_value_at_an_impossible_parameter(name):
    logpdf, expected, impossible = _log_densities()[name]
    function = of_parameters(lambda theta: logpdf(theta[0] + theta[1]), ravel(np.zeros(2))[1], "density")
    np.testing.assert_allclose([function(np.array([p, 0.0])) for p in (0.3, impossible)], [expected, np.nan])


def test_distreqx_distributions():
    from distreqx import distributions

    y = COLUMNS["out"]
    logpdf = lambda theta, y: distributions.Normal(theta["mu"], theta["sigma"]).log_prob(y)
    result = ap.fit(ap.Model(logpdf, constraints={"sigma": ap.positive}), y, {"mu": 0, "sigma": 1})
    np.testing.assert_allclose(result.flat, stats.norm.fit(y))
    assert result.path.startswith("row-wise")
