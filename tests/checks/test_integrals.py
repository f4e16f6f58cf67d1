"""Integrands with a peak that the nodes do not see."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import asympt as ap


@pytest.mark.parametrize(
    ("log_integrand", "scale"),
    [
        (lambda b: norm.logpdf(2.0, (b + 0.3) ** 2, 0.01), 1.0),
        (lambda b: norm.logpdf(2.0, (b[0] + 0.3) ** 2, 0.05) + b[1], np.ones(2)),
    ],
)
def test_a_concrete_integral_with_two_peaks_raises(log_integrand, scale):
    with pytest.raises(ValueError, match="other peaks"):
        ap.integrate(log_integrand, scale)


def test_a_fit_is_right_or_inaccurate():
    """A mixture of two normals for each row. The second is broad, and then a spike between the nodes."""

    def logpdf(mu, row):
        def given(b):
            return jnp.logaddexp(norm.logpdf(row["y"], mu + b), norm.logpdf(b, 1.4, row["width"]) - 2)

        return ap.integrate(given, nodes=41)

    y = np.random.default_rng(0).normal(size=30)
    fit = ap.fit(ap.Model(logpdf), {"y": y, "width": np.full(30, 0.7)}, 0.0)
    exact = scipy.stats.norm.pdf(y, fit.params, 2**0.5) + np.exp(-2) * scipy.stats.norm.pdf(1.4, 0, 1.49**0.5)
    assert fit.se_ok
    assert_allclose(fit.loglik, np.log(exact).sum(), rtol=1e-8)
    with pytest.warns(ap.FitWarning):
        assert ap.fit(ap.Model(logpdf), {"y": y, "width": np.full(30, 1e-3)}, 0.0).status == ap.Status.INACCURATE
