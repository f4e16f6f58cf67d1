import os

import jax
import pytest
from corpus import REFERENCE

from asympt._compiling import staging, tuning
from asympt._fitting import numbers

# Most of the suite's time goes to compiling small programs that run once. Studies and large fits keep their usual
# settings, and so does everything in `pytest -m manual`, which runs in processes of its own.
tuning.QUICK_OPTIMISATION_LEVEL = 0
_SHIPPED = staging.NUMPY_CALLS, numbers._run
staging.NUMPY_CALLS = 12
if jax.__version_info__ >= (0, 12):
    # It compiles half as fast, so here even a first fit runs in NumPy. Under the older JAX the same tests compile it.
    numbers._run = staging.staged(numbers.run)


@pytest.fixture
def as_shipped(monkeypatch):
    """For a test of what is compiled when."""
    monkeypatch.setattr(staging, "NUMPY_CALLS", _SHIPPED[0])
    monkeypatch.setattr(numbers, "_run", _SHIPPED[1])


def pytest_collection_modifyitems(items):
    if jax.default_backend() != "gpu":
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def pytest_sessionstart():
    if os.environ.get("ASYMPT_REQUIRE_REFERENCE") and not REFERENCE.is_dir():
        pytest.exit(f"The reference corpus is required, but {REFERENCE} does not exist.", returncode=1)
