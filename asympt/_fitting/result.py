"""The result of fitting."""

from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._checks.audit import audited
from .._checks.coupling import SHARED_TERMS, shares_terms
from .._compiling.partly_traced import PartlyTraced
from .._compiling.staging import is_eager, is_traced, staged
from .._covariance.base import Covariance, influence
from .._covariance.independent import leverage_corrected
from .._inputs.layout import Layout
from .._reporting.caller import warn_caller
from .._reporting.report import Report
from .._solving.solution import Solution, Task
from .._solving.status import FitWarning, Status, estimate_is_valid, first_status
from .estimate import WaldEstimate, valid_errors
from .gmm import Gmm, JTest, j_test
from .inputs import FitInputs
from .method import Method, Outcome
from .starts import MultiStart, table_of_optima

if TYPE_CHECKING:
    import pandas as pd

T = TypeVar("T", bound=Any)


class Numbers(NamedTuple):
    """The arrays of a `Fit`. Compiled code makes them all, so that reading one costs nothing."""

    outcome: Outcome
    arrays: tuple[Array, ...]
    errors: tuple[Array, ...]
    flat_se: Array
    cov: Array
    df: Array | None
    detail: Array
    code: Array
    ok: Array
    se_ok: Array
    n: Array

    @property
    def solution(self) -> Solution:
        return self.outcome.solution


def finish(method: Method, task: Task, outcome: Outcome, covariance: Covariance) -> Numbers:
    task, solution = outcome.solved(task), outcome.solution
    variance = method.variance(task, solution, covariance).checked()
    if covariance.robust:
        shared = shares_terms(task.objective, solution.theta)
        variance = variance._replace(status=first_status((shared, Status.BAD_VARIANCE), (True, variance.status)))
    code = first_status((solution.status != Status.OK.value, solution.status), (True, variance.status))
    cov, se = valid_errors(variance.matrix, code)
    blocks = task.objective.program.layout.blocks
    arrays, errors = (tuple(v[place].reshape(shape) for _, shape, place in blocks) for v in (solution.theta, se))
    detail = jnp.asarray(variance.detail)
    verdicts = code, estimate_is_valid(code), code == Status.OK.value
    return Numbers(outcome, arrays, errors, se, cov, variance.df, detail, *verdicts, task.objective.count)


_finish, _shares_terms = staged(finish), staged(shares_terms)


@staged
def _run(method: Method, task: Task, covariance: Covariance) -> Numbers:
    outcome = method.run(task, covariance)
    outcome = outcome._replace(solution=audited(task, outcome.solution))
    return finish(method, task, outcome, covariance)


@staged
def _influence(task: Task, solution: Solution, leave_out: bool) -> Array:
    objective = task.objective
    if leave_out:
        rows = leverage_corrected(objective, solution.theta, solution.inverse_bread, 1.0)
    else:
        rows = influence(task, solution)
    if objective.sampling and objective.weights is not None:
        rows = rows * objective.weights[:, None]
    rows = solution.theta[None, :] - rows if leave_out else rows * objective.count
    return jnp.where((solution.status == Status.OK.value) & ~shares_terms(objective, solution.theta), rows, np.nan)


class Fit(WaldEstimate):
    """An estimate, its errors, and the verdict on both.

    `params` and `se` are pytrees shaped like `init`; `cov` is the flat covariance, labelled by `names`. `ok`
    says whether the estimate is valid, `se_ok` whether its Wald errors are, and `status` why not. Errors
    that are not valid are NaN.
    """

    layout: Layout = eqx.field(static=True)
    numbers: Numbers
    kept: PartlyTraced[tuple[FitInputs, Method, Covariance]]

    def __init__(
        self, layout: Layout, numbers: Numbers, kept: PartlyTraced[tuple[FitInputs, Method, Covariance]]
    ) -> None:
        self.layout, self.numbers, self.kept = layout, numbers, kept

    # Reading a field through a property keeps the pytree small, and so the call overhead.
    flat = property(lambda self: self.numbers.solution.theta)
    flat_se = property(lambda self: self.numbers.flat_se)
    cov = property(lambda self: self.numbers.cov)
    df = property(lambda self: self.numbers.df)
    code = property(lambda self: self.numbers.code)

    @property
    def params(self) -> Any:
        return self.layout.rebuild(self.numbers.arrays)

    @property
    def se(self) -> Any:
        return self.layout.rebuild(self.numbers.errors)

    @property
    def ok(self) -> Array:
        return self.numbers.ok

    @property
    def se_ok(self) -> Array:
        return self.numbers.se_ok

    @property
    def solution(self) -> Solution:
        return self.numbers.solution

    @property
    def inputs(self) -> FitInputs:
        """What the fit was made from. For moments its task has the whitener of the final step."""
        inputs = self.kept.value[0]
        return inputs._replace(task=self.numbers.outcome.solved(inputs.task))

    @property
    def method(self) -> Method:
        return self.kept.value[1]

    @property
    def covariance(self) -> Covariance:
        return self.kept.value[2]

    @property
    def labels(self) -> tuple[str, ...]:
        return self.inputs.labels

    @property
    def n(self) -> Any:
        """The number of rows, or with frequency weights of observations."""
        n = self.numbers.n
        return int(n) if is_eager() and not n.ndim and float(n).is_integer() else n

    @property
    def loglik(self) -> Array:
        """The summed log-likelihood or criterion; NaN for equations, which have none."""
        maximises = self.inputs.task.objective.program.maximises
        return self.solution.value if maximises else jnp.full_like(self.solution.value, np.nan)

    @property
    def path(self) -> str:
        """How the derivatives were computed, and if by the slower general route, why."""
        return self.inputs.task.objective.program.path

    @property
    def message(self) -> str:
        """The status in words, with the parameters that it is about."""
        chart, involved = self.inputs.task.chart, np.asarray(self.solution.involved)
        blamed = [p for c in np.flatnonzero(involved > 0.05 * involved.max()) for p in chart.natural_positions(int(c))]
        names = [self.labels[p] for p in dict.fromkeys(blamed)]
        listed = ", ".join(names[:8]) + ", …" * (len(names) > 8)
        if self.status == Status.BAD_VARIANCE and self._has_shared_terms:
            return SHARED_TERMS
        return (self.method.explain(self) or str(self.status.message)) + f" This concerns {listed}." * bool(names)

    @property
    def _has_shared_terms(self) -> bool:
        return self.inputs.problem.whole_sample and bool(_shares_terms(self.inputs.task.objective, self.flat))

    def with_cov(self, cov: Any) -> "Fit":
        """The same estimate under another covariance, without refitting."""
        if self.flat.ndim > 1:
            return jax.vmap(lambda one: one.with_cov(cov))(self)
        inputs, method, before = self.kept.value
        covariance = inputs.covariance(cov)
        method = method.reported_with(before, covariance)
        numbers = _finish(method, inputs.task, self.numbers.outcome, covariance)
        return _assembled(numbers, inputs, method, covariance)

    def j_test(self) -> JTest:
        """Hansen's test that all of the moments have mean zero: n·ḡᵀS⁻¹ḡ, with m − k degrees of freedom."""
        if self.flat.ndim > 1:
            return jax.vmap(Fit.j_test)(self)
        if not isinstance(gmm := self.method.estimator, Gmm):
            raise ValueError("The J test needs a full fit of ap.Moments.")
        return j_test(gmm, self.inputs.task, self.solution, self.covariance)

    def optima(self) -> "pd.DataFrame":
        """Where the starts of `multistart` ended: a row for each distinct optimum, best first, then the failures."""
        search, ends = getattr(self.method, "search", self.method), self.numbers.outcome.details
        if not isinstance(search, MultiStart) or ends is None or is_traced(ends) or ends.ndim != 2:
            raise TypeError("The table of optima needs one concrete fit from ap.multistart.")
        return table_of_optima(np.asarray(ends), self.labels)

    def influence(self) -> Array:
        """Each row's influence n·A⁻¹ψᵢ, (n, d). Their mean is, to first order, the error of θ̂."""
        return _influence(self.inputs.task, self.solution, False)[: self.inputs.term_count]

    def leave_one_out(self) -> Array:
        """The estimate without each row, (n, d), from one Newton step; exact for linear least squares."""
        return _influence(self.inputs.task, self.solution, True)[: self.inputs.term_count]

    def _penalised(self, penalty: Any) -> Array:
        if not self.inputs.problem.is_likelihood:
            raise ValueError(f"Information criteria need a log-likelihood, not a {self.inputs.problem.role}.")
        return jnp.where(self.ok, penalty - 2 * self.loglik, np.nan)

    @property
    def aic(self) -> Array:
        """−2·loglik + 2k, for k free parameters."""
        return self._penalised(2 * self.inputs.task.free_count)

    @property
    def bic(self) -> Array:
        """−2·loglik + k·log n."""
        return self._penalised(self.inputs.task.free_count * jnp.log(self.numbers.n))

    @property
    def tic(self) -> Array:
        """Takeuchi's criterion, −2·loglik + 2·tr(A⁻¹B), which unlike AIC allows for a wrong model."""
        meat = self.inputs.task.objective.meat(self.flat) if self.inputs.problem.is_likelihood else 0.0
        return self._penalised(2 * jnp.sum(self.solution.inverse_bread * meat))

    def summary(self, level: float = 0.95) -> Report:
        """A table of estimates, errors and intervals, with the conventions used. It also shows as HTML."""
        self._columns(level)
        inputs, method, covariance = self.kept.value
        problem, program = inputs.problem, inputs.task.objective.program
        facts = [f"{getattr(problem, 'name', type(problem).__name__)}, {method.describe()}", f"n = {self.n:,}"]
        if program.form == "residual":
            facts.append(f"RSS = {-2 * float(self.loglik):.8g}")
        elif program.maximises:
            facts.append(f"{'log-likelihood' if problem.is_likelihood else 'criterion'} = {float(self.loglik):.8g}")
        if inputs.weights is not None:
            facts.append(f"{type(inputs.weights).__name__.lower()} weights")
        notes, extra = [f"se: {covariance.describe(float(self.numbers.detail))}."], {}
        if not covariance.robust and not self._has_shared_terms:
            variances = np.diag(np.asarray(self.solution.sandwich))
            extra["sandwich se"] = np.sqrt(np.abs(variances)) if self.se_ok else variances * np.nan
            notes.append("sandwich se: HC0, observed bread; it holds if the model is wrong.")
        if inputs.task.free is not None:
            held = [
                p
                for c in np.flatnonzero(~np.asarray(inputs.task.free))
                for p in program.chart.natural_positions(int(c))
            ]
            notes.append(f"Fixed: {', '.join(self.labels[p] for p in dict.fromkeys(held))}.")
        verdict = [] if self.se_ok else [f"{self.status.name}: {self.message}"]
        return self._report(
            level, ["; ".join(facts), *verdict], [*notes, *method.notes(self), *problem.notes(self)], **extra
        )


def warned(fit: T) -> T:
    if is_eager() and not np.asarray(fit.se_ok):
        warn_caller(fit.message, FitWarning)
    return fit


def _assembled(numbers: Numbers, inputs: FitInputs, method: Method, covariance: Covariance) -> Fit:
    return warned(Fit(inputs.task.objective.program.layout, numbers, PartlyTraced((inputs, method, covariance))))


def make_fit(method: Method, inputs: FitInputs, cov: Any) -> Fit:
    """Runs `method`. Outside transformations a bad start raises, and any other failure warns."""
    covariance, eager = inputs.covariance(cov), is_eager()
    numbers = _run(method, inputs.task, covariance)
    if eager and np.asarray(numbers.code) == Status.INVALID_START:
        raise ValueError(inputs.explain_bad_start())
    return _assembled(numbers, inputs, method, covariance)
