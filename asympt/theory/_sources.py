"""Checks on the law that data are to come from, and on the sizes of samples from it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from .._fitting.inputs import is_start_function
from .._inputs.aliases import Params
from .._inputs.arguments import whole_number
from .._inputs.data import as_table
from .._laws.base import Law, Points
from .._laws.independent import as_law
from .._solving.problems import Problem


def given_law(law: Any) -> Law:
    if isinstance(law, Problem) or callable(law):
        raise TypeError("`law` must be a law such as model.at(theta), or a data set.")
    return as_law(law)


def start_under(init: Params, draw: Callable[[Array, int], Any], n: int) -> Any:
    """`init`, or if it is a function of the data, its value on one sample."""
    return as_table(draw(jax.random.key(0), n)).given_to(init) if is_start_function(init) else init


def require_random(law: Law, sizes: Sequence[int]) -> None:
    """Raises unless samples of these sizes are random and follow the law. Given rows are repeated in their order."""
    if isinstance(law, Points):
        raise ValueError("A data set is not random. Give a model or a law to draw from.")
    design = getattr(law, "covariates", None)
    if isinstance(design, Points) and any(n % design.n for n in sizes):
        raise ValueError(f"With a design of {design.n} rows, each sample size must be a multiple of {design.n}.")


def sample_sizes(n: Any, name: str, least: int = 1) -> list[int]:
    """One sample size or several, as an increasing list."""
    sizes = sorted({whole_number(size, name) for size in (n if np.ndim(n) else [n])})
    if len(sizes) < least:
        raise ValueError(f"`{name}` must hold at least {least} different sample sizes, not {n!r}.")
    return sizes
