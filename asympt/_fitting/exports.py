"""The names that this layer adds to the top level."""

from .._numerics.random_effects import integrate
from .._solving.families import ExponentialFamily
from .._solving.matching import MinimumDistance, method_of_moments
from .._solving.problems import Moments
from .batches import fit_batches
from .checks import check
from .fit import multistart
from .grouped import Grouped
from .information import expected_information
from .supplied import fit_at

__all__ = [
    "ExponentialFamily",
    "Grouped",
    "MinimumDistance",
    "Moments",
    "check",
    "expected_information",
    "fit_at",
    "fit_batches",
    "integrate",
    "method_of_moments",
    "multistart",
]
