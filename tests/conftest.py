import os

import jax
import pytest
from corpus import REFERENCE

import asympt  # noqa: F401  (turns on float64 before any test module makes an array)


def pytest_collection_modifyitems(items):
    if jax.default_backend() != "gpu":
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def pytest_sessionstart():
    if os.environ.get("ASYMPT_REQUIRE_REFERENCE") and not REFERENCE.is_dir():
        pytest.exit(f"The reference corpus is required, but {REFERENCE} does not exist.", returncode=1)
