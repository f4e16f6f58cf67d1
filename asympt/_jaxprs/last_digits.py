"""Finds the values of a trace whose last digit can show in a result, as that of log(8) does in `log(y) >= log(8)`."""

import enum
from collections.abc import Sequence

import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var, jaxprs_in_params

from .calls import plain_call, scan_operands, scan_results
from .indices import type_of
from .interpreter import AnyJaxpr, interpret, opened

# These turn an error of rounding into no more than an error of rounding. Any other operation may be a jump.
_CONTINUOUS = frozenset(
    """abs add add_any atan broadcast_in_dim concatenate copy cos digamma div dynamic_slice dynamic_update_slice erf
    erf_inv erfc exp expm1 gather integer_pow lgamma log log1p logistic max min mul neg optimization_barrier pad
    polygamma reduce_max reduce_min reduce_sum reshape rev select_n sin slice split square squeeze stack stop_gradient
    sub tan tanh transpose unstack""".split()  # noqa: SIM905
)
_TO_UNIFORM = frozenset({"shift_right_logical", "or", "bitcast_convert_type", "sub", "mul", "add"})
_ONE_TO_ONE = frozenset({"add", "div", "erf_inv", "exp", "log", "log1p", "mul", "neg", "reshape", "sub", "tan"})
_CALLS = frozenset({"jit", "closed_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call", "cond"})


class _Origin(enum.Enum):
    OTHER = enum.auto()
    # On the way from random bits to a uniform draw, which `jax.random.uniform` ends with a `max`.
    BITS = enum.auto()
    # A continuous draw, or what is computed from one in a way that leaves no chance of a round number.
    DRAW = enum.auto()
    LITERAL = enum.auto()


def _origins(jaxpr: AnyJaxpr, args: Sequence[_Origin], draws: set[Var]) -> list[_Origin]:
    """The origin of each result. Adds the draws among the values of `jaxpr` itself to `draws`."""

    def rule(eqn: JaxprEqn, operands: list[_Origin]) -> list[_Origin]:
        name, origin = eqn.primitive.name, _Origin.OTHER
        if (body := plain_call(eqn)) is not None:
            return _origins(body, operands, set())
        if name == "random_bits" or (_Origin.BITS in operands and name in _TO_UNIFORM):
            origin = _Origin.BITS
        elif _Origin.BITS in operands and name == "max" and type_of(eqn.outvars[0]).dtype == np.float64:
            origin = _Origin.DRAW
        elif _Origin.DRAW in operands and name in _ONE_TO_ONE:
            # A draw times a 0 of the data is round again.
            origin = _Origin.DRAW if name in ("add", "sub") or _Origin.OTHER not in operands else origin
        if origin is _Origin.DRAW:
            draws.update(eqn.outvars)
        return [origin] * len(eqn.outvars)

    return interpret(jaxpr, args, rule, lambda value, aval: _Origin.OTHER if aval.shape else _Origin.LITERAL)


def _hides_digits(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    if name == "reduce_sum":
        # The last digit of a sum depends on the order of its terms, and so on their number, in any case.
        return bool(type_of(eqn.outvars[0]).size < type_of(eqn.invars[0]).size)
    if name in ("eq", "ne", "lt", "gt", "le", "ge"):
        # These ask only whether a value is NaN or infinite.
        infinite = any(isinstance(var, Literal) and np.all(np.isinf(var.val)) for var in eqn.invars)
        return infinite or eqn.invars[0] is eqn.invars[1]
    return name in ("dot_general", "is_finite")


def _running_sums(scan: JaxprEqn) -> list[bool]:
    """Which results of a scan are a sum over its steps that no step looks at."""
    body = opened(scan.params["jaxpr"])
    states, (following, stacked) = scan_operands(scan, body.invars)[1], scan_results(scan, body.outvars)

    def is_sum(state: Var, result: Var | Literal) -> bool:
        readers = [eqn for eqn in body.eqns if any(var is state for var in eqn.invars)]
        added = len(readers) == 1 and readers[0].primitive.name == "add" and readers[0].outvars[0] is result
        return added and all(var is not state for var in body.outvars)

    return [*map(is_sum, states, following), *[False] * len(stacked)]


def _shown_operands(eqn: JaxprEqn, shown: Sequence[bool], found: set[Var]) -> list[bool]:
    name, count = eqn.primitive.name, len(eqn.invars)
    if _hides_digits(eqn):
        return [False] * count
    if name in _CONTINUOUS or (name == "convert_element_type" and eqn.params["new_dtype"] == np.float64):
        return [any(shown)] * count
    if name == "while":
        # Only the constants of its body cannot reach its test directly.
        _walk(eqn.params["cond_jaxpr"], None, found)
        first, body = eqn.params["cond_nconsts"], _walk(eqn.params["body_jaxpr"], None, found)
        return [True] * first + body[: eqn.params["body_nconsts"]] + [True] * len(shown)
    results = shown if name in _CALLS else [not flag for flag in _running_sums(eqn)] if name == "scan" else None
    inner = [_walk(body, results, found) for body in jaxprs_in_params(eqn.params)]
    if name in _CALLS or name == "scan":
        flags = [any(each) for each in zip(*inner, strict=True)]
        return [True] * (count - len(flags)) + flags
    return [True] * count


def _walk(jaxpr: AnyJaxpr, results: Sequence[bool] | None, found: set[Var]) -> list[bool]:
    """Which arguments show, if these results do, or by default all. Adds the values that show to `found`."""
    body = opened(jaxpr)
    results = [True] * len(body.outvars) if results is None else results
    shown = {var for var, flag in zip(body.outvars, results, strict=True) if flag and isinstance(var, Var)}
    for eqn in reversed(body.eqns):
        flags = _shown_operands(eqn, [var in shown for var in eqn.outvars], found)
        shown.update(var for var, flag in zip(eqn.invars, flags, strict=True) if flag and isinstance(var, Var))
    draws: set[Var] = set()
    count = len(body.constvars) + len(body.invars) - len(getattr(jaxpr, "consts", ()))
    _origins(jaxpr, [_Origin.OTHER] * count, draws)
    found |= shown - draws
    return [var in shown for var in body.invars]


def shown_exactly(jaxpr: AnyJaxpr) -> set[Var]:
    """The values that reach a result, a comparison or a rounding without going through a sum, and may be round."""
    found: set[Var] = set()
    _walk(jaxpr, None, found)
    return found
