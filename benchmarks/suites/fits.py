"""Single fits: large ones against the fastest libraries, small ones warm, and whole fresh processes."""

import subprocess
import sys
from functools import partial

import numpy as np

import asympt as ap

from ..analysis import with_asympt, with_statsmodels
from ..timing import Row, best_seconds, compare, in_new_process, peak_megabytes
from ..workloads import LOGISTIC_P, LOGISTIC_X, WORKLOADS, with_intercept

_LOGISTIC = ap.Model(WORKLOADS["logistic"].term)
_LARGE = (10**6, 30), (10**5, 300)


def logistic_data(n, d):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, d))
    x[:, 0] = 1
    return x, 1.0 * (rng.random(n) < 1 / (1 + np.exp(-(x @ rng.normal(size=d)) / np.sqrt(d))))


def logistic_fit(x, y, cov="sandwich"):
    fit = ap.fit(_LOGISTIC, {"x": x, "y": y}, np.zeros(x.shape[1]), cov=cov)
    return np.asarray(fit.params), np.asarray(fit.se)


def _statsmodels(x, y, cov_type="HC0", **cov_kwds):
    import statsmodels.api as sm

    options = {"cov_kwds": cov_kwds} if cov_kwds else {}
    result = sm.Logit(y, x, check_rank=False, hasconst=True).fit(tol=1e-5, cov_type=cov_type, disp=0, **options)
    return result.params, result.bse


def _scikit_learn(x, y):
    from sklearn.linear_model import LogisticRegression

    beta = LogisticRegression(C=np.inf, solver="newton-cholesky", fit_intercept=False, tol=1e-8).fit(x, y).coef_[0]
    # It has no standard errors, so they are added in NumPy, in the form that BLAS computes fastest.
    p = 1 / (1 + np.exp(-x @ beta))
    weighted, scores = x * np.sqrt(p * (1 - p))[:, None], x * (y - p)[:, None]
    inverse = np.linalg.inv(weighted.T @ weighted)
    return beta, np.sqrt(np.diag(inverse @ (scores.T @ scores) @ inverse))


def _glum(x, y):
    from glum import GeneralizedLinearRegressor

    model = GeneralizedLinearRegressor(family="binomial", alpha=0, fit_intercept=False, gradient_tol=1e-8).fit(x, y)
    n, d = x.shape
    return model.coef_, model.std_errors(x, y, robust=True) * np.sqrt((n - d) / n)


def large(options):
    for n, d in _LARGE:
        x, y = logistic_data(n, d)
        peers = {"scikit-learn": _scikit_learn, "glum": _glum, "statsmodels": _statsmodels}
        peers = {label: partial(peer, x, y) for label, peer in peers.items()}
        yield from compare(f"logistic fit with sandwich, {n:,} × {d}", partial(logistic_fit, x, y), peers)


def _fit_in_memory(n, d):
    idle, (x, y) = peak_megabytes(), logistic_data(n, d)
    return best_seconds(partial(logistic_fit, x, y), 1), peak_megabytes(), idle, (x.nbytes + y.nbytes) / 1e6


def memory(options):
    for n, d in _LARGE:
        seconds, peak, idle, data = in_new_process(_fit_in_memory, n, d)
        yield Row(
            f"first fit of {n:,} × {d}: {idle:.0f} MB imported, {data:.0f} MB of data, peak {peak:.0f} MB", seconds
        )


def small(options):
    x, y = LOGISTIC_X[:200, :4], 1.0 * (np.random.default_rng(0).random(200) < LOGISTIC_P[:200])
    yield from compare(
        "logistic refit, 200 × 4", lambda: logistic_fit(x, y), {"statsmodels": lambda: _statsmodels(x, y)}
    )


def covariances(options):
    x, y = logistic_data(10**5, 10)
    groups = np.random.default_rng(1).integers(1000, size=len(y))
    for work, cov, settings in [
        ("observed information", "observed", {"cov_type": "nonrobust"}),
        ("clustered", ap.Cluster(groups, correction="regression"), {"cov_type": "cluster", "groups": groups}),
        ("HAC, 20 lags", ap.HAC(20), {"cov_type": "HAC", "maxlags": 20}),
    ]:
        peers = {"statsmodels": partial(_statsmodels, x, y, **settings)}
        yield from compare(f"logistic fit, 100,000 × 10, {work}", lambda cov=cov: logistic_fit(x, y, cov), peers)


def leverage(options):
    import statsmodels.api as sm

    x, y = logistic_data(10**5, 10)
    problem = ap.LeastSquares(lambda b, row: row[1] - row[0] @ b)
    for cov, name in {"classical": "nonrobust", "hc1": "HC1", "hc2": "HC2", "hc3": "HC3"}.items():
        ours = lambda cov=cov: ap.fit(problem, (x, y), np.zeros(10), cov=cov).se
        peers = {"statsmodels": lambda name=name: sm.OLS(y, x, hasconst=True).fit(cov_type=name).bse}
        yield from compare(f"least squares, 100,000 × 10, {cov}", ours, peers)


def quantile(options):
    from statsmodels.regression.quantile_regression import QuantReg

    problem = ap.Criterion(lambda b, row: -abs(row[1] - row[0] @ b))
    for n in (501, 100_001):
        x = with_intercept(np, np.random.default_rng(0).normal(size=(n, 4)))
        y = x.sum(1) + np.random.default_rng(1).standard_t(3, n)
        peers = {"statsmodels": lambda x=x, y=y: QuantReg(y, x).fit(p_tol=1e-10, max_iter=10_000).params}
        ours = lambda x=x, y=y: np.asarray(ap.fit(problem, (x, y), np.zeros(5)).params)
        yield from compare(f"median regression, {n:,} × 5", ours, peers)


def _process(code):
    return best_seconds(lambda: subprocess.run([sys.executable, "-c", code], check=True), 3)


def fresh(options):
    importing = _process("import jax")
    yield Row("fresh process: import", _process("import asympt"), None, "import jax", importing)
    setup = "from benchmarks.workloads import *; import asympt as ap; w = WORKLOADS['logistic']; m = ap.Model(w.term); "
    first = _process(setup + "ap.fit(m, w.draw(np.random.default_rng(0)), w.start)")
    yield Row("fresh process: import and first fit", first, None, "import jax", importing)
    study = "ap.simulate(w.generate, {'fit': lambda d: ap.fit(m, d, w.start, cov='sandwich')}, reps=10_000).summary()"
    peer = _process("from benchmarks.python_peers import looped; looped('logistic').run(10_000)")
    yield Row("fresh process: logistic study of 10,000", _process(setup + study), None, "statsmodels", peer)


def analysis(options):
    difference = np.max(np.abs(np.subtract(*map(in_new_process, (with_asympt, with_statsmodels)))))
    ours, peer = (
        _process(f"from benchmarks.analysis import *; {side.__name__}()") for side in (with_asympt, with_statsmodels)
    )
    yield Row("fresh process: a small analysis", ours, None, "statsmodels", peer, difference)


CASES = {case.__name__: case for case in (large, memory, small, covariances, leverage, quantile, fresh, analysis)}
