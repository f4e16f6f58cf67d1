"""Which of JAX's operations work on each element apart, and which only move elements about."""

from jax.extend.core import JaxprEqn

from .interpreter import equations

ELEMENTWISE_FUNCTIONS = frozenset(
    {"sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"}
    | {"div", "rem", "pow", "sqrt", "rsqrt", "cbrt", "exp2", "expm1", "log2", "logistic", "one_minus_square"}
    | {"floor", "ceil", "round", "is_finite", "nextafter", "xor", "erf", "erfc", "erf_inv", "bessel_i0e", "bessel_i1e"}
    | {"lgamma", "digamma", "polygamma", "zeta", "igamma", "igammac", "igamma_grad_a", "regularized_incomplete_beta"}
    | {"sinpi", "cospi", "tanpi", "exp2m1", "log2p1", "fma", "fmuladd", "polynomial", "reduce_precision"}
    | {"shift_left", "shift_right_arithmetic", "shift_right_logical"}
)
_ELEMENTWISE = ELEMENTWISE_FUNCTIONS | (
    {"add", "add_any", "sub", "mul", "neg", "square", "integer_pow", "exp", "log", "log1p", "abs", "sign", "max", "min"}
    | {"lt", "le", "gt", "ge", "eq", "ne", "and", "or", "not", "clamp", "select_n", "convert_element_type"}
    | {"stop_gradient", "copy"}
)
# Each element of the result is an element of one of the float operands, or a filler.
MOVES = frozenset(
    {"broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "slice", "concatenate", "stack", "unstack", "split"}
    | {"gather", "dynamic_slice", "dynamic_update_slice", "scatter", "pad", "select_n", "copy"}
)


def is_elementwise(eqn: JaxprEqn) -> bool:
    """Whether each element of the results is made from the operands' elements at the same place."""
    if eqn.primitive.name not in ("jit", "custom_jvp_call"):
        return eqn.primitive.name in _ELEMENTWISE
    return all(
        inner.primitive.name in _ELEMENTWISE | {"jit", "custom_jvp_call"}
        or (inner.primitive.name == "broadcast_in_dim" and not inner.params["broadcast_dimensions"])
        for inner in equations(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"])
    )
