"""Monte Carlo studies: microseconds per replicate, with data generation and sandwich errors."""

import time

import jax
import numpy as np

import asympt as ap

from .. import jax_peers
from ..timing import Contender, Row, seconds_per_replicate
from ..workloads import WORKLOADS

_CHECKED = 8


def _ours(workload):
    problem = workload.kind(workload.term)
    estimators = {"fit": lambda data: ap.fit(problem, data, workload.start, cov="sandwich")}

    def run(reps):
        return len(ap.simulate(workload.generate, estimators, reps=reps, progress=False).ok["fit"])

    began = time.perf_counter()
    study = ap.simulate(workload.generate, estimators, reps=_CHECKED)
    return Contender(run, estimators["fit"], time.perf_counter() - began), study


def _peers(name, chosen):
    workload = WORKLOADS[name]
    if "jax" in chosen:
        yield "hand-written JAX", jax_peers.tuned(jax_peers.bare_newton, workload)
    if "python" in chosen:
        from ..python_peers import looped

        peer = looped(name)
        yield peer.settings, peer._replace(settings="joblib")
    if "numba" in chosen:
        from ..numba_peers import STUDIES, by_hand

        if name in STUDIES:
            yield "Numba by hand", by_hand(name)
    if "optimistix" in chosen and workload.kind is ap.Model:
        yield "optimistix BFGS", jax_peers.tuned(jax_peers.optimistix_bfgs, workload, blocks=[None, 16])


def measure(name, peers, budget):
    ours, study = _ours(WORKLOADS[name])
    expected = np.stack([study.estimates["fit"], study.se["fit"]], 1)
    data = [jax.tree.map(np.asarray, study.data(r)) for r in range(_CHECKED)]
    seconds = seconds_per_replicate(ours.run, budget)
    for label, peer in _peers(name, peers):
        difference = np.max(np.abs(np.array([peer.fit(d) for d in data]) - expected))
        notes = {
            "settings": peer.settings,
            "compile_seconds": ours.compile_seconds,
            "peer_compile_seconds": peer.compile_seconds,
        }
        yield Row(
            f"{name} study, per replicate", label, seconds, seconds_per_replicate(peer.run, budget), difference, notes
        )


def run(options):
    for name in WORKLOADS:
        if not options.only or name in options.only:
            yield from measure(name, options.peers, options.seconds)
