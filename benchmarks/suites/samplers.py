"""Samplers against NumPy's and JAX's, per draw, and a fit from a formula against statsmodels.

Streams differ between libraries, so draws cannot be compared one by one. Instead every contender's mean must lie
within five standard errors of the law's.
"""

import jax
import numpy as np
from scipy import stats

import asympt as ap

from ..timing import Row, best_seconds

_DRAWS = 200_000
# The name in `ap.random` and `jax.random`, the parameters, the law, and NumPy's method.
_LAWS = {
    "gamma": ("gamma", (3.0,), stats.gamma(3), "standard_gamma"),
    "beta": ("beta", (2.0, 5.0), stats.beta(2, 5), "beta"),
    "t": ("t", (5.0,), stats.t(5), "standard_t"),
    "poisson-3": ("poisson", (3.0,), stats.poisson(3), "poisson"),
    "poisson-100": ("poisson", (100.0,), stats.poisson(100), "poisson"),
    "truncated-normal": ("truncated_normal", (1.0, 4.0), stats.truncnorm(1, 4), None),
}


def _seconds_per_draw(draw, law):
    if not abs(np.mean(np.asarray(draw())) - law.mean()) < 5 * law.std() / np.sqrt(_DRAWS):
        raise AssertionError(f"The draws do not have the mean of {law.dist.name}.")
    return best_seconds(lambda: jax.block_until_ready(draw()), repeats=5) / _DRAWS


def _sampler_rows(label, name, parameters, law, method):
    key, rng = jax.random.key(0), np.random.default_rng(0)
    compiled = jax.jit(lambda key, *parameters: getattr(jax.random, name)(key, *parameters, (_DRAWS,)))
    peers = {"jax.random": lambda: compiled(key, *parameters)}
    if method is None:
        peers["SciPy"] = lambda: law.rvs(_DRAWS, random_state=rng)
    else:
        peers["NumPy"] = lambda: getattr(rng, method)(*parameters, _DRAWS)
    seconds = _seconds_per_draw(lambda: getattr(ap.random, name)(key, *parameters, _DRAWS), law)
    for peer, draw in peers.items():
        yield Row(f"{label}, per draw", peer, seconds, _seconds_per_draw(draw, law))


def _formula_row(n=20_000):
    import pandas as pd
    import statsmodels.formula.api as smf

    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.normal(size=n), "b": rng.random(n), "g": rng.choice(list("pqrst"), n)})
    frame["y"] = (rng.logistic(size=n) < frame["a"] - frame["b"]).astype(int)
    formula, model = "y ~ g + a * b", ap.models.logistic()
    ours = lambda: jax.block_until_ready(ap.models.fit_formula(model, formula, frame, cov="sandwich").numbers)
    theirs = lambda: smf.logit(formula, frame).fit(disp=False, cov_type="HC0")
    found, peer = ours(), theirs()
    difference = np.max(
        np.abs(np.r_[found.solution.theta - peer.params.to_numpy(), found.flat_se - peer.bse.to_numpy()])
    )
    return Row(
        f"logistic from a formula, {n:,} rows", "statsmodels", best_seconds(ours), best_seconds(theirs), difference
    )


def run(options):
    for label, case in _LAWS.items():
        if not options.only or label in options.only:
            yield from _sampler_rows(label, *case)
    if not options.only or "formula" in options.only:
        yield _formula_row()
