"""`check` finds each kind of fault, and none in a sound model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm

import asympt as ap

Y = np.random.default_rng(0).gamma(2.0, 1.0, 50)


def exponential(rate, y):
    return jnp.log(rate) - rate * y


def failures(checkup):
    return {finding.name for finding in checkup.findings if finding.passed is False}


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
def test_sound_model_in_any_units_and_at_its_maximum(unit):
    for rate in (0.3, 1 / Y.mean()):
        checkup = ap.check(ap.Model(exponential, constraints=ap.positive), Y * unit, rate / unit)
        assert checkup.ok and checkup["derivatives"].passed and checkup["identification"].passed


def test_sampler_and_mass():
    def model(scale, support):
        sample = lambda key, rate: jax.random.exponential(key) * scale / rate
        return ap.Model(exponential, constraints=ap.positive, support=support, sample=sample)

    assert all(finding.passed for finding in ap.check(model(1.0, ap.positive), Y, 2.0).findings)
    assert failures(ap.check(model(1.15, ap.positive), Y, 2.0)) == {"sampler"}
    assert failures(ap.check(model(1.15, None), Y, 2.0)) == {"sampler"}
    cut = ap.check(model(1.0, ap.interval(1.0, np.inf)), Y, 2.0)
    assert failures(cut) == {"mass"} and "0.1353" in cut["mass"].detail


def test_rows_that_are_not_finite_and_why():
    y = np.where(np.isin(np.arange(50), [3, 7]), -1.0, Y)
    checkup = ap.check(ap.Criterion(lambda mu, y: -((jnp.log(y) - mu) ** 2)), y, 0.0)
    assert failures(checkup) == {"values"}
    assert "rows 3 and 7" in str(checkup) and "log of a number" in str(checkup) and "test_check.py" in str(checkup)


def test_derivative_that_is_wrong_everywhere():
    checkup = ap.check(ap.Criterion(lambda t, y: -((y - t[0] - jax.lax.stop_gradient(t[1])) ** 2)), Y, [0.0, 1.0])
    assert "first derivatives in theta[1] differ" in str(checkup) and "nearby too" in str(checkup)


def test_derivative_that_is_wrong_only_at_the_point():
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvps(lambda move, _, x: jnp.where(x == 0, 0.0, move))
    problem = ap.Equations(lambda lam, y: jnp.exp(identity(lam)) - y)
    assert "Nearby they agree" in ap.check(problem, Y, 0.0)["derivatives"].detail
    assert ap.check(problem, Y, 0.5).ok


def test_curved_ridge_is_named_away_from_the_optimum():
    checkup = ap.check(ap.Model(lambda t, y: norm.logpdf(y, t[0] * t[1], jnp.exp(t[2]))), Y, [1.0, 5.0, 0.0])
    assert failures(checkup) == {"identification"} and "in theta[0], theta[1] cannot" in str(checkup)
