"""The kinds of problem that a user can pose."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp

from .._compiling.record import Record
from .._inputs.aliases import Constraints, Params, Row
from .._inputs.data import Table
from .goals import MAXIMUM, MOMENTS, ROOT, SQUARES, Goal


class Problem(Record):
    """A function of the parameters and the data, and the parameters' constraints."""

    function: Callable[..., Any] = eqx.field(static=True)
    constraints: Constraints

    goal: ClassVar[Goal] = MAXIMUM
    role: ClassVar[str]
    default_cov: ClassVar[str] = "sandwich"
    is_likelihood: ClassVar[bool] = False
    whole_sample: ClassVar[bool] = False

    def __check_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"The {self.role} must be a function of (theta, row), not {self.function!r}.")

    def check_data(self, table: Table) -> None:
        """Raises if the data do not suit this kind of problem."""

    def check_frequencies(self) -> None:
        """Raises if a weight cannot stand for repeated rows in this kind of problem."""

    def notes(self, fit: Any) -> list[str]:
        """Further lines for the foot of a fit's summary."""
        return []


class Criterion(Problem):
    """An M-estimator: θ̂ maximises Σ m(θ, rowᵢ). The default covariance is the sandwich.

    Huber (1967), *The behavior of maximum likelihood estimates under nonstandard conditions*.

    Args:
        m: The function of (theta, row) that is maximised.
        constraints: A domain such as `ap.positive`, or a pytree of domains by parameter.

    Examples:
        >>> import asympt as ap
        >>> fit = ap.fit(ap.Criterion(lambda mu, y: -((y - mu) ** 2)), [1.0, 2.0, 3.0, 6.0], 0.0)
        >>> print(f"{fit.params:.3f} {fit.se:.3f}")
        3.000 0.935
    """

    role: ClassVar[str] = "criterion"

    def __init__(self, m: Callable[..., Any], *, constraints: Constraints = None) -> None:
        self.function, self.constraints = m, constraints


class LeastSquares(Problem):
    """θ̂ minimises Σ residual(θ, rowᵢ)². A row may have a vector of residuals.

    The default covariance is the sandwich; `cov="classical"` is RSS/(n − k)·(JᵀJ)⁻¹.

    Args:
        residual: A function of (theta, row).
        constraints: A domain such as `ap.positive`, or a pytree of domains by parameter.

    Examples:
        >>> import asympt as ap
        >>> fit = ap.fit(ap.LeastSquares(lambda mu, y: y - mu), [1.0, 2.0, 3.0, 6.0], 0.0, cov="classical")
        >>> print(f"{fit.params:.3f} {fit.se:.3f}")
        3.000 1.080
    """

    goal: ClassVar[Goal] = SQUARES
    role: ClassVar[str] = "residual function"

    def __init__(self, residual: Callable[..., Any], *, constraints: Constraints = None) -> None:
        self.function, self.constraints = residual, constraints


class Equations(Problem):
    """A Z-estimator: θ̂ solves Σ psi(θ, rowᵢ) = 0, with as many equations as parameters.

    `psi` returns a vector, or a tuple or dict of pieces that are joined. The covariance is the sandwich
    A⁻¹BA⁻ᵀ, where A need not be symmetric. Stefanski and Boos (2002), *The calculus of M-estimation*.

    Args:
        psi: A function of (theta, row).
        constraints: A domain such as `ap.positive`, or a pytree of domains by parameter.

    Examples:
        >>> import asympt as ap
        >>> fit = ap.fit(ap.Equations(lambda mu, y: y - mu), [1.0, 2.0, 3.0, 6.0], 0.0)
        >>> print(f"{fit.params:.3f} {fit.se:.3f}")
        3.000 0.935
    """

    goal: ClassVar[Goal] = ROOT
    role: ClassVar[str] = "estimating function"

    def __init__(self, psi: Callable[..., Any], *, constraints: Constraints = None) -> None:
        self.function, self.constraints = psi, constraints


def _joined(pieces: Any) -> jax.Array:
    return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(pieces)]).astype(float)


def _residual_and_instruments(residual: Callable[..., Any], instruments: Any, theta: Params, row: Row) -> jax.Array:
    value = _joined(residual(theta, row))
    if len(value) != 1:
        raise ValueError(f"with `instruments` it must return one residual, not {len(value)}")
    names = instruments if isinstance(instruments, tuple) else (instruments,)
    return _joined([value, instruments(row) if callable(instruments) else [row[name] for name in names]])


def _instrumented(parts: Callable[..., jax.Array], theta: Params, row: Row) -> jax.Array:
    values = parts(theta, row)
    return values[0] * values[1:]


class Moments(Problem):
    """The generalised method of moments: θ̂ minimises ḡ(θ)ᵀWḡ(θ), where ḡ is the mean of g(θ, rowᵢ).

    `weight` is the first step's W: a matrix, a function of the data that gives one, or by default the
    identity. Later steps use W = S⁻¹, where S is the covariance of the moments under the fit's `cov`, taken
    about each moment's own mean if `centred`. `steps` is 1, 2, `"iterated"` (until θ̂ stops moving) or
    `"continuous"` (S moves with θ inside the minimisation). After more than one step the covariance is
    (GᵀS⁻¹G)⁻¹/n, with the Jacobian G and S both at θ̂.

    With `instruments` (a column name, several, or a function of the row), `g` returns one residual, the
    moments are the instruments times it, and the first step is two-stage least squares.

    Hansen (1982), *Large sample properties of generalized method of moments estimators*; Hansen, Heaton and
    Yaron (1996), *Finite-sample properties of some alternative GMM estimators*.

    Args:
        g: A function of (theta, row) that gives the moments, or with `instruments` one residual.
        constraints: A domain such as `ap.positive`, or a pytree of domains by parameter.
        weight: The first step's weight matrix.
        steps: 1, 2, `"iterated"` or `"continuous"`.
        centred: Whether the moments' covariance is taken about their means.
        instruments: What the residual is uncorrelated with.

    Examples:
        >>> import asympt as ap
        >>> common = ap.Moments(lambda mu, row: (row["a"] - mu, row["b"] - mu), steps=1)
        >>> fit = ap.fit(common, {"a": [1.0, 2.0, 6.0], "b": [5.0, 3.0, 7.0]}, 0.0)
        >>> print(f"{fit.params:.2f}")
        4.00
    """

    weight: Any
    steps: int | str = eqx.field(static=True)
    centred: bool = eqx.field(static=True)
    # The residual and then the instruments of a row, if the moments were given in that form.
    parts: Callable[..., Any] | None = eqx.field(static=True)

    goal: ClassVar[Goal] = MOMENTS
    role: ClassVar[str] = "moment function"

    def __init__(
        self,
        g: Callable[..., Any],
        *,
        constraints: Constraints = None,
        weight: Any = None,
        steps: int | str = 2,
        centred: bool = True,
        instruments: Any = None,
    ) -> None:
        if steps not in (1, 2, "iterated", "continuous"):
            raise ValueError(f"`steps` must be 1, 2, 'iterated' or 'continuous', not {steps!r}.")
        self.constraints, self.weight, self.steps, self.centred = constraints, weight, steps, bool(centred)
        if instruments is None or not callable(g):
            self.function, self.parts = g, None
            return
        if hasattr(instruments, "shape"):
            raise TypeError("`instruments` must be column names or a function of the row. Put the array in the data.")
        names = tuple(instruments) if isinstance(instruments, list) else instruments
        self.parts = functools.partial(_residual_and_instruments, g, names)
        self.function = functools.partial(_instrumented, self.parts)


class Joint(Problem):
    """A likelihood for dependent data: `terms(theta, data)` gives all of its terms from the whole sample.

    Robust errors are given where the terms are those of independent rows, or of a series given its past, and
    clustered errors where each term depends only on its own cluster. Both are checked on the data. Where rows are
    independent cases that share their terms, as in Cox's risk sets, write `terms(theta, data, weights)` and
    let row j enter the other rows' terms with the weight wⱼ. The likelihood is then Σ wᵢ·termᵢ(θ, w), and row
    i's score is the derivative of the total score in wᵢ. Lin and Wei (1989), *The robust inference for the Cox
    proportional hazards model*.

    Args:
        terms: A function of (theta, data), or of (theta, data, weights), that gives a vector of terms.
        constraints: A domain such as `ap.positive`, or a pytree of domains by parameter.

    Examples:
        >>> import asympt as ap
        >>> ar1 = ap.Joint(lambda phi, y: -0.5 * (y[1:] - phi * y[:-1]) ** 2)
        >>> fit = ap.fit(ar1, [2.0, 1.0, 2.0, 0.0], 0.0)
        >>> print(f"{fit.params:.3f} {fit.se:.3f}")
        0.444 0.333
    """

    role: ClassVar[str] = "function of terms"
    default_cov: ClassVar[str] = "observed"
    is_likelihood: ClassVar[bool] = True
    whole_sample: ClassVar[bool] = True

    def __init__(self, terms: Callable[..., Any], *, constraints: Constraints = None) -> None:
        self.function, self.constraints = terms, constraints


def takes_case_weights(problem: Any) -> bool:
    if not getattr(problem, "whole_sample", False):
        return False
    parameter = inspect.signature(problem.function).parameters.get("weights")
    # A default value is the function's own business, such as a kernel bound by `functools.partial`.
    return parameter is not None and (parameter.default is parameter.empty or parameter.default is None)
