"""How a study scales: with cores, with a checkpoint, on local Dask workers, and in memory.

Each timed study lasts about `--seconds` on two cores; the figures that count come from `--seconds 60`,
which keeps a few GB of results in memory and in a temporary folder. Compilation is left out.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np

import asympt as ap
from asympt._montecarlo.workers import available_cores

from ..timing import Row
from ..workloads import WORKLOADS

_WORKLOAD = WORKLOADS["cauchy"]


def _study(reps, **options):
    """The time of the whole call, and the means of the estimates."""
    problem, start = _WORKLOAD.kind(_WORKLOAD.term), _WORKLOAD.start
    estimators = {"fit": lambda data: ap.fit(problem, data, start, cov="sandwich")}
    began = time.perf_counter()
    study = ap.simulate(_WORKLOAD.generate, estimators, reps=reps, progress=False, **options)
    return time.perf_counter() - began, study.estimates["fit"].mean(axis=0)


def _warm(reps, checkpoint=False, **options):
    """A shorter run first compiles whatever the timed one needs, on every worker."""
    with tempfile.TemporaryDirectory() as folder:
        first, second = (os.path.join(folder, name) if checkpoint else None for name in ("first", "second"))
        _study(max(reps // 10, 50_000), checkpoint=first, **options)
        return _study(reps, checkpoint=second, **options)


def timed(reps):
    seconds, means = _warm(reps)
    return seconds, means.tolist()


def peak_memory(reps):
    estimators = {"mean": lambda y: ap.Estimate(y.mean(), y.std(ddof=1) / np.sqrt(len(y))), "max": jnp.max}
    generate = lambda key: jax.random.normal(key, (20,))
    study = ap.simulate(generate, estimators, truth=0.0, reps=reps, keep="summary", progress=False)
    return study.seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def _in_new_process(function, reps, cores):
    chosen = sorted(os.sched_getaffinity(0))[:cores]
    code = (
        f"import json, os; os.sched_setaffinity(0, {chosen}); "
        f"from {__name__} import {function.__name__} as f; print(json.dumps(f({reps})))"
    )
    return json.loads(subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE).stdout)


def _versus(work, peer, ours, theirs):
    return Row(work, peer, ours[0], theirs[0], float(np.max(np.abs(np.subtract(ours[1], theirs[1])))))


def _on_dask(reps):
    from distributed import Client, LocalCluster

    loopback = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": "127.0.0.1:0"}
    loopback["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=available_cores(), threads_per_worker=1, **loopback) as cluster,
        Client(cluster) as client,
    ):
        return _warm(reps, executor=client)


def run(options):
    wanted = [name for name in ("cores", "checkpoint", "dask", "memory") if not options.only or name in options.only]
    if set(wanted) - {"memory"}:
        reps = max(int(500_000 * options.seconds / _warm(500_000)[0]), 1000)
        work = f"Cauchy study of {reps:,} replicates"
    if "cores" in wanted:
        two, one = (_in_new_process(timed, reps, cores) for cores in (2, 1))
        yield _versus(f"{work} on two cores", "one core", two, one)
    if "checkpoint" in wanted or "dask" in wanted:
        plain = _warm(reps)
    if "checkpoint" in wanted:
        yield _versus(f"{work} with a checkpoint", "no checkpoint", _warm(reps, checkpoint=True), plain)
    if "dask" in wanted:
        yield _versus(f"{work} on local Dask workers", "threads", _on_dask(reps), plain)
    if "memory" in wanted:
        for reps in (10**6, 10**7):
            seconds, megabytes = _in_new_process(peak_memory, reps, available_cores())
            yield Row(
                f"Summaries of {reps:,} replicates, peak {megabytes:.0f} MB", None, seconds, notes={"MB": megabytes}
            )
