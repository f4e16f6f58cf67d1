"""What people run today: statsmodels or delicatessen, looped under joblib on every core."""

import functools
import warnings

import numpy as np
from joblib import Parallel, cpu_count, delayed
from scipy.special import expit

from .timing import Contender
from .workloads import WORKLOADS

# Analytic scores are the best case for `GenericLikelihoodModel`; it differentiates them for the Hessian.


def _cauchy(theta, y, x):
    z = (y - theta[0]) / theta[1]
    return -np.log(np.pi * theta[1]) - np.log1p(z * z), lambda: [2 * z, z * z - 1] / (theta[1] * (1 + z * z))


def _gev(theta, y, x):
    mu, sigma, xi = theta
    z = (y - mu) / sigma
    log_t = np.log1p(xi * z)
    tail = np.exp(-log_t / xi)

    def scores():
        pull = (1 + xi - tail) / (1 + xi * z)
        return [pull / sigma, (pull * z - 1) / sigma, (1 - tail) * log_t / xi**2 - pull * z / xi]

    return -np.log(sigma) - (1 + 1 / xi) * log_t - tail, scores


def _mixture(theta, y, x):
    weights, scales = np.array([[theta[0]], [1 - theta[0]]]), theta[3:, None]
    z = (y - theta[1:3, None]) / scales
    parts = weights * np.exp(-z * z / 2) / (scales * np.sqrt(2 * np.pi))
    density = parts.sum(0)

    def scores():
        share = parts / density
        return [share[0] / weights[0] - share[1] / weights[1], *(share * z / scales), *(share * (z * z - 1) / scales)]

    return np.log(density), scores


def _weibull(theta, y, x):
    log_time, event = y.T
    z = (log_time - x @ theta[:-1]) * np.exp(-theta[-1])
    excess = np.exp(z) - event
    terms = event * (z - theta[-1] - log_time) - np.exp(z)
    return terms, lambda: [*(x.T * (excess * np.exp(-theta[-1]))), excess * z - event]


@functools.cache
def _generic_class(density):
    from statsmodels.base.model import GenericLikelihoodModel

    class Custom(GenericLikelihoodModel):
        def loglikeobs(self, params):
            return density(params, self.endog, self.exog)[0]

        def score_obs(self, params):
            return np.transpose(density(params, self.endog, self.exog)[1]())

        def score(self, params):
            return np.sum(density(params, self.endog, self.exog)[1](), axis=1)

        def hessian(self, params):
            # A complex step, exact to rounding at the cost of one score for each parameter.
            return np.array([self.score(params + 1e-30j * e).imag * 1e30 for e in np.eye(len(params))])

    return Custom


def _generic(density, y, x, start):
    model = _generic_class(density)(y, x, hasconst=False)
    result = model.fit(start, method="newton", tol=1e-5, maxiter=25, disp=False, skip_hessian=False)
    return result.params, result.bsejhj


def _logistic(data, start):
    from statsmodels.discrete.discrete_model import Logit

    result = Logit(data["y"], data["x"], check_rank=False, hasconst=True).fit(
        start, tol=1e-5, cov_type="HC0", disp=False
    )
    return result.params, result.bse


def _negbin(data, start):
    from statsmodels.discrete.discrete_model import NegativeBinomial

    model = NegativeBinomial(data["y"], data["x"], check_rank=False, hasconst=True)
    result = model.fit(np.r_[start[:-1], 1 / start[-1]], method="newton", tol=1e-5, cov_type="HC0", disp=False)
    size = 1 / result.params[-1]
    return np.r_[result.params[:-1], size], np.r_[result.bse[:-1], result.bse[-1] * size**2]


def _ipw(data, start):
    from delicatessen import MEstimator

    x, a, y = data["x"], data["a"], data["y"]

    def psi(theta):
        p = expit(x @ theta[:5])
        difference = np.full(len(y), theta[5] - theta[6] - theta[7])
        return np.vstack([x.T * (a - p), a * (y - theta[5]) / p, (1 - a) * (y - theta[6]) / (1 - p), difference])

    estimator = MEstimator(psi, init=list(start))
    estimator.estimate(solver="hybr", dx=1e-6)
    return estimator.theta, np.sqrt(np.diag(estimator.variance))


_FITS = {
    "cauchy": lambda data, start: _generic(_cauchy, data["y"], None, start),
    "gev": lambda data, start: _generic(_gev, data["y"], None, start),
    "mixture": lambda data, start: _generic(_mixture, data["y"], None, start),
    "weibull": lambda d, start: _generic(_weibull, np.column_stack([np.log(d["time"]), d["event"]]), d["x"], start),
    "logistic": _logistic,
    "negbin": _negbin,
    "ipw": _ipw,
}


def fit(name, data):
    with warnings.catch_warnings(action="ignore"):
        return _FITS[name]({key: np.asarray(value) for key, value in data.items()}, WORKLOADS[name].start)


def _loop(name, seed, reps):
    rng, results = np.random.default_rng(seed), []
    for _ in range(reps):
        try:
            results.append(fit(name, WORKLOADS[name].draw(rng)))
        except (np.linalg.LinAlgError, ValueError, RuntimeError):
            results.append(None)
    return results


def looped(name):
    cores = cpu_count()

    def run(reps):
        each = -(-reps // cores)
        Parallel(cores)(delayed(_loop)(name, seed, each) for seed in range(cores))
        return each * cores

    return Contender(run, functools.partial(fit, name), settings="delicatessen" if name == "ipw" else "statsmodels")
