"""Holds BLAS to one thread while blocks run. Its threads on top of the study's own would be very slow."""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from typing import Any


@functools.cache
def _controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


class _Hold:
    """The limit is global, so the first thread to come sets it and the last to leave lifts it."""

    def __init__(self) -> None:
        self._lock, self._holders = threading.Lock(), 0
        self._limit: Any = None

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            # JAX takes LAPACK from SciPy, which it loads when it first compiles a program that needs it.
            if self._limit is None and "scipy.linalg.cython_lapack" in sys.modules:
                self._limit = _controller().limit(limits=1)
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders and self._limit is not None:
                    self._limit.restore_original_limits()
                    self._limit = None


one_blas_thread = _Hold()
