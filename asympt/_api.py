"""The top-level names of the package."""

from ._compiling.cache import clear_caches
from ._covariance.cluster import Cluster
from ._covariance.hac import HAC
from ._fitting.batches import fit_batches
from ._fitting.checkup import check
from ._fitting.estimate import Estimate
from ._fitting.fit import fit, multistart
from ._fitting.information import expected_information, observed_information, scores
from ._fitting.one_step import one_step
from ._fitting.result import Fit
from ._fitting.supplied import fit_at
from ._fitting.weights import Frequency, Sampling
from ._inference.bands import Band, simultaneous_band
from ._inference.bootstrap import bootstrap
from ._inference.bootstrap_result import Bootstrap
from ._inference.calibration import BootstrapTest, bootstrap_test
from ._inference.comparison import compare, hausman_test, vuong_test
from ._inference.hypotheses import lr_test, score_test, wald_test
from ._inference.information_matrix import information_matrix_test
from ._inference.location import sign_test, signed_rank_test, t_test
from ._inference.profiles import (
    ProfileContour,
    ProfileCurve,
    profile_contour,
    profile_curve,
    profile_interval,
    score_interval,
)
from ._inference.result import Test
from ._inputs.data import Data
from ._inputs.domains import counts, finite, interval, ordered, positive, positive_definite, real, simplex
from ._inputs.grouped import Grouped
from ._integration.random_effects import integrate
from ._laws.base import Law
from ._laws.exponential_family import ExponentialFamily
from ._laws.matching import MinimumDistance, method_of_moments
from ._laws.model import Model
from ._montecarlo.external import External
from ._montecarlo.simulate import simulate
from ._montecarlo.study import Study, load_study
from ._solving.problems import Criterion, Equations, Joint, LeastSquares, Moments
from ._solving.status import FitWarning, Status

__all__ = [
    "HAC",
    "Band",
    "Bootstrap",
    "BootstrapTest",
    "Cluster",
    "Criterion",
    "Data",
    "Equations",
    "Estimate",
    "ExponentialFamily",
    "External",
    "Fit",
    "FitWarning",
    "Frequency",
    "Grouped",
    "Joint",
    "Law",
    "LeastSquares",
    "MinimumDistance",
    "Model",
    "Moments",
    "ProfileContour",
    "ProfileCurve",
    "Sampling",
    "Status",
    "Study",
    "Test",
    "bootstrap",
    "bootstrap_test",
    "check",
    "clear_caches",
    "compare",
    "counts",
    "expected_information",
    "finite",
    "fit",
    "fit_at",
    "fit_batches",
    "hausman_test",
    "information_matrix_test",
    "integrate",
    "interval",
    "load_study",
    "lr_test",
    "method_of_moments",
    "multistart",
    "observed_information",
    "one_step",
    "ordered",
    "positive",
    "positive_definite",
    "profile_contour",
    "profile_curve",
    "profile_interval",
    "real",
    "score_interval",
    "score_test",
    "scores",
    "sign_test",
    "signed_rank_test",
    "simplex",
    "simulate",
    "simultaneous_band",
    "t_test",
    "vuong_test",
    "wald_test",
]
