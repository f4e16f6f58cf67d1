"""The practical limit: Newton's method with derivatives worked out by hand, compiled by Numba."""

import time

import numba
import numpy as np

from .timing import Contender
from .workloads import LOGISTIC_P, LOGISTIC_X

_jit = numba.njit(fastmath=True, error_model="numpy")
_parallel = numba.njit(fastmath=True, error_model="numpy", parallel=True)
_TOLERANCE = 1e-5


@_jit
def _cauchy(y):
    mu, sigma, size = 0.0, 1.0, np.inf
    for _ in range(26):
        g0 = g1 = h00 = h01 = b00 = b01 = b11 = 0.0
        for i in range(len(y)):
            z = (y[i] - mu) * (1 / sigma)
            w = 1 / (1 + z * z)
            s0, s1 = 2 * z * w, 1 - 2 * w
            g0, g1 = g0 + s0, g1 + s1
            h00, h01 = h00 - 2 * w * s1, h01 + 2 * w * s0
            b00, b01, b11 = b00 + s0 * s0, b01 + s0 * s1, b11 + s1 * s1
        h11 = g1 + b00
        scale = sigma / (h00 * h11 - h01 * h01)
        p00, p01, p11 = h11 * scale, -h01 * scale, h00 * scale
        if size < _TOLERANCE:
            break
        d0, d1 = p00 * g0 + p01 * g1, p01 * g0 + p11 * g1
        mu, sigma, size = mu + d0, sigma + d1, max(abs(d0), abs(d1))
    v0 = p00 * p00 * b00 + 2 * p00 * p01 * b01 + p01 * p01 * b11
    v1 = p01 * p01 * b00 + 2 * p01 * p11 * b01 + p11 * p11 * b11
    return mu, sigma, np.sqrt(v0), np.sqrt(v1)


@_parallel
def _cauchy_study(reps):
    results = np.empty((reps, 4))
    for r in numba.prange(reps):
        results[r] = _cauchy(np.random.standard_cauchy(200))
    return results


@_jit
def _weighted_gram(columns, weights):
    gram, scaled = np.empty((len(columns), len(columns))), np.empty(len(weights))
    for j in range(len(columns)):
        for i in range(len(weights)):
            scaled[i] = columns[j, i] * weights[i]
        for k in range(j + 1):
            total = 0.0
            for i in range(len(weights)):
                total += scaled[i] * columns[k, i]
            gram[j, k] = gram[k, j] = total
    return gram


@_jit
def _logistic(columns, y):
    beta, size = np.zeros(len(columns)), np.inf
    for _ in range(26):
        p = 1 / (1 + np.exp(-(beta @ columns)))
        inverse = np.linalg.inv(_weighted_gram(columns, p * (1 - p)))
        if size < _TOLERANCE:
            break
        step = inverse @ (columns @ (y - p))
        beta, size = beta + step, np.abs(step).max()
    return beta, np.sqrt(np.diag(inverse @ _weighted_gram(columns, (y - p) ** 2) @ inverse))


@_parallel
def _logistic_study(reps, columns, p):
    results = np.empty((reps, 2, len(columns)))
    for r in numba.prange(reps):
        results[r, 0], results[r, 1] = _logistic(columns, 1.0 * (np.random.random(len(p)) < p))
    return results


_COLUMNS = np.ascontiguousarray(LOGISTIC_X.T)
STUDIES = {
    "cauchy": (_cauchy_study, lambda data: np.reshape(_cauchy(np.array(data["y"])), (2, 2))),
    "logistic": (
        lambda reps: _logistic_study(reps, _COLUMNS, LOGISTIC_P),
        lambda data: _logistic(_COLUMNS, np.array(data["y"])),
    ),
}


def by_hand(name):
    from threadpoolctl import threadpool_limits

    study, fit = STUDIES[name]

    def run(reps):
        # The replicates already fill the cores.
        with threadpool_limits(1, "blas"):
            return len(study(reps))

    began = time.perf_counter()
    run(2)
    return Contender(run, fit, time.perf_counter() - began)
