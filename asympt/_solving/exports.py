"""Top-level names from this layer."""

from .law import Law

__all__ = ["Law"]
