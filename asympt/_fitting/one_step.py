"""One-step and k-step estimators."""

import equinox as eqx
import jax.numpy as jnp
from jax import Array, lax

from .._covariance.base import Covariance
from .._covariance.choice import CovChoice
from .._covariance.expected import Expected
from .._inputs.aliases import DataLike, Params
from .._inputs.arguments import whole_number
from .._numerics.linalg import MAX_INFLATION, matmul, sandwich
from .._solving.linearisation import linearise, to_natural, value_of
from .._solving.problems import Problem
from .._solving.roughness import roughness_of
from .._solving.solution import Solution, Task, interior_solution
from .._solving.solve import input_status, sums_at
from .._solving.status import Status, first_status
from .inputs import read_inputs
from .method import Method
from .result import Fit, make_fit
from .weights import Weights


class Steps(Method):
    """`count` plain steps, with the `information` that a covariance of that kind inverts, or else Newton's."""

    count: int = eqx.field(static=True)
    information: Expected | None = None

    def solve(self, task: Task, covariance: Covariance) -> Solution:
        chart, passes = task.chart, task.objective.passes()

        def step(state: tuple[Array, Array], outside: Array) -> tuple[tuple[Array, Array], None]:
            u, status = state
            sums, known = sums_at(task, chart.natural(u), passes), jnp.array(True)
            finite = jnp.isfinite(value_of(task, sums) + jnp.sum(sums.score))
            if self.information is not None:
                bread, _, known = self.information.total(task, u)
                sums = sums._replace(bread=bread)
            score, inverse, inflation = linearise(task, u, sums, free_scale=False)
            if self.information is not None and not chart.is_identity:
                # The chart's curvature enters through the score, whose expectation is 0.
                _, inverse, inflation = linearise(task, u, sums._replace(score=0 * sums.score), free_scale=False)
            landing = u + matmul(inverse, score)
            status = first_status(
                (status != Status.OK.value, status),
                (~finite, outside),
                (~known | ~(inflation < MAX_INFLATION), Status.INDEFINITE),
                (~jnp.all(chart.inside(landing)), Status.OUTSIDE_DOMAIN),
            )
            return (landing, status), None

        outside = jnp.full(self.count, Status.OUTSIDE_DOMAIN.value).at[0].set(Status.INVALID_START.value)
        (u, status), _ = lax.scan(step, (jnp.asarray(task.start), input_status(task)), outside)
        theta = chart.natural(u)
        sums = sums_at(task, theta, passes)
        _, inverse, inflation = linearise(task, u, sums._replace(score=jnp.zeros_like(sums.score)), free_scale=False)
        inverse, value = to_natural(task, u, inverse), value_of(task, sums)
        status = first_status(
            (status != Status.OK.value, status),
            (~jnp.isfinite(value), Status.OUTSIDE_DOMAIN),
            (~(inflation < MAX_INFLATION), Status.BAD_VARIANCE),
        )
        solution = interior_solution(task, u, value, inverse, sandwich(inverse, passes.meat(theta)), status)
        if task.objective.program.switches is None:
            return solution
        regularity = roughness_of(task, theta).status(solution)
        return solution._replace(status=first_status((status != Status.OK.value, status), (True, regularity)))

    @property
    def reaches_root(self) -> bool:
        return False

    def describe(self) -> str:
        kind = "Newton" if self.information is None else "Fisher scoring"
        steps = "step" if self.count == 1 else "steps"
        return f"{self.count} {kind} {steps} from the start"


def one_step(
    problem: Problem,
    data: DataLike,
    init: Params,
    *,
    steps: int = 1,
    information: str = "observed",
    cov: CovChoice = None,
    weights: Weights | None = None,
) -> Fit:
    """Takes `steps` plain steps θ ← θ + I(θ)⁻¹·(mean score) from `init`, on the natural scale.

    From a √n-consistent `init`, one step is as efficient as the full estimate (Le Cam, 1956). I is the
    `"observed"` information (Newton) or the `"expected"` one (Fisher scoring). The covariance is evaluated
    where the last step lands. Indefinite information, or a landing outside the domain, is a failure.

    Args:
        problem: A `Model`, `Criterion`, `LeastSquares`, `Equations`, `Moments` or `Joint`.
        data: An array, a data frame, or a pytree of arrays with a row for each observation.
        init: The preliminary estimate, or a function of the data that gives it.
        steps: How many steps to take.
        information: `"observed"` or `"expected"`.
        cov: As for `fit`.
        weights: A `Frequency` or a `Sampling`.

    Returns:
        A `Fit` at the point where the last step lands.

    Examples:
        >>> import asympt as ap
        >>> mean = ap.Model(lambda mu, y: -0.5 * (y - mu) ** 2)
        >>> print(f"{ap.one_step(mean, [1.0, 2.0, 3.0, 6.0], 2.5).params:.2f}")
        3.00
    """
    steps = whole_number(steps, "steps")
    if information not in ("observed", "expected"):
        raise ValueError(f"`information` must be 'observed' or 'expected', not {information!r}.")
    inputs = read_inputs(problem, data, init, weights, None)
    scoring = Expected().bind(problem, inputs.table, inputs.task.objective) if information == "expected" else None
    return make_fit(Steps(steps, scoring), inputs, cov)
