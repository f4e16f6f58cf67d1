"""An ordinary small analysis, to be timed in a fresh process. Each side imports only what it needs.

It has two Poisson fits (n = 500), two more covariances, three tests, a profile interval and 1,000 bootstrap refits.
"""

import numpy as np

_N, _REPS, _CRITICAL = 500, 1000, 3.841458820694124
_RNG = np.random.default_rng(0)
_X = np.column_stack([np.ones(_N), _RNG.normal(size=(_N, 3))])
_Y, _GROUPS = _RNG.poisson(np.exp(_X @ [0.3, 0.2, -0.1, 0.0])), np.arange(_N) // 10


def with_asympt():
    import jax.numpy as jnp

    import asympt as ap

    model = ap.Model(lambda b, row: row["y"] * (row["x"] @ b) - jnp.exp(row["x"] @ b))
    small, fit = (ap.fit(model, {"x": _X[:, :k], "y": _Y}, np.zeros(k)) for k in (3, 4))
    errors = [fit.with_cov(cov).se for cov in ("sandwich", ap.Cluster(_GROUPS, correction="regression"))]
    tests = [test(fit, {fit.names[3]: 0.0}).statistic for test in (ap.wald_test, ap.lr_test, ap.score_test)]
    interval = ap.profile_interval(fit, fit.names[1])
    ap.bootstrap(fit, reps=_REPS).confint()
    return np.hstack([small.params, fit.params, *errors, *tests, np.ravel(interval)]).tolist()


def with_statsmodels():
    from scipy.optimize import brentq
    from statsmodels.discrete.discrete_model import Poisson

    small, fit = (Poisson(_Y, _X[:, :k]).fit(disp=False) for k in (3, 4))
    kinds = [{"cov_type": "HC0"}, {"cov_type": "cluster", "cov_kwds": {"groups": _GROUPS}}]
    errors = [fit.model.fit(fit.params, disp=False, **kind).bse for kind in kinds]
    score = small.score_test(exog_extra=_X[:, 3:], observed=True)[0]
    tests = [fit.tvalues[3] ** 2, 2 * (fit.llf - small.llf), *np.ravel(score)]

    def excess(value):
        held = Poisson(_Y, _X[:, [0, 2, 3]], offset=value * _X[:, 1]).fit(fit.params[[0, 2, 3]], disp=False)
        return 2 * (fit.llf - held.llf) - _CRITICAL

    interval = [brentq(excess, fit.params[1], fit.params[1] + 3 * side * fit.bse[1]) for side in (-1, 1)]
    resamples = _RNG.integers(_N, size=(_REPS, _N))
    np.quantile([Poisson(_Y[i], _X[i]).fit(fit.params, disp=False).params for i in resamples], [0.025, 0.975], 0)
    return np.hstack([small.params, fit.params, *errors, *tests, interval]).tolist()
