"""The usual mistakes each get a sentence that names the cause."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import asympt as ap

Y = np.array([0.5, 1.5, 2.0, 4.0])
LONG = np.arange(9.0)
DATA = {"y": Y, "x": np.column_stack([np.ones(4), Y**2])}


def normal(t, y):
    return jax.scipy.stats.norm.logpdf(y, t["mu"], t["sigma"])


START = {"mu": 0, "sigma": 1}


@pytest.mark.parametrize(
    ("logpdf", "data", "init", "match"),
    [
        (lambda t, y: -np.exp(y - t), Y, 0, "Use jax.numpy"),
        (lambda t, y: np.zeros(1).__setitem__(0, y - t), Y, 0, "Use jax.numpy"),
        (lambda t, y: -math.exp(y - t), Y, 0, "`math` functions"),
        (lambda t, y: t - y if y > t else y - t, Y, 0, "jnp.where"),
        (lambda t, y: -((y - t) ** 2), Y, [0, 0], r"one number, but it returns shape \(2,\)"),
        (lambda t, y: -jnp.sum((Y - t) ** 2), Y, 0, "does not use its second argument"),
        (lambda t, r: -((r["y"] - r["x"] @ t) ** 2), DATA, np.zeros(3), r"shapes \(2,\) and \(3,\).*theta \(3,"),
        (lambda t, r: -((r["x"] * t).sum() ** 2), DATA, np.zeros(3), r"combines arrays of shapes \(2,\) and \(3,\)"),
        (lambda t, y: -((y - t[0]) ** 2) - t[2] ** 2, Y, np.zeros(2), "element 2 of an array of shape"),
        (normal, Y, {"mu": 0, "sigam": 1}, "'sigma'. Did you mean 'sigam'"),
        (normal, [1, np.nan, 2, np.inf], START, "rows 1 and 3"),
        (lambda r, t: -((r["y"] - t["mu"]) ** 2), DATA, START, "first argument is the parameters"),
        (lambda t, r: -((r["y"] - t * (r["g"] == "a")) ** 2), {"y": Y, "g": list("abab")}, 0, "'g', which holds text"),
        (lambda t, r: -jnp.sum((r[1] - t * LONG) ** 2), (LONG, LONG**2), 0, "all of column"),
        (lambda t, r: -((r["y"] - r["x"][:, 0] * t) ** 2), DATA, 0, "ONE row"),
        (normal, [], START, "no rows"),
        (normal, Y, {"mu": "a", "sigma": 1}, "real numbers"),
        (normal, Y, {"mu": np.nan, "sigma": 1}, "mu is nan"),
        (lambda t, y: -((y.astype("float32") - t) ** 2), Y, 0, "float32"),
        (lambda t, y: jnp.log(y - 1) - (y - t) ** 2, Y, 0, "not finite in row 0.*will not help"),
    ],
)
def test_mistake_in_the_model_or_data(logpdf, data, init, match):
    with pytest.raises((TypeError, ValueError), match=match):
        ap.fit(ap.Model(logpdf), data, init)


@pytest.mark.parametrize(
    ("constraints", "init", "options", "match"),
    [
        ({"sigma": ap.positive}, {"mu": 0, "sigma": -1}, {}, r"sigma is -1, which is outside its domain \[0, inf\]"),
        ({"sgima": ap.positive}, START, {}, "Did you mean 'sigma'"),
        ({"sigma": "positive"}, START, {}, "must be a domain"),
        ({"sigma": ap.simplex}, START, {}, "sigma needs a vector"),
        (None, START, {"fixed": {"nu": 1}}, "no parameter 'nu'"),
        (None, START, {"cov": "sandwhich"}, "Did you mean 'sandwich'"),
        (None, START, {"cov": ap.Cluster([1, 2])}, "4 rows"),
        (None, START, {"weights": ap.Frequency([1, -1, 1, 1])}, "negative in row 1"),
    ],
)
def test_mistake_in_the_options(constraints, init, options, match):
    with pytest.raises((TypeError, ValueError), match=match):
        ap.fit(ap.Model(normal, constraints=constraints), Y, init, **options)


def test_float64_off_is_refused():
    with jax.enable_x64(False), pytest.raises(RuntimeError, match="float64"):
        ap.fit(ap.Model(normal), Y, START)


def test_names_stay_text_in_html_and_latex():
    summary = ap.Estimate({"<b>&_$": 1.0}, se={"<b>&_$": 0.5}).summary()
    assert "&lt;b&gt;&amp;" in summary.to_html() and "<b>" not in summary.to_html()
    assert r"\textless{}b\textgreater{}\&\_\$" in summary.to_latex()


def test_mistakes_with_an_estimate():
    estimate = ap.Estimate(1.0, se=0.5)
    with pytest.raises(TypeError, match=r"Use jax\.numpy"):
        estimate.transform(np.exp)
    with pytest.raises(ValueError, match=r"`level`.*'bca'"):
        estimate.confint("bca")


CODED = {"y": Y, "g": np.array([0, 1, 2, 2])}


@pytest.mark.parametrize(
    ("problem", "where"),
    [
        (ap.Criterion(lambda t, r: -((r["y"] - t[r["g"]]) ** 2)), ", in rows 2 and 3"),
        (ap.Criterion(jax.jit(lambda t, r: -((r["y"] - t[0] - t[2] * r["g"]) ** 2))), ", in rows 1, 2 and 3"),
        (ap.Joint(lambda t, d, weights: -weights * (d["y"] - t[d["g"]]) ** 2), ""),
    ],
)
def test_index_past_the_end_is_refused(problem, where):
    with pytest.raises(ValueError, match=f"past the end of an array of 2 numbers{where}\\."):
        ap.fit(problem, CODED, np.zeros(2))


@pytest.mark.filterwarnings("ignore:Some parameters have no variance")
def test_index_past_the_end_may_go_unused():
    guarded = ap.Criterion(lambda t, r: -((r["y"] - jnp.where(r["g"] < 2, t[r["g"]], 0.0)) ** 2))
    np.testing.assert_allclose(ap.fit(guarded, CODED, np.zeros(2)).params, Y[:2])


@pytest.mark.parametrize(
    ("g", "match"), [(lambda t: t["mu"][2], "element 2 of an array"), (lambda t: t["nu"], "no parameter 'nu'")]
)
def test_mistake_in_a_transform(g, match):
    with pytest.raises(ValueError, match=match):
        ap.Estimate({"mu": Y[:2]}, cov=np.eye(2)).transform(g)


def test_an_index_past_the_end_fails_its_replicate():
    problem = ap.LeastSquares(lambda means, row: row["y"] - means[row["group"]])
    generate = lambda key: {"y": Y, "group": jnp.array([0, 0, 1, 1]).at[3].add(jax.random.bernoulli(key))}
    study = ap.simulate(generate, {"means": lambda data: ap.fit(problem, data, np.zeros(2))}, reps=8)
    within = [study.data(r)["group"].max() < 2 for r in range(8)]
    assert 0 < sum(within) < 8 and list(study.ok["means"]) == within


def test_a_transform_may_pick_only_elements_that_exist():
    estimate = ap.Estimate(Y, cov=np.eye(4))
    assert estimate.transform(lambda t: t[np.array([1, -1])]).params.tolist() == [1.5, 4.0]
    with pytest.raises(ValueError, match="past the end of an array of 4"):
        estimate.transform(lambda t: t[np.array([1, 4])])


@pytest.mark.parametrize(
    ("logpdf", "y", "match"),
    [
        (
            lambda p, y: jnp.take(jnp.log(jnp.array([p, 1 - p])), y),
            [1, 2],
            "codes count from 1.*Another start will not",
        ),
        (lambda p, y: jax.scipy.stats.bernoulli.logpmf(y, p), [1, 2], "outside the support.*Another start will not"),
        (lambda p, y: jnp.log(1 - jnp.exp(-jnp.expm1(p * y))), [1, 1e10], "overflow of expm1.*stands for no limit"),
    ],
)
def test_a_fault_of_the_data_is_not_blamed_on_the_start(logpdf, y, match):
    with pytest.raises(ValueError, match=f"in row 1.*{match}"):
        ap.fit(ap.Model(logpdf), y, 0.5)
