"""The public names of local asymptotics, local risk and power."""

from ._divergences import Contiguity, contiguity, hellinger, kl_divergence, total_variation
from ._envelope import PowerGap, power_gap
from ._lan import LAN, Expansion, Reweighted, lan, lan_expansion, reweight
from ._local_risk import LocalRisk, Regularity, hodges, limit_risk, local_risk, minimax_bound, regularity
from ._power import local_power, power_envelope, sample_size
from ._qmd import QMD, qmd
from ._rates import convergence_rate
from ._roots import Roots, score_roots
from ._third_lemma import LocalLimit, pitman_efficiency, slope, third_lemma

__all__ = [
    "LAN",
    "QMD",
    "Contiguity",
    "Expansion",
    "LocalLimit",
    "LocalRisk",
    "PowerGap",
    "Regularity",
    "Reweighted",
    "Roots",
    "contiguity",
    "convergence_rate",
    "hellinger",
    "hodges",
    "kl_divergence",
    "lan",
    "lan_expansion",
    "limit_risk",
    "local_power",
    "local_risk",
    "minimax_bound",
    "pitman_efficiency",
    "power_envelope",
    "power_gap",
    "qmd",
    "regularity",
    "reweight",
    "sample_size",
    "score_roots",
    "slope",
    "third_lemma",
    "total_variation",
]
