"""Local risk, regularity, rates of convergence and the roots of a score."""

import jax
import jax.numpy as jnp
import matplotlib.figure
import numpy as np
import pytest
from local.densities import cauchy, cells, normal
from scipy import special

import asympt as ap
from asympt import plot, theory
from asympt._compiling import staging
from asympt._montecarlo import engine

exponential = ap.Model(
    lambda t, y: -y / t - jnp.log(t),
    constraints=ap.positive,
    support=ap.positive,
    sample=lambda key, t: t * jax.random.exponential(key),
)


def test_hodges():
    found = theory.limit_risk(lambda mean: theory.hodges(mean, 100), normal, 0.0, [0, 1, 3, 10], n=100)
    assert found.risk == pytest.approx([0.01856614, 1.08357126, 5.57954377, 1.0], abs=1e-8)
    assert found.bound == pytest.approx(1)
    ax = plot.local_risk({"$Hodges": found}, ax=matplotlib.figure.Figure().subplots())
    assert ax.lines[0].get_ydata() == pytest.approx(found.risk)
    assert ax.lines[-1].get_ydata()[0] == pytest.approx(1)


def test_the_shrinkage_form_is_superefficient_and_pays_for_it():
    n = 10**8
    found = theory.limit_risk(lambda mean: theory.hodges(mean, n, shrink=0.5), normal, 0.0, [0, 2, 90, 200], n=n)
    assert found.risk == pytest.approx([0.25, 1.25, 0.25 + 45**2, 1], rel=1e-7)
    assert found.worst > np.sqrt(n) / 5


def test_a_study_confirms_the_risk_of_hodges_for_an_exponential_mean():
    n, h, loss = 900, [0.0, 2.0, 12.0], lambda error: jnp.minimum(jnp.abs(error), 4.0)
    rule = lambda mean: theory.hodges(mean, n, centre=1.0, shrink=0.5)
    predicted = theory.limit_risk(rule, exponential, 1.0, h[:2], loss, n=n)
    found = theory.local_risk(lambda y: rule(jnp.mean(y)), exponential, 1.0, h, loss, n=n, reps=2000)
    assert np.all(np.abs(found.risk[:2] - predicted.risk) < 4 * found.error[:2])
    assert found.bound == pytest.approx(np.sqrt(2 / np.pi), abs=1e-4)
    assert found.risk[0] < 0.6 * found.bound < found.bound < found.worst


def test_several_parameters_and_a_target():
    p, h = np.array([0.2, 0.3, 0.5]), np.array([[0, 0, 0], [0.3, -0.3, 0]])
    found = theory.limit_risk(lambda estimate: estimate, cells, p, h, n=9)
    assert found.bound == pytest.approx(0.62)
    assert np.all(np.abs(found.risk - 0.62) < 4 * found.error)
    exact = theory.local_risk(lambda y: jnp.mean(y == 0, dtype=float), cells, p, h, n=9, target=lambda p: p[0])
    assert [exact.bound, *exact.risk] == pytest.approx([0.16, 0.16, 0.21])
    with pytest.raises(ValueError, match="outside their domain"):
        theory.local_risk(jnp.mean, cells, p, 5 * h, n=9)


def test_regularity():
    n = 1600
    assert theory.regularity(jnp.mean, exponential, 1.0, [-2, 2], n=n, reps=1000).regular
    hodges = lambda y: theory.hodges(jnp.mean(y), n, centre=1.0, shrink=0.5)
    found = theory.regularity(hodges, exponential, 1.0, [-2, 2], n=n, reps=1000)
    assert not found.regular
    assert found.quantiles[:, 9, 0] == pytest.approx([0, 1, -1], abs=0.1)


def test_rates_of_convergence():
    estimators = {"mean": lambda y: 2 * jnp.mean(y), "max": jnp.max}
    study = ap.simulate(
        lambda key, n: jax.random.uniform(key, (n,)), estimators, truth=1, grid={"n": [50, 800]}, reps=2000
    )
    for measure in (None, "rmse"):
        table = theory.convergence_rate(study, measure=measure)
        assert np.all(np.abs(table["rate"] - [0.5, 1]) < 4 * table["rate_mcse"])
        assert np.all(table["rate_mcse"] < 0.03)
    with pytest.raises(ValueError, match="at least two"):
        theory.convergence_rate(study.cell(n=50))


def test_roots_of_the_cauchy_score():
    assert theory.score_roots(cauchy, 2.0).probability_of_one == pytest.approx(np.exp(-1 / np.pi), abs=1e-6)
    assert theory.score_roots(normal, 0.0).probability_of_one == 1


def test_a_study_confirms_the_roots_for_another_heavy_tail():
    """The density is proportional to (1 + y⁴)^−½, so that y⁴ is a ratio of two gamma variables."""
    model = ap.Model(
        lambda t, y: -0.5 * jnp.log1p((y - t) ** 4) - np.log(special.beta(0.25, 0.25) / 2), support=ap.real
    )
    n, reps, rng = 1000, 3000, np.random.default_rng(0)
    y = (rng.gamma(0.25, size=(reps, n)) / rng.gamma(0.25, size=(reps, n))) ** 0.25 * rng.choice([-1, 1], (reps, n))
    sample, row = np.nonzero(np.abs(y) > n / 4)
    side = np.sign(y[sample, row])
    z = y[sample] - (y[sample, row] - side * 3**0.25)[:, None]
    false = side * np.sum(z**3 / (1 + z**4), 1) > 0
    simulated = 1 - len(set(sample[false])) / reps
    assert theory.score_roots(model, 0.0).probability_of_one == pytest.approx(simulated, abs=4 * np.sqrt(0.21 / reps))


def test_plots_of_influence_and_power():
    new = lambda: matplotlib.figure.Figure().subplots()
    best = ap.theory.convolution_bound(normal, 1.0)
    x, y = plot.influence({"mean": best}, np.linspace(-3, 3, 7), ax=new()).lines[0].get_data()
    assert y == pytest.approx(x - 1)
    gap = theory.PowerGap(*np.array([[2.0, 1], [0.6, 0.2], [0, 0], [0.7, 0.3]]), 0.05, 1.0, np.zeros(2), False, False)
    gap = theory.PowerGap(**vars(gap) | {"h": gap.h[:, None]})
    assert [list(line.get_ydata()) for line in plot.power_gap(gap, ax=new()).lines] == [[0.2, 0.6], [0.3, 0.7]]
    with pytest.raises(TypeError, match="local_risk"):
        plot.local_risk(best)


def test_new_parameters_and_shifts_compile_nothing(monkeypatch):
    def run(theta):
        assert theory.lan(exponential, theta, 1.0, n=20, reps=50).variance == pytest.approx(theta**-2)
        assert theory.minimax_bound(exponential, theta, jnp.abs) == pytest.approx(theta * np.sqrt(2 / np.pi))

    run(1.0)
    monkeypatch.setattr(staging, "_Executable", lambda *args: pytest.fail("traced again"))
    monkeypatch.setattr(engine, "_Stage", lambda *args: pytest.fail("compiled again"))
    run(2.0)
