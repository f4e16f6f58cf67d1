"""Write a log-density; get fits, errors, tests, Monte Carlo studies and the theory that predicts them.

Importing this package turns on JAX's float64.
"""

import importlib.util
from typing import Any

from ._numerics.precision import enable_float64

enable_float64()

from ._covariance.cluster import Cluster
from ._covariance.hac import HAC
from ._fitting.estimate import Estimate
from ._fitting.fit import fit
from ._fitting.information import expected_information, observed_information, scores
from ._fitting.one_step import one_step
from ._fitting.result import Fit
from ._fitting.weights import Frequency, Sampling
from ._numerics.data import Data
from ._numerics.domains import counts, finite, interval, ordered, positive, positive_definite, real, simplex
from ._solving.model import Model
from ._solving.problems import Criterion, Equations, Joint, LeastSquares
from ._solving.status import FitWarning, Status

__version__ = "0.1.0.dev0"

_SUBPACKAGES = ("bayes", "decision", "highdim", "models", "plot", "random", "special", "theory")


def __getattr__(name: str) -> Any:
    # Loaded on first use, to keep the import quick.
    if name in _SUBPACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    for layer in ("_solving", "_fitting", "_montecarlo", "_inference"):
        if not name.startswith("_") and importlib.util.find_spec(f"{__name__}.{layer}.exports"):
            exports = importlib.import_module(f"{__name__}.{layer}.exports")
            if hasattr(exports, name):
                return getattr(exports, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
