"""Full estimation."""

from collections.abc import Mapping
from typing import Any

from .._covariance.base import Covariance
from .._solving.problems import Problem
from .._solving.solution import Solution, Task
from .._solving.solve import solve
from .result import Fit, Method, make_fit
from .setting import make_setting


class Newton(Method):
    def solve(self, task: Task, covariance: Covariance) -> Solution:
        return solve(task)

    def describe(self) -> str:
        return "solved by Newton's method"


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
    return make_fit(Newton(), make_setting(problem, data, init, weights, fixed), cov)
