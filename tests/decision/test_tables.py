import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from asympt import decision


def binomial(n, grid):
    return stats.binom.pmf(np.arange(n + 1), n, np.array(grid)[:, None])


def random_experiment(rng, rows, columns):
    return rng.dirichlet(np.full(columns, 0.5), rows)


@pytest.mark.parametrize("unit", [1.0, 1e-12, 1e9])
def test_binomial_minimax_in_any_units(unit):
    grid, estimates = np.linspace(0, 1, 61), (np.arange(26) + 2.5) / 30
    actions = np.concatenate([estimates, np.linspace(0, 1, 50)])
    found = decision.minimax(binomial(25, grid), unit * (grid[:, None] - actions) ** 2)
    assert (found.lower, found.risk) == pytest.approx((unit / 144, unit / 144), rel=1e-7, abs=0)


def test_a_minimax_rule_may_have_to_randomise():
    found = decision.minimax(pd.DataFrame([[1.0, 0.0], [0.5, 0.5]]), [[0, 1], [1, 0]])
    assert found.risk == pytest.approx(1 / 3)
    np.testing.assert_allclose(found.rule, [[2 / 3, 1 / 3], [0, 1]])
    np.testing.assert_allclose(found.prior, [1 / 3, 2 / 3])
    assert decision.minimax([[1.0]], [[2.0, 2.0]]).risk == 2


@pytest.mark.parametrize("seed", range(5))
def test_bounds_meet_and_the_bayes_rule_beats_every_other(seed):
    rng = np.random.default_rng(seed)
    probs, loss = random_experiment(rng, 6, 3), rng.normal(size=(6, 7))
    found = decision.minimax(probs, loss)
    every = np.array([decision.table_risk(probs, loss, rule) for rule in itertools.product(range(7), repeat=3)])
    assert (every @ found.prior).min() == pytest.approx(decision.table_risk(probs, loss, found.rule).max(), abs=1e-8)
    prior = rng.dirichlet(np.ones(6))
    assert decision.bayes_rule(probs, loss, prior).risk == pytest.approx((every @ prior).min())


def test_known_deficiencies():
    weak, strong, grid = binomial(1, [0.2, 0.8]), binomial(1, [0.1, 0.9]), [0.2, 0.5, 0.8]
    assert decision.deficiency(weak, strong) == pytest.approx(0.1, abs=1e-9)
    assert decision.deficiency(strong, weak) == pytest.approx(0, abs=1e-9)
    assert decision.le_cam_distance(strong, weak) == pytest.approx(0.1, abs=1e-9)
    assert decision.deficiency(binomial(2, grid), binomial(3, grid)) == pytest.approx(0.096, abs=1e-9)


def test_sufficiency_and_the_standard_measure():
    grid, tosses = np.array([0.2, 0.5, 0.7]), np.array(list(itertools.product([0, 1], repeat=8)))
    heads = tosses.sum(1)
    probs = grid[:, None] ** heads * (1 - grid[:, None]) ** (8 - heads)
    assert decision.le_cam_distance(probs, binomial(8, grid)) < 1e-9
    assert decision.is_sufficient(probs, heads) and decision.is_sufficient(probs, (tosses * 0.1 + 0.7).cumsum(1)[:, -1])
    assert decision.is_sufficient(probs, np.column_stack([tosses[:, 0], tosses[:, 1:].sum(1)]))
    assert not decision.is_sufficient(probs, np.where(heads > 4, "many", "few"))
    measure, mean = decision.standard_measure(probs), binomial(8, grid).mean(0)
    np.testing.assert_allclose(measure.weights, mean[::-1])
    np.testing.assert_allclose(measure.points, (binomial(8, grid) / mean).T[::-1])


@pytest.mark.parametrize("seed", range(5))
def test_deficiency_is_certified_and_bounds_the_loss_of_risk(seed):
    rng = np.random.default_rng(seed)
    p, q, loss = random_experiment(rng, 4, 5), random_experiment(rng, 4, 6), rng.random((4, 3))
    p, q = np.pad(p, [(0, 0), (1, 0)]), np.hstack([q / 4, 0 * q, 3 * q / 4])
    found = decision.deficiency(p, q)
    assert found.lower == pytest.approx(np.abs(p @ found.kernel - q).sum(1).max() / 2, abs=1e-8)
    np.testing.assert_allclose(found.kernel.sum(1), 1)
    assert decision.minimax(p, loss).risk <= decision.minimax(q, loss).risk + found + 1e-9
    assert decision.deficiency(q, q @ random_experiment(rng, 18, 3)) < 1e-8


@pytest.mark.parametrize(
    ("probs", "loss", "message"),
    [
        ([[0.5, 0.6], [0.5, 0.4]], np.eye(2), "sum to 1.1, not 1 in rows 0 and 1"),
        ([[1.5, -0.5]], [[1]], "negative"),
        ([[0.5, 0.5]], [[np.nan]], "`loss` has NaN"),
        ([[0.5, 0.5]], np.eye(2), "one row for each"),
        (np.full((400, 400), 1 / 400), np.eye(400), "limit is 20,000,000"),
    ],
)
def test_bad_games(probs, loss, message):
    with pytest.raises(ValueError, match=message):
        decision.minimax(probs, loss)


def test_a_large_comparison_is_refused():
    probs = random_experiment(np.random.default_rng(0), 5, 1000)
    with pytest.raises(ValueError, match="limit is"):
        decision.deficiency(probs, probs)
