"""Data, parameters and their constraints, as users hold them."""
