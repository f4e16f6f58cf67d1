"""Tests as estimators in a study."""

import jax
import jax.numpy as jnp
import numpy as np

import asympt as ap

N, REPS = 400, 1500
X = np.column_stack([np.ones(N), np.random.default_rng(0).uniform(-1, 1, size=(N, 2))])
LINEAR = ap.Model(lambda beta, row: -0.5 * (row["y"] - row["x"] @ beta) ** 2 * jnp.exp(-beta[0]) - beta[0] / 2)
NULL = {"theta[1]": 0.0, "theta[2]": 0.0}


def generate(key, wrong):
    """The model says that the variance is exp(β₀). Where it is `wrong`, the variance also grows with |x₁|."""
    scale = jnp.where(wrong > 0, np.sqrt(3) * np.abs(X[:, 1]), 1.0)
    return {"x": X, "y": scale * jax.random.normal(key, (N,))}


def all_tests(data):
    classical = ap.fit(LINEAR, data, np.zeros(3))
    fits = {"classical": classical, "robust": classical.with_cov("sandwich")}
    results = {
        f"{kind} {t.__name__}": t(fit, NULL)
        for kind, fit in fits.items()
        for t in (ap.wald_test, ap.score_test, ap.lr_test)
    }
    return {name: result.pvalue < 0.05 for name, result in results.items()} | {
        "ok": jnp.all(jnp.stack([r.ok for r in results.values()]))
    }


def test_each_test_holds_its_level_and_only_the_robust_ones_under_a_wrong_model():
    study = ap.simulate(generate, {"rejected": all_tests}, grid={"wrong": [0.0, 1.0]}, reps=REPS)
    slack = 3.5 * np.sqrt(0.05 * 0.95 / REPS)
    for row in study.summary().itertuples():
        assert row.failed == 0
        if row.parameter == "ok":
            assert row.mean == 1
        elif row.wrong and row.parameter.startswith("classical"):
            assert row.mean > 0.05 + 2 * slack, row
        else:
            assert abs(row.mean - 0.05) < slack, row


def test_hausman_vuong_and_the_location_tests_hold_their_levels():
    def draw(key):
        z, w, v, e = jax.random.normal(key, (4, N))
        return {"z": z, "w": w, "x": z + v, "y": 1 + e, "sum": z + w + e}

    residual = lambda b, row: row["y"] - b[0] - b[1] * row["x"]
    by = lambda column: ap.Equations(lambda b, row: jnp.array([1.0, row[column]]) * residual(b, row))
    on = lambda column: ap.Model(lambda b, row: -0.5 * (row["sum"] - b * row[column]) ** 2)
    tests = {
        "hausman": lambda d: ap.hausman_test(*(ap.fit(by(column), d, np.zeros(2)) for column in "xz")),
        "vuong": lambda d: ap.vuong_test(*(ap.fit(on(column), d, 0.0) for column in "zw")),
        "t": lambda d: ap.t_test(d["y"], 1.0),
    }
    summary = ap.simulate(draw, tests, reps=REPS).summary()
    assert len(summary) == 3 and not summary["failed"].any()
    assert np.all(np.abs(summary["rejection"] - 0.05) < 3.5 * np.sqrt(0.05 * 0.95 / REPS)), summary["rejection"]
