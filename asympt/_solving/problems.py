"""The kinds of problem that a user can pose."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal

import equinox as eqx

Form = Literal["maximand", "residual", "equations", "moments"]


class Problem(eqx.Module):
    """A function of the parameters and the data, and the parameters' constraints."""

    function: Callable[..., Any] = eqx.field(static=True)
    constraints: Any

    form: ClassVar[Form] = "maximand"
    role: ClassVar[str]
    default_cov: ClassVar[str] = "sandwich"
    is_likelihood: ClassVar[bool] = False
    whole_sample: ClassVar[bool] = False

    def __check_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"The {self.role} must be a function of (theta, row), not {self.function!r}.")

    def notes(self, fit: Any) -> list[str]:
        """Further lines for the foot of a fit's summary."""
        return []


class Criterion(Problem):
    """An M-estimator: θ̂ maximises Σ m(θ, rowᵢ). The default covariance is the sandwich.

    Huber (1967), *The behavior of maximum likelihood estimates under nonstandard conditions*.
    """

    role: ClassVar[str] = "criterion"

    def __init__(self, m: Callable[..., Any], *, constraints: Any = None) -> None:
        self.function, self.constraints = m, constraints


class LeastSquares(Problem):
    """θ̂ minimises Σ residual(θ, rowᵢ)². A row may have a vector of residuals.

    The default covariance is the sandwich; `cov="classical"` is RSS/(n − k)·(JᵀJ)⁻¹.
    """

    form: ClassVar[Form] = "residual"
    role: ClassVar[str] = "residual function"

    def __init__(self, residual: Callable[..., Any], *, constraints: Any = None) -> None:
        self.function, self.constraints = residual, constraints


class Equations(Problem):
    """A Z-estimator: θ̂ solves Σ psi(θ, rowᵢ) = 0, with as many equations as parameters.

    `psi` returns a vector, or a tuple or dict of pieces that are joined. The covariance is the sandwich
    A⁻¹BA⁻ᵀ, where A need not be symmetric. Stefanski and Boos (2002), *The calculus of M-estimation*.
    """

    form: ClassVar[Form] = "equations"
    role: ClassVar[str] = "estimating function"

    def __init__(self, psi: Callable[..., Any], *, constraints: Any = None) -> None:
        self.function, self.constraints = psi, constraints


class Joint(Problem):
    """A likelihood for dependent data: `terms(theta, data)` gives all of its terms from the whole sample."""

    role: ClassVar[str] = "function of terms"
    default_cov: ClassVar[str] = "observed"
    is_likelihood: ClassVar[bool] = True
    whole_sample: ClassVar[bool] = True

    def __init__(self, terms: Callable[..., Any], *, constraints: Any = None) -> None:
        self.function, self.constraints = terms, constraints
