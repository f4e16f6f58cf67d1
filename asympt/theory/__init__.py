"""Asymptotic theory, computed by integration from the definitions that fit data."""

from ._bias import bias_corrected, mle_bias
from ._curves import Curve, UniformConvergence, criterion_curve, rival_limits, uniform_convergence
from ._efficiency import EfficientScore, convolution_bound, cramer_rao_bound, efficient_score, relative_efficiency
from ._limit_result import Limit
from ._limits import limit
from ._robustness import gross_error_sensitivity, is_b_robust, optimal_b_robust

__all__ = [
    "Curve",
    "EfficientScore",
    "Limit",
    "UniformConvergence",
    "bias_corrected",
    "convolution_bound",
    "cramer_rao_bound",
    "criterion_curve",
    "efficient_score",
    "gross_error_sensitivity",
    "is_b_robust",
    "limit",
    "mle_bias",
    "optimal_b_robust",
    "relative_efficiency",
    "rival_limits",
    "uniform_convergence",
]
