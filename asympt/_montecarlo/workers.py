"""Spreads an engine's replicates over the cores or the GPU."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from .._numerics import tuning
from .engine import Engine

T = TypeVar("T")


def run_chunks(engine: Engine, shared: Sequence[Any], reps: int) -> Iterator[tuple[range, np.ndarray]]:
    """The rows of replicates 0 to `reps` − 1, in order, computed on all cores or on the default GPU."""
    device = tuning.default_device()
    block = engine.block_size(device, reps)
    workers = available_cores() if device.platform == "cpu" else 2
    rounds = -(-reps // (workers * engine.chunk_size(device, block)))
    size = -(-reps // (rounds * workers * block)) * block
    run = engine.runner(shared, device, block)
    ranges = (range(first, min(first + size, reps)) for first in range(0, reps, size))
    return in_threads(lambda numbers: (numbers, run(numbers)), ranges, workers)


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_threads(fn: Callable[[Any], T], items: Iterable[Any], workers: int) -> Iterator[T]:
    """`map(fn, items)` on a pool of threads, with a bounded number of items in flight."""
    pool = ThreadPoolExecutor(workers)
    pending: deque[Future[T]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(fn, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
