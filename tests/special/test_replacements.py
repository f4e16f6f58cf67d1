"""JAX's own special functions inside a user's log-density."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
import scipy.stats
from jax.scipy import special, stats

import asympt as ap
from asympt._inputs.data import as_table
from asympt._inputs.layout import ravel
from asympt._solving.prepare import prepare

Y = np.array([0.3])


def _program(logpdf, theta):
    return prepare(ap.Model(logpdf), ravel(theta)[1], as_table(Y))[0]


def test_incomplete_functions_get_second_derivatives_in_their_shapes():
    def logpdf(a, y):
        looped = jax.lax.scan(lambda total, x: (total + special.gammainc(a, x), None), 0.0, y * jnp.arange(1, 3))[0]
        return jax.jit(stats.gamma.logsf)(10 * y, a) + stats.beta.logcdf(y, a, 2 * a) + looped

    def exact(a):
        looped = scipy.special.gammainc(a, [0.3, 0.6]).sum()
        return scipy.stats.gamma.logsf(3, a) + scipy.stats.beta.logcdf(0.3, a, 2 * a) + looped

    program = _program(logpdf, 2.0)
    bend = jax.jacfwd(jax.jacfwd(lambda a: program.term(a[None], ((), (Y[0],)))))
    found = jax.jit(bend, compiler_options={"xla_backend_optimization_level": 0})(2.0)
    np.testing.assert_allclose(found, (exact(2.001) - 2 * exact(2) + exact(1.999)) / 1e-6, rtol=1e-5)


def test_fixed_shapes_keep_the_fast_path():
    assert _program(lambda rate, y: jnp.log(special.gammaincc(2.5, rate * y)), 1.0).path.startswith("row-wise")


def test_betaln_stays_small_and_is_right():
    program = _program(lambda theta, y: special.betaln(theta[0], theta[1:])[0] * y, [1.0, 1.0])
    assert len(program.trace.jaxpr.eqns) < 150
    points = np.array([[3, 3], [-0.5, 2], [8, 8.0]])
    found = jax.jit(jax.vmap(lambda theta: program.term(theta, ((), (1.0,)))))(points)
    np.testing.assert_allclose(found, scipy.special.betaln(*points.T), rtol=1e-13)
    bend = jax.jit(jax.hessian(lambda theta: program.trace(theta, (), (1.0,))))(points[0])
    np.testing.assert_allclose(bend, scipy.special.polygamma(1, 3) * np.eye(2) - scipy.special.polygamma(1, 6))


def test_the_normal_log_cdf_has_its_curvature_far_into_the_tail():
    program = _program(lambda mu, y: stats.norm.logsf(y, mu), 0.0)
    bend = jax.jit(jax.hessian(lambda mu: program.term(mu[None], ((), (0.0,)))))(-1e6)
    np.testing.assert_allclose(bend, -1 + 1e-12, rtol=1e-14)
