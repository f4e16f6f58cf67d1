"""Loops, branches and small matrices are differentiated as scalars, with the results of JAX's own derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import linalg, stats
from numpy.testing import assert_allclose
from statsmodels.tsa.statespace.structural import UnobservedComponents

import asympt as ap
from asympt._compiling.staging import staged
from asympt._fitting.inputs import read_inputs

RNG = np.random.default_rng(0)
SERIES = {"y": RNG.normal(size=30), "x": RNG.normal(size=(30, 2)), "kind": RNG.integers(0, 2, 30)}
PANEL = {"y": RNG.normal(size=(5, 7)), "x": RNG.normal(size=(5, 2)), "kind": np.array([0, 1, 2, 1, 0])}
THETA, DRAWS = np.array([0.3, 0.5, -0.2]), RNG.normal(size=20)


def shifted_garch(t, d):
    e = d["y"] - t[2]
    h = lax.scan(lambda h, e: (1 + t[0] * e**2 + t[1] * h,) * 2, jnp.mean(e**2), e[:-1])[1]
    return stats.norm.logpdf(e, 0, jnp.sqrt(jnp.concatenate([jnp.var(e)[None], h])))[2:]


def egarch(t, d):
    def step(log, y):
        z = y * jnp.exp(-log / 2)
        return t[0] * (abs(z) - 0.8) + t[1] * log + t[2] * z, -(log + z * z) / 2

    return lax.scan(step, t[0], d["y"])[1]


def bivariate_filter(t, d):
    move = jnp.array([[t[0], t[2]], [0.1, t[1]]])

    def step(state, y):
        mean, spread = state
        total = spread + jnp.array([[0.1, 0.3], [0.3, 3.0]]) * jnp.exp(t[2])
        gain, error = spread @ jnp.linalg.inv(total), y - mean
        term = -(jnp.linalg.slogdet(total)[1] + error @ jnp.linalg.solve(total, error)) / 2
        return (move @ (mean + gain @ error), move @ (spread - gain @ spread) @ move.T + jnp.eye(2)), term

    return lax.scan(step, (jnp.zeros(2), jnp.eye(2)), d["x"])[1]


def forwards_and_back(t, d):
    last, level = lax.scan(lambda m, y: (t[0] * m + jnp.tanh(t[1] * y),) * 2, 0.0, d["y"])
    smooth = lax.scan(lambda m, x: (t[2] * m + x, m), last, level, reverse=True)[1]
    return -((level - jnp.mean(level) + smooth * jnp.cumsum(level[::-1]) - d["x"] @ t[:2]) ** 2)


def indexed_by_step(t, d):
    e = d["y"] - t[2]

    def step(lags, i):
        mean = lax.cond(d["kind"][i] == 1, lambda: t[:2] @ lags, lambda: jax.nn.softplus(t[d["kind"][i - 1]] * lags[0]))
        return jnp.array([e[i] - mean, lags[0]]), -((e[i] - mean) ** 2)

    return lax.scan(step, jnp.zeros(2), jnp.arange(30))[1]


def loop_in_a_step(t, d):
    inner = lambda x, y: lax.fori_loop(0, 5, lambda i, x: x + t[0] * (y - x) / (i + 1), x)
    return lax.scan(lambda x, y: (inner(x, y), -jnp.exp(t[1]) * (y - x) ** 2), 0.0, d["y"])[1]


def windows_and_fixed_points(t, d):
    average = lax.reduce_window(d["y"], 0.0, lax.add, (3,), (1,), "SAME") + lax.cummax(d["x"], 1)[:, 1]
    settle = lambda x: lax.fori_loop(0, 9, lambda _, x: t[0] * jnp.cos(x), x)
    return lax.scan(lambda m, y: (settle(settle(t[1])) * m + y, -((y - t[2] * m) ** 2)), 0.0, average)[1]


def panel(t, row):
    step = lambda state, y: ((t[2] * state[0] + y, state[1] - (y - state[0] - row["x"] @ t[:2]) ** 2), None)
    return lax.scan(step, (0.0, 0.0), row["y"])[0][1]


def branches(t, row):
    # The branch that is not taken is NaN.
    cases = [lambda: jnp.log(t[0] - row["kind"]), lambda: t[1] ** 2 * row["x"][0], lambda: jnp.sin(row["x"] @ t[1:])]
    return lax.switch(row["kind"], cases)


def factorised(t, row):
    matrix = jnp.outer(t, t) + jnp.diag(jnp.exp(t * row["x"][0]))
    root = jnp.linalg.cholesky(matrix)
    right = lax.linalg.triangular_solve(root, row["y"][None, :3], lower=True, left_side=False)
    return right.sum() - row["y"][:3] @ linalg.cho_solve((root, True), row["y"][1:4]) + jnp.log(root.diagonal()).sum()


def pivoted(t, row):
    matrix = jnp.roll(jnp.eye(3), 1, 0) * t[0] + jnp.outer(row["y"][:3], row["y"][4:]) * t[1] + t[2] * np.tri(3)
    factors, _, order = lax.linalg.lu(matrix)
    return jnp.sum(factors * order[:, None]) + jnp.linalg.solve(matrix, row["y"][1:4])[2]


def simulated(t, row):
    return jax.nn.logsumexp(jax.nn.log_sigmoid(jnp.outer(t[0] + t[1] * DRAWS, row["x"]) + t[2]).sum(1))


JOINT = [shifted_garch, egarch, bivariate_filter, forwards_and_back, indexed_by_step, loop_in_a_step]
JOINT += [windows_and_fixed_points]


@pytest.mark.parametrize("function", [*JOINT, panel, branches, factorised, pivoted, simulated])
def test_sums_are_those_of_plain_jax(function):
    problem, data = (ap.Joint(function), SERIES) if function in JOINT else (ap.Model(function), PANEL)
    objective = read_inputs(problem, data, THETA, None, None).task.objective
    assert objective.program.path.startswith("structured")
    sums, meat = staged(lambda o, t: (o.passes()(t), o.passes().meat(t)))(objective, THETA)

    def plain(t, data):
        terms = lambda t: function(t, data) if function in JOINT else jax.vmap(function, (None, 0))(t, data)
        scores = jax.jacfwd(terms)
        return terms(t).sum(), scores(t).sum(0), -jax.jacfwd(scores)(t).sum(0), scores(t).T @ scores(t)

    for ours, theirs in zip([sums.value, sums.score, sums.bread, meat], staged(plain)(THETA, data), strict=True):
        assert_allclose(ours, theirs, rtol=1e-10, atol=1e-12)


def test_a_study_of_a_local_level_filter_agrees_with_statsmodels():
    def terms(variances, y):
        def step(state, y):
            total, error = state[1] + variances[0], y - state[0]
            following = state[0] + state[1] / total * error, state[1] * variances[0] / total + variances[1]
            return following, stats.norm.logpdf(error, 0, jnp.sqrt(total))

        return lax.scan(step, (0.0, 1.0), y)[1]

    def draw(key):
        shocks, noise = jax.random.normal(key, (2, 200))
        return jnp.cumsum(shocks) + noise

    estimate = lambda y: ap.fit(ap.Joint(terms, constraints=ap.positive), y, np.ones(2))
    study = ap.simulate(draw, {"fit": estimate}, reps=3)
    peer = UnobservedComponents(np.asarray(study.data(2)), "local level", loglikelihood_burn=0)
    peer.ssm.initialize_known(np.zeros(1), np.eye(1))
    found = peer.fit(study.estimates["fit"][2] * 1.1, disp=False, pgtol=1e-10, cov_type="approx")
    assert_allclose([study.estimates["fit"][2], study.se["fit"][2]], [found.params, found.bse], rtol=1e-4)


def test_a_long_python_loop_is_refused_with_its_remedy_unless_it_is_a_sum():
    def grown(t, y):
        x = 1.0
        for _ in range(200):
            x = x + t[0] * x * (1 - x / t[1]) / 200
        return -(((y - x) / t[2]) ** 2)

    with pytest.raises(ValueError, match=r"Python loop.*lax\.scan"):
        ap.fit(ap.Criterion(grown), SERIES["y"], THETA)
    summed = ap.LeastSquares(lambda t, y: y - sum(t[k % 3] * y**2 for k in range(700)))
    assert read_inputs(summed, SERIES["y"], THETA, None, None).task.objective.program.path.startswith("linear")


def test_a_row_with_many_draws_is_not_written_out():
    def panel_logit(t, row):
        index = t[0] + t[1] * row["y"][:, None] + t[2] * np.linspace(-2, 2, 50)
        return jnp.log(jax.nn.sigmoid(index).prod(0).mean())

    assert read_inputs(ap.Model(panel_logit), PANEL, THETA, None, None).task.objective.program.path.startswith("struct")
