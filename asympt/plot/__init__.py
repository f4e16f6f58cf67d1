"""Figures of finished results. Each function takes an `ax`, and returns the axes that it drew on."""

from ._beside import beside_simulation
from ._decisions import posterior, risk_functions
from ._grids import across_grid, power_curve
from ._local import influence, local_risk, power_gap
from ._profiles import contours, profile
from ._replicates import coverage_zip, qq, sampling_distribution

__all__ = [
    "across_grid",
    "beside_simulation",
    "contours",
    "coverage_zip",
    "influence",
    "local_risk",
    "posterior",
    "power_curve",
    "power_gap",
    "profile",
    "qq",
    "risk_functions",
    "sampling_distribution",
]
