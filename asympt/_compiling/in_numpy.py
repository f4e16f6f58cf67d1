"""Runs a jaxpr one operation at a time in NumPy, for a call that would take far longer to compile than to run."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from .._jaxprs.calls import called_body, scan_operands, scan_results, while_operands
from .._jaxprs.interpreter import AnyJaxpr, bind, equations, interpret, opened
from .._jaxprs.numpy_rules import NUMPY_RULES

# Work is counted in operations on small arrays, of about 5 µs each. This many elements count as one more.
_ELEMENTS_PER_OPERATION = 3000
# An operation that has no rule in NumPy goes to JAX, at about this cost.
_IN_JAX = 10
# XLA compiles an equation in the time of some 250 operations, so a run that is abandoned adds at most half to that.
_BUDGET_PER_EQUATION = 120
# NumPy stores every intermediate array, which XLA does not. They may have this many elements in all.
_MAX_ELEMENTS = 2**23


class TooSlow(Exception):
    """Compiling would have been quicker."""


def budget_for(jaxpr: AnyJaxpr) -> float:
    """The work that NumPy may spend on `jaxpr`, or 0 if it must be compiled.

    So must all that draws random numbers, so that a key gives the same bits at every call.
    """
    eqns = list(equations(jaxpr))
    results: list[Any] = [var.aval for eqn in eqns for var in eqn.outvars]
    inputs = [var.aval for var in (*opened(jaxpr).constvars, *opened(jaxpr).invars)]
    if jaxpr.effects or any(eqn.primitive.name.startswith(("random_", "threefry")) for eqn in eqns):
        return 0
    if not all(isinstance(getattr(aval, "dtype", None), np.dtype) for aval in [*inputs, *results]):
        return 0
    if sum(math.prod(aval.shape) for aval in results) > _MAX_ELEMENTS:
        return 0
    return _BUDGET_PER_EQUATION * len(eqns)


def _as_array(value: Any, aval: Any) -> np.ndarray:
    return np.asarray(value, aval.dtype)


class _Run:
    def __init__(self, budget: float) -> None:
        self._left = budget

    def call(self, jaxpr: AnyJaxpr, args: Sequence[np.ndarray]) -> list[np.ndarray]:
        if self._left < 0:
            raise TooSlow
        return interpret(jaxpr, args, self._step, _as_array)

    def _step(self, eqn: JaxprEqn, args: list[np.ndarray]) -> list[np.ndarray]:
        rule = NUMPY_RULES.get(eqn.primitive.name)
        if rule is None or not all(arg.size for arg in args):
            return self._without_rule(eqn, args)
        found = rule(*args, **eqn.params)
        if eqn.primitive.multiple_results:
            return list(found)
        result = _as_array(found, eqn.outvars[0].aval)
        self._left -= 1 + result.size / _ELEMENTS_PER_OPERATION
        return [result]

    def _without_rule(self, eqn: JaxprEqn, args: list[np.ndarray]) -> list[np.ndarray]:
        name, params = eqn.primitive.name, eqn.params
        if (body := called_body(eqn)) is not None:
            return self.call(body, args)
        if name == "cond":
            branches = params["branches"]
            return self.call(branches[min(max(int(args[0]), 0), len(branches) - 1)], args[1:])
        if name == "while":
            for_test, for_body, state = while_operands(eqn, args)
            # Under `vmap` the test has a result for each member, and those that have finished keep their state.
            while (running := self.call(params["cond_jaxpr"], [*for_test, *state])[0]).any():
                moved = self.call(params["body_jaxpr"], [*for_body, *state])
                state = [np.where(running.T, new.T, old.T).T for new, old in zip(moved, state, strict=True)]
            return state
        if name == "scan" and params["length"]:
            return self._scan(eqn, args)
        self._left -= _IN_JAX
        return [np.asarray(result) for result in bind(eqn, *args)]

    def _scan(self, eqn: JaxprEqn, args: list[np.ndarray]) -> list[np.ndarray]:
        constants, carry, stepped = scan_operands(eqn, args)
        body, steps = eqn.params["jaxpr"], range(eqn.params["length"])
        if len(steps) * len(opened(body).eqns) > self._left:
            raise TooSlow
        avals: list[Any] = [var.aval for var in scan_results(eqn, eqn.outvars)[1]]
        stacked = [np.empty(aval.shape, aval.dtype) for aval in avals]
        for i in reversed(steps) if eqn.params["reverse"] else steps:
            carry, rows = scan_results(eqn, self.call(body, [*constants, *carry, *(x[i, ...] for x in stepped)]))
            for whole, row in zip(stacked, rows, strict=True):
                whole[i] = row
        return [*carry, *stacked]


def run_in_numpy(jaxpr: AnyJaxpr, args: Sequence[Any], budget: float) -> list[jax.Array]:
    """The results of `jaxpr`, whose constants come first in `args`. Raises `TooSlow` once the `budget` is spent."""
    with np.errstate(all="ignore"):
        results = _Run(budget).call(jaxpr, [np.asarray(arg) for arg in args])
    # Copies, because a result may be a view of an argument that the caller goes on to change.
    return list(jax.device_put([np.array(result) for result in results]))
