"""A study's data generator, traced once and watched for draws that cannot be trusted."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Literal, jaxprs_in_params

from .._compiling.partly_traced import PartlyTraced
from .._compiling.staging import staged
from .._inputs.data import Column, Data
from .._jaxprs.interpreter import bind
from .._laws.draws import NOT_A_COUNT
from .._solving.status import Status, first_status
from .outcome import INEXACT_POISSON
from .streams import replicate_key

# `jax.random.poisson` accepts draws by a float32 log-probability, whose error passes 1% at about this rate.
POISSON_LIMIT = 2e4
# `jax.random.truncated_normal` gives the largest float where it overflows.
_LARGEST = 1e308


def _is_poisson(eqn: Any) -> bool:
    return bool(eqn.params.get("name") == "_poisson")


def _hides_poisson(eqn: Any) -> bool:
    return any(_is_poisson(e) or _hides_poisson(e) for inner in jaxprs_in_params(eqn.params) for e in inner.eqns)


def _evaluate(closed: Any, args: Sequence[Any], rates: list[Any]) -> list[Any]:
    """Runs a jaxpr with its `jit` calls opened, so that what is common to all replicates can be seen.

    The rate of each `jax.random.poisson` is added to `rates`, or None if it lies inside a loop or a branch.
    """
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *args], strict=True))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [v.val if isinstance(v, Literal) else values[v] for v in variables]

    for eqn in jaxpr.eqns:
        inputs = read(eqn.invars)
        if _is_poisson(eqn):
            rates.append(inputs[-1])
            outputs = bind(eqn, *inputs)
        elif eqn.primitive.name == "jit":
            outputs = _evaluate(eqn.params["jaxpr"], inputs, rates)
        else:
            rates += [None] * _hides_poisson(eqn)
            outputs = bind(eqn, *inputs)
        values.update(zip(eqn.outvars, outputs, strict=True))
    return read(jaxpr.outvars)


def _is_finite(leaf: Any) -> Any:
    if not isinstance(leaf, np.ndarray | jax.Array):
        return True
    xp: Any = jnp if isinstance(leaf, jax.core.Tracer) else np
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


def _constants(closed: Any, kept: PartlyTraced[Any]) -> Iterator[Any]:
    """The numbers that tracing has fixed."""
    literals = [v.val for eqn in closed.jaxpr.eqns for v in eqn.invars if isinstance(v, Literal)]
    for value in [*closed.consts, *literals, *jax.tree.leaves(kept.value)]:
        numeric = hasattr(value, "__array__") and getattr(getattr(value, "dtype", None), "kind", "O") in "fiub"
        if numeric or isinstance(value, int | float):
            yield value


class Generator:
    """`generate(key, *values)` as it stood when the study began. What it returns untraced is never copied."""

    def __init__(self, generate: Callable[..., Any], values: Sequence[np.ndarray]) -> None:
        key = jax.eval_shape(replicate_key, np.zeros(2, np.uint32), np.uint32(0))
        (self._closed, kept), again = (
            jax.make_jaxpr(lambda *args: PartlyTraced(_opened(generate(*args))), return_shape=True)(key, *values)
            for _ in range(2)
        )
        first, second = list(_constants(self._closed, kept)), list(_constants(*again))
        # A cache that the first trace has filled may change the program, and then there is nothing to compare.
        comparable = list(map(np.shape, first)) == list(map(np.shape, second))
        self.is_repeatable = not comparable or all(
            a is b or np.array_equal(a, b, equal_nan=True) for a, b in zip(first, second, strict=True)
        )
        self._treedef: Any = jax.tree.structure(kept)
        jaxpr = self._closed.jaxpr
        read = [*jaxpr.outvars, *(v for eqn in jaxpr.eqns for v in eqn.invars)]
        self.is_random = any(v is jaxpr.invars[0] for v in read)
        self.calls_poisson = any(_is_poisson(eqn) or _hides_poisson(eqn) for eqn in jaxpr.eqns)
        self.size = sum(aval.size for aval in self._closed.out_avals)

    def draw(self, root: Array, number: Array, values: Sequence[Any]) -> tuple[PartlyTraced[Any], Array]:
        """The data of one replicate, and a status that is not OK if they are unusable."""
        rates: list[Any] = []
        kept = self._treedef.unflatten(_evaluate(self._closed, [replicate_key(root, number), *values], rates))
        if any(rate is None for rate in rates):
            warnings.warn(
                "The generator calls jax.random.poisson inside a loop or a branch, where its rates cannot be "
                f"checked. It is wrong for rates above {POISSON_LIMIT:,.0f}; ap.random.poisson is right for all.",
                stacklevel=2,
            )
        rates = [rate for rate in rates if rate is not None]
        checks = [_is_finite(leaf) for leaf in jax.tree.leaves(kept.value)]
        checks += [jnp.all((rate >= 0) & jnp.isfinite(rate)) for rate in rates]
        valid = functools.reduce(jnp.logical_and, checks, jnp.array(True))
        inexact = [(jnp.any(rate > POISSON_LIMIT), INEXACT_POISSON) for rate in rates]
        return kept, first_status((~valid, Status.INVALID_DATA), *inexact)

    def data_sets(
        self, root: np.ndarray, numbers: range, values: Sequence[np.ndarray], block: int
    ) -> Iterator[tuple[PartlyTraced[Any], int]]:
        """Data and status of each replicate, as NumPy arrays. Blocks like the study's own give the same last bits."""
        for first in range(numbers.start, numbers.stop, block):
            some = np.resize(np.arange(first, min(first + block, numbers.stop), dtype=np.uint32), block)
            kept, status = jax.tree.map(np.asarray, _draw_block(self, root, some, list(values)))
            leaves = jax.tree.leaves(kept)
            for i in range(min(block, numbers.stop - first)):
                yield self._treedef.unflatten([leaf[i].copy() for leaf in leaves]), int(status[i])


@staged
def _draw_block(generator: Generator, root: Any, numbers: Any, values: list[Any]) -> tuple[PartlyTraced[Any], Array]:
    return jax.vmap(lambda number: generator.draw(root, number, values))(numbers)
