"""A checkpoint is resumed only by the program that wrote it, and workers run the code as it is now."""

import argparse
import importlib
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import asympt as ap
from asympt._montecarlo import program_record, simulate

# Values above this are too rare to show in the replicates that are replayed.
RARE = 0.9999


def run(folder, estimator, grid=None, **options):
    generate = lambda key, n: jax.random.uniform(key, (2,)) + 0 * n
    return ap.simulate(generate, {"e": estimator}, reps=40, grid=grid or {"n": [1]}, checkpoint=folder, **options)


def capped(cap):
    return lambda y: jnp.minimum(y, cap).sum()


def test_a_change_that_replay_cannot_see(tmp_path, monkeypatch):
    cap = np.full(2, RARE)
    first = run(tmp_path, capped(cap)).estimates["e"]
    np.testing.assert_array_equal(run(tmp_path, capped(cap.copy())).estimates["e"], first)
    cap[1] = 1.0
    for grid in ({"n": [1]}, {"n": [1, 0.5]}, {"n": [2]}, {"n": [0.5]}):
        with pytest.raises(ValueError, match=r"an estimator.*has changed at n=1.*allow_changed_program"):
            run(tmp_path, capped(cap), grid)
    assert len(list(tmp_path.iterdir())) == 1
    np.testing.assert_array_equal(run(tmp_path, capped(cap), allow_changed_program=True).estimates["e"], first)
    with pytest.raises(ValueError, match="estimator 'e' gave"):
        run(tmp_path, capped(cap / 2), allow_changed_program=True)
    with monkeypatch.context() as patch:
        patch.setattr(ap, "__version__", "99")
        np.testing.assert_array_equal(run(tmp_path, capped(cap)).estimates["e"], first)
    # New cells are welcome, even if they make a static factor traced.
    for grid in ({"n": [2]}, {"n": [1, 0.5]}):
        run(tmp_path, capped(np.full(2, RARE)), grid)
    assert len(ap.load_study(tmp_path).results) == 3


def test_a_value_that_changes_under_its_label(tmp_path):
    estimator = lambda y, cap: capped(cap)(y)
    run(tmp_path, estimator, {"n": [1], "cap": {"high": RARE}})
    with pytest.raises(ValueError, match="factor 'cap' has another value"):
        run(tmp_path, estimator, {"n": [1], "cap": {"high": 1.0}})


def test_python_estimators_and_losses(tmp_path):
    settings, calls = argparse.Namespace(cap=RARE), []

    def estimator(y):
        calls.append(1)
        return np.minimum(y, settings.cap).sum()

    with ThreadPoolExecutor(1) as pool:

        def study(function=estimator, limit=10):
            losses = {"loss": lambda estimates, truth: np.minimum(abs(estimates - truth), limit)}
            return run(tmp_path, ap.External(function), executor=pool, keep="summary", truth=1.0, losses=losses)

        assert study().summary().equals(study().summary())
        with pytest.raises(ValueError, match=r"loss 'loss'\.limit has changed"):
            study(limit=11)
        with pytest.raises(ValueError, match="estimator 'e' has changed"):
            study(lambda y: y.sum())
        settings.cap = 1.0
        with pytest.raises(ValueError, match=r"estimator 'e'\.settings\.cap has changed"):
            study()


def fitted_study():
    model = ap.Model(lambda t, y: jax.scipy.stats.norm.logpdf(y, t[0], jnp.exp(t[1])))
    estimators = {"fit": lambda y: ap.fit(model, y, np.zeros(2))}
    return ap.simulate(lambda key: ap.random.gamma(key, 9.0, (50,)) / 9, estimators, reps=8)


def test_another_process_finds_the_same_digest():
    """Tracing is enough for a digest, so nothing is compiled."""
    script = f"""
import runpy
from asympt._montecarlo import simulate, program_record
simulate.choose_backend = lambda experiment, executor: exit(print(program_record.summary_of(experiment)))
runpy.run_path({__file__!r})["fitted_study"]()
"""

    environment = os.environ | {"PYTHONHASHSEED": "5", "PYTHONPATH": os.path.dirname(os.path.dirname(ap.__file__))}
    there = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as here:
        patch.setattr(simulate, "choose_backend", lambda e, _: sys.exit(str(program_record.summary_of(e))))
        fitted_study()
    assert there.stdout.strip() == here.value.code, there.stderr


SOURCE = """
import dataclasses, enum, threading, typing
import equinox as eqx

offset, lock, locked_offset = 0.0, threading.Lock(), 0.0

class Side(enum.Enum):
    UP = 1

class Pair(typing.NamedTuple):
    first: float
    second: float = 0.0

class Unit(eqx.Module):
    size: float

    def __call__(self):
        return self.size

class Base:
    scale = 1.0

@dataclasses.dataclass(frozen=True)
class Estimator(Base):
    def __call__(self, y):
        return super().scale * Side.UP.value * Pair(Unit(1.0)()).first + offset

def locked(y):
    with lock:
        return locked_offset
"""


def test_workers_see_changed_classes_or_refuse(tmp_path, monkeypatch):
    (tmp_path / "changing_package").mkdir()
    (tmp_path / "changing_package" / "__init__.py").write_text("shift = 0.0\n")
    (tmp_path / "changing_design.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    design, package = map(importlib.import_module, ["changing_design", "changing_package"])
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        found = lambda function: run(None, ap.External(function), executor=pool).estimates["e"].mean()
        assert found(design.Estimator()) == 1
        design.Base.scale, design.offset, package.shift = 2.0, 10.0, 7.0
        assert found(design.Estimator()) == 12 and found(lambda y: package.shift) == 7
        design.Estimator.__call__ = lambda self, y: 5.0
        assert found(design.Estimator()) == 5
        with pytest.warns(UserWarning, match="cannot be copied"):
            assert found(design.locked) == 0
        design.locked_offset = 1.0
        with pytest.warns(UserWarning, match="cannot be copied"), pytest.raises(ValueError, match="locked_offset"):
            found(design.locked)
