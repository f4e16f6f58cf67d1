"""Full estimation."""

from collections.abc import Mapping
from typing import Any

from .._solving.problems import Moments, Problem
from .gmm import make_gmm
from .method import Method, Newton
from .result import Fit, make_fit
from .setting import Setting, make_setting


def method_for(setting: Setting, search: Method) -> Method:
    """The problem's estimator, with `search` doing each optimisation that it needs."""
    return make_gmm(setting, search) if isinstance(setting.problem, Moments) else search


def fit(
    problem: Problem,
    data: Any,
    init: Any,
    *,
    cov: Any = None,
    weights: Any = None,
    fixed: Mapping[str, Any] | None = None,
) -> Fit:
    """Estimates the parameters of `problem` from `data`, starting at `init`.

    `init` is a pytree of numbers on their natural scale, or a function of the data that gives one. `cov` is
    `"observed"`, `"expected"`, `"opg"`, `"sandwich"`, `"hc1"`, `"hc2"`, `"hc3"`, `"classical"`, a `Cluster` or
    a `HAC`. `weights` is a `Frequency` or a `Sampling`. `fixed` holds named parameters at given values.

    It works under `jit`, `vmap` and `grad`. Invalid input raises; a failure to estimate is reported in the
    result's `ok`, `se_ok` and `status`, and outside those transformations also by a `FitWarning`.
    """
    setting = make_setting(problem, data, init, weights, fixed)
    return make_fit(method_for(setting, Newton()), setting, cov)
