"""A hash of what a jaxpr computes.

The text of a jaxpr would not do: it is slow to make, and omits captured arrays and custom derivative rules. Here each
value is hashed from its operation and its operands, so names, unused steps and the order of steps do not count.
"""

import dataclasses
import enum
import functools
import hashlib
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from .indices import is_indexing, names_its_mode
from .interpreter import AnyJaxpr, interpret, opened
from .rules import RULE_DEPTH, RULE_PARAMS, RULE_STEPS, has_fixed_rule, rule_source, traced_derivative, traced_rule

# The name of the calls that hold the package's own compiled parts. What they capture is never changed.
STAGED = "asympt_staged"
_COMMUTATIVE = frozenset({"add", "add_any", "mul", "max", "min", "and", "or"})
_PLAIN = frozenset({int, float, complex, bool, str, bytes, type(None)})


@dataclasses.dataclass(frozen=True)
class Digest:
    """Equal for jaxprs that compute the same. It keeps alive the objects that entered `value` by their address."""

    value: str
    held: tuple[object, ...] = dataclasses.field(default=(), compare=False, repr=False)


def is_staged(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "jit" and eqn.params["name"] == STAGED


def _hash(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def array_digest(value: Any) -> str:
    """A hash of an array's type, shape and numbers, which is the same in every process."""
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return f"{value.dtype}{array_digest(jax.random.key_data(value))}"
    array = np.asarray(value)
    cells = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    return f"{array.dtype.str}{array.shape}{cells.hex() if array.nbytes <= 16 else hashlib.sha256(cells).hexdigest()}"


@functools.lru_cache(maxsize=1024)
def _type_text(aval: Any) -> str:
    return f"{aval}{getattr(aval, 'weak_type', '')}"


class _Part(NamedTuple):
    """The hash of an inner jaxpr, with what `_Hasher` noted on the way."""

    value: str
    held: list[object]
    untraced: list[object]
    may_change: bool


# JAX reuses the jaxpr of a `jit` function, and so its hash can be reused too.
_CALLS: weakref.WeakKeyDictionary[AnyJaxpr, dict[tuple[int, bool], _Part]] = weakref.WeakKeyDictionary()


class _Hasher:
    """With `describe`, objects that are not understood enter by what it says of them, and otherwise by address.

    Derivative rules are followed to `depth`.
    """

    def __init__(self, depth: int, describe: Callable[[object], str] | None) -> None:
        self._depth, self._describe = depth, describe
        self.held: list[object] = []
        # The derivative rules that raised when they were traced.
        self.untraced: list[object] = []
        self.may_change = False

    def _unknown(self, value: object) -> str:
        if self._describe is not None:
            return self._describe(value)
        self.held.append(value)
        return f"@{id(value)}"

    def _constant(self, value: Any, aval: Any) -> str:
        is_data = isinstance(value, np.ndarray | np.generic | int | float | complex | jax.Array)
        if isinstance(value, jax.core.Tracer) or not is_data:
            return self._unknown(value)
        self.may_change |= isinstance(value, np.ndarray) and value.ndim > 0
        return _type_text(aval) + array_digest(value)

    def _callback(self, value: Any) -> str:
        """A callback runs when the program does, so two with the same code and the same variables are the same."""
        if dataclasses.is_dataclass(value) and type(value).__module__.startswith("jax."):
            return str([self._callback(getattr(value, field.name)) for field in dataclasses.fields(value)])
        if isinstance(value, types.FunctionType) and self._describe is None:
            if value.__module__ == "equinox._errors":
                # It only raises, and its variables hold the traceback of each new trace.
                return self._unknown(value.__code__)
            parts = value.__code__, value.__globals__, value.__defaults__, value.__kwdefaults__
            return str([self._unknown(part) for part in (*parts, *(value.__closure__ or ()))])
        return self._param(value)

    def _param(self, value: Any) -> str:
        kind = type(value)
        if kind in _PLAIN or isinstance(value, enum.Enum):
            return repr(value)
        if isinstance(value, tuple | list):
            return f"({','.join(map(self._param, value))})"
        if isinstance(value, Jaxpr | ClosedJaxpr):
            return self.jaxpr(value)
        if isinstance(value, np.dtype):
            return str(value.type)
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            return self._constant(value, None)
        if isinstance(value, frozenset):
            return str(sorted(map(self._param, value)))
        if isinstance(value, dict):
            return self._param(list(value.items()))
        if kind.__module__.partition(".")[0] in ("jax", "jaxlib") and " at 0x" not in (text := repr(value)):
            return text
        return self._unknown(value)

    def _inner(self, jaxpr: AnyJaxpr, depth: int) -> _Part:
        inner = _Hasher(depth, self._describe)
        return _Part(inner.jaxpr(jaxpr), inner.held, inner.untraced, inner.may_change)

    def _include(self, part: _Part) -> str:
        self.held += part.held
        self.untraced += part.untraced
        self.may_change |= part.may_change
        return part.value

    def _call(self, eqn: JaxprEqn) -> str:
        # A staged part has already differentiated the user's function, so its equations show the rules.
        jaxpr, depth = eqn.params["jaxpr"], 0 if is_staged(eqn) else self._depth
        known, mode = _CALLS.setdefault(jaxpr, {}), (depth, self._describe is None)
        part = known.get(mode) or self._inner(jaxpr, depth)
        if is_staged(eqn) or not part.may_change:
            part = known[mode] = part._replace(may_change=False)
        return self._include(part) + ("" if self._describe else str(eqn.params["name"]))

    def _rule(self, eqn: JaxprEqn) -> str:
        name = eqn.primitive.name
        if name == "custom_vmap_call":
            return "" if has_fixed_rule(eqn) else self._unknown(eqn.params["rule"])
        if self._depth <= 0:
            return ""
        if has_fixed_rule(eqn):
            return rule_source(eqn)
        try:
            rule = traced_rule(eqn)
        except Exception:
            self.untraced.append(eqn.params[RULE_PARAMS[name][0]])
            return "untraced"
        return self._include(self._inner(rule, self._depth - RULE_STEPS[name]))

    def _operation(self, eqn: JaxprEqn) -> str:
        name = eqn.primitive.name
        if name == "jit":
            return self._call(eqn)
        functions = RULE_PARAMS.get(name, ())
        text = name + ",".join(
            f"{key}={self._callback(value) if key == 'callback' else self._param(value)}"
            for key, value in sorted(eqn.params.items())
            if key not in functions
        )
        if self._describe is None and is_indexing(eqn) and names_its_mode(eqn):
            # It computes the same as without a mode, but an index past the end is then no mistake.
            text += "with a mode"
        # Two libraries may give their operations one name.
        identity = "" if self._describe else self._unknown(eqn.primitive)
        return text + identity + (self._rule(eqn) if functions else "")

    def jaxpr(self, jaxpr: AnyJaxpr, arguments: Sequence[bool] = ()) -> str:
        body = opened(jaxpr)
        effects: list[str] = []
        values = list(getattr(jaxpr, "consts", ()))
        inputs = [f"{i}:{_type_text(var.aval)}" for i, var in enumerate([*body.constvars, *body.invars])]
        # Constants by value do not depend on their position, and neither should the arguments after them.
        inputs[len(values) :] = [f"x{i}:{text.partition(':')[2]}" for i, text in enumerate(inputs[len(values) :])]
        places = {id(value): i for i, value in enumerate(values) if arguments and arguments[i]}

        def constant(value: Any, aval: Any) -> str:
            return inputs[places[id(value)]] if id(value) in places else self._constant(value, aval)

        def step(eqn: JaxprEqn, operands: list[str]) -> list[str]:
            operands = sorted(operands) if eqn.primitive.name in _COMMUTATIVE else operands
            found = _hash(f"{self._operation(eqn)}{operands}{len(effects) if eqn.effects else ''}")
            if eqn.effects:
                effects.append(found)
            return [f"{found}.{i}" for i in range(len(eqn.outvars))]

        outputs = interpret(jaxpr, inputs[len(values) :], step, constant)
        passed = [inputs[i] for i in range(len(values)) if arguments and arguments[i]]
        return _hash(f"{passed}{inputs[len(values) :]}{outputs}{effects}")


def digest(jaxpr: AnyJaxpr, arguments: Sequence[bool] = (), *, rules: bool = True) -> Digest:
    """The key under which this process may reuse what it has made from `jaxpr`.

    The constants marked in `arguments` will be passed anew at each call, so only their places and types count. Without
    `rules`, custom derivatives are left out, which suits a jaxpr that will not be differentiated.
    """
    hasher = _Hasher(RULE_DEPTH if rules else 0, None)
    value = hasher.jaxpr(jaxpr, arguments)
    if hasher.untraced:
        # Some rules, such as those of diffrax, work only when the right arguments move, as they do in the whole.
        derivative = traced_derivative(jaxpr)
        hasher.held += hasher.untraced if derivative is None else []
        value += str(list(map(id, hasher.untraced))) if derivative is None else hasher.jaxpr(derivative)
    return Digest(f"{value}{jax.config.jax_threefry_partitionable}", tuple(hasher.held))


def lasting_digest(jaxpr: AnyJaxpr, describe: Callable[[object], str]) -> str:
    """A hash that is the same in every process with this version of JAX. `describe` names Python objects."""
    return _Hasher(0, describe).jaxpr(jaxpr)
