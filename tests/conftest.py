import os

import jax
import pytest
from corpus import REFERENCE

from asympt._compiling import tuning

# Most of the suite's time goes to compiling small programs that run once. Studies and large fits keep their usual
# settings, and so does everything in `pytest -m manual`, which runs in processes of its own.
tuning.QUICK_OPTIMISATION_LEVEL = 0


def pytest_collection_modifyitems(items):
    if jax.default_backend() != "gpu":
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def pytest_sessionstart():
    if os.environ.get("ASYMPT_REQUIRE_REFERENCE") and not REFERENCE.is_dir():
        pytest.exit(f"The reference corpus is required, but {REFERENCE} does not exist.", returncode=1)
