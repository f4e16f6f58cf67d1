"""Risk, Bayes and minimax rules, information bounds, and the comparison of experiments."""

from .comparison import deficiency, is_sufficient, le_cam_distance, standard_measure
from .experiments import Experiment, bayes_estimator, experiment
from .functionals import efficiency_bound
from .games import Decision, bayes_rule, minimax, table_risk
from .gaussian import gaussian_minimax, local_distance
from .information_bounds import cosine_prior, local_minimax_bound, van_trees
from .risks import RiskFunction, dominance, risk

__all__ = [
    "Decision",
    "Experiment",
    "RiskFunction",
    "bayes_estimator",
    "bayes_rule",
    "cosine_prior",
    "deficiency",
    "dominance",
    "efficiency_bound",
    "experiment",
    "gaussian_minimax",
    "is_sufficient",
    "le_cam_distance",
    "local_distance",
    "local_minimax_bound",
    "minimax",
    "risk",
    "standard_measure",
    "table_risk",
    "van_trees",
]
