from .bands import Band, simultaneous_band  # noqa: F401
from .bootstrap import bootstrap  # noqa: F401
from .bootstrap_result import Bootstrap  # noqa: F401
from .calibration import BootstrapTest, bootstrap_test  # noqa: F401
from .comparison import compare, hausman_test, vuong_test  # noqa: F401
from .hypotheses import lr_test, score_test, wald_test  # noqa: F401
from .information_matrix import information_matrix_test  # noqa: F401
from .location import sign_test, signed_rank_test, t_test  # noqa: F401
from .profiles import (  # noqa: F401
    ProfileContour,
    ProfileCurve,
    profile_contour,
    profile_curve,
    profile_interval,
    score_interval,
)
from .result import Test  # noqa: F401
