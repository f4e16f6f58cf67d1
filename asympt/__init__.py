"""Write a log-density; get fits, errors, tests, Monte Carlo studies and the theory that predicts them.

Importing this package turns on JAX's float64. Everything else is loaded on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ._compiling.precision import enable_float64

enable_float64()

__version__ = "0.1.0.dev0"

_SUBPACKAGES = ("bayes", "decision", "highdim", "models", "plot", "random", "special", "theory")

if TYPE_CHECKING:
    from . import bayes, decision, highdim, models, plot, random, special, theory  # noqa: F401
    from ._api import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        if name in _SUBPACKAGES:
            return importlib.import_module(f"{__name__}.{name}")
        if name == "__all__" or not name.startswith("_"):
            api = importlib.import_module(f"{__name__}._api")
            globals().update({public: getattr(api, public) for public in [*api.__all__, "__all__"]})
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), *_SUBPACKAGES]
