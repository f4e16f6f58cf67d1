"""The arithmetic by which `python -m benchmarks calibration` judges a parameter."""

import numpy as np
from pytest import approx
from scipy import stats

from benchmarks.calibration.rule import ALWAYS, NEVER, TIGHT, Replicates, judge


def test_measures_match_normal_theory_and_wrong_errors_fail():
    count = 4000
    estimates = 3 + stats.norm.ppf((np.arange(count) + 0.5) / count)
    everyone = np.ones(count, bool)

    def verdict(se, claimed=everyone, claims=ALWAYS, truth=3.0):
        se = np.broadcast_to(se, count)
        found = Replicates(claimed, estimates, se, estimates - 1.96 * se, estimates + 1.96 * se)
        return judge(found, truth, TIGHT, claims, parameters=1)

    right, small = verdict(1.0), verdict(0.9)
    assert right.passed
    assert right.ratio == approx((1, np.sqrt(1 / (2 * count))), rel=0.01)
    assert right.coverage == approx((0.95, np.sqrt(0.95 * 0.05 / count)), rel=0.01)
    assert small.coverage.value == approx(2 * stats.norm.cdf(0.9 * 1.96) - 1, abs=1e-3)

    one_wild = np.append(np.ones(count - 1), 1e3)
    assert not any(found.passed for found in [small, verdict(1.1), verdict(one_wild), verdict(1.0, truth=3.5)])
    assert not verdict(np.nan).passed

    # Errors that are withheld count against the share alone.
    claimed = np.arange(count) % 10 > 0
    withheld = verdict(np.where(claimed, 1.0, 0.0), claimed)
    assert (withheld.share.value, withheld.ratio.value) == approx((0.9, 1), abs=0.01)
    assert not withheld.passed
    assert verdict(1.0, ~everyone, NEVER).passed
    assert not verdict(1.0, everyone, NEVER).passed
    assert not verdict(1.0, ~everyone).passed
