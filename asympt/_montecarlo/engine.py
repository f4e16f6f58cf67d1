"""Runs a function of a replicate's number many times: in blocks that fit the cache, on every core.

Each replicate is first tried with the short programs alone, in a block that does not wait for its
slowest lanes. Those left unfinished are gathered and tried again, and only the few that still fail meet
the long programs, which are compiled if and when that happens.
"""

import math
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import make_single_device_sharding

from .._compiling import batching, tuning
from .._compiling.rewriting import for_device

# Elements in the largest array of a block. A pass keeps about ten such arrays, which a core's cache must hold.
_CPU_BLOCK_ELEMENTS = 2**14
# A GPU wants the largest blocks that leave room for two threads' worth of such arrays.
_GPU_BYTES_PER_ELEMENT = 1024
_BLOCKS_PER_CALL = 64
# The share of a block that is set aside rather than waited for.
_STRAGGLERS = 0.07


class _Split(NamedTuple):
    """A replicate's jaxpr in two parts. `once` maps (constants, shared) to what `each` needs besides the number."""

    constants: list[Any]
    once: Any
    each: Any
    largest: int
    width: int


def _largest_array(eqns: Iterable[Any]) -> int:
    sizes = [1]
    for eqn in eqns:
        sizes += [math.prod(getattr(v.aval, "shape", ())) for v in eqn.outvars]
        sizes += [_largest_array(inner.eqns) for inner in jaxprs_in_params(eqn.params)]
    return max(sizes)


def _split(fn: Callable[..., Any], shared: Sequence[Any]) -> _Split:
    """Separates the steps of `fn(number, stragglers, *shared)` that are the same for every replicate."""
    closed = jax.make_jaxpr(fn)(np.uint32(0), np.float64(0), *shared)

    def explicit(constants: list[Any], *args: Any) -> Any:
        return jax.core.eval_jaxpr(closed.jaxpr, constants, *args)

    count = len(closed.consts)
    whole: Any = jax.make_jaxpr(explicit)([jax.typeof(c) for c in closed.consts], *closed.in_avals).jaxpr
    whole, _ = dce_jaxpr(whole, [True] * len(whole.outvars), instantiate=True)
    own = whole.invars[count : count + 2]
    varying, once, each = set(own), [], []
    for eqn in whole.eqns:
        if eqn.effects or any(not isinstance(v, Literal) and v in varying for v in eqn.invars):
            varying.update(eqn.outvars)
            each.append(eqn)
        else:
            once.append(eqn)
    read = [v for eqn in each for v in eqn.invars] + list(whole.outvars)
    handed = list(dict.fromkeys(v for v in read if not isinstance(v, Literal) and v not in varying))
    info = whole.debug_info._replace(arg_names=None, result_paths=None)
    first = whole.replace(invars=[v for v in whole.invars if v not in own], outvars=handed, eqns=once, debug_info=info)
    second = whole.replace(invars=[*own, *handed], eqns=each, debug_info=info)
    return _Split(list(closed.consts), first, second, _largest_array(each), whole.outvars[0].aval.shape[0])


class _Stage:
    """One version of the replicate, compiled for blocks of one size on one device."""

    def __init__(self, split: _Split, device: Any, block: int, shared: Sequence[Any], quick_compile: bool) -> None:
        self.block, self.width, self._device = block, split.width, device
        self._slots = _BLOCKS_PER_CALL if device.platform == "cpu" else 1
        self._constants = jax.device_put(split.constants, device)
        once = for_device(split.once, device)
        self._once = tuning.compile_tuned(
            lambda *args: jax.core.eval_jaxpr(once, (), *args), [*self._constants, *shared], device, threaded=True
        )
        handed = self.prepare(shared)

        def of_block(numbers: Array, stragglers: Array, *handed: Any) -> Any:
            return jax.vmap(lambda number: jax.core.eval_jaxpr(split.each, (), number, stragglers, *handed))(numbers)

        numbers = np.zeros((self._slots, block), np.uint32)
        batched = jax.make_jaxpr(of_block)(numbers[0], np.float64(0), *handed)
        body = for_device(batched.jaxpr, device)

        def of_blocks(count: Array, numbers: Array, *args: Any) -> Any:
            def fill(i: Array, results: Any) -> Any:
                block = jax.core.eval_jaxpr(body, batched.consts, numbers[i], *args)
                return [result.at[i].set(part) for result, part in zip(results, block, strict=True)]

            results = [jnp.zeros((*numbers.shape, split.width)), jnp.zeros(numbers.shape, bool)]
            return fill(jnp.array(0), results) if self._slots == 1 else lax.fori_loop(0, count, fill, results)

        args = np.int32(0), numbers, np.float64(0), *handed
        self._blocks = tuning.compile_tuned(of_blocks, args, device, threaded=False, quick_compile=quick_compile)

    def prepare(self, shared: Sequence[Any]) -> list[Array]:
        return list(self._once(*self._constants, *shared))

    def run(self, numbers: np.ndarray, stragglers: float, handed: list[Array]) -> tuple[np.ndarray, np.ndarray]:
        """Rows of results, and which of them are unfinished."""
        capacity = self._slots * self.block
        rows, unfinished = np.empty((len(numbers), self.width)), np.empty(len(numbers), bool)
        for first in range(0, len(numbers), capacity):
            some = numbers[first : first + capacity]
            padded = np.resize(some, (self._slots, self.block))
            results = self._blocks(np.int32(-(-len(some) // self.block)), padded, np.float64(stragglers), *handed)
            if self._device.platform == "gpu":
                # Page-locked memory is reused, and is filled several times faster than fresh pages are.
                results = jax.device_put(results, make_single_device_sharding(self._device, memory_kind="pinned_host"))
            for whole, part in zip((rows, unfinished), results, strict=True):
                whole[first : first + capacity] = np.asarray(part).reshape(capacity, *whole.shape[1:])[: len(some)]
        return rows, unfinished


def _power_of_two_below(x: float) -> int:
    return int(2 ** max(0, math.floor(math.log2(max(x, 1)))))


class Engine:
    """Evaluates `replicate(number, *shared)`, which returns a float vector, for many numbers.

    `shared` are arrays whose values may change between runs without a new compilation.
    """

    def __init__(self, replicate: Callable[..., Array], shared: Sequence[Any]) -> None:
        self._replicate = replicate
        self._stages: dict[Any, _Stage] = {}
        self._lock = threading.Lock()
        self._long: _Split | None = None
        self._short = _split(lambda r, share, *args: batching.attempt(lambda: replicate(r, *args), share), shared)

    def block_size(self, device: Any, reps: int) -> int:
        largest = self._short.largest
        if device.platform == "cpu":
            # Below a few lanes, the cost of starting each small operation dominates.
            fitting = max(
                _CPU_BLOCK_ELEMENTS / largest, min(32 if largest <= 1024 else 16, 16 * _CPU_BLOCK_ELEMENTS / largest)
            )
            return min(_power_of_two_below(1.5 * fitting), 256)
        memory = (device.memory_stats() or {}).get("bytes_limit", 2**33)
        full = min(_power_of_two_below(memory / _GPU_BYTES_PER_ELEMENT / largest), 2**18)
        # Few sizes, so that a pilot study and the real one seldom compile twice.
        return full if reps >= full // 4 else max(full // 16, 1)

    def chunk_size(self, device: Any, block: int) -> int:
        """How many replicates are worth handing to a worker at once."""
        return block * (_BLOCKS_PER_CALL if device.platform == "cpu" else 2)

    def _stage(self, long: bool, device: Any, block: int, shared: Sequence[Any]) -> _Stage:
        key = long, device, block
        if key not in self._stages:
            with self._lock:
                if long and self._long is None:
                    self._long = _split(lambda r, _, *args: (self._replicate(r, *args), jnp.array(False)), shared)
                if key not in self._stages:
                    split = self._long if long and self._long else self._short
                    self._stages[key] = _Stage(split, device, block, shared, quick_compile=long)
        return self._stages[key]

    def runner(self, shared: Sequence[Any], device: Any, block: int) -> Callable[[range], np.ndarray]:
        """A thread-safe function from a range of replicate numbers to their rows."""
        on_cpu = device.platform == "cpu"
        retries = [(False, block if on_cpu else max(block // 16, 1)), (True, max(block // (8 if on_cpu else 64), 1))]
        first = self._stage(False, device, block, shared)
        handed = {first: first.prepare(shared)}

        def run(numbers: range) -> np.ndarray:
            every = np.arange(numbers.start, numbers.stop, dtype=np.uint32)
            rows, unfinished = first.run(every, _STRAGGLERS, handed[first])
            waiting = np.flatnonzero(unfinished)
            for long, size in retries:
                if not len(waiting):
                    break
                stage = self._stage(long, device, size, shared)
                if stage not in handed:
                    handed[stage] = stage.prepare(shared)
                rows[waiting], unfinished = stage.run(every[waiting], 0.0, handed[stage])
                waiting = waiting[unfinished]
            return rows

        return run
