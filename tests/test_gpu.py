"""A GPU gives the CPU's results. Run with `pytest -m gpu`; it needs nothing beyond the core and pytest."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import asympt as ap
from benchmarks.workloads import WORKLOADS

pytestmark = pytest.mark.gpu


def on_both(compute):
    with jax.default_device(jax.devices("cpu")[0]):
        on_cpu = compute()
    return compute(), on_cpu


def assert_same_study(generate, estimators, reps):
    gpu, cpu = on_both(lambda: ap.simulate(generate, estimators, reps=reps))
    for name in estimators:
        assert_array_equal(gpu.ok[name], cpu.ok[name])
        assert_allclose(gpu.estimates[name], cpu.estimates[name], rtol=1e-7, atol=1e-9)
        assert_allclose(gpu.se[name], cpu.se[name], rtol=1e-5)
    return gpu


@pytest.mark.parametrize("name", WORKLOADS)
def test_study(name):
    workload = WORKLOADS[name]
    problem = workload.kind(workload.term)
    estimators = {"fit": lambda data: ap.fit(problem, data, workload.start, cov="sandwich")}
    assert assert_same_study(workload.generate, estimators, 500).ok["fit"].all()


def test_failures_and_kinks():
    logit = ap.Model(lambda t, y: (y > 1.3) * t - jax.nn.softplus(t))
    median = ap.Criterion(lambda t, y: -jnp.abs(y - t))
    estimators = {"logit": lambda y: ap.fit(logit, y, 0.0), "median": lambda y: ap.fit(median, y, 0.0)}
    study = assert_same_study(lambda key: jax.random.normal(key, (15,)), estimators, 500)
    assert 0 < study.ok["logit"].mean() < 1


def test_single_large_fit():
    rng = np.random.default_rng(0)
    data = {"x": rng.normal(size=(200_000, 20)), "y": rng.random(200_000) < 0.5}
    model, cov = ap.Model(WORKLOADS["logistic"].term), ap.Cluster(rng.integers(100, size=200_000))
    gpu, cpu = on_both(lambda: ap.fit(model, data, np.zeros(20), cov=cov))
    assert gpu.params.devices() != cpu.params.devices()
    assert_allclose([gpu.params, gpu.se], [cpu.params, cpu.se], rtol=1e-8)
