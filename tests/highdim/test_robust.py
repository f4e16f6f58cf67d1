import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, stats

import asympt as ap
from asympt.highdim import robust_limit


def test_least_squares():
    assert robust_limit(lambda x: x * x / 2, 0.3) == pytest.approx((3 / 7, 3 / 7), rel=1e-7)


@pytest.mark.parametrize("kappa", [0.001, 0.9])
def test_least_absolute_deviations_under_normal_noise(kappa):
    # z is normal and the proximal map a soft threshold, so the equations have a closed form.
    t = stats.norm.ppf((1 + kappa) / 2)
    clipped = kappa - 2 * t * stats.norm.pdf(t) + t * t * (1 - kappa)
    assert robust_limit(jnp.abs, kappa).risk == pytest.approx(clipped / (kappa - clipped), rel=1e-3)


def test_a_smooth_loss_under_cauchy_noise_matches_simulation():
    cauchy = ap.Model(lambda t, y: -jnp.log(jnp.pi * (1 + (y - t) ** 2)), support=ap.real).at(0.0)
    rng, errors = np.random.default_rng(0), []
    for _ in range(30):
        x, y = rng.normal(size=(400, 80)), rng.standard_cauchy(400)

        def total(beta, x=x, y=y):
            residual = y - x @ beta
            return np.hypot(1, residual).sum(), -x.T @ (residual / np.hypot(1, residual))

        errors.append(np.sum(optimize.minimize(total, np.zeros(80), jac=True, method="L-BFGS-B").x ** 2))
    assert abs(robust_limit(lambda x: jnp.sqrt(1 + x * x), 0.2, cauchy).risk - np.mean(errors)) < 3.5 * stats.sem(
        errors
    )
    with pytest.raises(ValueError, match="convex"):
        robust_limit(lambda x: jnp.log1p(x * x), 0.2, cauchy)
    with pytest.raises(ValueError, match="risk is infinite"):
        robust_limit(lambda x: x * x / 2, 0.2, cauchy)
