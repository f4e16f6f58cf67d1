"""White's test that a model's two information matrices agree."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._compiling.staging import staged
from .._derivatives.sums import weigh
from .._derivatives.tracing import Inputs
from .._fitting.result import Fit
from .._inputs.layout import not_found
from .._integration.quadrature import Integrand, nodes
from .._laws.aliases import Given
from .._laws.density import Density, make_density, table_with_response
from .._laws.model import Model
from .._numerics.chunks import scan_rows
from .._numerics.linalg import positive_inverse, with_identity
from .._solving.prepare import require_unchanged
from .._solving.roughness import is_kinked
from .._solving.status import Status, first_status
from .fitted import Fitted, as_fitted, over_batches, working_metric
from .references import chi2_tail
from .result import Fault, Test, announced, make_test

# The indicators' variance has about d⁴/4 entries.
_MAX_PARAMETERS = 40
_VARIANCES = ("expected", "opg")


def _indicators(fitted: Fitted, program: Any, axes: Array, inputs: Inputs) -> Array:
    """A row's score s, then the lower triangle of s·sᵀ plus its Hessian, along `axes`."""

    def term(v: Array) -> Array:
        return program.term(program.chart.natural(fitted.solution.point + axes @ v), inputs)

    hessian, score = jax.jacfwd(lambda v: (jax.grad(term)(v),) * 2, has_aux=True)(jnp.zeros(len(axes)))
    return jnp.concatenate([score, (hessian + jnp.outer(score, score))[np.tril_indices(len(axes))]])


def _expected_products(fitted: Fitted, density: Density, given: tuple[Array, ...], axes: Array) -> tuple[Array, Array]:
    """The sum over rows of the indicators' second moments under the fitted model, and how many integrals failed."""
    objective = fitted.task.objective

    def of_row(given: Given) -> tuple[Array, Array, Array]:
        at = lambda y: _indicators(fitted, density.program, axes, density.inputs(given, y))
        guide = Integrand(lambda y: 1 + jnp.sum(at(y) ** 2)[None], 1e-10, 60)
        x, weights, integral = nodes(density.measure(fitted.solution.theta, given), guide)
        return (
            jnp.where(weights[:, None] != 0, jax.vmap(at)(x), 0.0),
            weights,
            integral.normalised & jnp.all(integral.accurate),
        )

    def of_rows(given: Given, weights: Array) -> tuple[tuple[Array, Array], tuple[()]]:
        values, shares, fine = jax.vmap(of_row)(given) if given else jax.tree.map(lambda x: x[None], of_row(()))
        values = values.reshape(-1, values.shape[-1])
        return (weigh(values, weigh(shares, weights).ravel()).T @ values, jnp.sum(~fine & (weights != 0))), ()

    if not given:
        return of_rows((), objective.mass[None])[0]
    n = len(given[0])
    return scan_rows(of_rows, given, jnp.ones(n) if objective.weights is None else objective.weights[:n], 16)[0]


@staged
def _test(fitted: Fitted, density: Density | None, given: tuple[Array, ...]) -> Test:
    task, objective, size = fitted.task, fitted.task.objective, fitted.task.chart.size
    # Along these axes a row has unit information, so that a negligible variance can be told from a small unit.
    root = jnp.linalg.cholesky(with_identity(working_metric(fitted) * objective.mass, task.movable))
    axes = jnp.where(task.movable[:, None], root, 0.0)

    def of_part(part: Any) -> tuple[Array, Array]:
        rows = part.map_calls(functools.partial(_indicators, fitted, objective.program, axes))
        return jnp.sum(weigh(rows, part.weights), 0), part.gram(rows)

    total, products = objective.in_chunks(of_part, size**2)
    products, failures = (products, 0) if density is None else _expected_products(fitted, density, given, axes)
    # Estimating θ removes the part of the indicators that the score explains.
    slopes = products[size:, :size] @ positive_inverse(with_identity(products[:size, :size], task.movable))[0]
    eigenvalues, vectors = jnp.linalg.eigh(products[size:, size:] - slopes @ products[:size, size:])
    kept = eigenvalues > 1e-7 * objective.mass
    statistic = jnp.sum(jnp.where(kept, ((total[size:] - slopes @ total[:size]) @ vectors) ** 2 / eigenvalues, 0.0))
    df = jnp.sum(kept)
    reason = first_status(
        (fitted.code != Status.OK.value, fitted.code),
        (failures > 0, Fault.NO_MOMENTS),
        (jnp.isnan(jnp.sum(eigenvalues)), Fault.SINGULAR),
        (df == 0, Fault.NO_VARIATION),
    )
    return make_test("Information-matrix test", statistic, df, chi2_tail(statistic, df), reason)


@over_batches
def information_matrix_test(fit: Fit, *, variance: str = "expected") -> Test:
    """White's (1982) test of misspecification: whether Σ(sᵢsᵢᵀ + ∂sᵢ/∂θ) is zero, as a right model makes it.

    The statistic is the quadratic form in its distinct entries, and `df` counts those that the scores do not
    determine. Their variance is an integral over the fitted model's `support`; for a normal sample that gives
    Jarque and Bera's test. `variance="opg"` takes it from the data instead (Lancaster, 1984). That version
    rejects far too often even with thousands of rows, so refer it to `bootstrap_test`.

    Args:
        fit: The fit of a `Model`.
        variance: `"expected"` or `"opg"`.

    Returns:
        A `Test`.

    Examples:
        >>> import asympt as ap
        >>> mean = ap.Model(lambda mu, y: -0.5 * (y - mu) ** 2 - 0.9189385332046727, support=ap.real)
        >>> fit = ap.fit(mean, [1.0, 2.0, 3.0, 6.0], 0.0)
        >>> print(f"{ap.information_matrix_test(fit).statistic:.1f}")
        12.5
    """
    fitted, model = as_fitted(fit, "The information-matrix test"), fit.inputs.problem
    objective = fitted.task.objective
    if variance not in _VARIANCES:
        raise ValueError(not_found(variance, _VARIANCES, "variance"))
    if not isinstance(model, Model) or objective.sampling:
        raise ValueError("The information-matrix test needs an ap.Model of independent rows, without sampling weights.")
    require_unchanged(objective.program, objective.captured, "The information-matrix test")
    if is_kinked(fitted.task, fitted.solution.theta):
        raise ValueError("The information-matrix test needs a log-density without kinks in its parameters.")
    if fit.layout.size > _MAX_PARAMETERS:
        raise ValueError(
            f"The information-matrix test is limited to {_MAX_PARAMETERS} parameters, not {fit.layout.size}."
        )
    if variance == "opg":
        return announced(_test(fitted, None, ()))
    if not model.is_integrable:
        raise ValueError(
            "The information-matrix test integrates over the model, so it needs the `support` of a single response. "
            "Otherwise use variance='opg', with ap.bootstrap_test for its p-value."
        )
    table = table_with_response(model, fit.inputs.table)
    density = make_density(model, fit.layout, table, "The information-matrix test")
    return announced(_test(fitted, density, density.read(table)))
