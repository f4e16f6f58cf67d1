"""How a model is spelt, how many parameters it has and what they are called change its speed, and nothing else."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.stats
from jax import lax
from jax.scipy import stats
from numpy.testing import assert_allclose

import asympt as ap
from asympt._fitting.inputs import read_inputs

TAU, N = 0.8, 501


def draw(key):
    x, noise = jax.random.normal(key, (2, N))
    return {"x": jnp.stack([jnp.ones(N), x], 1), "y": 1 + 2 * x + noise}


DATA = jax.tree.map(np.asarray, draw(jax.random.key(0)))
CHECK_LOSSES = {
    "indicator": lambda e: e * (TAU - (e < 0)),
    "product": lambda e: abs(e) * jnp.where(e < 0, 1 - TAU, TAU),
    "two absolute values": lambda e: abs(TAU - (e < 0)) * abs(e),
    "quotient": lambda e: abs(e) / jnp.where(e > 0, 1 / TAU, 1 / (1 - TAU)),
    "root": lambda e: (jnp.sqrt(e**2) + (2 * TAU - 1) * e) / 2,
    "norm": lambda e: (jnp.linalg.norm(e[None]) + (2 * TAU - 1) * e) / 2,
    "cond": lambda e: lax.cond(e > 0, lambda: TAU * e, lambda: (TAU - 1) * e),
    "sort": lambda e: jnp.sort(jnp.array([TAU * e, (TAU - 1) * e]))[1],
    "largest": lambda e: jnp.max(np.array([TAU, TAU - 1]) * e),
    "relu": lambda e: jax.nn.relu(e) + (TAU - 1) * e,
    "integers": lambda e: e * (jnp.where(e > 0, 1, -1) + 2 * TAU - 1) / 2,
    "interp": lambda e: jnp.interp(e, np.array([-99.0, 0, 99]), 99 * np.array([1 - TAU, 0, TAU])),
    "floor": lambda e: e * (TAU + jnp.clip(jnp.floor(e), -1, 0)),
    "digitize": lambda e: e * (TAU - 1 + jnp.digitize(e, np.zeros(1))),
    "scan": lambda e: lax.scan(lambda total, k: (total + k * abs(e), None), (TAU - 0.5) * e, np.array([0.2, 0.3]))[0],
}


def regression(loss):
    return ap.Criterion(lambda b, row: -loss(row["y"] - row["x"] @ b))


def program_of(problem, init=(1.0, 1.0)):
    return read_inputs(problem, DATA, np.array(init), None, None).task.objective.program


@pytest.fixture(scope="module")
def plain():
    fit = ap.fit(regression(CHECK_LOSSES["indicator"]), DATA, np.zeros(2))
    dual = scipy.optimize.linprog(-DATA["y"], A_eq=DATA["x"].T, b_eq=(1 - TAU) * DATA["x"].sum(0), bounds=(0, 1))
    assert_allclose(fit.params, -dual.eqlin.marginals, rtol=1e-8)
    # The kernel covers some 70 rows.
    assert_allclose(fit.se, np.sqrt(TAU * (1 - TAU) / N) / stats.norm.pdf(stats.norm.ppf(TAU)), rtol=3 / np.sqrt(70))
    return fit


@pytest.mark.parametrize("spelling", CHECK_LOSSES)
def test_every_spelling_is_rounded_into_the_same_function(spelling):
    """The solver and the kernel see only this function, and comparing it needs no compilation."""

    def rounded(program):
        # The other knots of `interp` are left sharp.
        widths = 0.2 * (np.arange(len(program.switches.pools)) == 1 if spelling == "interp" else 1.0)
        widths = np.broadcast_to(widths, program.switches.pools.shape)
        row = lambda y: program.smoothed.trace(np.zeros(2), [widths], [np.ones(2), y])
        return jax.vmap(row)(np.array([-0.4, -0.05, 0.01, 0.3]))

    program = program_of(regression(CHECK_LOSSES[spelling]))
    assert program.lacks_curvature and not program.switches.opaque
    e = np.array([-0.4, -0.05, 0.01, 0.3])
    excess = np.hypot(e, 0.2) - 0.2
    assert_allclose(rounded(program), -(excess - 0.2 * np.log1p(excess / 0.4) + (2 * TAU - 1) * e) / 2, atol=1e-9)


def series(b, data):
    step = lambda _, row: (None, -CHECK_LOSSES["cond"](row[1] - row[0] @ b))
    return lax.scan(step, None, (data["x"], data["y"]))[1]


def test_a_loop_over_the_sample(plain):
    fit = ap.fit(ap.Joint(series), DATA, np.zeros(2), cov="sandwich")
    assert_allclose([fit.params, fit.se], [plain.params, plain.se], rtol=1e-7)


def test_equations_with_other_names_under_jit_and_in_a_study(plain):
    def psi(t, row):
        e = row["y"] - t["z1"] - t["a2"] * row["x"][1]
        return row["x"] * (TAU - 0.5 + 0.5 * e / jnp.sqrt(e * e))

    estimate = lambda data: ap.fit(ap.Equations(psi), data, {"z1": 0.0, "a2": 0.0})
    fit = jax.jit(estimate)(DATA)
    assert_allclose([fit.flat[::-1], fit.flat_se[::-1]], [plain.params, plain.se], rtol=1e-7)
    study = ap.simulate(
        draw, {"fit": lambda data: ap.fit(regression(CHECK_LOSSES["product"]), data, np.zeros(2))}, reps=4
    )
    one = ap.fit(regression(CHECK_LOSSES["indicator"]), jax.tree.map(np.asarray, study.data(3)), np.zeros(2))
    assert_allclose([study.estimates["fit"][3], study.se["fit"][3]], [one.params, one.se], rtol=1e-7)


def test_many_quantiles_at_once_are_those_fitted_alone(plain):
    levels = np.linspace(0.1, 0.9, 17)

    def losses(b, row):
        e = row["y"] - b @ row["x"]
        return -jnp.sum(e * (levels - (e < 0)))

    fit = ap.fit(ap.Criterion(losses), DATA, np.zeros((17, 2)))
    assert fit.path.startswith("general")
    assert_allclose([fit.params[14], fit.se[14]], [plain.params, plain.se], rtol=1e-6)


def test_a_kink_behind_a_condition_on_the_data():
    def criterion(t, row):
        return jnp.where(row["kind"] == 77, -abs(row["y"] - t[0]), -((row["y"] - t[1]) ** 2))

    y = np.random.default_rng(0).normal(size=4002)
    fit = ap.fit(ap.Criterion(criterion), {"y": y, "kind": np.arange(4002) % 2 * 77}, np.ones(2))
    assert_allclose(fit.params, [np.median(y[1::2]), y[::2].mean()], atol=1e-9)
    assert_allclose(fit.se, np.sqrt(np.array([np.pi / 2, 1]) / 2001), rtol=3 / np.sqrt(190))


def test_a_broken_line_whose_break_lies_on_a_row_and_one_whose_break_does_not():
    line = ap.LeastSquares(lambda t, r: r["y"] - t[0] - t[1] * r["x"] - t[2] * (r["x"] - t[3]) * (r["x"] > t[3]))
    on_a_row, ratios = [], []
    for rng in map(np.random.default_rng, range(10, 22)):
        x = rng.uniform(0, 4, 700)
        fit = ap.fit(line, {"x": x, "y": 3 * np.maximum(x - 1.5, 0) - x + rng.normal(size=700)}, [0.0, 0, 1, 2])
        slopes = np.c_[np.ones(700), x, np.maximum(x - 1.5, 0), -3 * (x > 1.5)]
        ratios.append(np.log(fit.se[3] ** 2 / np.linalg.inv(slopes.T @ slopes)[3, 3]) / 2)
        on_a_row.append(np.abs(x - fit.params[3]).min() < 1e-8)
    assert any(on_a_row) and not all(on_a_row)
    # Each error is itself an estimate. Their mean is judged by its own standard error.
    assert abs(np.mean(ratios)) < 3 * scipy.stats.sem(ratios) < 0.2


@pytest.mark.parametrize(("digits", "status"), [(0, ap.Status.TIES), (2, ap.Status.OK)])
@pytest.mark.filterwarnings("ignore::asympt.FitWarning")
def test_ties_withhold_the_errors_where_they_matter(digits, status):
    data = {"x": DATA["x"] * [1, 0] + np.c_[np.zeros(N), np.arange(N) % 2], "y": DATA["y"].round(digits)}
    fit = ap.fit(regression(CHECK_LOSSES["indicator"]), data, np.zeros(2))
    assert fit.status == status and fit.ok and np.isnan(fit.se).all() == (status == ap.Status.TIES)


def mean_log_ratio_is_zero(errors, truth):
    """Each error is itself an estimate. Their mean is judged by its own standard error, and none may be wild."""
    logs = np.log(np.array(errors) / truth)
    return np.all(np.abs(logs.mean(0)) < 3.5 * scipy.stats.sem(logs)) and np.abs(logs).max() < np.log(2)


def test_a_group_that_is_far_noisier_than_the_rest():
    x = np.c_[np.ones(N), np.arange(N) < 151]
    samples = [rng.normal(size=N) * (1 + 199 * x[:, 1]) for rng in map(np.random.default_rng, range(20))]
    fits = [ap.fit(regression(CHECK_LOSSES["indicator"]), {"x": x, "y": y}, np.zeros(2)) for y in samples]
    each = np.sqrt(TAU * (1 - TAU)) / stats.norm.pdf(stats.norm.ppf(TAU))
    assert mean_log_ratio_is_zero([fit.se for fit in fits], each * np.sqrt([1 / 350, 1 / 350 + 200**2 / 151]))


def test_a_kink_inside_another():
    line = ap.Criterion(lambda b, row: -abs(row["y"] - b[0] - b[1] * jnp.maximum(row["x"] - b[2], 0)))
    x = np.linspace(0, 10, 700)
    samples = [np.maximum(x - 5, 0) + rng.normal(size=700) for rng in map(np.random.default_rng, range(10))]
    slopes = np.c_[np.ones(700), np.maximum(x - 5, 0), x > 5]
    truth = np.sqrt(np.pi / 2 * np.diag(np.linalg.inv(slopes.T @ slopes)))
    assert mean_log_ratio_is_zero([ap.fit(line, {"x": x, "y": y}, [0.1, 0.9, 4.5]).se for y in samples], truth)


def test_a_kink_that_is_rounded_too_finely_to_matter():
    median = ap.Criterion(lambda m, y: -jnp.sqrt((y - m) ** 2 + 1e-12))
    samples = [rng.normal(size=N) for rng in map(np.random.default_rng, range(10))]
    assert mean_log_ratio_is_zero([ap.fit(median, y, np.median(y)).se for y in samples], np.sqrt(np.pi / 2 / N))


@pytest.mark.filterwarnings("ignore::asympt.FitWarning")
def test_a_quantile_at_a_heap_of_zeros_is_valid_without_errors():
    data = {"x": np.c_[np.ones(N), np.arange(N) % 2], "y": np.random.default_rng(0).poisson(0.1, N)}
    fit = ap.fit(regression(CHECK_LOSSES["indicator"]), data, np.ones(2))
    assert fit.status == ap.Status.TIES
    assert_allclose(fit.params, 0, atol=1e-9)


def test_a_kink_before_a_loop_of_unknown_length():
    def root(a):
        # The test is carried in the state. `vmap` evaluates it twice, and two roundings that disagree would never end.
        advance = lambda state: ((state[0] + a / state[0]) / 2, jnp.abs(state[0] ** 2 - a) > 1e-9 * a)
        return jax.lax.while_loop(lambda state: state[1], advance, (a, True))[0]

    y = DATA["y"][:301]
    looped, plain = (
        ap.fit(ap.Criterion(lambda t, y, root=root: -root(1 + jnp.abs(y - t))), y, np.median(y))
        for root in (root, jnp.sqrt)
    )
    assert abs(looped.params - plain.params) < 0.3 * plain.se
    assert_allclose(looped.se, plain.se, rtol=0.3)


def test_operations_without_a_rule_are_measured_by_differences():
    """Jaeckel's rank regression sorts all of the residuals. Its variance is π/3 times that of least squares."""
    scores = np.sqrt(12) * (np.arange(1, N + 1) / (N + 1) - 0.5)
    dispersion = lambda b, xp: xp.sort(DATA["y"] - b * DATA["x"][:, 1]) @ scores
    fit = ap.fit(ap.Joint(lambda b, d: -jnp.sort(d["y"] - b * d["x"][:, 1]) * scores), DATA, 0.0)
    best = scipy.optimize.minimize_scalar(dispersion, args=(np,), bounds=(1, 3), options={"xatol": 1e-9}).x
    assert abs(fit.params - best) < 0.05 * fit.se
    # The observed information is τ⁻¹·Σx², with τ = √(π/3).
    assert_allclose(fit.se, (np.pi / 3) ** 0.25 / np.sqrt(N), rtol=0.12)


SMOOTH = [
    jax.nn.softplus,
    jax.nn.log_sigmoid,
    stats.norm.cdf,
    stats.norm.logcdf,
    stats.logistic.logpdf,
    ap.special.softplus,
    lambda e: jnp.hypot(e, 1.0) + jnp.sqrt(1 + e * e),
    lambda e: (
        jax.nn.logsumexp(e * np.arange(3)) + (jax.nn.softmax(e * np.arange(3)) @ jax.nn.log_softmax(e * np.arange(3)))
    ),
    lambda e: stats.t.logpdf(1.0, jnp.exp(e), e, jnp.exp(e)) + stats.gamma.logpdf(2.0, jnp.exp(e), 0, jnp.exp(e)),
    lambda e: stats.nbinom.logpmf(2.0, jnp.exp(e), jax.nn.sigmoid(e)) + stats.beta.logpdf(0.2, jnp.exp(e), 2.0),
    lambda e: jnp.linalg.solve(jnp.eye(3) + e, jnp.ones(3))[0] + jnp.linalg.slogdet(jnp.eye(3) + e)[1],
    lambda e: jax.scipy.linalg.expm(jnp.eye(2) * e)[0, 0],
    lambda e: ap.integrate(lambda b: -((e - b) ** 2)),
]


@pytest.mark.parametrize("function", SMOOTH)
def test_library_functions_are_proved_smooth(function):
    """They are recognised by the place of their source, which a new version of JAX may move."""
    assert program_of(regression(function)).switches is None


def test_the_root_of_a_variance_is_proved_smooth_by_its_constraints():
    def terms(t, data):
        step = lambda h, y: (t[0] + t[1] * y * y + 0.5 * h, stats.norm.logpdf(y, 0, jnp.sqrt(h)))
        return lax.scan(step, 1.0, data["y"])[1]

    assert program_of(ap.Joint(terms, constraints=ap.positive)).switches is None
