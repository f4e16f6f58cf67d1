"""Finds the operation in a trace that first turns finite numbers into NaN or infinity."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Literal

from .._jaxprs.interpreter import bind

_CAUSES = {
    "log": "the log of a number that is not positive",
    "log1p": "log1p of a number that is not above -1",
    "sqrt": "the square root of a negative number",
    "rsqrt": "a division by the square root of a number that is not positive",
    "div": "a division by zero",
    "integer_pow": "a division by zero, or a power that overflows",
    "pow": "a power of a negative number or of zero, or one that overflows",
    "exp": "an overflow of exp",
    "lgamma": "the gamma function at zero or a negative whole number",
    "cholesky": "a matrix that is not positive definite",
}


def _is_finite(value: Any) -> bool:
    return getattr(value, "dtype", None) != np.float64 or bool(np.isfinite(value).all())


def _run(jaxpr: Any, values: Sequence[Any], causes: Sequence[str | None], line: str) -> list[tuple[Any, str | None]]:
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], zip(values, causes, strict=True), strict=True))

    def read(var: Any) -> tuple[Any, str | None]:
        return (var.val, None) if isinstance(var, Literal) else known[var]

    for eqn in jaxpr.eqns:
        args, blamed = [read(v)[0] for v in eqn.invars], [read(v)[1] for v in eqn.invars]
        name, here = eqn.primitive.name, line or source_info_util.summarize(eqn.source_info)
        if name == "jit" and not eqn.params["jaxpr"].consts:
            # A library's own lines are cached from whichever caller came first.
            results = _run(getattr(eqn.params["jaxpr"], "jaxpr", eqn.params["jaxpr"]), args, blamed, here)
        else:
            if name == "select_n" and np.ndim(args[0]) == 0:
                blamed = [blamed[1 + int(args[0])]]
            own = _CAUSES.get(name, "a value outside the function's range" if name == "select_n" else f"`{name}`")
            cause = next(filter(None, blamed), own + f", at {here}" * bool(here))
            results = [(value, None if _is_finite(value) else cause) for value in bind(eqn, *args)]
        known |= zip(eqn.outvars, results, strict=True)
    return [read(var) for var in jaxpr.outvars]


def first_fault(jaxpr: Any, args: Sequence[Any]) -> str | None:
    """In words, what made the first result of `jaxpr` not finite. It runs one operation at a time."""
    return _run(jaxpr, args, [None] * len(args), "")[0][1]
