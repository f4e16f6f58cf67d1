"""What a user gives to define a parametric model."""

from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx

from .._inputs.aliases import ColumnName
from .._solving.problems import Problem
from .aliases import Support


class Definition(Problem):
    """A log-density with its `support`, `response` and `sample`. `Model` adds what can be done with them."""

    support: Support
    response: ColumnName | tuple[ColumnName, ...] | None = eqx.field(static=True)
    sample: Callable[..., Any] | None = eqx.field(static=True)

    role: ClassVar[str] = "log-density"
    default_cov: ClassVar[str] = "observed"
    is_likelihood: ClassVar[bool] = True

    @property
    def logpdf(self) -> Callable[..., Any]:
        return self.function

    @property
    def responses(self) -> tuple[Any, ...]:
        return self.response if isinstance(self.response, tuple) else (self.response,)

    @property
    def is_integrable(self) -> bool:
        """Whether the log-density and the support describe one number."""
        return self.support is not None and not isinstance(self.response, tuple)
