"""The names that this layer adds to the top level."""

from .._numerics.random_effects import integrate
from .._solving.problems import Moments
from .batches import fit_batches
from .fit import multistart
from .grouped import Grouped
from .information import expected_information
from .supplied import fit_at

__all__ = ["Grouped", "Moments", "expected_information", "fit_at", "fit_batches", "integrate", "multistart"]
