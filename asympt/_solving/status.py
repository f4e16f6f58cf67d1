"""Why an estimate, or its errors, cannot be trusted."""

import enum
from typing import Any

import jax.numpy as jnp
from jax import Array


class Status(enum.IntEnum):
    """The verdict on a fit. From 1 to 9 the estimate is valid and some Wald errors are not; from 10, neither is."""

    OK = 0
    BOUNDARY = 1
    NOT_REGULAR = 2
    BAD_VARIANCE = 3
    NO_EXPECTATION = 4
    TIES = 5
    INVALID_DATA = 10
    INVALID_START = 11
    NOT_CONVERGED = 12
    NO_MAXIMUM = 13
    NO_ROOT = 14
    NOT_IDENTIFIED = 15
    INDEFINITE = 16
    OUTSIDE_DOMAIN = 17
    INACCURATE = 18
    FAILED = 19
    SINGULAR_MOMENTS = 20
    WRONG_DERIVATIVE = 21

    @property
    def message(self) -> str:
        return _MESSAGES[self]


_MESSAGES = {
    Status.OK: "The estimate and its errors are valid.",
    Status.BOUNDARY: "The estimate is on the boundary of its domain, where Wald errors do not apply. "
    "Use a likelihood-ratio test or a profile interval.",
    Status.NOT_REGULAR: "The estimate is not regular: the criterion is not quadratic around it, so Wald errors "
    "do not apply. Use a parametric bootstrap.",
    Status.BAD_VARIANCE: "The variance estimate is negative or undefined. Try another `cov`, or more clusters.",
    Status.NO_EXPECTATION: "The expected information could not be computed. Check that the density integrates "
    "to one over `support`, or use cov='observed'.",
    Status.TIES: "The data have ties at a kink of the function, as counts have at a median, so the density that the "
    "errors need does not exist. Use a bootstrap of the estimate, or a model for discrete data.",
    Status.INVALID_DATA: "The data or the weights have NaN, infinite or otherwise invalid values, such as an "
    "index that is negative or past the end of an array; or the padding of groups affects the result.",
    Status.INVALID_START: "The start is outside its domain, or the function is not finite there. Change `init`.",
    Status.NOT_CONVERGED: "The solver stopped before it reached a solution. Try another `init`, and declare "
    "`constraints` for parameters with a limited range.",
    Status.NO_MAXIMUM: "There is no finite maximum from this start: the criterion keeps rising, as it does for "
    "separated data or a collapsing mixture component. Drop, fix or penalise the parameter, or change `init`. "
    "Mind the sign: the function is maximised.",
    Status.NO_ROOT: "No root of the equations was found. Check that one exists, or try another `init`.",
    Status.NOT_IDENTIFIED: "The parameters are not identified: some combination of them has no effect. Remove a "
    "redundant column or parameter, or hold one with `fixed`. Centre a column whose spread is tiny beside its mean.",
    Status.INDEFINITE: "The information is singular or not positive definite, so there is no valid step. Use a "
    "better `init`, or information='expected'.",
    Status.OUTSIDE_DOMAIN: "The step landed outside the parameters' domain. Use a better `init`.",
    Status.INACCURATE: "A numerical integral in the function missed its tolerance, or a peak of its integrand. Give "
    "it more nodes, and check that the integrand has one peak.",
    Status.FAILED: "The estimator reported a failure, or returned a value that is not finite.",
    Status.SINGULAR_MOMENTS: "The covariance of the moments is singular, so it gives no weight matrix. Drop a moment "
    "that is a combination of the others, use more rows or clusters than moments, or pass steps=1.",
    Status.WRONG_DERIVATIVE: "JAX's derivative of the function disagrees with its differences, so it does not "
    "lead to the maximum. Check any custom derivative rule, and an ODE solver's tolerances. Solve an ODE that switches "
    "at a parameter in two pieces, and give a root that is found by bisection a final Newton step. If "
    "`stop_gradient` is meant to change the estimate, fit the gradient as ap.Equations.",
}


class FitWarning(UserWarning):
    """An estimate or its errors are not valid."""


def estimate_is_valid(status: Any) -> Any:
    return status < int(Status.INVALID_DATA)


def errors_by_parameter(status: Any) -> Any:
    """Whether the status concerns only some of the parameters, so that the others may have valid errors."""
    return (status == int(Status.BOUNDARY)) | (status == int(Status.BAD_VARIANCE))


def first_status(*cases: tuple[Any, Any]) -> Array:
    """The status paired with the first condition that holds, or OK."""
    status = jnp.int32(Status.OK)
    for condition, value in reversed(cases):
        status = jnp.where(condition, jnp.asarray(value, jnp.int32), status)
    return status
