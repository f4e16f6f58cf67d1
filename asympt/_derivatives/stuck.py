"""Gives derivatives of 0 to values that are stuck at 0 or ∞ whatever θ is, as (0/scale)**shape and (∞ − μ)/σ are.

The chain rule gives them 0·∞, which is NaN. Which elements are stuck follows from the data alone, so it is tracked
beside the values. A value is held still only where it leaves the operations that keep it stuck, and a function
that would then be infinite anyway is left as it is.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from .._jaxprs.bodies import bodies, with_bodies
from .._jaxprs.calls import plain_call
from .._jaxprs.elementwise import MOVES, is_elementwise
from .._jaxprs.interpreter import AnyJaxpr, bind, interpret, opened
from .._jaxprs.markers import is_held_constant
from .._jaxprs.origins import is_special_function, located
from .._jaxprs.smooth_operations import is_known_whole

# What an element is stuck at. EITHER is 0 or ∞, by the sign of something that moves.
ZERO, INFINITE, EITHER = "zero", "infinite", "either"
_SAME = {ZERO: ZERO, INFINITE: INFINITE, EITHER: EITHER}
_INVERSE = {ZERO: INFINITE, INFINITE: ZERO, EITHER: EITHER}
# For each operand of an operation, what a stuck operand makes of the result.
_PASSED_ON: dict[str, list[dict[str, str]]] = {
    **{name: [_SAME] for name in ("neg", "abs", "square", "integer_pow", "sqrt", "cbrt", "convert_element_type")},
    **{name: [{INFINITE: INFINITE}] * 2 for name in ("add", "add_any", "sub")},
    "mul": [_SAME, _SAME],
    "div": [_SAME, _INVERSE],
    "rsqrt": [_INVERSE],
    "log": [dict.fromkeys(_SAME, INFINITE)],
    "log1p": [_SAME],
    "expm1": [{ZERO: ZERO}],
    "exp": [{INFINITE: EITHER}],
    "pow": [dict.fromkeys(_SAME, EITHER), {}],
}
_LINEAR = frozenset({"neg", "abs", "convert_element_type", "add", "add_any", "sub"})
_SINGULAR_AT_ZERO = frozenset(
    {"sqrt", "cbrt", "rsqrt", "log", "pow", "igamma", "igammac", "regularized_incomplete_beta"}
)
# JAX's special functions that are 0 with their first argument, and have no derivative there.
_ZERO_AT_ZERO = ("xlogy", "xlog1py", "_xlogx")
# These make ∞ of finite numbers that data are likely to hold.
_WITH_POLES = frozenset({"log", "log1p", "div", "rsqrt", "pow", "atanh", "erf_inv", "custom_jvp_call"})


class _Stuck(NamedTuple):
    """Some elements of an array. If they are `spoiled`, their derivatives may be NaN."""

    mask: Any
    spoiled: bool = False


class _Value(NamedTuple):
    array: Any
    moving: bool
    stuck: dict[str, _Stuck]


@jax.jit
def _smooth_hold(mask: Array, x: Array) -> Array:
    return lax.select(mask, lax.stop_gradient(x), x)


def is_hold(eqn: JaxprEqn) -> bool:
    return bool(eqn.params.get("name") == "_smooth_hold")


class _Tracker:
    """Counts in `holds` the values that must be held still. Unless `real`, it computes no arrays, and so is quick."""

    def __init__(self, real: bool) -> None:
        self._real, self.holds = real, 0

    def _compute(self, fn: Callable[..., Any], *args: Any) -> Any:
        return fn(*args) if self._real else None

    def fixed(self, array: Any, aval: Any, kinds: Iterable[str]) -> _Value:
        """A value that is free of θ, and some of whose elements may be of these `kinds`."""
        tests = {ZERO: lambda x: jnp.equal(x, 0), INFINITE: jnp.isinf}
        is_float = getattr(aval, "dtype", None) == np.float64
        return _Value(array, False, {kind: _Stuck(self._compute(tests[kind], array)) for kind in kinds if is_float})

    def _constant(self, value: Any, aval: Any) -> _Value:
        if isinstance(value, jax.core.Tracer) or getattr(aval, "dtype", None) != np.float64:
            return self.fixed(value, aval, [ZERO, INFINITE])
        found = {ZERO: np.any(np.asarray(value) == 0), INFINITE: np.any(np.isinf(np.asarray(value)))}
        return self.fixed(value, aval, [kind for kind in found if found[kind]])

    def _any_of(self, parts: Sequence[_Stuck], shape: Sequence[int]) -> _Stuck:
        union = lambda: functools.reduce(jnp.logical_or, [jnp.broadcast_to(part.mask, shape) for part in parts])
        return _Stuck(self._compute(union), any(part.spoiled for part in parts))

    def _held(self, value: _Value, parts: Sequence[_Stuck]) -> _Value:
        if not parts:
            return value
        self.holds += 1
        hold = lambda: _smooth_hold(self._any_of(parts, jnp.shape(value.array)).mask, value.array)
        return value._replace(array=self._compute(hold))

    def cleaned(self, value: _Value, kinds: Iterable[str] = _SAME) -> _Value:
        """The value with its spoiled elements of these `kinds` held still."""
        spoiled = {kind: value.stuck[kind] for kind in kinds if kind in value.stuck and value.stuck[kind].spoiled}
        stuck = value.stuck | {kind: _Stuck(part.mask) for kind, part in spoiled.items()}
        return self._held(value, list(spoiled.values()))._replace(stuck=stuck)

    def call(self, jaxpr: AnyJaxpr, args: Sequence[_Value]) -> list[_Value]:
        return interpret(jaxpr, args, located(self._step), self._constant)

    def _bind(self, eqn: JaxprEqn, values: Sequence[_Value]) -> list[Any]:
        return bind(eqn, *(value.array for value in values)) if self._real else [None] * len(eqn.outvars)

    def _step(self, eqn: JaxprEqn, values: list[_Value]) -> list[_Value]:
        name, body = eqn.primitive.name, plain_call(eqn)
        if not any(value.moving for value in values):
            return self._fixed_results(eqn, values)
        if body is not None and not is_held_constant(eqn) and not is_known_whole(eqn):
            before, results = self.holds, interpret(body, values, self._step, self._constant)
            if self.holds > before:
                return results
            # The call stays whole, so that it can still be recognised.
            return [result._replace(array=x) for result, x in zip(results, self._bind(eqn, values), strict=True)]
        aval: Any = eqn.outvars[0].aval if eqn.outvars else None
        is_float = getattr(aval, "dtype", None) == np.float64
        if name in MOVES and is_float:
            return self._moved(eqn, values)
        if body is None and name != "custom_jvp_call" and is_elementwise(eqn):
            if is_float and name not in ("stop_gradient", "sign"):
                return [self._elementwise(eqn, values, aval.shape)]
            return [_Value(x, True, {}) for x in self._bind(eqn, values)]
        values = [self.cleaned(value) for value in values]
        results = self._bind(self._with_holds_inside(eqn, values), values)
        if ZERO in values[0].stuck and any(is_special_function(eqn, name) for name in _ZERO_AT_ZERO):
            return [self._held(_Value(results[0], True, {}), [values[0].stuck[ZERO]])]
        return [_Value(x, True, self._zero_sums(eqn, values) if is_float else {}) for x in results]

    def _fixed_results(self, eqn: JaxprEqn, values: list[_Value]) -> list[_Value]:
        name, body = eqn.primitive.name, plain_call(eqn)
        has = lambda kind, among: any(kind in value.stuck for value in among)
        if body is not None:
            inner = _Tracker(real=False).call(body, values)
            kinds = [list(value.stuck) for value in inner]
        elif name in MOVES or (name == "convert_element_type" and _is_float(eqn.invars[0])):
            kinds = [[kind for kind in (ZERO, INFINITE) if has(kind, values) or (name, kind) == ("pad", ZERO)]]
        else:
            pole = name in _WITH_POLES or (name == "integer_pow" and eqn.params["y"] < 0)
            pole &= name != "div" or ZERO in values[1].stuck
            kinds = [[ZERO, INFINITE] if pole or has(INFINITE, values) else [ZERO]]
        kinds = kinds if body is not None else kinds * len(eqn.outvars)
        return list(map(self.fixed, self._bind(eqn, values), (var.aval for var in eqn.outvars), kinds))

    def _moved(self, eqn: JaxprEqn, values: list[_Value]) -> list[_Value]:
        """The masks are moved as the elements are."""

        def masks(kind: str) -> list[Array]:
            def operand(var: Any, value: _Value) -> Any:
                mask = value.stuck[kind].mask if kind in value.stuck else False
                return jnp.broadcast_to(jnp.asarray(mask, float), var.aval.shape) if _is_float(var) else value.array

            return [x == 1 for x in bind(eqn, *map(operand, eqn.invars, values))]

        results = [_Value(x, True, {}) for x in self._bind(eqn, values)]
        for kind in _SAME:
            if parts := [value.stuck[kind] for value in values if kind in value.stuck]:
                for result, mask in zip(results, self._compute(masks, kind) or [None] * len(results), strict=True):
                    result.stuck[kind] = _Stuck(mask, any(part.spoiled for part in parts))
        return results

    def _elementwise(self, eqn: JaxprEqn, values: list[_Value], shape: Sequence[int]) -> _Value:
        name = eqn.primitive.name
        inverts = name == "integer_pow" and eqn.params["y"] < 0
        rules = [_INVERSE] if inverts else _PASSED_ON.get(name, [{}] * len(values))
        passed: dict[str, list[_Stuck]] = {}
        ended: list[_Stuck] = []
        operands = []
        for position, (value, rule) in enumerate(zip(values, rules, strict=True)):
            others_move = any(other.moving for i, other in enumerate(values) if i != position)
            singular = name in _SINGULAR_AT_ZERO or inverts or (name, position) == ("div", 1)
            is_function_of_it = value.moving and not others_move and name not in _LINEAR | {"max", "min", "clamp"}
            taken = []
            for kind, part in value.stuck.items():
                scaled = (name == "mul" or (name, position) == ("div", 0)) and not others_move
                spoils = singular if kind == ZERO else name not in _LINEAR and not scaled
                if kind in rule:
                    passed.setdefault(rule[kind], []).append(_Stuck(part.mask, part.spoiled or spoils))
                elif is_function_of_it and (spoils or part.spoiled):
                    ended.append(part)
                else:
                    taken.append(kind)
            operands.append(self.cleaned(value, taken))
        if name in ("add", "add_any", "sub", "max", "min") and all(ZERO in value.stuck for value in values):
            passed[ZERO] = [self._both(ZERO, operands, shape)]
        if name == "clamp" and ZERO in values[0].stuck and ZERO in values[1].stuck:
            passed[ZERO] = [self._both(ZERO, operands[:2], shape)]
        if name == "clamp" and INFINITE in values[1].stuck and INFINITE in values[2].stuck:
            passed[INFINITE] = [self._both(INFINITE, operands[1:], shape)]
        stuck = {kind: self._any_of(parts, shape) for kind, parts in passed.items()}
        return self._held(_Value(self._bind(eqn, operands)[0], True, stuck), ended)

    def _both(self, kind: str, pair: Sequence[_Value], shape: Sequence[int]) -> _Stuck:
        a, b = pair
        both = lambda: jnp.broadcast_to(a.stuck[kind].mask, shape) & jnp.broadcast_to(b.stuck[kind].mask, shape)
        return _Stuck(self._compute(both))

    def _zero_sums(self, eqn: JaxprEqn, values: list[_Value]) -> dict[str, _Stuck]:
        """Sums, and sums of products, that have no term but zeros."""
        if eqn.primitive.name not in ("reduce_sum", "dot_general") or not any(ZERO in v.stuck for v in values):
            return {}

        def is_empty() -> Array:
            present = [~v.stuck[ZERO].mask if ZERO in v.stuck else jnp.ones(jnp.shape(v.array)) for v in values]
            return bind(eqn, *(mask.astype(float) for mask in present))[0] == 0  # type: ignore[no-any-return]

        return {ZERO: _Stuck(self._compute(is_empty))}

    def _with_holds_inside(self, eqn: JaxprEqn, values: list[_Value]) -> JaxprEqn:
        def run(tracker: _Tracker, body: AnyJaxpr, behind: list[_Value], args: Sequence[Any]) -> list[Any]:
            inputs = [
                _Value(x, True, {}) if value.moving else tracker.fixed(x, var.aval, value.stuck)
                for x, value, var in zip(args, behind, opened(body).invars, strict=True)
            ]
            return [tracker.cleaned(result, [ZERO, EITHER]).array for result in tracker.call(body, inputs)]

        carried, trial = _Value(None, True, {}), _Tracker(real=False)
        for body, behind in bodies(eqn, values, carried):
            run(trial, body, behind, [None] * len(behind))
        self.holds += trial.holds
        return with_bodies(eqn, values, carried, functools.partial(run, self)) if trial.holds and self._real else eqn


def _is_float(var: Any) -> bool:
    return bool(getattr(var.aval, "dtype", None) == np.float64)


def holding_stuck_values(jaxpr: AnyJaxpr, moving: int, finite_from: int) -> Callable[..., list[Any]] | None:
    """The function that `jaxpr` is, with its stuck values held still, or None if it has none to hold.

    θ is the input at the position `moving`, after any constants that are passed.
    The inputs are finite from the position `finite_from` on.
    """
    body = opened(jaxpr)
    inputs = [*body.constvars[:moving], *body.invars]

    def run(tracker: _Tracker, *args: Any) -> list[Any]:
        values = [
            tracker.fixed(x, var.aval, [ZERO] if position >= finite_from else [ZERO, INFINITE])
            for position, (x, var) in enumerate(zip(args, inputs, strict=True))
        ]
        values[moving] = _Value(args[moving], True, {})
        return [tracker.cleaned(result, [ZERO, EITHER]).array for result in tracker.call(jaxpr, values)]

    run(trial := _Tracker(real=False), *[None] * len(inputs))
    return (lambda *args: run(_Tracker(real=True), *args)) if trial.holds else None
