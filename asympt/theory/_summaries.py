"""What the results of this package share in how they show themselves."""

import numpy as np

from .._reporting.report import Report

EVIDENCE = "This is numerical evidence, not proof."


class Summarised:
    """A result that prints as its `summary`, which a notebook shows as HTML."""

    def summary(self) -> Report:
        raise NotImplementedError

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary().to_html()


def shift_labels(steps: np.ndarray) -> list[str]:
    return [", ".join(f"{x:g}" for x in step) for step in steps]
