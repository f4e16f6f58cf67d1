"""Asymptotic theory, computed by integration from the definitions that fit data."""

from .._solving.law import empirical
from . import _local_exports
from ._beside import Comparison, beside_simulation
from ._bias import bias_corrected, mle_bias
from ._curves import Curve, UniformConvergence, criterion_curve, rival_limits, uniform_convergence
from ._efficiency import EfficientScore, convolution_bound, cramer_rao_bound, efficient_score, relative_efficiency
from ._limit_result import Limit
from ._limits import limit
from ._local_exports import *  # noqa: F403
from ._robustness import gross_error_sensitivity, is_b_robust, optimal_b_robust

__all__ = [
    "Comparison",
    "Curve",
    "EfficientScore",
    "Limit",
    "UniformConvergence",
    "beside_simulation",
    "bias_corrected",
    "convolution_bound",
    "cramer_rao_bound",
    "criterion_curve",
    "efficient_score",
    "empirical",
    "gross_error_sensitivity",
    "is_b_robust",
    "limit",
    "mle_bias",
    "optimal_b_robust",
    "relative_efficiency",
    "rival_limits",
    "uniform_convergence",
]
__all__ += _local_exports.__all__
