"""A study's data generator, traced when the study begins and watched for draws that cannot be trusted."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn

from .._compiling import batching
from .._compiling.cache import cached
from .._compiling.closure import Closure, as_closure
from .._compiling.partly_traced import PartlyTraced
from .._compiling.staging import staged
from .._derivatives.indexing import checked_call
from .._inputs.data import Column, Data
from .._jaxprs.digest import array_digest
from .._jaxprs.fresh import traced_afresh
from .._jaxprs.interpreter import bind, equations, interpret
from .._jaxprs.repeats import fingerprint, is_repeatable
from .._laws.draws import NOT_A_COUNT
from .._solving.status import Status, first_status
from .outcome import INEXACT_POISSON
from .streams import replicate_key

# `jax.random.poisson` accepts draws by a float32 log-probability, whose error passes 1% at about this rate.
POISSON_LIMIT = 2e4
# `jax.random.truncated_normal` gives the largest float where it overflows.
_LARGEST = 1e308


def _is_poisson(eqn: JaxprEqn) -> bool:
    return bool(eqn.params.get("name") == "_poisson")


def _open_calls(rates: list[Array], eqn: JaxprEqn, args: list[Any]) -> list[Any]:
    """A rule that opens `jit` calls, so that what is common to all replicates can be seen.

    It adds to `rates` that of each `jax.random.poisson` outside loops and branches.
    """
    if _is_poisson(eqn):
        rates.append(args[-1])
    elif eqn.primitive.name == "jit":
        return interpret(eqn.params["jaxpr"], args, functools.partial(_open_calls, rates))
    return bind(eqn, *args)


def _reachable_poissons(jaxpr: Any) -> int:
    """How many calls of `jax.random.poisson` lie outside loops and branches."""
    calls = [eqn for eqn in jaxpr.eqns if eqn.primitive.name == "jit"]
    return sum(1 if _is_poisson(eqn) else _reachable_poissons(eqn.params["jaxpr"]) for eqn in calls)


def _is_finite(leaf: Any) -> Any:
    if not isinstance(leaf, np.ndarray | jax.Array):
        return True
    xp: ModuleType = jnp if isinstance(leaf, jax.core.Tracer) else np
    if leaf.dtype == np.int64:
        return xp.all(leaf != NOT_A_COUNT)
    return not jnp.issubdtype(leaf.dtype, jnp.floating) or xp.all(xp.abs(xp.asarray(leaf, dtype=float)) < _LARGEST)


@jax.tree_util.register_dataclass
@dataclass
class _Opened:
    """An `ap.Data` or one of its columns, as a pytree, so that the arrays inside can leave a trace."""

    kind: type = field(metadata={"static": True})
    attributes: dict[str, Any]


def _opened(tree: Any) -> Any:
    return jax.tree.map(lambda x: _Opened(type(x), _opened(vars(x))) if isinstance(x, Data | Column) else x, tree)


def unpacked(tree: Any) -> Any:
    """The data as the generator returned them."""

    def rebuilt(node: Any) -> Any:
        if not isinstance(node, _Opened):
            return node
        instance: Any = object.__new__(node.kind)
        vars(instance).update(unpacked(node.attributes))
        return instance

    return jax.tree.map(rebuilt, tree, is_leaf=lambda node: isinstance(node, _Opened))


def _fingerprint(closed: ClosedJaxpr, kept: PartlyTraced[Any]) -> tuple[str, ...]:
    """Of the program, and of the numbers that it returns untraced."""

    def is_numeric(value: Any) -> bool:
        is_array = hasattr(value, "__array__") and getattr(getattr(value, "dtype", None), "kind", "O") in "fiub"
        return is_array or isinstance(value, int | float)

    return fingerprint(closed), *map(array_digest, filter(is_numeric, jax.tree.leaves(kept.value)))


@cached
def _key_type() -> jax.ShapeDtypeStruct:
    return jax.eval_shape(replicate_key, np.zeros(2, np.uint32), np.uint32(0))  # type: ignore[no-any-return]


@cached
def _poisson_calls(jaxpr: Any) -> tuple[int, int]:
    """How many there are, and how many of them have rates that can be checked."""
    return sum(map(_is_poisson, equations(jaxpr))), _reachable_poissons(jaxpr)


def _draw(closure: Closure, root: Array, number: Array, values: Sequence[Any], valid: bool) -> tuple[list[Any], Array]:
    """The traced leaves of one replicate's data, and its status. `valid` is the verdict on the other leaves."""
    args = [*closure.constants, replicate_key(root, number), *values]

    def leaves_and_rates() -> list[Any]:
        rates: list[Array] = []
        return [*interpret(closure.jaxpr, args, functools.partial(_open_calls, rates)), *rates]

    results, misread = checked_call(jax.make_jaxpr(leaves_and_rates)())
    count = len(closure.jaxpr.outvars)
    leaves, rates = results[:count], results[count:]
    checks = [_is_finite(leaf) for leaf in leaves] + [jnp.all((rate >= 0) & jnp.isfinite(rate)) for rate in rates]
    if misread is not False:
        checks.append(~jnp.asarray(misread))
    usable = functools.reduce(jnp.logical_and, checks, jnp.array(valid))
    inexact = [(jnp.any(rate > POISSON_LIMIT), INEXACT_POISSON) for rate in rates]
    return leaves, first_status((~usable, Status.INVALID_DATA), *inexact)


_draw_one = staged(_draw)


@staged
def _draw_block(closure: Closure, root: Any, numbers: Any, values: list[Any], valid: bool) -> tuple[list[Any], Array]:
    return batching.map_batch(lambda number: _draw(closure, root, number, values, valid), numbers)


class Generator:
    """`generate(key, *values)` as it stood when the study began. What it returns untraced is never copied."""

    def __init__(self, generate: Callable[..., Any], values: Sequence[np.ndarray]) -> None:
        def traced() -> tuple[ClosedJaxpr, PartlyTraced[Any]]:
            tracer = jax.make_jaxpr(lambda *args: PartlyTraced(_opened(generate(*args))), return_shape=True)
            return tracer(_key_type(), *values)

        with traced_afresh(traced, lambda found: found[0]) as (closed, kept):
            self.is_repeatable = is_repeatable(_fingerprint(closed, kept), lambda: _fingerprint(*traced()))
        self.jaxpr, self.shapes = closed, kept.value
        self._treedef: Any = jax.tree.structure(kept)
        self._closure = as_closure(closed, jax.tree.structure(closed.out_avals), rules=False)
        self._valid = all(bool(_is_finite(leaf)) for leaf in jax.tree.leaves(kept.value))
        read = [*closed.jaxpr.outvars, *(var for eqn in closed.jaxpr.eqns for var in eqn.invars)]
        self.is_random = any(var is closed.jaxpr.invars[0] for var in read)
        self.size = sum(aval.size for aval in closed.out_avals)
        calls, checked = _poisson_calls(self._closure.jaxpr)
        self.calls_poisson = calls > 0
        if calls > checked:
            warnings.warn(
                "The generator calls jax.random.poisson inside a loop or a branch, where its rates cannot be "
                f"checked. It is wrong for rates above {POISSON_LIMIT:,.0f}; ap.random.poisson is right for all.",
                stacklevel=2,
            )

    def draw(self, root: Array, number: Array, values: Sequence[Any]) -> tuple[PartlyTraced[Any], Array]:
        """The data of one replicate, and a status that is not OK if they are unusable."""
        leaves, status = _draw_one(self._closure, root, number, values, self._valid)
        return self._treedef.unflatten(leaves), status

    def data_sets(
        self, root: np.ndarray, numbers: range, values: Sequence[np.ndarray], block: int
    ) -> Iterator[tuple[PartlyTraced[Any], int]]:
        """Data and status of each replicate, as NumPy arrays. Blocks like the study's own give the same last bits."""
        for first in range(numbers.start, numbers.stop, block):
            some = np.resize(np.arange(first, min(first + block, numbers.stop), dtype=np.uint32), block)
            leaves, status = jax.tree.map(np.asarray, _draw_block(self._closure, root, some, list(values), self._valid))
            for i in range(min(block, numbers.stop - first)):
                yield self._treedef.unflatten([leaf[i].copy() for leaf in leaves]), int(status[i])
