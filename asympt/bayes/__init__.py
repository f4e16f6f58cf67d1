"""Posteriors, their normal limits, and how far the two are apart."""

from .distances import concentration, total_variation
from .exact import posterior
from .mode import Laplace, laplace
from .result import Posterior

__all__ = ["Laplace", "Posterior", "concentration", "laplace", "posterior", "total_variation"]
