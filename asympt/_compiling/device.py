"""How much work suits each kind of device at once."""

import math
from typing import Protocol

import jax

# Elements in the largest array of a block. A pass keeps about ten such arrays, which a core's cache must hold.
CPU_BLOCK_ELEMENTS = 2**14


def _power_of_two_below(x: float) -> int:
    return int(2 ** max(0, math.floor(math.log2(max(x, 1)))))


class Policy(Protocol):
    """The sizes in which a device runs replicates. A block is one `vmap`, and a call is a loop over blocks."""

    blocks_per_call: int
    # How many blocks are worth handing to a worker at once.
    blocks_per_chunk: int
    # By what factors the block shrinks for the replicates that are tried again, and for those that need the fallback.
    retry_divisors: tuple[int, int]

    def block_size(self, device: jax.Device, largest: int, reps: int, steps: int) -> int:
        """How many of `reps` replicates to run at once, if the largest array of each has `largest` elements.

        `steps` is the length of its longest `scan`.
        """


class _Cpu:
    blocks_per_call = blocks_per_chunk = 64
    retry_divisors = 1, 8
    # Larger blocks gain nothing, and wait longer for their slowest replicate.
    _LARGEST_BLOCK = 256
    # From this many steps a scan is taken for a recursion, whose block may have arrays of so many elements.
    _MANY_STEPS, _RECURSION_ELEMENTS = 64, 2**21

    def block_size(self, device: jax.Device, largest: int, reps: int, steps: int) -> int:
        fitting = CPU_BLOCK_ELEMENTS / largest
        # In a block of a few replicates the cost of starting each operation dominates, so it may overflow the cache.
        least = min(32 if largest <= 1024 else 16, 16 * fitting)
        # A recursion works on one step of its arrays at a time, and pays that cost at every step.
        if steps >= self._MANY_STEPS:
            least = max(least, min(fitting * steps, self._RECURSION_ELEMENTS / largest))
        return min(_power_of_two_below(1.5 * max(fitting, least)), self._LARGEST_BLOCK)


class _Accelerator:
    blocks_per_call, blocks_per_chunk = 1, 2
    retry_divisors = 16, 64
    _LARGEST_BLOCK = 2**18
    # This leaves room for the arrays of two threads.
    _BYTES_PER_ELEMENT = 1024
    _USUAL_MEMORY = 2**33

    def block_size(self, device: jax.Device, largest: int, reps: int, steps: int) -> int:
        memory = (device.memory_stats() or {}).get("bytes_limit", self._USUAL_MEMORY)
        full = min(_power_of_two_below(memory / self._BYTES_PER_ELEMENT / largest), self._LARGEST_BLOCK)
        # Few sizes, so that a pilot study and the real one seldom compile twice.
        return full if reps >= full // 4 else max(full // 16, 1)


def policy_for(device: jax.Device) -> Policy:
    return _Cpu() if device.platform == "cpu" else _Accelerator()
