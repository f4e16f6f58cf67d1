"""Figures of finished results. Each function takes an `ax`, and returns the axes that it drew on."""

from ._grids import across_grid, power_curve
from ._profiles import contours, profile
from ._replicates import coverage_zip, qq, sampling_distribution

__all__ = ["across_grid", "contours", "coverage_zip", "power_curve", "profile", "qq", "sampling_distribution"]
