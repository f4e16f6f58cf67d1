"""Figures of finished results. Each function takes an `ax`, and returns the axes that it drew on."""

from ._decisions import posterior, risk_functions
from ._grids import across_grid, power_curve
from ._profiles import contours, profile
from ._replicates import coverage_zip, qq, sampling_distribution

__all__ = [
    "across_grid",
    "contours",
    "coverage_zip",
    "posterior",
    "power_curve",
    "profile",
    "qq",
    "risk_functions",
    "sampling_distribution",
]
