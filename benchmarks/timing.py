"""How a contender is timed."""

import time
from collections.abc import Callable
from typing import NamedTuple


class Contender(NamedTuple):
    """`run(reps)` does at least that many replicates, data included, and returns how many it did.

    `fit(data)` gives the estimate and its sandwich errors, for checking that the contenders agree.
    """

    run: Callable[[int], int]
    fit: Callable
    compile_seconds: float = 0.0
    settings: str = ""


def best_seconds(fn, repeats=3):
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        fn()
        times.append(time.perf_counter() - began)
    return min(times)


def seconds_per_replicate(run, budget):
    """The best of three runs that each last about `budget` seconds."""
    reps, spent = 8, 0.0
    run(reps)
    while spent < budget / 8:
        # Untimed, because a longer run may compile a larger block.
        reps = run(4 * reps)
        spent = best_seconds(lambda reps=reps: run(reps), 1)
    reps = run(max(int(reps * budget / spent), 8))
    return best_seconds(lambda: run(reps)) / reps


class Row(NamedTuple):
    """One comparison. `difference` is the largest gap between the two answers, or None if there is no peer."""

    work: str
    peer: str | None
    seconds: float
    peer_seconds: float | None = None
    difference: float | None = None
    notes: dict | None = None
