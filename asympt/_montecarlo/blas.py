"""Holds BLAS to one thread while blocks run. Its threads on top of the study's own would be very slow."""

import functools
import sys
from contextlib import ExitStack
from typing import Any


@functools.cache
def _controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


class BlasLimit(ExitStack):
    """Belongs to the thread that hands out the work, since threadpoolctl heeds only one thread at a time."""

    _held = False

    def apply(self) -> None:
        # JAX takes LAPACK from SciPy, which it loads when it first compiles a program that needs it.
        if not self._held and "scipy.linalg.cython_lapack" in sys.modules:
            self.enter_context(_controller().limit(limits=1, user_api="blas"))
            self._held = True
