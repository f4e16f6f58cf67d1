import numpy as np
import pytest
from matplotlib.figure import Figure

from asympt._inputs.layout import ravel
from asympt.decision import RiskFunction
from asympt.plot import risk_functions


def test_risk_functions_are_drawn_in_order_against_the_parameter_that_varies():
    layout, points = ravel({"a": 0.0, "b": 0.0})[1], np.array([[1.0, 2.0], [1.0, 0.0]])
    found = RiskFunction(points, layout, np.array([5.0, 3.0]), np.zeros(2), "exact")
    ax = risk_functions({"rule": found}, bound=4.0, ax=Figure().subplots())
    assert ax.get_xlabel() == "b" and ax.lines[0].get_xydata().tolist() == [[0, 3], [2, 5]]
    with pytest.raises(ValueError, match="no parameter 'c'"):
        risk_functions(found, "c", ax=ax)
