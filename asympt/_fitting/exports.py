"""The names that this layer adds to the top level."""

from .._solving.problems import Moments

__all__ = ["Moments"]
