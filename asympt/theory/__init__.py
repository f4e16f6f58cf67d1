"""Asymptotic theory, computed by integration from the definitions that fit data."""

from .._laws.base import empirical
from ._bias import bias_corrected, mle_bias
from ._contiguity import Contiguity, contiguity
from ._curves import Curve, UniformConvergence, criterion_curve, rival_limits, uniform_convergence
from ._divergences import hellinger, kl_divergence, total_variation
from ._efficiency import EfficientScore, convolution_bound, cramer_rao_bound, efficient_score, relative_efficiency
from ._envelope import PowerGap, power_gap
from ._lan import LAN, Expansion, lan, lan_expansion
from ._limit_result import Limit
from ._limits import limit
from ._local_risk import LocalRisk, hodges, limit_risk, local_risk, minimax_bound
from ._optimal_robust import optimal_b_robust
from ._power import local_power, power_envelope, sample_size
from ._predictions import Comparison, beside_simulation
from ._qmd import QMD, qmd
from ._rates import convergence_rate
from ._regularity import Regularity, regularity
from ._reweighting import Reweighted, reweight
from ._robustness import gross_error_sensitivity, is_b_robust
from ._roots import Roots, score_roots
from ._slopes import pitman_efficiency, slope
from ._third_lemma import LocalLimit, third_lemma

__all__ = [
    "LAN",
    "QMD",
    "Comparison",
    "Contiguity",
    "Curve",
    "EfficientScore",
    "Expansion",
    "Limit",
    "LocalLimit",
    "LocalRisk",
    "PowerGap",
    "Regularity",
    "Reweighted",
    "Roots",
    "UniformConvergence",
    "beside_simulation",
    "bias_corrected",
    "contiguity",
    "convergence_rate",
    "convolution_bound",
    "cramer_rao_bound",
    "criterion_curve",
    "efficient_score",
    "empirical",
    "gross_error_sensitivity",
    "hellinger",
    "hodges",
    "is_b_robust",
    "kl_divergence",
    "lan",
    "lan_expansion",
    "limit",
    "limit_risk",
    "local_power",
    "local_risk",
    "minimax_bound",
    "mle_bias",
    "optimal_b_robust",
    "pitman_efficiency",
    "power_envelope",
    "power_gap",
    "qmd",
    "regularity",
    "relative_efficiency",
    "reweight",
    "rival_limits",
    "sample_size",
    "score_roots",
    "slope",
    "third_lemma",
    "total_variation",
    "uniform_convergence",
]
